"""The record of one request, and its Arrow form: all that joins the load to the analysis."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

import numpy as np
import pyarrow as pa
from msgspec import Struct, structs

Status = Literal[
    "ok",
    "http_error",
    "stream_error",
    "truncated",
    "timeout",
    "connect_error",
    "client_error",
    "cancelled",
    "unfinished",
]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILURES = tuple(status for status in STATUSES if status not in ("ok", "cancelled", "unfinished"))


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
    retries: int = 0
    trace_id: str | None = None
    clock: str | None = None
    connect_lag_ns: int = 0
    output_text: str | None = None
    chunk_tokens: Sequence[int] | None = None
    chunk_choice: Sequence[int] | None = None
    choice_tokens: Sequence[int] | None = None
    merged_chunk: Sequence[int] | None = None
    merged_slack_ns: Sequence[int] | None = None
    chunk_offset_ns: "array[int] | None" = None


_TEXTS = (
    "request_id status error finish_reason token_count_source url peer header_value dataset "
    "trace_id clock output_text"
)
_TYPES = {
    **dict.fromkeys(_TEXTS.split(), pa.string()),
    **dict.fromkeys(
        ("chunk_tokens", "chunk_choice", "choice_tokens", "merged_chunk"), pa.list_(pa.int32())
    ),
    **dict.fromkeys(("merged_slack_ns", "chunk_offset_ns"), pa.list_(pa.int64())),
    "warmup": pa.bool_(),
}
SCHEMA = pa.schema([(name, _TYPES.get(name, pa.int64())) for name in Record.__struct_fields__])
SHARD_HEADER: bytes = SCHEMA.serialize().to_pybytes()

_ALL_BUT_OFFSETS = pa.struct(list(SCHEMA)[:-1])
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
_END_OF_STREAM_BYTES = 8


def to_batch(records: Sequence[Record]) -> pa.RecordBatch:
    rows = pa.array([structs.astuple(record)[:-1] for record in records], _ALL_BUT_OFFSETS)
    offsets = [record.chunk_offset_ns or array("q") for record in records]
    bounds = np.cumsum([0, *map(len, offsets)], dtype=np.int32)
    chunks = pa.ListArray.from_arrays(bounds, np.frombuffer(b"".join(offsets), np.int64))
    return pa.RecordBatch.from_arrays([*rows.flatten(), chunks], schema=SCHEMA)


def encode(batch: pa.RecordBatch) -> bytes:
    """One compressed IPC message. A shard is `SHARD_HEADER` and then any number of these."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, SCHEMA, options=_COMPRESSED) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue()[len(SHARD_HEADER) : -_END_OF_STREAM_BYTES])


def decode(messages: Iterable[bytes]) -> pa.Table:
    return pa.ipc.open_stream(b"".join([SHARD_HEADER, *messages])).read_all()
