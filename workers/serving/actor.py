"""The Ray actor that keeps one server: it starts it, relays its log, and never outlives the run."""

import json
import os
import random
import select
import socket
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen

import ray
from msgspec import Struct

from workers.serving.gpus import Gpus, GpuSample

LEASE_S = 60  # a server whose driver has been silent for this long is ended
_FIRST_PORT, _USUAL_FIRST_EPHEMERAL = 20_000, 32_768  # Ray's workers take those below
_MOST_LINES = 20_000  # between two polls
_MOST_LINE_BYTES = 1 << 16


class Place(Struct):
    node: str
    port: int
    head_port: int  # where its other ranks meet it
    side_port: int  # for KV transfer, or a router's metrics
    devices: str | None
    gpu_problem: str | None


class Poll(Struct):
    exit_status: int | None
    log: list[bytes]
    gpus: list[GpuSample]


class ServerActor:
    def __init__(self) -> None:
        self._watchdog: Popen[bytes] | None = None
        self._log: deque[bytes] = deque(maxlen=_MOST_LINES)
        self._gpus: Gpus | None = None
        self._exit_status: int | None = None
        self._polled_s = time.monotonic()
        threading.Thread(target=self._hold_lease, daemon=True).start()

    def place(self, host: str) -> Place:
        has_gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        devices, problem = os.environ.get("CUDA_VISIBLE_DEVICES") if has_gpus else None, None
        try:
            self._gpus = Gpus(devices) if devices else None
        except (ImportError, OSError) as error:
            problem = str(error)
        return Place(
            socket.gethostname(),
            free_port(host),
            free_port(host),
            free_port(host),
            devices,
            problem,
        )

    def start(
        self, arguments: list[str], venv: str | None, env: dict[str, str], folder: str
    ) -> None:
        """Start the server in `folder`, where the user's relative paths begin."""
        with suppress(OSError):  # a cluster's node may have no such folder
            os.chdir(folder)
        self._release()
        self._exit_status, self._polled_s = None, time.monotonic()
        filled = [arguments[0].replace("{python}", sys.executable), *arguments[1:]]

        inherited = _environment(venv, env.get("HOME", str(Path.home())))
        if "workers.serving.simulator" in arguments:
            inherited["PYTHONPATH"] = os.pathsep.join(sys.path)

        script = [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py"))]
        self._watchdog = watchdog = Popen(script, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        assert watchdog.stdin is not None
        watchdog.stdin.write(json.dumps([filled, inherited | env]).encode() + b"\n")
        watchdog.stdin.flush()
        watchdog.wait()  # only its first half, which leaves at once
        self._polled_s = time.monotonic()
        self._relay = threading.Thread(target=self._relay_log, args=[watchdog], daemon=True)
        self._relay.start()

    def signal(self, name: str) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            with suppress(OSError, ValueError):  # it has ended
                os.write(self._watchdog.stdin.fileno(), f"{name}\n".encode())

    def poll(self, wait_s: float = 0) -> Poll:
        """The log since the last poll, and how the server ended if it has. Renews the lease."""
        self._polled_s = time.monotonic()
        status = self._watchdog.stdout if self._watchdog else None
        if status and self._exit_status is None and select.select([status], [], [], wait_s)[0]:
            self._exit_status = int(status.readline() or -9)
            self._relay.join(1)
        log = [self._log.popleft() for _ in range(len(self._log))]
        return Poll(self._exit_status, log, self._gpus.sample() if self._gpus else [])

    def stop(self) -> None:
        self._release()

    def _release(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    def _relay_log(self, watchdog: Popen[bytes]) -> None:
        while watchdog.stderr and (line := watchdog.stderr.readline(_MOST_LINE_BYTES)):
            self._log.append(line)

    def _hold_lease(self) -> None:
        while True:
            time.sleep(1)
            if time.monotonic() - self._polled_s > LEASE_S:
                self._release()


def free_port(host: str) -> int:
    """Below the range from which outgoing connections take theirs, while the engine is loading."""
    family = socket.getaddrinfo(host, 0)[0][0]
    ports = range(_FIRST_PORT, _USUAL_FIRST_EPHEMERAL)
    with suppress(OSError):
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        ports = max(range(_FIRST_PORT, first), range(last + 1, 1 << 16), key=len)
    for port in random.sample(ports, min(len(ports), 100)):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    with socket.create_server((host, 0), family=family) as any_port:
        return int(any_port.getsockname()[1])


def _environment(venv: str | None, home: str) -> dict[str, str]:
    """The actor's own, less what is not the engine's: its thread limit, and perhaps its packages."""
    ours = ("OMP_NUM_THREADS", "PYTHONPATH", "VIRTUAL_ENV") if venv else ("OMP_NUM_THREADS",)
    programs = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    if venv:  # ours then comes last, for a router that is installed there
        theirs = Path(home + venv[1:] if venv.startswith("~") else venv, "bin")
        programs = [str(theirs), *reversed(programs)]
    return {name: value for name, value in os.environ.items() if name not in ours} | {
        "PATH": os.pathsep.join(programs),
        "PYTHONUNBUFFERED": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order in which NVML counts
    }
