"""Counts a text's tokens about as a real server does, with no tokenizer.

Each byte is worth part of a token, by its kind. So a text that begins like another has its blocks
end at the same bytes, and shares them in the prefix cache.
"""

from functools import cache
from itertools import accumulate, pairwise
from zlib import crc32

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_BYTES = [bytes([code]) for code in range(256)]
_SPACES = np.array([each.isspace() for each in _BYTES])
_MARKS = ~_SPACES & ~np.array([each.isalpha() for each in _BYTES])
_KINDS = np.column_stack([_SPACES, np.ones(256), _MARKS])


class Counting(Struct, frozen=True):
    """In tokens. The defaults count words."""

    template: float = 0  # that the server puts before any prompt
    space: float = 1
    byte: float = 0  # of any kind
    mark: float = 0  # a byte that is no space and no letter of ASCII

    def tokens(self, text: str) -> float:
        """Without the template."""
        return float(amounts_in(text)[1:] @ (self.space, self.byte, self.mark))

    def read(self, prompt: str, answer: str, block_tokens: int, salt: int) -> tuple[int, list[int]]:
        """The prompt's tokens, and a name for each full block of it and its answer."""
        data = (own := _plain(prompt)) + _plain(answer)
        ends = _weights(self).take(np.frombuffer(data, np.uint8)).cumsum() + self.template
        cuts = ends.searchsorted(np.arange(block_tokens, ends[-1], block_tokens), "right").tolist()
        checksums = (crc32(data[since:until]) for since, until in pairwise([0, *cuts]))
        hashes = accumulate(checksums, lambda before, own: hash((before, own)), initial=salt)
        return max(1, round(ends[len(own) - 1])), list(hashes)[1:]


def amounts_in(prompt: str) -> NDArray[np.float64]:
    """How many a prompt has of what each field of `Counting` is for."""
    data = np.frombuffer(_plain(prompt), np.uint8)
    return np.append(1, np.bincount(data, minlength=256) @ _KINDS)


def _plain(text: str) -> bytes:
    """With one space before each word, however a client has joined its messages."""
    return b" " + b" ".join(text.encode(errors="replace").split())


@cache
def _weights(counting: Counting) -> NDArray[np.float64]:
    return np.asarray(_KINDS @ (counting.space, counting.byte, counting.mark))
