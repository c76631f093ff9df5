"""Text of an exact token length, made without a tokenizer.

The driver cuts a text into units at spaces, where tokenizers also cut, and counts each unit once.
The length of any run of units is then a subtraction. A passage is a header, a run of units, and
padding; header and padding are words of one token each. The header makes the passage unique, so a
prefix cache matches two passages only when their keys are equal.

A trace's prompt may have thousands of short blocks, each named by an id. They are made in bulk from
a corpus of one-token units: three words and a place in the corpus follow from the id.
"""

from array import array
from bisect import bisect_right
from functools import lru_cache
from hashlib import blake2b

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

HEADER_WORDS = 8
_BLOCK_HEADER_WORDS, _LONGEST_BLOCK = 3, 4096


class Passage(Struct, array_like=True, frozen=True, tag=0):
    """The same salt, family and serial number give the same text on every machine.

    A shorter passage is the start of a longer one.
    """

    family: int
    serial: int
    tokens: int


class Blocks(Struct, array_like=True, frozen=True, tag=1):
    """Blocks of `size` tokens, the last of which may be cut short. Equal ids give equal text."""

    family: int
    runs: bytes  # the ids, run-length encoded: each run's first id, and then each run's length
    size: int
    tokens: int

    @staticmethod
    def of(family: int, ids: NDArray[np.uint64], size: int, tokens: int) -> "Blocks":
        breaks = np.ones(len(ids) + 1, np.bool_)
        breaks[1:-1] = ids[1:] - ids[:-1] != 1
        (edges,) = breaks.nonzero()
        lengths = (edges[1:] - edges[:-1]).astype(np.uint64)
        return Blocks(family, ids[edges[:-1]].tobytes() + lengths.tobytes(), size, tokens)

    @property
    def ids(self) -> NDArray[np.uint64]:
        firsts, lengths = np.frombuffer(self.runs, np.uint64).reshape(2, -1)
        bases = np.repeat(firsts - (lengths.cumsum() - lengths), lengths.astype(np.int64))
        return np.asarray(bases + np.arange(len(bases), dtype=np.uint64))[
            : -(-self.tokens // self.size)
        ]


def scrambled(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A one-to-one hash: the last steps of the SplitMix64 generator."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))


@lru_cache(1024)
def _origin(salt: str, family: int) -> int:
    return int.from_bytes(blake2b(f"{salt}/{family}".encode(), digest_size=8).digest())


class Corpus(Struct, frozen=True):
    salt: str
    words: list[str]  # each is one token, with or without a space before it
    text: str  # the units, each led by its space
    unit_chars: "array[int]"  # where each unit starts in `text`, then where the last one ends
    unit_tokens: "array[int]"  # the tokens before each of those places

    def compose(self, parts: list[Passage | Blocks]) -> str:
        texts = [self._passage(p) if isinstance(p, Passage) else self._blocks(p) for p in parts]
        return "".join(texts)[1:]

    def _blocks(self, blocks: Blocks) -> str:
        size, words, text, ids = blocks.size, self.words, self.text, blocks.ids
        if not _BLOCK_HEADER_WORDS <= size <= _LONGEST_BLOCK:
            sizes = [min(size, blocks.tokens - n * size) for n in range(len(ids))]
            each = map(Passage, [blocks.family] * len(ids), ids.tolist(), sizes)
            return "".join(map(self._passage, each))
        keys = scrambled(ids + np.uint64(_origin(self.salt, blocks.family)))
        chars = np.frombuffer(self.unit_chars, np.int32)
        firsts = (scrambled(keys) % np.uint64(len(chars) - size)).astype(np.int64)
        headers = [((keys >> np.uint64(at)) % np.uint64(len(words))).tolist() for at in (0, 20, 40)]
        spans = chars[firsts].tolist(), chars[firsts + size - _BLOCK_HEADER_WORDS].tolist()
        texts = [
            f" {words[a]} {words[b]} {words[c]}{text[start:end]}"
            for a, b, c, start, end in zip(*headers, *spans, strict=True)
        ]
        if spare := len(ids) * size - blocks.tokens:
            texts[-1] = texts[-1].rsplit(" ", spare)[0]
        return "".join(texts)

    def _passage(self, passage: Passage) -> str:
        family, serial, tokens = passage.family, passage.serial, passage.tokens
        words, vocabulary = self.words, len(self.words)
        draws = memoryview(blake2b(f"{self.salt}/{family}/{serial}".encode()).digest()).cast("I")
        # Counting through the vocabulary keeps even the first token apart between neighbours.
        header = [_origin(self.salt, family) + serial, *draws[1:HEADER_WORDS]][:tokens]
        parts = [" " + words[draw % vocabulary] for draw in header]

        missing = tokens - len(header)
        chars, counts = self.unit_chars, self.unit_tokens
        units = len(chars) - 1
        first = draws[0] % units
        while missing:
            last = bisect_right(counts, counts[first] + missing, first) - 1
            parts.append(self.text[chars[first] : chars[last]])
            missing -= counts[last] - counts[first]
            if last < units:
                break
            first = 0
        parts += [" " + words[(draws[-1] + 7919 * i) % vocabulary] for i in range(missing)]
        return "".join(parts)
