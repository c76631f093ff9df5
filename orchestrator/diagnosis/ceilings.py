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
from orchestrator.steps.timings import Spans, Timings, distinct, open_at, sum_at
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


def ceiling_of(
    view: EngineView,
    queued_s: tuple[Floats, Floats],
    admitted_s: Floats,
    busy: Spans,
    *,
    is_mixture: bool,
) -> Ceiling:
    """`queued_s` is when requests waited, and `busy` when their engine read a prompt or stalled."""
    timings, pauses, server = view.timings, view.pauses, view.server
    paused_s = pauses.since_s[~pauses.caught_up], pauses.until_s[~pauses.caught_up]
    edges = *queued_s, *paused_s, admitted_s, timings.first_s, timings.last_s
    edges_s = distinct(np.concatenate(edges))
    since_s, until_s, cell_s = edges_s[:-1], edges_s[1:], np.diff(edges_s)
    at_s = (since_s + until_s) / 2
    paused, waiting = open_at(*paused_s, at_s), open_at(*queued_s, at_s)
    held_s = (cell_s - busy.between(since_s, until_s)).clip(0) * (waiting + paused > 0)
    if (total_s := held_s.sum()) < 1e-3:
        return Ceiling(Spans.none())

    def share(cells: Mask) -> float:
        return float(held_s[cells].sum() / total_s)

    decoding = open_at(timings.first_s, timings.last_s, at_s) - paused
    running = open_at(admitted_s, timings.last_s, at_s) - paused
    # Jitter can lift a count for an instant, so the most is one that lasted.
    brief_s = min(0.01 * total_s, 0.002 * cell_s[decoding > 0].sum())
    fewest, usual = _levels(running, held_s, 0.95 * total_s, 0.5 * total_s)
    most = max(*_levels(decoding, cell_s, brief_s), usual)
    at_most = share(running >= most - most // 50)

    context = timings.context_at(at_s) - sum_at(*paused_s, pauses.context[~pauses.caught_up], at_s)
    (fullest,) = _levels(context, cell_s, brief_s)
    order = np.argsort(admitted_s)
    wanted = (
        context
        + timings.prompt[order[admitted_s[order].searchsorted(at_s).clip(max=len(order) - 1)]]
    )
    tight, full = (share((wanted > part * fullest) | (paused > 0)) for part in (0.88, 1))
    high, middle, low = _levels(context, held_s, *(part * total_s for part in (0.15, 0.5, 0.85)))
    lengths = timings.prompt + timings.output
    at_pauses = timings.context_at(paused_s[0] - 1e-6) > 0.7 * fullest
    preempted = at_pauses.sum() >= 2 or bool(server.metrics and server.metrics.preemptions)
    has_room = (
        server.engine == "llamacpp" or (server.kv_peak or 1) < _KV_ROOM
    )  # that one fails instead
    follows = _follow_endings(timings, *queued_s)
    # With no steps, a prompt that took some times longer than expected looks like a short wait.
    waited_s, own_s = (queued_s[1] - queued_s[0]).sum(), (timings.first_s - admitted_s).sum()
    is_clear = view.replicas.is_sharp or waited_s > 2 * own_s or bool(at_most > 0.9 and follows)

    figures = (int(fewest), int(most)), middle, int(waiting.max())
    found = Ceiling(Spans(since_s, until_s, held_s), "unknown", None, False, *figures)
    if not (is_clear or preempted):
        return found
    if at_most > _MOSTLY and (not preempted or (at_most > 0.95 and tight < _MOSTLY)):
        may_reserve = server.engine in (None, "sglang")  # room for the answers, which we cannot see
        alike = lengths.std() < 0.1 * lengths.mean() and (full > 0.9 or may_reserve)
        rival: Code | None = "kv_full" if alike and not has_room else None
        return replace(found, code="batch_full", rival=rival, is_plain=not is_mixture and most > 0)
    if preempted:
        return replace(found, code="kv_full", is_plain=bool(at_pauses.any()) or follows)
    if is_mixture or view.hides_replicas:
        if follows or (is_mixture and share(running > 0.7 * most) > _MOSTLY):
            if tight > _MOSTLY > at_most + 0.4 and not (has_room or is_mixture):
                return replace(found, code="kv_full", rival="batch_full")
            return replace(found, code="batch_full", rival=None if has_room else "kv_full")
        return found
    if has_room:
        return replace(found, code="batch_full") if follows else found
    # Where answers end all the time, chance alone puts any moment near an end.
    endings_s = np.ptp(timings.last_s) / len(timings)
    more, fewer = _levels(running, held_s, 0.15 * total_s, 0.85 * total_s)
    follows |= (high - low) * usual < 0.7 * (
        more - fewer
    ) * middle  # more streams, but shorter ones
    may_follow = follows or endings_s < 3 * np.median(timings.first_s - admitted_s)
    if may_follow and (tight > _MOSTLY or high - low < 0.25 * middle):
        return replace(found, code="kv_full", is_plain=follows)
    return found


def _levels(values: Floats | Ints, seconds: Floats, *for_s: float) -> list[float]:
    """The highest levels that the values reached for longer than each of those times."""
    order = np.argsort(-values)
    places = seconds[order].cumsum().searchsorted(for_s, "right").clip(max=len(order) - 1)
    return list(map(float, values[order[places]]))


def _follow_endings(timings: Timings, sent_s: Floats, admitted_s: Floats) -> bool:
    """Whether requests got in far nearer to another's end than chance would have it."""
    ends_s = np.sort(timings.last_s)
    after = ends_s.searchsorted(admitted_s)
    inside = (after > 0) & (after < len(ends_s))
    if inside.sum() < 10:
        return False
    before_s, after_s = ends_s[after[inside] - 1], ends_s[after[inside]]
    places = (admitted_s[inside] - before_s) / (after_s - before_s).clip(1e-9)
    # In a closed loop, the end that a request was sent upon says nothing.
    near = ((places < 0.15) & (before_s > sent_s[inside])) | (places > 0.85)
    return bool(near.mean() > 0.5 + 0.5 / np.sqrt(inside.sum()))
