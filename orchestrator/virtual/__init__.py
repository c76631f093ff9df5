"""Runs a scenario in virtual time, against simulated engines, with no Ray and no socket.

The plan, the clients, the collector, the watch, the reducer and the judge are the real ones. Only
the clock (clock.py), the transport (transport.py) and the servers (servers.py) are replaced; world.py
joins them. One seed always gives the same records.
"""
