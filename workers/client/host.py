"""Runs one client after another, and answers its collector's calls."""

import asyncio
from collections.abc import Callable

from workers.client.client import Client
from workers.client.counters import Counters
from workers.client.recorder import Batch
from workers.client.timers import Timers
from workers.model.assignment import Assignment


class ClientHost:
    def __init__(self, new_timers: Callable[[Assignment], Timers]) -> None:
        self._new_timers = new_timers
        self._client: Client | None = None
        self._running: asyncio.Task[None] | None = None

    async def prepare(self, assignment: Assignment, blocks: list[bytes | None]) -> None:
        if self._client is not None and self._running is None:
            await self._client.close()
        self._running = None
        self._client = Client(assignment, self._new_timers(assignment))
        self._client.supply(blocks)

    async def prime(self, offset_ns: int) -> None:
        assert self._client is not None
        self._client.offset_ns = offset_ns
        self._client.prime()

    async def start(self, start_ns: int, offset_ns: int) -> None:
        assert self._client is not None
        self._client.offset_ns = offset_ns
        self._running = asyncio.create_task(self._client.run(start_ns))

    async def exchange(
        self, blocks: list[bytes | None], offset_ns: int, halt: bool, keys: dict[str, str]
    ) -> tuple[Counters, list[Batch]]:
        """Take more of the plan, renew the lease and the keys, and hand over the new records."""
        client = self._client
        assert client is not None
        client.offset_ns = offset_ns
        client.supply(blocks)
        client.renew(keys)
        if self._running is not None:
            if halt:
                client.halt()
                await asyncio.wait([self._running], timeout=0.5)
            if self._running.done():
                self._running.result()  # a bug in the client becomes the driver's error
        return client.report()
