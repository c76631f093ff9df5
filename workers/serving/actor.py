"""The Ray actor that keeps one server: it starts it, relays its log, and never outlives the run."""

import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from msgspec import Struct

from workers.serving.gpus import Gpus, GpuSample

LEASE_S = 60  # a server whose driver has been silent for this long is ended
_MOST_LINES = 20_000  # between two polls
_MOST_LINE_BYTES = 1 << 16


class Started(Struct):
    node: str
    port: int
    devices: str | None
    gpu_problem: str | None


class Poll(Struct):
    exit_status: int | None
    log: list[bytes]
    gpus: list[GpuSample]


class ServerActor:
    def __init__(self) -> None:
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._log: deque[bytes] = deque(maxlen=_MOST_LINES)
        self._gpus: Gpus | None = None
        self._exit_status: int | None = None
        self._polled_s = time.monotonic()

    def start(
        self, arguments: list[str], host: str, venv: str | None, env: dict[str, str], gpus: int
    ) -> Started:
        with socket.create_server((host, 0), family=socket.getaddrinfo(host, 0)[0][0]) as free:
            port = free.getsockname()[1]
        filled = [a.replace("{host}", host).replace("{port}", str(port)) for a in arguments]
        filled[0] = filled[0].replace("{python}", sys.executable)

        inherited = _environment(venv, env.get("HOME", str(Path.home())))
        if "workers.serving.simulator" in arguments:
            inherited["PYTHONPATH"] = os.pathsep.join(sys.path)

        self._watchdog = watchdog = subprocess.Popen(
            [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert watchdog.stdin is not None
        watchdog.stdin.write(json.dumps([filled, inherited | env]).encode() + b"\n")
        watchdog.stdin.flush()
        watchdog.wait()  # only its first half, which leaves at once
        self._polled_s = time.monotonic()
        self._relay = threading.Thread(target=self._relay_log, args=[watchdog], daemon=True)
        self._relay.start()
        threading.Thread(target=self._hold_lease, daemon=True).start()

        devices, problem = os.environ.get("CUDA_VISIBLE_DEVICES") if gpus else None, None
        try:
            self._gpus = Gpus(devices) if devices else None
        except (ImportError, OSError) as error:
            problem = str(error)
        return Started(socket.gethostname(), port, devices, problem)

    def poll(self, wait_s: float = 0) -> Poll:
        """The log since the last poll, and how the server ended if it has. Renews the lease."""
        self._polled_s = time.monotonic()
        status = self._watchdog.stdout if self._watchdog else None
        if status and self._exit_status is None and select.select([status], [], [], wait_s)[0]:
            self._exit_status = int(status.readline() or -9)
            self._relay.join(1)
        log = [self._log.popleft() for _ in range(len(self._log))]
        return Poll(self._exit_status, log, self._gpus.sample() if self._gpus else [])

    def stop(self) -> Poll:
        self._release()
        return self.poll(wait_s=30)

    def _release(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    def _relay_log(self, watchdog: "subprocess.Popen[bytes]") -> None:
        while watchdog.stderr and (line := watchdog.stderr.readline(_MOST_LINE_BYTES)):
            self._log.append(line)

    def _hold_lease(self) -> None:
        while time.monotonic() - self._polled_s < LEASE_S:
            time.sleep(1)
        self._release()


def _environment(venv: str | None, home: str) -> dict[str, str]:
    """The actor's own, less what is not the engine's: its thread limit, and perhaps its packages."""
    ours = ("OMP_NUM_THREADS", "PYTHONPATH", "VIRTUAL_ENV") if venv else ("OMP_NUM_THREADS",)
    programs = Path(sys.executable).parent
    if venv:
        programs = Path(home + venv[1:] if venv.startswith("~") else venv, "bin")
    return {name: value for name, value in os.environ.items() if name not in ours} | {
        "PATH": os.pathsep.join([str(programs), os.environ.get("PATH", os.defpath)]),
        "PYTHONUNBUFFERED": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order in which NVML counts
    }
