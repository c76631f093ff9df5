"""The reducer's time and memory, on made-up shards."""

import json
import subprocess
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pyarrow as pa

from orchestrator.cluster.connect import connected
from orchestrator.reducer.pool import WORKERS_A_NODE, pool_for
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reducer.spread import MOST_HOLDERS, Spread
from orchestrator.store.folder import Folder
from scripts.benchmarks.meter import TOKENSTORM, measure
from scripts.benchmarks.options import Options
from tests.support.cluster import Cluster, three_nodes
from tests.support.folders import START_NS, record, write_run
from tests.support.programs import ROOT
from workers.model.record import SCHEMA, SHARD_HEADER, encode, to_batch

_BATCH_ROWS = 100
# The run whose summary we project: ten minutes at 50 million tokens a second, on 16 nodes.
_NODES, _TOKENS, _RATE = 16, 250, 200_000
_REQUESTS = 600 * _RATE
_IDLE_S = 6


class Cost(NamedTuple):
    seconds: float
    driver_cpu_s: float
    workers_cpu_s: float  # with that of their nodes' raylets


Stages = dict[str, Cost]


def reducer(options: Options) -> None:
    """`report` on 1 and 10 million short requests, and on a billion token times."""
    sizes = [(1_000_000, 8), (10_000_000, 8), (4_000_000, 250)]
    for requests, tokens in options.size(sizes, [(1000, 8)]):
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


def cluster_reducer(options: Options) -> None:
    """The CPU for the summary of a billion token times on three nodes, and so for 30 billion on 16."""
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        if options.quick:  # a cluster alone takes longer to start
            _write_run(small, _NODES * _BATCH_ROWS, _TOKENS, _NODES, _RATE)
            _measured("With no cluster", small)
            return
        _write_run(small, 480_000, _TOKENS, _NODES, _RATE)
        _write_run(large, 4_000_000, _TOKENS, _NODES, _RATE)
        _compare(small, large)


def _compare(small: Path, large: Path) -> None:
    alone, expected = _measured("With no cluster", large), (large / "summary.json").read_bytes()
    with three_nodes() as cluster:
        of_large = _measured("On the cluster", large, cluster)
        assert (large / "summary.json").read_bytes() == expected
        of_small = _measured("On the cluster", small, cluster)
        (cluster.disk("head") / "run").symlink_to(small)
        _measured("From the head's own disk", small, cluster, cluster.local / "run")
    with_cluster, without = (sum(each[s].driver_cpu_s for s in alone) for each in (of_large, alone))
    print(
        f"On the cluster, the driver takes {with_cluster / without:.1%} of the CPU. Same summary."
    )
    _project(of_small, _records(small), of_large, _records(large), workers=4)


def _project(small: Stages, few: int, large: Stages, many: int, workers: int) -> None:
    """As if the driver and the workers never worked at once, and storage and network kept up."""

    def busy_s(stages: Stages, stage: str) -> float:
        """The driver's CPU, less what Ray's threads take anyway, which grows only with time."""
        idle, own = stages["idle"], stages[stage]
        return max(0, own.driver_cpu_s - own.seconds * idle.driver_cpu_s / idle.seconds)

    scale, total_s = _REQUESTS / many, large["start"].seconds
    print(f"{_REQUESTS * _TOKENS:,} token times on {_NODES} nodes, by these costs:")
    print(f"  start: {total_s:.0f} s")
    sharing = {"digest": _NODES * WORKERS_A_NODE, "sort": MOST_HOLDERS, "figures": MOST_HOLDERS}
    for stage, among in sharing.items():
        driver_s = busy_s(large, stage) * scale
        if stage == "figures":
            # The passes are as many in any run, but each is a call to every worker with sections.
            calls_s = busy_s(large, "calls") * (among / workers - 1)
            each_s = max(0, busy_s(large, stage) - busy_s(small, stage)) / (many - few)
            driver_s = busy_s(large, stage) + calls_s + each_s * (_REQUESTS - many)
        workers_s = large[stage].workers_cpu_s * scale / among
        total_s += driver_s + workers_s
        print(f"  {stage}: {driver_s:.0f} s in the driver, {workers_s:.0f} s in {among} workers")
    print(f"  in all: {total_s:.0f} s")


def _records(folder: Path) -> int:
    return int(json.loads((folder / "manifest.json").read_text())["records"])


