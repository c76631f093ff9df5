"""Gives each missed or slow request to a cause.

A miss goes to its greatest delay, if it would have been in time without that. It goes to its own
prompt or its own decoding if those alone take most of the limit.
"""

import re
from dataclasses import dataclass
from typing import get_args

import numpy as np

from orchestrator.columns import goodness
from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.diagnosis.delays import LOSSES, Delays, Parts, added
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.steps.timings import Spans, open_at
from orchestrator.store.diagnosis import Code

CODES: tuple[Code, ...] = get_args(Code)
_USUAL: tuple[Code, ...] = ("prefill_interference", "prefill_backlog", "slow_decode", "unknown")
_MOST_OF_THE_LIMIT, _SECOND_SHARE = 0.75, 1 / 3
_REFUSALS = (429, 529)
_KV_ERROR = re.compile(r"(?i)kv.?cache|context size has been exceeded")
# With no limit, a request is slow if it was delayed by so much of its own times, or for so long.
_TIMES_ITS_TTFT, _OF_ITS_WORK, _NOTICED_S, _LONG_S = 4, 0.5, 0.2, 2
_JERK_S, _JERK_STEPS = 1, 20


@dataclass(frozen=True)
class Blame:
    shares: Floats  # a row for each request and a column for each code. A row sums to 1, or to 0.
    worst: Floats  # how bad each request was, in any unit

    def of(self, code: Code) -> Floats:
        return self.shares[:, CODES.index(code)]


def blame_misses(
    excerpt: Excerpt,
    server: Server,
    delays: Delays | None,
    limits: dict[str, float],
    undelayed: goodness.Latency,
) -> Blame:
    rows = excerpt.rows
    worst = goodness.worst_ratio_to_limit(rows, limits)
    missed = excerpt.chosen & goodness.judged(rows) & (worst > 1)
    shares = np.zeros((len(missed), len(CODES)))
    for name, limit in limits.items() if delays else ():
        assert delays is not None
        ratios = _ratios(rows, name, limit)[excerpt.served]
        if len(late := np.flatnonzero(ratios > 1)):
            shares[np.flatnonzero(excerpt.served)[late]] += _late(delays, name, late, ratios[late])
    ours = rows.answered & (goodness.worst_ratio_to_limit(rows, limits, undelayed) <= 1)
    shares[ours] = _only("clients")
    return _completed(excerpt, server, delays, shares, missed, np.nan_to_num(worst, posinf=1))


def blame_slow_requests(
    excerpt: Excerpt, server: Server, delays: Delays | None, *, overloaded: bool
) -> Blame:
    rows, served = excerpt.rows, np.flatnonzero(excerpt.served)
    shares, worst = np.zeros((len(rows.warmup), len(CODES))), np.zeros(len(rows.warmup))
    if delays:
        every = np.arange(len(served))
        parts = dict(
            zip(CODES, _matrix(added(_before(delays, every), delays.after)).T, strict=True)
        )
        work_s = delays.own_s + delays.decoding_s
        jerks = or_zero(rows.max_itl[served]) / 1000 > np.maximum(
            _JERK_S, _JERK_STEPS * delays.view.step_s
        )
        interference_s = parts["prefill_interference"]
        parts["prefill_interference"] = interference_s * (jerks & (interference_s > 2 * work_s))
        parts["slow_decode"] = parts["cache_misses"] * 0
        parts["cache_misses"] = parts["cache_misses"] * (
            delays.missed_tokens.sum() > 0.3 * delays.view.timings.fresh.sum()
        )
        least_s = np.maximum(
            _TIMES_ITS_TTFT * delays.own_s, np.minimum(_OF_ITS_WORK * work_s, _LONG_S)
        )
        matrix = _matrix(parts)
        # Prompts that come together wait a little for each other on any server.
        least_s += np.minimum(parts["prefill_backlog"] + parts["long_prompts"], _LONG_S)
        worst[served] = matrix.sum(axis=1) / np.maximum(least_s, _NOTICED_S)
        slow = np.flatnonzero(worst[served] > 1)
        shares[served[slow], matrix[slow].argmax(axis=1)] = 1
    usual_ms = np.nanmax(rows.waited[rows.answered], initial=0)
    overdue = rows.where("status", "unfinished") & (
        rows.waited > np.where(excerpt.served, usual_ms, 1000 * _LONG_S)
    )
    if overloaded and delays is None:
        overdue |= rows.waited > 2 * np.nanmin(rows.waited[rows.answered], initial=np.inf)
    slow_or_failed = shares.any(axis=1) | overdue | rows.failed | rows.empty | rows.filtered
    return _completed(
        excerpt,
        server,
        delays,
        shares,
        excerpt.chosen & goodness.judged(rows) & slow_or_failed,
        worst,
    )


