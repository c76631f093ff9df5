"""The plan's unit: a session, which is a small graph of steps.

A single prompt is a session of one step, and a chat is a chain. A step may also wait for several
others, and several for one, so a client has one way to run them all.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from msgspec import Struct

from workers.model.assignment import Sender
from workers.model.corpus import Blocks, Passage
from workers.model.media import Medium
from workers.model.target import Json


class Role(Struct, array_like=True, frozen=True, tag=3):
    """Begins a message of generated text, which is otherwise the user's."""

    name: str


# Generated text, literal text, a whole chat message, or generated media for the last message.
Part = Passage | Blocks | Role | str | Json | Medium
GENERATED = (Passage, Blocks)
_GENERATED_TYPES = frozenset(GENERATED)
# What the APIs call the most tokens that an answer may have, in order of precedence.
CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
_USUAL_ANSWER_TOKENS, _PROMPT_WORK = 128, 8


def cap_in(fields: Json | None) -> int | None:
    return next(filter(None, map(fields.get, CAPS)), None) if fields else None


class HangUp(Struct, array_like=True, frozen=True):
    """Where a recorded client hung up."""

    after_s: float
    after_chunks: int | None  # None if its answer was not streamed

    def limits(self, *, stream: bool) -> tuple[float | None, int | None]:
        """The seconds and the chunks, after the first of which to hang up."""
        if not stream or self.after_chunks is None:
            return self.after_s, None
        return (None, self.after_chunks) if self.after_chunks else (self.after_s, 1)


class Step(Struct, array_like=True, omit_defaults=True):
    """One request. It refers to earlier steps by their positions in the session."""

    parts: list[Part]
    input_tokens: int | None = None  # of its own parts, without any history
    output_tokens: int | None = None  # the length that its answer should have
    body: Json | None = None  # more request fields from its row, such as tools or a cap
    cancel: bool = False
    after: tuple[int, ...] = ()  # it is due a pause after these have ended, if none failed
    pause_s: float = 0
    continues: int | None = None  # the step in `after` whose history and answer precede its parts
    shared: float | None = None  # the share of its prompt that is a prefix of an earlier one
    from_start: bool = False  # the pause runs from when `after` were due, and not from their end
    answer: Json | None = None  # a recorded answer, which replaces the server's in the history
    canary: bool = False
    model: str | None = None  # its row's own, in place of the dataset's
    source_row: int | None = None  # the row of the dataset that it was read from, counted from 0
    source_id: str | None = None  # the id that the row gives its request
    hang_up: HangUp | None = None
    # With no roles, a history has a blank line before each answer. This ends the prompt with that
    # line, so that the prompt and its answer are a prefix of the next prompt.
    opens_answer: bool = False
    dataset: int | None = None  # in a chain, where each step has its own

    @property
    def generated(self) -> bool:
        return not _GENERATED_TYPES.isdisjoint(map(type, self.parts))

    @property
    def cap(self) -> int | None:
        """Its row's limit on the answer. That is no length: the answer may well end sooner."""
        return cap_in(self.body)

    @property
    def expected_tokens(self) -> int:
        """Of its answer."""
        return self.output_tokens or min(_USUAL_ANSWER_TOKENS, self.cap or _USUAL_ANSWER_TOKENS)

    @property
    def work(self) -> int:
        """Roughly in proportion to the time that it takes."""
        return self.expected_tokens + _PROMPT_WORK

    def set_recorded_length(self, tokens: int | None) -> None:
        least = (self.body or {}).get("min_tokens") or 0
        self.output_tokens = tokens and max(least, min(tokens, self.cap or tokens))

    def messages(self, sender: Sender | None = None) -> Iterator[Json]:
        """Its parts as chat messages. Without the sender, what is generated is left out."""
        only = self.parts[0] if len(self.parts) == 1 else None
        if type(only) is Passage and sender and sender.corpus:  # the usual case
            return iter([{"role": "user", "content": sender.corpus.compose([only])}])
        messages, role = list[Json](), "user"
        for kind, group in groupby(self.parts, lambda p: Passage if type(p) is Blocks else type(p)):
            parts: list[Any] = list(group)
            if kind is Passage:
                if sender and sender.corpus:
                    messages.append({"role": role, "content": sender.corpus.compose(parts)})
                role = "user"
            elif kind is dict:
                messages += parts
            elif kind is str:
                messages.append({"role": "user", "content": "".join(parts)})
            elif kind is Role:
                role = parts[-1].name
            elif sender:
                last = messages.pop() if messages else {"role": "user", "content": []}
                media = [sender.stocks[p.stock].part(sender.salt, p.serial) for p in parts]
                messages.append(last | {"content": content_parts(last.get("content")) + media})
        return iter(messages)


def content_parts(content: Any) -> list[Any]:
    """A message's content as a list of typed parts."""
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if content else []


class Session(Struct, array_like=True):
    """It runs on one client against one URL, and holds one slot."""

    number: int
    first_index: int  # the request index of its first step
    due_ns: int | None  # from the start of the run; None in a closed loop
    steps: list[Step]
    dataset: int = 0
    endpoint: int = 0
    skipped: int = 0  # how many first steps are left out, if it starts part-way
    length: int = 0  # how many steps it has, counting any that are skipped or cut off
    primers: list[Step] = []  # sent before the run, to fill the cache as the skipped steps would

    @property
    def is_chain(self) -> bool:
        return bool(self.steps) and self.steps[0].dataset is not None

    def dataset_of(self, step: Step) -> int:
        return self.dataset if step.dataset is None else step.dataset


def chained(steps: list[Step]) -> list[Step]:
    """Make a chat of steps: each waits for the one before, and continues it."""
    for before, step in enumerate(steps[1:]):
        step.after, step.continues = (before,), before
    return steps
