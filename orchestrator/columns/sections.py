"""One table of all a run's rows, which are seen a section at a time, in order of time.

Memory holds only one section, and only those of its columns that are used. The sections may be on
other nodes, so every function that is given here must suit held.py.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.digest import Setting
from orchestrator.columns.held import Given, Held, U
from orchestrator.columns.percentiles import Floats, Mask, Samples
from orchestrator.columns.pieces import Section
from orchestrator.columns.rows import Rows

Values = Callable[[Rows], NDArray[Any]]


class Sections:
    def __init__(self, held: Held[Section], sections: int, table: str, setting: Setting) -> None:
        self.labels, self._closed_loop = setting.labels, setting.closed_loop
        self._held, self._all, self._table = held, dict.fromkeys(range(sections)), table

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Rows]:
        """This brings every column that is used to this process, which `map` does not."""
        return map(self._section, self._all)

    def map(self, work: Callable[[Rows], U]) -> list[U]:
        return self._held.map(self._on_rows(lambda rows, _: work(rows)), self._all)

    def combined(self, work: Callable[[Rows], Any], combine: Callable[..., Any] = sum) -> Any:
        """See `Held.combined`."""
        return self._held.combined(self._on_rows(lambda rows, _: work(rows)), self._all, combine)

    def counts_and_maxima(
        self, work: Callable[[Rows], tuple[Floats, Floats]]
    ) -> tuple[Floats, Floats]:
        """The sum of the first arrays, which hold whole numbers, and the greatest of the second."""
        pair = partial(reduce, lambda one, other: (one[0] + other[0], np.fmax(one[1], other[1])))
        counts, maxima = self.combined(work, pair)
        return counts.copy(), maxima.copy()

    def count(self, which: Callable[[Rows], Mask]) -> int:
        return sum(self.map(lambda rows: int(np.count_nonzero(which(rows)))))

    def total(self, of: Values) -> float:
        return sum(self.map(lambda rows: float(np.nansum(of(rows)))))

    def most(self, of: Values, least: float = 0) -> float:
        return max(self.map(lambda rows: float(np.fmax.reduce(of(rows), initial=least))))

    def least(self, of: Values) -> float:
        return -self.most(lambda rows: -of(rows), -np.inf)

    def samples(self, of: Values) -> Samples:
        values = self._on_rows(lambda rows, _: {0: of(rows)})
        return Samples.by_group(self._held, values, self._all)[0]

    def totals_by(self, key: Values, of: Values) -> Counter[int]:
        """Totals for each value of `key`, a small whole number. A key of -1 is left out."""

        def sums(rows: Rows) -> tuple[list[int], list[float]]:
            found = np.bincount(key(rows) + 1, np.nan_to_num(of(rows)))[1:]
            return np.flatnonzero(found).tolist(), found[found != 0].tolist()

        totals: Any = Counter()
        for groups, amounts in self.map(sums):
            totals.update(dict(zip(groups, amounts, strict=True)))
        return Counter(totals)

    def samples_by(self, key: Values, groups: Iterable[int], of: Values) -> dict[int, Samples]:
        wanted = list(groups)

        def split(rows: Rows, _: object) -> dict[int, Floats]:
            order = np.argsort(keys := key(rows), kind="stable")
            keys, values = keys[order], of(rows)[order]
            spans = map(slice, keys.searchsorted(wanted), keys.searchsorted(wanted, "right"))
            return {group: values[span] for group, span in zip(wanted, spans, strict=True)}

        found = Samples.by_group(self._held, self._on_rows(split), self._all)
        return {group: found[group] for group in wanted}

    def taken(self, which: Callable[[Rows], Mask], most: int | None = None) -> Rows:
        """Those rows, or the first `most` of them, as one section. They must fit in memory."""
        left, wanted = len(self) if most is None else most, {}
        for number, count in enumerate(self.map(lambda rows: int(np.count_nonzero(which(rows))))):
            if own := min(count, left):
                wanted[number], left = own, left - own
        if len(self._all) == 1 and wanted.get(0, 0) == len(self):
            return self._section(0)
        wanted = wanted or {0: 0}
        first = self._on_rows(lambda rows, count: np.flatnonzero(which(rows))[:count].copy())
        places = dict(zip(wanted, self._held.map(first, wanted), strict=True))
        return Rows(partial(self._column, places), self.labels, self._closed_loop)

    @cached_property
    def _count(self) -> int:
        return sum(self.map(lambda rows: len(rows.warmup)))

    def _on_rows(self, work: Callable[[Rows, Any], U]) -> Callable[[Section, Any], U]:
        table = self._table
        return lambda section, own: work(section.rows(table), own)

    def _section(self, number: int) -> Rows:
        if section := self._held.here.get(number):
            return section.rows(self._table)
        return Rows(partial(self._column, {number: slice(None)}), self.labels, self._closed_loop)

    def _column(self, places: Given, name: str) -> NDArray[Any]:
        load = self._on_rows(lambda rows, own: rows.stored(name)[own])
        return np.concatenate(self._held.map(load, places))
