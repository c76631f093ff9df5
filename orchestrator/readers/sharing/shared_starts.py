"""How much of each row's first prompt an earlier row also began with, for the ideal cache share.

Rows share an opening where their tools and all but their last message are the same, as with a system
prompt; and as far as all the rows of the file begin alike. Shares are by characters.

A row with an answer in it may be a later turn of any other row. Only a file with such rows takes a
second pass, which compares its whole prompts.
"""

from array import array
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from orchestrator.console import waiting
from orchestrator.readers.sharing.keys import key_of
from orchestrator.readers.sharing.opening import SHORTEST_CHARS, Opening
from orchestrator.readers.sharing.sorting import common_bytes, in_order, shared_with_earlier
from orchestrator.scenario.schema import Audio, Images, Source
from workers.dialects.query import is_text, text_of
from workers.model.session import Step, content_parts


class SharedStarts:
    def __init__(self, source: Source) -> None:
        self._adds_media = (source.images, source.audio) != (Images(), Audio())
        self._hashes, self._chars, self._prompt_chars = array("q"), array("q"), array("q")
        self._tools: str | None = None  # of the latest row
        self._alike = True  # all rows are text, and have those tools
        self._has_history = False

    def add(self, step: Step) -> None:
        """The first step of the file's next row. Characters cannot tell the share beside media."""
        if texts := None if self._adds_media else _texts(step):
            tools = str(step.body.get("tools") or "") if step.body else ""
            last, opening = texts.pop(), tools + "".join(texts)
            if tools != self._tools:
                self._alike &= self._tools is None
                self._tools = tools
            if len(texts) > 1 and not self._has_history:
                roles = (part.get("role") for part in step.parts if isinstance(part, dict))
                self._has_history = "assistant" in roles
        else:
            last = opening = ""
            self._alike = False
        self._hashes.append(hash(opening))
        self._chars.append(len(opening))
        self._prompt_chars.append(len(opening) + len(last))

    def shares(
        self, order: NDArray[np.int64], opening: Opening, steps: Iterable[Step]
    ) -> NDArray[np.float32]:
        """For the rows in the order of sending: on the first pass through them, and on later ones.

        `steps` are their first, in that order.
        """
        common = len(self._tools or "") + opening.chars if self._alike and len(order) > 1 else 0
        sizes = np.asarray(self._prompt_chars)[order]
        if self._has_history:
            with waiting("Finding what the dataset's prompts share"):
                found = _shares_of_earlier(steps) * (sizes > 0)
            opens = common * (common >= SHORTEST_CHARS) / sizes.clip(1)
            return np.array([found, np.maximum(found, opens)], np.float32)
        later = np.maximum(np.asarray(self._chars)[order], common)
        first = later.copy()
        first[np.unique(np.asarray(self._hashes)[order], return_index=True)[1]] = common
        first[0] = 0
        if not (first >= SHORTEST_CHARS).any():  # no two rows share anything
            later = first
        chars = np.array([first, later])
        shares = chars * (chars >= SHORTEST_CHARS) / sizes.clip(1)
        return np.asarray(shares, np.float32)


def _shares_of_earlier(steps: Iterable[Step]) -> NDArray[np.float64]:
    """The most of each prompt that any one before it began with."""
    order, common, sizes, before = array("q"), array("q"), array("q"), b""
    for key, number in in_order(map(key_of, steps)):
        order.append(number)
        common.append(common_bytes(before, key))
        sizes.append(len(before := key))
    shared = shared_with_earlier(np.asarray(common), np.asarray(order))
    shares = np.empty(len(order))
    shares[order] = shared * (shared >= SHORTEST_CHARS) / np.asarray(sizes).clip(1)
    return shares


def _texts(step: Step) -> list[str] | None:
    """Of each message. None if any is generated, or has media."""
    texts = []
    for part in step.parts:
        if isinstance(part, str):
            texts.append(part)
        elif not isinstance(part, dict):
            return None
        elif isinstance(content := part.get("content"), str):
            texts.append(content)
        elif all(map(is_text, content_parts(content))):
            texts.append(text_of(content))
        else:
            return None
    return texts
