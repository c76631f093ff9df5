"""The Ray actor around a client. It outlives a run, so that a sweep starts its clients once."""

import asyncio
import gc
import os
import socket
from time import monotonic_ns, time_ns

import pyarrow as pa
import ray

from workers.client import tuning
from workers.client.client import Client
from workers.client.counters import Counters
from workers.client.polling import ticker_for
from workers.client.recorder import Batch
from workers.model.assignment import Assignment
from workers.model.record import Record, encode, to_batch
from workers.transport import compiled
from workers.transport.build import BuildError


class ClientActor:
    _client: Client  # once it has been prepared

    def __init__(self) -> None:
        self._running: asyncio.Task[None] | None = None
        self._open_files = tuning.raise_file_limit()
        tuning.grow_file_table(self._open_files)
        pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own faults in megabytes at a time
        encode(to_batch([Record("", 0, 0, False, 0, 0)]))  # Arrow's first call is slow
        self._not_compiled = None  # why this node has no compiled transport
        try:
            compiled.library()
        except BuildError as error:
            self._not_compiled = str(error)
        gc.collect()
        gc.freeze()  # leaves the imports out of every later collection

    async def describe(self) -> dict[str, str | int | None]:
        return {
            "not_compiled": self._not_compiled,
            "node": socket.gethostname(),
            "node_id": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "open_files": self._open_files,
            "cores": tuning.cores(),
        }

    async def clocks_ns(self) -> tuple[int, int]:
        return monotonic_ns(), time_ns()

    async def prepare(self, assignment: Assignment, blocks: list[bytes | None]) -> None:
        if hasattr(self, "_client") and self._running is None:
            await self._client.close()
        self._running = None
        gc.collect()
        tuning.ask_for_short_slices()
        self._client = Client(assignment, ticker_for(compiled=assignment.compiled))
        self._client.supply(blocks)

    async def start(self, start_ns: int, offset_ns: int) -> None:
        self._client.offset_ns = offset_ns
        self._running = asyncio.create_task(self._client.run(start_ns))
        self._sweeping = asyncio.create_task(tuning.collect_garbage(self._running))

    async def exchange(
        self, blocks: list[bytes | None], offset_ns: int, halt: bool
    ) -> tuple[Counters, list[Batch]]:
        """Take more of the plan, renew the lease, and hand over the new records."""
        client = self._client
        client.offset_ns = offset_ns
        client.supply(blocks)
        if self._running is not None:
            if halt:
                client.halt()
                await asyncio.wait([self._running], timeout=0.5)
            if self._running.done():
                self._running.result()  # a bug in the client becomes the driver's error
        return client.report()
