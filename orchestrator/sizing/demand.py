"""A day's demand, from a list or a file, as the most requests a second in each hour."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime

import numpy as np

from orchestrator.console import first_of, one_line
from orchestrator.errors import InputError
from orchestrator.readers.cells import number
from orchestrator.readers.entry import BadRow
from orchestrator.readers.files.progress import Progress
from orchestrator.readers.files.rows import read_rows, read_text
from orchestrator.scenario.schema import Source
from orchestrator.scenario.secrets import mask_url

HOURS = 24
_MOST_ROWS, _MOST_CHARS = 100_000, 5_000_000
_TIME = re.compile(r"hours?( ?of ?day)?|hr|h|time( ?of ?day| ?stamp)?|date ?time|when|start", re.I)
_RATE = re.compile(r"[rq]ps|rate|demand|load|(req(uest)?s?|queries) ?(/|per)? ?s(ec(ond)?)?", re.I)
_OTHER_UNIT = re.compile(r"[rq]p[mh]|.*(/|per) ?(m|min(ute)?|h|hr|hour|day)|requests|count", re.I)
_CLOCK = re.compile(r"(\d{1,2})(?::(\d\d))?(?::\d\d)? ?(?:([ap])\.?m\.?)?", re.I)
_EXAMPLE = 'Give it a column "requests_per_s", and if the rows are not even, one "time" like 13:30.'


def by_hour(given: list[float] | str) -> list[float]:
    """A value holds from its time until the next one's. With no times, they divide the day evenly."""
    rates, starts_h = (given, None) if isinstance(given, list) else _read(given)
    starts_h = starts_h or [HOURS * place / len(rates) for place in range(len(rates))]
    highest = dict[float, float]()  # of several days
    for start_h, rate in zip(starts_h, rates, strict=True):
        highest[start_h] = max(rate, highest.get(start_h, 0))
    times_h = np.array(sorted(highest))

    def peak(hour: int) -> float:
        first, last = times_h.searchsorted(hour + 1e-9) - 1, times_h.searchsorted(hour + 1 - 1e-9)
        return max(highest[times_h[place]] for place in range(first, last))

    return list(map(peak, range(HOURS)))


def _read(path: str) -> tuple[list[float], list[float] | None]:
    shown, rates, starts_h = mask_url(path), list[float](), list[float]()
    try:
        for place, row in _rows(path):
            if len(rates) >= _MOST_ROWS:
                raise BadRow(f"it is past the limit of {_MOST_ROWS:,} rows.", place)
            rate, time = _cells(row, place)
            rates.append(_number(rate, place))
            starts_h += [] if time is None else [_hour(time, place)]
    except BadRow as error:
        raise InputError(f"search.demand: {shown}, {error.place}: {error}") from None
    if not any(rates):
        raise InputError(f"search.demand: {shown} has no demand above 0. {_EXAMPLE}")
    return rates, starts_h if len(starts_h) == len(rates) else None


def _rows(path: str) -> Iterator[tuple[str, Mapping[str, object]]]:
    def is_header(cells: list[str]) -> bool:
        return any(_RATE.fullmatch(_plain(cell)) or _TIME.fullmatch(_plain(cell)) for cell in cells)

    words = read_text(path, None, _MOST_CHARS, []).splitlines()
    if all(re.fullmatch(r"\s*[\d.]*\s*", word) for word in words):  # one column with no name
        yield from ((f"line {n}", {"0": word}) for n, word in enumerate(words, 1) if word.strip())
        return
    for place, row in read_rows(Source(), path, is_header, [], Progress(0)):
        if isinstance(row, BadRow):
            raise BadRow(str(row), place)
        if not (isinstance(row, str) and is_header([row])):
            yield place, row if isinstance(row, dict) else {"0": row}


def _cells(row: Mapping[str, object], place: str) -> tuple[object, object | None]:
    """The rate, and any time."""
    names = [name for name in row if not re.fullmatch(r"\s*column_\d+", name)] or list(row)
    if all(name.isdecimal() for name in names) and len(names) <= 2:  # it has no header
        return row[names[-1]], row[names[0]] if len(names) == 2 else None
    times = [name for name in names if _TIME.fullmatch(_plain(name))]
    others = [name for name in names if name not in times]
    rates = [name for name in others if _RATE.fullmatch(_plain(name))] or others
    if (
        len(rates) != 1
        or len(times) > 1
        or _OTHER_UNIT.fullmatch(_plain(rates[0]))
        or _is_number(rates[0])
    ):
        found = first_of([f'"{one_line(name, 40)}"' for name in names], 8)
        raise BadRow(
            f"it is not clear that a column has requests a second. Found {found}. {_EXAMPLE}", place
        )
    return row[rates[0]], row[times[0]] if times else None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.replace("/", " per ")).strip()


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[\d.,: ]+", text))


def _number(cell: object, place: str) -> float:
    if (rate := number(cell, strict=False)) is not None and rate >= 0:
        return rate
    raise BadRow(f'"{one_line(str(cell), 40)}" is no rate. Write it like 1200 or 12.5.', place)


def _hour(cell: object, place: str) -> float:
    text = str(cell).strip().removesuffix(".0")
    if (clock := _CLOCK.fullmatch(text)) and int(clock[1]) <= HOURS and int(clock[2] or 0) < 60:
        hour = int(clock[1]) % 12 + 12 * (clock[3].lower() == "p") if clock[3] else int(clock[1])
        return hour % HOURS + int(clock[2] or 0) / 60
    with suppress(ValueError):
        when = datetime.fromisoformat(text)
        if len(text) > len("2000-01-01"):
            return when.hour + when.minute / 60
    raise BadRow(f'"{one_line(text, 40)}" is no time of day. Write it like 13 or 13:30.', place)
