"""Text of an exact token length, made without a tokenizer.

The driver cuts a text into units at spaces, where tokenizers also cut, and counts each unit once.
The length of any run of units is then a subtraction. A passage is a header, a run of units, and
padding; header and padding are words of one token each. The header makes the passage unique, so a
prefix cache matches two passages only when their keys are equal.
"""

from array import array
from bisect import bisect_right
from hashlib import blake2b

from msgspec import Struct

HEADER_WORDS = 8


class Passage(Struct, array_like=True, frozen=True):
    """The same salt, family and serial number give the same text on every machine."""

    family: int
    serial: int
    tokens: int


class Corpus(Struct, frozen=True):
    salt: str
    words: list[str]  # each is one token, with or without a space before it
    text: str  # the units, each led by its space
    unit_chars: "array[int]"  # where each unit starts in `text`, then where the last one ends
    unit_tokens: "array[int]"  # the tokens before each of those places

    def compose(self, passages: list[Passage]) -> str:
        return "".join([self._passage(passage) for passage in passages])[1:]

    def _passage(self, passage: Passage) -> str:
        family, serial, tokens = passage.family, passage.serial, passage.tokens
        words, vocabulary = self.words, len(self.words)
        draws = memoryview(blake2b(f"{self.salt}/{family}/{serial}".encode()).digest()).cast("I")
        # Counting through the vocabulary keeps even the first token apart between neighbours.
        origin = int.from_bytes(blake2b(f"{self.salt}/{family}".encode()).digest()[:4])
        header = [origin + serial, *draws[1:HEADER_WORDS]][:tokens]
        parts = [" " + words[draw % vocabulary] for draw in header]

        missing = tokens - len(header)
        chars, counts = self.unit_chars, self.unit_tokens
        units = len(chars) - 1
        first = draws[0] % units
        while missing:
            last = bisect_right(counts, counts[first] + missing) - 1
            parts.append(self.text[chars[first] : chars[last]])
            missing -= counts[last] - counts[first]
            if last < units:
                break
            first = 0
        parts += [" " + words[(draws[-1] + 7919 * i) % vocabulary] for i in range(missing)]
        return "".join(parts)
