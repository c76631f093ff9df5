"""From a run folder to its summary. Every figure is a pure function of the folder."""
