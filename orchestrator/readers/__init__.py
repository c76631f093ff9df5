"""Reads a user's dataset files, and turns their rows into sessions."""
