"""Thin translations from the tools that people use today, and back to their result files."""
