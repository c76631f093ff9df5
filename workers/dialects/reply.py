"""What a server has said so far in answer to one request, whatever its API."""

import re
from array import array
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Any

import msgspec

from workers.dialects.calls import Calls
from workers.model.record import FILTERED_FINISH, Answer
from workers.model.said import Call

MAX_CHOICES = 1024
_FAILED_FINISH = re.compile(
    r"abort|cancel|error|fail|interrupt|timed?_?(out|limit)|insufficient|overload", re.I
)
_NO_FINISH = "not_finished"  # TensorRT-LLM and watsonx.ai say this while a stream goes on
_BYTES_A_CHUNK = 14
_MOST_REASON_CHARS = 4096
_LONG_WAIT, _LEAST_LONG_WAIT_NS = 4, 50_000_000  # a multiple of the stream's pace, and a floor


class Choice:
    __slots__ = ("answer", "calls", "credited", "finish_reason", "finished_ns", "other", "tokens")

    def __init__(self) -> None:
        self.answer = bytearray()
        self.other = bytearray()  # reasoning and tool calls
        self.calls: Calls | None = None
        self.tokens: int | None = None  # the server's count so far
        self.credited = 0  # how many of those tokens belong to chunks already recorded
        self.finish_reason: str | None = None
        self.finished_ns = 0  # when its finish reason first came

    def tool_calls(self) -> list[Call]:
        return self.calls.found_in(self.other) if self.calls else []


