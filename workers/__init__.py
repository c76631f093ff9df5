"""What runs inside Ray actors. Nothing here imports `orchestrator`, pandas or transformers."""
