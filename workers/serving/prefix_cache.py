"""The simulator's prefix cache: whole blocks of tokens, of which the least recently used go first."""

from collections import OrderedDict

_BLOCK_TOKENS = 16


class PrefixCache:
    def __init__(self, tokens: int) -> None:
        self._room, self._blocks = tokens // _BLOCK_TOKENS, OrderedDict[int, None]()

    @property
    def use(self) -> float:
        return len(self._blocks) / self._room if self._room else 0

    def clear(self) -> None:
        self._blocks.clear()

    def hits(self, blocks: list[int]) -> int:
        """How many tokens at the start of a prompt it holds."""
        missing = (place for place, block in enumerate(blocks) if block not in self._blocks)
        return _BLOCK_TOKENS * next(missing, len(blocks))

    def add(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prompt's end goes before its start
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._room:
            self._blocks.popitem(last=False)


def blocks_of(words: list[str], known: list[int] | None = None) -> list[int]:
    """A hash of the words up to the end of each block. `known` are the first of those."""
    blocks = list(known or ())
    for end in range(_BLOCK_TOKENS * (len(blocks) + 1), len(words) + 1, _BLOCK_TOKENS):
        blocks.append(hash((*blocks[-1:], *words[end - _BLOCK_TOKENS : end])))
    return blocks
