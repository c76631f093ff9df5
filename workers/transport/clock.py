"""Turns the kernel's packet times into monotonic ones.

A client keeps every time on the monotonic clock, which cannot step. The kernel stamps packets with
the wall clock, which can. The two differ by a constant until a step, since NTP slews both alike.
We learn the constant from a datagram sent to ourselves, which also holds where a process's wall
clock is not the kernel's, and learn it again after a step.
"""

import socket
import struct
import sys
from contextlib import suppress
from time import monotonic_ns, time_ns

SO_TIMESTAMPNS = 35  # Linux only, and missing from Python's socket module
TIMESPEC = struct.Struct("qq")
STAMP_SPACE = socket.CMSG_SPACE(TIMESPEC.size)
_STEP_NS = 100_000


def ask_for_stamps(sock: socket.socket) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # a sandboxed kernel: reads are then stamped in user space
            sock.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)


def wall_minus_monotonic_ns() -> int:
    readings = [(monotonic_ns(), time_ns(), monotonic_ns()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return wall - (before + after) // 2


class PacketClock:
    def __init__(self) -> None:
        self.steps = 0
        # While this socket is open the kernel stamps every packet, a connection's first one too.
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.settimeout(0.05)
        ask_for_stamps(self._socket)
        self._calibrate()

    def stepped(self) -> bool:
        """Whether the wall clock has stepped since the last call. If so, it recalibrates."""
        if (
            abs(time_ns() - monotonic_ns() - self.wall_offset_ns) <= _STEP_NS
            or abs(wall_minus_monotonic_ns() - self.wall_offset_ns) <= _STEP_NS
        ):
            return False
        self.steps += 1
        self._calibrate()
        return True

    def close(self) -> None:
        self._socket.close()

    def _calibrate(self) -> None:
        self.wall_offset_ns = wall_minus_monotonic_ns()
        self.offset_ns: int | None = None  # packet time minus monotonic time, if it is known
        try:
            if not self._socket.getsockname()[1]:
                self._socket.bind(("127.0.0.1", 0))
            spread_ns, offset_ns = min(self._echo() for _ in range(5))
        except (OSError, IndexError):
            return
        agree = abs(offset_ns - self.wall_offset_ns) <= spread_ns
        self.offset_ns = self.wall_offset_ns if agree else offset_ns

    def _echo(self) -> tuple[int, int]:
        before = monotonic_ns()
        self._socket.sendto(b"", self._socket.getsockname())
        _, stamps, _, _ = self._socket.recvmsg(1, STAMP_SPACE)
        after = monotonic_ns()
        seconds, nanoseconds = TIMESPEC.unpack(stamps[0][2])
        return after - before, seconds * 10**9 + nanoseconds - (before + after) // 2
