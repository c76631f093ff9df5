"""Judges a run against its SLO, and says how sure its figures are.

A pass is a promise about more requests than these, so it needs the whole interval for attainment.
A fail is a fact about this run, so it needs only more misses than a few strays would explain.
"""

import math
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.columns.goodness import FROM_DUE, Latency, judged, worst_ratio_to_limit
from orchestrator.columns.percentiles import Floats, Ints, Samples
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.columns.sections import SECTION_ROWS, Values
from orchestrator.console import percent
from orchestrator.judge import intervals
from orchestrator.reducer import doubt
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import PERCENTILES, Headline, Interval, Intervals, SloFigures

FAILURES_ALLOWED = 0.01  # the share that counts as coping, where no SLO says
_LEAST_LENGTHS = 10  # of one request, for a run to have left its start behind
_TOO_SHORT = "the run is too short to tell"
_RECOVERY = 10  # times a stall's length: how long a server at 90% load takes to work off its burst
_MOST_MOMENTS = 1 << 20  # at which the effect of such bursts is followed


class _Verdict(NamedTuple):
    share: float | None
    interval: Interval | None
    result: Literal["pass", "fail", "inconclusive"]
    why: str | None = None  # it is inconclusive


def judge_slo(run: Analysis, growing: bool) -> tuple[SloFigures | None, str | None]:
    """The summary's `slo`, and what our own delay did to the verdict, if anything."""
    if not (limits := run.slo.limits):
        return None, None
    seen = _ratios(run, lambda r: worst_ratio_to_limit(r, limits)[judged(r)])
    verdict, in_doubt, undelayed = _judge(run, seen, growing), None, _without_our_delay(run)
    others = _ratios(
        run,
        lambda r: worst_ratio_to_limit(r, limits, undelayed)[
            judged(r) & ~r.where("status", "client_error")
        ],
    )
    ideal = verdict if _good(others) == _good(seen) else _judge(run, others, growing)
    if ideal.result != verdict.result:
        in_doubt = (
            f"Our own delay decides the SLO: {percent(verdict.share)} of requests met it as measured "
            f"({verdict.result}), and {percent(ideal.share)} without our delay ({ideal.result})."
        )
        verdict = verdict._replace(result="inconclusive", why="our own delay decides it")

    def over(name: str) -> int:
        return run.requests.count(
            lambda r: r.ok & judged(r) & (worst_ratio_to_limit(r, {name: limits[name]}) > 1)
        )

    misses = {name: over(name) for name in limits} | {"failed": run.digest.failures.total()}
    misses |= {"unfinished": run.statuses["unfinished"], "held_back": run.held_back}
    needed = math.inf
    if verdict.interval and verdict.why == _TOO_SHORT:
        needed = intervals.requests_to_settle(*_good(seen), verdict.interval[0], run.slo.attainment)
    good = run.requests.count(
        lambda r: (worst_ratio_to_limit(r, limits) <= 1) & run.inside(r.end_s)
    )
    return SloFigures(
        attainment=verdict.share,
        attainment_without_our_delay=ideal.share,
        goodput_per_s=run.per_s(good),
        result=verdict.result,
        why=verdict.why,
        interval=verdict.interval,
        target=run.slo.attainment,
        limits=limits,
        judged=len(seen),
        requests_needed=math.ceil(needed) if needed < math.inf else None,
        burst=round(intervals.miss_burst_size(others), 2),
        misses={name: count for name, count in misses.items() if count},
    ), in_doubt


def _ratios(run: Analysis, of: Values) -> Samples:
    ratios = run.requests.samples(of)
    for left in range(run.held_back, 0, -SECTION_ROWS):
        ratios.add(np.full(min(left, SECTION_ROWS), np.inf))
    return ratios


def _good(ratios: Samples) -> tuple[float, int]:
    """The share that met the SLO, and of how many."""
    count = len(ratios)
    return (count - int(ratios.above(1, np.array([count]))[0])) / max(1, count), count


