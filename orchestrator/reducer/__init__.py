"""From a run's records to its summary, exactly and in bounded memory.

The records are read once, a piece at a time (sources.py). A piece's chunk times shrink to counts,
and its requests to rows of numbers (digest.py). The rows wait in a temporary file, and come back as
sections of the run, in order of time (sections.py). Every figure is then a sum, a maximum or a
percentile (percentiles.py) over the sections. summarise.py puts them together. The reducer
only measures and warns: judge/ decides.
"""
