"""What kept a queue waiting while the engine read no prompt.

A limit on the batch holds the number of streams at one value, whatever their lengths. A full KV
cache holds their summed context near one value, so that the next prompt does not fit, and it makes
young streams pause. If every request has the same length, the first looks like the second. Under
either, a request gets in when another ends.
"""

from dataclasses import dataclass, replace

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.diagnosis.engine_view import EngineView
from orchestrator.steps.timings import Spans, Timings, distinct, open_at, sum_at, varies
from orchestrator.store.diagnosis import Code

_MOSTLY = 0.75  # of the time for which a queue was held
_KV_ROOM = 0.8  # a peak of KV use below this rules it out


@dataclass(frozen=True)
class Ceiling:
    held: Spans  # when a queue waited, and its engine neither read a prompt nor stalled
    code: Code = "unknown"
    rival: Code | None = None
    is_plain: bool = False  # it is the batch or the KV cache, by more than elimination
    streams: tuple[int, int] = (0, 0)  # the fewest and the most on a replica meanwhile
    context: float = 0  # the tokens that a replica's streams usually held meanwhile
    most_waiting: int = 0  # at a replica


@dataclass(frozen=True)
class _Signs:
    """The shares are of the time for which a queue was held."""

    at_most: float  # with as many streams as there ever were
    near_most: float
    tight: float  # with the next prompt bringing the context near the most that there ever was
    full: float  # or over it
    steady_context: bool
    fewer_when_longer: bool  # the context is steadier than the number of streams
    pauses: int  # with the context near its most


def ceiling_of(
    view: EngineView,
    queued_s: tuple[Floats, Floats],
    admitted_s: Floats,
    busy: Spans,
    *,
    is_mixture: bool,
) -> Ceiling:
    """`queued_s` is when requests waited, and `busy` when their engine read a prompt or stalled."""
    found, signs = _measured(view, queued_s, admitted_s, busy)
    if signs is None:
        return found
    found = _with_cause(view, found, signs, queued_s, admitted_s, is_mixture=is_mixture)
    if (limit := view.server.batch_limit) and found.code != "unknown":
        is_reached = found.streams[1] >= 0.9 * limit
        code: Code = "kv_full" if not is_reached else "batch_full" if found.rival else found.code
        return replace(found, code=code, rival=None)
    return found


def _with_cause(
    view: EngineView,
    found: Ceiling,
    signs: _Signs,
    queued_s: tuple[Floats, Floats],
    admitted_s: Floats,
    *,
    is_mixture: bool,
) -> Ceiling:
    timings, server = view.timings, view.server
    follows = _follow_endings(timings, *queued_s)
    fewest_pauses = max(2, 0.03 * len(queued_s[0]) * view.hides_replicas)  # a few may be misplaced
    preempted = signs.pauses >= fewest_pauses or bool(server.metrics and server.metrics.preemptions)
    # llama.cpp keeps no request waiting for room: it fails them.
    has_room = server.engine == "llamacpp" or (server.kv_peak or 1) < _KV_ROOM
    # With no steps, a prompt that took some times longer than expected looks like a short wait.
    waited_s, own_s = (queued_s[1] - queued_s[0]).sum(), timings.first_s - admitted_s
    is_clear = (
        view.replicas.is_sharp or waited_s > 2 * own_s.sum() or (signs.at_most > 0.9 and follows)
    )
    if not (is_clear or preempted):
        return found
    alike = not varies(timings.prompt + timings.output)

    if signs.at_most > _MOSTLY and (
        not preempted or (signs.at_most > 0.95 and signs.tight < _MOSTLY)
    ):
        may_reserve = server.engine in (None, "sglang")  # room for the answers, which we cannot see
        may_be_kv = alike and not has_room and (signs.full > 0.9 or may_reserve)
        rival: Code | None = "kv_full" if may_be_kv else None
        return replace(
            found, code="batch_full", rival=rival, is_plain=not is_mixture and found.streams[1] > 0
        )
    if preempted:
        return replace(found, code="kv_full", is_plain=signs.pauses > 0 or follows)
    # We count one of a request's choices, and no request that is not streamed.
    rows = view.excerpt.rows
    uncounted = np.mean(rows.several_choices | (rows.answered & ~view.excerpt.served)) > 0.1
    if is_mixture or view.hides_replicas or uncounted or alike:  # so the counts are blurred
        if signs.pauses >= 2 and signs.at_most < 0.06 and not has_room:
            return replace(found, code="kv_full", rival="batch_full")
        if not (follows or (is_mixture and signs.near_most > _MOSTLY)):
            return found
        if signs.tight > _MOSTLY > signs.at_most + 0.4 and not (has_room or is_mixture or alike):
            return replace(found, code="kv_full", rival="batch_full")
        return replace(found, code="batch_full", rival=None if has_room else "kv_full")
    if has_room:
        return replace(found, code="batch_full") if follows else found
    is_level = signs.tight > _MOSTLY or signs.steady_context
    if is_level and (follows or signs.fewer_when_longer):
        return replace(found, code="kv_full", is_plain=True)
    # Where answers end all the time, any moment is near an end.
    endless = np.ptp(timings.last_s) / len(timings) < 3 * np.median(own_s)
    return replace(found, code="kv_full") if is_level and endless else found


