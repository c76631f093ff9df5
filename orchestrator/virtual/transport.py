"""The transport whose connections end in simulated services.

A response is framed as HTTP and handed to the real decoder, each event as one read with the time of
its step. The client is woken only for a stream's head, its first token and its end, and the bytes are
made when it reads them.
"""

from array import array
from collections.abc import Callable
from functools import cache, lru_cache, partial

import numpy as np
from yarl import URL

from orchestrator.virtual.clock import VirtualLoop
from orchestrator.virtual.servers import RunningService, VirtualServers
from workers.engine.response import Response
from workers.model.target import Endpoint, Target
from workers.transport import repeats
from workers.transport.build import BuildError
from workers.transport.compiled import Skimmer
from workers.transport.connection import Connection, Reads
from workers.transport.dial import ConnectError
from workers.transport.interface import Skim

_PAUSED_POLL_NS = 1_000_000


class VirtualTransport:
    def __init__(self, loop: VirtualLoop, servers: VirtualServers) -> None:
        self.heard_ns, self.skim = 0, _skim()
        self.loop, self._servers = loop, servers

    def now_ns(self) -> int:
        return self.loop.now_ns

    @property
    def read_until_ns(self) -> int:
        return self.loop.now_ns

    def connector(self, endpoint: Endpoint, target: Target) -> "_Connector":
        return _Connector(self, self._servers.site_at(endpoint.url), URL(endpoint.url))

    def drop(self, connection: Connection) -> None:
        assert isinstance(connection, _Connection)
        connection.close()

    def close(self) -> None:
        """Every request has dropped its connection or left it idle, and an idle one holds nothing."""


class _Connector:
    def __init__(self, transport: VirtualTransport, site: RunningService, url: URL) -> None:
        self._site = site
        self._open = partial(_Connection, transport, site, f"{url.host}:{url.port}", url.path)

    async def connect(self) -> tuple[Connection, int]:
        self._site.service.advance(self._site.loop.now_ns)
        if not self._site.service.alive:
            raise ConnectError("connect_error", "cannot connect: Connection refused")
        return self._open(), 0

    def keep_ticket(self, connection: Connection) -> None:
        """There is no TLS."""


class _Connection(Connection):
    def __init__(
        self, transport: VirtualTransport, site: RunningService, peer: str, path: str
    ) -> None:
        super().__init__(peer)
        self._transport, self._site, self._path, self._loop = transport, site, path, site.loop
        self._response: Response | None = None  # until all of it has been read
        self._head_ns: int | None = None  # when the request came, until the head has been read
        self._closed = self._awaited = False

    @property
    def closed(self) -> bool:
        return self._closed or not self._site.service.alive

    def close(self) -> None:
        self._closed, response, self._response = True, self._response, None
        if response is not None:
            self._site.service.abort(response, self._loop.now_ns)
            self._site.plan_waking()

    def listen(
        self, on_urgent: Callable[[], None] | None, *, eager: bool = True, awaited: bool = True
    ) -> None:
        self.on_urgent, self.eager, self._awaited = on_urgent, eager, awaited

    def send(self, data: bytes) -> int:
        head, _, body = data.partition(b"\r\n\r\n")
        fields = (line.partition(": ") for line in head.decode().split("\r\n")[1:])
        headers = {name.lower(): value for name, _, value in fields}
        self._head_ns = now_ns = self._loop.now_ns
        self._response = self._site.submit(self._path, headers, body, self._on_news)
        if self._response.streamed and self._awaited:
            self._loop.at(now_ns, self._tell)
        return now_ns

    def take_reads(self) -> Reads:
        if (response := self._response) is None:
            return Reads(b"", array("q"), closed=self._closed)
        self._site.service.advance(self._loop.now_ns)
        events, times_ns, ended, dropped = response.take()
        pieces = list(map(_framed, events))
        if self._head_ns is not None and (response.streamed or ended):
            pieces.insert(0, _head(response))
            times_ns.insert(0, self._head_ns if response.streamed else times_ns[0])
            self._head_ns = None
        if ended:
            pieces.append(b"0\r\n\r\n")
            times_ns.append(response.end_ns or 0)
        if ended or dropped:
            self._response, self._closed = None, dropped
        marks = np.empty((len(pieces), 3), np.int64)
        if pieces:
            self._transport.heard_ns = max(self._transport.heard_ns, times_ns[-1])
            marks[:, 0] = np.fromiter(map(len, pieces), np.int64, len(pieces)).cumsum()
            marks[:, 1] = marks[:, 2] = times_ns
        return Reads(b"".join(pieces), array("q", marks.tobytes()), closed=dropped)

    def _on_news(self, _: Response) -> None:
        self._loop.at(self._loop.now_ns, partial(self._tell, streaming=True))

    def _tell(self, *, streaming: bool = False) -> None:
        if self.on_urgent is not None and self._response is not None:
            self.on_urgent()
        if streaming and self.eager and self.on_urgent is not None and self._response is not None:
            # It is counting chunks, so that it can hang up after so many.
            next_ns = self._site.service.next_step_ns or self._loop.now_ns + _PAUSED_POLL_NS
            self._loop.at(next_ns, partial(self._tell, streaming=True))


@cache
def _skim() -> Skim:
    try:
        return Skimmer()
    except BuildError:
        return repeats.skim


@lru_cache(maxsize=1024)
def _framed(event: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(event), event)


def _head(response: Response) -> bytes:
    fields = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
    return f"HTTP/1.1 {response.status} \r\n{fields}Transfer-Encoding: chunked\r\n\r\n".encode()
