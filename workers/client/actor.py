"""The Ray actor around a client. It outlives a run, so that a sweep starts its clients once."""

import asyncio
import gc
import os
import socket
from time import monotonic_ns, time_ns

import pyarrow as pa
import ray

from workers.client import tuning
from workers.client.host import ClientHost
from workers.client.polling import ticker_for
from workers.client.ticker import Ticker
from workers.model.assignment import Assignment
from workers.model.record import Record, encode, to_batch
from workers.transport import compiled
from workers.transport.build import BuildError


class ClientActor(ClientHost):
    def __init__(self) -> None:
        super().__init__(_new_ticker)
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

    async def start(self, start_ns: int, offset_ns: int) -> None:
        await super().start(start_ns, offset_ns)
        client, running = self._client, self._running
        assert client is not None and running is not None
        self._sweeping = asyncio.create_task(tuning.collect_garbage(running, client.open_requests))


def _new_ticker(assignment: Assignment) -> Ticker:
    gc.collect()
    tuning.ask_for_short_slices()
    chains = any(sender.chain for sender in assignment.senders)
    return ticker_for(compiled=assignment.compiled, chains=chains)
