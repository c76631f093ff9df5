"""Figures from the times of single chunks, computed for a whole table of records at once.

workers/model/pace.py has the same rules for one record, and explains `slack` and `respaced`.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask
from workers.dialects.reply import MAX_CHOICES
from workers.model.pace import FEWEST_ANSWER_CHUNKS, STREAMED_SHARE, respaced_ns

BIN_S = 0.25  # of the timeline of output tokens


class Chunks:
    """The chunks of all rows, end to end."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.counts, self.offsets_ns = _flat(table["chunk_offset_ns"])
        self._firsts = self.counts.cumsum() - self.counts

        # An order that keeps each choice together. It moves no chunk out of its row's span.
        self._order: Ints | slice = slice(None)
        self._choices: Ints | None = None
        self._follows = np.ones(len(self.offsets_ns), bool)  # a chunk of its own choice
        self._follows[self._firsts[self.counts > 0]] = False
        if table["chunk_choice"].null_count < len(table):
            self._choices = self._spread("chunk_choice", np.zeros_like(self.offsets_ns))
            keys = np.repeat(np.arange(len(table)), self.counts) * MAX_CHOICES + self._choices
            self._order = np.argsort(keys, kind="stable")
            self._follows = np.diff(keys[self._order], prepend=-1) == 0

        late_counts, self._late_places = _flat(table["merged_chunk"])
        self._late_rows = np.repeat(np.arange(len(table)), late_counts)
        self._slack_ns = _flat(table["merged_slack_ns"])[1]

        # The chunks before each row's first text or tool call, which are its streamed reasoning.
        answer_ns = pc.subtract(table["first_answer_ns"], table["sent_ns"]).fill_null(2**62)
        self.before_answer = self._count_before(answer_ns.to_numpy())

    def respaced_ns(self) -> Ints:
        """The offsets as they probably were, had we read on time."""
        if not len(self._late_rows):
            return self.offsets_ns
        first = self._firsts[self._late_rows]
        late, last = first + self._late_places, first + self.counts[self._late_rows] - 1
        return respaced_ns(self.offsets_ns, late, self._slack_ns, first, last)

    def gaps_ns(self, offsets_ns: Ints) -> Ints:
        """How long after the last of its own choice each chunk came, or 0 for a first one."""
        ordered, gaps_ns = offsets_ns[self._order], np.zeros_like(offsets_ns)
        np.subtract(ordered[1:], ordered[:-1], gaps_ns[1:], where=self._follows[1:])
        return gaps_ns.clip(0, out=gaps_ns)

    def of_rows(self, gaps_ns: Ints, rows: Mask) -> Ints:
        return np.asarray(gaps_ns[self._follows & np.repeat(rows, self.counts)])

    def longest_ms(self, gaps_ns: Ints) -> Floats:
        return np.where(self.counts > 1, self._by_row(np.maximum, gaps_ns) / 1e6, np.nan)

    def slack_ms(self, places: Ints) -> Floats:
        """How much earlier one chunk of each row may have come."""
        slack_ms = self._slack_ns / 1e6 * (self._late_places == places[self._late_rows])
        return np.bincount(self._late_rows, slack_ms, len(self.counts)).astype(float)

    def tpots_ms(self, offsets_ns: Ints, totals: Floats, reasoning: Floats) -> tuple[Ints, Floats]:
        """A sample for each choice of several tokens: its row, and its value."""
        paced, skipped = self._paced_tokens(totals, reasoning)
        firsts = np.flatnonzero(~self._follows)
        lasts = np.append(firsts[1:], len(self._follows))[: len(firsts)] - 1
        rows, offsets_ns = self._firsts.searchsorted(firsts, "right") - 1, offsets_ns[self._order]
        # Where the server gives only a total, a choice has the share that it has of the chunks.
        tokens = paced[rows] * (lasts - firsts + 1) / self.counts[rows]
        if self._choices is not None:
            counts, told = _flat(self._table["choice_tokens"])
            choices = self._choices[self._order][firsts]
            known = (choices < counts[rows]) & (paced == totals)[rows]
            tokens[known] = told[((counts.cumsum() - counts)[rows] + choices)[known]]
        spans_ms = (offsets_ns[lasts] - offsets_ns[firsts + skipped[rows]]) / 1e6
        return rows[tokens > 1], spans_ms[tokens > 1] / (tokens[tokens > 1] - 1)

    def _paced_tokens(self, totals: Floats, reasoning: Floats) -> tuple[Floats, Ints]:
        """`pace.paced_tokens` for every row."""
        answer, thought_chunks = totals - reasoning, self.before_answer
        answer_chunks = self.counts - thought_chunks
        streamed = thought_chunks * np.maximum(1, answer / np.maximum(1, answer_chunks))
        unstreamed = streamed < STREAMED_SHARE * reasoning
        unstreamed &= STREAMED_SHARE * answer_chunks <= answer
        one_choice = self._table["chunk_choice"].is_null().to_numpy()
        summarised = unstreamed & (answer_chunks >= FEWEST_ANSWER_CHUNKS) & one_choice
        no_answer = (answer_chunks == 0) & (self.counts <= answer) & (reasoning > 0)
        hidden = (unstreamed & (thought_chunks == 0)) | no_answer
        return np.where(hidden | summarised, answer, totals), thought_chunks * summarised

    def tokens_over_time(
        self, totals: Floats, sent_s: Floats, last_s: Floats, window_s: tuple[float, float]
    ) -> tuple[Floats, Floats]:
        """The tokens in each bin of time, and each row's that arrived inside the window."""
        evenly = np.repeat(totals / np.maximum(self.counts, 1), self.counts)
        each = self._spread("chunk_tokens", evenly)
        if self._table["chunk_tokens"].null_count < len(totals):
            each[np.repeat(totals == 0, self.counts)] = 0
        at_s = self.offsets_ns / 1e9
        at_s += np.repeat(sent_s, self.counts)
        # Tokens with no chunk of their own, such as all those of a whole answer, come with the last.
        rest, last_s = totals - self._by_row(np.add, each), np.nan_to_num(last_s)

        def inside(times_s: Floats) -> Mask:
            return (times_s >= window_s[0]) & (times_s < window_s[1])

        def binned(times_s: Floats, tokens: Floats) -> Floats:
            return np.bincount((times_s.clip(0) / BIN_S).astype(np.int64), tokens).astype(float)

        in_window = self._by_row(np.add, each * inside(at_s)) + rest * inside(last_s)
        return added(binned(at_s, each), binned(last_s, rest)), in_window

    def _count_before(self, limits_ns: Ints) -> Ints:
        """Bisects every row at once."""
        low, high = self._firsts, self._firsts + self.counts
        while (unsettled := low < high).any():
            middle = (low + high) // 2
            before = unsettled & (self.offsets_ns.take(middle, mode="clip") < limits_ns)
            low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
        return np.asarray(low - self._firsts)

    def _by_row(self, combine: np.ufunc, values: NDArray[Any]) -> Floats:
        combined, some = np.zeros(len(self.counts)), self.counts > 0
        combined[some] = combine.reduceat(values, self._firsts[some])
        return combined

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
