"""Measures attainment of the SLO, over all requests and by tenant, and the latencies' intervals."""

import math
from collections.abc import Callable
from functools import partial
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from orchestrator.columns.goodness import FROM_DUE, Latency, Limits, judged, worst_ratio_to_limit
from orchestrator.columns.percentiles import Floats, Ints, Mask, Samples
from orchestrator.columns.pieces import SECTION_ROWS
from orchestrator.columns.rows import Metric, Rows, metrics_of, or_zero
from orchestrator.columns.sections import Values
from orchestrator.judge import intervals
from orchestrator.judge.validity import SEND_FLOOR_MS
from orchestrator.reducer import doubt
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.answers import sample_worth
from orchestrator.reducer.chains import WholeSessions
from orchestrator.reducer.trends import steady_tenants
from orchestrator.scenario.tenants import Goal
from orchestrator.store.summary import (
    PERCENTILES,
    Headline,
    Interval,
    Intervals,
    Overload,
    SloFigures,
)
from workers.model.record import FAILURES
from workers.model.said import BAD_OUTCOMES

_LEAST_LENGTHS = 10  # a run must last this many times as long as a request to reach a steady state
_RECOVERY = 10  # times a stall's length: how long a server at 90% load takes to work off its burst
_MOST_MOMENTS = 1 << 20  # at which the effect of such bursts is followed


def attainments_of(
    run: Analysis, sessions: WholeSessions | None, overload: Overload | None
) -> tuple[SloFigures | None, dict[str, SloFigures]]:
    """The summary's `slo` and `tenants`. A run with no `dataset.mix` has one tenant, named ""."""
    if not (goals := run.goals):
        return None, {}
    undelayed, of_requests = without_our_delay(run), [goal for goal in goals if not goal.by_session]
    begun = run.requests.count(lambda r: r.measured & (r.turn <= 1))
    steady = (
        steady_tenants(run, overload)
        if overload and overload.queued and len(of_requests) > 1
        else []
    )

    def of_goal(goal: Goal) -> SloFigures:
        # Sessions that never got a slot have no row to name their tenant, so each takes its share.
        own = run.requests.count(lambda r: r.of_tenant(*goal.datasets) & r.measured & (r.turn <= 1))
        held_back = (
            round(own / begun * run.held_back) if begun else run.held_back // len(of_requests)
        )
        if goal.by_session and sessions:
            found = _of_sessions(run, goal, sessions, held_back)
        else:
            found = _of_requests(run, goal, lambda _: goal.limits, held_back, undelayed)
        return replace(found, is_steady=set(goal.datasets) <= set(steady))

    tenants = {goal.name: of_goal(goal) for goal in goals}
    if len(of_requests) == 1:
        return tenants[of_requests[0].name], tenants
    each = [(goal.attainment, tenants[goal.name].judged + 1e-9) for goal in of_requests]
    target = round(fmean(*zip(*each, strict=True)), 9)
    whole = Goal("", ("",), run.common_limits, target)
    return _of_requests(run, whole, run.limits, run.held_back, undelayed), tenants


def _of_requests(
    run: Analysis,
    goal: Goal,
    limits_of: Callable[[Rows], Limits],
    held_back: int,
    undelayed: Latency,
) -> SloFigures:
    def own(rows: Rows) -> Mask:
        return rows.of_tenant(*goal.datasets)

    def count(which: Callable[[Rows], Mask]) -> int:
        return run.requests.count(lambda r: own(r) & which(r))

    def over(rows: Rows, name: str) -> Mask:
        limit = {name: limits_of(rows)[name]}
        return np.asarray(rows.right & judged(rows) & (worst_ratio_to_limit(rows, limit) > 1))

    def sent(rows: Rows) -> Mask:
        return own(rows) & judged(rows) & ~rows.where("status", "client_error")

    def with_outcome(outcome: str) -> int:
        return count(lambda r: judged(r) & r.where("check", outcome))

    names = limits_of(next(iter(run.requests)))
    misses = {name: count(partial(over, name=name)) for name in names} | {
        "failed": count(lambda r: judged(r) & r.failed),
        "empty": count(lambda r: judged(r) & r.empty),
        "filtered": count(lambda r: judged(r) & r.filtered),
        **{str(outcome): with_outcome(outcome) for outcome in BAD_OUTCOMES},
        "presumed_bad": count(lambda r: judged(r) & r.bad & ~r.checked),
        "unfinished": count(lambda r: judged(r) & r.where("status", "unfinished")),
    }
    found = _figures(
        run,
        goal,
        lambda r: worst_ratio_to_limit(r, limits_of(r))[own(r) & judged(r)],
        lambda r: worst_ratio_to_limit(r, limits_of(r), undelayed)[sent(r)],
        misses,
        held_back,
    )
    answers = count(lambda r: r.measured & r.answered)
    in_one_piece = count(
        lambda r: r.measured & r.answered & r.came_at_once & (r.output_tokens >= 8)
    )
    good: float = count(
        lambda r: (worst_ratio_to_limit(r, limits_of(r)) <= 1) & run.inside(r.end_s)
    )
    if run.manifest.start.warmup_s:  # its requests may be most of those, and met an emptier server
        ended = count(
            lambda r: r.where("status", "ok", *FAILURES) & ~r.stale_key & run.inside(r.end_s)
        )
        good = min(ended, (found.attainment or 0) * (ended + misses["unfinished"]))
    return replace(
        found,
        one_piece_share=in_one_piece / answers if answers else None,
        goodput_per_s=run.per_s(good),
    )


