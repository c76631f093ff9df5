"""Turns ended requests into records, and records into Arrow batches for the driver."""

from array import array
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
from msgspec import Struct

from workers.client import silent_tokens
from workers.client.request import Request
from workers.client.stale_keys import StaleKeys
from workers.client.timers import Timers
from workers.dialects import DIALECTS
from workers.dialects.query import Query
from workers.dialects.reply import Choice, Reply
from workers.model.assignment import Assignment
from workers.model.record import CHUNK_TIME_MASK, Record, encode, to_batch
from workers.model.refusals import refuses_key
from workers.model.target import redact

CHARS_PER_TOKEN = 4
_FEW_CHUNKS = 32  # numpy is slower than a loop for fewer
_BATCH_ROWS, _BATCH_CHUNKS = 256, 1 << 15  # more would hold up the loop for over a millisecond
_MAX_TEXT_CHARS = 500
# The headers that say what is left of a rate limit: OpenAI's, Anthropic's, and those of gateways.
_REQUESTS_LEFT = (
    b"x-ratelimit-remaining-requests",
    b"anthropic-ratelimit-requests-remaining",
    b"x-ratelimit-remaining",
    b"ratelimit-remaining",
)
_TOKENS_LEFT = (b"x-ratelimit-remaining-tokens", b"anthropic-ratelimit-tokens-remaining")
_ANY_LEFT = frozenset(_REQUESTS_LEFT + _TOKENS_LEFT)
_REQUESTS_LIMIT, _TOKENS_LIMIT = (
    tuple(name.replace(b"remaining", b"limit") for name in names)
    for names in (_REQUESTS_LEFT, _TOKENS_LEFT)
)
_MOST_DIGITS, _MOST_KEYS = 18, 256


# For each row whose server gave no usage, the texts for the driver's tokenizer to count: the prompt
# (None if the server counted that), and each choice's output.
Uncounted = dict[int, tuple[str | None, list[str]]]
Unchecked = dict[int, tuple[int, bytes]]  # for each row to be checked: its dataset, and a `Said`


class Batch(Struct):
    message: bytes
    rows: int
    uncounted: Uncounted
    unchecked: Unchecked = {}


def estimate_tokens(text: str) -> int:
    return max(1, round(len(text) / CHARS_PER_TOKEN)) if text else 0


