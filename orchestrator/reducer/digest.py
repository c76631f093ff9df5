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
from numpy.typing import NDArray
from pandas.api.types import union_categoricals

from orchestrator.reducer.percentiles import Floats, Histogram, Ints
from orchestrator.run.shards import read_shard
from workers.orders import Json
from workers.records import SCHEMA
from workers.wire.reply import MAX_CHOICES

BIN_S = 0.25  # of the timeline of output tokens
_SLOWEST = 10
_LABELS = [
    "status",
    "error",
    "token_count_source",
    "url",
    "peer",
    "header_value",
    "dataset",
    "clock",
]
_NUMBERS = [
    "request_index",
    "client",
    "http_status",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "reasoning_tokens",
    "planned_input_tokens",
    "planned_output_tokens",
    "stage",
    "turn",
    "retries",
]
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


def digest_shards(shards: Sequence[bytes], start_ns: int, window_s: tuple[float, float]) -> Digest:
    return digest(table_of(shards), start_ns, window_s)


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

    measured = np.asarray(columns["status"] == "ok") & ~columns["warmup"]
    chunks = _Chunks(table)
    columns["chunks"] = chunks.counts
    doubtful, columns["ttft_slack"], columns["e2e_slack"] = chunks.doubts(table)
    token_bins, columns["window_tokens"] = _tokens_over_time(table, chunks, columns, window_s)

    chunks_by_choice, follows = chunks.by_choice(table)
    offsets_ns, rows = chunks.offsets_ns[chunks_by_choice], chunks.rows[chunks_by_choice]
    gaps_ns = np.diff(offsets_ns, prepend=0) * follows
    counted = follows & measured[rows]
    doubtful = doubtful[chunks_by_choice]
    doubtful |= np.roll(doubtful, 1)
    columns["max_itl"] = _largest(gaps_ns / 1e6, chunks.counts)
    tpot_rows, tpot_ms = _tpots(table, chunks, chunks_by_choice, follows, columns["output_tokens"])
    columns["worst_tpot"] = np.full(len(table), np.nan)
    np.fmax.at(columns["worst_tpot"], tpot_rows, tpot_ms)

    scalars = table.drop_columns([field.name for field in SCHEMA if pa.types.is_list(field.type)])
    return Digest(
        pd.DataFrame(columns),
        tpot_rows,
        tpot_ms,
        Histogram.of(gaps_ns[counted]),
        Histogram.of(gaps_ns[counted & doubtful]),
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
    token_bins = np.zeros(max(len(part.token_bins) for part in digests))
    for part in digests:
        token_bins[: len(part.token_bins)] += part.token_bins
    slowest = sorted(
        (r for part in digests for r in part.slowest), key=lambda r: -r["e2e_from_due_ms"]
    )
    traced = [request for request in slowest[_SLOWEST:] if request["trace_id"]]
    return Digest(
        pd.DataFrame(requests, copy=False),
        np.concatenate(
            [part.tpot_rows + first for part, first in zip(digests, firsts, strict=False)]
        ),
        np.concatenate([part.tpot_ms for part in digests]),
        reduce(Histogram.plus, [part.itl for part in digests]),
        reduce(Histogram.plus, [part.doubtful_itl for part in digests]),
        token_bins,
        slowest[:_SLOWEST] + traced[:_SLOWEST],
        [record for part in digests for record in part.traced],
    )


class _Chunks:
    """The chunks of all rows, end to end."""

    def __init__(self, table: pa.Table) -> None:
        self.counts, self.offsets_ns = _flat(table["chunk_offset_ns"])
        self.firsts = self.counts.cumsum() - self.counts
        self.rows = np.repeat(np.arange(len(table), dtype=np.int32), self.counts)
        self.choices: NDArray[Any] | None = None

    def spread(self, column: pa.ChunkedArray, into: NDArray[Any]) -> NDArray[Any]:
        """Lay a column that has a value a chunk, or is null, over `into`."""
        if column.null_count < len(column):
            into[np.repeat(column.is_valid().to_numpy(), self.counts)] = _flat(column)[1]
        return into

    def by_choice(self, table: pa.Table) -> tuple[Ints | slice, NDArray[np.bool_]]:
        """An order that keeps each choice together, and which chunks then follow one of their own."""
        order: Ints | slice = slice(None)
        keys: NDArray[Any] = self.rows
        if table["chunk_choice"].null_count < len(table):
            self.choices = self.spread(table["chunk_choice"], np.zeros(len(keys), np.int64))
            keys = keys.astype(np.int64) * MAX_CHOICES + self.choices
            order = np.argsort(keys, kind="stable")
        return order, np.diff(keys[order], prepend=-1) == 0

    def doubts(self, table: pa.Table) -> tuple[NDArray[np.bool_], Floats, Floats]:
        """Which chunks were read late, and how much earlier each row's first and last may have come."""
        counts, places = _flat(table["merged_chunk"])
        rows, slack_ms = (
            np.repeat(np.arange(len(table)), counts),
            _flat(table["merged_slack_ns"])[1] / 1e6,
        )
        doubtful = np.zeros(len(self.rows), bool)
        doubtful[self.firsts[rows] + places] = True
        first, last = (
            np.bincount(rows, slack_ms * chosen, len(table)).astype(float)
            for chosen in (places == 0, places == self.counts[rows] - 1)
        )
        return doubtful, first, last


def _tpots(
    table: pa.Table,
    chunks: _Chunks,
    order: Ints | slice,
    follows: NDArray[np.bool_],
    totals: Floats,
) -> tuple[Ints, Floats]:
    firsts = np.flatnonzero(~follows)
    lasts = np.append(firsts[1:], len(follows))[: len(firsts)] - 1
    offsets_ns, rows = chunks.offsets_ns[order], chunks.rows[order][firsts].astype(np.int64)
    # Where the server gives only a total, a choice's share of the tokens is its share of the chunks.
    tokens = totals[rows] * (lasts - firsts + 1) / chunks.counts[rows]
    if chunks.choices is not None:
        counts, told = _flat(table["choice_tokens"])
        choices = chunks.choices[order][firsts]
        known = choices < counts[rows]
        tokens[known] = told[((counts.cumsum() - counts)[rows] + choices)[known]]
    several = tokens > 1
    return rows[several], (offsets_ns[lasts] - offsets_ns[firsts])[several] / 1e6 / (
        tokens[several] - 1
    )


def _tokens_over_time(
    table: pa.Table, chunks: _Chunks, columns: dict[str, Any], window_s: tuple[float, float]
) -> tuple[Floats, Floats]:
    """Output tokens in each bin of time, and each row's tokens that arrived inside the window."""
    delivering = np.asarray(columns["status"].isin(DELIVERING))
    totals = np.nan_to_num(columns["output_tokens"]) * delivering
    each = chunks.spread(
        table["chunk_tokens"], (totals / np.maximum(chunks.counts, 1))[chunks.rows]
    )
    each *= delivering[chunks.rows]
    # Tokens with no chunk of their own, such as all those of a whole answer, come with the last.
    rest = totals - np.bincount(chunks.rows, each, len(table))
    bins, inside = np.zeros(0), np.zeros(len(table))
    for rows, at_s, tokens in (
        (chunks.rows, columns["sent_s"][chunks.rows] + chunks.offsets_ns / 1e9, each),
        (np.arange(len(table)), np.nan_to_num(columns["last_token_s"]), rest),
    ):
        inside += np.bincount(
            rows, tokens * ((at_s >= window_s[0]) & (at_s < window_s[1])), len(table)
        )
        more = np.bincount((at_s.clip(0) / BIN_S).astype(np.int64), tokens, len(bins)).astype(float)
        more[: len(bins)] += bins
        bins = more
    return bins, inside


def _largest(values: Floats, counts: Ints) -> Floats:
    """The largest of each row's values; NaN for a row with fewer than two."""
    largest, some = np.full(len(counts), np.nan), counts > 0
    if some.any():
        largest[some] = np.maximum.reduceat(values, (counts.cumsum() - counts)[some])
    return np.where(counts > 1, largest, np.nan)


def _slowest(table: pa.Table, e2e_from_due_ms: Floats) -> list[Json]:
    ranked = np.argsort(-e2e_from_due_ms)[: np.count_nonzero(~np.isnan(e2e_from_due_ms))]
    rest = ranked[_SLOWEST:]
    rows = np.append(
        ranked[:_SLOWEST], rest[table["trace_id"].is_valid().to_numpy()[rest]][:_SLOWEST]
    )
    kept = [
        "request_id",
        "trace_id",
        "due_ns",
        "sent_ns",
        "input_tokens",
        "output_tokens",
        "chunk_offset_ns",
    ]
    records = table.select(kept).take(rows).to_pylist()
    return [
        r | {"e2e_from_due_ms": float(e2e_from_due_ms[row])}
        for r, row in zip(records, rows, strict=True)
    ]


def _floats(column: pa.ChunkedArray) -> Floats:
    return np.asarray(column.cast(pa.float64(), safe=False).to_numpy())


def _flat(column: pa.ChunkedArray) -> tuple[Ints, NDArray[Any]]:
    counts = pc.list_value_length(column).fill_null(0).to_numpy().astype(np.int64)
    return counts, pc.list_flatten(column).to_numpy()
