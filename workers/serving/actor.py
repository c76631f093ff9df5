"""The Ray actor that runs one server: it starts it, relays its log, and never outlives the run."""

import json
import os
import socket
import sys
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL
from subprocess import PIPE, Popen

import ray
from msgspec import Struct

from workers.serving import network
from workers.serving.gpus import Gpus, GpuSample, Memory
from workers.serving.survey import Asked, Survey, survey
from workers.serving.watchdog import signal_all
from workers.transport.fetch import in_thread

_LEASE_S = 60  # a server whose driver has been silent for this long is ended
_MOST_LINES = 20_000  # between two polls
_MOST_LINE_BYTES = 1 << 16
_MARK = "TOKENSTORM_SERVER_ID"  # a variable that all of one server's processes inherit


class Place(Struct):
    node: str
    port: int
    head_port: int  # to which the replica's other ranks connect
    side_port: int  # for KV transfer, or a router's metrics
    devices: str | None
    gpu_problem: str | None
    interface: str | None  # that has the node's address


class Setting(Struct):
    """Where a server runs, and with which variables."""

    folder: str  # at which the user's relative paths begin
    venv: str | None
    env: dict[str, str]
    defaults: dict[str, str]  # variables that the node's own override
    direct: list[str]  # hosts that must not be reached through a proxy


class Poll(Struct):
    ended: bool
    exit_status: int | None  # None after the end: its watchdog died, so we killed it
    log: list[bytes]
    gpus: list[GpuSample]


class ServerActor:
    def __init__(self) -> None:
        self._watchdog: Popen[bytes] | None = None
        self._log: deque[bytes] = deque(maxlen=_MOST_LINES)
        self._gpus: Gpus | None = None
        self._stand_ins: list[network.StandIn] = []
        self._exit_status = Future[int | None]()
        self._polled_s = time.monotonic()
        threading.Thread(target=self._hold_lease, daemon=True).start()

    def place(self, host: str) -> Place:
        has_gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU")
        devices, problem = os.environ.get("CUDA_VISIBLE_DEVICES") if has_gpus else None, None
        try:
            self._gpus = Gpus(devices) if devices else None
        except (ImportError, OSError) as error:
            problem = str(error)
        port, head_port, side_port = (network.free_port(host) for _ in range(3))
        interface = network.interface_with(host)
        return Place(socket.gethostname(), port, head_port, side_port, devices, problem, interface)

    def survey(self, asked: Asked, setting: Setting) -> Survey:
        return survey(asked, _entered(setting))

    def gpu_memory(self) -> list[Memory]:
        return self._gpus.memory() if self._gpus else []

    def stand_in(self, addresses: list[network.Address]) -> None:
        """Listen at these, and no longer at any others."""
        while self._stand_ins:
            self._stand_ins.pop().close()
        for address in addresses:
            self._stand_ins.append(network.StandIn(address))

    def unreachable(self, addresses: list[network.Address]) -> dict[network.Address, str]:
        return network.unreachable(addresses)

    def start(self, arguments: list[str], setting: Setting) -> None:
        self.stop()
        self._polled_s, mark = time.monotonic(), uuid.uuid4().hex
        filled = [arguments[0].replace("{python}", sys.executable), *arguments[1:]]

        env = _entered(setting) | {_MARK: mark}
        if "workers.serving.simulator" in arguments:
            env["PYTHONPATH"] = os.pathsep.join(sys.path)

        script = [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py"))]
        self._watchdog = watchdog = Popen(script, stdin=PIPE, stdout=PIPE, stderr=PIPE)
        assert watchdog.stdin is not None
        watchdog.stdin.write(json.dumps([filled, env]).encode() + b"\n")
        watchdog.stdin.flush()
        watchdog.wait()  # it forks, and this parent exits at once
        self._polled_s = time.monotonic()
        self._relay = threading.Thread(target=self._relay_log, args=[watchdog], daemon=True)
        self._relay.start()
        self._exit_status = in_thread(_await_exit, watchdog, mark)

    def signal(self, name: str) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            with suppress(OSError, ValueError):  # it has ended
                os.write(self._watchdog.stdin.fileno(), f"{name}\n".encode())

    def poll(self, wait_s: float = 0) -> Poll:
        """The log since the last poll, and how the server ended if it has. Renews the lease."""
        self._polled_s = time.monotonic()
        if ended := bool(wait([self._exit_status], wait_s).done):
            self._relay.join(1)
        status = self._exit_status.result() if ended else None
        log = [self._log.popleft() for _ in range(len(self._log))]
        return Poll(ended, status, log, self._gpus.sample() if self._gpus else [])

    def stop(self) -> None:
        if self._watchdog is not None and self._watchdog.stdin is not None:
            self._watchdog.stdin.close()

    def _relay_log(self, watchdog: Popen[bytes]) -> None:
        while watchdog.stderr and (line := watchdog.stderr.readline(_MOST_LINE_BYTES)):
            self._log.append(line)

    def _hold_lease(self) -> None:
        while True:
            time.sleep(1)
            if time.monotonic() - self._polled_s > _LEASE_S:
                self.stop()


def _await_exit(watchdog: Popen[bytes], mark: str) -> int | None:
    """The server's exit status. If the watchdog dies first, kill the server and return None."""
    assert watchdog.stdout is not None
    told = list(map(int, watchdog.stdout.read().split()))  # the server's pid, then its status
    if len(told) == 2:
        return told[1]
    for environment in Path("/proc").glob("[0-9]*/environ"):  # this finds orphans too
        with suppress(OSError):
            if f"{_MARK}={mark}".encode() in environment.read_bytes():
                told.append(int(environment.parent.name))
    if told:
        signal_all(told[0], told, SIGKILL)
    return None


def _entered(setting: Setting) -> dict[str, str]:
    """Go to the server's folder, and return its environment."""
    with suppress(OSError):  # a cluster's node may have no such folder
        os.chdir(setting.folder)
    inherited = _environment(setting.venv, setting.env.get("HOME", str(Path.home())))
    return network.without_proxy(setting.defaults | inherited | setting.env, setting.direct)


def _environment(venv: str | None, home: str) -> dict[str, str]:
    """The actor's environment without Ray's thread limit, and without our packages if `venv` is set."""
    ours = ("OMP_NUM_THREADS", "PYTHONPATH", "VIRTUAL_ENV") if venv else ("OMP_NUM_THREADS",)
    programs = [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
    if venv:  # our own bin folder goes last, in case the router is installed only there
        theirs = Path(home + venv[1:] if venv.startswith("~") else venv, "bin")
        programs = [str(theirs), *reversed(programs)]
    return {name: value for name, value in os.environ.items() if name not in ours} | {
        "PATH": os.pathsep.join(programs),
        "PYTHONUNBUFFERED": "1",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # the order in which NVML counts
    }
