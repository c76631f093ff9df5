"""A client's share of the concurrency: the slots of a closed loop, or the cap on an open one."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from time import monotonic_ns

_RECHECK_S = 0.005


def share(total: int, client: int, clients: int) -> int:
    """Slot s belongs to client s mod N, so the shares add up to the total."""
    return (total - client + clients - 1) // clients


class Slots:
    def __init__(self, limit: Callable[[], float], *, changing: bool) -> None:
        self.added_ns = 0  # when the limit last rose
        self._limit = limit if changing else cache(limit)
        self._recheck_s = _RECHECK_S if changing else None
        self._size, self._busy = self._limit(), 0
        self._freed_ns: deque[int] = deque()
        self._changed = asyncio.Event()

    async def take(self) -> int | None:
        """Wait for a slot. Returns when it came free, or None if it has not been used before."""
        while self._busy >= self._resize():
            self._freed_ns.clear()
            self._changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._recheck_s):
                    await self._changed.wait()
        self._busy += 1
        return self._freed_ns.popleft() if self._freed_ns else None

    def _resize(self) -> float:
        before, self._size = self._size, self._limit()
        if self._size > before:
            self.added_ns = monotonic_ns()
        return self._size

    def give_back(self, freed_ns: int) -> None:
        self._busy -= 1
        if self._busy + len(self._freed_ns) < self._limit():
            self._freed_ns.append(min(freed_ns, monotonic_ns()))
            self._changed.set()
