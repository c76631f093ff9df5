"""Keeps Python and the kernel from pausing a client's loop."""

import asyncio
import ctypes
import fcntl
import gc
import math
import os
import platform
import resource
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

_MOST_FILES = 1 << 20
_EXPECTED_FILES = 1 << 16
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SPARE_BLOCKS = 4_000_000
_SLICE_NS = 500_000
_SWEEP_S, _MANY_REQUESTS = 0.1, 500
_YOUNG_OBJECTS, _NEVER = 8000, 2**30


class SchedulerWait:
    """How long this thread has been ready to run but had no core, where Linux tells."""

    def __init__(self) -> None:
        self._fd: int | None = None
        with suppress(OSError):
            self._fd = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self.known = self._fd is not None

    def total_ns(self) -> int:
        return 0 if self._fd is None else int(os.pread(self._fd, 100, 0).split()[1])

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


def cores() -> int:
    """The cores that this process may use, under `taskset` and in a container too."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(usable or 1, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return usable or 1


async def collect_garbage(running: asyncio.Task[None], open_requests: Callable[[], int]) -> None:
    """Collect only young objects, since Python's own full collections stop the loop for tens of ms.

    The client makes hardly any reference cycles, so it is enough to collect when the number of
    objects has grown. But each collection visits the objects of all requests that began since the
    last and are still open, so while many are open we collect often. Older objects are left alone
    unless they pile up after all.
    """
    usual = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS, _NEVER, _NEVER)
    most_blocks = sys.getallocatedblocks() + _SPARE_BLOCKS
    for turn in count():
        await asyncio.sleep(_SWEEP_S)
        if running.done():
            break
        if open_requests() > _MANY_REQUESTS:
            gc.collect(0)
        if turn % 100 == 0 and sys.getallocatedblocks() > most_blocks:
            gc.collect()
            most_blocks = sys.getallocatedblocks() + _SPARE_BLOCKS
    gc.set_threshold(*usual)


def ask_for_short_slices() -> None:
    """Linux 6.12 and later wake a thread that asks for short time slices ahead of any other.

    It gets no more CPU for that, only sooner. Older kernels ignore the request.
    """
    if sys.platform == "linux" and (call := _SCHED_SETATTR.get(platform.machine())):
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(call, 0, attributes, 0)


def raise_file_limit() -> int:
    """Raise the open-file limit as far as we may, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    for limit in (most, 10240):  # macOS refuses much more, whatever its hard limit says
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            break
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def grow_file_table(limit: int) -> None:
    """Linux doubles the table whenever it fills, and stops the thread for 10 ms or so each time."""
    with socket.socket() as sock, suppress(OSError):
        os.close(fcntl.fcntl(sock, fcntl.F_DUPFD, min(limit, _EXPECTED_FILES) - 1))
