"""Ctrl-C and SIGTERM, turned into a request to wind up while there are records to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PRESSES_TO_QUIT = 3  # wrappers such as `timeout` and `uv run` may deliver one Ctrl-C twice


@contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields the list of signals received so far. Whoever insists still gets `KeyboardInterrupt`."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: object) -> None:
        received.append(number)
        if len(received) >= _PRESSES_TO_QUIT:
            raise KeyboardInterrupt

    before = [signal.signal(number, note) for number in _SIGNALS]
    try:
        yield received
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)
