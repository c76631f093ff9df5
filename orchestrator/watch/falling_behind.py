"""Says so while a run goes, if the server is not keeping up."""

import math

import numpy as np

from orchestrator.console import counted, number
from orchestrator.judge import overload
from orchestrator.judge.slo import allows
from orchestrator.plan.plan import Plan
from orchestrator.watch.freezes import Freezes
from workers.client.counters import Counters
from workers.model.assignment import stage_at

_MOST_MOMENTS = 400
_CAUTION, _LASTING_S = 1.5, 2  # stricter than the verdict, since we test every round
_RECOVERED_S = 10
_CLIENT_BEHIND_NS = 10**9  # a client that is busy for so long may be the cause of the queue
# The first answers to end are the short ones, or part of a batch, and give a rate that is far off. So
# a rate must rest on many answers or a long time, and have held for the last part of that time.
_MANY_ANSWERS, _LONG_S = 100, 40
_HELD_SHARE, _HELD_S, _SETTLED = 0.3, 9, 0.1


class FallingBehind:
    def __init__(
        self, plan: Plan, start_ns: int, last_due_s: float | None, target: float | None = None
    ) -> None:
        """`target` is the SLO's attainment, if there is an SLO."""
        self.overloaded, self.freezes = False, Freezes()
        self._target = target
        self._plan, self._start_ns = plan, start_ns
        self._sending_s = min(plan.stop_s or math.inf, last_due_s or math.inf)
        self._moments = [(0.0, 0, 0, 0, 0, 0, math.nan, math.nan)]  # as the fields of Counts
        self._block, self._kept_up_s, self._overloaded_s = 0, 0.0, 0.0
        self._told: set[tuple[float, bool]] = set()

    def news(self, elapsed_s: float, counters: Counters) -> str | None:
        """A line to say when overload first shows in a stage, once it has a rate, and if it ends.

        A freeze is no overload, and neither is the backlog that it leaves.
        """
        if elapsed_s <= self._moments[-1][0]:
            return None
        if counters.busy_for_ns > _CLIENT_BEHIND_NS:
            self.overloaded, self._kept_up_s = False, elapsed_s
            return None
        plan, unended = self._plan, self._note(elapsed_s, counters)
        if (told := self.freezes.news(elapsed_s, counters)) or self.freezes.frozen:
            self.overloaded, self._kept_up_s = False, elapsed_s
            return told
        since_s, until_s = 0.0, min(elapsed_s, self._sending_s)
        if plan.load.stages:
            stage = stage_at(plan.stages, until_s)
            since_s = min(span.start_s for span in plan.stages if span.number == stage.number)
        since_s = max(since_s, self.freezes.last_ended_s)
        queued, refusing = self._tested(elapsed_s, counters, unended, since_s, until_s)
        if not (queued or refusing):
            self._kept_up_s = elapsed_s
        lasted = elapsed_s - self._kept_up_s > _LASTING_S
        self.overloaded = lasted and (self.overloaded or not self.freezes.suspected)
        if self.overloaded:
            self._overloaded_s = elapsed_s
        elif self._told & {(since_s, False), (since_s, True)} and self._has_recovered(elapsed_s):
            self._told -= {(since_s, False), (since_s, True)}
            return "The server keeps up again."
        if not self.overloaded or (since_s, True) in self._told:
            return None
        return self._overload_line(elapsed_s, since_s, until_s, queued=queued)

    def _tested(
        self, elapsed_s: float, counters: Counters, unended: int, since_s: float, until_s: float
    ) -> tuple[bool, bool]:
        """Whether the queue grew, and whether refusals went on. Each is tested only if it could be."""
        is_backed_up = unended > overload.LEAST_QUEUE or until_s < elapsed_s
        may_queue = is_backed_up and not self._plan.closed_loop
        # As in the verdict, refusals that the SLO allows are no overload.
        excused = self._target and allows(self._target, counters.missed / max(1, counters.judged))
        may_refuse = bool(counters.refused and not excused)
        if until_s <= since_s or not (may_queue or may_refuse):
            return False, False
        span = self._counts(), since_s, until_s, _CAUTION
        queued = may_queue and bool(overload.queue_growth(*span))
        return queued, may_refuse and overload.keeps_refusing(*span)

    def _counts(self) -> overload.Counts:
        dispersion = overload.planned_dispersion(self._plan.load)
        return overload.Counts(dispersion, *np.array(self._moments).T)

    def _overload_line(
        self, elapsed_s: float, since_s: float, until_s: float, *, queued: bool
    ) -> str | None:
        """None if it has been said. It is said again once the server's rate is known."""
        counts = self._counts()
        offered = np.ptp(np.interp([since_s, until_s], counts.at_s, counts.offered))
        offered_per_s = offered / (until_s - since_s)
        rate = _settled_rate(counts, since_s, elapsed_s if counts.waiting[-1] else until_s)
        rate = rate if rate and rate < offered_per_s else None
        if (since_s, rate is not None) in self._told:
            return None
        self._told.add((since_s, rate is not None))
        did = f"finishes about {number(rate)} requests/s"
        if rate is None:
            did = f"has finished {counted(counts.ok[-1], 'request')} in {elapsed_s:.0f} s"
        within = "within the cap (load.concurrency), " if self._plan.cap and queued else ""
        rest = f"{counts.unended[-1]:,.0f} are waiting or open" if queued else "it refuses the rest"
        return (
            f"Overloaded: {within}the server {did}, of {number(offered_per_s)} "
            f"offered a second; {rest}. Ctrl-C ends the run and keeps its results."
        )

    def _has_recovered(self, elapsed_s: float) -> bool:
        return self._overloaded_s + _RECOVERED_S < elapsed_s < self._sending_s

    def _note(self, elapsed_s: float, counters: Counters) -> int:
        """Returns how many requests are open, or waiting for the cap."""
        held = 0
        if self._plan.cap:
            due, self._block = self._plan.due_by(min(elapsed_s, self._sending_s), self._block)
            held = max(0, due - counters.taken + counters.joined)
        offered = counters.started + held
        if len(self._moments) > _MOST_MOMENTS:
            del self._moments[1::2]
        served = counters.ok, counters.refused, counters.waiting + held, offered - counters.ended
        answered_s, finished_s = (
            (at_ns - self._start_ns) / 1e9 if at_ns else math.nan
            for at_ns in (counters.newest_answered_ns, counters.newest_finished_ns)
        )
        self._moments.append((elapsed_s, offered, *served, answered_s, finished_s))
        return offered - counters.ended


def _settled_rate(counts: overload.Counts, since_s: float, until_s: float) -> float | None:
    answers = np.ptp(np.interp([since_s, until_s], counts.at_s, counts.ok))
    if answers < _MANY_ANSWERS and until_s - since_s < _LONG_S:
        return None
    ends_s = np.linspace(until_s - min(_HELD_S, _HELD_SHARE * (until_s - since_s)), until_s, 4)
    rates = [overload.sustained_per_s(counts, since_s, end_s) or 0 for end_s in ends_s]
    return rates[-1] if max(rates) - min(rates) < _SETTLED * rates[-1] else None