def _without_our_delay(run: Analysis) -> Latency:
    """Requests that we sent late arrive in a burst, which delays others until it is worked off."""
    step_ms = max(1, 1000 * run.end_s / _MOST_MOMENTS)
    peaks_ms = np.zeros(int(1000 * run.end_s / step_ms) + 1)

    def moments(rows: Rows) -> tuple[Ints, Floats]:
        sent_ms = 1000 * or_zero(rows.sent_s)
        return (sent_ms // step_ms).astype(np.int64).clip(0, len(peaks_ms) - 1), sent_ms / _RECOVERY

    def first_ms(rows: Rows) -> Floats:
        return rows.or_waited("ttft_from_due") - or_zero(rows.charged_lag)

    for rows in run.requests:
        (places, worked_off_ms), late = moments(rows), rows.charged_lag > doubt.SEND_FLOOR_MS
        np.maximum.at(peaks_ms, places[late], (rows.charged_lag + worked_off_ms)[late])
    np.maximum.accumulate(peaks_ms, out=peaks_ms)
    quickest_ms = run.requests.least(lambda r: first_ms(r)[r.ok])

    def latency(rows: Rows, metric: str) -> Floats:
        if metric not in FROM_DUE:
            return rows[f"respaced_{metric}"]
        (places, worked_off_ms), own_ms = moments(rows), or_zero(rows.charged_lag)
        queued_ms = first_ms(rows) - quickest_ms  # no more than this is the burst's
        others_ms = np.minimum(peaks_ms[places] - worked_off_ms - own_ms, queued_ms).clip(0)
        ideal_ms = doubt.without_our_delay(rows, metric)
        return np.where(np.isnan(ideal_ms), rows.waited - own_ms - others_ms, ideal_ms - others_ms)

    return latency


def _judge(run: Analysis, ratios: Samples, growing: bool) -> _Verdict:
    if not len(ratios):
        return _Verdict(None, None, "inconclusive", "no request was judged")
    (share, count), target = _good(ratios), run.slo.attainment
    interval = intervals.attainment_interval(ratios)
    in_one_piece = run.requests.count(lambda r: r.ok & (r.chunks < 2) & (r.output_tokens >= 8))
    if run.manifest.state in ("interrupted", "running", "aborted"):
        why = "the run did not finish"
    elif share < target and (
        growing or target == 1 or intervals.plainly_below(share, count, target)
    ):
        return _Verdict(share, interval, "fail")
    elif (run.slo.tpot_ms or run.slo.max_itl_ms) and in_one_piece > run.ok / 2:
        why = "most answers came in one piece, with no time between tokens to judge"
    elif growing:
        why = "the queue was still growing"
    elif interval[0] >= target or target == 1:
        return _Verdict(share, interval, "pass")
    else:
        why = _TOO_SHORT
    return _Verdict(share, interval, "inconclusive", why)


def latency_intervals(run: Analysis, growing: bool) -> tuple[Headline[Intervals], dict[str, int]]:
    """95% intervals for the headline percentiles, and how many requests each missing one needs."""
    needed: dict[str, int] = {}
    streams = run.per_s(run.requests.total(lambda r: (r.end_s - r.sent_s)[r.ok])) or 0

    def interval(ordered: Samples, name: str) -> Interval | None:
        level = PERCENTILES[name]
        if not ordered or run.statuses["unfinished"] > (1 - level / 100) * len(ordered) / 10:
            return None  # its tail was cut off
        burst = intervals.burst_size(ordered, level)
        wanted = max(intervals.samples_needed(level, burst), math.ceil(_LEAST_LENGTHS * streams))
        if len(ordered) < wanted:
            needed[name] = min(needed.get(name, wanted), wanted)
            return None
        low, high = intervals.percentile_interval(ordered, level, burst)
        return round(low, 6), round(high, 6)

    def of(metric: str) -> Intervals:
        if growing or not run.manifest.steady or not run.ok:  # no one true percentile to bound
            return Intervals()
        ordered = run.latencies(metric)
        return Intervals(*(interval(ordered, name) for name in Intervals.__struct_fields__))

    return Headline(*map(of, Headline.__struct_fields__)), needed
