"""Streamed requests as arrays, and the sums over time that are taken of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask

_MOST_GAPS = 20_000


@dataclass(frozen=True)
class Timings:
    """Requests that got a first token. Times are in seconds."""

    sent_s: Floats
    first_s: Floats
    last_s: Floats
    prompt: Floats  # in tokens, as the next two are
    cached: Floats
    output: Floats
    address: Ints  # requests with different ones went to different engines
    chunks: Ints  # how many times each has in `chunks_s`; 0 where those are not known
    chunks_s: Floats  # of all requests, end to end

    def __len__(self) -> int:
        return len(self.sent_s)

    @cached_property
    def fresh(self) -> Floats:
        """The prompt tokens that had to be computed."""
        return np.maximum(1, self.prompt - self.cached)

    @cached_property
    def starts(self) -> Ints:
        """Each request's place in `chunks_s`."""
        return np.asarray(self.chunks.cumsum() - self.chunks)

    @cached_property
    def span_s(self) -> float:
        """Longer than the time from any of its times to any other."""
        return 2 * float(self.last_s.max() - self.sent_s.min()) + 1

    @cached_property
    def gaps_s(self) -> Floats:
        """Each chunk's time since the one before, or 0 for a first one."""
        gaps_s = np.empty_like(self.chunks_s)
        np.subtract(self.chunks_s[1:], self.chunks_s[:-1], gaps_s[1:])
        gaps_s[self.starts[self.chunks > 0]] = 0
        return gaps_s

    @cached_property
    def some_gaps_s(self) -> Floats:
        """An even sample of those between chunks."""
        places = np.arange(0, len(self.gaps_s), 1 + 2 * (len(self.gaps_s) // _MOST_GAPS // 2))
        return np.asarray(self.gaps_s[places[self.starts[self.owners(places)] != places]])

    @cached_property
    def gap_s(self) -> float:
        """The usual time between chunks."""
        if len(self.some_gaps_s):
            return float(np.median(self.some_gaps_s))
        return float(np.median(self.pace_s))

    @cached_property
    def pace_s(self) -> Floats:
        """Each request's mean time between tokens."""
        return np.asarray((self.last_s - self.first_s) / np.maximum(1, self.output - 1))

    @cached_property
    def streams(self) -> Ints:
        """How many were decoding halfway through each answer."""
        return open_at(self.first_s, self.last_s, (self.first_s + self.last_s) / 2)

    @cached_property
    def tokens_a_chunk(self) -> float:
        several = self.chunks > 1
        return max(1, (self.output - 1)[several].sum() / max(1, (self.chunks - 1)[several].sum()))

    def owners(self, places: Ints) -> Ints:
        """The request of each of these places in `chunks_s`."""
        return np.asarray(self.starts.searchsorted(places, "right") - 1)

    def first_after(self, low: Ints, high: Ints, at_s: Floats) -> Ints:
        """For each range of places in `chunks_s`, its first chunk after a time, or else its last."""
        while (unsettled := low < high).any():
            middle = (low + high) // 2
            early = unsettled & (self.chunks_s[middle] <= at_s)
            low, high = np.where(early, middle + 1, low), np.where(early, high, middle)
        return low

    def shifted(self, by_s: Floats, later_s: Floats) -> "Timings":
        """Each request moved in time, and sent so much later besides.

        With engines moved far apart, one sweep serves them all.
        """
        chunks_s = self.chunks_s + np.repeat(by_s, self.chunks) if by_s.any() else self.chunks_s
        sent_s = self.sent_s + by_s + later_s
        first_s = self.first_s + by_s
        last_s = self.last_s + by_s
        moved = replace(self, sent_s=sent_s, first_s=first_s, last_s=last_s, chunks_s=chunks_s)
        moved.__dict__.update(gaps_s=self.gaps_s, gap_s=self.gap_s)  # costly, and the same
        return moved

    def without_chunks(self) -> "Timings":
        return replace(self, chunks=np.zeros_like(self.chunks), chunks_s=np.zeros(0))

    def context_at(self, at_s: Floats) -> Floats:
        """The tokens that the decoding streams hold. Each is taken to grow evenly."""
        per_s = self.output / np.maximum(self.last_s - self.first_s, 1e-3)
        return sum_at(self.first_s, self.last_s, self.prompt, at_s, per_s)


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """`np.unique`, which some releases of numpy make many times slower than a sort."""
    ordered = np.sort(values)
    return np.asarray(ordered[np.append(True, ordered[1:] != ordered[:-1])[: len(ordered)]])


def varies(lengths: Floats) -> bool:
    return bool(lengths.std() > 0.1 * lengths.mean())


def open_at(since_s: Floats, until_s: Floats, at_s: Floats) -> Ints:
    """How many of these spans of time hold each moment."""
    begun, ended = (np.sort(edges).searchsorted(at_s, "right") for edges in (since_s, until_s))
    return np.asarray(begun - ended)


def sum_at(
    since_s: Floats, until_s: Floats, amounts: Floats, at_s: Floats, per_s: Floats | None = None
) -> Floats:
    """The sum of the amounts of the spans that hold each moment. They may grow while they last."""
    if not len(since_s):
        return np.zeros(len(at_s))
    per_s = np.zeros(len(amounts)) if per_s is None else per_s
    order = np.argsort(edges_s := np.append(since_s, until_s), kind="stable")
    edges_s, slopes = edges_s[order], np.append(per_s, -per_s)[order].cumsum()
    jumps = np.append(amounts, -amounts - per_s * (until_s - since_s))[order]
    levels = (jumps + np.append(0, slopes[:-1] * np.diff(edges_s))).cumsum()
    last = edges_s.searchsorted(at_s, "right") - 1
    return np.where(last < 0, 0, levels[last] + slopes[last] * (at_s - edges_s[last])).clip(0)


class Spans:
    """Spans of time, in order and apart, each of which holds an amount that is spread evenly."""

    def __init__(self, since_s: Floats, until_s: Floats, amounts: Floats | None = None) -> None:
        amounts = until_s - since_s if amounts is None else amounts
        some = (amounts > 0) & (until_s > since_s)
        self.since_s, self.until_s, self.amounts = since_s[some], until_s[some], amounts[some]
        totals = self.amounts.cumsum()
        self._edges_s = np.column_stack([self.since_s, self.until_s]).ravel()
        self._totals = np.column_stack([totals - self.amounts, totals]).ravel()

    def __len__(self) -> int:
        return len(self.amounts)

    @staticmethod
    def none() -> "Spans":
        return Spans(np.zeros(0), np.zeros(0))

    @staticmethod
    def covering(since_s: Floats, until_s: Floats) -> "Spans":
        """The time that any of these spans holds. They may overlap, and come in any order."""
        since_s, until_s = np.sort(since_s), np.sort(until_s)
        apart: Mask = np.append(True, since_s[1:] > until_s[:-1])[: len(since_s)]
        return Spans(since_s[apart], until_s[np.roll(apart, -1)])

    def between(self, since_s: Floats, until_s: Floats) -> Floats:
        if not len(self):
            return np.zeros(len(since_s))
        before, after = (
            np.interp(at_s, self._edges_s, self._totals) for at_s in (since_s, until_s)
        )
        return np.asarray((after - before).clip(0))
