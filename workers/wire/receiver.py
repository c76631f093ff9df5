"""The receive path: read fast, keep the kernel's arrival time, and decode later.

Waking a coroutine and parsing JSON for each chunk would turn our own lag into latency. Here one
epoll set is drained about once a millisecond, and a chunk costs one `recvmsg` and one append. Its
time is the kernel's, so it does not matter how late we decode it.

It does matter how late we read. Chunks that wait in a socket together share the last one's time.
They all arrived after the drain before, though, so each read knows how much earlier its bytes may
have come: its slack. The reducer judges from that whether the figures can be trusted.
"""

import asyncio
import math
import select
import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from workers.wire.clock import STAMP_SPACE, TIMESPEC, PacketClock

_SMALL_READ = 479  # the most that Python's quick allocator serves; a token's event is smaller
_LARGE_READ = 1 << 16
_LONG_READS_EXPECTED = 3  # a head and an ending may not fit; past that, the events are large too
_MOST_READS_OF_ONE = 32
_READS_AT_ONCE = 24  # between two looks at the clock
_TLS_RECORD = 1 << 14
_DATA_SEGS_IN = slice(152, 156)  # within Linux's struct tcp_info
_MID_STREAM = b"}\n\n\r\n"  # a JSON event and its HTTP chunk end here, and the body goes on


class Drain(Struct, gc=False):
    """A pass over the ready sockets, or a slice of one. All that it read arrived after `previous_ns`."""

    previous_ns: int
    ended_ns: int = 0
    packet_offset_ns: int | None = None


Stamps = list[tuple[int, int, bytes]]


class Tls(Struct, frozen=True):
    session: ssl.SSLObject
    incoming: ssl.MemoryBIO
    outgoing: ssl.MemoryBIO


class Connection:
    """A connected socket whose reads and writes are ours."""

    __slots__ = (
        "_segments",
        "_unsent",
        "eager",
        "idle_since_ns",
        "long_reads",
        "on_urgent",
        "peer",
        "read_bytes",
        "reads",
        "recvmsg",
        "reset",
        "socket",
        "tls",
    )

    def __init__(self, sock: socket.socket, peer: str, tls: Tls | None) -> None:
        self.socket, self.peer, self.tls = sock, peer, tls
        self.recvmsg = sock.recvmsg
        # Three items a read: its bytes (none at the connection's end), its stamp and its drain.
        # A tuple for each would keep the garbage collector busy.
        self.reads: list[Any] = []
        self.read_bytes, self.long_reads = _SMALL_READ, 0
        self.reset = False
        self.eager = False  # every read is urgent
        self.on_urgent: Callable[[], None] | None = None  # None while the connection is idle
        self.idle_since_ns: int | None = None
        self._unsent: memoryview | None = None
        self._segments = 0
        self.new_segments()

    @property
    def closed(self) -> bool:
        return self.socket.fileno() < 0

    @property
    def writing(self) -> bool:
        return self._unsent is not None

    def send(self, data: bytes) -> int:
        """Start writing, and return the time of the first write. A failure shows up as a read."""
        if self.tls is not None:
            self.tls.session.write(data)
            data = self.tls.outgoing.read()
        sent_ns = monotonic_ns()
        self._write(memoryview(data))
        return sent_ns

    def new_segments(self) -> int | None:
        """How many TCP segments with data have come since the last call, if the kernel tells."""
        try:
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _DATA_SEGS_IN.stop)
        except (OSError, AttributeError):
            return None
        before, self._segments = self._segments, int.from_bytes(info[_DATA_SEGS_IN], sys.byteorder)
        return self._segments - before or None

    def read_on(self, data: bytes, stamps: Stamps) -> tuple[bytes, Stamps]:
        """Finish a read that filled its buffer, lest flow control slow a server with much to say."""
        parts = [data]
        with suppress(OSError):  # nothing more, or a reset, which the next drain will meet
            while len(parts[-1]) == self.read_bytes and len(parts) < _MOST_READS_OF_ONE:
                self.read_bytes = _LARGE_READ
                more, later, _, _ = self.recvmsg(_LARGE_READ, STAMP_SPACE)
                parts.append(more)
                stamps = later or stamps
        self.long_reads += 1
        if self.long_reads < _LONG_READS_EXPECTED:
            self.read_bytes = _SMALL_READ
        return b"".join(parts), stamps

    def decrypt(self, data: bytes) -> bytes:
        tls, plain = self.tls, b""
        assert tls is not None
        tls.incoming.write(data)
        try:
            plain = tls.session.read(_SMALL_READ)
            more = len(plain) == _SMALL_READ or tls.incoming.pending
            while more and (record := tls.session.read(_TLS_RECORD)):
                plain, more = plain + record, tls.incoming.pending
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self.reset = True
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_RD)  # so that the next read is its end
        return plain

    def begin(self, on_urgent: Callable[[], None], *, eager: bool) -> None:
        self.on_urgent, self.eager = on_urgent, eager

    def take_reads(self) -> list[Any]:
        reads, self.reads = self.reads, []
        self.read_bytes, self.long_reads = _SMALL_READ, 0  # the long ones may have been a stall's
        return reads

    def stop_writing(self) -> None:
        if self._unsent is not None:
            self._unsent = None
            asyncio.get_running_loop().remove_writer(self.socket.fileno())

    def _write(self, data: memoryview) -> None:
        try:
            rest = data[self.socket.send(data) :]
        except BlockingIOError:
            rest = data
        except OSError:
            rest = data[:0]
        if rest:
            self._unsent = rest
            asyncio.get_running_loop().add_writer(self.socket.fileno(), self._write, rest)
        else:
            self.stop_writing()


