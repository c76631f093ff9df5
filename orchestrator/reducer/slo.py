"""Measures attainment of the SLO, over all requests and by tenant, and the latencies' intervals."""

import math
from collections.abc import Callable

import numpy as np

from orchestrator.columns.goodness import FROM_DUE, Latency, judged, worst_ratio_to_limit
from orchestrator.columns.percentiles import Floats, Ints, Mask, Samples
from orchestrator.columns.rows import Metric, Rows, metrics_of, or_zero
from orchestrator.columns.sections import SECTION_ROWS, Values
from orchestrator.judge import intervals
from orchestrator.judge.validity import SEND_FLOOR_MS
from orchestrator.reducer import doubt
from orchestrator.reducer.analysis import Analysis
from orchestrator.scenario.schema import Slo
from orchestrator.store.summary import PERCENTILES, Headline, Interval, Intervals, SloFigures

_LEAST_LENGTHS = 10  # a run must last this many times as long as a request to reach a steady state
_RECOVERY = 10  # times a stall's length: how long a server at 90% load takes to work off its burst
_MOST_MOMENTS = 1 << 20  # at which the effect of such bursts is followed


def attainments_of(run: Analysis) -> tuple[SloFigures | None, dict[str, SloFigures]]:
    """The summary's `slo` and `tenants`. A run with no `dataset.mix` has one tenant, named ""."""
    if not run.slo.limits:
        return None, {}
    undelayed = without_our_delay(run)
    whole = _attainment(run, run.slo, lambda r: np.ones_like(r.warmup), run.held_back, undelayed)
    names = {dataset.name for dataset in run.manifest.datasets if dataset.name}
    names |= run.requests.labels.codes["dataset"].keys()
    if len(names) < 2:
        return whole, {min(names, default=""): whole}
    sessions = run.requests.count(lambda r: r.measured & (r.turn <= 1))

    def of_tenant(name: str) -> SloFigures:
        def own(rows: Rows) -> Mask:
            return rows.where("dataset", name)

        # Sessions that never got a slot have no row to name their tenant, so each takes its share.
        share = run.requests.count(lambda r: own(r) & r.measured & (r.turn <= 1)) / max(1, sessions)
        return _attainment(run, run.slo, own, round(share * run.held_back), undelayed)

    return whole, {name: of_tenant(name) for name in sorted(names)}


def _attainment(
    run: Analysis, slo: Slo, own: Callable[[Rows], Mask], held_back: int, undelayed: Latency
) -> SloFigures:
    """Of the requests that `own` selects. The judge fills in the result."""
    limits = slo.limits

    def count(which: Callable[[Rows], Mask]) -> int:
        return run.requests.count(lambda r: own(r) & which(r))

    def ratios(of: Values) -> Samples:
        found = run.requests.samples(of)
        for left in range(held_back, 0, -SECTION_ROWS):
            found.add(np.full(min(left, SECTION_ROWS), np.inf))
        return found

    def over(name: str) -> int:
        limit = {name: limits[name]}
        return count(lambda r: r.answered & judged(r) & (worst_ratio_to_limit(r, limit) > 1))

    def sent(rows: Rows) -> Mask:
        return own(rows) & judged(rows) & ~rows.where("status", "client_error")

    seen = ratios(lambda r: worst_ratio_to_limit(r, limits)[own(r) & judged(r)])
    ideal = ratios(lambda r: worst_ratio_to_limit(r, limits, undelayed)[sent(r)])
    share, ideal_share = _good_share(seen), _good_share(ideal)
    interval = ideal_interval = intervals.attainment_interval(seen) if seen else None
    if (ideal_share, len(ideal)) != (share, len(seen)):
        ideal_interval = intervals.attainment_interval(ideal) if ideal else None
    misses = {name: over(name) for name in limits} | {
        "failed": count(lambda r: judged(r) & r.failed),
        "empty": count(lambda r: judged(r) & r.empty),
        "filtered": count(lambda r: judged(r) & r.filtered),
        "unfinished": count(lambda r: judged(r) & r.where("status", "unfinished")),
        "held_back": held_back,
    }
    answers = count(lambda r: r.measured & r.answered)
    in_one_piece = count(
        lambda r: r.measured & r.answered & r.came_at_once & (r.output_tokens >= 8)
    )
    good: float = count(lambda r: (worst_ratio_to_limit(r, limits) <= 1) & run.inside(r.end_s))
    if (
        run.manifest.start.warmup_s
    ):  # whose requests may be most of those, and met an emptier server
        good = (share or 0) * count(lambda r: (r.ok | r.failed) & run.inside(r.end_s))
    return SloFigures(
        attainment=share,
        interval=interval,
        judged=len(seen),
        attainment_without_our_delay=ideal_share,
        interval_without_our_delay=ideal_interval,
        judged_without_our_delay=len(ideal),
        one_piece_share=in_one_piece / answers if answers else None,
        goodput_per_s=run.per_s(good),
        target=slo.attainment,
        limits=limits,
        burst=round(intervals.miss_burst_size(ideal), 2),
        misses={name: count for name, count in misses.items() if count},
    )


