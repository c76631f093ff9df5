"""Finds which requests shared an engine, where several stand behind one address.

Two streams of one engine get their chunks at the same steps, however long each step takes. So the
place of one's chunk among the other's chunks, less its own number, stays at one whole number. If a
server sends a chunk only every k steps, it stays at a multiple of 1/k. For streams of different
engines it drifts.

Each request is compared with a few that had a chunk at nearly the same instant. Those that keep
step are joined into *groups*; but two groups are never joined if more of their
streams were seen to drift than to keep step. A group ends when its engine falls idle, so groups that
follow each other are then strung together as *replicas*.
"""

from dataclasses import dataclass

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.steps.timings import Timings, distinct

_SAMPLES, _FEWEST_CHUNKS = 12, 4  # of two streams' common chunks
_IN_STEP, _ADRIFT, _MOST_NOISE = 0.17, 0.3, 0.13  # errors, in steps
_ENOUGH = 3  # votes to join two groups: of one sure pair, or of three likely ones
_MOST_TRIED = 400
_OWNER_BITS = 22


@dataclass(frozen=True)
class Replicas:
    replica: Ints  # of each request
    group: Ints
    is_sharp: bool  # the streams of each replica keep step, so its steps can be told

    @property
    def count(self) -> int:
        return int(self.replica.max()) + 1


def replicas_of(timings: Timings) -> Replicas:
    address = np.unique(timings.address, return_inverse=True)[1]
    if not len(timings.chunks_s):
        return Replicas(address, address, False)
    pairs = _Pairs(timings)
    if pairs.share_in_step(address, sure=True) > (0.6 if _is_one_queue(timings, address) else 0.93):
        return Replicas(address, address, True)
    if (group := _groups(pairs, address)) is None:
        return Replicas(address, address, False)
    replica = _strung_together(timings, group, address)
    streams = (timings.last_s - timings.first_s).sum() / np.ptp(timings.first_s).clip(1e-3)
    # Where nothing keeps step, as many "replicas" come out as there were streams.
    joined = np.mean(np.bincount(group)[group] > 1) > (0.6 if streams > 8 else 0.3)
    if joined and pairs.share_in_step(replica) > 0.7:
        return Replicas(replica, group, True)
    return Replicas(address, address, False)


def _is_one_queue(timings: Timings, address: Ints) -> bool:
    """Many requests came while another waited, and hardly any of them overtook it."""
    order = np.lexsort([timings.sent_s, address])
    sent_s, first_s = (
        (s + address * timings.span_s)[order] for s in (timings.sent_s, timings.first_s)
    )
    chances = np.count_nonzero(sent_s[1:] < first_s[:-1] - 2 * timings.gap_s)
    overtaken = np.count_nonzero(first_s[1:] < first_s[:-1] - timings.gap_s)
    return bool(chances >= 15 and overtaken < 0.03 * chances)


