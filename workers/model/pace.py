"""The pace of one request's tokens: its TPOT, and its longest gap.

The reducer computes the same for a whole table at once (orchestrator/columns/chunks.py), and a
property test keeps the two equal.

Chunks that we read late share the arrival time of the last one in their read. Each such chunk has a
*slack*: how much earlier it may have come. To see what our delay did to a figure, we *respace* them:
evenly between the exactly timed chunks on either side, or at the stream's mean pace where one side
has none, and never earlier than their slack allows.
"""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from workers.model.record import Record

Ints = NDArray[np.int64]
STREAMED_SHARE = 0.8  # reasoning counts as streamed if its chunks can hold this much of it
FEWEST_ANSWER_CHUNKS = 8  # to take a pace from, after a summary of the reasoning
LEAST_LAST_WAIT_MS = 1  # from the last chunk to the answer's end, to count as a gap


def paced_tokens(record: Record, *, silent: bool) -> tuple[int, int]:
    """How many tokens the chunks give the pace of, and how many chunks come before those.

    Reasoning that was hidden, or streamed only as a summary, took time that we did not see. The
    answer alone then gives the pace. `silent` says that some tokens may have had no chunk.
    """
    total, offsets_ns = record.output_tokens or 0, record.chunk_offset_ns or ()
    if not (reasoning := record.reasoning_tokens):
        return total, 0
    answer, thought_chunks = total - reasoning, len(offsets_ns)
    if record.first_answer_ns is not None and record.sent_ns is not None:
        thought_chunks = bisect_left(offsets_ns, record.first_answer_ns - record.sent_ns)
    answer_chunks = len(offsets_ns) - thought_chunks
    streamed = thought_chunks * max(1, answer / max(1, answer_chunks))
    unstreamed = streamed < STREAMED_SHARE * reasoning and STREAMED_SHARE * answer_chunks <= answer
    if unstreamed and answer_chunks >= FEWEST_ANSWER_CHUNKS and record.chunk_choice is None:
        return answer, thought_chunks
    no_answer = not answer_chunks and len(offsets_ns) <= answer and not silent
    return answer if (unstreamed and not thought_chunks) or no_answer else total, 0


def tpots_ms(record: Record, offsets_ns: Ints | None = None) -> list[float]:
    """One for each choice that has several tokens. `offsets_ns` replaces the record's own."""
    if not record.chunk_offset_ns:
        return []
    times_ns = record.chunk_offset_ns if offsets_ns is None else offsets_ns
    silent = record.silent_tokens
    total, skipped = paced_tokens(record, silent=silent is not None)

    def tpot_ms(first: int, last: int, tokens: float) -> list[float]:
        tokens -= silent[first] if silent else 0  # made before the first chunk, so outside the span
        return [float(times_ns[last] - times_ns[first]) / 1e6 / (tokens - 1)] if tokens > 1 else []

    if record.chunk_choice is None:
        return tpot_ms(skipped, -1, total)
    found, told = [], (total == record.output_tokens and record.choice_tokens) or ()
    for choice, own in chunks_by_choice(record).items():
        # Where the server gives only a total, the tokens that had chunks are shared by chunks.
        share = (total - sum(silent or ())) * len(own) / len(times_ns)
        share += np.take(silent, own).sum() if silent else 0
        found += tpot_ms(own[0], own[-1], told[choice] if choice < len(told) else share)
    return found


def longest_gap_ms(record: Record, offsets_ns: Ints) -> float:
    """Between two chunks of one choice, or from the last chunk to the answer's end. 0 if none."""
    if not record.chunk_offset_ns or record.last_token_ns is None or record.sent_ns is None:
        return 0
    each = (offsets_ns[own] for own in chunks_by_choice(record).values())
    longest_ms = max(float((own[1:] - own[:-1]).max(initial=0)) for own in each) / 1e6
    last_wait_ms = (record.last_token_ns - record.sent_ns - record.chunk_offset_ns[-1]) / 1e6
    return max(longest_ms, last_wait_ms if last_wait_ms > LEAST_LAST_WAIT_MS else 0)


def chunks_by_choice(record: Record) -> dict[int, Ints]:
    """The positions of each choice's chunks."""
    if record.chunk_choice is None:
        return {0: np.arange(len(record.chunk_offset_ns or ()))}
    choices = np.array(record.chunk_choice)
    return {choice: np.flatnonzero(choices == choice) for choice in set(record.chunk_choice)}


def respaced_ns(times: Ints, late: Ints, slack_ns: Ints, first: Ints, last: Ints) -> Ints:
    """`times` as they probably were, had we read on time. They may be those of many streams.

    For each chunk that was read late, the other arguments give its position, its slack, and the
    positions of its stream's first and last chunks.
    """
    exact = np.concatenate([[-1], np.delete(np.arange(len(times)), late), [len(times)]])
    after = np.searchsorted(exact, late)
    previous, following = exact[after - 1], exact[after]
    earliest = exact[np.searchsorted(exact, first)]
    latest = exact[np.searchsorted(exact, last, side="right") - 1]

    def pace(since: Ints, until: Ints) -> NDArray[np.float64]:
        span_ns = times.take(until, mode="clip") - times.take(since, mode="clip")
        return np.asarray(span_ns / np.maximum(1, until - since))

    between = (previous >= first) & (following <= last)
    pace_ns = np.where(between, pace(previous, following), pace(earliest, latest))
    anchor = np.where(previous >= first, previous, following)
    guess_ns = times.take(anchor, mode="clip") + (late - anchor) * pace_ns
    evenly_ns = times[late] - slack_ns * (last - late) / np.maximum(1, last - first)
    guess_ns = np.where(latest > earliest, guess_ns, evenly_ns)
    respaced = times.copy()
    respaced[late] = np.clip(guess_ns, times[late] - slack_ns, times[late])
    return np.asarray(respaced)
