"""Ends a search's point once it cannot pass, so that a shared endpoint is never buried."""

import math

import numpy as np

from orchestrator.reducer.digest import digest
from orchestrator.reducer.slo import FAILURES_ALLOWED, worst_strain
from orchestrator.scenario.schema import Scenario
from workers.load.recorder import Batch
from workers.load.tally import Tally
from workers.records import decode

_FEWEST_MISSES = 10
_MARGIN = 2  # times the misses that the whole point may have
_SOONEST_S = 1.5


class Hopeless:
    """A `Referee`. With no TTFT limit, a wait past `longest_wait_s` stands for a growing queue."""

    def __init__(self, scenario: Scenario, longest_wait_s: float) -> None:
        self._load, self._limits = scenario.load, scenario.slo.limits
        self._allowed = 1 - scenario.slo.attainment if self._limits else FAILURES_ALLOWED
        self._ttft_s = math.inf
        if "ttft_ms" in self._limits:
            self._ttft_s = self._limits["ttft_ms"] / 1000
        elif scenario.load.rate and "e2e_ms" not in self._limits:
            self._ttft_s = longest_wait_s
        self._e2e_s = self._limits.get("e2e_ms", math.inf) / 1000
        self._times_s, self._started = [0.0], [0]
        self._misses = 0

    def __call__(self, elapsed_s: float, tallies: list[Tally], batches: list[Batch]) -> str | None:
        if batches:
            records = decode(batch.message for batch in batches)
            requests = digest(records, records["due_ns"].to_numpy().min(), (0, 0)).requests
            judged = requests[~requests["warmup"] & (requests["status"] != "cancelled")]
            self._misses += int((worst_strain(judged, self._limits) > 1).sum())
        started = sum(tally.started for tally in tallies)
        self._times_s.append(max(0.0, elapsed_s))
        self._started.append(started)

        def overdue(still: int, limit_s: float) -> float:
            """If more are still waiting than began within the limit, the rest are past it."""
            before = float(np.interp(elapsed_s - limit_s, self._times_s, self._started))
            return still - (started - before)

        waiting, ended = sum(t.waiting for t in tallies), sum(t.ended for t in tallies)
        late = max(0, overdue(waiting, self._ttft_s), overdue(started - ended, self._e2e_s))
        load = self._load
        if elapsed_s < load.warmup + _SOONEST_S and not (load.rate and late > started / 2):
            late = 0  # a warm-up may be slow, as long as it is not being buried
        expected = load.requests or started / max(elapsed_s, _SOONEST_S) * (load.duration or 0)
        misses = self._misses + late
        most = max(_FEWEST_MISSES, _MARGIN * self._allowed * expected)
        if elapsed_s > _SOONEST_S and misses > most:
            return f"{misses:,.0f} requests had already missed, so it could not pass"
        return None