def _ratios(rows: Rows, name: str, limit: float) -> Floats:
    """Unlike the SLO's own, these also hold for a request that did not end well."""
    if name in ("tpot_ms", "max_itl_ms"):
        return or_zero(rows.tpot if name == "tpot_ms" else rows.max_itl) / limit
    if name == "ttft_ms":
        return rows.or_waited("ttft_from_due") / limit
    return np.asarray(np.where(rows.answered, rows.or_waited("e2e_from_due"), rows.waited) / limit)


def _late(delays: Delays, name: str, late: Ints, ratios: Floats) -> Floats:
    """The rows of `Blame.shares` for requests that missed one limit by those ratios."""
    own = Parts()
    after = {code: seconds[late] for code, seconds in delays.after.items()}
    if name == "max_itl_ms":
        if delays.view.buffered:
            return np.tile(_only("frontend"), (len(late), 1))
        if not len(delays.view.timings.chunks_s):
            return np.tile(_only("unknown"), (len(late), 1))
        since_s, until_s = longest_gaps(delays, late)
        parts = delays.during(late, since_s, until_s)
        own["slow_decode"] = (until_s - since_s - sum(parts.values())).clip(0)
    else:
        parts = after if name == "tpot_ms" else _before(delays, late)
        parts = added(parts, after) if name == "e2e_ms" else parts
        own = {} if name == "tpot_ms" else _own_before(delays, late)
        if name != "ttft_ms":
            own = added(own, {"slow_decode": delays.decoding_s[late]})
    delay_s, own_s = _matrix(parts), _matrix(own)
    taken_s = delay_s.sum(axis=1) + own_s.sum(axis=1)
    faults_s = delay_s * [code not in _USUAL for code in CODES]
    by_itself = own_s.sum(axis=1) > np.maximum(
        _MOST_OF_THE_LIMIT * taken_s / ratios, delay_s.max(axis=1)
    )
    codes = np.where(by_itself, own_s.argmax(axis=1), delay_s.argmax(axis=1))
    decisive = faults_s.max(axis=1) >= np.maximum(1 - 1 / ratios, 0.1) * taken_s
    codes = np.where(decisive, faults_s.argmax(axis=1), codes)
    # A second cause is the next greatest, if the request would have missed without the first.
    every, rest_s = np.arange(len(late)), delay_s + own_s
    rest_s[every, codes] = 0
    seconds = np.where(rest_s.sum(axis=1) > taken_s / ratios, rest_s.argmax(axis=1), codes)
    if name in ("ttft_ms", "e2e_ms") and (ceiling := delays.queue.ceiling).is_plain:
        lost = np.isin(codes, [CODES.index(code) for code in LOSSES]) & (seconds == codes)
        waited = delays.is_held[late] & (delays.wait_s[late] > (1 - 1 / ratios) * taken_s)
        seconds[lost & waited] = CODES.index(ceiling.code)
    shares = np.zeros_like(rest_s)
    shares[every, codes] = 1 - _SECOND_SHARE
    shares[every, seconds] += _SECOND_SHARE
    return shares


def longest_gaps(delays: Delays, requests: Ints) -> tuple[Floats, Floats]:
    timings = delays.view.timings
    longest_s = np.maximum.reduceat(timings.gaps_s, timings.starts)
    places = np.flatnonzero(timings.gaps_s == np.repeat(longest_s, timings.chunks))
    until_s = timings.chunks_s[places[places.searchsorted(timings.starts[requests])]]
    return until_s - longest_s[requests], until_s


def _own_before(delays: Delays, requests: Ints) -> Parts:
    entry_s = np.minimum(delays.queue.own.entry_s, delays.own_s[requests])
    steps_s = np.minimum(entry_s, 2 * delays.view.step_s[requests])
    prompt_s = delays.own_s[requests] - entry_s
    return {"long_prompts": prompt_s.clip(0), "slow_decode": steps_s, "frontend": entry_s - steps_s}


