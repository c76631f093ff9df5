"""Finds when a server made the tokens that it counted but sent no chunk for.

vLLM sends nothing for the tokens that a parser drops, and SGLang nothing for special tokens. If the
chunks' span were shared among all the tokens, TPOT would be far too low. But a count above the
number of chunks may also mean several tokens a chunk, so we first ask how many the text holds. The
missing ones are then placed where the stream, at its own pace, left time for them: between the last
chunk and the finish event, in long gaps, or before the first chunk.

A finish event that follows such tokens becomes the answer's last chunk. One that is merely late,
with no token missing, changes nothing, and neither does the time of the usage.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from workers.dialects.reply import Choice, Reply
from workers.model.pace import Ints, chunks_by_choice, paced_tokens
from workers.model.record import CHUNK_TIME_MASK, Record

_BYTES_A_TOKEN = 4
# Tokenizers first cut a text about like this, and no token spans two of the pieces.
_PIECES = re.compile(
    r"[^\w\n]?[a-zA-Z]\w{0,23}|[0-9]{1,3}|[^\0-\x7f]{1,2}|[!-/:-@\[-`{-~]{1,8}", re.ASCII
)
_NO_LETTERS = re.compile(rb"[^a-zA-Z ]")  # each such byte can be a token of its own
_DENSE_TEXT = 1.45  # code or numbers may hold this many times the tokens that their size suggests
_FEW_TOKENS = 2  # an end-of-text token or a stop string explains this many
_LONG_GAP = 3  # times the stream's usual gap
_ENOUGH_ROOM = 0.8  # a pause takes all the missing tokens if it has time for this share of them
_BURST_NS, _LEAST_WAIT_NS, _LEAST_UNCOUNTED_WAIT_NS = 100_000, 1_000_000, 50_000_000


class _Stream:
    """One choice's chunks, and what they tell of its tokens."""

    def __init__(
        self, times_ns: Ints, finish_ns: int, text: bytearray, counts: Ints | None
    ) -> None:
        """`counts` are each chunk's tokens, if the server gave them."""
        self.counts, self.finish_ns, chunks = counts, finish_ns, len(times_ns)
        self.first_ns, self.wait_ns = int(times_ns[0]), max(0, finish_ns - int(times_ns[-1]))
        self.gaps_ns = times_ns[1:] - times_ns[:-1]
        self.mean_gap_ns = int(times_ns[-1] - times_ns[0]) / max(1, chunks - 1)
        if self.mean_gap_ns < _BURST_NS:  # no pace shows, but a step is no longer than the TTFT
            self.mean_gap_ns = max(_BURST_NS, min(self.wait_ns, self.first_ns))
        median_ns = np.sort(self.gaps_ns)[(chunks - 2) // 2] if chunks > 1 else 0
        self.usual_gap_ns = float(median_ns) if median_ns >= _BURST_NS else self.mean_gap_ns

        # `shown` is our best count of the tokens in the chunks, and `most` is a generous one.
        pieces = len(_PIECES.findall(text.decode()))
        by_size = max(chunks, pieces, len(text) / _BYTES_A_TOKEN)
        self.token_a_chunk = pieces <= 1.1 * chunks + 1
        self.shown: float = max(chunks, len(text.split())) if self.token_a_chunk else by_size
        finest = len(text.split()) + len(_NO_LETTERS.findall(text))
        self.most = max(_DENSE_TEXT * by_size, finest) + _FEW_TOKENS
        self.tokens_a_step = self.shown / chunks
        if counts is not None:
            self.shown = self.most = int(counts.sum())
            self.tokens_a_step = float(np.median(counts[1:])) if chunks > 1 else 1

        # How many tokens each pause had time for.
        per_ns = self.tokens_a_step / self.usual_gap_ns
        self.room_first, self.room_last = self.first_ns * per_ns, self.wait_ns * per_ns
        long = self.gaps_ns > _LONG_GAP * self.usual_gap_ns
        self.room_between = long * (self.gaps_ns * per_ns - self.tokens_a_step)

    def place(self, missing: int) -> tuple[Ints, int]:
        """How many of the missing tokens came before each chunk, and how many after the last."""
        before, certain = (
            np.zeros(len(self.gaps_ns) + 1, np.int64),
            self.shown + missing > self.most,
        )
        if self.counts is not None and self.counts[0] > 2 * max(self.counts[1:], default=np.inf):
            before[0] = self.counts[0] - 1
        if missing < 1 or not (certain or self.token_a_chunk):
            return before, 0
        last = 0
        if self._ends_silently(missing, certain):
            all_fit = self.counts is not None or self.room_last >= _ENOUGH_ROOM * missing
            last = missing if all_fit else max(1, round(self.room_last))
        if (missing := missing - last) > _FEW_TOKENS and self.counts is None:
            if room := float(self.room_between.sum()):
                share = missing / room if room >= _ENOUGH_ROOM * missing else 1
                before[1:] = self.room_between * share + 1e-6
                missing -= int(before.sum())
            if certain and _FEW_TOKENS < missing <= self.room_first / _ENOUGH_ROOM:
                before[0] = missing
        return before, last

    def _ends_silently(self, missing: int, certain: bool) -> bool:
        if self.wait_ns < max(_LEAST_WAIT_NS, self.usual_gap_ns / 2):
            return False
        ratio = self.wait_ns / (missing / self.tokens_a_step * self.mean_gap_ns)
        between = self.room_between.sum()
        rooms = [between] if 1 / 2 <= ratio <= _LONG_GAP else [between, between + self.room_first]
        if any(abs(room / missing - 1) < 0.1 for room in rooms):
            return False  # earlier pauses match the missing tokens, so the finish is merely late
        # Either it waited about as long as those tokens take, or they are too many to ignore.
        return ratio <= _LONG_GAP or (certain and missing > _FEW_TOKENS)


def account_for(record: Record, reply: Reply, sent_ns: int, finish_slack_ns: int) -> None:
    """Correct the record of a request that ended well. `sent_ns` is on the reply's clock.

    `finish_slack_ns` is how much earlier the finish event may have come, had we read it late.
    """
    if not record.chunk_offset_ns or record.sent_ns is None:
        return
    counted = record.token_count_source == "server"
    tokens, skipped = paced_tokens(record, silent=True)
    if counted and tokens <= len(record.chunk_offset_ns) - skipped:
        return
    times_ns, told = np.array(record.chunk_offset_ns), tokens == record.output_tokens
    counts = np.array(record.chunk_tokens) if told and record.chunk_tokens else None
    if record.chunk_choice is None:
        chunks = {reply.chunk_choice[0]: np.arange(skipped, len(times_ns))}
    else:
        chunks = chunks_by_choice(record)

    def stream(choice: Choice, own: Ints) -> _Stream:
        finish_ns = ((choice.finished_ns or reply.counted_ns) - sent_ns) & CHUNK_TIME_MASK
        text = choice.answer if skipped else choice.other + b" " + choice.answer
        return _Stream(times_ns[own], finish_ns, text, None if counts is None else counts[own])

    streams = {index: stream(reply.choices[index], own) for index, own in chunks.items()}
    if not counted:
        _end_at_a_late_finish(record, list(streams.values()))
        return
    silent, endings = np.zeros(len(times_ns), np.int64), []
    missing = _missing_tokens(streams, tokens, (told and record.choice_tokens) or ())
    for index, each in streams.items():
        silent[chunks[index]], last = each.place(missing[index])
        endings += [(each.finish_ns, index, last)] * (last > 0)
    if silent.any() or any(last > _FEW_TOKENS for _, _, last in endings):
        record.silent_tokens = silent.tolist()
    for ending in endings:
        _add_chunk(record, *ending, finish_slack_ns)
    record.last_token_ns = record.sent_ns + record.chunk_offset_ns[-1]


def _missing_tokens(streams: dict[int, _Stream], total: int, told: Sequence[int]) -> dict[int, int]:
    """For each choice. Where only the total is known, they share it by the length of their pauses."""
    if told:
        return {index: round(told[index] - each.shown) for index, each in streams.items()}
    rooms = {i: each.room_last + each.room_between.sum() + 0.01 for i, each in streams.items()}
    share = (total - sum(each.shown for each in streams.values())) / sum(rooms.values())
    return {index: round(room * share) for index, room in rooms.items()}


def _end_at_a_late_finish(record: Record, streams: list[_Stream]) -> None:
    """With no usage we cannot count silent tokens. TPOT is then right, but the answer's end is not."""
    for each in streams:
        complete = each.shown >= (record.planned_output_tokens or np.inf)
        late = each.wait_ns > max(_LEAST_UNCOUNTED_WAIT_NS, _LONG_GAP * each.mean_gap_ns)
        if late and not complete and record.sent_ns is not None:
            record.last_token_ns = max(record.last_token_ns or 0, record.sent_ns + each.finish_ns)


def _add_chunk(record: Record, at_ns: int, choice: int, tokens: int, slack_ns: int) -> None:
    offsets_ns = record.chunk_offset_ns or array("q")
    place = bisect_right(offsets_ns, at_ns)

    def with_it(column: Sequence[int] | None, value: int) -> list[int] | None:
        return None if column is None else [*column[:place], value, *column[place:]]

    offsets_ns.insert(place, at_ns)
    record.chunk_choice = with_it(record.chunk_choice, choice)
    record.chunk_tokens = with_it(record.chunk_tokens, tokens)
    record.silent_tokens = with_it(record.silent_tokens, tokens - 1)
    if record.merged_chunk:
        record.merged_chunk = [chunk + (chunk >= place) for chunk in record.merged_chunk]
    if slack_ns:
        record.merged_chunk = [*(record.merged_chunk or ()), place]
        record.merged_slack_ns = [*(record.merged_slack_ns or ()), slack_ns]
