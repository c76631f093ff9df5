"""The scenario: its keys and defaults, and how files and overrides become one."""
