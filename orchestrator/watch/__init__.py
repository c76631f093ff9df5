"""Follows a run as it goes: the live view, and the reasons to end it early."""