def _measured(
    title: str, folder: Path, cluster: Cluster | None = None, seen_at: Path | None = None
) -> Stages:
    """Runs `_drive`. It waits after each stage, while we read the workers' CPU time."""
    (folder / "summary.json").unlink(missing_ok=True)
    words = ["-m", __name__, seen_at or folder]
    command = [sys.executable, *words]
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = {}  # as on a node, since a BLAS setting can change a fit's last digit
    if cluster:
        command = cluster.command("exec", "head", "python", *words, "auto")
        options["env"] = cluster.env
    print(f"{title}, {_records(folder) * _TOKENS:,} token times:")
    stages, before = Stages(), np.zeros(3)
    with subprocess.Popen(command, cwd=ROOT, **options) as driver:
        for line in driver.stdout:
            stage, *own = line.split()
            now = np.array([*map(float, own), _workers_cpu_s(cluster)])
            if stage != "imports":
                stages[stage] = cost = Cost(*(now - before))
                print(
                    f"  {stage}: {cost.seconds:.1f} s; CPU {cost.driver_cpu_s:.2f} s in the driver"
                    + (f", {cost.workers_cpu_s:.1f} s in the workers" if cluster else "")
                )
            before = now
            print(file=driver.stdin, flush=True)
    assert driver.returncode == 0
    itl = json.loads((folder / "summary.json").read_text())["latency_ms"]["itl"]
    assert itl["count"] == _records(folder) * (_TOKENS - 1)
    return stages


def _workers_cpu_s(cluster: Cluster | None) -> float:
    nodes = ("w1", "w2") if cluster else ()
    found = [
        each for node in nodes for each in cluster.processes(node, "ray::Worker", "raylet/raylet")
    ]
    return sum(sum(each.cpu_times()[:2]) for each in found)


def _drive(location: str, address: str | None = None) -> None:
    def ended(stage: str) -> None:
        print(stage, time.monotonic(), time.process_time(), flush=True)
        input()

    def sections(spread: Spread, real: Any = Spread.sections) -> Any:
        ended("digest")
        made = real(spread)
        ended("sort")
        return made

    def apply(*arguments: Any, real: Any = Spread.apply) -> Any:
        next(passes)
        return real(*arguments)

    ended("imports")
    folder, passes = Folder.at(location), count()
    with connected(address) if address else nullcontext(), pool_for(folder) as pool:
        ended("start")
        with mock.patch.multiple(Spread, sections=sections, apply=apply):
            run, _ = reduce_run(folder, pool=pool)
        ended("figures")
        if address:  # two parts of those costs, by themselves
            for _ in range(next(passes)):
                run.requests.combined(lambda _: 0)
            ended("calls")
            time.sleep(_IDLE_S)
            ended("idle")


def _write_run(folder: Path, requests: int, tokens: int, nodes: int = 1, rate: int = 1000) -> None:
    """The nodes take turns at the requests, and each writes shards of its own."""
    (folder / "shards").mkdir(parents=True)
    rows = min(requests // nodes, 10_000 if tokens > 100 else 100_000)  # about a real one's 8 MB
    firsts = [at + node for at in range(0, requests, rows * nodes) for node in range(nodes)]
    with ProcessPoolExecutor(2) as pool:
        shards = dict(pool.map(partial(_write_shard, folder, rows, tokens, nodes, rate), firsts))
    write_run(folder, [], f"load.rate={rate}", "slo.ttft_ms=500", shards=shards, records=requests)


def _write_shard(
    folder: Path, rows: int, tokens: int, nodes: int, rate: int, first: int
) -> tuple[str, int]:
    firsts = range(first, first + rows * nodes, _BATCH_ROWS * nodes)
    data = SHARD_HEADER + b"".join(message(at, _BATCH_ROWS, tokens, nodes, rate) for at in firsts)
    (folder / "shards" / (name := f"node-{first % nodes:04}-{first:09}.arrow")).write_bytes(data)
    return name, zlib.crc32(data)


@cache
def _template(rows: int, tokens: int) -> pa.RecordBatch:
    return to_batch([record([1] * tokens, url="u", clock="kernel")] * rows)


def message(first: int, rows: int, tokens: int, nodes: int = 1, rate: int = 1000) -> bytes:
    """A batch as a client sends it, with gaps of 20 ms ± 3 that never repeat."""
    rng, index = np.random.default_rng(first), first + nodes * np.arange(rows)
    times_ns = rng.gamma(44, 0.4545e6, (rows, tokens)).cumsum(1) + rng.gamma(4, 25e6, (rows, 1))
    offsets, bounds = times_ns.astype(np.int64) & ~0xFF, np.arange(rows + 1, dtype="i4") * tokens
    due = START_NS + index * 10**9 // rate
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


if __name__ == "__main__":
    _drive(*sys.argv[1:])
