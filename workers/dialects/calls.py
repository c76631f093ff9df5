"""The tool calls in one choice of an answer.

Their arguments come in pieces, among reasoning and other calls, and most pieces are skimmed without
being parsed. So all go to one buffer, and this only marks where in it each call's pieces begin.
"""

from collections.abc import Hashable
from itertools import pairwise

from workers.model.said import Call


class Calls:
    def __init__(self) -> None:
        self._names: dict[Hashable, str] = {}
        self._whole: dict[Hashable, str] = {}  # the arguments of a call that came in no pieces
        self._marks: list[tuple[int, Hashable]] = []  # a place in the buffer, and a call or None
        self._ids: dict[int, str] = {}

    def key_of(self, index: int, given_id: str | None, name: str | None) -> Hashable:
        """Some servers give all calls one index, and some give each piece of a call a new id."""
        if given_id and name:
            self._ids[index] = given_id
        return index, self._ids.get(index)

    def name(self, key: Hashable, name: str | None, arguments: str | None = None) -> None:
        """The call is of a function. Its name may come in parts, or again with each piece."""
        known = self._names.get(key, "")
        self._names[key] = known if name == known else known + (name or "")
        if arguments is not None:
            self._whole[key] = arguments

    def mark(self, place: int, key: Hashable) -> None:
        """What follows in the buffer belongs to that call, or with None to no call."""
        if key != (self._marks[-1][1] if self._marks else None):
            self._marks.append((place, key))

    def found_in(self, buffer: bytearray) -> list[Call]:
        pieces = {key: bytearray() for key in self._names}
        for (start, key), (end, _) in pairwise([*self._marks, (len(buffer), None)]):
            if key is not None:
                pieces.setdefault(key, bytearray()).extend(buffer[start:end])
        return [
            Call(self._names.get(key), own.decode() or self._whole.get(key, ""))
            for key, own in pieces.items()
        ]
