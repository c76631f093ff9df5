"""All of a run's rows, which are seen a section at a time, in order of due time.

Pieces come in any order. Each is sorted and spooled to disk, and a section joins a slice of each.
So memory holds only one section, and only those of its columns that are used.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask, Samples
from orchestrator.columns.rows import Columns, Labels, Rows
from orchestrator.columns.spool import WHOLE, Spool, Stored

SECTION_ROWS = 1 << 17
_MARKS_A_SECTION = 128

Values = Callable[[Rows], NDArray[Any]]
_Spans = list[tuple[dict[str, Stored], slice]]


class Sections:
    def __init__(self, labels: Labels, closed_loop: bool) -> None:
        self.labels, self._closed_loop, self._spool = labels, closed_loop, Spool()
        self._pieces: list[dict[str, Stored]] = []
        self._marks_ns: list[Floats] = []  # a sample of the due times, by which to divide the run
        self._count = 0

    def add(self, columns: Columns) -> None:
        """Add a piece that is sorted by `due_ns`. Add them all before reading any."""
        self._pieces.append({name: self._spool.put(values) for name, values in columns.items()})
        self._marks_ns.append(columns["due_ns"][:: max(1, SECTION_ROWS // _MARKS_A_SECTION)].copy())
        self._count += len(columns["due_ns"])

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Rows]:
        if len(self._sections) == 1:
            return iter([self._only_section])
        return (section() for section in self._sections)

    def count(self, which: Callable[[Rows], Mask]) -> int:
        return sum(int(np.count_nonzero(which(rows))) for rows in self)

    def total(self, of: Values) -> float:
        return sum(float(np.nansum(of(rows))) for rows in self)

    def most(self, of: Values, least: float = 0) -> float:
        return max(float(np.fmax.reduce(of(rows), initial=least)) for rows in self)

    def least(self, of: Values) -> float:
        return -self.most(lambda rows: -of(rows), -np.inf)

    def samples(self, of: Values) -> Samples:
        return Samples(map(of, self))

    def totals_by(self, key: Values, of: Values) -> Counter[int]:
        """Totals for each value of `key`, a small whole number. A key of -1 is left out."""
        totals: Any = Counter()
        for rows in self:
            sums = np.bincount(key(rows) + 1, np.nan_to_num(of(rows)))[1:]
            totals.update({int(group): float(sums[group]) for group in np.flatnonzero(sums)})
        return Counter(totals)

    def samples_by(self, key: Values, groups: Iterable[int], of: Values) -> dict[int, Samples]:
        spool = Spool()
        found = {group: Samples(spool=spool) for group in groups}
        for rows in self:
            order = np.argsort(keys := key(rows), kind="stable")
            keys, values = keys[order], of(rows)[order]
            for group in found.keys() & np.unique(keys).tolist():
                found[group].add(values[slice(*keys.searchsorted([group, group + 1]))])
        return found

    def taken(self, which: Callable[[Rows], Mask]) -> Rows:
        """Those rows as one section, so they must be few enough for memory."""
        places = [np.flatnonzero(which(rows)) for rows in self]
        if len(places) == 1 and len(places[0]) == self._count:
            return self._only_section
        parts = [(rows, own) for rows, own in zip(self, places, strict=True) if len(own)]
        parts = parts or [(next(iter(self)), places[0])]

        def load(name: str) -> NDArray[Any]:
            return np.concatenate([rows.stored(name)[own] for rows, own in parts])

        return Rows(load, self.labels, self._closed_loop)

    @cached_property
    def _only_section(self) -> Rows:
        return self._sections[0]()

    @cached_property
    def _sections(self) -> list[Callable[[], Rows]]:
        step = min(SECTION_ROWS, _MARKS_A_SECTION)
        ends_ns = np.append(np.unique(np.sort(np.concatenate(self._marks_ns))[step::step]), np.inf)
        cuts = [np.append(0, p["due_ns"](WHOLE).searchsorted(ends_ns)) for p in self._pieces]
        sections: list[Callable[[], Rows]] = []
        for number, end_ns in enumerate(ends_ns):
            slices = [slice(*cut[number : number + 2]) for cut in cuts]
            every = list(zip(self._pieces, slices, strict=True))
            spans = [(piece, span) for piece, span in every if span.start < span.stop] or every[:1]
            order: Ints = np.lexsort([_joined(spans, "request_index"), _joined(spans, "due_ns")])
            stored_order = self._spool.put(order.astype(np.int32))
            sections.append(partial(self._rows, spans, stored_order, end_ns))
        return sections

    def _rows(self, spans: _Spans, stored_order: Stored, end_ns: float) -> Rows:
        order = stored_order(WHOLE).astype(np.intp)

        about = self.labels, self._closed_loop, end_ns / 1e9
        return Rows(lambda name: _joined(spans, name).take(order), *about)


def _joined(spans: _Spans, name: str) -> NDArray[Any]:
    return np.concatenate([piece[name](span) for piece, span in spans])
