"""From a run's records to its summary, exactly and in bounded memory.

The records are read once, as tasks (store/sources.py), by a pool of workers (pool.py): actors on a
cluster, or this process. A piece's chunk times shrink to counts, and its requests to rows of numbers
(columns/digest.py). The rows are sorted into sections of the run, in order of time, and stay in the
workers' temporary files (spread.py). Every figure is then a sum, a maximum or a percentile over the
sections (columns/sections.py). summarise.py puts them together. The reducer only measures and warns:
judge/ decides.
"""
