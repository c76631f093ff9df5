"""A client's timers in real time, and the account of how late they run.

Each tick wakes the coroutines whose sends are due, and then decodes reads and runs the calls that
were put off. Sends come first, so that work is done in slices that end when a send is due. How the
client rests between ticks depends on the transport: see `AlarmTicker`, and polling.py.

A busy period runs from when the client should have woken until it has caught up. Whether it had the
CPU during its long ones tells a client with too much work from one with too little of a core.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from time import monotonic_ns, process_time_ns, thread_time_ns

from workers.client.timers import Timers
from workers.transport.compiled import CompiledReader
from workers.transport.receiver import Receiver

PERIOD_NS = 1_000_000
LATE_NS = 3_000_000  # a longer gap between ticks means that we were delayed
NEVER_NS = 2**62
_TURNS_TO_SEND = 2  # of the event loop: one for the pacer, and one for the request that it starts
_SLICE_NS = 500_000
_PATIENCE_NS = 1_000_000  # how long sends in a row may keep reads waiting
_LULL_PATIENCE_NS = 20_000_000
_CALLS_BEHIND_NS = 250_000_000
_STALL_NS = 50_000_000
IDLE_HEARTBEAT_NS = 250_000_000  # with no request open
_BEAT_NS, _LEAD_NS = 25_000_000, 15_000_000


class Ticker(Timers):
    def __init__(self, reader: CompiledReader | Receiver) -> None:
        super().__init__(reader)
        self.reader = reader
        self.connecting = 0  # connections being opened, which need the event loop to be awake
        self._loop = asyncio.get_running_loop()
        self._sleepers: list[tuple[int, int, asyncio.Future[None]]] = []
        self._calls: list[tuple[int, int, Callable[[], None]]] = []
        self._order = count()
        self._turns_to_give, self._busy = 0, False
        self._ticked_ns, self._lag_ns = monotonic_ns(), 0
        self._sending_since_ns: int | None = None  # while sends keep the work waiting
        self._busy_from_ns, self._rested_cpu_ns = monotonic_ns(), thread_time_ns()
        self._handle: asyncio.Handle = self._loop.call_soon(self._tick)

    @abstractmethod
    def wake_by(self, by_ns: int) -> None:
        """End any rest by this time."""

    @abstractmethod
    def _on_waking(self) -> None:
        """Begins each tick."""

    @abstractmethod
    def _plan_next_tick(self) -> None:
        """Ends each tick."""

    def set_connecting(self, change: int) -> None:
        self.connecting += change
        self.wake_by(monotonic_ns() + PERIOD_NS)

    def stop(self) -> None:
        self._handle.cancel()
        self._calls.clear()
        for _ in range(2):  # the first call may only finish an earlier pass over the sockets
            self.reader.catch_up(NEVER_NS)
        self._rest_until(monotonic_ns())

    async def until(self, when_ns: int) -> None:
        if when_ns > monotonic_ns():
            woken = self._loop.create_future()
            heappush(self._sleepers, (when_ns, next(self._order), woken))
            self.wake_by(when_ns)
            await woken

    def call_at(self, when_ns: int, work: Callable[[], None]) -> None:
        heappush(self._calls, (when_ns, next(self._order), work))
        self.wake_by(when_ns)

    def call_in_a_lull(self, when_ns: int, work: Callable[[], None]) -> None:
        self.call_at(when_ns, partial(self._in_a_lull, when_ns + _LULL_PATIENCE_NS, work))

    def _in_a_lull(self, latest_ns: int, work: Callable[[], None]) -> None:
        lull = not self._turns_to_give and self._next_sleeper_ns() - monotonic_ns() > LATE_NS
        if lull or monotonic_ns() > latest_ns:
            work()
        else:
            self.call_at(monotonic_ns() + PERIOD_NS, partial(self._in_a_lull, latest_ns, work))

    def lag_so_far_ns(self) -> int:
        return self._lag_ns + max(0, monotonic_ns() - self._ticked_ns - LATE_NS)

    def busy_for_ns(self) -> int:
        return max(0, monotonic_ns() - self._busy_from_ns)

    def cpu_ns(self) -> int:
        return process_time_ns()

    def _tick(self) -> None:
        try:
            self._on_waking()
            self.counters.clock_steps = self.reader.clock.steps
            now_ns = monotonic_ns()
            if (gap_ns := now_ns - self._ticked_ns) > LATE_NS:
                self._note_gap(gap_ns)
            self._ticked_ns = now_ns
            while self._sleepers and self._sleepers[0][0] <= now_ns:
                if not (woken := heappop(self._sleepers)[2]).done():
                    woken.set_result(None)
                    self._turns_to_give = _TURNS_TO_SEND
            self._sending_since_ns = self._sending_since_ns or now_ns
            if self._turns_to_give and now_ns - self._sending_since_ns < _PATIENCE_NS:
                self._turns_to_give -= 1
            else:
                self._sending_since_ns = None
                self._busy = self._work(now_ns)
        finally:
            self._plan_next_tick()

    def _work(self, now_ns: int) -> bool:
        """One slice. Returns whether there is more to do."""
        calls, end_ns = self._calls, min(now_ns + _SLICE_NS, self._next_sleeper_ns())
        more = self.reader.catch_up(end_ns)
        # A call that is 250 ms late runs even if it delays a send. We report send lag, but would
        # not see a backlog.
        while calls and calls[0][0] <= now_ns:
            if monotonic_ns() > end_ns and calls[0][0] > now_ns - _CALLS_BEHIND_NS:
                return True
            heappop(calls)[2]()
        return more

    def _rest_until(self, wake_ns: int) -> None:
        """End a busy period."""
        busy_ns, cpu_ns = monotonic_ns() - self._busy_from_ns, thread_time_ns()
        if busy_ns > LATE_NS:
            ours_ns = cpu_ns - self._rested_cpu_ns + self._reading_cpu_ns(busy_ns)
            self.counters.behind_ns += busy_ns
            self.counters.behind_cpu_ns += min(busy_ns, ours_ns)
        self._busy_from_ns, self._rested_cpu_ns = wake_ns, cpu_ns

    def _reading_cpu_ns(self, busy_ns: int) -> int:
        """The CPU time that the reading thread used in a busy period of this length."""
        return 0

    def _next_sleeper_ns(self) -> int:
        return self._sleepers[0][0] if self._sleepers else NEVER_NS

    def _next_call_ns(self) -> int:
        return self._calls[0][0] if self._calls else NEVER_NS

    def _note_gap(self, gap_ns: int) -> None:
        self._lag_ns += gap_ns - LATE_NS
        self.counters.longest_gap_ns = max(self.counters.longest_gap_ns, gap_ns)
        if gap_ns > _STALL_NS:
            self.counters.stalls += 1
            self.counters.stalled_ns += gap_ns


class AlarmTicker(Ticker):
    """The compiled transport reads and sends by itself, so this one rests until its alarm goes off.

    Python that has just woken runs several times slower, until the CPU's caches have filled. So all
    that can wait is done together, every 25 ms.
    """

    reader: CompiledReader
    reads_at_once, least_pause_ns = 256, 1_500_000_000

    def __init__(self, reader: CompiledReader) -> None:
        super().__init__(reader)
        self._wake_ns: int | None = None  # while it rests
        self._reader_cpu = monotonic_ns(), reader.cpu_ns()
        self._loop.add_reader(reader.alarm_fd, self._on_alarm)

    def stop(self) -> None:
        self._loop.remove_reader(self.reader.alarm_fd)
        self._on_waking()
        super().stop()

    def wake_by(self, by_ns: int) -> None:
        if self._wake_ns is not None and by_ns < self._wake_ns:
            self._set_alarm(max(by_ns, monotonic_ns()))

    def soon_after(self, when_ns: int) -> int:
        return when_ns + -when_ns % _BEAT_NS

    def ahead_of(self, due_ns: int) -> int:
        return (due_ns - _LEAD_NS) // _BEAT_NS * _BEAT_NS

    def set_connecting(self, change: int) -> None:
        self.connecting += change
        if self._wake_ns is not None and self._wake_ns > (now_ns := monotonic_ns()):
            self._set_alarm(max(now_ns, self._needed_ns(now_ns)))

    def _needed_ns(self, now_ns: int) -> int:
        beat_ns = self.soon_after(now_ns + 1) if self.requests else now_ns + IDLE_HEARTBEAT_NS
        beat_ns = now_ns + 2 * PERIOD_NS if self.connecting else beat_ns
        return min(beat_ns, self._next_sleeper_ns(), self._next_call_ns())

    def _set_alarm(self, wake_ns: int) -> None:
        self._wake_ns = self._ticked_ns = self._busy_from_ns = wake_ns
        self.reader.set_alarm(wake_ns)

    def _on_alarm(self) -> None:
        if self._wake_ns is not None:
            self._tick()

    def _on_waking(self) -> None:
        if self._wake_ns is not None:
            needed_ns = min(self._wake_ns, self.reader.urgent_since_ns or monotonic_ns())
            self._wake_ns, self._ticked_ns, self._busy_from_ns = None, needed_ns, needed_ns

    def _plan_next_tick(self) -> None:
        wake_ns = self._needed_ns(now_ns := monotonic_ns())
        if self._busy or wake_ns <= now_ns or self._sending_since_ns:
            self._handle = self._loop.call_soon(self._tick)
        else:
            self._turns_to_give = 0
            self._rest_until(wake_ns)
            self._set_alarm(wake_ns)

    def _reading_cpu_ns(self, busy_ns: int) -> int:
        (since_ns, before_ns), now = self._reader_cpu, (monotonic_ns(), self.reader.cpu_ns())
        self._reader_cpu = now
        return busy_ns * (now[1] - before_ns) // (now[0] - since_ns)
