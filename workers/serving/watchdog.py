"""Runs a server, and ends it and all its descendants when our standard input closes.

However the actor dies, even by SIGKILL, the kernel closes its end of that pipe. We leave the
actor's session and process tree first, so that whatever kills the actor's process group spares us.

Run as a script. In: one JSON line, [arguments, environment], and then the names of signals for the
server and its descendants. Out: the server's log on stderr; on stdout its process id, and then its
exit status once nothing of it is left.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

_GRACE_S = 2
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT in its workers
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if sys.platform == "linux":  # adopt descendants that leave the server's process group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    arguments, environment = json.loads(sys.stdin.readline())
    try:
        server = subprocess.Popen(
            arguments, env=environment, stdin=subprocess.DEVNULL, stdout=2, start_new_session=True
        )
    except OSError as error:
        print(f"cannot run {arguments[0]}: {error.strerror}", file=sys.stderr, flush=True)
        print(0, 127)
        return
    try:
        print(server.pid, flush=True)
        while server.poll() is None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                if not (names := os.read(0, 4096).split()):
                    break
                for name in names:
                    signal_all(server.pid, [os.getpid()], signal.Signals[name.decode()])
    finally:
        _end(server)
    with suppress(OSError):
        print(server.returncode, flush=True)


def signal_all(group: int, roots: list[int], number: int) -> None:
    """Signal a process group, and `roots` with their descendants, but never this process."""
    parents, family = _parents(), list(roots)
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    with suppress(OSError):
        os.killpg(group, number)
    for member in set(family) - {os.getpid()}:
        with suppress(OSError):
            os.kill(member, number)


def _end(server: "subprocess.Popen[bytes]") -> None:
    signal_all(server.pid, [os.getpid()], signal.SIGCONT)
    with suppress(OSError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_GRACE_S)
    with suppress(OSError):
        os.killpg(server.pid, signal.SIGKILL)
    server.wait()
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if not (orphans := [pid for pid, parent in _parents().items() if parent == os.getpid()]):
            break
        for orphan in orphans:
            with suppress(OSError):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, os.WNOHANG)
        time.sleep(0.02)


def _parents() -> dict[int, int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    return parents


if __name__ == "__main__":
    main()
