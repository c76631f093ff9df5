"""Time and memory as plans, runs and clusters grow."""

import json
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from orchestrator.cluster.connect import connected
from orchestrator.run.shards import ShardWriter
from orchestrator.storage import Folder
from scripts.benchmarks.meter import TOKENSTORM, Usage, measure
from scripts.benchmarks.referee import referee
from tests.support.folders import START_NS, record, write_run
from workers.load.recorder import Batch
from workers.records import SCHEMA, SHARD_HEADER, encode, to_batch


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def _run(*settings: str, stop_after_s: float | None = None) -> tuple[Usage, int, int, int]:
    """A run's usage, the times of its first request and its last token, and its requests."""
    with _scratch() as folder:
        with referee(folder, most_s=1800) as server:
            limit = ["timeout", "--foreground", "-s", "INT", stop_after_s] if stop_after_s else []
            command = [
                *limit,
                *TOKENSTORM,
                "run",
                f"target.url={server.url}",
                "target.check=false",
                *settings,
            ]
            usage = measure([*command, f"output.dir={folder}/run"], folder / "log", 1700)
        if server.truth.empty:
            raise RuntimeError((folder / "log").read_text())
    return usage, server.truth["arrived_ns"].min(), server.truth["last_ns"].max(), len(server.truth)


def plan(_: Namespace) -> None:
    """The wait for the first request, and memory, for a small plan, a huge one and a 2 GB file."""
    with _scratch() as folder:
        with (folder / "large.jsonl").open("w") as file:
            for row in range(1_000_000):
                file.write(
                    json.dumps({"prompt": f"{row} " + "word " * 425, "output_tokens": 4}) + "\n"
                )
        for name, settings, stop_after_s in (
            ("100 random requests", ["load.requests=100"], None),
            ("10 million random requests", ["load.requests=10000000"], 12),
            (
                "a 2 GB JSON Lines file",
                [f"dataset.path={folder}/large.jsonl", "load.requests=500"],
                None,
            ),
        ):
            usage, first_ns, _, _ = _run(
                "load.rate=100", "dataset.output_tokens=4", *settings, stop_after_s=stop_after_s
            )
            sizes = (f"{role} {usage.megabytes(role):,.0f} MB" for role in ("driver", "client"))
            waited_s = (first_ns - usage.began_ns) / 1e9
            print(f"{name}: first request after {waited_s:.1f} s; peak {', '.join(sizes)}")


def reducer(_: Namespace) -> None:
    """`report` on 100,000 and on 1,000,000 requests of 250 token times each."""
    for requests in (100_000, 1_000_000):
        with _scratch() as folder:
            _write_shards(folder / "run", requests)
            usage = measure([*TOKENSTORM, "report", folder / "run"], folder / "log")
            summary = json.loads((folder / "run/summary.json").read_text())
            assert summary["latency_ms"]["itl"]["count"] == requests * 249
            print(
                f"{requests:,} requests: {usage.seconds:.1f} s, peak {usage.megabytes('all'):,.0f} MB"
            )
            for name in ("shards/*", "requests.parquet", "report.html"):
                size = sum(file.stat().st_size for file in folder.glob(f"run/{name}"))
                print(
                    f"  {name}: {size / 2**20:,.1f} MB, {size / requests / 250:.2f} bytes a token"
                )


def _write_shards(folder: Path, requests: int) -> None:
    write_run(folder, [], "load.rate=1000")
    (folder / "shards").mkdir()
    for first, message in zip(range(0, requests, 100), _messages(), strict=False):
        with (folder / f"shards/{first // 12_000:04}.arrow").open("ab") as shard:
            shard.write((b"" if shard.tell() else SHARD_HEADER) + message)


def _messages() -> Iterator[bytes]:
    """Batches of 100 rows, as clients send them, with 250 gaps of 20 ms ± 3 that never repeat."""
    rng = np.random.default_rng(0)
    template = to_batch([record([1] * 250, url="u", clock="kernel") for _ in range(100)])
    bounds = np.arange(101, dtype=np.int32) * 250
    for first in count(0, 100):
        index = first + np.arange(100)
        times_ns = rng.gamma(44, 0.4545e6, (100, 250)).cumsum(axis=1) + rng.gamma(4, 25e6, (100, 1))
        offsets = times_ns.astype(np.int64) & ~0xFF
        due = START_NS + index * 10**6
        sent = due + rng.integers(10**5, 10**6, 100)
        columns = {
            "request_index": index,
            "request_id": [f"run-{i}" for i in index],
            **dict.fromkeys(("due_ns", "ready_ns"), due),
            **dict.fromkeys(("started_ns", "sent_ns"), sent),
            "first_token_ns": sent + offsets[:, 0],
            **dict.fromkeys(("last_token_ns", "end_ns"), sent + offsets[:, -1]),
            "chunk_offset_ns": pa.ListArray.from_arrays(bounds, offsets.ravel()),
        }
        arrays = [columns.get(name, template[name]) for name in SCHEMA.names]
        yield encode(pa.record_batch(arrays, schema=SCHEMA))


def memory(_: Namespace) -> None:
    """The driver's and the client's memory through a 20-minute run at 12,800 chunks/s."""
    usage, first_ns, _, requests = _run(
        "load.rate=50", "dataset.output_tokens=256", "load.duration=20m"
    )
    print(f"{requests:,} requests")
    for role in ("driver", "client"):
        sizes = (
            f"{usage.megabytes(role, first_ns + minute * 60 * 10**9):,.0f}"
            for minute in (1, 5, 10, 15, 19)
        )
        print(f"{role}, MB at minutes 1, 5, 10, 15 and 19: {', '.join(sizes)}")


def driver(_: Namespace) -> None:
    """What the driver spends on each client, each request and each token."""

    def spent(clients: int, rate: int) -> float:
        load = [f"cluster.clients={clients}", f"load.rate={rate}", "load.duration=24"]
        usage, first_ns, _, _ = _run(*load, "dataset.input_tokens=16", "dataset.output_tokens=1")
        # While the plan is still being supplied, which ends 10 s before the run does.
        share = usage.cpu_s(first_ns + 3 * 10**9, first_ns + 13 * 10**9, "driver") / 10
        print(f"{clients} clients, {rate} requests/s: {share:.2%} of a core")
        return share

    # Each is busy enough to bring records in nearly every round.
    base = spent(1, 100)
    per_client, per_request = (spent(32, 100) - base) / 31, (spent(1, 2000) - base) / 1900
    print(f"each client: {per_client:.3%} of a core; each request: {per_request * 1e6:.1f} µs")
    print(f"each token: {_token_cost_s() * 1e9:.0f} ns")


def _token_cost_s() -> float:
    """Too small to see in a run on one machine, so here full batches are fetched and written."""
    rounds, full = 2000, [Batch(message, 100, {}) for message in islice(_messages(), 2)]

    class Source:
        def exchange(self, batches: int) -> list[Batch]:
            return full[:batches]

    def spent_s(batches: int) -> float:
        with _scratch() as folder:
            writer = ShardWriter(Folder.at(str(folder)), lambda batch: batch.message)
            began_s = time.process_time()
            for _ in range(rounds):
                writer.add(0, ray.get(source.exchange.remote(batches)))
                writer.flush()
            writer.close()
            return time.process_time() - began_s

    with connected():
        import ray

        source = ray.remote(num_cpus=0)(Source).remote()
        return (spent_s(2) - spent_s(0)) / (rounds * 2 * 100 * 250)
