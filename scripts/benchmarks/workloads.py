"""Heavy workloads on one client: long sessions, many traces, and large images."""

import json
import tempfile
from pathlib import Path

import pandas as pd

from scripts.benchmarks.meter import TOKENSTORM, measure
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import referee
from scripts.benchmarks.speed import show

_AGENTS = (
    "{kind: agent, prefix_tokens: 90000, input_tokens: 2500, output_tokens: 100, agent: {steps: 8}}"
)
_LOADS = {
    "200 sessions of 100,000 tokens": [
        f"dataset={_AGENTS}",
        "load={concurrency: 200, duration: 30}",
    ],
    "a folder of 700 traces": [
        "dataset.path=FOLDER/traces",
        "load={concurrency: 20, duration: 5, drain: 3}",
    ],
    "50 fresh images a second": [
        "dataset={output_tokens: 16, images: {width: 1024}}",
        "load={rate: 50, duration: 15}",
    ],
}


def _write_traces(folder: Path, count: int) -> None:
    """Each has 80 requests, which grow from 20,000 to 120,000 tokens: about 500 kB, as Weka's do."""
    calls = [
        {"t": 5 * n, "type": "n", "in": 64 * blocks, "out": 100, "hash_ids": list(range(blocks))}
        for n, blocks in enumerate(range(312, 1912, 20))
    ]
    folder.mkdir()
    text = json.dumps({"block_size": 64, "requests": calls})
    for number in range(count):
        (folder / f"{number}.json").write_text(text)


def workloads(options: Options) -> None:
    """Long agent sessions, a folder of traces, and large images: the start, validity and memory."""
    rows, traces = {}, options.size(700, quick=1)
    smaller = options.size([], quick=["load.requests=1", "load.drain=1"])
    for name, keys in _LOADS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _write_traces(folder / "traces", traces)
            with referee(folder) as server:
                words = [
                    f"target.url={server.url}",
                    "cluster.clients=1",
                    "output.dir=FOLDER/run",
                    *keys,
                    *smaller,
                ]
                words = [word.replace("FOLDER", scratch) for word in words]
                usage = measure([*TOKENSTORM, "run", *words], folder / "log")
            if not (folder / "run/summary.json").exists():
                raise RuntimeError((folder / "log").read_text())
            summary = json.loads((folder / "run/summary.json").read_text())
        rows[name] = {
            "start_s": (summary["start_ns"] - usage.began_ns) / 1e9,
            "valid": float(summary["validity"]["valid"]),
            "ok": summary["requests"]["ok"],
            "send_lag_p99": summary["latency_ms"]["send_lag"]["p99"],
            "client_mb": usage.megabytes("client"),
            "driver_mb": usage.megabytes("driver"),
        }
    show("Each load", pd.DataFrame(rows).T)
