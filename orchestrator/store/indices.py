"""Sets of request indices, at a bit each. They tell which records have been read before."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ONE = np.uint64(1)


class Indices(NamedTuple):
    """Only the 64-bit words that have any bit set, so that a shard's set is small enough to send."""

    places: NDArray[np.int64]  # of each word, in order
    words: NDArray[np.uint64]

    @staticmethod
    def of(ordered: NDArray[np.int64]) -> "Indices":
        firsts = np.flatnonzero(np.diff(ordered >> 6, prepend=-1))
        return Indices(ordered[firsts] >> 6, np.bitwise_or.reduceat(_bits(ordered), firsts))

    @property
    def size(self) -> int:
        return int(np.count_nonzero(np.unpackbits(self.words.view(np.uint8))))

    def holds(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        if not len(self.places):
            return np.zeros(len(indices), bool)
        at = self.places.searchsorted(indices >> 6).clip(max=len(self.places) - 1)
        return np.asarray((self.places[at] == indices >> 6) & (self.words[at] & _bits(indices) > 0))


NO_INDICES = Indices(np.zeros(0, np.int64), np.zeros(0, np.uint64))


class Seen:
    def __init__(self) -> None:
        self._words = np.zeros(0, np.uint64)

    def add(self, indices: Indices) -> Indices:
        """Returns those of them that it had already."""
        if (size := int(indices.places.max(initial=0)) + 1) > len(self._words):
            self._words = np.append(self._words, np.zeros(size, np.uint64))
        before = self._words[indices.places]
        self._words[indices.places] = before | indices.words
        both = before & indices.words
        return Indices(indices.places[both > 0], both[both > 0])


def _bits(indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    return _ONE << (indices & 63).astype(np.uint64)
