"""The table of an engine's steps.

Every stream of an engine sees each of its steps as a gap, so it is enough to follow the oldest. That
holds with jitter too, which would smear any clusters of chunks. Where a server sends a chunk only
every few steps, a row is that many steps. Replicas are laid out one after another in time
(`Timings.shifted`), so one table holds them all.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.steps.timings import Timings, distinct, open_at, sum_at, varies

_LONG_GAP, _LEAST_PAUSE_S = 6, 0.03  # a multiple of the usual gap, and a floor
_MOSTLY = 0.7  # of the time with a queue
_MISSED_CHUNKS = 2  # that each of the others got, in the middle half of a stream's pause


@dataclass(frozen=True)
class Pauses:
    """Gaps in single streams while the others of their engine went on, as preemption leaves them."""

    request: Ints
    since_s: Floats
    until_s: Floats
    chunk: Ints  # the place of the one that ends it
    context: Floats  # the tokens that it held
    caught_up: Mask  # more chunks came right behind that one, so they were only held back


@dataclass(frozen=True)
class Steps:
    since_s: Floats
    until_s: Floats
    took_s: Floats  # as one stream saw it, so jitter can set it apart from the other two
    request: Ints  # that stream
    is_whole: Mask  # it is all of a gap, and no chunk that had only been held back
    part: Floats  # of that stream's gap. With prefill first, several steps give only first tokens.
    streams: Ints  # that were decoding; with none, the row lasts until a first token
    context: Floats  # the tokens that they held
    waiting: Ints  # requests that had no first token yet, or were paused
    is_full: Mask  # they waited for a place in the batch, so none of their prompts was being read
    first_step: Ints  # for each request, the row that gave its first token
    pauses: Pauses

    def __len__(self) -> int:
        return len(self.took_s)

    @cached_property
    def round(self) -> Ints:
        """The rows after one with a first token, up to the next such row, have one number."""
        return np.asarray(distinct(self.first_step).searchsorted(np.arange(len(self))))


def pauses_of(timings: Timings, *, may_be_mixed: bool) -> Pauses:
    """If some streams may be another engine's, a gap that a first token ends is no pause."""
    chunk = np.flatnonzero(timings.gaps_s > max(_LONG_GAP * timings.gap_s, _LEAST_PAUSE_S))
    until_s, took_s = timings.chunks_s[chunk], timings.gaps_s[chunk]
    if len(chunk):
        ordered_s = np.sort(timings.chunks_s)
        begin, end = (ordered_s.searchsorted(until_s - share * took_s) for share in (0.75, 0.25))
        some = np.flatnonzero(end - begin >= _MISSED_CHUNKS)
        middle_s = (until_s - took_s / 2)[some]
        streams = open_at(timings.first_s, timings.last_s, middle_s)
        others = streams - open_at((until_s - took_s)[some], until_s[some], middle_s)
        least = np.maximum(_MISSED_CHUNKS * others.clip(1), 1.2 * streams)
        # With prefill first, streams stand still while newcomers get their first tokens.
        firsts_s = np.sort(timings.first_s)
        new = np.subtract(
            *(firsts_s.searchsorted((until_s - s * took_s)[some]) for s in (0.25, 0.75))
        )
        chunk = chunk[some[(end - begin)[some] - new >= least]]
        if may_be_mixed:
            until_s, near_s = timings.chunks_s[chunk], 0.3 * timings.gap_s
            chunk = chunk[
                firsts_s.searchsorted(until_s - near_s) == firsts_s.searchsorted(until_s + near_s)
            ]
    return _pauses_at(timings, chunk)


def no_pauses(timings: Timings) -> Pauses:
    return _pauses_at(timings, np.zeros(0, np.int64))


def _pauses_at(timings: Timings, chunk: Ints) -> Pauses:
    request, until_s = timings.owners(chunk), timings.chunks_s[chunk]
    done = (chunk - timings.starts[request]) / timings.chunks[request]
    context = timings.prompt[request] + done * timings.output[request]
    has_next = chunk + 1 < (timings.starts + timings.chunks)[request]
    caught_up = has_next & (timings.gaps_s[chunk + has_next] < 0.1 * timings.gap_s)
    return Pauses(request, until_s - timings.gaps_s[chunk], until_s, chunk, context, caught_up)


