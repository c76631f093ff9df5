"""What the servers and their GPUs say about a run, and traces of its requests."""
