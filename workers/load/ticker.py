"""The client's heartbeat: it drains the sockets, wakes sleepers on time and runs chores between.

Sends come first. The event loop's timers are good to a millisecond, so the last stretch before a
send is slept out precisely. Reads, and then chores, which are mostly decoding, are done in slices
that end when a send is due.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from time import monotonic_ns

from workers.wire.receiver import Receiver

_PERIOD_NS = 1_000_000
_NEAR_NS = 1.2 * _PERIOD_NS  # too soon for the event loop's timer
_TURNS_TO_SEND = 2  # of the event loop: one for the pacer, and one for the request that it starts
_SLICE_NS = 500_000
_PATIENCE_NS = 1_000_000  # how long a run of sends may keep reads waiting
_LULL_PATIENCE_NS = 20_000_000
_CHORES_BEHIND_NS = 250_000_000
_LATE_NS = 3_000_000  # a gap between ticks that the period and one slice do not explain
_STALL_NS = 50_000_000


class Ticker:
    def __init__(self, receiver: Receiver) -> None:
        self.stalls = 0
        self.stalled_ns = 0
        self.longest_gap_ns = 0
        self.connecting = 0  # connections being opened, which need the event loop to be awake
        self.receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._sleepers: list[tuple[int, int, asyncio.Future[None]]] = []
        self._chores: list[tuple[int, int, Callable[[], None]]] = []
        self._order = count()
        self._turns_to_give, self._busy = 0, False
        self._ticked_ns, self._lag_ns = monotonic_ns(), 0
        self._sending_since_ns: int | None = None  # while sends keep the work waiting
        self._handle: asyncio.Handle = self._loop.call_soon(self._tick)

    def stop(self) -> None:
        self._handle.cancel()
        self._chores.clear()

    async def until(self, when_ns: int) -> None:
        if when_ns > monotonic_ns():
            woken = self._loop.create_future()
            heappush(self._sleepers, (when_ns, next(self._order), woken))
            await woken

    def chore(self, when_ns: int, chore: Callable[[], None]) -> None:
        heappush(self._chores, (when_ns, next(self._order), chore))

    def long_chore(self, when_ns: int, chore: Callable[[], None]) -> None:
        """One that outlasts a slice, and so waits a little for a moment with no send near."""
        self.chore(when_ns, partial(self._in_a_lull, when_ns + _LULL_PATIENCE_NS, chore))

    def _in_a_lull(self, latest_ns: int, chore: Callable[[], None]) -> None:
        lull = not self._turns_to_give and self._until_next_sleeper_ns() > _LATE_NS
        if lull or monotonic_ns() > latest_ns:
            chore()
        else:
            self.chore(monotonic_ns() + _PERIOD_NS, partial(self._in_a_lull, latest_ns, chore))

    def lag_so_far_ns(self) -> int:
        """The sum of all the lateness of the event loop."""
        return self._lag_ns + max(0, monotonic_ns() - self._ticked_ns - _LATE_NS)

    def _tick(self) -> None:
        try:
            self._lag_ns, self._ticked_ns = self.lag_so_far_ns(), monotonic_ns()
            if not self._busy and not self._turns_to_give:
                self._sleep_until_near_sleeper()
            if self._wake_sleepers():
                self._turns_to_give = _TURNS_TO_SEND
            self._sending_since_ns = self._sending_since_ns or monotonic_ns()
            if self._turns_to_give and monotonic_ns() - self._sending_since_ns < _PATIENCE_NS:
                self._turns_to_give -= 1
            else:
                self._sending_since_ns = None
                self._busy = self._work()
        finally:
            if self._busy or self._turns_to_give or self._until_next_sleeper_ns() < _NEAR_NS:
                self._handle = self._loop.call_soon(self._tick)
            else:
                self._handle = self._loop.call_later(_PERIOD_NS / 1e9, self._tick)

    def _until_next_sleeper_ns(self) -> float:
        return self._sleepers[0][0] - monotonic_ns() if self._sleepers else float("inf")

    def _sleep_until_near_sleeper(self) -> None:
        if 0 < (wait_ns := self._until_next_sleeper_ns()) < _NEAR_NS:
            time.sleep((min(wait_ns, 50_000) if self.connecting else wait_ns) / 1e9)

    def _wake_sleepers(self) -> bool:
        woke = False
        while self._until_next_sleeper_ns() <= 0:
            woken = heappop(self._sleepers)[2]
            if not woken.done():
                woken.set_result(None)
                woke = True
        return woke

    def _note_wait(self, gap_ns: int) -> None:
        """The sockets have waited this long between two passes."""
        if gap_ns > _LATE_NS:
            self.longest_gap_ns = max(self.longest_gap_ns, gap_ns)
        if gap_ns > _STALL_NS:
            self.stalls += 1
            self.stalled_ns += gap_ns

    def _work(self) -> bool:
        """One slice. Returns whether there is more to do."""
        receiver, chores = self.receiver, self._chores
        now_ns = monotonic_ns()
        end_ns = now_ns + min(_SLICE_NS, self._until_next_sleeper_ns())
        if receiver.mid_pass:
            receiver.drain(end_ns)
        elif (gap_ns := now_ns - receiver.read_until_ns) >= 0.8 * _PERIOD_NS:
            self._note_wait(gap_ns)
            receiver.drain(end_ns)
        # Chores far behind run whatever the cost: the lag then shows, where a backlog would hide.
        while chores and chores[0][0] <= now_ns:
            if monotonic_ns() > end_ns and chores[0][0] > now_ns - _CHORES_BEHIND_NS:
                return True
            heappop(chores)[2]()
        return receiver.mid_pass
