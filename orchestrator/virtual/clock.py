"""A clock that jumps to the next thing that is due, and the event loop that it drives.

The driver's code is not a coroutine. Wherever it sleeps or calls a client, the loop runs meanwhile.
Work takes no time, so nothing is ever late.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import Any, TypeVar

from orchestrator.clock import Clock, SideTask, StopTask
from workers.client.timers import Timers
from workers.transport.interface import Transport

T = TypeVar("T")


class VirtualLoop(asyncio.BaseEventLoop):
    """It is its own selector: where a real loop would wait for sockets, this one moves the time on."""

    _ready: Any  # the callbacks that asyncio is about to run

    def __init__(self) -> None:
        super().__init__()
        self.now_ns = 10**9  # not 0, which a client takes for "not yet"
        self._selector, self._order = self, count()
        self._due: list[tuple[int, int, Callable[[], object]]] = []

    def time(self) -> float:
        return self.now_ns / 1e9

    def at(self, when_ns: int, work: Callable[[], object]) -> None:
        """Cheaper than asyncio's timers, and exact to the nanosecond."""
        heappush(self._due, (when_ns, next(self._order), work))

    def select(self, timeout_s: float | None) -> tuple[()]:
        if timeout_s == 0:
            return ()
        due, until_ns = self._due, self.now_ns + math.ceil((timeout_s or 0) * 1e9)
        while not self._ready:
            if timeout_s is not None and (not due or due[0][0] > until_ns):
                self.now_ns = until_ns
                break
            when_ns, _, work = heappop(due)
            self.now_ns = max(self.now_ns, when_ns)
            work()
        return ()

    def _process_events(self, _: object) -> None:
        """There are no sockets."""

    def _write_to_self(self) -> None:
        """No other thread needs to wake it."""


class VirtualClock(Clock):
    """The driver's clock, which reads `start_ns` at first."""

    def __init__(self, loop: VirtualLoop, start_ns: int) -> None:
        self._loop, self.offset_ns = loop, start_ns - loop.now_ns

    def now_ns(self) -> int:
        return self._loop.now_ns + self.offset_ns

    def wall_ahead_ns(self) -> int:
        return 0

    def sleep_until(self, when_ns: int, woken: Callable[[], bool] = bool) -> None:
        loop = self._loop
        loop.at(when_ns - self.offset_ns, partial(loop.call_soon, loop.stop))
        loop.run_forever()

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        (result := Future[T]()).set_result(work())
        return result

    def start(self, task: SideTask) -> StopTask:
        def go_on() -> None:
            if (when_ns := next(task, None)) is not None:
                self._loop.at(when_ns - self.offset_ns, go_on)

        go_on()
        return lambda _: task.close()


class VirtualTimers(Timers):
    # No send can be held up, so a stream is decoded and records are sealed in the largest batches.
    reads_at_once, least_pause_ns = 1 << 20, 60 * 10**9
    most_pause_ns = hand_over_ns = 60 * 10**9

    def __init__(self, loop: VirtualLoop, transport: Transport) -> None:
        super().__init__(transport)
        self._loop, self._stopped = loop, False

    async def until(self, when_ns: int) -> None:
        if when_ns > self._loop.now_ns:
            woken = self._loop.create_future()
            self._loop.at(when_ns, partial(_wake, woken))
            await woken

    def call_at(self, when_ns: int, work: Callable[[], None]) -> None:
        self._loop.at(when_ns, lambda: None if self._stopped else work())

    def stop(self) -> None:
        self._stopped = True


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.cancelled():
        sleeper.set_result(None)
