"""Messages for the person at the terminal. Results go to stdout, and all else to stderr."""

import json
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_TICK_S, _FIRST_WORD_S, _REMIND_S = 0.25, 1.25, 10


@dataclass(eq=False)
class _Wait:
    done: threading.Event
    reached: str = ""


_waits: list[_Wait] = []


def printable(text: str) -> str:
    """`text` without the control characters with which a server's text could control the terminal."""
    return _CONTROLS.sub(" ", text)


def one_line(text: str, most: int = 200) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def first_of(items: Sequence[object], most: int, between: str = ", ") -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return between.join(map(str, items[:most])) + more


def number(value: float | None) -> str:
    """About three significant digits, but all those before the decimal point."""
    if value is None:
        return "-"
    if abs(value) >= 100 or not value:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 570:
        return f"{seconds / 60:.2g} min"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100% unless it is."""
    if share is None:
        return "-"
    if not 0 < share < 1:
        return f"{share:.0%}"
    places = next((places for places in (1, 2, 3) if 0 < round(share * 100, places) < 100), 4)
    return f"{share * 100:.{places}f}".removesuffix(".0") + "%"


def shown(value: object) -> str:
    """A setting's value, as short text."""
    if value is None:
        return "not set"
    if isinstance(value, float):
        return f"{value:.10g}"
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return one_line(value)


def say(message: str) -> None:
    _print(message, sys.stderr)


def show(result: str) -> None:
    _print(result, sys.stdout)


def _print(text: str, stream: TextIO) -> None:
    """A closed pipe or terminal, as after `| head`, must not end a run."""
    try:
        print(printable(text), file=stream, flush=True)
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextmanager
def waiting(what: str | None) -> Iterator[None]:
    """Says what a long wait is for, and again now and then.

    Only the innermost of nested waits prints. Pass None for a wait that prints its own messages.
    """
    wait = _Wait(threading.Event())

    def remind() -> None:
        waited_s, next_s = 0.0, _FIRST_WORD_S
        while what and not wait.done.wait(_TICK_S):
            waited_s += _TICK_S * (_waits[-1:] == [wait])
            if waited_s >= next_s:
                told = f"{what}: {wait.reached}..." if wait.reached else f"{what}..."
                say(told if next_s == _FIRST_WORD_S else f"{told} {waited_s:.0f} s")
                next_s = waited_s + max(_REMIND_S, waited_s / 5)

    _waits.append(wait)
    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        wait.done.set()
        _waits.remove(wait)


def progress(reached: str) -> None:
    """How far the innermost wait has got, for its next message."""
    for wait in _waits[-1:]:
        wait.reached = reached
