"""Gives each missed or slow request to a cause.

A miss goes to its greatest delay, if it would have been in time without that. It goes to its own
prompt if that alone takes most of the limit, and to its own decoding if that takes all of it.
"""

from dataclasses import dataclass

import numpy as np

from orchestrator.columns import goodness
from orchestrator.columns.percentiles import Floats, Ints
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.diagnosis.delays import LOSSES, Delays
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.diagnosis.shares import CODES, SECOND_SHARE, Parts, added, matrix_of, only
from orchestrator.diagnosis.unanswered import completed
from orchestrator.store.diagnosis import Code

_USUAL: tuple[Code, ...] = ("prefill_interference", "prefill_backlog", "slow_decode", "unknown")
MOST_OF_THE_LIMIT = 0.75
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
    shares[ours] = only("clients")
    return Blame(completed(excerpt, server, delays, shares, missed), np.nan_to_num(worst, posinf=1))


def blame_slow_requests(
    excerpt: Excerpt, server: Server, delays: Delays | None, *, overloaded: bool
) -> Blame:
    rows, served = excerpt.rows, np.flatnonzero(excerpt.served)
    shares, worst = np.zeros((len(rows.warmup), len(CODES))), np.zeros(len(rows.warmup))
    if delays:
        delay_s, least_s = _noticed(delays)
        worst[served] = delay_s.sum(axis=1) / least_s
        slow = np.flatnonzero(worst[served] > 1)
        shares[served[slow], delay_s[slow].argmax(axis=1)] = 1
    longest_ms = np.where(
        excerpt.served, np.nanmax(rows.waited[rows.answered], initial=0), 1000 * _LONG_S
    )
    overdue = rows.where("status", "unfinished") & (rows.waited > longest_ms)
    if overloaded and delays is None:
        overdue |= rows.waited > 2 * np.nanmin(rows.waited[rows.answered], initial=np.inf)
    wanted = shares.any(axis=1) | overdue | rows.failed | rows.empty | rows.filtered | rows.bad
    wanted &= excerpt.chosen & goodness.judged(rows)
    return Blame(completed(excerpt, server, delays, shares, wanted), worst)


def _noticed(delays: Delays) -> tuple[Floats, Floats]:
    """Each request's delays, less those that any busy server has, and the least that make it slow."""
    view, work_s = delays.view, delays.own_s + delays.decoding_s
    parts = added(_before(delays, np.arange(len(work_s))), delays.after)
    jerky = view.excerpt.longest_gap_s > np.maximum(_JERK_S, _JERK_STEPS * view.step_s)
    parts["prefill_interference"] = parts["prefill_interference"] * (
        jerky & (parts["prefill_interference"] > 2 * work_s)
    )
    del parts["slow_decode"]
    rows = view.excerpt.rows
    if rows.closed_loop:  # its streams all begin at once
        parts["prefill_backlog"] = parts["prefill_backlog"] * (
            rows.due_s[view.excerpt.served] > 0.001
        )
    if delays.missed_tokens.sum() < 0.3 * view.timings.fresh.sum():
        del parts["cache_misses"]
    least_s = np.maximum(_TIMES_ITS_TTFT * delays.own_s, np.minimum(_OF_ITS_WORK * work_s, _LONG_S))
    # Prompts that come together wait a little for each other.
    least_s += np.minimum(parts["prefill_backlog"] + parts["long_prompts"], _LONG_S)
    return matrix_of(parts), np.maximum(least_s, _NOTICED_S)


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
            return np.tile(only("frontend"), (len(late), 1))
        if not len(delays.view.timings.chunks_s):
            return np.tile(only("unknown"), (len(late), 1))
        since_s, until_s = _longest_gaps(delays, late)
        parts = delays.during(late, since_s, until_s)
        own["slow_decode"] = (until_s - since_s - sum(parts.values())).clip(0)
    else:
        parts = after if name == "tpot_ms" else _before(delays, late)
        parts = added(parts, after) if name == "e2e_ms" else parts
        own = {} if name == "tpot_ms" else _own_before(delays, late)
        if name != "ttft_ms":
            own = added(own, {"slow_decode": delays.decoding_s[late]})
    delay_s, own_s = matrix_of(parts), matrix_of(own)
    taken_s = delay_s.sum(axis=1) + own_s.sum(axis=1)
    faults_s = delay_s * [code not in _USUAL for code in CODES]
    most = MOST_OF_THE_LIMIT if name == "ttft_ms" else 1
    limit_s, alone_s = taken_s / ratios, own_s.sum(axis=1)
    by_itself = alone_s > np.maximum(most * limit_s, delay_s.max(axis=1))
    codes = np.where(by_itself, own_s.argmax(axis=1), delay_s.argmax(axis=1))
    decisive = faults_s.max(axis=1) >= np.maximum(1 - 1 / ratios, 0.1) * taken_s
    codes = np.where(decisive, faults_s.argmax(axis=1), codes)
    # A second cause is the next greatest, if the request would have missed without the first.
    every, rest_s = np.arange(len(late)), delay_s + own_s
    rest_s[every, codes] = 0
    # So is its own work, if that left the first cause little room.
    needed = (rest_s.sum(axis=1) > limit_s) | (
        ~decisive & ~by_itself & (alone_s > MOST_OF_THE_LIMIT * limit_s)
    )
    seconds = np.where(needed, rest_s.argmax(axis=1), codes)
    if name in ("ttft_ms", "e2e_ms") and (ceiling := delays.queue.ceiling).is_plain:
        place = CODES.index(ceiling.code)
        lost = np.isin(codes, [CODES.index(code) for code in LOSSES]) & delays.is_held[late]
        waited = delays.wait_s[late] > (1 - 1 / ratios) * taken_s
        seconds[lost & waited & (seconds == codes)] = place
        if delays.view.excerpt.rows.closed_loop:  # whose queue would stand with no time lost
            anyway = lost & (delay_s[:, place] + alone_s > limit_s)
            seconds[anyway], codes[anyway] = codes[anyway], place
    shares = np.zeros_like(rest_s)
    shares[every, codes] = 1 - SECOND_SHARE
    shares[every, seconds] += SECOND_SHARE
    return shares


def _longest_gaps(delays: Delays, requests: Ints) -> tuple[Floats, Floats]:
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
    parts = added(parts, {"clients": lag_s, "frontend": connect_s})
    # A wait for load.concurrency is the server's doing if the request then queued there too.
    matrix, cap_s = matrix_of(parts), or_zero(rows.cap_wait[places]) / 1000
    queued = matrix.max(axis=1) > 0.5 * (delays.own_s + delays.decoding_s)[requests]
    charged = np.where(queued, matrix.argmax(axis=1), CODES.index("clients"))
    matrix[np.arange(len(places)), charged] += cap_s
    return dict(zip(CODES, matrix.T, strict=True))
