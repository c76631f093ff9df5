"""The map step: a table of records becomes a digest, and digests merge exactly.

A digest keeps a row of scalars for each request, but only counts of the chunk times, which are
hundreds of times as many.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import union_categoricals

from orchestrator.reducer.chunks import Chunks, added
from orchestrator.reducer.percentiles import Floats, Histogram, Ints
from orchestrator.run.shards import read_shard
from workers.orders import Json
from workers.records import SCHEMA

_SLOWEST = 10
_LABELS = ["status", "error", "token_count_source", "clock"]
_LABELS += ["url", "peer", "header_value", "dataset"]
_NUMBERS = ["client", "http_status", "stage", "turn", "retries"]
_NUMBERS += [f"{kind}_tokens" for kind in ("input", "output", "cached", "reasoning")]
_NUMBERS += ["planned_input_tokens", "planned_output_tokens"]
_SPANS = {  # each metric, and the times that it runs from and to
    "ttft": ("sent", "first_token"),
    "first_answer": ("sent", "first_answer"),
    "e2e": ("sent", "last_token"),
    "ttft_from_due": ("due", "first_token"),
    "e2e_from_due": ("due", "last_token"),
    "send_lag": ("ready", "started"),
    "connect": ("started", "sent"),
    "cap_wait": ("due", "ready"),
}
DELIVERING = ("ok", "cancelled", "unfinished")  # a failed stream's tokens are not throughput


@dataclass(frozen=True)
class Digest:
    requests: pd.DataFrame  # metrics in ms; `*_s` are seconds from the start of the run
    tpot_rows: Ints  # a sample for each choice: its row in `requests`, and its value
    tpot_ms: Floats
    itl: Histogram
    doubtful_itl: Histogram  # those of the gaps that a late read may have changed
    token_bins: Floats
    slowest: list[Json]
    traced: list[Json]


def table_of(shards: Sequence[bytes]) -> pa.Table:
    """The records in some shards, in plan order."""
    batches = [batch for shard in shards for batch in read_shard(shard)]
    return pa.Table.from_batches(batches, SCHEMA).sort_by("request_index").combine_chunks()


def digest(table: pa.Table, start_ns: int, window_s: tuple[float, float]) -> Digest:
    columns: dict[str, Any] = {name: _floats(table[name]) for name in _NUMBERS}
    columns["warmup"] = table["warmup"].to_numpy()
    for name in _LABELS:
        columns[name] = pd.Categorical(table[name].to_pandas().astype("string"))
    for name in ("due", "sent", "first_token", "last_token", "end"):
        columns[f"{name}_s"] = _floats(pc.subtract(table[f"{name}_ns"], start_ns)) / 1e9
    columns["prefilled_s"] = np.fmin(columns["first_token_s"], columns["last_token_s"])
    for name, (since, until) in _SPANS.items():
        columns[name] = _floats(pc.subtract(table[f"{until}_ns"], table[f"{since}_ns"])) / 1e6
    columns["own_lag"] = columns["send_lag"] + _floats(table["connect_lag_ns"]) / 1e6
    columns["read_late"] = table["merged_chunk"].is_valid().to_numpy()
    columns["several_choices"] = table["chunk_choice"].is_valid().to_numpy()

    chunks = Chunks(table)
    columns["chunks"], columns["max_itl"] = chunks.counts, chunks.longest_gaps_ms()
    columns["ttft_slack"] = chunks.slack_ms(last=False)
    columns["e2e_slack"] = chunks.slack_ms(last=True)
    delivered = np.nan_to_num(columns["output_tokens"]) * columns["status"].isin(DELIVERING)
    token_bins, columns["window_tokens"] = chunks.tokens_over_time(
        delivered, columns["sent_s"], columns["last_token_s"], window_s
    )
    tpot_rows, tpot_ms = chunks.tpots_ms(columns["output_tokens"])
    columns["worst_tpot"] = np.full(len(table), np.nan)
    np.fmax.at(columns["worst_tpot"], tpot_rows, tpot_ms)

    measured = np.asarray(columns["status"] == "ok") & ~columns["warmup"]
    scalars = table.drop_columns([field.name for field in SCHEMA if pa.types.is_list(field.type)])
    return Digest(
        pd.DataFrame(columns),
        tpot_rows,
        tpot_ms,
        *chunks.gaps(measured),
        token_bins,
        _slowest(table, np.where(measured, columns["e2e_from_due"], np.nan)),
        scalars.drop_columns("output_text").filter(table["trace_id"].is_valid()).to_pylist(),
    )


def merge(digests: Sequence[Digest]) -> Digest:
    frames = [part.requests for part in digests]
    requests = {
        name: union_categoricals([frame[name] for frame in frames])
        if name in _LABELS
        else np.concatenate([frame[name] for frame in frames])
        for name in frames[0]
    }
    firsts = np.cumsum([0, *map(len, frames)])
    tpot_rows = [part.tpot_rows + first for part, first in zip(digests, firsts, strict=False)]
    slowest = [request for part in digests for request in part.slowest]
    slowest.sort(key=lambda request: -request["e2e_from_due_ms"])
    traced = [request for request in slowest[_SLOWEST:] if request["trace_id"]]
    return Digest(
        pd.DataFrame(requests, copy=False),
        np.concatenate(tpot_rows),
        np.concatenate([part.tpot_ms for part in digests]),
        reduce(Histogram.plus, [part.itl for part in digests]),
        reduce(Histogram.plus, [part.doubtful_itl for part in digests]),
        reduce(added, [part.token_bins for part in digests]),
        slowest[:_SLOWEST] + traced[:_SLOWEST],
        [record for part in digests for record in part.traced],
    )


def _slowest(table: pa.Table, e2e_from_due_ms: Floats) -> list[Json]:
    """The slowest requests, and then the slowest of the rest that were traced."""
    ranked = np.argsort(-e2e_from_due_ms)[: np.count_nonzero(~np.isnan(e2e_from_due_ms))]
    rest = ranked[_SLOWEST:]
    traced = rest[table["trace_id"].is_valid().to_numpy()[rest]]
    rows = np.append(ranked[:_SLOWEST], traced[:_SLOWEST])
    kept = ["request_id", "trace_id", "due_ns", "sent_ns", "chunk_offset_ns"]
    records = table.select(kept).take(rows).to_pylist()
    return [
        r | {"e2e_from_due_ms": float(e2e_from_due_ms[row])}
        for r, row in zip(records, rows, strict=True)
    ]


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())
