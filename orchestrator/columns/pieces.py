"""Turns pieces, which are in the order of the shards, into sections, which are in order of time.

A piece waits, sorted, where it was digested. A section is a span of time, and joins a slice of every
piece that reaches into it. The slices may come from other nodes, so they travel as blocks.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from orchestrator.columns.digest import Piece, Setting, digest
from orchestrator.columns.percentiles import Floats
from orchestrator.columns.rows import Codes, Columns, Labels, Rows
from orchestrator.columns.spool import Spool, Stored
from workers.model.record import SCHEMA

SECTION_ROWS = 1 << 17
_MARKS_A_SECTION = 128
# The tables of a piece, and the columns by which each is sorted. The first is a time.
_ORDERS = {
    "requests": ("due_ns", "request_index"),
    "choices": ("due_ns", "request_index"),
    "changes": ("at_ns",),
}
Span = tuple[float, float]  # from one time until before another, in ns


class Block(NamedTuple):
    rows: int
    columns: Columns  # one value may stand for a whole column


Blocks = dict[str, Block]  # by table


def marks_of(piece: Piece) -> Floats:
    """A sample of its due times, by which to divide the run."""
    due_ns = max(piece.requests["due_ns"], piece.choices["due_ns"], key=len)
    return due_ns[:: max(1, SECTION_ROWS // _MARKS_A_SECTION)].copy()


def section_edges_ns(marks_ns: Floats) -> Floats:
    step = min(SECTION_ROWS, _MARKS_A_SECTION)
    return np.concatenate([[-np.inf], np.unique(np.sort(marks_ns)[step::step]), [np.inf]])


class SpooledPiece:
    def __init__(self, piece: Piece, own: Labels, spool: Spool) -> None:
        """It must have some rows. Its texts have codes of its `own`, until all pieces are known."""
        self._tables = {
            table: {name: spool.put(values) for name, values in getattr(piece, table).items()}
            for table in _ORDERS
        }
        times_ns = np.append(piece.requests["due_ns"], piece.changes["at_ns"])
        self.first_ns, self.last_ns = float(times_ns.min()), float(times_ns.max())
        self._texts = spool.put(np.frombuffer(msgspec.json.encode(own.codes), np.uint8))
        self._codes: dict[str, Codes] | None = None

    def during(self, span: Span, labels: Labels) -> Blocks:
        if self._codes is None:
            texts = msgspec.json.decode(self._texts.read().tobytes())
            self._codes = {name: labels.codes_of(name, own) for name, own in texts.items()}
        blocks = {}
        for table, stored in self._tables.items():
            start, stop = map(int, stored[_ORDERS[table][0]].read().searchsorted(span))
            if start < stop:
                columns = {
                    name: each.read(start, stop) if each.spool else each.first
                    for name, each in stored.items()
                }
                for name in columns.keys() & self._codes:
                    columns[name] = self._codes[name][columns[name]]
                blocks[table] = Block(stop - start, columns)
        return blocks


def joined(each: Sequence[Blocks]) -> Blocks:
    found = {}
    for table in _ORDERS:
        if blocks := [own[table] for own in each if table in own]:
            columns = {name: _column(blocks, name) for name in blocks[0].columns}
            found[table] = Block(sum(block.rows for block in blocks), columns)
    return found


def _column(blocks: list[Block], name: str) -> NDArray[Any]:
    parts = [block.columns[name] for block in blocks]
    first = parts[0][:1].tobytes()
    if len(parts) == 1 or all(len(part) == 1 and part.tobytes() == first for part in parts):
        return parts[0]
    return np.concatenate(list(map(_whole, parts, (block.rows for block in blocks))))


def _whole(values: NDArray[Any], rows: int) -> NDArray[Any]:
    return values if len(values) == rows else values.repeat(rows)


class Section:
    def __init__(self, blocks: Blocks, span: Span, setting: Setting, spool: Spool) -> None:
        self._setting, self._tables = setting, dict[str, dict[str, Stored]]()
        # A run of one section fits in memory, so what is worked out from its columns is kept.
        self._is_whole_run, self._rows = span == (-np.inf, np.inf), dict[str, Rows]()
        for table, keys in _ORDERS.items():
            rows, columns = blocks.get(table) or Block(0, getattr(_empty_piece(), table))
            order = np.lexsort([_whole(columns[key], rows) for key in reversed(keys)])
            self._tables[table] = {
                name: spool.put(values.take(order))
                if len(values) > 1
                else Stored(rows, values.copy())
                for name, values in columns.items()
            }

    def rows(self, table: str) -> Rows:
        stored, setting = self._tables[table], self._setting
        rows = self._rows.get(table) or Rows(
            lambda name: stored[name].read(), setting.labels, setting.closed_loop
        )
        if self._is_whole_run:
            self._rows[table] = rows
        return rows


@cache
def _empty_piece() -> Piece:
    return digest(SCHEMA.empty_table(), Setting(0, (0, np.inf), False, Labels()))
