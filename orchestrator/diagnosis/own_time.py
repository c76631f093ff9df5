"""The time to its first token that each request would have had alone."""

from dataclasses import dataclass

import numpy as np

from orchestrator.columns.percentiles import Floats
from orchestrator.steps.costs import PrefillCost, fit, pairs
from orchestrator.steps.timings import Spans, Timings, open_at

_FEWEST_QUICK = 5


@dataclass(frozen=True)
class OwnTime:
    entry_s: float  # what any prompt takes: the network, the frontend and a step
    cost: PrefillCost
    in_turn: bool  # the engine reads one prompt after another, so that they can queue
    told_apart: bool  # the run shows how much is `entry_s`, and how much the prompt's


class FirstTokens:
    """What the quickest first tokens show, with no help from the steps."""

    def __init__(self, timings: Timings) -> None:
        self._timings, sent_s, first_s = timings, timings.sent_s, timings.first_s
        self._ttft_s, fresh = first_s - sent_s, timings.fresh
        # These can have met no queue: none waited when they came, and the batch has been larger.
        below = open_at(first_s, timings.last_s, sent_s) < open_at(
            first_s, timings.last_s, first_s
        ).max(initial=1)
        self._unqueued = below & (open_at(sent_s, first_s, sent_s - 1e-6) == 0)
        self._unqueued[self._ttft_s.argmin()] = True
        self._quantile = 0.15 if self._unqueued.sum() >= 4 * _FEWEST_QUICK else 0.02
        self._columns = [np.ones(len(fresh)), fresh, pairs(timings.prompt, fresh)]
        columns = [
            each[self._unqueued] for each in (*self._columns, self._read_meanwhile(fresh) - fresh)
        ]
        # A few that were no quicker than the rest may have queued after all, so they give no slope.
        quick_s = self._ttft_s[self._unqueued]
        few = len(quick_s) < min(2 * _FEWEST_QUICK, len(fresh) / 3)
        self._varied = bool(fresh[self._unqueued].std() > 0.05 * fresh.mean())  # so a slope shows
        self.may_all_have_queued = bool(few and quick_s.min() > 0.3 * np.median(self._ttft_s))
        if self.may_all_have_queued:
            self._varied = False
            columns[1:] = [np.zeros(len(quick_s))] * 3
        self.entry_s, token_s, pair_s, _ = fit(columns, quick_s, self._quantile)
        self.cost = PrefillCost(0, token_s, pair_s)
        self.read_s = self.cost.of(timings.prompt, fresh)

    def own_time(self, reading: PrefillCost | None, told_s: Floats) -> OwnTime:
        """`reading` is what the steps showed, and `told_s` the server's own figure for each, or NaN."""
        timings, ttft_s = self._timings, self._ttft_s
        if reading is None and (told := ~np.isnan(told_s)).sum() >= _FEWEST_QUICK:
            reading = PrefillCost(*fit([each[told] for each in self._columns], told_s[told], 0.15))
        if reading is None:
            return self._without_steps()
        read_s = reading.of(timings.prompt, timings.fresh)
        if read_s.mean() < 0.3 * self.read_s.mean():  # as when prefill has its own GPUs
            return OwnTime(self.entry_s, self.cost, in_turn=False, told_apart=True)
        entry_s = self._least(ttft_s - self._read_meanwhile(read_s))
        entry_s = max(0, min(entry_s, float(np.quantile(ttft_s - read_s, 0.1))))
        shows = bool(read_s.mean() > 0.25 * timings.gap_s / timings.tokens_a_chunk)
        return OwnTime(entry_s, reading, in_turn=True, told_apart=self._varied or shows)

    def _without_steps(self) -> OwnTime:
        timings, ttft_s, entry_s, cost = self._timings, self._ttft_s, self.entry_s, self.cost
        if self._unqueued.sum() < 8 * _FEWEST_QUICK or not self._varied:
            most_s = float(np.quantile(ttft_s / timings.fresh, 0.05))
            if (token_s := min(_slowing_s(timings), most_s)) > 0.3 * cost.token_s:
                entry_s = self._least(ttft_s - token_s * timings.fresh)
                cost = PrefillCost(0, token_s, 0)
        in_turn = fit_in_turn(timings, cost)
        return OwnTime(
            entry_s,
            cost,
            in_turn,
            told_apart=self._varied or cost.token_s * timings.fresh.mean() > 0.1 * entry_s,
        )

    def _least(self, seconds: Floats) -> float:
        return max(0, float(np.quantile(seconds[self._unqueued], self._quantile)))

    def _read_meanwhile(self, amounts: Floats) -> Floats:
        """The sum over the prompts that were read while each waited, its own included."""
        timings, order = self._timings, np.argsort(self._timings.first_s)
        totals, ordered_s = np.append(0, amounts[order].cumsum()), timings.first_s[order]
        until = ordered_s.searchsorted(timings.first_s + 0.3 * timings.gap_s, "right")
        return np.asarray(totals[until] - totals[ordered_s.searchsorted(timings.sent_s, "right")])


def fit_in_turn(timings: Timings, cost: PrefillCost) -> bool:
    """Whether the first tokens came late enough for their prompts to have been read one at a time."""
    read_s = cost.of(timings.prompt, timings.fresh)
    too_quick = backlog_waits_s(timings, read_s) + read_s > 2 * (timings.first_s - timings.sent_s)
    return bool(too_quick.mean() < 0.1)


def _slowing_s(timings: Timings) -> float:
    """What each token of another's prompt added to an answer's time, for want of its gaps."""
    order = np.argsort(timings.first_s)
    totals, firsts_s = np.append(0, timings.fresh[order].cumsum()), timings.first_s[order]
    since, until = (firsts_s.searchsorted(s, "right") for s in (timings.first_s, timings.last_s))
    columns = [timings.output, timings.output * timings.streams, totals[until] - totals[since]]
    return float(fit(columns, timings.last_s - timings.first_s, 0.4)[2])


def read_in_turn(timings: Timings, read_s: Floats) -> tuple[Floats, Floats]:
    """When each prompt was read, if they were read in turn and each as late as it can have been."""
    order = np.argsort(timings.first_s, kind="stable")
    totals_s = read_s[order].cumsum()
    until_s = np.minimum.accumulate((timings.first_s[order] - totals_s)[::-1])[::-1] + totals_s
    found = np.empty((2, len(order)))
    found[:, order] = until_s - read_s[order], until_s
    return found[0], found[1]


def backlog_waits_s(timings: Timings, read_s: Floats) -> Floats:
    """How long each would have waited for earlier prompts, with no limit on the batch."""
    order = np.argsort(timings.sent_s, kind="stable")
    before_s = read_s[order].cumsum() - read_s[order]
    idle_s = timings.sent_s[order] - before_s
    waits_s = np.empty(len(order))
    waits_s[order] = np.maximum.accumulate(idle_s) - idle_s
    return waits_s


def reading_spans(timings: Timings, read_s: Floats, counted_s: Floats) -> Spans:
    """`counted_s` of the time in which each prompt was read."""
    since_s, until_s = read_in_turn(timings, read_s)
    order = np.argsort(until_s, kind="stable")
    return Spans(since_s[order], until_s[order], counted_s[order])
