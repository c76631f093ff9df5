"""Measures how a server's queue and its refusals went during a run, or during each stage of one."""

import math
from functools import cache, partial

import numpy as np

from orchestrator.columns.goodness import FROM_DUE
from orchestrator.columns.percentiles import Floats, Samples, percentile
from orchestrator.columns.rows import Metric, Rows, only, or_zero
from orchestrator.columns.sections import Values
from orchestrator.judge import overload
from orchestrator.judge.overload import Counts, Rise
from orchestrator.judge.validity import DELAY_SHARE
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import Drift, Overload, Trend
from workers.model.record import TOO_BUSY

_MOMENTS = 400  # sampled while the load is sent, and as many again for the rest of the run
_LEVEL, _LEVEL_MS, _FEWEST_TO_BE_LEVEL = 1.2, 5, 20  # from a span's middle third to its last
_MOST_TENANTS = 32  # that are each looked at for a queue of their own
_FOR_A_TENANT = 1.3  # more caution, since each is a further chance of a false alarm
_Rises = dict[tuple[Metric, int], Rise]  # by a metric and its percentile


def trends_of(run: Analysis) -> list[Trend]:
    if not len(run.requests) or not (run.measured or run.manifest.state == "cut_short"):
        return []
    manifest, only_warmup = run.manifest, not run.measured
    last_s = run.requests.most(lambda r: _offered_s(r)[r.measured | only_warmup])
    # Requests that never got a slot have no row. We take them to be due evenly after the last row.
    end_s = max(last_s, run.window_s[1]) if run.held_back else last_s
    counts = _counts(run, last_s, end_s)
    spans: dict[int | None, tuple[float, float]] = {}
    for stage in manifest.stages:
        if stage.number and stage.start_s < end_s:
            since_s = spans.get(stage.number, (stage.start_s,))[0]
            spans[stage.number] = since_s, min(stage.end_s, end_s)
    sent_late = last_s > (1 + DELAY_SHARE) * run.requests.most(lambda r: r.due_s) + 1
    for_cap = run.requests.total(lambda r: (r.cap_wait - or_zero(r.ttft))[r.measured]) > 0

    names = sorted(run.requests.labels.codes["dataset"])
    own_counts = cache(partial(_counts, run, end_s, end_s))

    def trend(stage: int | None, since_s: float, until_s: float) -> Trend:
        growth, drift, share = None, None, 1.0
        if not manifest.closed_loop:
            growth, drift = _growth(run, "", counts, since_s, until_s)
            # Others overtake a tenant's queue if they have priority, or another server.
            for name in names if not growth and 1 < len(names) <= _MOST_TENANTS else ():
                own = own_counts(name)
                if growth := _growth(run, name, own, since_s, until_s)[0]:
                    drift, share = None, own.offered[-1] / counts.offered[-1]
                    break
        busy_until_s = until_s
        if growth and until_s == end_s:  # the server stays full while its queue drains
            unserved = counts.at_s[~(counts.newest_answered_s >= end_s) & (counts.waiting > 0)]
            busy_until_s = float(unserved.max(initial=end_s))
        sustained = overload.sustained_per_s(counts, since_s, busy_until_s)
        sustained = sustained or overload.sustained_per_s(counts, since_s, math.inf)
        offered = run.offered_per_s
        diluted = (sustained or 0) >= (offered or 0)  # a counted run's window includes its drain
        if stage or ((sent_late or diluted) and not manifest.closed_loop):
            offered = _offered_per_s(run, since_s, until_s, end_s)
        if sustained and offered:
            sustained = overload.below_offered(sustained, offered, share * (growth or 0) / 1000)
        refusing = overload.keeps_refusing(counts, since_s, until_s)
        return Trend(stage, growth, for_cap, refusing, offered, sustained, drift)

    return [trend(stage, *span) for stage, span in (spans or {None: (0.0, end_s)}).items()]


