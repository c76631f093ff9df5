"""Runs a command, and follows the CPU time and memory of every process under it."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

TOKENSTORM = (sys.executable, "-m", "orchestrator")
_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = (("taskset", "-c", str(core)) for core in (_CORES[0], _CORES[-1]))


@dataclass
class Usage:
    began_ns: int
    exit_code: int = 0
    seconds: float = 0
    at_ns: list[int] = field(default_factory=list)
    cpu_ns: dict[str, list[int]] = field(default_factory=dict)  # by role, as are the bytes
    resident_bytes: dict[str, list[int]] = field(default_factory=dict)

    def cpu_s(self, since_ns: int, until_ns: int, role: str = "all") -> float:
        before, after = np.interp([since_ns, until_ns], self.at_ns, self.cpu_ns[role])
        return float(after - before) / 1e9

    def megabytes(self, role: str, at_ns: int | None = None) -> float:
        """At one time, or at the peak."""
        sizes = self.resident_bytes[role]
        return float(max(sizes) if at_ns is None else np.interp(at_ns, self.at_ns, sizes)) / 2**20


def measure(command: Sequence[Any], log: Path, most_s: float = 300, **options: Any) -> Usage:
    os.sched_setaffinity(0, _CORES[:1])  # keep our own sampling off the client's core
    usage = Usage(time.time_ns())
    with log.open("w") as output:
        everywhere = lambda: os.sched_setaffinity(0, _CORES)  # noqa: E731
        child = psutil.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=subprocess.STDOUT,
            preexec_fn=everywhere,
            **options,
        )
    roles: dict[psutil.Process, str] = {}
    samples: list[dict[psutil.Process, tuple[int, int]]] = [{}]
    try:
        while child.poll() is None:
            if time.time_ns() - usage.began_ns > most_s * 1e9:
                raise TimeoutError(f"{command[0]} ran past {most_s} s; see {log}")
            if len(usage.at_ns) % 5 == 0:
                with suppress(psutil.Error):
                    for process in child.children(recursive=True):
                        if roles.get(process, "other") == "other":  # Ray renames its workers
                            roles[process] = _role(process)
                roles[child] = "driver"
            samples.append(_sample(roles, samples[-1]))
            usage.at_ns.append(time.time_ns())
            time.sleep(0.2)
    finally:
        os.sched_setaffinity(0, _CORES)
        for process in roles:
            with suppress(psutil.Error):
                process.kill()
    usage.exit_code, usage.seconds = child.returncode, (time.time_ns() - usage.began_ns) / 1e9
    for role in ("all", "driver", "client"):
        own = [process for process in roles if role in ("all", roles[process])]
        for part, series in enumerate((usage.cpu_ns, usage.resident_bytes)):
            series[role] = [sum(each[p][part] for p in own if p in each) for each in samples[1:]]
    return usage


@contextmanager
def cores_awake() -> Iterator[None]:
    """A busy host wakes a halted virtual core late. These spin only when nothing else would run."""
    spin = (
        "sh",
        "-c",
        "while kill -0 $PPID; do i=0; while [ $((i += 1)) -lt 999999 ]; do :; done; done",
    )
    spinners = [
        subprocess.Popen(["chrt", "--idle", "0", "taskset", "-c", str(core), *spin])
        for core in _CORES
    ]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _role(process: psutil.Process) -> str:
    command = " ".join(process.cmdline())
    if "ClientActor" in command:
        return "client"
    return "driver" if "-m orchestrator" in command else "other"


def _sample(
    processes: Iterable[psutil.Process], before: dict[psutil.Process, tuple[int, int]]
) -> dict[psutil.Process, tuple[int, int]]:
    """Each one's CPU time and memory. One that has ended keeps its CPU time."""
    found = {process: (cpu_ns, 0) for process, (cpu_ns, _) in before.items()}
    for process in processes:
        with suppress(OSError, psutil.Error):
            cpu_ns = time.clock_gettime_ns((~process.pid << 3) | 2)  # its CPU clock
            found[process] = cpu_ns, process.memory_info().rss
    return found
