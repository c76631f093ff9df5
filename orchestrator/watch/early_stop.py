"""Ends a point once it is far past the limit, so as not to swamp a shared endpoint, or far behind."""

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
_OUTDONE = Ending("cut_short", "another setting serves far more", "outdone")
_LEAST_SILENCE_S = 10
_FAR_BEHIND, _ENOUGH_REQUESTS, _ENOUGH_ANSWERS, _ENOUGH_OF_WINDOW = 0.7, 100, 4, 0.25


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


class Outdone:
    """A `StopRule` for a tuning's point, given the leader's rate, slow answer and window."""

    def __init__(self, requests_per_s: float, answer_s: float, window_s: float) -> None:
        self._least_per_s, self._since_s, self._ok_before = _FAR_BEHIND * requests_per_s, 0.0, 0
        # Answers may end in waves, so it takes several of their lengths to see a rate.
        self._enough_s = max(
            _ENOUGH_REQUESTS / requests_per_s,
            _ENOUGH_ANSWERS * answer_s,
            _ENOUGH_OF_WINDOW * window_s,
        )
        self._window_s = window_s

    def __call__(self, elapsed_s: float, counters: Counters) -> Ending | None:
        if counters.priming or not counters.planned:  # it is warming up
            self._since_s, self._ok_before = elapsed_s, counters.ok
        seen_s = elapsed_s - self._since_s
        is_behind = counters.ok - self._ok_before < self._least_per_s * seen_s
        return _OUTDONE if is_behind and self._enough_s < seen_s < self._window_s else None


class Hung:
    """A `StopRule` for a tuning's point, given the leader's slow answer.

    Unlike `Freezes`, it needs no earlier output from this server, and one open request is enough.
    """

    def __init__(self, answer_s: float) -> None:
        self._most_s = max(_LEAST_SILENCE_S, _ENOUGH_ANSWERS * answer_s)
        self._progress, self._heard_s = 0, 0.0

    def __call__(self, elapsed_s: float, counters: Counters) -> Ending | None:
        progress = counters.chunks + counters.ended
        is_awaited = counters.planned and not counters.priming and counters.started > counters.ended
        if progress != self._progress or not is_awaited:
            self._progress, self._heard_s = progress, elapsed_s
        if elapsed_s - self._heard_s <= self._most_s:
            return None
        detail = f"the server had sent nothing for {self._most_s:.0f} s"
        return Ending("cut_short", detail, "clearly_failed")
