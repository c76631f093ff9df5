"""Figures from the times of single chunks, worked out for a whole table of records at once."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.reducer.percentiles import Floats, Histogram, Ints, Mask
from workers.wire.reply import MAX_CHOICES

BIN_S = 0.25  # of the timeline of output tokens


class Chunks:
    """The chunks of all rows, end to end."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.counts, self._offsets_ns = _flat(table["chunk_offset_ns"])
        self._firsts = self.counts.cumsum() - self.counts
        self._rows = np.repeat(np.arange(len(table), dtype=np.int32), self.counts)

        # An order that keeps each choice together. It moves no chunk out of its row's span.
        self._order: Ints | slice = slice(None)
        self._choices: Ints | None = None
        keys: NDArray[Any] = self._rows
        if table["chunk_choice"].null_count < len(table):
            self._choices = self._spread("chunk_choice", np.zeros(len(keys), np.int64))
            keys = keys.astype(np.int64) * MAX_CHOICES + self._choices
            self._order = np.argsort(keys, kind="stable")
        # In that order: which chunks follow one of their own choice, and how long after it.
        self._follows = np.diff(keys[self._order], prepend=-1) == 0
        self._gaps_ns = np.diff(self._offsets_ns[self._order], prepend=0) * self._follows

        late_counts, self._late_places = _flat(table["merged_chunk"])
        self._late_rows = np.repeat(np.arange(len(table)), late_counts)

    def gaps(self, rows: Mask) -> tuple[Histogram, Histogram]:
        """The gaps of some rows, and those of them that a late read may have changed."""
        counted = self._follows & np.repeat(rows, self.counts)
        late = np.zeros(len(counted), bool)
        late[self._firsts[self._late_rows] + self._late_places] = True
        late = late[self._order]
        doubtful = counted & (late | np.roll(late, 1))
        return Histogram.of(self._gaps_ns[counted]), Histogram.of(self._gaps_ns[doubtful])

    def longest_gaps_ms(self) -> Floats:
        longest, some = np.zeros(len(self.counts)), self.counts > 0
        if some.any():
            longest[some] = np.maximum.reduceat(self._gaps_ns, self._firsts[some]) / 1e6
        return np.where(self.counts > 1, longest, np.nan)

    def slack_ms(self, *, last: bool) -> Floats:
        """How much earlier each row's first or last chunk may have come."""
        place = self.counts[self._late_rows] - 1 if last else 0
        slack_ms = _flat(self._table["merged_slack_ns"])[1] / 1e6 * (self._late_places == place)
        return np.bincount(self._late_rows, slack_ms, len(self.counts)).astype(float)

    def tpots_ms(self, totals: Floats) -> tuple[Ints, Floats]:
        """A sample for each choice of several tokens: its row, and its value."""
        firsts = np.flatnonzero(~self._follows)
        lasts = np.append(firsts[1:], len(self._follows))[: len(firsts)] - 1
        rows, offsets_ns = self._rows[firsts].astype(np.int64), self._offsets_ns[self._order]
        # Where the server gives only a total, a choice has the share that it has of the chunks.
        tokens = totals[rows] * (lasts - firsts + 1) / self.counts[rows]
        if self._choices is not None:
            counts, told = _flat(self._table["choice_tokens"])
            choices = self._choices[self._order][firsts]
            known = choices < counts[rows]
            tokens[known] = told[((counts.cumsum() - counts)[rows] + choices)[known]]
        spans_ms, several = (offsets_ns[lasts] - offsets_ns[firsts]) / 1e6, tokens > 1
        return rows[several], spans_ms[several] / (tokens[several] - 1)

    def tokens_over_time(
        self, totals: Floats, sent_s: Floats, last_s: Floats, window_s: tuple[float, float]
    ) -> tuple[Floats, Floats]:
        """The tokens in each bin of time, and each row's that arrived inside the window."""
        size = len(totals)
        evenly = np.repeat(totals / np.maximum(self.counts, 1), self.counts)
        each = self._spread("chunk_tokens", evenly)
        each[np.repeat(totals == 0, self.counts)] = 0
        # Tokens with no chunk of their own, such as all those of a whole answer, come with the last.
        rest = totals - np.bincount(self._rows, each, size)
        bins, inside = np.zeros(0), np.zeros(size)
        for rows, at_s, tokens in (
            (self._rows, np.repeat(sent_s, self.counts) + self._offsets_ns / 1e9, each),
            (np.arange(size), np.nan_to_num(last_s), rest),
        ):
            within = (at_s >= window_s[0]) & (at_s < window_s[1])
            inside += np.bincount(rows, tokens * within, size)
            bins = added(bins, np.bincount((at_s.clip(0) / BIN_S).astype(np.int64), tokens))
        return bins, inside

    def _spread(self, name: str, into: NDArray[Any]) -> NDArray[Any]:
        """Lay a column that has a value a chunk, or is null, over `into`."""
        column = self._table[name]
        if column.null_count < len(column):
            into[np.repeat(column.is_valid().to_numpy(), self.counts)] = _flat(column)[1]
        return into


def added(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """The sum of two timelines of any lengths."""
    total = np.zeros(max(len(first), len(second)))
    total[: len(first)] += first
    total[: len(second)] += second
    return total


def _flat(column: pa.ChunkedArray) -> tuple[Ints, NDArray[Any]]:
    counts = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    return counts, pc.list_flatten(column).to_numpy()
