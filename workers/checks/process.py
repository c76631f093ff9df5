"""An `Examiner` in a process of its own, at a low priority.

A user's check may be slow, hold the interpreter, hang or crash. None of that may delay the load.
"""

import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

from workers.checks.examine import Checked, Examiner, Rules
from workers.model.said import RAISED

LONGEST_S = 20  # for one answer
_IMPORT_S, _NICENESS = 110, 10
_MAIN = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
)


class CannotCheck(Exception):
    """The process did not start."""


class ExaminerProcess:
    """It is called as an `Examiner` is, and starts again after it has died."""

    def __init__(self, rules: list[Rules]) -> None:
        self._rules = rules
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is not None:
            return
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # a check may print answers, and a job's output is a log
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # it outlives Ctrl-C, and ends when its socket closes
            )
        self._connection = Connection(ours.detach())
        try:
            self._connection.send(self._rules)
            problem = self._connection.recv()
        except (EOFError, OSError):
            problem = "its process died"
        if problem:
            self.close()
            raise CannotCheck(problem)

    def __call__(self, dataset: int, encoded: bytes, row: bytes | None) -> Checked | None:
        self.start()
        try:
            self._connection.send((dataset, encoded, row))
            found: Checked | None = self._connection.recv()
        except (EOFError, OSError):
            self.close()
            if self._rules[dataset].function is None:
                return Checked("no_schema", "the validator crashed, or did not finish")
            return Checked("wrong", f"{RAISED} no error, but crashed or took over {LONGEST_S} s")
        return found

    def kill(self) -> None:
        """From another thread, this ends a call that is under way."""
        if (process := self._process) is not None:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            self._connection.close()


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.alarm(_IMPORT_S)  # which ends this process, even if nobody else is left to
    try:
        examiner = Examiner(connection.recv())
    except Exception as error:  # whatever the user's module does as it is imported
        connection.send(traceback.format_exception_only(error)[-1].strip())
        return
    connection.send(None)
    os.nice(_NICENESS)
    while True:
        signal.alarm(0)
        asked = connection.recv()
        signal.alarm(LONGEST_S)
        connection.send(examiner(*asked))
