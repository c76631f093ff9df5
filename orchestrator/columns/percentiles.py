"""Exact percentiles, by numpy's linear rule, of more values than memory holds.

Gaps between chunks are counted by the microsecond. Other samples wait in a spool, in sorted parts.
A few thousand of them serve as the edges of buckets. One pass counts the values in each bucket, and
a second collects only the buckets that hold a wanted rank.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.spool import WHOLE, Spool, Stored
from orchestrator.store.summary import PERCENTILES, Figures

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_DENSE_US = 1 << 20
_BUCKETS = 4096


@dataclass(frozen=True)
class Histogram:
    """How often each whole microsecond occurred. Its mean and values are given in milliseconds."""

    values_us: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    @staticmethod
    def of(samples_ns: Ints) -> "Histogram":
        samples_us = (samples_ns + 500) // 1000
        rare, rare_counts = np.unique(samples_us[samples_us >= _DENSE_US], return_counts=True)
        # The rest are counted directly, since sorting them all is far slower.
        counts = np.bincount(samples_us[samples_us < _DENSE_US] if len(rare) else samples_us)
        values = np.flatnonzero(counts)
        return Histogram(np.append(values, rare), np.append(counts[values], rare_counts))

    def plus(self, other: "Histogram") -> "Histogram":
        order = np.argsort(both_us := np.append(self.values_us, other.values_us), kind="stable")
        firsts = np.flatnonzero(np.diff(both_us[order], prepend=-1))
        counts = np.add.reduceat(np.append(self.counts, other.counts)[order], firsts)
        return Histogram(both_us[order[firsts]], counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def mean(self) -> float:
        return float(np.average(self.values_us, weights=self.counts)) / 1000

    def at(self, ranks: Ints) -> Floats:
        return np.asarray(self.values_us[self.counts.cumsum().searchsorted(ranks, "right")] / 1000)


class Samples:
    """Values in the order in which they were added, less any NaN."""

    def __init__(self, parts: Iterable[Floats] = (), spool: Spool | None = None) -> None:
        self._spool, self._parts = spool or Spool(), list[tuple[int, Stored]]()
        self._count, self._sum = 0, 0.0
        for part in parts:
            self.add(part)

    def add(self, values: Floats) -> None:
        if len(values := values[~np.isnan(values)]):
            self._parts.append((self._count, self._spool.put(values)))
            self._count, self._sum = self._count + len(values), self._sum + float(values.sum())

    def __len__(self) -> int:
        return self._count

    def mean(self) -> float:
        return self._sum / self._count

    def mapped(self, change: Callable[[Floats], Floats]) -> "Samples":
        return Samples(change(read(WHOLE)) for _, read in self._parts)

    def bounds(self, parts: int) -> Ints:
        """The positions that divide the values into equal parts."""
        steps = np.arange(parts + 1)
        return np.asarray(steps * (self._count // parts) + steps.clip(0, self._count % parts))

    def between(self, start: int, stop: int) -> "Samples":
        spans = ((read, start - first, stop - first) for first, read in self._parts if first < stop)
        return Samples(read(slice(max(0, since), until)) for read, since, until in spans)

    def above(self, level: float, places: Ints) -> Ints:
        """For each position in `places`, how many values before it are above `level`."""
        counts = np.zeros(len(places), np.int64)
        for first, read in self._parts:
            counts += np.flatnonzero(read(WHOLE) > level).searchsorted(places - first)
        return counts

    def at(self, ranks: Ints) -> Floats:
        edges, up_to = self._buckets
        buckets = up_to.searchsorted(ranks, "right")
        wanted = np.unique(buckets)
        # A bucket's upper edge may occur any number of times, so it is collected just once.
        collected = [edges[wanted]]
        for part in self._sorted_parts():
            starts = part.searchsorted(edges[wanted - 1], "right")
            spans = map(slice, starts, part.searchsorted(edges[wanted]))
            collected += [part[span].copy() for span in spans]
        found = np.sort(np.concatenate(collected))
        places = found.searchsorted(edges[buckets - 1], "right") + ranks - up_to[buckets - 1]
        return np.asarray(found[np.minimum(places, found.searchsorted(edges[buckets]))])

    @cached_property
    def _sorted(self) -> list[Stored]:
        return [self._spool.put(np.sort(read(WHOLE))) for _, read in self._parts]

    def _sorted_parts(self) -> Iterator[Floats]:
        return (read(WHOLE) for read in self._sorted)

    @cached_property
    def _buckets(self) -> tuple[Floats, Ints]:
        """The edges, and how many values lie at or below each."""
        stride = 1 + self._count // _BUCKETS
        picked = [part[::-stride].copy() for part in self._sorted_parts()]
        edges = np.unique(np.concatenate([[-np.inf], *picked]))
        counts = (part.searchsorted(edges, "right") for part in self._sorted_parts())
        return edges, np.asarray(sum(counts))


def percentiles(samples: Samples | Histogram, percents: Sequence[float] | Floats) -> Floats:
    ranks = np.asarray(percents) / 100 * (len(samples) - 1)
    neighbours = np.append(np.floor(ranks), np.ceil(ranks)).astype(np.int64)
    (below, above), beyond = np.split(samples.at(neighbours), 2), ranks % 1
    step = above - below
    return np.where(beyond < 0.5, below + step * beyond, above - step * (1 - beyond))


def percentile(samples: Samples, percent: float) -> float:
    return float(percentiles(samples, [percent])[0])


def distribution(samples: Samples | Histogram) -> Figures:
    if not len(samples):
        return Figures(0)
    figures = [samples.mean(), *percentiles(samples, list(PERCENTILES.values()))]
    return Figures(len(samples), *(round(float(figure), 6) for figure in figures))
