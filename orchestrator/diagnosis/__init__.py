"""Says why requests were slow. Nothing here reads a file or a clock, and nothing here judges a run.

diagnose.py takes an excerpt of a run through these stages:

1. engine_view.py reads the steps, and slowdowns.py finds the time that the engine lost in them.
2. own_time.py finds what each first token would have taken alone. queue.py and ceilings.py find who
   waited beyond that, and for what.
3. delays.py divides every request's time into its own work and its delays, by cause.
4. blame.py and unanswered.py give each miss to a cause.
5. evidence.py and remedies.py put the causes into words, and pictures.py has what the page draws.
"""
