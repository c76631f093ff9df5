"""The compiled transport: other shapes of stream, a held interpreter, streams in step, and leaks."""

import json
import tempfile
import threading
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from scripts.benchmarks import peers
from scripts.benchmarks.loads import OURS, Load, trial
from scripts.benchmarks.meter import CLIENT_CORE, SERVER_CORE, TOKENSTORM, measure
from scripts.benchmarks.referee import referee
from scripts.benchmarks.speed import show
from tests.support.programs import command_of
from tests.workers.test_receiver import held_for, send

_PLAIN, _SHORT = Load(200), Load(1000, tokens=1, seconds=10)
_LOADS = {
    "vllm-rs": _PLAIN,
    "plain": _PLAIN,
    **{
        shape: replace(_PLAIN, env={"REFEREE_SHAPE": shape})
        for shape in ("usage", "tools", "crlf", "vllm", "llamacpp")
    },
    "anthropic": replace(_PLAIN, keys=("target.api=messages",)),
    "python": replace(_PLAIN, keys=("cluster.transport=python",)),
    "tls": replace(_PLAIN, tls=True),
    "one-token": _SHORT,
    "vllm-rs-one-token": _SHORT,
}


def shapes(options: Namespace) -> None:
    """Each shape of event, TLS and the Python transport at 51,200 chunks/s, and short requests."""
    peers.install_vllm_rs()
    rows = [
        {
            "load": name,
            **trial(
                peers.PEERS["vllm-rs"] if "vllm-rs" in name else OURS,
                _at(_LOADS[name], options.share),
            ),
        }
        for _ in range(options.repeats)
        for name in (options.only.split(",") if options.only else _LOADS)
    ]
    columns = (
        "valid cpu_us client_cpu_us ttft_error each_ttft_error gap_error send_lag chunks_per_s"
    )
    trials = pd.DataFrame(rows).set_index("load").reindex(columns=columns.split()).astype(float)
    show("Each trial (CPU in µs a chunk; errors and lag in ms, at p99)", trials)
    show("Medians", trials.groupby("load", sort=False).median())


def _at(load: Load, share: float) -> Load:
    return replace(load, rate=load.rate * share)


def held(_: Namespace) -> None:
    """200 streams, with the interpreter held for 200 ms in the middle of them."""
    for transport in ("compiled", "python"):
        with tempfile.TemporaryDirectory() as scratch, referee(Path(scratch)) as server:
            _, records = send(server, 200, transport, held_for(0.2, 200), 50)
        gaps_ms = np.concatenate([np.diff(record["chunk_offset_ns"]) for record in records]) / 1e6
        error_ms = abs(np.quantile(gaps_ms, 0.99) - server.gaps_ms["itl_p99_ms"])
        print(
            f"{transport}: {(gaps_ms == 0).sum()} of {len(gaps_ms)} chunks share the time of another; "
            f"the longest gap is {gaps_ms.max():.1f} ms, and p99 is off by {error_ms:.3f} ms"
        )


def together(options: Namespace) -> None:
    """256 streams that end together, and how long it takes until all are sent again."""
    keys = (
        "load.concurrency=256 load.requests=1536 dataset.input_tokens=256 dataset.output_tokens=32"
    )
    for transport in ["compiled", "python"] * options.repeats:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            with referee(folder, 2000, env={"REFEREE_STEP": "1"}, pin=SERVER_CORE) as server:
                place = f"target.url={server.url}", f"output.dir={folder}/run"
                words = [*place, *keys.split(), f"cluster.transport={transport}"]
                measure([*CLIENT_CORE, *TOKENSTORM, "run", *words], folder / "log")
        truth = server.truth[~server.truth["request_id"].str.contains("probe")]
        waves = truth.groupby((truth["first_ns"] / 2e9).round())
        if (sizes := waves.size()).min() < 256:
            print(f"The streams were not in step: they began in waves of {sorted(set(sizes))}")
            continue
        ends, arrivals = (
            waves[column].agg(["min", "max"]) / 1e6 for column in ("last_ns", "arrived_ns")
        )
        print(
            f"{transport}: they ended over {(ends['max'] - ends['min']).median():.1f} ms, "
            "and were sent again over "
            f"{(arrivals['max'] - arrivals['min'])[1:].median():.1f} ms, the last of them "
            f"{(arrivals['max'] - ends['max'].shift()).median():.1f} ms after the last end"
        )


def leaks(_: Namespace) -> None:
    """A million requests, of which 5% are cancelled and 1% reset: the client's memory and descriptors."""
    keys = "load.concurrency=128 load.requests=1000000 load.cancel.fraction=0.05 cluster.clients=1"
    keys += " dataset.input_tokens=16 dataset.output_tokens=4"
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(5):
            for process in psutil.Process().children(recursive=True):
                if "ClientActor" in command_of(process):
                    samples.append(
                        (time.time_ns(), process.memory_info().rss / 2**20, process.num_fds())
                    )

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with referee(folder, 2, 2, env={"REFEREE_RESET": "100"}, most_s=1800) as server:
            place = f"target.url={server.url}", f"output.dir={folder}/run"
            measure([*TOKENSTORM, "run", *place, *keys.split()], folder / "log", 1800)
        done.set()
        print(json.loads((folder / "run/summary.json").read_text())["requests"])
    table = pd.DataFrame(samples, columns=["at_ns", "MB", "descriptors"])
    table.index = server.truth["arrived_ns"].sort_values().searchsorted(table.pop("at_ns"))
    show("By the requests sent so far", table.iloc[np.linspace(1, len(table) - 1, 10).astype(int)])
