"""The run folder: its manifest, shards and format versions, on any filesystem."""
