"""Joins the Ray cluster that we are in or are pointed at, or embeds a private one."""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, utils, worker

from orchestrator.console import one_line, say, waiting
from orchestrator.errors import InputError
from workers.client.tuning import cores

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on 127.0.0.1
}
UNNICED = {"RAY_worker_niceness": "0"}  # Ray would run our actors at a low priority
# Ray puts the working folder first on its workers' import path, where a user's workers.py or
# random.py would be imported in place of the real one. So Ray is started from the folder that holds our code.
_CODE = Path(__file__).parents[2]
_CLIENT_BYTES = 150 << 20
_LEFT_OUT = ("start_api_server", "start_monitor", "start_log_monitor")
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_TOKEN = secrets.token_hex(32)  # one per process, because Ray caches the first token it sees
_EMBEDDED = "tokenstorm-embedded"  # a label on the node of a Ray that we started
_shut_down = waiting("Stopping Ray")(ray.shutdown)


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def on_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def is_embedded() -> bool:
    return any(_EMBEDDED in each["Labels"] for each in ray.nodes())  # type: ignore[no-untyped-call]


def has_cluster() -> bool:
    """Whether this process has joined a Ray other than our private one."""
    return ray.is_initialized() and not is_embedded()


def check_room_here(address: str | None, clients: int) -> None:
    """If all the clients would run on this machine, refuse more than its memory can hold."""
    here = is_embedded() if ray.is_initialized() else address is None and not in_job()
    most = max(1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _CLIENT_BYTES)
    if here and clients > most:
        raise InputError(
            f"cluster.clients is past the limit of {most:,} that this machine has memory for. It has "
            f"cores for {max(1, cores() - 1)}; for more, use a cluster (cluster.address)."
        )


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Connect to Ray until the block ends. A Ray that the program started itself is left alone."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            with _sigterm_restored():
                if address is None and not in_job():
                    _embed(stack)
                else:
                    stack.callback(_shut_down)
                    _join(None if in_job() else address)
        yield


@waiting("Joining the Ray cluster")
def _join(address: str | None) -> None:
    advice = "cluster.address takes `auto` or the head's HOST:6379, on a node of the cluster."
    if address and "://" in address:
        raise InputError(f"{advice} From elsewhere, use `ray job submit`.")
    try:
        if address and address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        with chdir("." if in_job() else _CODE):
            ray.init(address=address, **_QUIET)
    except Exception as error:  # Ray's errors here have no common class
        raise InputError(f"cannot join the Ray cluster: {one_line(str(error))}. {advice}") from None


@waiting("Starting Ray")
def _embed(stack: ExitStack) -> None:
    # The dashboard's process is the one that asks cloud metadata addresses where it is running, so
    # we leave it out. The monitors and the full agent would only take CPU from the clients.
    patches = [
        (ray_constants, "ENABLE_RAY_CLUSTER", False),
        (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),  # else `uv run` builds a new venv
        (utils, "get_dashboard_dependency_error", ImportError),
        *((node.Node, name, mock.DEFAULT) for name in _LEFT_OUT),
    ]
    no_worker_logs = (worker, "_worker_logs_enabled", False)  # hides the raylet's warnings
    if missing := [
        name for owner, name, _ in [*patches, no_worker_logs] if not hasattr(owner, name)
    ]:
        raise InputError(
            f"Ray {ray.__version__} lacks {', '.join(missing)}, which we need to keep it off the network. "
            "Install the version in constraints.txt, or start Ray yourself and set cluster.address."
        )

    # Ray puts Unix sockets here, and a long TMPDIR would take their paths past 107 bytes.
    base = tempfile.gettempdir()
    scratch = tempfile.mkdtemp(prefix="ts", dir=base if len(base) < 24 else "/tmp")
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    token = os.environ.get("RAY_AUTH_TOKEN", _TOKEN)
    stack.enter_context(_environment(_PRIVATE | {"RAY_AUTH_TOKEN": token}))
    stack.enter_context(mock.patch.object(*no_worker_logs))
    stack.callback(_shut_down)

    # If the dashboard starts all the same, this file in $HOME turns its metadata requests off.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    with ExitStack() as starting:
        starting.enter_context(_environment({"HOME": scratch, **UNNICED}))
        starting.enter_context(chdir(_CODE))
        # Ray's processes inherit the blocked SIGHUP, so a closed terminal loses no records.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        for patch in patches:
            starting.enter_context(mock.patch.object(*patch))
        if _start(scratch):
            say("Ray did not start; trying again.")
            if cause := _start(scratch):
                raise InputError(
                    f"Ray did not start in two tries: {cause}. Free some CPU, memory and space in "
                    f"{Path(scratch).parent}, or start Ray yourself and set cluster.address."
                )


def _start(scratch: str) -> str | None:
    """Start a private Ray. If that fails, end what it began and return the cause."""
    try:
        ray.init(
            address="local",
            num_cpus=1,  # Ray starts an idle worker for each; our actors here ask for no CPU
            include_dashboard=False,
            object_store_memory=512 << 20,
            labels={_EMBEDDED: "true"},
            _temp_dir=scratch,
            _system_config={"enable_metrics_collection": False},
            **_QUIET,
        )
    except Exception as error:  # Ray's errors here have no common class
        # Ray keeps no reference to a node that failed halfway, so only the traceback leads to it.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(failed := frame.f_locals.get("self"), node.Node):
                failed.kill_all_processes(check_alive=False, wait=True)
        ray.shutdown()
        return one_line(str(error)).rstrip(".") or type(error).__name__
    return None


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this keeps what Ray itself sets meanwhile."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _sigterm_restored() -> Iterator[None]:
    """Undo the SIGTERM handler that `ray.init` installs."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
