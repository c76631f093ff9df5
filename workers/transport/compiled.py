"""The compiled transport, as Python sees it. native/reader.c says how it works."""

import ctypes
import mmap
import os
import socket
from array import array
from collections import deque
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p
from functools import cache
from itertools import compress
from pathlib import Path
from time import monotonic_ns
from typing import Any

from workers.model.target import Endpoint, Target
from workers.transport.build import BuildError, build, library_path
from workers.transport.clock import PacketClock
from workers.transport.connection import Connection, Reads, SocketConnection, Tls
from workers.transport.dial import Dialler
from workers.transport.repeats import Run

_OPEN, _EAGER, _AWAITED = 1, 2, 4
_TAKEN_HEAD_BYTES = 48
_CLOSED, _RESET, _USER_TIMES = 1, 2, 4
_UNKNOWN = -(2**63)
_URGENT_AT_ONCE = 4096
_RUN_ROOM = 1 << 16
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "reader_start": (c_void_p, c_int),
    "reader_stop": (None, c_void_p),
    "reader_cpu_ns": (c_int64, c_void_p),
    "reader_calibrate": (None, c_void_p, c_int64, c_int64, c_int64),
    "reader_add": (c_int, c_void_p, c_int, c_int),
    "reader_set_state": (None, c_void_p, c_int, c_int),
    "reader_remove": (None, c_void_p, c_int),
    "reader_send_at": (None, c_void_p, c_int, c_char_p, c_int64, c_int64),
    "reader_take_bytes": (c_int64,),
    "reader_take": (None, c_void_p, c_int, c_void_p),
    "reader_urgent": (c_int, c_void_p, c_void_p, c_int),
    "reader_set_alarm": (None, c_void_p, c_int64),
    "skim": (c_int64, c_char_p, c_char_p, c_void_p, c_int64, c_int64, c_void_p),
}


@cache
def library() -> ctypes.PyDLL:
    """The C library. A checkout (or one that `ray job submit` uploaded) builds it on first use."""
    in_checkout = (Path(__file__).parents[2] / "hatch_build.py").exists()
    if not in_checkout and not library_path().exists():
        raise BuildError("tokenstorm was installed without a C compiler, or not on Linux")
    try:
        loaded = ctypes.PyDLL(str(build()), use_errno=True)  # calls are short, so keep the GIL
    except OSError as error:
        raise BuildError(f"it cannot be loaded: {error}") from None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def _memory(size: int) -> tuple[memoryview, int]:
    """A buffer whose pages take no memory until they are used, and its address."""
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    return memoryview(block), ctypes.addressof(ctypes.c_char.from_buffer(block))


