"""Makes a server's twin. calibrate.py goes through the steps, and docs/twin.md gives the method.

probes.py chooses traffic that shows one thing at a time, and sender.py sends it. Each such *experiment*
is read for the limits that it reached (ceilings.py), and then all are played again on engines whose
costs are varied until they agree (fit.py). check.py measures the error on traffic that is new.
"""
