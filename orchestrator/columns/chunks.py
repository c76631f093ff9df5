"""Figures from the times of single chunks, computed for a whole table of records at once.

workers/model/pace.py has the same rules for one record, and explains `slack` and `respaced`.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import only
from workers.dialects.reply import MAX_CHOICES
from workers.model.pace import FEWEST_ANSWER_CHUNKS, LEAST_LAST_WAIT_MS, STREAMED_SHARE, respaced_ns

BIN_S = 0.25  # of the timeline of output tokens
_MOST_STEPS = 256  # in which one pause's silent tokens are spread over that timeline


class Chunks:
    """The chunks of all rows, end to end."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.counts, self.offsets_ns = _flat(table["chunk_offset_ns"])
        self._firsts = self.counts.cumsum() - self.counts

        # An order that groups the chunks of each row by choice.
        self._order: Ints | slice = slice(None)
        self._choices: Ints | None = None
        self._follows = np.ones(len(self.offsets_ns), bool)  # False for the first chunk of a choice
        self._follows[self._firsts[self.counts > 0]] = False
        if table["chunk_choice"].null_count < len(table):
            self._choices = self._spread("chunk_choice", np.zeros_like(self.offsets_ns))
            keys = np.repeat(np.arange(len(table)), self.counts) * MAX_CHOICES + self._choices
            self._order = np.argsort(keys, kind="stable")
            self._follows = np.diff(keys[self._order], prepend=-1) == 0

        # Each choice's first and last chunk in that order, and its row.
        self._opens = np.flatnonzero(~self._follows)
        self._closes = np.append(self._opens[1:], len(self._follows))[: len(self._opens)] - 1
        self._choice_rows = self._firsts.searchsorted(self._opens, "right") - 1

        # For each chunk, the tokens just before it that had no chunk; and each row's sum of them.
        self._silent = self._spread("silent_tokens", np.zeros_like(self.offsets_ns))
        self.silent_tokens = self._by_row(np.add, self._silent)
        # An answer ends after its last chunk if its finish event came late, and with no usage.
        e2e_ns = pc.subtract(table["last_token_ns"], table["sent_ns"]).fill_null(0).to_numpy()
        wait_ms = (e2e_ns - self._by_row(np.maximum, self.offsets_ns)) / 1e6
        self._last_wait_ms = only((wait_ms > LEAST_LAST_WAIT_MS) & (self.counts > 0), wait_ms)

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
        """Each chunk's time since the previous one of its choice, or 0 for a first one."""
        ordered, gaps_ns = offsets_ns[self._order], np.zeros_like(offsets_ns)
        np.subtract(ordered[1:], ordered[:-1], gaps_ns[1:], where=self._follows[1:])
        return gaps_ns.clip(0, out=gaps_ns)

    def of_rows(self, gaps_ns: Ints, rows: Mask) -> Ints:
        return np.asarray(gaps_ns[self._follows & np.repeat(rows, self.counts)])

    def longest_ms(self, gaps_ns: Ints) -> Floats:
        longest_ms = only(self.counts > 1, self._by_row(np.maximum, gaps_ns) / 1e6)
        return np.fmax(longest_ms, self._last_wait_ms)

    def silent_endings(self) -> Mask:
        """The rows whose answer ended well after its last output."""
        found = ~np.isnan(self._last_wait_ms)
        ends_so = (self._silent[self._order][self._closes] > 0) & (self._closes > self._opens)
        found[self._choice_rows[ends_so]] = True
        return found

    def slack_ms(self, places: Ints) -> Floats:
        """How much earlier each row's chunk at `places` may have come."""
        slack_ms = self._slack_ns / 1e6 * (self._late_places == places[self._late_rows])
        return np.bincount(self._late_rows, slack_ms, len(self.counts)).astype(float)

    def tpots_ms(self, offsets_ns: Ints, totals: Floats, reasoning: Floats) -> tuple[Ints, Floats]:
        """The row and the TPOT of each choice that has several tokens."""
        paced, skipped = self._paced_tokens(totals, reasoning)
        firsts, lasts, rows = self._opens, self._closes, self._choice_rows
        offsets_ns, silent = offsets_ns[self._order], self._silent[self._order]
        # Where the server gives only a total, the tokens that had chunks are shared by chunks.
        tokens = (paced - self.silent_tokens)[rows] * (lasts - firsts + 1) / self.counts[rows]
        tokens += np.add.reduceat(silent, firsts)
        if self._choices is not None:
            counts, told = _flat(self._table["choice_tokens"])
            choices = self._choices[self._order][firsts]
            known = (choices < counts[rows]) & (paced == totals)[rows]
            tokens[known] = told[((counts.cumsum() - counts)[rows] + choices)[known]]
        tokens -= silent[firsts + skipped[rows]]  # made before the first chunk, so outside the span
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
        no_answer &= self._table["silent_tokens"].is_null().to_numpy()
        hidden = (unstreamed & (thought_chunks == 0)) | no_answer
        return np.where(hidden | summarised, answer, totals), thought_chunks * summarised

    def tokens_over_time(
        self, totals: Floats, sent_s: Floats, last_s: Floats, window_s: tuple[float, float]
    ) -> tuple[Floats, Floats]:
        """The tokens in each bin of time, and each row's that arrived inside the window."""
        evenly = np.repeat((totals - self.silent_tokens) / np.maximum(self.counts, 1), self.counts)
        each = self._spread("chunk_tokens", evenly + self._silent) - self._silent
        if self._table["chunk_tokens"].null_count < len(totals):
            each[np.repeat(totals == 0, self.counts)] = 0
        at_s = self.offsets_ns / 1e9
        at_s += np.repeat(sent_s, self.counts)
        # Any other tokens, such as those of an answer that was not streamed, come at its end.
        rest = totals - self._by_row(np.add, each) - self.silent_tokens
        rows, times_s, tokens = self._silent_steps(at_s)
        rows = np.append(rows, np.arange(len(totals)))
        times_s, tokens = np.append(times_s, np.nan_to_num(last_s)), np.append(tokens, rest)

        def inside(times_s: Floats) -> Mask:
            return (times_s >= window_s[0]) & (times_s < window_s[1])

        def binned(times_s: Floats, tokens: Floats) -> Floats:
            return np.bincount((times_s.clip(0) / BIN_S).astype(np.int64), tokens).astype(float)

        in_window = self._by_row(np.add, each * inside(at_s))
        in_window += np.bincount(rows, tokens * inside(times_s), len(totals))
        return added(binned(at_s, each), binned(times_s, tokens)), in_window

    def _silent_steps(self, at_s: Floats) -> tuple[Ints, Floats, Floats]:
        """Silent tokens, spread evenly over the pause before their chunk: rows, times and amounts."""
        ordered = np.flatnonzero(self._silent[self._order])
        if not len(ordered):
            return ordered, np.zeros(0), np.zeros(0)
        order = np.arange(len(at_s))[self._order]
        chunks, previous_ns = order[ordered], self.offsets_ns[order[ordered - 1]]
        pause_s = (self.offsets_ns[chunks] - previous_ns * self._follows[ordered]) / 1e9
        steps = self._silent[chunks].clip(1, _MOST_STEPS)
        pause = np.repeat(np.arange(len(chunks)), steps)
        steps_left = steps.cumsum()[pause] - np.arange(len(pause))
        times_s = at_s[chunks][pause] - (pause_s / (steps + 1))[pause] * steps_left
        rows = self._firsts.searchsorted(chunks, "right") - 1
        return rows[pause], times_s, (self._silent[chunks] / steps)[pause]

    def _count_before(self, limits_ns: Ints) -> Ints:
        """How many of each row's chunks came before its limit, by bisecting all rows at once."""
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
        """Copy a column with a value for each chunk into `into`, but for the rows where it is null."""
        column = self._table[name]
        if column.null_count < len(column):
            into[np.repeat(column.is_valid().to_numpy(), self.counts)] = _flat(column)[1]
        return into


class ChunkTimes(NamedTuple):
    """Of each request's first choice, end to end, from when it was sent."""

    request_index: Ints
    counts: Ints
    offsets_ns: Ints


def chunk_times(table: pa.Table) -> ChunkTimes:
    counts, offsets_ns = _flat(table["chunk_offset_ns"])
    if (column := table["chunk_choice"]).null_count < len(table):
        own_counts, choices = _flat(column)
        firsts = np.repeat(own_counts.cumsum() - own_counts, own_counts)
        kept = np.ones(len(offsets_ns), bool)
        kept[np.repeat(own_counts > 0, counts)] = choices == choices[firsts]
        rows = np.repeat(np.arange(len(table)), counts)[kept]
        counts, offsets_ns = np.bincount(rows, minlength=len(table)), offsets_ns[kept]
    return ChunkTimes(table["request_index"].to_numpy(), counts, offsets_ns)


def added(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """The sum of two timelines of any lengths."""
    total = np.zeros(max(len(first), len(second)))
    total[: len(first)] += first
    total[: len(second)] += second
    return total


def _flat(column: pa.ChunkedArray) -> tuple[Ints, NDArray[Any]]:
    counts = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    return counts, pc.list_flatten(column).to_numpy()