class Skimmer:
    """`repeats.skim`, in C."""

    def __init__(self) -> None:
        self._skim = library().skim
        self._lists, addresses = zip(*(_memory(8 * _RUN_ROOM) for _ in range(4)), strict=True)
        self._found = array("q", [_RUN_ROOM, 0, 0, 0, 0, *addresses])

    def __call__(self, pattern: bytes, reads: Reads, read: int) -> Run | None:
        (marks, size), found = reads.marks.buffer_info(), self._found
        read = self._skim(pattern, reads.data, marks, read, size // 3, found.buffer_info()[0])
        _, events, text_bytes, counted, overtaken = found[:5]
        if not events:
            return None
        times, counts, others, texts = self._lists
        return Run(
            read,
            array("q", times[: 8 * events].tobytes()),
            texts[:text_bytes].tobytes(),
            array("q", counts[: 8 * counted].tobytes()),
            others[: 8 * overtaken].cast("q").tolist() if overtaken else [],
        )


class CompiledReader:
    now_ns = staticmethod(monotonic_ns)

    def __init__(self, *, chains: bool) -> None:
        self.native = library()
        self.handle: int | None = self.native.reader_start(chains)
        if self.handle is None:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.clock, self.skim = PacketClock(), Skimmer()
        self._shown = (c_int64 * 4).from_address(self.handle)  # the first fields of its Reader
        self.alarm_fd: int = self._shown[0]
        self._connections: dict[int, _Connection] = {}
        self._urgent, self._listed = deque[int](), array("i", [0]) * _URGENT_AT_ONCE
        self._taken, self._taken_at = _memory(self.native.reader_take_bytes())
        self._taken_head = self._taken[:_TAKEN_HEAD_BYTES].cast("q")
        self._cpu_ns = 0
        self._calibrate(since_ns=0)

    @property
    def heard_ns(self) -> int:
        return int(self._shown[1])

    @property
    def read_until_ns(self) -> int:
        return int(self._shown[2])

    @property
    def urgent_since_ns(self) -> int:
        """0 while nothing is urgent."""
        return int(self._shown[3])

    def cpu_ns(self) -> int:
        """The CPU time that the reading thread has used."""
        if self.handle is not None:
            self._cpu_ns = int(self.native.reader_cpu_ns(self.handle))
        return self._cpu_ns

    def set_alarm(self, when_ns: int) -> None:
        """`alarm_fd` is readable from then on, or as soon as something is urgent."""
        if self.handle is not None:
            self.native.reader_set_alarm(self.handle, when_ns)

    def connector(self, endpoint: Endpoint, target: Target) -> Dialler:
        return Dialler(endpoint, target, self.add)

    def add(self, sock: socket.socket, peer: str, tls: Tls | None) -> Connection:
        if self.handle is None:
            raise OSError("the transport is closed")
        connection = _Connection(sock, peer, tls, self)
        if error := self.native.reader_add(self.handle, connection.fd, tls is not None):
            raise OSError(error, os.strerror(error))
        self._connections[connection.fd] = connection
        return connection

    def drop(self, connection: Connection) -> None:
        if isinstance(connection, _Connection) and not connection.closed:
            del self._connections[connection.fd]
            self.native.reader_remove(self.handle, connection.fd)
            connection.close()

    def close(self) -> None:
        if self.handle is not None:
            for connection in list(self._connections.values()):
                self.drop(connection)
            self._shown = (c_int64 * 4)(*self._shown[:3])  # a copy, with nothing urgent
            self.native.reader_stop(self.handle)
            self.handle = None
            self.clock.close()

    def catch_up(self, until_ns: float) -> bool:
        """Call `on_urgent` of connections that have urgent reads. Returns whether work is left."""
        if self.handle is None:
            return False
        urgent, listed = self._urgent, self._listed
        if self.clock.stepped():
            self._calibrate(since_ns=monotonic_ns())
        if not urgent or self._shown[3]:
            count = self.native.reader_urgent(self.handle, listed.buffer_info()[0], len(listed))
            urgent += listed[:count]
        while urgent:
            if (connection := self._connections.get(urgent.popleft())) is None:
                continue
            if connection.on_urgent is not None:
                connection.on_urgent()
            elif (reads := connection.take_reads()).data or reads.closed:
                self.drop(connection)  # anything on an idle connection means that it is closing
            if monotonic_ns() > until_ns:
                break
        return bool(urgent or self._shown[3])

    def take(self, connection: SocketConnection) -> tuple[Reads, int]:
        """The reads, and how many bytes the thread wrote of the request given to `send_at`."""
        self.native.reader_take(self.handle, connection.fd, self._taken_at)
        flags, reads, size, sent_ns, sent_bytes, connection.open_until_ns = self._taken_head
        marks, start = array("q"), _TAKEN_HEAD_BYTES + 24 * reads
        marks.frombytes(self._taken[_TAKEN_HEAD_BYTES:start])
        if flags & _RESET:
            connection.reset = True
        data = self._taken[start : start + size].tobytes()
        return Reads(
            data, marks, not flags & _USER_TIMES, bool(flags & _CLOSED), sent_ns
        ), sent_bytes

    def _calibrate(self, since_ns: int) -> None:
        offset_ns = _UNKNOWN if self.clock.offset_ns is None else self.clock.offset_ns
        self.native.reader_calibrate(self.handle, offset_ns, self.clock.wall_offset_ns, since_ns)


class _Connection(SocketConnection):
    def __init__(
        self, sock: socket.socket, peer: str, tls: Tls | None, reader: CompiledReader
    ) -> None:
        super().__init__(sock, peer, tls)
        self._reader, self._request = reader, b""

    def listen(
        self, on_urgent: Callable[[], None] | None, *, eager: bool = True, awaited: bool = True
    ) -> None:
        self.on_urgent, self.eager, reader = on_urgent, eager, self._reader
        if not self.closed:
            state = 0 if on_urgent is None else _OPEN | _EAGER * eager | _AWAITED * awaited
            reader.native.reader_set_state(reader.handle, self.fd, state)

    def send_at(self, data: bytes, due_ns: int) -> None:
        self._request, reader = (data := self._encrypted(data)), self._reader
        if not self.closed:
            reader.native.reader_send_at(reader.handle, self.fd, data, len(data), due_ns)

    def take_reads(self) -> Reads:
        if self.closed:
            return Reads(b"", array("q"), closed=True)
        reads, sent_bytes = self._reader.take(self)
        if reads.sent_ns:
            if rest := self._request[sent_bytes:]:
                self._write(rest)
            self._request = b""
        return self._decrypted(reads) if self.tls and reads.data else reads

    def _decrypted(self, reads: Reads) -> Reads:
        """Decrypting a batch of records costs half as much each, thanks to the CPU's cache."""
        data, marks, ends = reads.data, reads.marks, reads.marks[0::3]
        plain = self.decrypt(
            [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        )
        times_ns, after_ns = compress(marks[1::3], plain), compress(marks[2::3], plain)
        found = Reads.of(list(filter(None, plain)), times_ns, after_ns)
        reads.data, reads.marks = found.data, found.marks
        reads.closed |= self.tls_closed
        return reads
