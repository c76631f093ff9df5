"""The reducer's time and memory, on made-up shards."""

import json
import tempfile
import zlib
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from scripts.benchmarks.meter import TOKENSTORM, measure
from tests.support.folders import START_NS, record, write_run
from workers.model.record import SCHEMA, SHARD_HEADER, encode, to_batch

_BATCH_ROWS = 100


def reducer(_: Namespace) -> None:
    """`report` on 1 and 10 million short requests, and on a billion token times."""
    for requests, tokens in ((1_000_000, 8), (10_000_000, 8), (4_000_000, 250)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "run")
            _write_run(folder, requests, tokens)
            usage = measure([*TOKENSTORM, "report", folder], Path(scratch, "log"), 1800)
            summary = json.loads((folder / "summary.json").read_text())
            assert summary["latency_ms"]["itl"]["count"] == requests * (tokens - 1)
            summary_s = ((folder / "summary.json").stat().st_mtime_ns - usage.began_ns) / 1e9
            print(
                f"{requests:,} requests of {tokens} tokens: the summary after {summary_s:.0f} s, "
                f"all after {usage.seconds:.0f} s; peak {usage.megabytes('all'):,.0f} MB"
            )
            for name in ("shards/*", "requests.parquet"):
                size = sum(file.stat().st_size for file in folder.glob(name))
                print(f"  {name}: {size / 2**20:,.0f} MB, {size / requests / tokens:.1f} B a token")


def _write_run(folder: Path, requests: int, tokens: int) -> None:
    (folder / "shards").mkdir(parents=True)
    per_shard = 10_000 if tokens > 100 else 100_000  # about the 8 MB of a real one
    with ProcessPoolExecutor(2) as pool:
        write = partial(_write_shard, folder, per_shard, tokens)
        shards = dict(pool.map(write, range(0, requests, per_shard)))
    write_run(folder, [], "load.rate=1000", "slo.ttft_ms=500", shards=shards, records=requests)


def _write_shard(folder: Path, rows: int, tokens: int, first: int) -> tuple[str, int]:
    firsts = range(first, first + rows, _BATCH_ROWS)
    data = SHARD_HEADER + b"".join(message(at, _BATCH_ROWS, tokens) for at in firsts)
    (folder / "shards" / (name := f"{first:09}.arrow")).write_bytes(data)
    return name, zlib.crc32(data)


@cache
def _template(rows: int, tokens: int) -> pa.RecordBatch:
    return to_batch([record([1] * tokens, url="u", clock="kernel")] * rows)


def message(first: int, rows: int, tokens: int) -> bytes:
    """A batch as a client sends it, with gaps of 20 ms ± 3 that never repeat."""
    rng, index = np.random.default_rng(first), first + np.arange(rows)
    times_ns = rng.gamma(44, 0.4545e6, (rows, tokens)).cumsum(1) + rng.gamma(4, 25e6, (rows, 1))
    offsets, bounds = times_ns.astype(np.int64) & ~0xFF, np.arange(rows + 1, dtype="i4") * tokens
    due = START_NS + index * 10**6
    sent = due + rng.integers(10**5, 10**6, rows)
    columns = {
        "request_index": index,
        "request_id": [f"r-{i}" for i in index],
        **dict.fromkeys(("due_ns", "ready_ns"), due),
        **dict.fromkeys(("started_ns", "sent_ns"), sent),
        "first_token_ns": sent + offsets[:, 0],
        **dict.fromkeys(("last_token_ns", "end_ns"), sent + offsets[:, -1]),
        "chunk_offset_ns": pa.ListArray.from_arrays(bounds, offsets.ravel()),
    }
    arrays = [columns.get(name, _template(rows, tokens)[name]) for name in SCHEMA.names]
    return encode(pa.record_batch(arrays, schema=SCHEMA))