class _Pairs:
    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self._apart_s = np.arange(len(timings)) * timings.span_s
        self._keys_s = np.repeat(self._apart_s, timings.chunks)
        self._keys_s += timings.chunks_s

    def errors(self, ones: Ints, others: Ints) -> tuple[Floats, Ints]:
        """How far each pair is from keeping step, and over how many chunks. NaN for too few."""
        timings, times_s = self.timings, self.timings.chunks_s
        since_s = np.maximum(timings.first_s[ones], timings.first_s[others])
        until_s = np.minimum(timings.last_s[ones], timings.last_s[others])
        since = self._keys_s.searchsorted(since_s + self._apart_s[ones], "right")
        common = self._keys_s.searchsorted(until_s + self._apart_s[ones]) - since
        errors = np.full(len(ones), np.nan)
        enough = (common >= _FEWEST_CHUNKS) & (ones != others) & (timings.chunks[others] > 1)
        if not enough.any():
            return errors, common
        spread = np.outer(common[enough] - 1, np.linspace(0, 1, _SAMPLES)).astype(np.int64)
        own = since[enough, None] + spread
        at_s = times_s[own] + self._apart_s[others[enough], None]
        theirs = self._keys_s.searchsorted(at_s).clip(1, len(times_s) - 1)
        early_s, gap_s = self._keys_s[theirs] - at_s, timings.gaps_s[theirs].clip(1e-6)
        # Chunks that came while the other stream was paused say nothing.
        pace_s = ((timings.last_s - timings.first_s) / timings.chunks)[others[enough], None]
        counts = gap_s < np.maximum(4 * timings.gaps_s[own], 2 * pace_s)
        off = np.minimum(early_s, gap_s - early_s).clip(0) / np.minimum(gap_s, 2 * timings.gap_s)
        counted = counts.sum(axis=1)
        error = np.sort(np.where(counts, off, np.inf))[np.arange(len(off)), counted * 3 // 4]
        if (steps := round(timings.tokens_a_chunk)) > 1:
            # A long step moves a chunk within the other's gap, but never into another gap.
            places = np.sort(steps * (theirs - own - early_s / gap_s))
            drift = np.sort(abs(places - places[:, _SAMPLES // 2, None].round()))
            gaps = np.sort(theirs - own)
            in_one_gap = gaps[:, 0] == gaps[:, -1]
            error = np.minimum(error, np.where(in_one_gap, 0.7 * drift[:, _SAMPLES // 2], 1))
        errors[enough] = np.where(counted >= _SAMPLES // 2, error, np.nan)
        return errors, common

    def share_in_step(self, replica: Ints, *, sure: bool = False) -> float:
        """Of some streams, each beside the one that had most of its time left on its replica."""
        timings = self.timings
        order = np.lexsort([timings.first_s, replica])
        last_s = (timings.last_s + replica * timings.span_s)[order]
        longest = np.maximum.accumulate(last_s)
        holder = np.maximum.accumulate(np.where(last_s == longest, np.arange(len(order)), 0))
        tried = np.arange(1, len(order), 1 + len(order) // _MOST_TRIED)
        ones, others = order[tried], order[holder[tried - 1]]
        errors, common = self.errors(ones, others)
        # What looks like a pause of the other stream may be a slower engine.
        judged = common >= _FEWEST_CHUNKS if sure else ~np.isnan(errors)
        known = errors[judged & (replica[ones] == replica[others])]
        return float(np.mean(known < _ADRIFT)) if len(known) else 1

    def neighbours(self) -> tuple[Ints, Ints]:
        """Pairs of requests with chunks next to each other in time."""
        timings, count = self.timings, len(self.timings)
        keys, some = np.empty(len(timings.chunks_s), np.int64), np.flatnonzero(timings.chunks)
        np.multiply(timings.chunks_s, 1e5, keys, casting="unsafe")
        keys <<= _OWNER_BITS
        keys |= np.repeat(np.arange(count, dtype=np.int32), timings.chunks)
        chosen = np.outer(timings.chunks[some] - 1, [0.1, 0.55, 1]).astype(np.int64)
        wanted = keys[timings.starts[some, None] + chosen]
        keys.sort()
        places = keys.searchsorted(wanted)
        others = keys[np.hstack([places - 1, places + 1]).clip(0, len(keys) - 1)] & (
            (1 << _OWNER_BITS) - 1
        )
        if round(timings.tokens_a_chunk) > 1:  # those of other phases have no chunk nearby
            others = np.hstack([others, (some[:, None] + [1, 2, 3]).clip(max=count - 1)])
        pairs = np.minimum(some[:, None], others) * count + np.maximum(some[:, None], others)
        ones, others = np.divmod(distinct(pairs.ravel()), count)
        return ones, others


def _groups(pairs: _Pairs, address: Ints) -> Ints | None:
    """None if there is too much jitter to tell."""
    ones, others = pairs.neighbours()
    wanted: Mask = (address[ones] == address[others]) & (ones != others)
    ones, others = ones[wanted], others[wanted]
    errors, common = pairs.errors(ones, others)
    near = errors[errors < _ADRIFT]
    # On a quiet network, a far smaller error tells two engines apart.
    noise = float(np.quantile(near, 0.4)) if len(near) else 0
    if noise > _MOST_NOISE:
        return None
    sure, likely = min(_IN_STEP, 4 * noise + 0.01), min(_ADRIFT, 8 * noise + 0.02)
    if round(pairs.timings.tokens_a_chunk) > 1:
        likely = _ADRIFT
    doubt = (errors + 0.01) / np.minimum(common, 100).clip(1)
    votes = np.select([errors < sure, errors < likely, errors >= likely], [_ENOUGH, 1, -_ENOUGH], 0)
    voted = np.flatnonzero(votes)[np.argsort(doubt[votes != 0])]
    group = _joined(len(address), ones[voted], others[voted], votes[voted])
    _place_short_answers(pairs.timings, group, ones, others, np.isnan(errors))
    return np.unique(group, return_inverse=True)[1]


def _joined(count: int, ones: Ints, others: Ints, votes: Ints) -> Ints:
    """In rounds, each group joins the larger one that it has most votes with. The surest come first."""
    group = np.arange(count)
    while (apart := group[ones] != group[others]).any():
        ones, others, votes = ones[apart], others[apart], votes[apart]
        ranks = (np.bincount(group) * count + np.arange(group.max() + 1))[group]
        ends = ranks[ones], ranks[others]
        pairs = np.minimum(*ends) % count * count + np.maximum(*ends) % count
        pairs, surest, which = np.unique(pairs, return_index=True, return_inverse=True)
        tallies = np.bincount(which, votes)
        if not len(agreed := np.flatnonzero(tallies >= _ENOUGH)):
            break
        agreed = agreed[np.lexsort([-surest[agreed], tallies[agreed]])]
        leader = np.arange(count)
        leader[pairs[agreed] // count] = pairs[agreed] % count  # of several, the last stands
        while (leader[leader] != leader).any():
            leader = leader[leader]
        group = leader[group]
    return group


def _place_short_answers(
    timings: Timings, group: Ints, ones: Ints, others: Ints, unjudged: Mask
) -> None:
    """One with too few chunks to compare goes with the neighbour nearest to its last chunk."""
    alone = np.bincount(group)[group] == 1
    ones, others = (
        np.append(ones[unjudged], others[unjudged]),
        np.append(others[unjudged], ones[unjudged]),
    )
    wanted = alone[ones] & ~alone[others]
    ones, others = ones[wanted], others[wanted]
    at_s, starts = timings.last_s[ones], timings.starts[others]
    high = timings.first_after(starts, starts + timings.chunks[others] - 1, at_s)
    low = np.maximum(starts, high - 1)
    off_s = np.minimum(abs(timings.chunks_s[low] - at_s), abs(timings.chunks_s[high] - at_s))
    near = np.flatnonzero(off_s < _ADRIFT * timings.gap_s)
    near = near[np.argsort(-off_s[near])]
    group[ones[near]] = group[others[near]]


def _strung_together(timings: Timings, group: Ints, address: Ints) -> Ints:
    """Each group follows the one that ended last before it began, as it would from a queue."""
    since_s, until_s = np.full(group.max() + 1, np.inf), np.full(group.max() + 1, -np.inf)
    np.minimum.at(since_s, group, timings.first_s)
    np.maximum.at(until_s, group, timings.last_s)
    addresses, replica = np.zeros(len(since_s), np.int64), np.zeros(len(since_s), np.int64)
    addresses[group] = address
    free_s, own_address = np.full(len(since_s), np.inf), np.full(len(since_s), -1)
    count = 0
    for each in np.argsort(since_s):
        free = (free_s[:count] <= since_s[each]) & (own_address[:count] == addresses[each])
        chosen = int(np.where(free, free_s[:count], -np.inf).argmax()) if free.any() else count
        replica[each], free_s[chosen], own_address[chosen] = chosen, until_s[each], addresses[each]
        count = max(count, chosen + 1)
    return np.asarray(replica[group])