def _measured(
    view: EngineView, queued_s: tuple[Floats, Floats], admitted_s: Floats, busy: Spans
) -> tuple[Ceiling, _Signs | None]:
    """Time is cut into cells at every change of a count, and each cell weighs the time that it held."""
    timings, stopped = view.timings, ~view.pauses.caught_up
    paused_s = view.pauses.since_s[stopped], view.pauses.until_s[stopped]
    edges_s = distinct(
        np.concatenate([*queued_s, *paused_s, admitted_s, timings.first_s, timings.last_s])
    )
    since_s, until_s, cell_s = edges_s[:-1], edges_s[1:], np.diff(edges_s)
    at_s = (since_s + until_s) / 2
    paused, waiting = open_at(*paused_s, at_s), open_at(*queued_s, at_s)
    held_s = (cell_s - busy.between(since_s, until_s)).clip(0) * (waiting + paused > 0)
    held = Spans(since_s, until_s, held_s)
    # Before our first, it may have served the requests of others.
    held_s = held_s * (at_s > admitted_s.min())
    if (total_s := held_s.sum()) < 1e-3:
        return Ceiling(held), None
    # Replicas may have different limits, so only those with a queue count.
    replica = view.replica_at(at_s)
    by_replica_s = np.bincount(replica, held_s)
    cell_s = cell_s * (by_replica_s > 0.1 * by_replica_s.max())[replica]

    def share(cells: Mask) -> float:
        return float(held_s[cells].sum() / total_s)

    decoding = open_at(timings.first_s, timings.last_s, at_s) - paused
    running = open_at(admitted_s, timings.last_s, at_s) - paused
    context = timings.context_at(at_s) - sum_at(*paused_s, view.pauses.context[stopped], at_s)
    parts_s = [part * total_s for part in (0.15, 0.5, 0.85, 0.95)]
    more, usual, fewer, fewest = _levels(running, held_s, *parts_s)
    high, middle, low, _ = _levels(context, held_s, *parts_s)
    # Jitter can lift a count for an instant, so the most is one that lasted.
    brief_s = min(0.01 * total_s, 0.002 * cell_s[decoding > 0].sum())
    most, (fullest,) = (
        max(*_levels(decoding, cell_s, brief_s), usual),
        _levels(context, cell_s, brief_s),
    )
    order = np.argsort(admitted_s)
    next_in = order[admitted_s[order].searchsorted(at_s).clip(max=len(order) - 1)]
    wanted = np.where(paused > 0, np.inf, context + timings.prompt[next_in])
    signs = _Signs(
        # If all the requests that were ever open once decoded together, that most was our own.
        at_most=share((running >= most - most // 50) & (running + waiting + paused > most)),
        near_most=share(running > 0.7 * most),
        tight=share(wanted > 0.88 * fullest),
        full=share(wanted > fullest),
        steady_context=high - low < 0.25 * middle,
        fewer_when_longer=(high - low) * usual < 0.7 * (more - fewer) * middle,
        pauses=int(np.count_nonzero(timings.context_at(paused_s[0] - 1e-6) > 0.7 * fullest)),
    )
    streams = int(fewest), int(most)
    return Ceiling(held, streams=streams, context=middle, most_waiting=int(waiting.max())), signs


def _levels(values: Floats | Ints, seconds: Floats, *for_s: float) -> list[float]:
    """The highest levels that the values reached for longer than each of those times."""
    order = np.argsort(-values)
    places = seconds[order].cumsum().searchsorted(for_s, "right").clip(max=len(order) - 1)
    return list(map(float, values[order[places]]))


def _follow_endings(timings: Timings, sent_s: Floats, admitted_s: Floats) -> bool:
    """Whether requests got in far nearer to another's end than they do once moved by some time."""
    ends_s = np.sort(timings.last_s)
    if len(admitted_s) < 10 or len(ends_s) < 3:
        return False
    apart_s = float(np.quantile(np.diff(ends_s), 0.65))

    def near_share(moved_s: float) -> float:
        at_s = admitted_s + moved_s
        after = ends_s.searchsorted(at_s).clip(1, len(ends_s) - 1)
        before_s, after_s = ends_s[after - 1], ends_s[after]
        # In a closed loop, the end that a request was sent upon says nothing.
        follows = (abs(at_s - before_s) < 0.2 * apart_s) & (before_s > sent_s + moved_s)
        return float(np.mean(follows | (abs(after_s - at_s) < 0.1 * apart_s)))

    by_chance = np.mean([near_share(times * apart_s) for times in (-3.7, -1.6, 1.3, 2.9)])
    return bool(near_share(0) > by_chance + 0.1 + 1 / np.sqrt(len(admitted_s)))
