"""A dataset's rows as its file has them, for `dataset.check`. Memory holds only their offsets."""

from array import array
from bisect import bisect_left

import cloudpickle

from orchestrator.readers.shared_file import SharedFile


class Originals:
    def __init__(self) -> None:
        self._file, self._numbers, self._offsets = SharedFile(), array("q"), array("q", [0])

    def add(self, number: int, row: object) -> None:
        """In the order of their numbers."""
        self._numbers.append(number)
        self._offsets.append(self._offsets[-1] + self._file.file.write(cloudpickle.dumps(row)))

    def finish(self) -> None:
        self._file.file.flush()

    def pickled(self, number: int) -> bytes:
        place = bisect_left(self._numbers, number)
        return bytes(self._file[self._offsets[place] : self._offsets[place + 1]])
