"""Searches on a twin: for the highest load (search.py), and for the fewest replicas (replicas.py)."""
