"""The record of one request, and its Arrow form: the only thing that clients pass to the reducer."""

import re
import zlib
from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
from msgspec import Struct, structs

Failure = Literal[
    "http_error", "stream_error", "truncated", "timeout", "connect_error", "client_error"
]
Status = Literal["ok", Failure, "cancelled", "unfinished"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILURES: tuple[Status, ...] = get_args(Failure)
TOO_BUSY = (408, 429, 503, 504, 529)  # HTTP statuses
CHUNK_TIME_MASK = (
    ~0xFF
)  # a chunk time's last byte is noise, and would be a third of its size on disk
Answer = Literal["real", "empty", "filtered"]  # what a request with the status "ok" got
# Part of a finish reason by which some API says that a filter or a refusal ended the answer.
FILTERED_FINISH = re.compile(
    r"(?i)filter|refus|safety|guardrail|moderat|policy|prohibit|recitation|sensitive|censor|spii"
    r"|block(ed|list)|blacklist"
)


class Record(Struct, gc=False):
    """One row of `SCHEMA`, in its order. docs/results.md explains each column."""

    request_id: str
    request_index: int
    client: int
    warmup: bool
    due_ns: int
    ready_ns: int
    started_ns: int | None = None
    sent_ns: int | None = None
    first_byte_ns: int | None = None
    first_token_ns: int | None = None
    first_answer_ns: int | None = None
    last_token_ns: int | None = None
    end_ns: int = 0
    status: Status = "unfinished"
    http_status: int | None = None
    error: str | None = None
    finish_reason: str | None = None
    answer: Answer | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    token_count_source: str | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    planned_input_tokens: int | None = None
    planned_output_tokens: int | None = None
    url: str | None = None
    peer: str | None = None
    header_value: str | None = None
    dataset: str | None = None
    stage: int | None = None
    conversation: int = 0
    turn: int = 1
    source_row: int | None = None
    source_id: str | None = None
    retries: int = 0
    refusals: int | None = None
    ideal_cached_tokens: int | None = None
    session_status: str | None = None
    session_ns: int | None = None
    session_wait_ns: int | None = None
    canary: str | None = None
    check: str | None = None
    check_reason: str | None = None
    sample_check: str | None = None
    sample_weight: int | None = None
    chain: str | None = None
    session_steps: int | None = None
    inputs: int | None = None
    stale_key: bool = False
    trace_id: str | None = None
    clock: str | None = None
    connect_lag_ns: int = 0
    requests_left: int | None = None
    tokens_left: int | None = None
    requests_limit: int | None = None
    tokens_limit: int | None = None
    server_queue_ns: int | None = None
    server_prefill_ns: int | None = None
    output_text: str | None = None
    chunk_tokens: Sequence[int] | None = None
    chunk_choice: Sequence[int] | None = None
    choice_tokens: Sequence[int] | None = None
    silent_tokens: Sequence[int] | None = None
    merged_chunk: Sequence[int] | None = None
    merged_slack_ns: Sequence[int] | None = None
    chunk_offset_ns: "array[int] | None" = None


def _arrow_type(name: str) -> pa.DataType:
    if "Sequence" in str(kind := Record.__annotations__[name]) or "array" in str(kind):
        return pa.list_(pa.int64() if name.endswith("_ns") else pa.int32())
    return {bool: pa.bool_(), int: pa.int64(), int | None: pa.int64()}.get(kind, pa.string())


SCHEMA = pa.schema([(name, _arrow_type(name)) for name in Record.__struct_fields__])
SHARD_HEADER: bytes = SCHEMA.serialize().to_pybytes()

_TYPES = SCHEMA.types
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_END_OF_STREAM_BYTES = 8
_CHECKSUM, _NO_CHECKSUM = re.compile(rb"crc32:([0-9a-f]{8})"), b"crc32:00000000"


def to_batch(records: Sequence[Record]) -> pa.RecordBatch:
    columns = list(zip(*map(structs.astuple, records), strict=True)) or [()] * len(SCHEMA)
    offsets = [each or b"" for each in columns.pop()]
    bounds = np.cumsum([0, *map(len, offsets)], dtype=np.int32)
    chunks = pa.ListArray.from_arrays(bounds, np.frombuffer(b"".join(offsets), np.int64))
    return pa.RecordBatch.from_arrays([*map(_column, columns, _TYPES), chunks], schema=SCHEMA)


def _column(values: tuple[Any, ...], kind: pa.DataType) -> pa.Array:
    unused = values[:1] == (None,) and values.count(None) == len(values)  # as most are
    return pa.nulls(len(values), kind) if unused else pa.array(values, kind, from_pandas=False)


def with_columns(table: pa.Table, columns: dict[str, list[Any]]) -> pa.RecordBatch:
    """The records of one message, with new values in some columns."""
    for name, values in columns.items():
        column = pa.array(values, SCHEMA.field(name).type)
        table = table.set_column(SCHEMA.get_field_index(name), name, column)
    return table.combine_chunks().to_batches()[0]


def encode(batch: pa.RecordBatch) -> bytes:
    """One compressed IPC message. A shard is `SHARD_HEADER` and then any number of these.

    Each has a CRC-32 of itself in its metadata, computed with zeros in the checksum's place.
    """
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, SCHEMA, options=_COMPRESSED) as writer:
        writer.write_batch(batch, custom_metadata={b"checksum": _NO_CHECKSUM})
    message = bytes(sink.getvalue()[len(SHARD_HEADER) : -_END_OF_STREAM_BYTES])
    return message.replace(_NO_CHECKSUM, b"crc32:%08x" % zlib.crc32(message), 1)


def is_intact(message: bytes) -> bool:
    found = _CHECKSUM.search(message)
    blanked = message.replace(found[0], _NO_CHECKSUM, 1) if found else b""
    return found is not None and zlib.crc32(blanked) == int(found[1], 16)


def decode(messages: Iterable[bytes]) -> pa.Table:
    return pa.ipc.open_stream(b"".join([SHARD_HEADER, *messages])).read_all()


def trace_ids(request_id: str, sampled_share: float = 1) -> tuple[str, str] | None:
    """A sampled request's W3C trace id and span id, derived from its request id."""
    digest = blake2b(request_id.encode(), digest_size=28).digest()
    if int.from_bytes(digest[24:]) >= sampled_share * 2**32:
        return None
    return digest[:16].hex(), digest[16:24].hex()
