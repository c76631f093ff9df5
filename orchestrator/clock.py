"""The driver's clock: the wall clock as it was at start-up, advancing steadily from there."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from time import monotonic_ns, sleep
from typing import TypeVar

from workers.transport.clock import wall_minus_monotonic_ns
from workers.transport.fetch import in_thread

T = TypeVar("T")
# Work that goes on beside a run. It yields each time that it waits for, and is closed to end it.
SideTask = Generator[int, None, None]
StopTask = Callable[[float | None], None]  # given the most seconds to wait for the task to end

_ANCHOR_NS = wall_minus_monotonic_ns()


def now_ns() -> int:
    return monotonic_ns() + _ANCHOR_NS


class Clock:
    """How the driver tells the time and waits during a run. Virtual time has a subclass."""

    def now_ns(self) -> int:
        return now_ns()

    def wall_ahead_ns(self) -> int:
        """How far the wall clock has stepped since start-up."""
        return wall_minus_monotonic_ns() - _ANCHOR_NS

    def sleep_until(self, when_ns: int, woken: Callable[[], bool] = bool) -> None:
        while (left_ns := when_ns - now_ns()) > 0 and not woken():
            sleep(min(0.1, left_ns / 1e9))

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        return in_thread(work)

    def start(self, task: SideTask) -> StopTask:
        """It has a thread of its own, so that a slow one delays no other."""
        over = threading.Event()

        def work() -> None:
            with closing(task):
                for when_ns in task:
                    if over.wait((when_ns - now_ns()) / 1e9):
                        return

        def stop(wait_s: float | None) -> None:
            over.set()
            thread.join(wait_s)

        (thread := threading.Thread(target=work, daemon=True)).start()
        return stop
