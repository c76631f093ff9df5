"""An engine's KV cache, whose free part is its prefix cache.

Memory comes in blocks of a few tokens. A full block is named by a hash of all the tokens up to its
end, so requests that begin alike hold the same blocks, and those count once. A block that no
request holds any longer stays cached until its room is needed. The least recently used go first,
and a request's last blocks go before its first, which more requests are likely to share.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from zlib import crc32


def block_hashes(tokens: list[str], block_tokens: int, salt: int = 0) -> list[int]:
    """A name for each full block. Python hashes numbers alike in every process, unlike strings."""
    texts = map(" ".join, zip(*[iter(tokens)] * block_tokens, strict=False))
    checksums = map(crc32, map(str.encode, texts))
    return list(accumulate(checksums, lambda before, own: hash((before, own)), initial=salt))[1:]


class KvCache:
    def __init__(self, blocks: int, most_cached: int) -> None:
        self.blocks = self.free = blocks  # free blocks include the cached ones
        self.holders: dict[int, int] = {}  # how many requests hold each named block
        self.cached = OrderedDict[int, None]()  # blocks that none holds, the next to go first
        self._most_cached = most_cached

    def hits(self, hashes: Sequence[int]) -> int:
        """How many of these blocks, from the first on, need not be computed."""
        holders, cached = self.holders, self.cached
        for place, block in enumerate(hashes):
            if block not in holders and block not in cached:
                return place
        return len(hashes)

    def held(self, hashes: Sequence[int]) -> int:
        """How many of these blocks another request could share without taking a free one."""
        return sum(map(self.holders.__contains__, hashes))

    def take(self, count: int, filled: Sequence[int] = ()) -> None:
        """Give a request `count` more blocks, and name those of its blocks that are now full."""
        self.free -= count
        holders, cached = self.holders, self.cached
        for block in filled:
            if block in holders:
                holders[block] += 1
                self.free += 1
            else:
                holders[block] = 1
                if block in cached:
                    del cached[block]
        self._evict()

    def release(self, count: int, named: Sequence[int]) -> None:
        """Take back all `count` blocks of a request, of which the first have these names."""
        self.free += count
        holders, cached = self.holders, self.cached
        for block in reversed(named):
            if others := holders.pop(block) - 1:
                holders[block] = others
                self.free -= 1
            else:
                cached[block] = None
        self._evict()

    def _evict(self) -> None:
        for _ in range(len(self.cached) - min(self.free, self._most_cached)):
            self.cached.popitem(last=False)
