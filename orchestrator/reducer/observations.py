"""Measures what the judge's checks need beyond the figures: mostly how well our own clients did."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from orchestrator.columns.goodness import FROM_DUE
from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import Metric, Rows, only
from orchestrator.judge.validity import DELAY_SHARE, SEND_FLOOR_MS
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.doubt import without_our_delay
from orchestrator.reducer.rate_limit import is_throttled
from orchestrator.reducer.steadiness import steadiness_of
from orchestrator.reducer.trends import trends_of
from orchestrator.store.manifest import ClientEntry
from orchestrator.store.summary import (
    KeyRefusals,
    LateSends,
    LostClients,
    Observations,
    Schedule,
    SlotTime,
    WorstClient,
)
from workers.model.record import TOO_BUSY

_STALL_MS, _RENEWAL_S = 50, 5


def observations_of(run: Analysis) -> Observations:
    manifest, clients = run.manifest, run.manifest.clients
    lost = Counter((entry.node, entry.lost) for entry in clients if entry.lost)
    return Observations(
        length_s=run.end_s,
        records=run.records,
        records_written=manifest.records,
        trends=trends_of(run),
        late_sends={metric: _late_sends(run, metric) for metric in FROM_DUE},
        slots=_slot_time(run),
        schedule=_schedule(run),
        worst_client=_worst_client(clients) if clients else None,
        lost_clients=[LostClients(node, cause, count) for (node, cause), count in lost.items()],
        waited_for_plan_s=max((entry.waited_for_plan_ns for entry in clients), default=0) / 1e9,
        idle_canaries=manifest.idle_canaries,
        steadiness=steadiness_of(run),
        throttled=is_throttled(run),
        asked=run.asked,
        key_refusals=_key_refusals(run),
        refused_after_delay=run.requests.count(
            lambda r: r.measured & (r.charged_lag > _STALL_MS) & np.isin(r.http_status, TOO_BUSY)
        ),
    )


def _key_refusals(run: Analysis) -> KeyRefusals | None:
    """The longest series of them that lasted to the end. A URL or tenant may have its own key."""
    keys = set[int]().union(*run.requests.map(lambda r: set(_keys(r)[r.key_refused].tolist())))
    found = [_key_refusals_of(run, key) for key in sorted(keys)]
    return max(filter(None, found), key=lambda each: each.count, default=None)


def _keys(rows: Rows) -> Ints:
    return (rows.url.astype(np.int64) << 16) + rows.dataset


def _key_refusals_of(run: Analysis, key: int) -> KeyRefusals | None:
    """It goes by when requests were sent: a stream that has begun outlives its key."""

    def taken(rows: Rows) -> Mask:
        return np.asarray(rows.where("status", "ok") | (rows.chunks > 0))

    def count(which: Callable[[Rows], Mask]) -> int:
        return run.requests.count(lambda r: (_keys(r) == key) & which(r))

    taken_s = run.requests.most(lambda r: r.sent_s[(_keys(r) == key) & taken(r)], -math.inf)

    def refused(rows: Rows) -> Mask:
        return np.asarray((_keys(rows) == key) & rows.key_refused & (rows.sent_s > taken_s))

    if not (since := count(refused)):
        return None
    since_s = run.requests.least(lambda r: r.sent_s[refused(r)])
    last_s = run.requests.most(lambda r: r.sent_s[refused(r)])
    renewing = count(lambda r: refused(r) & r.stale_key) and taken_s > -math.inf
    if renewing and last_s - since_s < _RENEWAL_S:  # the run ended before a new key could come
        return None
    return KeyRefusals(
        since_s=round(since_s, 3),
        count=since,
        sent=count(lambda r: r.sent_s >= since_s),
        refused_before=count(lambda r: r.key_refused) - since,
        sent_before=count(lambda r: r.sent_s < since_s),
    )


def _late_sends(run: Analysis, metric: Metric) -> LateSends:
    def lag_ms(rows: Rows) -> Floats:
        return only(~np.isnan(rows.latency(metric)), rows.charged_lag)

    def allowed_ms(rows: Rows) -> Floats:
        return np.maximum(SEND_FLOOR_MS, DELAY_SHARE * without_our_delay(rows, metric))

    most_ms = run.requests.most(lag_ms)
    if most_ms <= SEND_FLOOR_MS:
        return LateSends(0, most_ms)
    return LateSends(run.requests.count(lambda r: lag_ms(r) > allowed_ms(r)), most_ms)


def _slot_time(run: Analysis) -> SlotTime:
    total = run.requests.total
    held_ms = total(lambda r: ((r.end_s - r.due_s) * 1000 - r.cap_wait)[r.measured])
    idle_ms = total(lambda r: r.own_lag[r.measured & (r.closed_loop | (r.cap_wait > 0))])
    at_start_ms = total(lambda r: r.own_lag[r.measured & (r.due_s == 0)])
    all_ms = held_ms + 1000 * run.scenario.load.think_time * run.measured
    streams = run.scenario.load.concurrency
    if run.manifest.closed_loop and streams and run.requests.count(lambda r: r.failed):
        # A slot also spends time in the pause after a failure, which no record has.
        all_ms = max(all_ms, 1000 * streams * (run.window_s[1] - run.window_s[0]))
    return SlotTime(*(round(each, 3) for each in (all_ms, idle_ms, at_start_ms)))


def _schedule(run: Analysis) -> Schedule | None:
    if run.manifest.closed_loop or not run.measured:
        return None
    first_s = run.requests.least(lambda r: r.due_s[r.measured])
    span_s = run.requests.most(lambda r: r.due_s) - first_s
    allowed_ms = DELAY_SHARE * max(1.0, span_s) * 1000
    late = run.requests.count(lambda r: r.measured & (r.own_lag > allowed_ms))
    return Schedule(run.measured + run.never_reached, late + run.never_reached, allowed_ms)


def _worst_client(clients: list[ClientEntry]) -> WorstClient:
    worst = max(clients, key=lambda entry: (entry.behind_ns, entry.stalled_ns))
    # A client that was never far behind was delayed only by its own work.
    cpu_share = worst.behind_cpu_ns / worst.behind_ns if worst.behind_ns else 1.0
    node_clients = sum(entry.node == worst.node for entry in clients)
    return WorstClient(worst.client, worst.node, node_clients, worst.cores, cpu_share)