class Recorder:
    def __init__(self, assignment: Assignment, timers: Timers) -> None:
        self._assignment, self._timers = assignment, timers
        self._header = (assignment.target.group_by_header or "").lower().encode()
        self._records: list[Record] = []
        self._chunks = 0  # in those
        self._serial = 0  # of the batch that they will be
        self._uncounted: Uncounted = {}
        self._unchecked: Unchecked = {}
        self._stale_keys = StaleKeys()
        self._keys: list[str] = []  # that were given during the run
        self._sealed: deque[tuple[pa.RecordBatch, Uncounted, Unchecked]] = deque()
        self._batches: list[Batch] = []

    def hide(self, keys: Iterable[str]) -> None:
        self._keys = list(dict.fromkeys([*self._keys, *keys]))[-_MOST_KEYS:]

    def complete(self, record: Record, request: Request, query: Query, offset_ns: int) -> None:
        """Fill in `record`, and then call `add` with it. `offset_ns` leads to the driver's clock."""
        decoder, reply, target = request.decoder, request.decoder.reply, request.target
        credentials = target.credentials + self._keys
        record.status, record.http_status = request.status, decoder.http.status
        record.peer, record.retries = request.peer, request.retries
        record.connect_lag_ns, record.refusals = request.connect_lag_ns, request.refusals
        record.started_ns = request.started_ns + offset_ns
        record.end_ns = request.end_ns + offset_ns
        if request.error is not None:
            error = f"{request.error}. {request.remedy}" if request.remedy else request.error
            record.error = _tidy(error, target.secrets + self._keys)
        record.stale_key = target.renews_key and refuses_key(record.http_status, record.error)
        if (value := decoder.http.headers.get(self._header)) is not None:
            record.header_value = _tidy(value.decode(errors="replace"), credentials)
        if not _ANY_LEFT.isdisjoint(decoder.http.headers):
            _note_rate_limits(record, decoder.http.headers)
        if record.status == "ok" and record.inputs and reply.vectors not in (None, record.inputs):
            record.status = "stream_error"
            record.error = f"{reply.vectors} embeddings came for {record.inputs} inputs"
        if record.status == "ok":
            record.answer = reply.answer if DIALECTS[target.api].generates else "real"
        if reply.choices:
            first = reply.choices[min(reply.choices)]
            record.finish_reason = _tidy(first.finish_reason, credentials)
            if self._assignment.keep_text:
                record.output_text = redact(_text_with_calls(first), credentials)
        if request.sent_ns is not None:
            request.drop_chunks(reply.no_tokens())
            record.sent_ns = request.sent_ns + offset_ns
            _set_times(record, request, request.sent_ns, offset_ns)
            self._set_counts(record, reply, query)
            if record.status == "ok":
                silent_tokens.account_for(record, reply, request.sent_ns, request.finish_slack_ns)

    def add(
        self, record: Record, to_check: tuple[int, bytes] | None, key: tuple[int, int] | None
    ) -> None:
        """`key` numbers its target, and then which of that target's keys it had, if they expire."""
        if to_check is not None:
            self._unchecked[len(self._records)] = to_check
        if not record.stale_key:
            self._append(record)
        for earlier in self._stale_keys.settled(*key, record) if key else ():
            self._append(earlier)

    def _append(self, record: Record) -> None:
        self._records.append(record)
        self._chunks += len(record.chunk_offset_ns or ())
        if len(self._records) == 1:
            self._timers.call_in_a_lull(
                self._timers.soon_after(self._timers.now_ns() + self._timers.hand_over_ns),
                partial(self._seal_if_open, self._serial),
            )
        elif len(self._records) >= _BATCH_ROWS or self._chunks >= _BATCH_CHUNKS:
            self._seal()

    def take(self, *, everything: bool) -> list[Batch]:
        if everything:
            self._records += self._stale_keys.rest()
            self._seal()
            while self._sealed:
                self._compress()
        batches, self._batches = self._batches, []
        return batches

    def _seal_if_open(self, serial: int) -> None:
        if serial == self._serial:  # or else it filled up, and the next batch has its own time
            self._seal()

    def _seal(self) -> None:
        """Make a batch. That and compressing take up to 1 ms each, so sends may go between them."""
        if self._records:
            self._sealed.append((to_batch(self._records), self._uncounted, self._unchecked))
            self._records, self._uncounted, self._unchecked = [], {}, {}
            self._serial, self._chunks = self._serial + 1, 0
            self._timers.call_in_a_lull(self._timers.now_ns(), self._compress)

    def _compress(self) -> None:
        if self._sealed:
            batch, uncounted, unchecked = self._sealed.popleft()
            self._batches.append(Batch(encode(batch), len(batch), uncounted, unchecked))

    def _set_counts(self, record: Record, reply: Reply, query: Query) -> None:
        record.input_tokens = reply.input_tokens
        record.cached_tokens, record.reasoning_tokens = reply.cached_tokens, reply.reasoning_tokens
        record.server_queue_ns, record.server_prefill_ns = reply.queue_ns, reply.prefill_ns
        total, each = reply.output_tokens()
        if each and _repeats_the_total(each, query.output_tokens, len(reply.chunk_ns)):
            total, each, record.chunk_tokens = each[0], None, None
        if total or (total == 0 and not reply.chunk_ns):
            record.output_tokens = total
            record.choice_tokens = each if len(reply.choices) > 1 else None
            record.token_count_source = "estimate" if reply.totals_are_estimates else "server"
        elif record.status == "ok" or reply.chunk_ns:
            texts = [(c.other + c.answer).decode() for _, c in sorted(reply.choices.items())]
            # Most servers send a token a chunk. Where chunks are far too long for that, go by size.
            chunks, by_size = len(record.chunk_offset_ns or ()), estimate_tokens("".join(texts))
            record.output_tokens = by_size if by_size > 3 * chunks else chunks
            record.token_count_source = "estimate"
            if record.status == "ok":
                prompt = query.text if reply.input_tokens is None else None
                self._uncounted[len(self._records)] = prompt, texts
        if record.input_tokens is None and (record.status == "ok" or reply.chunk_ns):
            record.input_tokens = record.planned_input_tokens or estimate_tokens(query.text)


