"""From a run's summary to its verdict. Nothing here reads a file, a record or a clock.

verdict.py has `with_verdict`, and ranking.py has `best`. The modules beside them each hold the rules for
one question. intervals.py and overload.py hold statistics that the reducer and the live view share.
"""
