"""A closed loop's next requests, prepared while there is time.

A batching engine ends many streams in one step. If each successor were built only then, they would
reach the server spread over several of its steps, and it would batch them differently.
"""

from collections import deque
from collections.abc import Callable

from workers.client.steps import PreparedStep
from workers.client.supply import Supply
from workers.client.timers import Timers
from workers.model.session import Session
from workers.model.start import JOINED

_MOST_BYTES = 32 << 20
_AFTER_NS = 15_000_000  # by when the streams that ended with this one have been sent again
_SLICE_NS = 300_000


class Successors:
    """They are the first sessions of the supply, in its order, and each has a single step."""

    def __init__(
        self, supply: Supply, timers: Timers, prepare: Callable[[Session], PreparedStep]
    ) -> None:
        self._supply, self._timers, self._prepare = supply, timers, prepare
        self._ready: deque[PreparedStep] = deque()
        self._bytes = self._wanted = 0
        self._refilling = False

    def take(self, session: Session, wanted: int) -> PreparedStep | None:
        """Call this for each session as it leaves the supply. Later, `wanted` more are prepared."""
        self._wanted = wanted
        if not self._refilling:
            self._refilling = True
            when_ns = self._timers.soon_after(self._timers.now_ns() + _AFTER_NS)
            self._timers.call_at(when_ns, self._refill)
        if not self._ready:
            return None
        prepared = self._ready.popleft()
        assert prepared.progress.session is session
        self._bytes -= len(prepared.message)
        return prepared

    def forget(self) -> None:
        self._ready.clear()
        self._bytes = 0

    def _refill(self) -> None:
        now_ns = self._timers.now_ns
        until_ns = now_ns() + _SLICE_NS
        while len(self._ready) < self._wanted and self._bytes < _MOST_BYTES:
            session = self._supply.peek(len(self._ready))
            if session is None or not _is_one_request(session):
                break
            if now_ns() > until_ns:
                self._timers.call_at(now_ns(), self._refill)
                return
            self._ready.append(prepared := self._prepare(session))
            self._bytes += len(prepared.message)
        self._refilling = False


def _is_one_request(session: Session) -> bool:
    waits_for_a_slot = session.due_ns is None and session.number < JOINED
    return waits_for_a_slot and len(session.steps) == 1 and not session.steps[0].pause_s
