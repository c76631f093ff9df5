"""All that a client knows of a transport: bytes go out, and timed bytes come in.

compiled.py and receiver.py do that over sockets, and give the same records. A run in virtual time
has a transport that ends in simulated engines.
"""

from collections.abc import Callable
from typing import Protocol

from workers.model.target import Endpoint, Target
from workers.transport.connection import Connection, Reads
from workers.transport.repeats import Run

Skim = Callable[[bytes, Reads, int], Run | None]  # see repeats.py


class Connector(Protocol):
    """Opens connections to one endpoint."""

    async def connect(self) -> tuple[Connection, int]:
        """A new connection, and how long its handshake waited for our other ones."""

    def keep_ticket(self, connection: Connection) -> None:
        """Told once the server has answered, so that later connections can resume its TLS session."""


class Transport(Protocol):
    """Opens and reads all of a client's connections."""

    def now_ns(self) -> int:
        """The monotonic clock that all of its times are on."""

    @property
    def skim(self) -> Skim: ...

    @property
    def heard_ns(self) -> int:
        """When any server last sent a byte."""

    @property
    def read_until_ns(self) -> int:
        """All that had arrived by this time has been read."""

    def connector(self, endpoint: Endpoint, target: Target) -> Connector: ...

    def drop(self, connection: Connection) -> None: ...

    def close(self) -> None: ...
