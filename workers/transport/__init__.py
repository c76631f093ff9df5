"""Bytes out, timed bytes in. It knows no API."""
