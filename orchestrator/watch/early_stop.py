"""Ends a search's point once it is far past the limit, so as not to swamp a shared endpoint."""

import math
from collections.abc import Callable

import numpy as np

from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import goals_of, own_rates
from orchestrator.store.manifest import Ending
from workers.client.counters import Counters

# Given the seconds since the start and the clients' counts, it may end the run. While the counts say
# `priming`, the seconds are those spent on sessions' contexts, and it may end that.
StopRule = Callable[[float, Counters], Ending | None]

_FEWEST_MISSES = 10
_WAITS = ("ttft_ms", "e2e_ms", "session_ms")
_MARGIN = 0.15  # it stops once the misses exceed the allowance by this share of the whole point
_SOONEST_S = 1.5
_LET_THROUGH = 80  # after a first refusal, to show what a rate limit allows
_OUT_OF_TIME = Ending("cut_short", "search.budget was spent", "out_of_time")


def _wait_allowed_s(limits: dict[str, float], usual_s: float) -> float:
    """For a first token."""
    return (
        min((limit for name, limit in limits.items() if name in _WAITS), default=1000 * usual_s)
        / 1000
    )


class EarlyStop:
    """A `StopRule`. With no TTFT limit, a wait past `longest_wait_s` stands for a growing queue."""

    def __init__(
        self,
        scenario: Scenario,
        allowed: float,
        longest_wait_s: float,
        most_s: float,
        refused_s: float = 0,
        requests: float | None = None,
    ) -> None:
        """`allowed` is the share of requests that may miss. Refusals may go on for `refused_s`.

        A trace's start does not show how many `requests` it has, so those are given.
        """
        self._requests = scenario.load.requests or requests
        self._load, self._allowed, self._most_s = scenario.load, allowed, most_s
        self._has_rate = bool(scenario.load.rate or own_rates(scenario))
        usual_s = longest_wait_s if self._has_rate or scenario.load.scale else math.inf
        # The counts do not tell tenants apart, so a request is late only past the loosest limit.
        each = [goal.limits for goal in goals_of(scenario)] or [{}]
        self._ttft_s = max(_wait_allowed_s(limits, usual_s) for limits in each)
        self._e2e_s = max(limits.get("e2e_ms", math.inf) for limits in each) / 1000
        self._times_s, self._started = [0.0], [0]
        self._refused_s, self._refused, self._refusals_s = refused_s, 0, list[float]()
        self._primed_s, self._warmup_s, self._ok_before_refusals = 0.0, 0.0, 0

    def __call__(self, elapsed_s: float, counters: Counters) -> Ending | None:
        if counters.priming:
            self._primed_s = elapsed_s
            return _OUT_OF_TIME if elapsed_s > self._most_s / 2 else None
        started = counters.started
        self._times_s.append(max(0.0, elapsed_s))
        self._started.append(started)

        def overdue(still: int, limit_s: float) -> float:
            """At least this many of those `still` open began over `limit_s` ago."""
            before = float(np.interp(elapsed_s - limit_s, self._times_s, self._started))
            return still - (started - before)

        waiting, ended = counters.waiting, counters.ended
        late = max(0, overdue(waiting, self._ttft_s), overdue(started - ended, self._e2e_s))
        load = self._load
        self._warmup_s = self._warmup_s if counters.planned else elapsed_s
        self._ok_before_refusals = self._ok_before_refusals if counters.refused else counters.ok
        if elapsed_s < self._warmup_s + _SOONEST_S and not (self._has_rate and late > started / 2):
            late = 0  # a warm-up may be slow, unless most of its requests are overdue
        expected = self._requests or started / max(elapsed_s, _SOONEST_S) * (load.duration or 0)
        misses = counters.missed + late
        most = max(_FEWEST_MISSES, (self._allowed + _MARGIN) * expected)
        # Refusals cost a server little, so they do not swamp it.
        let_through = counters.ok - self._ok_before_refusals
        if counters.refused > self._refused:  # the first and the latest
            self._refused, self._refusals_s = counters.refused, [*self._refusals_s[:1], elapsed_s]
        unmeasured = 0 < let_through < _LET_THROUGH
        if self._refused_s and self._refusals_s:
            unmeasured = self._refusals_s[-1] - self._refusals_s[0] < self._refused_s + _SOONEST_S
        refusing = counters.refused > misses / 2 and unmeasured
        if elapsed_s > _SOONEST_S and misses > most and not refusing:
            detail = f"{misses:,.0f} requests had already missed, so it could not pass"
            return Ending("cut_short", detail, "clearly_failed")
        return _OUT_OF_TIME if self._primed_s + elapsed_s > self._most_s else None
