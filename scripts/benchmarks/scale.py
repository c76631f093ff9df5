"""Time and memory as plans and runs grow."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.cluster.actors import Actor, answer
from orchestrator.cluster.connect import connected
from scripts.benchmarks.meter import TOKENSTORM, Usage, measure
from scripts.benchmarks.options import Options
from scripts.benchmarks.referee import referee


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


def plan(options: Options) -> None:
    """The wait for the first request, and memory, for a small plan, a huge one and a 2 GB file."""
    with _scratch() as folder:
        with (folder / "large.jsonl").open("w") as file:
            for row in range(options.size(1_000_000, quick=500)):
                file.write(
                    json.dumps({"prompt": f"{row} " + "word " * 425, "output_tokens": 4}) + "\n"
                )
        plans = (
            ("100 random requests", ["load.requests=100"], None),
            ("10 million random requests", ["load.requests=10000000"], 12),
            (
                "a 2 GB JSON Lines file",
                [f"dataset.path={folder}/large.jsonl", "load.requests=500"],
                None,
            ),
        )
        for name, settings, stop_after_s in options.size(plans, quick=plans[-1:]):
            usage, first_ns, _, _ = _run(
                "load.rate=100", "dataset.output_tokens=4", *settings, stop_after_s=stop_after_s
            )
            sizes = (f"{role} {usage.megabytes(role):,.0f} MB" for role in ("driver", "client"))
            waited_s = (first_ns - usage.began_ns) / 1e9
            print(f"{name}: first request after {waited_s:.1f} s; peak {', '.join(sizes)}")


def memory(options: Options) -> None:
    """The driver's and the client's memory through a 20-minute run at 12,800 chunks/s."""
    tokens, length = options.size((256, "load.duration=20m"), quick=(2, "load.requests=2"))
    usage, first_ns, _, requests = _run("load.rate=50", f"dataset.output_tokens={tokens}", length)
    print(f"{requests:,} requests")
    for role in ("driver", "client"):
        sizes = (
            f"{usage.megabytes(role, first_ns + minute * 60 * 10**9):,.0f}"
            for minute in (1, 5, 10, 15, 19)
        )
        print(f"{role}, MB at minutes 1, 5, 10, 15 and 19: {', '.join(sizes)}")


def idle(options: Options) -> None:
    """A client's CPU when it has almost nothing to do, beside that of a Ray actor that does nothing."""
    loads = (
        ("one 16-token request a second", ["load.rate=1", "load.duration=30"]),
        ("no request", ["load.rate=0.03", "load.duration=35"]),
    )
    for name, load in options.size(
        loads, quick=[("one request", ["load.rate=1", "load.requests=1"])]
    ):
        usage, first_ns, _, _ = _run(*load, "load.arrivals=constant", "dataset.output_tokens=16")
        share = usage.cpu_s(first_ns + 5 * 10**9, first_ns + 25 * 10**9, "client") / 20
        print(f"{name}: {share:.2%} of a core")

    class Idler:
        async def cpu_s(self) -> float:
            return time.process_time()

    settle_s, seconds = options.size((5, 20), quick=(0, 0.1))
    with connected():
        actor = Actor(Idler, num_cpus=0)
        answer(actor.call("cpu_s"), 60)
        time.sleep(settle_s)
        before_s = answer(actor.call("cpu_s"), 60)
        time.sleep(seconds)
        print(
            f"an empty actor: {(answer(actor.call('cpu_s'), 60) - before_s) / seconds:.2%} of a core"
        )