def _good_share(ratios: Samples) -> float | None:
    count = len(ratios)
    return (count - int(ratios.above(1, np.array([count]))[0])) / count if count else None


def without_our_delay(run: Analysis) -> Latency:
    """Latencies with our own delay taken out.

    Requests that we sent late arrive in a burst, and the wait that this caused others goes too.
    """
    step_ms = max(1, 1000 * run.end_s / _MOST_MOMENTS)
    peaks_ms = np.zeros(int(1000 * run.end_s / step_ms) + 1)

    def moments(rows: Rows) -> tuple[Ints, Floats]:
        sent_ms = 1000 * or_zero(rows.sent_s)
        return (sent_ms // step_ms).astype(np.int64).clip(0, len(peaks_ms) - 1), sent_ms / _RECOVERY

    def first_ms(rows: Rows) -> Floats:
        return rows.or_waited("ttft_from_due") - or_zero(rows.charged_lag)

    for rows in run.requests:
        (places, worked_off_ms), late = moments(rows), rows.charged_lag > SEND_FLOOR_MS
        np.maximum.at(peaks_ms, places[late], (rows.charged_lag + worked_off_ms)[late])
    np.maximum.accumulate(peaks_ms, out=peaks_ms)
    quickest_ms = run.requests.least(lambda r: first_ms(r)[r.measured & r.answered])

    def latency(rows: Rows, metric: Metric) -> Floats:
        if metric not in FROM_DUE:
            return rows.respaced_tpot if metric == "tpot" else rows.respaced_max_itl
        (places, worked_off_ms), own_ms = moments(rows), or_zero(rows.charged_lag)
        queued_ms = first_ms(rows) - quickest_ms  # a burst cannot have added more than this
        others_ms = np.minimum(peaks_ms[places] - worked_off_ms - own_ms, queued_ms).clip(0)
        ideal_ms = doubt.without_our_delay(rows, metric)
        return np.where(np.isnan(ideal_ms), rows.waited - own_ms - others_ms, ideal_ms - others_ms)

    return latency


def latency_intervals(run: Analysis, growing: bool) -> tuple[Headline[Intervals], dict[str, int]]:
    """95% intervals for the headline percentiles, and how many requests each missing one needs."""
    needed: dict[str, int] = {}
    streams = run.per_s(run.requests.total(lambda r: (r.end_s - r.sent_s)[r.ok])) or 0

    def interval(ordered: Samples, name: str) -> Interval | None:
        level = PERCENTILES[name]
        if not ordered or run.statuses["unfinished"] > (1 - level / 100) * len(ordered) / 10:
            return None  # the slowest requests have no latency, since they did not finish
        burst = intervals.burst_size(ordered, level)
        wanted = max(intervals.samples_needed(level, burst), math.ceil(_LEAST_LENGTHS * streams))
        if len(ordered) < wanted:
            needed[name] = min(needed.get(name, wanted), wanted)
            return None
        low, high = intervals.percentile_interval(ordered, level, burst)
        return round(low, 6), round(high, 6)

    def of(metric: Metric) -> Intervals:
        if growing or not run.manifest.steady or not run.ok:  # there is no steady state
            return Intervals()
        ordered = run.latencies(metric)
        return Intervals(*(interval(ordered, name) for name in Intervals.__struct_fields__))

    return Headline(*map(of, metrics_of(Headline))), needed
