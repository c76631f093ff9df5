"""Supplies one client with its part of the plan: in bounded blocks, and well ahead."""

from collections import deque
from time import monotonic

import msgspec

from orchestrator.workload.plan import Plan, Size
from workers.orders import Conversation

_AHEAD_S = 10
_BLOCK_CONVERSATIONS = 64  # a client decodes a block at a time, on its loop
_BLOCK_BYTES = 1 << 17
_MOST_BYTES = 64 << 20
_MOST_CONVERSATIONS = 100_000
_FIRST_CONVERSATIONS = 10_000  # for a closed loop, whose pace is not yet known


class Feed:
    def __init__(self, plan: Plan, size: Size | None, client: int, clients: int) -> None:
        self._plan = plan
        self._numbers = plan.numbers(client, clients)
        # A closed loop's warm-up takes an unknown number of requests, so its client counts.
        open_ended = size is None or (plan.closed_loop and plan.load.warmup > 0)
        self._end_index = size.end_index if size and not open_ended else None
        self._slots = plan.peak / clients if plan.closed_loop else 0
        self._unread: deque[tuple[int, int]] = deque()  # (conversations given up to it, bytes)
        self._given = self._unread_bytes = self._last_due_ns = 0
        self._ended = False

    def top_up(self, taken: int, elapsed_s: float, budget_s: float) -> list[bytes | None]:
        """The next blocks for a client that has begun `taken` conversations. None ends the plan."""
        while self._unread and self._unread[0][0] <= taken:
            self._unread_bytes -= self._unread.popleft()[1]
        deadline = monotonic() + budget_s
        blocks: list[bytes | None] = []
        while not self._ended and self._wants_more(taken, elapsed_s):
            blocks.append(self._block())
            if self._ended:
                blocks.append(None)
            elif monotonic() > deadline:
                break
        return blocks

    def _wants_more(self, taken: int, elapsed_s: float) -> bool:
        waiting = self._given - taken
        if self._unread_bytes >= _MOST_BYTES or waiting >= _MOST_CONVERSATIONS:
            return False
        if not self._plan.closed_loop:
            return self._last_due_ns < (elapsed_s + _AHEAD_S) * 1e9
        expected = taken / elapsed_s * _AHEAD_S if elapsed_s > 0 else 0
        return waiting < max(
            expected, min(_FIRST_CONVERSATIONS, 2000 * self._slots) + 2 * self._slots
        )

    def _block(self) -> bytes:
        encoded: list[msgspec.Raw] = []
        size = 0
        while len(encoded) < _BLOCK_CONVERSATIONS and size < _BLOCK_BYTES:
            if (conversation := self._next()) is None:
                self._ended = True
                break
            encoded.append(data := msgspec.Raw(msgspec.msgpack.encode(conversation)))
            size += len(data)
            self._last_due_ns = conversation.due_ns or 0
        self._given += len(encoded)
        self._unread.append((self._given, size))
        self._unread_bytes += size
        return msgspec.msgpack.encode(encoded)

    def _next(self) -> Conversation | None:
        conversation = self._plan.conversation(next(self._numbers))
        if self._end_index is not None:
            del conversation.turns[max(0, self._end_index - conversation.first_index) :]
        return conversation if conversation.turns else None
