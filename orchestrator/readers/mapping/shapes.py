"""Flattens a row to its cells, each named by a dotted path. The paths are the row's shape.

An object is a cell, and so is each of its fields, also where it is JSON in a string. Lists stay
whole, unless they hold just one object. Empty cells are left out, so a table's row has the same
shape as the same row in JSON.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from orchestrator.readers.cells import TIME_OF_DAY, from_json
from orchestrator.readers.mapping.names import in_answer, is_answer, leaf, parent, plain, ranks
from orchestrator.readers.messages.history import is_message
from workers.model.target import Json

_DEEPEST, _MOST_NAMES = 7, 300
# Objects that are one value. A schema in them could have a field of any name.
_WHOLE = re.compile(
    r"tools|functions?|toolchoice|(response|output)?format|(response)?(json)?schema|guidedjson|"
    r"structuraltag|logitbias|chattemplatekwargs|structuredoutputs|outputconfig|nvext|extrabody|"
    r"thinking|modelmapinformation|hiddenparams"
)
_TEXTS = {"prompt", "system", "context", "content"}
_DAY = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}")
_SECONDS_AND_NANOS = {"seconds", "nanos"}
_EMPTY = ("{}", "[]")


class Shapes:
    def __init__(self, named: Iterable[str] = ()) -> None:
        """`named` are the user's own paths, which may lead into lists."""
        self._named = [path for path in named if "." in path]
        self._date_and_time: tuple[str, ...] | None = None  # as the first row has them
        self._whole: dict[str, bool] = {}
        self._names: defaultdict[str, set[str]] = defaultdict(set)

    def cells(self, row: Json) -> Json:
        cells: Json = {}
        self._add(cells, row, "", 0)
        if self._date_and_time is None:
            self._date_and_time = _date_and_time(cells)
        if self._date_and_time and cells.keys() >= {*self._date_and_time}:
            joined = " ".join(str(cells.pop(path)).strip() for path in self._date_and_time)
            cells[" ".join(self._date_and_time)] = joined
        for path in self._named:
            if path not in cells and (value := _at(row, path.split("."))) not in (None, "", []):
                cells[path] = value
        return cells

    def note(self, shape: Iterable[str]) -> None:
        """An object whose names are data, such as ids, would make every row a new shape."""
        for path in shape:
            (names := self._names[outer := parent(path)]).add(path)
            if len(names) > _MOST_NAMES:
                self._whole[outer] = True

    def _add(self, cells: Json, fields: Json, prefix: str, depth: int) -> None:
        for name, value in fields.items():
            kind, path = type(value), f"{prefix}{name}" if prefix else name
            if kind is str:
                if not value or value.isspace() or value in _EMPTY:
                    continue
                cells[path] = value
                if value[0] == "{" and self._opens(path, depth):
                    inner = from_json(value)
                    if type(inner) is dict and (
                        _is_logged(inner) or not _TEXTS & ranks(path).keys()
                    ):
                        cells[path] = inner
                        self._add(cells, inner, f"{path}.", depth + 1)
            elif kind is dict and "nanos" in value and value.keys() == _SECONDS_AND_NANOS:
                # That is how protobuf has a time.
                cells[path] = int(value["seconds"]) + int(value["nanos"]) / 1e9
            elif kind is dict or kind is list:
                if value:
                    cells[path] = value
                    if kind is dict and self._opens(path, depth):
                        self._add(cells, value, f"{path}.", depth + 1)
                    elif len(value) == 1 and kind is list and _is_one_object(path, value[0]):
                        self._add(cells, {"0": value[0]}, f"{path}.", depth + 1)
            elif value is not None and (kind is not float or value == value):  # NaN is empty
                cells[path] = value

    def _opens(self, path: str, depth: int) -> bool:
        if (whole := self._whole.get(path)) is None:
            whole = self._whole[path] = depth >= _DEEPEST or bool(_WHOLE.fullmatch(leaf(path)))
        return not whole


def _date_and_time(cells: Json) -> tuple[str, ...]:
    """The cells of a moment that a spreadsheet has in two columns, if it has."""
    found = [
        next(
            (path for path, cell in cells.items() if pattern.fullmatch(str(cell)[:40].strip())),
            None,
        )
        for pattern in (_DAY, TIME_OF_DAY)
    ]
    took = ranks(found[1] or "").keys() & {"duration", "delay"}
    return () if None in found or took else tuple(map(str, found))


def _is_one_object(path: str, item: Any) -> bool:
    """Whether a list's only item has fields of its own to account for."""
    if type(item) is not dict or ranks(path) or in_answer(path) or _WHOLE.fullmatch(leaf(path)):
        return False
    if any(type(value) is list for value in item.values()):
        return False
    return not (is_message(item) or is_answer(path) or item.keys() & {"name", "type", "function"})


def _is_logged(fields: Json) -> bool:
    """A prompt may well be JSON itself, so it is opened only if it is a request, or about one."""
    return (
        isinstance(fields.get("messages") or fields.get("contents"), list)
        or ("model" in fields and bool(fields.keys() & {"prompt", "input"}))
        or "inputBodyJson" in fields
        or "inputTokenCount" in fields
    )


def _at(value: Any, path: list[str]) -> Any:
    for name in path:
        value = from_json(value)
        if isinstance(value, list) and name.lstrip("-").isdecimal():
            value = value[int(name)] if -len(value) <= int(name) < len(value) else None
        elif isinstance(value, dict):
            value = next((v for key, v in value.items() if plain(key) == plain(name)), None)
        else:
            return None
    return value
