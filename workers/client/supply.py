"""The sessions that a client has been given and has not yet begun."""

import asyncio
from collections import deque

import msgspec

from workers.model.session import Session

_decode_block = msgspec.msgpack.Decoder(list[Session]).decode


class Supply:
    """A block is decoded only when one of its sessions is needed."""

    def __init__(self) -> None:
        self.sessions: deque[Session] = deque()
        self._blocks: deque[bytes] = deque()
        self._ended = False
        self._added = asyncio.Event()

    def add(self, blocks: list[bytes | None]) -> None:
        """None ends the plan."""
        self._blocks += filter(None, blocks)
        self._ended |= None in blocks
        self._added.set()

    def peek(self, place: int) -> Session | None:
        """The session that has this many before it, if it has come."""
        while len(self.sessions) <= place:
            if not self._blocks:
                return None
            self.sessions += _decode_block(self._blocks.popleft())
        return self.sessions[place]

    async def wait(self) -> bool:
        """Wait until there is a session. Returns False if the plan has ended."""
        while self.peek(0) is None and not self._ended:
            self._added.clear()
            await self._added.wait()
        return bool(self.sessions)