def _growth(
    run: Analysis, tenant: str, counts: Counts, since_s: float, until_s: float
) -> tuple[float | None, Drift | None]:
    """The waiting that was gained each second, in ms; or a rise in latency that was no queue."""
    steady, caution = run.manifest.steady, _FOR_A_TENANT if tenant else 1
    gained = 1000 * (overload.queue_growth(counts, since_s, until_s, caution) or 0)
    rises = _rises(run, tenant, since_s, until_s) if steady or gained else {}
    if not gained and _is_chance(run, counts, since_s, until_s):
        rises = {}
    drift = _drift(run, tenant, counts, rises, since_s, until_s)
    slopes = [rise.ms_per_s for rise in rises.values() if steady]
    return None if drift else max(slopes, default=gained) or None, drift


def steady_tenants(run: Analysis, overload: Overload) -> list[str]:
    """Those whose own delays stayed level while a queue grew, as with priorities or another server.

    If all did, the queue's owner is unknown, and none counts as steady.
    """
    spans = [(s.start_s, s.end_s) for s in run.manifest.stages if s.number == overload.stage]
    last_s = run.requests.most(lambda r: r.due_s[r.measured])
    since_s, until_s = (
        (spans[0][0], min(last_s, spans[-1][1])) if spans else (run.window_s[0], last_s)
    )
    edges_s = np.linspace(since_s, until_s, 4)

    def is_level(name: str, metric: Metric) -> bool:
        def third(n: int) -> Samples:
            return run.requests.samples(lambda r: _delays_ms(r, metric, name, *edges_s[n : n + 2]))

        first, middle, last = map(third, range(3))
        if min(len(first), len(middle), len(last)) < _FEWEST_TO_BE_LEVEL:
            return False
        # A queue drains faster once the others stop, so its last third alone may look level.
        return all(
            percentile(last, p) <= factor * percentile(earlier, p) + _LEVEL_MS
            for earlier, factor in ((middle, _LEVEL), (first, _LEVEL**2))
            for p in (50, 75)
        )

    names = list(run.requests.labels.codes["dataset"])
    level = [name for name in names if all(is_level(name, metric) for metric in FROM_DUE)]
    return level if len(level) < len(names) else []


def _offered_s(rows: Rows) -> Floats:
    """Each due time plus our own lag, so that a stall of ours does not look like a queue."""
    return rows.due_s + or_zero(rows.own_lag) / 1000


def _offered_per_s(run: Analysis, since_s: float, until_s: float, end_s: float) -> float | None:
    offered = run.requests.count(lambda r: (_offered_s(r) >= since_s) & (_offered_s(r) <= until_s))
    offered += run.held_back * (until_s == end_s)
    return offered / (until_s - since_s) if until_s > since_s else None


def _counts(run: Analysis, last_row_s: float, last_s: float, tenant: str = "") -> Counts:
    rest_s = np.linspace(last_s, max(last_s, run.end_s), _MOMENTS)
    at_s = np.union1d(np.linspace(0, last_s, _MOMENTS), rest_s)

    def so_far(rows: Rows) -> tuple[Floats, Floats]:
        own, newest_s = rows.of_tenant(tenant), np.full((2, len(at_s) + 1), np.nan)
        offered_s, end_s = only(own, _offered_s(rows)), only(own, rows.end_s)
        finished_s = only(rows.where("status", "ok"), end_s)
        answered_s = np.fmin(only(own, rows.first_token_s), finished_s)
        refused = rows.where("status", "timeout") | np.isin(rows.http_status, TOO_BUSY)
        ended_s = only(~rows.where("status", "unfinished"), end_s)
        events_s = offered_s, finished_s, end_s[refused], np.fmin(answered_s, ended_s), ended_s
        totals = [np.sort(times_s).searchsorted(at_s, "right") for times_s in events_s]
        for newest, times_s in zip(newest_s, (answered_s, finished_s), strict=True):
            np.fmax.at(newest, at_s.searchsorted(times_s), offered_s)  # NaN falls past the end
        return np.array(totals, float), newest_s

    totals, newest_s = run.requests.counts_and_maxima(so_far)
    offered, finished, refusals, no_longer_waiting, ended = totals
    held_back = 0 if tenant else run.held_back
    offered += np.floor(np.interp(at_s, [last_row_s - 1e-9, last_s], [0, held_back]))
    load, newest_s = run.scenario.load, np.fmax.accumulate(newest_s[:, :-1], axis=1)
    counts = offered, finished, refusals, offered - no_longer_waiting, offered - ended
    return Counts(overload.planned_dispersion(load), at_s, *counts, *newest_s)


