"""A model of an LLM server with no clock and no I/O, for both the simulator and virtual runs."""
