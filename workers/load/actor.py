"""The Ray actor around a client. It outlives a run, so that a sweep starts its clients once."""

import asyncio
import gc
import os
import socket
from time import monotonic_ns, time_ns

import pyarrow as pa
import ray

from workers.load import tuning
from workers.load.client import Client
from workers.load.recorder import Batch
from workers.load.tally import Tally
from workers.orders import Orders
from workers.records import Record, encode, to_batch


class ClientActor:
    def __init__(self) -> None:
        self._client: Client | None = None
        self._running: asyncio.Task[None] | None = None
        self._open_files = tuning.raise_file_limit()
        tuning.grow_file_table(self._open_files)
        pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own faults in megabytes at a time
        encode(to_batch([Record("", 0, 0, False, 0, 0)]))  # Arrow's first call is slow
        gc.collect()
        gc.freeze()  # leaves the imports out of every later collection

    async def describe(self) -> dict[str, str | int]:
        return {
            "node": socket.gethostname(),
            "node_id": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "open_files": self._open_files,
        }

    async def clocks_ns(self) -> tuple[int, int]:
        return monotonic_ns(), time_ns()

    async def prepare(self, orders: Orders, blocks: list[bytes | None]) -> None:
        if self._client is not None and self._running is None:
            await self._client.close()
        self._running = None
        gc.collect()
        tuning.ask_for_short_slices()
        self._client = Client(orders)
        self._client.supply(blocks)

    async def start(self, start_ns: int, offset_ns: int) -> None:
        client = self._prepared()
        client.offset_ns = offset_ns
        self._running = asyncio.create_task(client.run(start_ns))
        self._sweeping = asyncio.create_task(tuning.collect_garbage(self._running))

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