class Reply:
    """Dialects call the methods; the decoder sets `now_ns` to the arrival of the current bytes."""

    def __init__(self, choices_asked: int = 1) -> None:
        self.choices_asked = choices_asked
        self.now_ns = 0
        self.choices: dict[int, Choice] = {}
        self.chunk_ns = array("q")
        self.chunk_choice = array("h")
        self.chunk_tokens = array("i")  # usable only if it is as long as `chunk_ns`
        self.empty: list[int] = []  # the chunks that had nothing in them
        self.last_output = "", ""  # the latest chunk's answer, and its other text
        self.first_answer_ns: int | None = None
        self.input_tokens: int | None = None
        self.cached_tokens: int | None = None
        self.reasoning_tokens: int | None = None
        self.queue_ns: int | None = None  # these two by the server's own clock
        self.prefill_ns: int | None = None
        self.totals: list[tuple[int | None, int]] = []  # (the choice just finished, output tokens)
        self.totals_are_estimates = False
        self.last_finished: int | None = None
        self.finished_ns = self.counted_ns = 0  # when the latest choice finished, and a total came
        self.vectors: int | None = None  # how many embeddings came
        self.ranking: list[int] | None = None  # the places of a rerank's documents, the best first
        self.filtered = False  # a content filter or a refusal ended some choice
        self.done = False  # the API's end marker has come
        self.error: str | None = None

    def choice(self, index: int) -> Choice:
        found = self.choices.get(index)
        if found is None:
            if not 0 <= index < MAX_CHOICES:
                raise ValueError(f"choice index {index} is out of range")
            found = self.choices[index] = Choice()
        return found

    def output(self, index: int, answer: str, other: str = "", *, tool: bool = False) -> None:
        """Add one output chunk. If its event has a running count, call `count` first."""
        choice = self.choices.get(index) or self.choice(index)
        if not (answer or other or tool):
            uncounted = choice.tokens is not None and choice.tokens <= choice.credited
            if choice.finish_reason or uncounted:
                return  # by the server's own count or finish reason, this chunk is not a token
            self.empty.append(len(self.chunk_ns))
        self.last_output = answer, other
        self.chunk_ns.append(self.now_ns)
        self.chunk_choice.append(index)
        choice.answer += answer.encode()
        if other:
            if choice.calls and not tool:
                choice.calls.mark(len(choice.other), None)
            choice.other += other.encode()
        if self.first_answer_ns is None and (answer or tool):
            self.first_answer_ns = self.now_ns
        if choice.tokens is not None and choice.tokens > choice.credited:
            self.chunk_tokens.append(choice.tokens - choice.credited)
            choice.credited = choice.tokens

    def calls(self, index: int) -> Calls:
        choice = self.choice(index)
        choice.calls = choice.calls or Calls()
        return choice.calls

    def call_output(self, key: int, arguments: str) -> None:
        """Add a chunk of one call, for an API that has one choice and numbers its calls."""
        self.calls(0).mark(len(self.choices[0].other), key)
        self.output(0, "", arguments, tool=True)

    def count(self, index: int, tokens: int) -> None:
        """The running total of one choice's output tokens."""
        self.choice(index).tokens = tokens

    def total(self, tokens: int) -> None:
        """A count of output tokens that names no choice."""
        self.totals.append((self.last_finished, tokens))
        self.counted_ns = self.now_ns

    def server_times(self, queue_ms: Any, prefill_ms: Any) -> None:
        """By the server's own clock. A value that is no duration is taken as unknown."""
        self.queue_ns, self.prefill_ns = _duration_ns(queue_ms), _duration_ns(prefill_ms)

    def finish(self, index: int, reason: str) -> None:
        if (meaning := _meaning(reason[:_MOST_REASON_CHARS])) is None:
            return
        choice = self.choice(index)
        if choice.finish_reason is None:  # some gateways repeat it beside the usage
            choice.finished_ns = self.finished_ns = self.now_ns
        choice.finish_reason, self.last_finished = reason, index
        filtered, failed = meaning
        self.filtered |= filtered
        if failed:
            self.fail(f'the server ended the stream with the finish reason "{reason}"')

    def fail(self, error: object) -> None:
        self.error = self.error or error_message(error)

    @property
    def finished(self) -> bool:
        """Whether every choice that began has also ended."""
        if self.last_finished is None:
            return self.done and bool(self.chunk_ns or self.totals)
        for choice in self.choices.values():
            if choice.finish_reason is None:
                return False
        # A server that ignores `n` still closes with usage or its end marker.
        return bool(len(self.choices) >= self.choices_asked or self.done or self.totals)

    @property
    def answer(self) -> Answer:
        """It is empty if no text, reasoning or tool call came, whatever the usage says."""
        if self.filtered:
            return "filtered"
        said = self.first_answer_ns is not None or any(c.other for c in self.choices.values())
        return "real" if said else "empty"

    @property
    def held_bytes(self) -> int:
        held = _BYTES_A_CHUNK * (len(self.chunk_ns) + len(self.totals))
        for choice in self.choices.values():
            held += len(choice.answer) + len(choice.other)
        return held

    def no_tokens(self) -> list[int]:
        """The empty chunks that were not tokens.

        An empty chunk can be a token with nothing to print yet, or a keep-alive during prefill.
        If the server counts as many tokens as chunks, all were tokens. If it counts fewer, the
        surplus were not. Otherwise the empty chunks before the first text were not tokens if that
        text came far later than the stream's pace explains.
        """
        if not self.empty:
            return []
        chunks, tokens = len(self.chunk_ns), self.output_tokens()[0]
        if chunks in (tokens, len(self.chunk_tokens)):
            return []
        opening = sum(place == chunk for place, chunk in enumerate(self.empty))
        if tokens is not None and chunks > tokens and (tokens or opening == chunks):
            return self.empty[: max(chunks - tokens, opening if opening < chunks else 0)]
        if not opening or chunks - opening < 2:
            return []
        pace_ns = median(later - at for at, later in pairwise(self.chunk_ns[opening:]))
        waited_ns = self.chunk_ns[opening] - self.chunk_ns[0]
        long_wait = waited_ns > max(_LEAST_LONG_WAIT_NS, _LONG_WAIT * opening * pace_ns)
        return self.empty[:opening] if long_wait else []

    def output_tokens(self) -> tuple[int | None, list[int] | None]:
        """The server's count over all choices, and each choice's count if it gave those.

        vLLM closes a stream with one total. llama.cpp sends one after each choice finishes, for
        that choice alone. A count that comes only once, as the last choice finishes, is of them all.
        """
        if self.totals and len(self.choices) < 2:
            return self.totals[-1][1], None
        each = {index: choice.tokens for index, choice in self.choices.items()}
        counted = [index for index, tokens in each.items() if tokens is not None]
        once = counted == [self.last_finished] and len(self.chunk_tokens) <= 1 and not self.totals
        if once and len(each) > 1 and self.finished:
            return each[counted[0]], None
        after_each = dict(self.totals)
        apart = len(each) > 1 and len(self.totals) == len(each) and after_each.keys() == each.keys()
        if apart:
            each = {index: after_each[index] for index in each}
        split = None
        if each and None not in each.values():
            split = [each.get(index) or 0 for index in range(max(each) + 1)]
        if self.totals and not apart and self.finished:
            total = self.totals[-1][1]
            return total, split if split and sum(split) == total else None
        return sum(split) if split else None, split


@lru_cache(256)
def _meaning(finish_reason: str) -> tuple[bool, bool] | None:
    """Whether a filter ended the answer, and whether a failure did. None if it has not ended."""
    if finish_reason.lower() == _NO_FINISH:
        return None
    return bool(FILTERED_FINISH.search(finish_reason)), bool(_FAILED_FINISH.search(finish_reason))


def _duration_ns(ms: Any) -> int | None:
    return round(ms * 1e6) if type(ms) in (int, float) and 0 <= ms < 1e9 else None


def error_message(error: Any) -> str:
    """The message inside any server's error body or event."""
    if isinstance(error, bytes):
        try:
            error = msgspec.json.decode(error)
        except (ValueError, RecursionError):
            return error.decode(errors="replace").strip() or "no message"
    while isinstance(error, dict):
        inner = error.get("error")
        inner = inner if isinstance(inner, dict) else error.get("message") or inner
        if not (inner := inner or error.get("detail")):
            break
        error = inner
    message = error if isinstance(error, str) else msgspec.json.encode(error).decode()
    return message or "no message"
