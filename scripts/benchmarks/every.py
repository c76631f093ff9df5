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
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from scripts.benchmarks.options import Options

Benchmark = Callable[[Options], None]
_AT_ONCE = 3  # on two cores, since many spend much of their time waiting
_SKIPPED = 77


def check(benchmarks: dict[str, Benchmark], options: Options) -> str | None:
    """Returns an error that names those that failed. Only their output is shown, and a skip's."""
    waiting, running, failed = list(benchmarks), {}, []
    with tempfile.TemporaryDirectory() as logs:
        while waiting or running:
            while waiting and len(running) < _AT_ONCE:
                name = waiting.pop(0)
                process = multiprocessing.get_context("fork").Process(
                    target=_run, args=(benchmarks[name], options, Path(logs, name)), name=name
                )
                process.start()
                running[process] = time.monotonic()
            wait([process.sentinel for process in running], timeout=1)
            for process in [each for each in running if not each.is_alive()]:
                outcome = {0: "ran", _SKIPPED: "skipped"}.get(process.exitcode, "FAILED")
                print(
                    f"{process.name}: {outcome} ({time.monotonic() - running.pop(process):.0f} s)"
                )
                if outcome != "ran":
                    print(Path(logs, process.name).read_text(errors="replace"))
                if outcome == "FAILED":
                    failed.append(process.name)
    return f"error: these benchmarks failed: {', '.join(failed)}" if failed else None


def _run(benchmark: Benchmark, options: Options, log: Path) -> None:
    with log.open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    try:
        benchmark(options)
    except pytest.skip.Exception as skip:  # from tests.support.programs, for data or a program
        print(skip)
        sys.exit(_SKIPPED)
