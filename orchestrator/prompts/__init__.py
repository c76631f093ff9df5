"""Generated content: text of exact lengths, agents' sessions, images and sounds."""
