"""A connection as a request sees it, and what the two transports over sockets have in common."""

import asyncio
import fcntl
import socket
import ssl
import struct
import sys
import termios
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from time import monotonic_ns

from msgspec import Struct

_SMALL_RECORD = 479  # Python allocates up to this size quickly, and a token's event is smaller
_TLS_RECORD = 1 << 14
_TCP_INFO = struct.Struct("B147xII")  # of Linux's tcp_info: state, min_rtt and data_segs_in
_TCP_CLOSE = 7  # the state after a reset
# How long after a round trip a reset may come and still have raced with the request: in general, and
# where the server had a reason to close.
_AT_ONCE_NS, _EXPECTED_RESET_NS = 250_000, 20_000_000
_SHORTEST_KEEP_ALIVE_NS = 500_000_000
_SOON_NS = 100_000_000  # how long a busy server may take to close a connection that it is done with


class Reads(Struct, gc=False):
    """What has arrived on a connection since the last `take_reads`."""

    data: bytes
    # Three numbers a read: where it ends in `data`, when its last byte arrived, and the earliest
    # time at which its first byte may have arrived.
    marks: "array[int]"
    by_kernel: bool = True  # False if some times are when we read, and not the kernel's
    closed: bool = False
    sent_ns: int = 0  # when the request given to `send_at` left; this is reported once

    @staticmethod
    def of(each: list[bytes], times_ns: Iterable[int], after_ns: Iterable[int]) -> "Reads":
        marks = array("q", bytes(24 * len(each)))
        marks[0::3] = array("q", accumulate(map(len, each)))
        marks[1::3], marks[2::3] = array("q", times_ns), array("q", after_ns)
        return Reads(b"".join(each), marks)


class Tls(Struct, frozen=True):
    session: ssl.SSLObject
    incoming: ssl.MemoryBIO
    outgoing: ssl.MemoryBIO


class Connection(ABC):
    def __init__(self, peer: str, tls: Tls | None = None) -> None:
        self.peer, self.tls = peer, tls
        self.reset = False
        self.eager = True
        self.on_urgent: Callable[[], None] | None = None  # None while the connection is idle
        self.idle_since_ns: int | None = None  # None if it is new
        self.requests = 0  # how many it has carried, the current one included

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @property
    def writing(self) -> bool:
        return False

    @abstractmethod
    def send(self, data: bytes) -> int:
        """Start writing, and return the time of the first write. A failure shows up as a read."""

    def send_at(self, data: bytes, due_ns: int) -> None:
        """Only for a transport that sends by itself. `listen(None)` cancels the send."""
        raise NotImplementedError

    @abstractmethod
    def take_reads(self) -> Reads: ...

    def listen(
        self, on_urgent: Callable[[], None] | None, *, eager: bool = True, awaited: bool = True
    ) -> None:
        """Call `on_urgent` after a read that may end the response, or after every read if `eager`.

        Unless the response is `awaited`, the call may be some milliseconds late.
        """
        self.on_urgent, self.eager = on_urgent, eager

    def new_segments(self) -> int | None:
        """How many TCP segments with data have come since the last call, if the kernel tells."""
        return None

    def closed_unread(self, sent_ns: int) -> bool | None:
        """Whether the server closed it without taking the request that was sent at `sent_ns`.

        None means that it is too early to tell.
        """
        return False


class SocketConnection(Connection):
    closed = False

    def __init__(self, sock: socket.socket, peer: str, tls: Tls | None) -> None:
        super().__init__(peer, tls)
        self.socket, self.fd = sock, sock.fileno()
        self.tls_closed = False
        self.open_until_ns = 0  # once the server has closed it: when it was last seen open
        self._unsent: memoryview | None = None
        self._segments = 0
        self.new_segments()

    @property
    def writing(self) -> bool:
        return self._unsent is not None

    def send(self, data: bytes) -> int:
        data = self._encrypted(data)
        sent_ns = monotonic_ns()
        self._write(data)
        return sent_ns

    def _encrypted(self, data: bytes) -> bytes:
        if self.tls is None:
            return data
        with suppress(ssl.SSLError):
            self.tls.session.write(data)
        return self.tls.outgoing.read()

    def new_segments(self) -> int | None:
        if (info := self._tcp_info()) is None:
            return None
        before, self._segments = self._segments, info[2]
        return self._segments - before or None

    def closed_unread(self, sent_ns: int) -> bool | None:
        """TCP tells a close that crossed our request from one that followed its reading.

        A FIN acknowledges all that the server had received, so it crossed any bytes that are still
        unacknowledged. A socket that is closed with bytes unread sends a reset, after its FIN if it
        sent one. A reset alone may also be a server that read the request and aborted, so there
        only the time can tell. We allow more of it where a server may well be closing: after its
        first answer on the connection, or after an idle time.
        """
        open_for_ns = self.open_until_ns - sent_ns
        if (info := self._tcp_info()) is None:
            return open_for_ns < _SOON_NS
        state, round_trip_ns = info[0], 1000 * info[1]
        if self.reset:
            idle_ns = sent_ns - (self.idle_since_ns or sent_ns)
            expected = self.requests <= 2 or idle_ns > _SHORTEST_KEEP_ALIVE_NS
            return open_for_ns - 1.5 * round_trip_ns < (
                _EXPECTED_RESET_NS if expected else _AT_ONCE_NS
            )
        if any(fcntl.ioctl(self.fd, termios.TIOCOUTQ, bytes(4))):  # the unacknowledged bytes
            return True
        if open_for_ns > round_trip_ns + _SOON_NS:
            return False
        if state == _TCP_CLOSE:
            return True
        return None if monotonic_ns() < sent_ns + 2 * round_trip_ns + _SOON_NS else False

    def _tcp_info(self) -> tuple[int, int, int] | None:
        if sys.platform != "linux":
            return None
        try:
            info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            return _TCP_INFO.unpack(info)
        except (OSError, struct.error):  # a sandboxed kernel may give less
            return None

    def decrypt(self, reads: list[bytes]) -> list[bytes]:
        """The plain text that each read completes, which may be none."""
        assert self.tls is not None
        incoming, read, found = self.tls.incoming, self.tls.session.read, list[bytes]()
        for data in reads:
            incoming.write(data)
            plain = record = b""
            try:
                plain = record = read(_SMALL_RECORD)
                more = incoming.pending or len(plain) == _SMALL_RECORD
                while more and (record := read(_TLS_RECORD)):
                    plain, more = plain + record, incoming.pending
                if not record:
                    self._end_tls()
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                self.reset |= not isinstance(error, ssl.SSLZeroReturnError)
                self._end_tls()
            found.append(plain)
        return found

    def _end_tls(self) -> None:
        """After an error, or close_notify. The server may keep its socket open until we close ours."""
        self.tls_closed = True
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RD)  # so that the transport reports the end

    def close(self) -> None:
        self.closed = True
        self._stop_writing()
        self.socket.close()

    def _stop_writing(self) -> None:
        if self._unsent is not None:
            self._unsent = None
            asyncio.get_running_loop().remove_writer(self.fd)

    def _write(self, data: bytes | memoryview) -> None:
        try:
            sent = self.socket.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            sent = len(data)
        if sent < len(data):
            self._unsent = memoryview(data)[sent:]
            asyncio.get_running_loop().add_writer(self.fd, self._write, self._unsent)
        else:
            self._stop_writing()