class Receiver:
    def __init__(self) -> None:
        self.clock = PacketClock()
        self.heard_ns = 0  # when any server last sent a byte
        self._connections: dict[int, Connection] = {}
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._poller = self._epoll or select.poll()
        self._previous_ns = self._began_ns = monotonic_ns()
        self._ready: list[tuple[int, int]] = []  # what is left of the current pass

    def add(self, connection: Connection) -> None:
        self._connections[connection.socket.fileno()] = connection
        self._poller.register(connection.socket.fileno(), select.POLLIN)

    def drop(self, connection: Connection) -> None:
        if not connection.closed:
            del self._connections[connection.socket.fileno()]
            self._poller.unregister(connection.socket.fileno())
            connection.stop_writing()
            connection.socket.close()

    def close(self) -> None:
        for connection in list(self._connections.values()):
            self.drop(connection)
        self.clock.close()
        if self._epoll is not None:
            self._epoll.close()

    @property
    def mid_pass(self) -> bool:
        return bool(self._ready)

    @property
    def read_until_ns(self) -> int:
        """All that had arrived by this time has been read."""
        return self._previous_ns if self._ready else self._began_ns

    def drain(self, until_ns: float = math.inf) -> None:
        """Read every ready socket. If time runs out, the next call finishes the pass."""
        if not self._ready:
            self._previous_ns, self._began_ns = self._began_ns, monotonic_ns()
            most = len(self._connections) + 1
            self._ready = self._epoll.poll(0, most) if self._epoll else self._poller.poll(0)
        drain, reads = Drain(self._previous_ns), 0
        urgent: list[Connection] = []
        while self._ready and (not reads or monotonic_ns() < until_ns):
            some = self._ready[:_READS_AT_ONCE]
            del self._ready[:_READS_AT_ONCE]
            urgent += self._read(some, drain)
            reads += len(some)
        drain.ended_ns, drain.packet_offset_ns = monotonic_ns(), self.clock.offset_ns()
        if reads > sum(not connection.reads[-3] for connection in urgent):
            self.heard_ns = drain.ended_ns
        for connection in urgent:
            if connection.on_urgent is None:
                self.drop(connection)  # an idle connection only ever hears that it is closed
            else:
                connection.on_urgent()

    def _read(self, ready: list[tuple[int, int]], drain: Drain) -> list[Connection]:
        """The hot loop. Returns the connections whose reads should be decoded at once."""
        connections, urgent = self._connections, []
        for fd, _ in ready:
            try:
                connection = connections[fd]
                data, stamps, _, _ = connection.recvmsg(connection.read_bytes, STAMP_SPACE)
            except (KeyError, BlockingIOError):  # it was dropped since the pass began
                continue
            except OSError:
                data, stamps, connection.reset = b"", [], True
            if len(data) == connection.read_bytes:
                data, stamps = connection.read_on(data, stamps)
            if connection.tls is not None and data and not (data := connection.decrypt(data)):
                continue
            connection.reads += data, stamps[0][2] if stamps else b"", drain
            if connection.eager or not data.endswith(_MID_STREAM):
                urgent.append(connection)
        return urgent


def arrival_times(stamps: list[bytes], drains: list[Drain]) -> tuple[list[int], bool]:
    """The monotonic time of each read, and whether all of them are the kernel's."""
    offset_ns = drains[0].packet_offset_ns
    if offset_ns is not None and offset_ns == drains[-1].packet_offset_ns and all(stamps):
        unpacked = TIMESPEC.iter_unpack(b"".join(stamps))
        return [seconds * 1_000_000_000 + ns - offset_ns for seconds, ns in unpacked], True
    if len(stamps) == 1:
        return [drains[0].ended_ns], False
    each = [arrival_times([stamp], [drain]) for stamp, drain in zip(stamps, drains, strict=True)]
    return [times[0] for times, _ in each], all(kernel for _, kernel in each)
