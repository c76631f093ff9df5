"""One run, from a scenario to its run folder."""
