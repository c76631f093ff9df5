"""What becomes of prompts that are too long for the model: `dataset.too_long`."""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from orchestrator.console import counted, percent
from orchestrator.errors import InputError
from orchestrator.prompts.generated import MESSAGE_TOKENS, TEMPLATE_TOKENS
from orchestrator.prompts.graphs import only
from orchestrator.readers.entry import Entry
from orchestrator.readers.sharing.opening import plain_text, with_text
from workers.dialects.query import text_of
from workers.model.corpus import Blocks, Passage
from workers.model.session import GENERATED, Part, Step

_MAY_BE_MEDIA_BYTES = 16_000
_FEW_SHARE = 0.01
_FEW, _FEW_AT_MOST = 3, 0.05  # in a small file: so many requests, up to this share
_CHOICES = {
    "skip": "leaves them out",
    "truncate": "cuts those that have no history",
    "send": "sends them as they are",
}


class Fitting:
    def __init__(self, limit: int | None, policy: str | None, count: Callable[[str], int]) -> None:
        self.longest = 0  # an upper bound on any request's tokens, with its answer
        self._limit, self._policy, self._count = limit, policy, count
        self._changed = Counter[str]()
        self._requests = 0

    def fits(self, entry: Entry, encoded_bytes: int, usual_output: int) -> bool:
        """Whether it surely does: a token is at least a byte. Each entry is given to this first."""
        # Each message takes more bytes than its marks take tokens.
        size = encoded_bytes + TEMPLATE_TOKENS
        for step in entry.steps:
            size += (step.input_tokens or 0) + (usual_output or step.output_tokens or 0)
        if encoded_bytes > _MAY_BE_MEDIA_BYTES or size > (self._limit or size):
            size = max(self._sizes(entry, usual_output, _bytes_in))
        if size > self.longest:
            self.longest = size
        self._requests += len(entry.steps)
        return self._limit is None or size <= self._limit

    def fitted(self, entry: Entry, usual_output: int) -> Entry | None:
        """The entry after `dataset.too_long` is applied. Steps that wait for a dropped one go too."""
        assert self._limit is not None
        gone = set[int]()
        for place, size in enumerate(self._sizes(entry, usual_output, self._count)):
            step, excess = entry.steps[place], size - self._limit
            if self._policy == "send":
                self._changed["sent"] += excess > 0
            elif gone.intersection(step.after):
                gone.add(place)
            elif excess > 0 and self._policy == "truncate" and _truncate(step, excess, self._count):
                self._changed["cut"] += 1
            elif excess > 0:
                gone.add(place)
        self._changed["left out"] += len(gone)
        kept = [place for place in range(len(entry.steps)) if place not in gone]
        entry.steps, entry.replies = only(entry.steps, kept), [entry.replies[p] for p in kept]
        return entry if kept else None

    def check(self, shown: str, key: str) -> None:
        """Without the longest prompts the load is lighter, so only a few are left out unasked."""
        gone = self._changed["left out"]
        few = max(_FEW_SHARE * self._requests, min(_FEW, _FEW_AT_MOST * self._requests))
        if self._policy is None and gone > few:
            ways = [f"{key}.too_long={policy} {effect}" for policy, effect in _CHOICES.items()]
            raise InputError(
                f"{shown}: the model's context of {self._limit:,} tokens is too short for {gone:,} "
                f"of {counted(self._requests, 'request')} ({percent(gone / self._requests)}). Serve "
                f"a longer context, or choose: {'; '.join(ways[gone == self._requests :])}."
            )

    @property
    def too_long(self) -> int:
        return self._changed.total()

    def notes(self, key: str) -> list[str]:
        instead = f". {key}.too_long=truncate {_CHOICES['truncate']}" * (self._policy != "truncate")
        fates = {
            "left out": f"left out, with any that follow{instead}",
            "cut": "cut at the end, to fit",
            "sent": "sent anyway",
        }
        return [
            f"The model's context of {self._limit:,} tokens is too short for "
            f"{counted(count, 'request')}: {fates[fate]}."
            for fate, count in self._changed.items()
            if count
        ]

    def _sizes(self, entry: Entry, usual_output: int, count: Callable[[str], int]) -> list[int]:
        sizes: list[int] = []
        for step, reply in zip(entry.steps, entry.replies, strict=True):
            own, messages, generated = 0, 0, False
            for part in step.parts:
                if isinstance(part, str | dict):
                    own += count(part if isinstance(part, str) else text_of(part.get("content")))
                    messages += 1
                else:
                    generated = generated or isinstance(part, GENERATED)
            own = (step.input_tokens or 0) if generated else own
            output = usual_output or step.output_tokens or count(reply or "")
            before = TEMPLATE_TOKENS if step.continues is None else sizes[step.continues]
            sizes.append(before + own + output + MESSAGE_TOKENS * (messages or 1))
        return sizes


def _bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _truncate(step: Step, excess: int, count: Callable[[str], int]) -> bool:
    """Shorten a prompt that has no history, in its longest message. Returns whether that worked."""
    if step.continues is not None:
        return False
    if not step.generated:
        longest = max(step.parts, key=lambda part: len(plain_text(part)), default="")
        text = plain_text(longest)
        cut = text[: max(0, int(0.98 * len(text) * (1 - excess / (count(text) or 1))))]
        step.parts = [with_text(part, cut) if part is longest else part for part in step.parts]
        step.input_tokens = None
        return bool(cut)
    tokens = step.input_tokens or 0
    if excess >= tokens:
        return False
    left, parts = tokens - excess, list[Part]()
    for part in step.parts:
        if isinstance(part, Passage | Blocks) and left > 0:
            parts.append(replace(part, tokens=min(part.tokens, left)))
            left -= part.tokens
    step.parts, step.input_tokens = parts, tokens - excess
    step.shared = step.shared and min(1, step.shared * tokens / step.input_tokens)
    return True
