"""Exact percentiles, by numpy's linear rule, of more values than memory holds.

Gaps between chunks are counted by the microsecond. Other samples wait in a spool, in sorted parts,
on whichever node has their section. A few thousand of them serve as the edges of buckets. One pass
counts the values in each bucket, and a second collects only the buckets that hold a wanted rank.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.held import Given, Held, T, U
from orchestrator.columns.spool import Spool, Stored
from orchestrator.store.summary import PERCENTILES, Figures

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
_DENSE_US = 1 << 20
_BUCKETS = 4096
_GOLDEN_RATIO = 1.618033988749895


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


class _Part:
    """One section's values of one group."""

    def __init__(self, values: Floats, spool: Spool) -> None:
        self.values, self._spool = spool.put(values).read, spool
        self._sorted: Stored | None = None

    def in_order(self) -> Floats:
        if self._sorted is None:
            self._sorted = self._spool.put(ordered := np.sort(self.values()))
            return ordered
        return self._sorted.read()


class _Series(NamedTuple):
    """Parts that follow each other. The samples of several groups may share what is held."""

    held: Held[dict[int, _Part]]
    group: int
    sizes: dict[int, int]  # of the parts that have any values, by section
    total: float

    def on_part(self, work: Callable[..., U]) -> Callable[..., U]:
        group = self.group
        return lambda parts, *more: work(parts[group], *more)


class Samples:
    """Values in order, less any NaN. They stay with the section that they came from."""

    def __init__(self, parts: Iterable[Floats] = ()) -> None:
        self._series: list[_Series] = []
        for part in parts:
            self.add(part)

    @staticmethod
    def by_group(
        held: Held[T], values: Callable[[T, Any], dict[int, Floats]], given: Given
    ) -> defaultdict[int, "Samples"]:
        def keep(source: T, own: Any, spool: Spool) -> tuple[dict[int, _Part], dict[int, Any]]:
            known = {group: each[~np.isnan(each)] for group, each in values(source, own).items()}
            known = {group: each for group, each in known.items() if len(each)}
            parts = {group: _Part(each, spool) for group, each in known.items()}
            return parts, {group: (len(each), float(each.sum())) for group, each in known.items()}

        parts, told = held.derived(keep, given)
        sizes, totals = defaultdict[int, dict[int, int]](dict), defaultdict[int, float](float)
        for section, groups in zip(given, told, strict=True):
            for group, (size, total) in groups.items():
                sizes[group][section] = size
                totals[group] += total
        found = defaultdict[int, Samples](Samples)
        for group, own in sizes.items():
            found[group]._series.append(_Series(parts, group, own, totals[group]))
        return found

    def add(self, values: Floats) -> None:
        """Add them all before asking for any rank."""
        more = Samples.by_group(Held({0: values}), lambda part, _: {0: part}, {0: None})
        self._series += more[0]._series

    def __len__(self) -> int:
        return sum(sum(series.sizes.values()) for series in self._series)

    def mean(self) -> float:
        return sum(series.total for series in self._series) / len(self)

    def mapped(self, change: Callable[[Floats], Floats]) -> "Samples":
        return self._derived(lambda part, _: {0: change(part.values())}, lambda *_: True)

    def bounds(self, parts: int) -> Ints:
        """The positions that divide the values into equal parts."""
        steps, count = np.arange(parts + 1), len(self)
        return np.asarray(steps * (count // parts) + steps.clip(0, count % parts))

    def between(self, start: int, stop: int) -> "Samples":
        def span(first: int, size: int) -> tuple[int, int] | None:
            since, until = max(0, int(start) - first), min(size, int(stop) - first)
            return (since, until) if since < until else None

        return self._derived(lambda part, own: {0: part.values(*own)}, span)

    def above(self, level: float, places: Ints) -> Ints:
        """For each position in `places`, how many values before it are above `level`."""
        order = np.argsort(places, kind="stable")
        ordered = places[order]

        def inside(first: int, size: int) -> tuple[Ints]:
            since, until = ordered.searchsorted((first, first + size))
            return (ordered[since:until] - first,)

        def count(part: _Part, own: tuple[Ints]) -> tuple[Ints, int]:
            found = np.flatnonzero(part.values() > level)
            return found.searchsorted(*own), len(found)

        counts, done, before = np.zeros(len(places), np.int64), 0, 0
        for series, given in self._given(inside):
            for within, total in series.held.map(series.on_part(count), given):
                counts[order[done : done + len(within)]] = before + within
                done, before = done + len(within), before + total
        counts[order[done:]] = before
        return counts

    def at(self, ranks: Ints) -> Floats:
        if len(self._series) == 1 and len((series := self._series[0]).sizes) == 1:
            pick = series.on_part(lambda part, _: part.in_order()[ranks])
            return np.array(series.held.map(pick, series.sizes)[0])
        edges, up_to = self._buckets
        buckets = up_to.searchsorted(ranks, "right")
        wanted = np.unique(buckets)
        lows, highs = edges[wanted - 1], edges[wanted]

        def collect(part: _Part, _: object) -> Floats:
            values = part.in_order()
            spans = map(slice, values.searchsorted(lows, "right"), values.searchsorted(highs))
            return _joined(values[span] for span in spans)

        # A bucket's upper edge may occur any number of times, so it is collected just once.
        found = np.sort(np.append(highs, self._combined(collect, _joined)))
        places = found.searchsorted(edges[buckets - 1], "right") + ranks - up_to[buckets - 1]
        return np.asarray(found[np.minimum(places, found.searchsorted(edges[buckets]))])

    @cached_property
    def _buckets(self) -> tuple[Floats, Ints]:
        """The edges, and how many values lie at or below each."""
        stride = 1 + len(self) // _BUCKETS

        def pick(part: _Part, section: int) -> Floats:
            # Sections are much alike. If all began at one rank, their picks would fall together.
            values, start = part.in_order(), int(section * _GOLDEN_RATIO % 1 * stride)
            return np.append(values[start::stride], values[-1])

        edges = np.unique(np.append(-np.inf, self._combined(pick, _joined)))
        return edges, self._combined(lambda p, _: p.in_order().searchsorted(edges, "right"), sum)

    def _combined(self, work: Callable[[_Part, int], Any], combine: Callable[..., Any]) -> Any:
        return combine(
            series.held.combined(series.on_part(work), {n: n for n in series.sizes}, combine)
            for series in self._series
        )

    def _given(self, argument: Callable[[int, int], Any]) -> Iterator[tuple[_Series, Given]]:
        """Each part's argument, from its first position and its size. None leaves the part out."""
        first = 0
        for series in self._series:
            given = {}
            for section, size in series.sizes.items():
                if (own := argument(first, size)) is not None:
                    given[section] = own
                first += size
            yield series, given

    def _derived(
        self, values: Callable[[_Part, Any], dict[int, Floats]], argument: Callable[[int, int], Any]
    ) -> "Samples":
        found = Samples()
        for series, given in self._given(argument):
            found._series += Samples.by_group(series.held, series.on_part(values), given)[0]._series
        return found


def _joined(parts: Iterable[Floats]) -> Floats:
    return np.concatenate(list(parts))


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
