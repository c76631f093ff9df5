"""Joins the Ray cluster that we are in or are pointed at, or embeds a private one.

Ray is imported late here, since it reads its settings from the environment as it loads.
"""

import logging
import math
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from orchestrator.console import one_line
from orchestrator.errors import InputError

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on 127.0.0.1
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
UNNICED = {"RAY_worker_niceness": "0"}  # Ray would run our actors at a low priority
_LEFT_OUT = ("start_api_server", "start_monitor", "start_log_monitor")
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it sees
_EMBEDDED = "tokenstorm-embedded"  # a label on the node of a Ray that we started


def in_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def on_kubernetes() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ


def is_embedded() -> bool:
    import ray

    return any(_EMBEDDED in node["Labels"] for node in ray.nodes())  # type: ignore[no-untyped-call]


def cores() -> int:
    """The cores that this process may use, under `taskset` and in a container too."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(usable or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return usable or 1


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Ray, for the length of the block. One that the program has already started is left as it is."""
    embed = address is None and not in_job()
    with ExitStack() as stack:
        with _environment(_PRIVATE if embed else {}):
            import ray
        if not ray.is_initialized():
            with _own_signals():
                if embed:
                    _embed(stack)
                else:
                    _join(None if in_job() else address)
                    stack.callback(ray.shutdown)
        yield


def _join(address: str | None) -> None:
    import ray

    advice = "cluster.address takes `auto` or the head's HOST:6379, on a node of the cluster."
    if address and "://" in address:
        raise InputError(f"{advice} From elsewhere, use `ray job submit`.")
    try:
        if address and address != "auto":  # Ray itself would keep trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address=address, **_QUIET)
    except Exception as error:  # Ray's errors here have no common class
        raise InputError(f"cannot join the Ray cluster: {one_line(str(error))}. {advice}") from None


def _embed(stack: ExitStack) -> None:
    import ray
    from ray._private import node, ray_constants, utils

    # Socket paths within may not pass 107 bytes, which a deep TMPDIR would make them.
    base = tempfile.gettempdir()
    scratch = tempfile.mkdtemp(prefix="ts", dir=base if len(base) < 24 else "/tmp")
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    stack.enter_context(
        _environment(_PRIVATE | {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN)})
    )
    stack.callback(ray.shutdown)

    # The dashboard's process is the one that asks cloud metadata addresses where it is running, so
    # we leave it out. Should a later Ray start it some other way, this file in its home still keeps
    # it from asking. The monitors and the full agent would only take CPU from the clients.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
    with (
        _environment({"HOME": scratch, **UNNICED}),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True),
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError, create=True),
        mock.patch.multiple(node.Node, create=True, **dict.fromkeys(_LEFT_OUT, mock.DEFAULT)),
    ):
        ray.init(
            address="local",
            num_cpus=1,  # as many workers start at once; our actors here ask for no CPU
            include_dashboard=False,
            object_store_memory=512 << 20,
            labels={_EMBEDDED: "true"},
            _temp_dir=scratch,
            _system_config={"enable_metrics_collection": False},
            **_QUIET,
        )


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _own_signals() -> Iterator[None]:
    """Undo the SIGTERM handler that `ray.init` installs."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
