"""The Ray actor around a client. It outlives a run, so that a sweep starts its clients once."""

import asyncio
import ctypes
import gc
import os
import platform
import resource
import socket
import struct
import sys
from contextlib import suppress
from itertools import count
from time import monotonic_ns, time_ns

import pyarrow as pa
import ray

from workers.load.client import Client
from workers.load.recorder import Batch
from workers.load.tally import Tally
from workers.orders import Orders
from workers.records import Record, encode, to_batch

_MOST_FILES = 1 << 20
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SPARE_BLOCKS = 4_000_000
_SLICE_NS = 500_000


class ClientActor:
    def __init__(self) -> None:
        self._client: Client | None = None
        self._running: asyncio.Task[None] | None = None
        pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own faults in megabytes at a time
        encode(to_batch([Record("", 0, 0, False, 0, 0)]))  # Arrow's first call is slow
        gc.collect()
        gc.freeze()  # leaves the imports out of every later collection

    async def describe(self) -> dict[str, str | int]:
        return {
            "node": socket.gethostname(),
            "node_id": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "open_files": _raise_file_limit(),
        }

    async def clocks_ns(self) -> tuple[int, int]:
        return monotonic_ns(), time_ns()

    async def prepare(self, orders: Orders, blocks: list[bytes | None]) -> None:
        if self._client is not None and self._running is None:
            await self._client.close()
        self._running = None
        gc.collect()
        _ask_for_short_slices()
        self._client = Client(orders)
        self._client.supply(blocks)

    async def start(self, start_ns: int, offset_ns: int) -> None:
        client = self._prepared()
        client.offset_ns = offset_ns
        self._running = asyncio.create_task(client.run(start_ns))
        self._sweeping = asyncio.create_task(_collect_garbage(self._running))

    async def exchange(
        self, blocks: list[bytes | None], offset_ns: int, halt: bool
    ) -> tuple[Tally, list[Batch]]:
        """Take more of the plan, renew the lease, and hand over the new records."""
        client = self._prepared()
        client.offset_ns = offset_ns
        client.supply(blocks)
        if self._running is not None:
            if halt:
                client.halt()
                await asyncio.wait([self._running], timeout=0.5)
            if self._running.done():
                self._running.result()  # a bug in the client becomes the driver's error
        return client.report()

    def _prepared(self) -> Client:
        if self._client is None:
            raise RuntimeError("the client has no orders")
        return self._client


async def _collect_garbage(running: asyncio.Task[None]) -> None:
    """Little and often, where Python would stop the loop for tens of milliseconds now and then.

    The client makes no reference cycles that last, so older objects are left alone unless they
    pile up after all.
    """
    gc.disable()
    most_blocks = sys.getallocatedblocks() + _SPARE_BLOCKS
    for turn in count():
        await asyncio.sleep(0.02)
        if running.done():
            break
        gc.collect(0)
        if turn % 500 == 0 and sys.getallocatedblocks() > most_blocks:
            gc.collect()
            most_blocks = sys.getallocatedblocks() + _SPARE_BLOCKS
    gc.enable()


def _ask_for_short_slices() -> None:
    """Linux 6.12 and later wake a thread that asks for short time slices ahead of any other.

    It gets no more CPU for that, only sooner. Older kernels ignore the request.
    """
    if sys.platform == "linux" and (call := _SCHED_SETATTR.get(platform.machine())):
        nice = os.getpriority(os.PRIO_PROCESS, 0)
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, nice, 0, _SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(call, 0, attributes, 0)


def _raise_file_limit() -> int:
    """Raise the open-file limit as far as we may, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_FILES if hard == resource.RLIM_INFINITY else hard
    for limit in (most, 10240):  # macOS refuses much more, whatever its hard limit says
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            break
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
