"""Scores the naming of overload on simulated servers whose capacity is known."""

from itertools import product

from scripts.benchmarks.options import Options
from tests.judge import test_overload as simulated

SERVERS = (simulated.slots, simulated.varied_slots, simulated.batches)


def overload(options: Options) -> None:
    """how often overload is named, by the load and the length of the run"""
    seeds = range(options.size(40, quick=1))
    print("Load over capacity; named after 10, 30 and 60 s; said during the 60 s")
    for factor in (0.9, 1.1, 1.3):
        runs = [simulated.timeline(s, factor, seed) for s, seed in product(SERVERS, seeds)]
        counts = [sum(_named(seconds, *run[:3]) for run in runs) for seconds in (10, 30, 60)]
        counts.append(sum(simulated.while_it_goes(*run) is not None for run in runs))
        print(factor, *(f"{count / len(runs):.0%}" for count in counts))


def _named(seconds, due_s, first_s, end_s) -> bool:
    sent = due_s < seconds
    over_s = seconds + simulated.DRAIN_S
    records = simulated.as_records(due_s[sent], first_s[sent], end_s[sent], over_s)
    return simulated.overload_in(records) is not None
