"""Simulated servers under a limit each, to judge a search by. Their capacity comes from long runs."""

import heapq
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests.support.queues import arrivals_s, batching, heavy_tailed, slotted


@dataclass(frozen=True)
class Server:
    # From due times and a seed to first-token times, end times and tokens. NaN is a refusal.
    answer: Callable
    slo: dict
    capacity: float  # as `true_capacity` gives it, to within 1%
    load: dict = field(default_factory=dict)

    def due_s(self, seed, rate, count):
        if self.load.get("arrivals") == "constant":
            return np.arange(count) / rate
        return arrivals_s(seed, rate, count, self.load.get("burstiness", 1))

    def missed(self, rate, count, seed=2**40):
        """The share of a long run's requests that miss the SLO."""
        due_s = self.due_s(seed, rate, count)
        first_s, end_s, tokens = self.answer(due_s, seed)
        taken_s = {"ttft_ms": first_s - due_s, "tpot_ms": (end_s - first_s) / (tokens - 1)}
        good = [taken_s[name] <= self.slo[name] / 1000 for name in taken_s.keys() & self.slo.keys()]
        return 1 - np.all(good, axis=0).mean()

    def true_capacity(self, count=2_000_000):
        low, high = self.capacity / 1.25, self.capacity * 1.25
        for _ in range(8):
            middle = math.sqrt(low * high)
            met = 1 - self.missed(middle, count) >= self.slo.get("attainment", 0.99)
            low, high = (middle, high) if met else (low, middle)
        return math.sqrt(low * high)


def slots(count, first_s, service_s, *, varied=False, failing=0.0):
    def answer(due_s, seed):
        rng = np.random.default_rng([seed, 2])
        takes_s = first_s + (service_s - first_s) * (
            rng.exponential(1, len(due_s)) if varied else 1
        )
        began_s = slotted(due_s, count, takes_s)
        began_s[rng.random(len(due_s)) < failing] = np.nan
        return began_s + first_s, began_s + takes_s, np.full(len(due_s), 2)

    return answer


def _batching(due_s, seed):
    tokens = np.clip(heavy_tailed(seed, 150, len(due_s)), 8, 2048).astype(int)
    return *batching(tokens, due_s, most=256)[1:], tokens


def _shedding(due_s, seed):
    """24 at a time, of 1.5 s on average, and 429 for the rest."""
    takes_s = 0.1 + np.random.default_rng([seed, 2]).gamma(4, 0.35, len(due_s))
    free_s, began_s = [0.0] * 24, np.full(len(due_s), np.nan)
    for index, (at_s, own_s) in enumerate(zip(due_s.tolist(), takes_s.tolist(), strict=True)):
        if free_s[0] <= at_s:
            began_s[index] = at_s
            heapq.heapreplace(free_s, at_s + own_s)
    return began_s + 0.1, began_s + takes_s, np.full(len(due_s), 2)


def _collapsing(due_s, _):
    """20 slots of 1 s. With over 60 waiting, it slows down, to a third of its speed at 160."""
    due, free_s, began_s, takes_s, arrived = due_s.tolist(), deque([0.0] * 20), [], [], 0
    for index, at_s in enumerate(due):
        began_s.append(start_s := max(at_s, free_s.popleft()))
        while arrived < len(due) and due[arrived] <= start_s:
            arrived += 1
        takes_s.append(1 + min(2, max(0, arrived - index - 60) / 50))
        free_s.append(start_s + takes_s[-1])
    return np.add(began_s, 0.1), np.add(began_s, takes_s), np.full(len(due_s), 2)


SERVERS = {
    "10 slots of 0.5 s, TTFT 1 s": Server(slots(10, 0.48, 0.5), {"ttft_ms": 1000}, 16.36),
    "32 slots of 2.64 s, TTFT 0.5 s": Server(slots(32, 0.1, 2.64), {"ttft_ms": 500}, 8.93),
    "64 slots of 5 s, TTFT 2 s": Server(slots(64, 0.1, 5), {"ttft_ms": 2000}, 11.77),
    "batching, TPOT 40 ms": Server(_batching, {"tpot_ms": 40}, 17.47),
    "shedding with 429": Server(_shedding, {"ttft_ms": 1000}, 10.2),
    "collapsing, TTFT 0.8 s": Server(_collapsing, {"ttft_ms": 800}, 17.26),
}
# Harder and stranger ones.
OTHER_SERVERS = {
    "one slot, varied lengths": Server(slots(1, 0.02, 0.1, varied=True), {"ttft_ms": 600}, 4.65),
    "bursty arrivals": Server(
        slots(32, 0.1, 1), {"ttft_ms": 1000}, 22.3, {"arrivals": "gamma", "burstiness": 0.2}
    ),
    "even arrivals": Server(slots(12, 0.1, 0.5), {"ttft_ms": 500}, 24, {"arrivals": "constant"}),
    "90% within TTFT 0.3 s": Server(slots(16, 0.1, 1), {"ttft_ms": 300, "attainment": 0.9}, 12.77),
    "0.4% always fail": Server(slots(20, 0.1, 0.5, failing=0.004), {"ttft_ms": 500}, 34.57),
    "a limit of 30 s": Server(slots(16, 0.1, 1, varied=True), {"ttft_ms": 30_000}, 15.9),
}
