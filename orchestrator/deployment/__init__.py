"""The servers under test: starting them, probing them and reading their telemetry."""
