"""The ticker of the Python transport, which has to do the reading too.

While chunks are frequent the sockets are polled each millisecond. While they are sparse the client
sleeps until one arrives, which costs far less. It must then still know how late it read. So it asks
the kernel how long it waited for a core, and keeps a slow heartbeat to notice any other pause.

The event loop's timers are good to a millisecond, so the last stretch before a send is slept out.
"""

import time
from time import monotonic_ns, process_time_ns
from typing import NamedTuple

from workers.client.ticker import IDLE_HEARTBEAT_NS, LATE_NS, PERIOD_NS, AlarmTicker, Ticker
from workers.client.tuning import SchedulerWait
from workers.transport.compiled import CompiledReader
from workers.transport.receiver import Receiver

_NEAR_NS = 1.2 * PERIOD_NS  # too soon for the event loop's timer
_SPARSE_NS = 5_000_000  # between reads
_HEARTBEAT_NS = 10_000_000


class _IdleWait(NamedTuple):
    until_ns: int
    held_up_ns: int  # at its start: all the time spent waiting for a core, or on other work
    idle: bool  # no request was open


class PollingTicker(Ticker):
    reader: Receiver
    reads_at_once, least_pause_ns = 64, 200_000_000

    def __init__(self, reader: Receiver) -> None:
        super().__init__(reader)
        self._scheduler = SchedulerWait()
        self._heard_ns = (0, 0)  # the last two passes that read anything
        self._listening = False  # the event loop watches the sockets for us
        self._idle_wait: _IdleWait | None = None

    def stop(self) -> None:
        self._end_idle_wait()
        self._listen(False)
        self._scheduler.close()
        super().stop()

    def wake_by(self, by_ns: int) -> None:
        if self._idle_wait is not None:
            self._end_idle_wait()
            self._handle.cancel()
            self._handle = self._loop.call_soon(self._tick)

    def _on_waking(self) -> None:
        self._end_idle_wait()
        wait_ns = self._next_sleeper_ns() - monotonic_ns()
        if not self._busy and not self._turns_to_give and 0 < wait_ns < _NEAR_NS:
            wait_ns = min(wait_ns, 50_000) if self.connecting else wait_ns
            self._rest_until(monotonic_ns() + wait_ns)
            self._ticked_ns += wait_ns
            time.sleep(wait_ns / 1e9)

    def _plan_next_tick(self) -> None:
        now_ns = monotonic_ns()
        if self.reader.heard_ns != self._heard_ns[1]:
            self._heard_ns = self._heard_ns[1], self.reader.heard_ns
        if self._busy or self._turns_to_give or self._next_sleeper_ns() - now_ns < _NEAR_NS:
            self._listen(False)
            self._handle = self._loop.call_soon(self._tick)
            return
        rest_ns = self._idle_wait_ns(now_ns)
        self._listen(rest_ns > PERIOD_NS)
        if self._listening:
            self._idle_wait = _IdleWait(
                now_ns + rest_ns, self._held_up_ns(), idle=not self.requests
            )
        self._rest_until(now_ns + rest_ns)
        self._handle = self._loop.call_later(rest_ns / 1e9, self._tick)

    def _idle_wait_ns(self, now_ns: int) -> int:
        sparse = now_ns - self._heard_ns[0] > _SPARSE_NS and self._scheduler.known
        if self.connecting or self.reader.fd is None or (self.requests and not sparse):
            return PERIOD_NS
        needed_ns = min(self._next_sleeper_ns() - LATE_NS, self._next_call_ns())
        beat_ns = _HEARTBEAT_NS if self.requests else IDLE_HEARTBEAT_NS
        return max(PERIOD_NS, min(beat_ns, needed_ns - now_ns))

    def _listen(self, wanted: bool) -> None:
        if wanted != self._listening and (fd := self.reader.fd) is not None:
            self._listening = wanted
            if wanted:
                self._loop.add_reader(fd, self._on_readable)
            else:
                self._loop.remove_reader(fd)

    def _on_readable(self) -> None:
        self._handle.cancel()
        self._tick()

    def _held_up_ns(self) -> int:
        return self._scheduler.total_ns() + process_time_ns()

    def _end_idle_wait(self) -> None:
        """Work out how long before now a read may have been waiting for us."""
        wait, self._idle_wait, now_ns = self._idle_wait, None, monotonic_ns()
        if wait is not None:
            held_up_ns = 0 if wait.idle else self._held_up_ns() - wait.held_up_ns
            self._ticked_ns = self._busy_from_ns = min(wait.until_ns, now_ns - held_up_ns)
            on_time = (
                wait.idle or now_ns - wait.until_ns < LATE_NS
            )  # if not, the process was paused
            self.reader.woken(self._ticked_ns if on_time else 0)


def ticker_for(*, compiled: bool, chains: bool = False) -> Ticker:
    """Timers in real time, over a new transport of either kind."""
    return AlarmTicker(CompiledReader(chains=chains)) if compiled else PollingTicker(Receiver())
