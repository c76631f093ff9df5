"""The transport in Python: read fast, keep the kernel's arrival time, and decode later.

Waking a coroutine and parsing JSON for each chunk would turn our own lag into latency. Here one
epoll set is drained about once a millisecond, and a chunk costs one `recvmsg` and one append. Its
time is the kernel's, so it does not matter how late we decode it.

It does matter how late we read. Chunks that wait in a socket together share the last one's time.
They all arrived after the drain before, though, so each read knows how much earlier its bytes may
have come: its slack. The reducer judges from that whether the figures can be trusted.
"""

import select
import socket
from collections import OrderedDict
from contextlib import suppress
from itertools import accumulate
from time import monotonic_ns
from typing import Any

from msgspec import Struct

from workers.model.target import Endpoint, Target
from workers.transport import repeats
from workers.transport.clock import STAMP_SPACE, TIMESPEC, PacketClock
from workers.transport.connection import Connection, Reads, SocketConnection, Tls
from workers.transport.dial import Dialler

_SMALL_READ = 479  # Python allocates up to this size quickly, and a token's event is smaller
_LARGE_READ = 1 << 16
_LONG_READS_EXPECTED = 3  # a head and an ending may be long; more means that the events are long
_MOST_READS_OF_ONE = 32
_READS_AT_ONCE = 24  # between two checks of the time
_MID_STREAM = b"}\n\n\r\n", b"}\r\n\r\n\r\n"  # a JSON event and its HTTP chunk end here
_PASS_AFTER_NS = 800_000  # a little under the ticker's period


class Drain(Struct, gc=False):
    """A pass over the ready sockets, or a slice of one. All that it read arrived after `previous_ns`."""

    previous_ns: int
    ended_ns: int = 0
    packet_offset_ns: int | None = None


Stamps = list[tuple[int, int, bytes]]


class _Connection(SocketConnection):
    def __init__(self, sock: socket.socket, peer: str, tls: Tls | None) -> None:
        super().__init__(sock, peer, tls)
        self.recvmsg = sock.recvmsg
        # Three items a read: its bytes (none at the connection's end), its stamp and its drain.
        # A tuple for each would keep the garbage collector busy.
        self.reads: list[Any] = []
        self.read_bytes, self.long_reads = _SMALL_READ, 0
        self._last_ns = 0

    def read_on(self, data: bytes, stamps: Stamps) -> tuple[bytes, Stamps]:
        """Continue a read that filled its buffer, so that flow control never slows the server."""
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

    def take_reads(self) -> Reads:
        reads, self.reads = self.reads, []
        self.read_bytes, self.long_reads = _SMALL_READ, 0  # a stall may have made reads long
        closed = self.tls_closed or (bool(reads) and not reads[-3])
        open_until_ns = 0
        while reads and not reads[-3]:
            open_until_ns = reads[-1].previous_ns
            del reads[-3:]
        self.open_until_ns = self.open_until_ns or open_until_ns
        drains = reads[2::3]
        times_ns, by_kernel = _arrival_times(reads[1::3], drains) if reads else ([], True)
        if times_ns and (times_ns[0] < self._last_ns or times_ns != sorted(times_ns)):
            times_ns = list(accumulate(times_ns, max, initial=self._last_ns))[1:]  # a lost packet
        self._last_ns = times_ns[-1] if times_ns else self._last_ns
        taken = Reads.of(reads[0::3], times_ns, [drain.previous_ns for drain in drains])
        taken.by_kernel, taken.closed = by_kernel, closed
        return taken


