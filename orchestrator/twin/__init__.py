"""Asks a twin about traffic that has been recorded. Nothing here reads a file or a clock.

A predicted run goes through the real client in virtual time. Its requests can then be played again
on bare engines (replay.py), which is over ten times as quick. The fit, the intervals, the gains of
remedies and the search for a limit all need many such replays.
"""
