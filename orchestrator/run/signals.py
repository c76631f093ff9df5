"""Ctrl-C, SIGTERM and SIGHUP, deferred so that a run can stop its load and save its records."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PRESSES_TO_QUIT = 3  # wrappers such as `timeout` and `uv run` may deliver one Ctrl-C twice


def ending_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the list of signals received so far. The third one raises `KeyboardInterrupt`."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) - received.count(signal.SIGHUP) >= _PRESSES_TO_QUIT:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, note) for number in ending_signals()}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