def _before(delays: Delays, requests: Ints) -> Parts:
    """With the time before the request reached the server."""
    rows, places = delays.view.excerpt.rows, np.flatnonzero(delays.view.excerpt.served)[requests]
    parts = {code: seconds[requests] for code, seconds in delays.before.items()}
    lag_s = or_zero(rows.charged_lag[places]) / 1000
    connect_s = (or_zero(rows.connect[places]) - or_zero(rows.connect_lag[places])).clip(0) / 1000
    refused = rows.refusals[places] > 0
    ours: Parts = {
        "clients": lag_s,
        "rate_limit": connect_s * refused,
        "frontend": connect_s * ~refused,
    }
    parts = added(parts, ours)
    # A wait for load.concurrency is the server's doing if the request then queued there too.
    matrix, cap_s = _matrix(parts), or_zero(rows.cap_wait[places]) / 1000
    queued = matrix.max(axis=1) > 0.5 * (delays.own_s + delays.decoding_s)[requests]
    heirs = np.where(queued, matrix.argmax(axis=1), CODES.index("clients"))
    matrix[np.arange(len(places)), heirs] += cap_s
    return dict(zip(CODES, matrix.T, strict=True))


def _completed(
    excerpt: Excerpt,
    server: Server,
    delays: Delays | None,
    shares: Floats,
    wanted: Mask,
    worst: Floats,
) -> Blame:
    """Adds the requests that failed or never ended, and drops those that need no cause."""
    rows = excerpt.rows
    unexplained = wanted & ~shares.any(axis=1)
    waited_in_vain = rows.where("status", "unfinished", "timeout") | np.isin(
        rows.http_status, (408, 504)
    )
    shares[unexplained] = _only("unknown")
    if delays:
        _inherit(excerpt, delays, shares, unexplained & waited_in_vain, wanted & ~unexplained)
    shares[~rows.answered & ~waited_in_vain] = _only("errors")
    broken = [each for each in server.errors if each.status == "stream_error"]
    if broken and _KV_ERROR.search(broken[0].message):  # llama.cpp then ends every stream
        shares[rows.where("status", "stream_error")] = _only("kv_full")
    shares[rows.where("status", "client_error")] = _only("clients")
    # A 503 is also what a gateway says for a server that is down.
    serving = (
        open_at(rows.sent_s[rows.answered], rows.end_s[rows.answered], or_zero(rows.end_s)) > 0
    )
    shares[np.isin(rows.http_status, _REFUSALS) | ((rows.http_status == 503) & serving)] = _only(
        "rate_limit"
    )
    shares[~wanted] = 0
    return Blame(shares / shares.sum(axis=1, keepdims=True).clip(1), worst)


def _inherit(excerpt: Excerpt, delays: Delays, shares: Floats, heirs: Mask, known: Mask) -> None:
    """A request that never ended has the cause of the last one before it that was served late.

    But if the server sent nothing to anyone for most of its last wait, it was stalled.
    """
    rows, timings, places = excerpt.rows, excerpt.timings, np.flatnonzero(heirs)
    if len(earlier := np.flatnonzero(known & excerpt.served)):
        shares[places] = shares[earlier[(earlier.searchsorted(places) - 1).clip(0)]]
    else:
        shares[places[excerpt.served[places]]] = _only("slow_decode")
    since_s = np.fmax(rows.sent_s, rows.last_token_s)[places]
    took_s = rows.end_s[places] - since_s
    heard_s = Spans.covering(timings.first_s, timings.last_s).between(since_s, rows.end_s[places])
    heard_s -= delays.queue.stalls.between(since_s, rows.end_s[places]) * (
        delays.view.replicas.count == 1
    )
    silent = (heard_s < 0.5 * took_s) & (took_s > max(_LONG_S, 3 * delays.own_s.max()))
    shares[places[silent]] = _only("stalls")
    # Its stream stopped while others went on, and it was never preempted and resumed.
    hung = excerpt.served[places] & ~silent & (took_s > max(_LONG_S, 3 * delays.own_s.max()))
    shares[places[hung]] = _only("kv_full" if delays.queue.ceiling.code == "kv_full" else "stalls")


def _only(code: Code) -> Floats:
    return np.array([each == code for each in CODES], float)


def _matrix(parts: Parts) -> Floats:
    zeros = np.zeros(len(next(iter(parts.values()))))
    return np.column_stack([parts.get(code, zeros) for code in CODES])
