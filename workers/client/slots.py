"""A client's share of the concurrency: the slots of a closed loop, or the cap on an open one."""

import asyncio
from collections import deque
from collections.abc import Callable

from workers.client.timers import Timers


def share(total: int, client: int, clients: int) -> int:
    """Slot s belongs to client s mod N, so the shares add up to the total."""
    return (total - client + clients - 1) // clients


class Slots:
    def __init__(self, timers: Timers, size: Callable[[], tuple[int, int | None]]) -> None:
        """`size` gives the number of slots now, and the next time at which that may change."""
        self._timers, self._size_now = timers, size
        self.size = self._busy = 0
        self._freed_ns: deque[int] = deque()
        self._changed = asyncio.Event()
        self._resize()
        self.added_ns = 0  # when their number last rose

    async def take(self) -> int | None:
        """Wait for a slot. Returns when it came free, or None if it has not been used before."""
        while self._busy >= self.size:
            self._freed_ns.clear()
            self._changed.clear()
            await self._changed.wait()
        self._busy += 1
        return self._freed_ns.popleft() if self._freed_ns else None

    def _resize(self) -> None:
        before, (self.size, next_ns) = self.size, self._size_now()
        if self.size > before:
            self.added_ns = self._timers.now_ns()
            self._changed.set()
        if next_ns is not None:
            self._timers.call_at(next_ns, self._resize)

    def give_back(self, freed_ns: int) -> None:
        self._busy -= 1
        if self._busy + len(self._freed_ns) < self.size:
            self._freed_ns.append(min(freed_ns, self._timers.now_ns()))
            self._changed.set()
