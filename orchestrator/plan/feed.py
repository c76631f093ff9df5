"""Supplies one client with its part of the plan: in bounded blocks, and well ahead."""

from collections import deque
from time import monotonic

import msgspec

from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size
from workers.model.session import Session

_AHEAD_S = 10
_BLOCK_SESSIONS = 64  # a client decodes a block at a time, on its loop
_SESSIONS_IN_REACH = 1 << 16  # one block for each client must fit in the plan's cached frames
_BLOCK_BYTES = 1 << 17
_MOST_BYTES = 64 << 20
_MOST_SESSIONS = 100_000
_FIRST_SESSIONS = 10_000  # for a closed loop, whose pace is not yet known


class Feed:
    def __init__(self, plan: Plan, size: Size | None, client: int, clients: int) -> None:
        self._plan = plan
        self._block_sessions = min(_BLOCK_SESSIONS, max(4, _SESSIONS_IN_REACH // clients))
        self._numbers = plan.numbers(client, clients)
        # A closed loop's warm-up takes an unknown number of requests, so the client enforces the count.
        open_ended = size is None or (plan.closed_loop and plan.load.warmup > 0)
        self._end_index = size.end_index if size and not open_ended else None
        self._joined = iter(range(client, plan.start.sessions + plan.start.reserve, clients))
        self._slots = plan.peak / clients if plan.closed_loop else 0
        self._unread: deque[tuple[int, int]] = deque()  # by block: (sessions so far, bytes)
        self._given = self._unread_bytes = self._last_due_ns = 0
        self._ended = False

    def next_block(self, taken: int, elapsed_s: float) -> list[bytes | None]:
        """A block, if a client that has begun `taken` sessions needs one. None ends the plan."""
        while self._unread and self._unread[0][0] <= taken:
            self._unread_bytes -= self._unread.popleft()[1]
        if self._ended or not self._wants_more(taken, elapsed_s):
            return []
        block = self._block()
        return [block, None] if self._ended else [block]

    def _wants_more(self, taken: int, elapsed_s: float) -> bool:
        waiting = self._given - taken
        if self._unread_bytes >= _MOST_BYTES or waiting >= _MOST_SESSIONS:
            return False
        if not self._plan.closed_loop:
            return self._last_due_ns < (elapsed_s + _AHEAD_S) * 1e9
        expected = taken / elapsed_s * _AHEAD_S if elapsed_s > 0 else 0
        first = min(_FIRST_SESSIONS, 2000 * self._slots) / self._plan.mean_steps
        return waiting < max(expected, first / (1 + 9 * self._plan.has_pauses) + 2 * self._slots)

    def _block(self) -> bytes:
        encoded: list[msgspec.Raw] = []
        size = 0
        while len(encoded) < self._block_sessions and size < _BLOCK_BYTES:
            if (session := self._next()) is None:
                self._ended = True
                break
            encoded.append(data := msgspec.Raw(msgspec.msgpack.encode(session)))
            size += len(data)
            self._last_due_ns = session.due_ns or 0
        self._given += len(encoded)
        self._unread.append((self._given, size))
        self._unread_bytes += size
        return msgspec.msgpack.encode(encoded)

    def _next(self) -> Session | None:
        plan = self._plan
        if (place := next(self._joined, None)) is not None:
            return plan.joined(place)
        session = plan.session(next(self._numbers))
        if plan.start.cooldown_s and plan.stop_s:
            return (
                session
                if (session.due_ns or 0) < (plan.stop_s + plan.start.cooldown_s) * 1e9
                else None
            )
        if self._end_index is not None:
            del session.steps[max(0, self._end_index - session.first_index) :]
        return session if session.steps else None


def top_up(
    feeds: dict[Feed, int], elapsed_s: float, budget_s: float
) -> dict[Feed, list[bytes | None]]:
    """The next blocks for several clients. `feeds` has how many sessions each has begun.

    They take a block each in turn, so that they walk the plan together and lay it out only once.
    """
    blocks: dict[Feed, list[bytes | None]] = {feed: [] for feed in feeds}
    deadline, wanting = monotonic() + budget_s, list(feeds)
    while wanting:
        given = {feed: feed.next_block(feeds[feed], elapsed_s) for feed in wanting}
        for feed, more in given.items():
            blocks[feed] += more
        wanting = [feed for feed, more in given.items() if more and monotonic() < deadline]
    return blocks
