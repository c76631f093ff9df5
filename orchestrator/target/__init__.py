"""The server under test, seen from the driver: its addresses, side routes and probe."""
