"""Says why requests were slow. Nothing here reads a file or a clock, and nothing here judges a run.

Every request's time is divided into its own work and the delays that it met, each under the code of
its cause (delays.py). Two questions need more than the table of steps: what time the engine lost
(slowdowns.py), and what kept a queue waiting (ceilings.py). Each miss then goes to one cause
(blame.py), and the causes are put into words (evidence.py, remedies.py). Start at diagnose.py.
"""