def _delays_ms(rows: Rows, metric: Metric, tenant: str, since_s: float, until_s: float) -> Floats:
    waited = (
        rows.measured & rows.of_tenant(tenant) & rows.where("status", "ok", "unfinished", "timeout")
    )
    inside = (rows.due_s >= since_s) & (rows.due_s <= until_s)
    return only(waited & inside, rows.or_waited(metric) - or_zero(rows.own_lag))


def _rises(run: Analysis, tenant: str, since_s: float, until_s: float) -> _Rises:
    delays_ms = partial(_delays_ms, tenant=tenant, since_s=since_s, until_s=until_s)
    samples = run.requests.samples
    times_s = samples(lambda r: r.due_s[~np.isnan(delays_ms(r, "e2e_from_due"))])
    delays = {metric: samples(partial(delays_ms, metric=metric)) for metric in FROM_DUE}
    # The 90th percentile shows one replica that falls behind among several that do not.
    cases = (FROM_DUE[0], 50), (FROM_DUE[1], 50), (FROM_DUE[0], 90)
    return {(m, p): rise for m, p in cases if (rise := overload.delay_rise(times_s, delays[m], p))}


def _is_chance(run: Analysis, counts: Counts, since_s: float, until_s: float) -> bool:
    """Whether a run of long requests could explain how many more were open at the end."""
    since_s = max(since_s, run.window_s[0])
    inside = (counts.at_s >= since_s) & (counts.at_s <= until_s)
    if inside.sum() < 2 or not run.ok or not (spread := _spread_of_lengths(run)):
        return False
    piled = np.polyfit(counts.at_s[inside], counts.unended[inside], 1)[0] * (until_s - since_s)
    return overload.is_within_chance(piled, spread * np.ptp(counts.offered[inside]))


def _spread_of_lengths(run: Analysis) -> float:
    """The variance of the prompts' or the answers' lengths, over their mean squared."""

    def spread(tokens: Values) -> float:
        total = run.requests.total(lambda r: tokens(r)[r.ok])
        return (
            run.requests.total(lambda r: tokens(r)[r.ok] ** 2) * run.ok / total**2 - 1
            if total
            else 0
        )

    return round(max(spread(lambda r: r.input_tokens), spread(lambda r: r.output_tokens)), 2)


def _drift(
    run: Analysis, tenant: str, counts: Counts, rises: _Rises, since_s: float, until_s: float
) -> Drift | None:
    """The first of the rises, unless any of them is a queue."""
    at_s = counts.at_s

    def by_moment(metric: Metric, rows: Rows) -> Floats:
        known = ~np.isnan(delays_ms := _delays_ms(rows, metric, tenant, since_s, until_s))
        moments = (at_s.searchsorted(_offered_s(rows)[known]) - 1).clip(0)
        return np.array(
            [np.bincount(moments, of, len(at_s)) for of in (delays_ms[known], None)], float
        )

    for metric in {metric for metric, _ in rises}:
        totals_ms, requests = np.sum(run.requests.map(partial(by_moment, metric)), axis=0)
        if overload.is_queue(counts, totals_ms / only(requests > 0, requests)):
            return None
    return next((Drift(*case, rise.first_ms, rise.last_ms) for case, rise in rises.items()), None)
