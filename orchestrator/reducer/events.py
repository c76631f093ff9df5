"""What each event cost: the requests that failed or missed, and the time until service was back.

A request is bad if it failed or missed the SLO. With no SLO, the limits are a little above what the
requests before the first event took, leaving out any cold start.

In order of due time, an event is followed by a stretch in which bad requests are common, and then by
one in which they are as rare as usual. The boundary is put where those two shares explain the requests
best, so a lone miss long after does not prolong the outage. Service is back when the last bad request
of that stretch failed, or got its tokens again. The fault may have lasted longer unseen, so we also
give the time by which enough good requests rule that out.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from orchestrator.columns import goodness
from orchestrator.columns.percentiles import Floats, Mask, percentile
from orchestrator.columns.rows import Metric, Rows, only, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import EventFigures
from workers.model.record import FAILURES

_BIN_S, _MOST_BINS = 0.02, 200_000
_LEEWAY = 1.5  # with no SLO, a limit is this many times the earlier p99, plus its floor
_FLOORS_MS = {"ttft_ms": 50.0, "tpot_ms": 2.0, "e2e_ms": 50.0}
_LATEST = 75  # the requests past this percentile of those before the first event count as warm
_COLD_SHARE, _COLD_BINS = 0.15, 200  # in a cold start, over this share are worse than those
_LEAST_GOOD, _LEAST_GOOD_S = 5, 1  # good requests and seconds needed for service to count as back
_ESCAPES = 4  # a fault is ruled out once it would have caused this many bad requests (98% sure)
_TOGETHER_S = 0.4  # events this close count as one; no round number, or jitter would decide
_EVIDENCE = 3  # the logarithm of how much likelier than chance a bad stretch must be


def events_of(run: Analysis) -> list[EventFigures]:
    if not (entries := sorted(run.manifest.events, key=lambda entry: entry.at_ns)):
        return []
    starts_s = [(entry.at_ns - run.manifest.start_ns) / 1e9 for entry in entries]

    before = partial(_between, since_s=_warm_from_s(run, starts_s[0]), until_s=starts_s[0])
    has_limits = any(goal.limits for goal in run.goals if not goal.by_session)
    usual_limits = {} if has_limits else _usual_limits(run, before, 99)

    def bad(rows: Rows) -> Mask:
        ratios = goodness.worst_ratio_to_limit(rows, usual_limits or run.limits(rows))
        return np.asarray(~rows.where("status", "cancelled") & (ratios > 1))

    settled = run.requests.count(lambda r: before(r) & r.measured)
    usual = run.requests.count(lambda r: before(r) & r.measured & bad(r)) / max(1, settled)
    target = min((goal.attainment for goal in run.goals), default=run.scenario.slo.attainment)
    usual = min(0.5, max(0.002, 1 - target, 0 if has_limits else usual))
    found = []
    for entry, at_s in zip(entries, starts_s, strict=True):
        later_s = [each for each in starts_s if each > at_s + _TOGETHER_S] + [math.inf]
        until_s = entry.until_ns and (entry.until_ns - run.manifest.start_ns) / 1e9

        def hit(rows: Rows, at_s: float = at_s, next_s: float = later_s[0]) -> Mask:
            return np.asarray(bad(rows) & (rows.end_s >= at_s) & (_over_s(rows, at_s) < next_s))

        failed = run.requests.count(lambda r: hit(r) & r.where("status", *FAILURES))
        timeline = _Timeline(run, at_s, bad)
        back_s = next(filter(None, (timeline.back_s(each, usual) for each in later_s)), None)
        after_s, by_s = (round(max(0, s - at_s), 3) for s in back_s) if back_s else (None, None)
        found.append(
            EventFigures(
                at_s=round(at_s, 3),
                action=entry.action,
                replica=entry.replica,
                duration_s=round(until_s - at_s, 3) if until_s else None,
                failed=failed,
                missed=run.requests.count(hit) - failed,
                recovered_after_s=after_s,
                recovered_by_s=by_s,
                error=entry.error,
            )
        )
    return found


def _between(rows: Rows, since_s: float, until_s: float) -> Mask:
    inside = (rows.due_s >= since_s) & (rows.end_s < until_s)
    return np.asarray(inside & ~rows.where("status", "cancelled"))


def _warm_from_s(run: Analysis, first_s: float) -> float:
    """The end of any opening stretch in which many requests were far worse than those after it."""
    before = partial(_between, since_s=0, until_s=first_s)
    if not (due_s := run.requests.samples(lambda r: r.due_s[before(r)])):
        return 0
    latest_s = percentile(due_s, _LATEST)
    limits = _usual_limits(run, partial(before, since_s=latest_s), 90)
    edges_s = np.linspace(0, latest_s, _COLD_BINS + 1)

    def excess(rows: Rows) -> Floats:
        early = before(rows) & (rows.due_s < latest_s)
        worse = goodness.worst_ratio_to_limit(rows, limits)[early] > 1
        bins = edges_s.searchsorted(rows.due_s[early], "right")
        return np.bincount(bins, worse - _COLD_SHARE, len(edges_s)).astype(float)

    return float(edges_s[np.cumsum(sum(run.requests.map(excess))).argmax()])


def _usual_limits(run: Analysis, usual: Callable[[Rows], Mask], percent: float) -> dict[str, float]:
    streamed = run.requests.total(lambda r: r.chunks) > 0
    metrics: dict[str, Metric] = (
        {"ttft_ms": "ttft_from_due", "tpot_ms": "tpot"} if streamed else {"e2e_ms": "e2e_from_due"}
    )
    limits = {}
    for name, metric in metrics.items():
        earlier = run.requests.samples(partial(_earlier, metric=metric, usual=usual))
        if earlier:
            limits[name] = _LEEWAY * percentile(earlier, percent) + _FLOORS_MS[name]
    return limits


def _earlier(rows: Rows, metric: Metric, usual: Callable[[Rows], Mask]) -> Floats:
    return only(rows.answered & usual(rows), rows[metric])


def _over_s(rows: Rows, at_s: float) -> Floats:
    """When each request failed or got tokens again. For one that we gave up on, its due time."""
    flowing_s = (
        np.fmax(np.fmin(rows.first_token_s, rows.end_s), at_s) + or_zero(rows.max_itl) / 1000
    )
    over_s = np.where(rows.where("status", "ok"), np.fmin(flowing_s, rows.end_s), rows.end_s)
    return np.where(
        rows.where("status", "timeout", "unfinished"), np.fmax(rows.due_s, at_s), over_s
    )


class _Timeline:
    """The requests from an event on, in bins by due time. Those that were open then are in the first."""

    def __init__(self, run: Analysis, at_s: float, bad: Callable[[Rows], Mask]) -> None:
        bin_s = max(_BIN_S, run.end_s / _MOST_BINS)
        size = int(max(0, run.end_s - at_s) / bin_s) + 1

        def binned(rows: Rows) -> tuple[Floats, Floats]:
            touched = (rows.end_s >= at_s) & ~rows.where("status", "cancelled")
            bins = ((rows.due_s - at_s) // bin_s).clip(0, size - 1).astype(np.int64)
            hurt, latest_s = touched & bad(rows), np.zeros((2, size))
            np.maximum.at(latest_s[0], bins[hurt], _over_s(rows, at_s)[hurt])
            np.maximum.at(latest_s[1], bins[touched], rows.end_s[touched])
            counts = [np.bincount(bins[each], minlength=size) for each in (touched, hurt)]
            return np.array(counts, float), latest_s

        counts, latest_s = run.requests.counts_and_maxima(binned)
        self._at_s, self._bin_s = at_s, bin_s
        (self._all, self._bad), (self._over_s, self._ended_s) = counts, latest_s

    def back_s(self, next_s: float, usual: float) -> tuple[float, float] | None:
        """When service was back, and when at the latest, by the requests over before `next_s`."""
        clear = np.maximum.accumulate(self._ended_s) < next_s
        totals, bads = self._all[clear].cumsum(), self._bad[clear].cumsum()
        if not len(totals) or not totals[-1]:
            return None
        shares = (bads / totals.clip(1)).clip(usual, 1 - 1e-9)
        evidence = bads * np.log(shares / usual) + (totals - bads) * np.log(
            (1 - shares) / (1 - usual)
        )
        if evidence[last := int(evidence.argmax())] < _EVIDENCE:
            return self._at_s, self._at_s
        after, bad_after = totals[-1] - totals[last], bads[-1] - bads[last]
        lasted_s = (np.flatnonzero(self._all[clear])[-1] - last) * self._bin_s
        telling = _ESCAPES / shares[last]
        enough = after >= max(_LEAST_GOOD, telling) and lasted_s >= _LEAST_GOOD_S
        rare = bad_after <= max(2 * usual, shares[last] / 10) * after + 1
        if not (enough and rare):
            return None
        over_s = float(self._over_s[: last + 1].max())
        sure = int(totals.searchsorted(totals[last] + telling))
        return over_s, max(over_s, self._at_s + (sure + 1) * self._bin_s)