def steps_of(timings: Timings, pauses: Pauses) -> Steps:
    """Every request of `timings` must have its chunks."""
    since_s, until_s, request = _gaps_of_the_oldest(timings, pauses)
    gaps_s = until_s - since_s
    rows, since_s, until_s = _cut_at_first_tokens(timings, since_s, until_s)
    took_s, request = until_s - since_s, request[rows]
    part = np.where(took_s < gaps_s[rows], took_s / gaps_s[rows].clip(1e-9), 1)
    since_s = np.maximum(since_s, np.append(-np.inf, until_s[:-1]))
    middle_s = (since_s + until_s) / 2
    paused = open_at(pauses.since_s, pauses.until_s, middle_s)
    # A newcomer's first chunk comes with the others', give or take the jitter.
    slack_s = 0.4 * timings.gap_s / timings.tokens_a_chunk
    first_step = until_s.searchsorted(timings.first_s - slack_s).clip(max=len(until_s) - 1)
    came = until_s.searchsorted(timings.sent_s).clip(max=first_step)
    changes = np.bincount(came, minlength=len(took_s) + 1)
    changes -= np.bincount(first_step + 1, minlength=len(took_s) + 1)
    early_s = since_s + np.minimum(slack_s, (until_s - since_s) / 2)
    lost = sum_at(pauses.since_s, pauses.until_s, pauses.context, early_s)
    streams = (open_at(timings.first_s, timings.last_s, early_s) - paused).clip(0)
    waiting = changes.cumsum()[:-1] + paused
    is_full = _at_the_limit(timings, streams, took_s * (waiting > 0))
    is_full[first_step] = False
    return Steps(
        since_s,
        until_s,
        took_s,
        request,
        (part == 1) & (took_s > 0.1 * timings.gap_s),
        part,
        streams=streams,
        context=(timings.context_at(early_s) - lost).clip(0),
        waiting=waiting,
        is_full=is_full,
        first_step=first_step,
        pauses=pauses,
    )


def _at_the_limit(timings: Timings, streams: Ints, queue_s: Floats) -> Mask:
    """The steps with a queue and as many streams as there ever were, if most of a queue's were so.

    Prompts that are read one after another keep no count level, unless the answers are equally long.
    Then each takes all the time from one first token to the next, so none can have been far quicker.
    """
    most, first_s = streams.max(initial=2), timings.first_s
    at_most = (streams == most) & (queue_s > 0)
    if queue_s[at_most].sum() <= _MOSTLY * queue_s.sum():
        return np.zeros(len(streams), bool)
    beside_many = open_at(first_s, timings.last_s, first_s) >= 0.7 * most
    each_token_s = ((first_s - timings.sent_s) / timings.fresh)[beside_many]
    reading_s = each_token_s.min(initial=np.inf) * timings.fresh.sum()
    return np.asarray(at_most & (varies(timings.output) or reading_s < 0.5 * queue_s.sum()))


def _cut_at_first_tokens(
    timings: Timings, since_s: Floats, until_s: Floats
) -> tuple[Ints, Floats, Floats]:
    """The pieces of the long gaps that have first tokens well inside, and the gap of each piece."""
    firsts_s, margin_s = np.sort(timings.first_s), 0.6 * timings.gap_s
    rows = until_s.searchsorted(firsts_s).clip(max=len(until_s) - 1)
    inside = (firsts_s > since_s[rows] + margin_s) & (firsts_s < until_s[rows] - margin_s)
    inside &= ((until_s - since_s)[rows] > 3 * timings.gap_s) & (
        np.diff(firsts_s, prepend=-np.inf) > margin_s
    )
    rows, cuts_s = rows[inside], firsts_s[inside]
    gaps = np.insert(np.arange(len(until_s)), rows, rows)
    return gaps, np.insert(since_s, rows + 1, cuts_s), np.insert(until_s, rows, cuts_s)


def _gaps_of_the_oldest(timings: Timings, pauses: Pauses) -> tuple[Floats, Floats, Ints]:
    """Each gap's start, end and request. A pause cuts a stream in two."""
    times_s = timings.chunks_s
    firsts = np.sort(np.append(timings.starts, pauses.chunk))
    lasts = np.append(firsts[1:], len(times_s)) - 1
    order = np.argsort(times_s[firsts], kind="stable")
    firsts, lasts = firsts[order], lasts[order]
    covered_s = np.append(-np.inf, np.maximum.accumulate(times_s[lasts])[:-1])
    owners = timings.owners(firsts)
    # The first to be sent of those that have yet to begin.
    wanted_s = np.minimum.accumulate(timings.sent_s[owners][::-1])[::-1]
    extends: Mask = times_s[lasts] > covered_s
    firsts, lasts, owners = firsts[extends], lasts[extends], owners[extends]
    covered_s, wanted_s = covered_s[extends], wanted_s[extends]
    begins = times_s[firsts] > covered_s
    firsts = timings.first_after(firsts, lasts, covered_s)
    counts = lasts - firsts + 1
    which = np.repeat(np.arange(len(counts)), counts)
    opens = counts.cumsum() - counts
    places = np.arange(len(which)) + (firsts - opens)[which]
    until_s = times_s[places]
    since_s = until_s - timings.gaps_s[places]
    since_s[opens[begins]] = np.maximum(covered_s, wanted_s)[begins]
    new = (since_s + until_s) / 2 > covered_s[which]
    return since_s[new], until_s[new], owners[which[new]]
