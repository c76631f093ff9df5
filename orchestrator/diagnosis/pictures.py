"""Where the requests' time went, as the summary and the page show it."""

from dataclasses import dataclass

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.diagnosis.delays import Delays
from orchestrator.diagnosis.excerpt import Excerpt
from orchestrator.store.diagnosis import Speeds, TimeSpent

PHASES = TimeSpent.__struct_fields__
UNSEEN = "unseen"  # the phase of a request that streamed no token
_AROUND, _MOST_MARKS = 40, 60  # requests in a timeline, and held-up steps shown for each


@dataclass(frozen=True)
class Spent:
    due_s: Floats  # of each served request
    seconds: Floats  # a row for each, and a column for each of PHASES
    measured: Mask


@dataclass(frozen=True)
class Bar:
    """A request in the timeline."""

    index: int
    is_blamed: bool
    spans: list[tuple[str, float, float]]  # a phase and its times; later ones lie over earlier ones
    failed_s: float | None


def spent_of(delays: Delays) -> Spent:
    view, queue, timings = delays.view, delays.queue, delays.view.timings
    rows, served = view.excerpt.rows, view.excerpt.served
    ttft_s = rows.ttft_from_due[served] / 1000
    stalled_s = np.minimum(
        queue.stalls.between(timings.sent_s - view.front_s, timings.first_s), ttft_s
    )
    prefill_s = np.minimum(queue.own_s, ttft_s - stalled_s)
    pauses, answer_s = view.pauses, timings.last_s - timings.first_s
    paused_s = np.bincount(pauses.request, pauses.until_s - pauses.since_s, len(timings))
    unpaused = 1 - paused_s / answer_s.clip(1e-9)
    others_s, stopped_s = (
        spans.between(timings.first_s, timings.last_s) * unpaused
        for spans in (delays.others_prefill, queue.stalls)
    )
    waited_s = ttft_s - stalled_s - prefill_s + paused_s
    decoding_s = answer_s - paused_s - others_s - stopped_s
    columns = np.column_stack([waited_s, prefill_s, others_s, decoding_s, stalled_s + stopped_s])
    chosen = view.excerpt.chosen[served]
    return Spent(rows.due_s[served][chosen], columns[chosen].clip(0), rows.measured[served][chosen])


def mean_time_ms(spent: list[Spent]) -> TimeSpent | None:
    if not any(each.measured.any() for each in spent):
        return None
    seconds = np.vstack([each.seconds[each.measured] for each in spent])
    return TimeSpent(*(1000 * seconds.mean(axis=0)).round(3).tolist())


def speeds_of(delays: Delays) -> Speeds:
    view, timings = delays.view, delays.view.timings
    several = timings.output > 1
    tokens = (timings.output - 1)[several].sum()
    token_s = view.token_s or (float(delays.decoding_s[several].sum() / tokens) if tokens else None)
    return Speeds(
        prompt_tokens=round(float(timings.prompt.mean()), 1),
        fresh_tokens=round(float(timings.fresh.mean()), 1),
        read_ms=round(1000 * float(delays.queue.read_s.mean()), 3),
        entry_ms=round(1000 * float(delays.queue.own.entry_s), 3),
        told_apart=bool(delays.queue.own.told_apart),
        token_ms=round(1000 * token_s, 4) if token_s else None,
        streams=round(float(np.average(timings.streams, weights=timings.output)), 2),
        token_ms_per_stream=round(view.token_ms_per_stream, 5),
    )


def timeline_of(
    excerpt: Excerpt, delays: Delays | None, shares: Floats, worst: Floats
) -> list[Bar]:
    """The requests around the worst of those with a share, and on its replica. Both are by row."""
    rows, blamed, served = excerpt.rows, shares > 0, excerpt.served
    centre = int(np.where(blamed, worst, -1).argmax())
    if rows.failed[centre]:  # none is worse than another, so it is where five lie closest
        failed = np.flatnonzero(blamed & rows.failed)
        spreads = np.append(failed[4:], np.full(4, 2 * len(served)))[: len(failed)] - failed
        centre = int(failed[spreads.argmin()])
    beside = np.ones(len(served), bool)
    if served[centre]:
        beside = (rows.end_s >= rows.due_s[centre]) & (rows.due_s <= rows.end_s[centre])
    place = served.cumsum() - 1  # among the served
    # A slow replica shows only beside the others.
    if delays and served[centre] and not (delays.view.times and delays.view.times.slow_s.any()):
        replica = delays.view.replicas.replica[place]
        beside &= served & (replica == replica[centre])
    shown = np.flatnonzero(beside)
    first = np.clip(shown.searchsorted(centre) - 2 * _AROUND // 3, 0, max(0, len(shown) - _AROUND))

    def bar(row: int) -> Bar:
        due_s, end_s = float(rows.due_s[row]), float(rows.end_s[row])
        spans = (
            _spans(delays, place[row], due_s)
            if delays and served[row]
            else [(UNSEEN, due_s, end_s)]
        )
        return Bar(
            int(rows.request_index[row]),
            bool(blamed[row]),
            spans,
            end_s if rows.failed[row] else None,
        )

    return list(map(bar, shown[first : first + _AROUND]))


def _spans(delays: Delays, request: int, due_s: float) -> list[tuple[str, float, float]]:
    view, timings, shift_s = delays.view, delays.view.timings, delays.view.shift_s[request]
    admitted_s, first_s, last_s = (
        s[request] for s in (delays.queue.admitted_s, timings.first_s, timings.last_s)
    )
    spans = [
        ("queue", due_s + shift_s, admitted_s),
        ("prefill", admitted_s, first_s),
        ("decoding", first_s, last_s),
    ]
    marks = {
        "others_prefill": (delays.others_prefill, first_s),
        "stalls": (delays.queue.stalls, due_s + shift_s),
    }
    for phase, (own, since_s) in marks.items():
        inside: Ints = np.flatnonzero((own.until_s > since_s) & (own.since_s < last_s))
        for each in inside[np.argsort(-own.amounts[inside])[:_MOST_MARKS]]:
            begin_s = max(since_s, own.until_s[each] - own.amounts[each])
            spans.append((phase, begin_s, min(last_s, own.until_s[each])))
    paused = np.flatnonzero(view.pauses.request == request)
    spans += [("queue", view.pauses.since_s[each], view.pauses.until_s[each]) for each in paused]
    return [
        (phase, since - shift_s, until - shift_s) for phase, since, until in spans if until > since
    ]