def _of_sessions(run: Analysis, goal: Goal, sessions: WholeSessions, held_back: int) -> SloFigures:
    limit_ms = goal.limits["session_ms"]

    def own(rows: Rows) -> Mask:
        return rows.of_tenant(*goal.datasets) & sessions.judged(rows, limit_ms)

    def late(rows: Rows) -> Mask:
        return np.asarray(~sessions.is_spoiled(rows) & (sessions.ratios(rows, limit_ms) > 1))

    misses = {
        "session_ms": run.requests.count(lambda r: own(r) & late(r)),
        "spoiled": run.requests.count(lambda r: own(r) & sessions.is_spoiled(r)),
    }
    found = _figures(
        run,
        goal,
        lambda r: sessions.ratios(r, limit_ms)[own(r)],
        lambda r: sessions.ratios(r, limit_ms, without_our_delay=True)[own(r)],
        misses,
        held_back,
    )
    begun = run.requests.count(lambda r: r.of_tenant(*goal.datasets) & r.measured & (r.turn == 1))
    return replace(found, goodput_per_s=run.per_s((found.attainment or 0) * (begun + held_back)))


def _figures(
    run: Analysis,
    goal: Goal,
    as_seen: Values,
    undelayed: Values,
    misses: dict[str, int],
    held_back: int,
) -> SloFigures:
    """From each request's or session's ratio to its limits. The judge fills in the result."""

    def ratios(of: Values) -> Samples:
        found = run.requests.samples(of)
        for left in range(held_back, 0, -SECTION_ROWS):
            found.add(np.full(min(left, SECTION_ROWS), np.inf))
        return found

    def own(rows: Rows) -> Mask:
        return rows.of_tenant(*goal.datasets) & judged(rows)

    seen, ideal = ratios(as_seen), ratios(undelayed)
    share, ideal_share = _good_share(seen), _good_share(ideal)
    worth, requests = sample_worth(run, own), run.requests.count(own)
    worth = worth and round(max(1, worth * min(1, len(seen) / requests)), 1)
    interval = ideal_interval = intervals.attainment_interval(seen, worth) if seen else None
    if (ideal_share, len(ideal)) != (share, len(seen)):
        ideal_interval = intervals.attainment_interval(ideal, worth) if ideal else None
    no_schema = run.requests.count(
        lambda r: own(r) & (r.where("check", "no_schema") | r.where("sample_check", "no_schema"))
    )
    return SloFigures(
        attainment=share,
        interval=interval,
        judged=len(seen),
        attainment_without_our_delay=ideal_share,
        interval_without_our_delay=ideal_interval,
        judged_without_our_delay=len(ideal),
        goodput_per_s=None,
        target=goal.attainment,
        limits=goal.limits,
        burst=round(intervals.miss_burst_size(ideal), 2),
        misses={
            name: count for name, count in (misses | {"held_back": held_back}).items() if count
        },
        sample_worth=worth,
        no_schema_share=min(1, no_schema / max(1, len(seen))),
    )


def _good_share(ratios: Samples) -> float | None:
    count = len(ratios)
    return (count - int(ratios.above(1, np.array([count]))[0])) / count if count else None


def without_our_delay(run: Analysis) -> Latency:
    """Latencies with our own delay taken out.

    Requests that we sent late arrive in a burst, and the wait that this caused others goes too.
    """
    step_ms = max(1, 1000 * run.end_s / _MOST_MOMENTS)
    last = int(1000 * run.end_s / step_ms)

    def moments(rows: Rows) -> tuple[Ints, Floats]:
        sent_ms = 1000 * or_zero(rows.sent_s)
        return (sent_ms // step_ms).astype(np.int64).clip(0, last), sent_ms / _RECOVERY

    def first_ms(rows: Rows) -> Floats:
        return rows.or_waited("ttft_from_due") - or_zero(rows.charged_lag)

    def peaks(rows: Rows) -> tuple[Ints, Floats]:
        (places, worked_off_ms), late = moments(rows), rows.charged_lag > SEND_FLOOR_MS
        places, which = np.unique(places[late], return_inverse=True)
        own_ms = np.zeros(len(places))
        np.maximum.at(own_ms, which, (rows.charged_lag + worked_off_ms)[late])
        return places, own_ms

    peaks_ms = np.zeros(last + 1)
    for places, own_ms in run.requests.map(peaks):
        peaks_ms[places] = np.maximum(peaks_ms[places], own_ms)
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


def latency_intervals(
    run: Analysis, growing: bool, tenant: str = ""
) -> tuple[Headline[Intervals], dict[str, int]]:
    """95% intervals for the headline percentiles, and how many requests each missing one needs."""
    needed: dict[str, int] = {}
    streams = (
        run.per_s(run.requests.total(lambda r: (r.end_s - r.sent_s)[r.ok & r.of_tenant(tenant)]))
        or 0
    )
    unfinished = run.requests.count(
        lambda r: r.measured & r.of_tenant(tenant) & r.where("status", "unfinished")
    )

    def interval(ordered: Samples, name: str) -> Interval | None:
        level = PERCENTILES[name]
        if not ordered or unfinished > (1 - level / 100) * len(ordered) / 10:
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
        ordered = run.rows_of(metric).samples(lambda r: r.latency(metric)[r.of_tenant(tenant)])
        return Intervals(*(interval(ordered, name) for name in Intervals.__struct_fields__))

    return Headline(*map(of, metrics_of(Headline))), needed