def _repeats_the_total(each: list[int], cap: int | None, chunks: int) -> bool:
    """Whether every choice was given the count of them all, which is more than one may have."""
    possible = cap is not None and cap + 1 < each[0] <= cap * len(each)
    return possible and len(set(each)) == 1 and each[0] >= chunks


def _text_with_calls(choice: Choice) -> str:
    calls = [f"{call.name or ''}({call.arguments})" for call in choice.tool_calls()]
    return "\n".join(filter(None, [choice.answer.decode(), *calls]))


def _note_rate_limits(record: Record, headers: Mapping[bytes, bytes]) -> None:
    if (left := _count_in(headers, _REQUESTS_LEFT)) is not None:
        record.requests_left, record.requests_limit = left, _count_in(headers, _REQUESTS_LIMIT)
    if (left := _count_in(headers, _TOKENS_LEFT)) is not None:
        record.tokens_left, record.tokens_limit = left, _count_in(headers, _TOKENS_LIMIT)


def _count_in(headers: Mapping[bytes, bytes], names: tuple[bytes, ...]) -> int | None:
    value = next(filter(None, map(headers.get, names)), b"")
    return int(value) if value.isdigit() and len(value) <= _MOST_DIGITS else None


def _tidy(text: str | None, secrets: list[str]) -> str | None:
    return text and redact(text, secrets)[:_MAX_TEXT_CHARS]


def _offsets_ns(times_ns: "array[int]", sent_ns: int) -> "array[int]":
    if len(times_ns) < _FEW_CHUNKS:
        return array("q", [(at_ns - sent_ns) & CHUNK_TIME_MASK for at_ns in times_ns])
    return array("q", ((np.frombuffer(times_ns, np.int64) - sent_ns) & CHUNK_TIME_MASK).tobytes())


def _set_times(record: Record, request: Request, sent_ns: int, offset_ns: int) -> None:
    reply, zero_ns = request.decoder.reply, sent_ns + offset_ns
    if request.arrived_ns:
        record.first_byte_ns = zero_ns + ((request.first_byte_ns - sent_ns) & CHUNK_TIME_MASK)
        record.clock = "kernel" if request.kernel_times else "user"
    if not request.decoder.streamed:
        record.last_token_ns = record.end_ns if record.status == "ok" else None
    elif reply.chunk_ns:
        record.chunk_offset_ns = _offsets_ns(reply.chunk_ns, sent_ns)
        record.first_token_ns = zero_ns + record.chunk_offset_ns[0]
        record.last_token_ns = zero_ns + record.chunk_offset_ns[-1]
        if reply.first_answer_ns is not None:
            record.first_answer_ns = zero_ns + ((reply.first_answer_ns - sent_ns) & CHUNK_TIME_MASK)
        if len(reply.chunk_tokens) == len(reply.chunk_ns):
            record.chunk_tokens = reply.chunk_tokens.tolist()
        if len(reply.choices) > 1:
            record.chunk_choice = reply.chunk_choice.tolist()
        if request.merged:
            record.merged_chunk, record.merged_slack_ns = zip(*request.merged, strict=True)
