"""`all --quick`: runs every benchmark, to find any that no longer works.

Each has a forked process, so that the imports are paid for once, and one benchmark's Ray,
environment or crash cannot reach another.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest

from scripts.benchmarks.options import Options

Benchmark = Callable[[Options], None]
_AT_ONCE = 3  # on two cores, since many spend much of their time waiting
_TIMEOUT_S, _SKIPPED = 300, 77


def check(benchmarks: dict[str, Benchmark], options: Options) -> str | None:
    """Returns an error that names those that failed. Only their output is shown, and a skip's."""
    waiting, running, failed = list(benchmarks), {}, []
    with tempfile.TemporaryDirectory() as logs:
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                name = waiting.pop()  # the last ones start a cluster, and so take longest
                process = multiprocessing.get_context("fork").Process(
                    target=_run, args=(benchmarks[name], options, Path(logs, name)), name=name
                )
                process.start()
                running[process] = time.monotonic()
            wait([process.sentinel for process in running], timeout=1)
            for process, began_s in list(running.items()):
                took_s = time.monotonic() - began_s
                if not process.is_alive():
                    outcome = {0: "ran", _SKIPPED: "skipped"}.get(process.exitcode, "FAILED")
                elif took_s > _TIMEOUT_S:
                    outcome = "TIMED OUT"
                    _kill_with_descendants(process.pid)
                else:
                    continue
                del running[process]
                print(f"{process.name}: {outcome} ({took_s:.0f} s)")
                if outcome != "ran":
                    print(Path(logs, process.name).read_text(errors="replace"))
                if outcome not in ("ran", "skipped"):
                    failed.append(process.name)
    return f"error: these benchmarks failed: {', '.join(failed)}" if failed else None


def run_or_skip(benchmark: Benchmark, options: Options) -> None:
    try:
        benchmark(options)
    except pytest.skip.Exception as skip:  # from tests.support.programs, for data or a program
        print(f"Skipped, since it {skip}.")
        sys.exit(_SKIPPED)


def _run(benchmark: Benchmark, options: Options, log: Path) -> None:
    tempfile.tempdir = str(log.parent)  # so that any results which it leaves are removed
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    run_or_skip(benchmark, options)


def _kill_with_descendants(pid: int) -> None:
    first = psutil.Process(pid)
    for member in [first, *first.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
