"""Says so while a run goes, if the server is not keeping up."""

import math

import numpy as np

from orchestrator.console import counted, number
from orchestrator.judge import overload
from orchestrator.plan.plan import Plan
from workers.client.counters import Counters
from workers.model.assignment import stage_at

_MOST_MOMENTS = 400
_CAUTION, _LASTING_S = 1.5, 2  # we look many times, and each look may err
_CLIENT_BEHIND_NS = 10**9  # with no rest for so long, the queue in its counts may be its own
_FIRST_WAVE = 0.85  # a batch ends over a while, and its first request alone gives too low a rate


class FallingBehind:
    def __init__(self, plan: Plan, start_ns: int, last_due_s: float | None) -> None:
        self.overloaded = False
        self._plan, self._start_ns = plan, start_ns
        self._sending_s = min(plan.stop_s or math.inf, last_due_s or math.inf)
        self._moments = [(0.0, 0, 0, 0, 0, 0, math.nan, math.nan)]  # as the fields of Counts
        self._block, self._kept_up_s = 0, 0.0
        self._told: set[tuple[float, bool]] = set()

    def news(self, elapsed_s: float, counters: Counters) -> str | None:
        """A line to say when overload first shows in a stage, and again once it has a rate."""
        if elapsed_s <= self._moments[-1][0]:
            return None
        if counters.busy_for_ns > _CLIENT_BEHIND_NS:
            self.overloaded, self._kept_up_s = False, elapsed_s
            return None
        counts, plan = self._note(elapsed_s, counters), self._plan
        since_s, until_s = 0.0, min(elapsed_s, self._sending_s)
        if plan.load.stages:
            stage = stage_at(plan.stages, until_s)
            since_s = min(span.start_s for span in plan.stages if span.number == stage.number)
        span = counts, since_s, until_s, _CAUTION
        queued = until_s > since_s and not plan.closed_loop and overload.queue_growth(*span)
        if not queued and not (until_s > since_s and overload.keeps_refusing(*span)):
            self._kept_up_s = elapsed_s
        self.overloaded = elapsed_s - self._kept_up_s > _LASTING_S
        if not self.overloaded:
            return None
        rate, busy_until_s = None, elapsed_s if counts.waiting[-1] else until_s
        if counts.ok[counts.at_s <= _FIRST_WAVE * elapsed_s].any():
            rate = overload.sustained_per_s(counts, since_s, busy_until_s)
        if (since_s, rate is not None) in self._told:
            return None
        self._told.add((since_s, rate is not None))
        offered = np.ptp(np.interp([since_s, until_s], counts.at_s, counts.offered))
        did = f"finishes about {number(rate)} requests/s"
        if rate is None:
            did = f"has finished {counted(counts.ok[-1], 'request')} in {elapsed_s:.0f} s"
        within = "within the cap (load.concurrency), " if plan.cap and queued else ""
        rest = f"{counts.unended[-1]:,.0f} are waiting or open" if queued else "it refuses the rest"
        return (
            f"Overloaded: {within}the server {did}, of {number(offered / (until_s - since_s))} "
            f"offered a second; {rest}. Ctrl-C ends the run and keeps its results."
        )

    def _note(self, elapsed_s: float, counters: Counters) -> overload.Counts:
        held = 0
        if self._plan.cap:
            due, self._block = self._plan.due_by(min(elapsed_s, self._sending_s), self._block)
            held = max(0, due - counters.taken)
        offered = counters.started + held
        if len(self._moments) > _MOST_MOMENTS:
            del self._moments[1::2]
        served = counters.ok, counters.refused, counters.waiting + held, offered - counters.ended
        answered_s, finished_s = (
            (at_ns - self._start_ns) / 1e9 if at_ns else math.nan
            for at_ns in (counters.newest_answered_ns, counters.newest_finished_ns)
        )
        self._moments.append((elapsed_s, offered, *served, answered_s, finished_s))
        dispersion = overload.planned_dispersion(self._plan.load)
        return overload.Counts(dispersion, *np.array(self._moments).T)
