"""Servers under test: the actor that keeps one, and the simulator."""
