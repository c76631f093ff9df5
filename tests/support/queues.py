"""Simulated servers, whose true percentiles and capacity are known from theory or a very long run."""

import heapq
from collections import deque

import numpy as np

from orchestrator.columns.percentiles import Samples
from orchestrator.judge import intervals


def interval_of(latencies, percent):
    ordered = Samples([latencies])
    burst = intervals.burst_size(ordered, percent)
    if len(ordered) < intervals.samples_needed(percent, burst):
        return None
    return intervals.percentile_interval(ordered, percent, burst)


def mm1(seed, load, count, service_ms=10.0):
    """Arrival times in s, and times in the system in ms, of an M/M/1 queue that starts empty."""
    rng = np.random.default_rng([seed, count])
    arrivals = rng.exponential(service_ms / load, count).cumsum()
    services = rng.exponential(service_ms, count)
    worked = services.cumsum()
    return arrivals / 1000, worked + np.maximum.accumulate(arrivals - worked + services) - arrivals


def arrivals_s(seed, rate, count, burstiness=1.0):
    return np.random.default_rng(seed).gamma(burstiness, 1 / burstiness / rate, count).cumsum()


def heavy_tailed(seed, mean, count):
    return np.random.default_rng([seed, 1]).lognormal(np.log(mean) - 0.5, 1, count)


def slotted(due_s, slots, service_s):
    """When each request gets one of a server's slots, first come first served."""
    free_s, began_s = [0.0] * slots, []
    for at_s, takes_s in zip(
        due_s.tolist(), np.broadcast_to(service_s, len(due_s)).tolist(), strict=True
    ):
        began_s.append(max(at_s, free_s[0]))
        heapq.heapreplace(free_s, began_s[-1] + takes_s)
    return np.array(began_s)


def batching(tokens, due_s=None, streams=0, most=64):
    """Due, first-token and end times of a server that works in steps, in an open or a closed loop.

    A step takes 10 ms, 0.15 ms more for each sequence, and 15 ms for each prompt that it admits.
    """
    count = len(tokens)
    lengths = np.maximum(2, tokens).astype(int).tolist()
    due = [0.0] * streams if due_s is None else due_s.tolist()
    first, end = [0.0] * count, [0.0] * count
    running, waiting, at_s, step, arrived = [], deque(), 0.0, 0, 0
    while arrived < count or running or waiting:
        if not running and not waiting:
            at_s = max(at_s, due[arrived])
        while arrived < min(count, len(due)) and due[arrived] <= at_s:
            waiting.append(arrived)
            arrived += 1
        admitted = [waiting.popleft() for _ in range(min(len(waiting), most - len(running), 8))]
        at_s += 0.01 + 0.00015 * (len(running) + len(admitted)) + 0.015 * len(admitted)
        step += 1
        for request in admitted:
            first[request] = at_s
            heapq.heappush(running, (step + lengths[request] - 1, request))
        while running and running[0][0] <= step:
            end[heapq.heappop(running)[1]] = at_s
            if due_s is None:
                due.append(at_s)
    return np.array(due[:count]), np.array(first), np.array(end)


def long_runs(count):
    """Latencies in ms, in order of arrival, from servers of many kinds in their steady state."""
    rng, tokens = np.random.default_rng(0), heavy_tailed(0, 100, count)
    runs = {f"M/M/1 at {load}": mm1(0, load, count)[1] for load in (0.5, 0.8)}
    runs["independent"] = heavy_tailed(1, 100, count)
    runs["constant, with drift"] = (
        100 + 0.01 * np.sin(np.arange(count) / 300) + rng.exponential(0.002, count)
    )
    for name, slots, service_s, load, burstiness in (
        ("10 slots", 10, 0.5, 0.8, 1),
        ("64 slots", 64, 1.3, 0.87, 1),
        ("bursts", 32, 1.0, 0.6, 0.1),
        ("heavy-tailed slots", 32, tokens / 100, 0.8, 1),
    ):
        due_s = arrivals_s(2, load * slots / np.mean(service_s), count, burstiness)
        waits_s = slotted(due_s, slots, service_s) - due_s
        runs[name] = (waits_s + 0.2) * 1000 + rng.exponential(0.1, count)
    for name, options in {
        "batching, light": {"due_s": arrivals_s(3, 12, count)},
        "batching, busy": {"due_s": arrivals_s(3, 18, count)},
        "batching, closed loop": {"streams": 48},
    }.items():
        due_s, first_s, end_s = batching(tokens, **options)
        runs[f"{name}: TTFT"] = (first_s - due_s) * 1000 + rng.exponential(0.1, count)
        runs[f"{name}: TPOT"] = (end_s - first_s) * 1000 / (np.maximum(2, tokens).astype(int) - 1)
        runs[f"{name}: end to end"] = (end_s - due_s) * 1000
    return runs
