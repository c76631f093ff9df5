import numpy as np


def mm1(seed, load, count, service_ms=10.0):
    """Arrival times in s, and times in the system in ms, of an M/M/1 queue that starts empty."""
    rng = np.random.default_rng([seed, count])
    arrivals = rng.exponential(service_ms / load, count).cumsum()
    services = rng.exponential(service_ms, count)
    worked = services.cumsum()
    return arrivals / 1000, worked + np.maximum.accumulate(arrivals - worked + services) - arrivals