class Receiver:
    now_ns = staticmethod(monotonic_ns)

    def __init__(self) -> None:
        self.clock, self.skim = PacketClock(), repeats.skim
        self.heard_ns = 0  # when any server last sent a byte
        self._urgent = OrderedDict[Connection, None]()  # those whose reads should be decoded soon
        self._connections: dict[int, _Connection] = {}
        self._must_read = self._closed = False
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        self._poller = self._epoll or select.poll()
        self._previous_ns = self._began_ns = monotonic_ns()
        self._ready: list[tuple[int, int]] = []  # what is left of the current pass

    def connector(self, endpoint: Endpoint, target: Target) -> Dialler:
        return Dialler(endpoint, target, self.add)

    def add(self, sock: socket.socket, peer: str, tls: Tls | None) -> Connection:
        if self._closed:
            raise OSError("the transport is closed")
        self._poller.register(sock.fileno(), select.POLLIN)
        connection = self._connections[sock.fileno()] = _Connection(sock, peer, tls)
        return connection

    def drop(self, connection: Connection) -> None:
        if isinstance(connection, _Connection) and not connection.closed:
            del self._connections[connection.fd]
            self._poller.unregister(connection.fd)
            connection.close()

    def close(self) -> None:
        for connection in list(self._connections.values()):
            self.drop(connection)
        self._closed = True
        self.clock.close()
        if self._epoll is not None:
            self._epoll.close()

    @property
    def fd(self) -> int | None:
        """Readable whenever any connection is."""
        return self._epoll.fileno() if self._epoll and not self._closed else None

    def woken(self, nothing_before_ns: int) -> None:
        """After an idle wait: nothing arrived before that time, and `catch_up` must read now."""
        self._began_ns, self._must_read = max(self._began_ns, nothing_before_ns), True

    @property
    def read_until_ns(self) -> int:
        return self._previous_ns if self._ready else self._began_ns

    def catch_up(self, until_ns: float) -> bool:
        """Call `on_urgent` of connections that have urgent reads. Returns whether work is left."""
        if self._closed:
            return False
        now_ns = monotonic_ns()
        if self._ready or self._must_read or now_ns - self._began_ns >= _PASS_AFTER_NS:
            self._must_read = False
            self._drain(until_ns)
        undecoded = self._decode_urgent(max(until_ns, monotonic_ns() + (until_ns - now_ns) / 2))
        return undecoded or bool(self._ready)

    def _drain(self, until_ns: float) -> None:
        """Read every ready connection. If time runs out, the next call finishes the pass."""
        if not self._ready:
            self._previous_ns, self._began_ns = self._began_ns, monotonic_ns()
            most = len(self._connections) + 1
            self._ready = self._epoll.poll(0, most) if self._epoll else self._poller.poll(0)
        drain, reads = Drain(self._previous_ns), 0
        urgent: list[_Connection] = []
        while self._ready and (not reads or monotonic_ns() < until_ns):
            some = self._ready[:_READS_AT_ONCE]
            del self._ready[:_READS_AT_ONCE]
            urgent += self._read(some, drain)
            reads += len(some)
        drain.ended_ns = monotonic_ns()
        drain.packet_offset_ns = None if self.clock.stepped() else self.clock.offset_ns
        if reads > sum(not connection.reads[-3] for connection in urgent):
            self.heard_ns = drain.ended_ns
        for connection in urgent:
            if connection.on_urgent is None:
                self.drop(connection)  # anything on an idle connection means that it is closing
            else:
                self._urgent[connection] = None

    def _decode_urgent(self, until_ns: float) -> bool:
        """Streams often end together, so decode only until then, and let sockets be read between."""
        while self._urgent:
            connection, _ = self._urgent.popitem(last=False)
            if connection.on_urgent is not None:
                connection.on_urgent()
            if monotonic_ns() > until_ns:
                break
        return bool(self._urgent)

    def _read(self, ready: list[tuple[int, int]], drain: Drain) -> list[_Connection]:
        """The hot loop. Returns the connections whose reads should be decoded soon."""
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
            if connection.tls is not None and data and not (data := connection.decrypt([data])[0]):
                continue
            connection.reads += data, stamps[0][2] if stamps else b"", drain
            if connection.eager or not data.endswith(_MID_STREAM):
                urgent.append(connection)
        return urgent


def _arrival_times(stamps: list[bytes], drains: list[Drain]) -> tuple[list[int], bool]:
    """The monotonic time of each read, and whether all of them are the kernel's."""
    offset_ns = drains[0].packet_offset_ns
    if offset_ns is not None and offset_ns == drains[-1].packet_offset_ns and all(stamps):
        unpacked = TIMESPEC.iter_unpack(b"".join(stamps))
        return [seconds * 1_000_000_000 + ns - offset_ns for seconds, ns in unpacked], True
    if len(stamps) == 1:
        return [drains[0].ended_ns], False
    each = [_arrival_times([stamp], [drain]) for stamp, drain in zip(stamps, drains, strict=True)]
    return [times[0] for times, _ in each], all(kernel for _, kernel in each)
