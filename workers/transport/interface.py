"""All that a client knows of a transport: bytes go out, and timed bytes come in.

It has two twins, compiled.py and receiver.py, which give the same records. Times are monotonic.
"""

import socket
from collections.abc import Callable
from typing import Protocol

from workers.transport.clock import PacketClock
from workers.transport.connection import Connection, Reads, Tls
from workers.transport.repeats import Run

Skim = Callable[[bytes, Reads, int], Run | None]  # see repeats.py


class Reader(Protocol):
    """Reads all of a client's connections."""

    clock: PacketClock

    @property
    def skim(self) -> Skim: ...

    @property
    def heard_ns(self) -> int:
        """When any server last sent a byte."""

    @property
    def read_until_ns(self) -> int:
        """All that had arrived by this time has been read."""

    def add(self, sock: socket.socket, peer: str, tls: Tls | None) -> Connection: ...

    def drop(self, connection: Connection) -> None: ...

    def catch_up(self, until_ns: float) -> bool:
        """Call `on_urgent` of connections that have urgent reads. Returns whether work is left."""

    def close(self) -> None: ...
