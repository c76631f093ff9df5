"""How much of each row's first prompt an earlier row also began with, for the ideal cache share.

Rows share an opening where their tools and all but their last message are the same, as with a system
prompt; and as far as all the rows of the file begin alike. Shares are by characters.
"""

import os
from array import array

import numpy as np
from numpy.typing import NDArray

from orchestrator.readers.opening import SHORTEST_CHARS
from orchestrator.scenario.schema import Audio, Images, Source
from workers.dialects.query import is_text, text_of
from workers.model.session import Step, content_parts


class SharedStarts:
    def __init__(self, source: Source) -> None:
        self._has_media = (source.images, source.audio) != (Images(), Audio())
        self._hashes, self._chars, self._prompt_chars = array("q"), array("q"), array("q")
        self._common: str | None = None

    def add(self, step: Step) -> None:
        """The first step of the file's next row. Characters cannot tell the share beside media."""
        contents = [message.get("content") for message in step.messages()]
        parts = (part for content in contents for part in content_parts(content))
        texts = [str((step.body or {}).get("tools") or ""), *map(text_of, contents)]
        if self._has_media or step.generated or not all(map(is_text, parts)):
            texts = []
        opening, prompt = "".join(texts[:-1]), "".join(texts)
        self._hashes.append(hash(opening))
        self._chars.append(len(opening))
        self._prompt_chars.append(len(prompt))
        if self._common is None:
            self._common = prompt
        elif not prompt.startswith(self._common):
            self._common = os.path.commonprefix([prompt, self._common])  # noqa: RUF071

    def shares(self, order: NDArray[np.int64]) -> NDArray[np.float32]:
        """For the rows in the order of sending: on the first pass through them, and on later ones."""
        common = len(self._common or "") if len(order) > 1 else 0
        later = np.maximum(np.asarray(self._chars)[order], common)
        first = later.copy()
        first[np.unique(np.asarray(self._hashes)[order], return_index=True)[1]] = common
        first[0] = 0
        if not (first >= SHORTEST_CHARS).any():  # no two rows share anything
            later = first
        chars = np.array([first, later])
        shares = chars * (chars >= SHORTEST_CHARS) / np.asarray(self._prompt_chars)[order].clip(1)
        return np.asarray(shares, np.float32)
