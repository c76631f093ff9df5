"""Time and memory as plans, runs and clusters grow."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from scripts.benchmarks.meter import TOKENSTORM, Usage, measure
from scripts.benchmarks.referee import referee
from tests.support.folders import START_NS, record, write_run
from workers.records import SCHEMA, SHARD_HEADER, encode, to_batch


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def _run(
    *settings: str, stop_after_s: float | None = None, itl_ms: float = 20
) -> tuple[Usage, int, int, int]:
    """A run's usage, the times of its first request and its last token, and its requests."""
    with _scratch() as folder:
        with referee(folder, itl_ms=itl_ms, most_s=1800) as server:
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
            print(
                (
                    f"{name}: first request after {(first_ns - usage.began_ns) / 1e9:.1f} s; "
                    f"peak {', '.join(sizes)}"
                ),
                flush=True,
            )


def reducer(_: Namespace) -> None:
    """`report` on 100,000 and on 1,000,000 requests of 250 token times each."""
    for requests in (100_000, 1_000_000):
        with _scratch() as folder:
            _write_shards(folder / "run", requests)
            usage = measure([*TOKENSTORM, "report", folder / "run"], folder / "log")
            summary = json.loads((folder / "run/summary.json").read_text())
            assert summary["latency_ms"]["itl"]["count"] == requests * 249
            sizes = {
                name: sum(f.stat().st_size for f in folder.glob(f"run/{name}"))
                for name in ("shards/*", "requests.parquet")
            }
            print(
                (
                    f"{requests:,} requests: {usage.seconds:.1f} s, "
                    f"peak {usage.megabytes('all'):,.0f} MB in all processes; "
                )
                + ", ".join(
                    f"{name} {size / requests / 250:.2f} bytes a token"
                    for name, size in sizes.items()
                )
                + f"; report.html {(folder / 'run/report.html').stat().st_size / 2**20:.1f} MB",
                flush=True,
            )


def _write_shards(folder: Path, requests: int) -> None:
    """Batches of 100 rows, as clients send them, with gaps of 20 ms ± 3 that never repeat."""
    write_run(folder, [], "load.rate=1000")
    (folder / "shards").mkdir()
    rng, template = (
        np.random.default_rng(0),
        to_batch([record([1] * 250, url="u", clock="kernel") for _ in range(100)]),
    )
    for first in range(0, requests, 100):
        index = first + np.arange(100)
        offsets = (
            rng.gamma(44, 0.4545e6, (100, 250)).cumsum(axis=1) + rng.gamma(4, 25e6, (100, 1))
        ).astype(np.int64) & ~0xFF
        due = START_NS + index * 10**6
        sent = due + rng.integers(10**5, 10**6, 100)
        columns = {
            "request_index": index,
            "request_id": [f"run-{i}" for i in index],
            "due_ns": due,
            "ready_ns": due,
        }
        columns |= dict.fromkeys(("started_ns", "sent_ns"), sent) | {
            "first_token_ns": sent + offsets[:, 0]
        }
        columns |= dict.fromkeys(("last_token_ns", "end_ns"), sent + offsets[:, -1])
        columns["chunk_offset_ns"] = pa.ListArray.from_arrays(
            np.arange(101, dtype=np.int32) * 250, offsets.ravel()
        )
        batch = pa.record_batch(
            [columns.get(name, template[name]) for name in SCHEMA.names], schema=SCHEMA
        )
        with (folder / f"shards/{first // 12_000:04}.arrow").open("ab") as shard:
            shard.write((b"" if shard.tell() else SHARD_HEADER) + encode(batch))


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

    def spent(clients: int, rate: int, tokens: int) -> float:
        settings = [
            f"cluster.clients={clients}",
            f"load.rate={rate}",
            f"dataset.output_tokens={tokens}",
            "load.duration=24",
        ]
        usage, first_ns, _, _ = _run(*settings, "dataset.input_tokens=16", itl_ms=2)
        # While the plan is still being supplied, which ends 10 s before the run does.
        share = usage.cpu_s(first_ns + 5 * 10**9, first_ns + 13 * 10**9, "driver") / 8
        print(
            f"{clients} clients, {rate} requests/s of {tokens} tokens: {share:.2%} of a core",
            flush=True,
        )
        return share

    base = spent(1, 10, 1)
    per_client, per_request = (spent(32, 10, 1) - base) / 31, (spent(1, 2000, 1) - base) / 1990
    per_token = max(0, spent(1, 50, 1000) - base - 40 * per_request) / 50_000
    print(
        f"each client: {per_client:.3%} of a core; each request: "
        f"{per_request * 1e6:.1f} µs; each token: {per_token * 1e9:.0f} ns"
    )
