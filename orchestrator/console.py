"""Messages for the person at the terminal. Results go to stdout, and all else to stderr."""

import json
import re
import sys

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` without the control characters by which a server's words could drive a terminal."""
    return _CONTROLS.sub(" ", text)


def one_line(text: str, most: int = 200) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= most else text[: most - 3] + "..."


def counted(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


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
    print(printable(message), file=sys.stderr, flush=True)


def show(result: str) -> None:
    print(printable(result), flush=True)
