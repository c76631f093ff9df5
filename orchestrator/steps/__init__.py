"""Reads an engine's steps from the times of its tokens. Nothing here reads a file or a clock.

The tokens of one step leave together, so the streams of one engine tick as one. replicas.py finds
which requests shared an engine, table.py lists each engine's steps, and costs.py fits what a step
costs. All of them start from `Timings`.
"""
