"""Counts a text's tokens about as a real server does, with no tokenizer.

Each byte is worth part of a token, by its kind. So a text that begins like another has its blocks
end at the same words, and shares them in the prefix cache.
"""

import re
from bisect import bisect_right
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from string import ascii_letters
from zlib import crc32

from msgspec import Struct

_PIECE = re.compile(rb" ?[^ ]{1,16}")  # a word, or part of a text that has no spaces
_NO_MARKS = f" {ascii_letters}".encode()


class Counting(Struct, frozen=True):
    """In tokens. The defaults count words."""

    template: float = 0  # that the server puts before any prompt
    space: float = 1
    byte: float = 0  # of any kind
    mark: float = 0  # a byte that is no space and no letter of ASCII

    def tokens(self, text: str) -> float:
        """Without the template."""
        return self.of_bytes(_plain(text))

    def of_bytes(self, data: bytes) -> float:
        spaces, size, marks = _amounts(data)
        return self.space * spaces + self.byte * size + self.mark * marks

    def read(self, prompt: str, answer: str, block_tokens: int, salt: int) -> tuple[int, list[int]]:
        """The prompt's tokens, and a name for each full block of it and its answer."""
        own = len(pieces := _PIECE.findall(_plain(prompt)))
        pieces += _PIECE.findall(_plain(answer))
        ends = list(accumulate(map(_remembering(self), pieces), initial=self.template))
        edges = range(block_tokens, int(ends[-1]) + 1, block_tokens)
        cuts = [max(0, bisect_right(ends, edge) - 1) for edge in edges]
        checksums = (crc32(b"".join(pieces[since:until])) for since, until in pairwise([0, *cuts]))
        hashes = accumulate(checksums, lambda before, block: hash((before, block)), initial=salt)
        return max(1, round(ends[own])), list(hashes)[1:]


def amounts_in(prompt: str) -> tuple[int, ...]:
    """How many a prompt has of what each field of `Counting` is for."""
    return 1, *_amounts(_plain(prompt))


def _amounts(data: bytes) -> tuple[int, int, int]:
    return data.count(b" "), len(data), len(data.translate(None, _NO_MARKS))


def _plain(text: str) -> bytes:
    """With one space before each word, however a client has joined its messages."""
    return b" ".join([b"", *text.encode(errors="replace").split()])


@cache
def _remembering(counting: Counting) -> Callable[[bytes], float]:
    return lru_cache(maxsize=1 << 16)(counting.of_bytes)
