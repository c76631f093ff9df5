"""The compiled transport: other shapes of stream, a held interpreter, streams in step, and leaks."""

import json
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from scripts.benchmarks import peers
from scripts.benchmarks.loads import OURS, Load, trial
from scripts.benchmarks.meter import CLIENT_CORE, SERVER_CORE, TOKENSTORM, measure
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import referee
from scripts.benchmarks.speed import medians_of, show
from tests.support.programs import command_of
from tests.workers.test_receiver import held_for, send

_PLAIN, _SHORT = Load(200), Load(1500, tokens=1, seconds=10)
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


def shapes(options: Options) -> None:
    """Each shape of event, TLS and the Python transport at 51,200 chunks/s, and short requests."""
    names = options.only.split(",") if options.only else options.size(list(_LOADS), ["tls"])
    if any("vllm-rs" in name for name in names):
        peers.install_vllm_rs()
    rows = []
    for name in names * options.repeats:
        load = replace(_LOADS[name], rate=_LOADS[name].rate * options.share)
        tool = peers.PEERS["vllm-rs"] if "vllm-rs" in name else OURS
        rows.append({"load": name, **trial(tool, options.size(load, load.tiny()))})
    columns = "valid cpu_us settled_cpu_us client_cpu_us ttft_error each_ttft_error gap_error"
    columns += " send_lag chunks_per_s"
    trials = pd.DataFrame(rows).set_index("load").reindex(columns=columns.split()).astype(float)
    show("Each trial (CPU in µs a chunk; errors and lag in ms, at p99)", trials)
    show("Medians, and the number of valid trials", medians_of(trials))


def held(options: Options) -> None:
    """200 streams, with the interpreter held for 200 ms in the middle of them."""
    for transport in ("compiled", "python"):
        with tempfile.TemporaryDirectory() as scratch, referee(Path(scratch)) as server:
            streams = options.size(200, 2)
            _, records = send(
                server, streams, transport, held_for(0.2, streams), options.size(50, 20)
            )
        gaps_ms = np.concatenate([np.diff(record["chunk_offset_ns"]) for record in records]) / 1e6
        error_ms = abs(np.quantile(gaps_ms, 0.99) - server.gaps_ms["itl_p99_ms"])
        print(
            f"{transport}: {(gaps_ms == 0).sum()} of {len(gaps_ms)} chunks share the time of another; "
            f"the longest gap is {gaps_ms.max():.1f} ms, and p99 is off by {error_ms:.3f} ms"
        )


def together(options: Options) -> None:
    """256 streams that end together, and how long it takes until all are sent again."""
    streams, waves_sent, step_ms = options.size((256, 6, 2000), (2, 3, 500))
    keys = f"load.concurrency={streams} load.requests={streams * waves_sent} cluster.clients=1"
    keys += f" dataset.input_tokens=256 dataset.output_tokens={options.size(32, 2)}"
    transports = options.only.split(",") if options.only else ["compiled", "python"]
    for transport in options.size(transports, transports[:1]) * options.repeats:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            with referee(folder, step_ms, env={"REFEREE_STEP": "1"}, pin=SERVER_CORE) as server:
                place = f"target.url={server.url}", f"output.dir={folder}/run"
                words = [*place, *keys.split(), f"cluster.transport={transport}"]
                measure([*CLIENT_CORE, *TOKENSTORM, "run", *words], folder / "log")
        truth = server.truth[~server.truth["request_id"].str.contains("probe")]
        waves = truth.groupby((truth["first_ns"] / 1e6 / step_ms).round())
        if (sizes := waves.size()).min() < streams:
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


def leaks(options: Options) -> None:
    """3 million requests, some cancelled and some reset: the client's memory and descriptors."""
    keys = f"load.concurrency=128 load.requests={options.size(3_000_000, 1000)} cluster.clients=1"
    keys += " load.cancel.fraction=0.05 dataset.input_tokens=16 dataset.output_tokens=4"
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(options.size(5, 0.1)):
            for process in psutil.Process().children(recursive=True):
                if "ClientActor" in command_of(process):
                    memory = process.memory_info()  # the kernel drops pages of files as it likes
                    own_mb = (memory.rss - memory.shared) / 2**20
                    samples.append((time.time_ns(), own_mb, process.num_fds()))

    threading.Thread(target=sample, daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with referee(folder, 2, 2, env={"REFEREE_RESET": "100"}, most_s=3000) as server:
            place = f"target.url={server.url}", f"output.dir={folder}/run"
            measure([*TOKENSTORM, "run", *place, *keys.split()], folder / "log", 3000)
        done.set()
        print(json.loads((folder / "run/summary.json").read_text())["requests"])
    table = pd.DataFrame(samples, columns=["at_ns", "MB", "descriptors"])
    table.index = server.truth["arrived_ns"].sort_values().searchsorted(table.pop("at_ns"))
    show("By the requests sent so far", table.iloc[np.linspace(1, len(table) - 1, 16).astype(int)])
