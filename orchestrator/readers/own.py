"""`dataset.source`: rows from the user's own function, and the public `Session` and `Step`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from hashlib import blake2b
from itertools import islice
from typing import Any, cast

from orchestrator.errors import InputError
from orchestrator.readers.entry import BadRow, Entry, FileRow
from orchestrator.readers.messages import chats
from orchestrator.readers.user_code import looked_up
from workers.model import session as model

MOST_ROWS = 100_000  # taken from a generator, which may be endless
_lent: dict[str, list[Any]] = {}


@dataclass(frozen=True)
class Step:
    """One request. By default it follows the step before, with its history and the server's answer."""

    prompt: str | Sequence[dict[str, Any]]  # text, or chat messages
    output_tokens: int | None = None
    _: KW_ONLY
    pause: float = 0  # seconds before it
    after: Sequence[int] | None = None  # the earlier steps that it waits for, by position
    history: bool = True  # whether it continues the chat of the first step in `after`
    body: dict[str, Any] | None = None  # further request fields, such as tools


@dataclass(frozen=True)
class Session:
    """Requests that belong together: they go to one server, under one session id."""

    steps: Sequence[Step | str]
    at: float | None = None  # seconds from the start, to replay it then


def entry_of(session: Session, *, keep_blocks: bool) -> Entry | None:
    steps = []
    for place, given in enumerate(session.steps):
        own = given if isinstance(given, Step) else Step(given)
        after = tuple(range(place)[-1:] if own.after is None else own.after)
        if not all(0 <= earlier < place for earlier in after):
            raise BadRow(f"step {place} must wait only for earlier steps, not for {list(after)}.")
        if own.pause < 0 or (own.output_tokens is not None and int(own.output_tokens) < 1):
            raise BadRow(
                f"step {place} needs a pause of 0 or more, and output_tokens of 1 or more."
            )
        listed = [own.prompt] if isinstance(own.prompt, str) else list(own.prompt)
        parts = list[model.Part](chats.messages_of(listed, keep_blocks=keep_blocks))
        step = model.Step(
            parts, None, own.output_tokens and int(own.output_tokens), own.body, after=after
        )
        step.pause_s, step.continues = float(own.pause), after[0] if after and own.history else None
        steps.append(step)
    return Entry(steps, [], session.at, recorded_session=True) if steps else None


@contextmanager
def lent(prompts: Any) -> Iterator[str]:
    """Register rows that are in memory, and yield their name for `dataset.source`.

    The name is a hash of the rows, so it is the same in every run.
    """
    if isinstance(prompts, str | bytes | dict) or not hasattr(prompts, "__iter__"):
        raise InputError(
            "prompts must be a list of texts or rows, or a DataFrame; for a file, set dataset.path."
        )
    rows = list(islice(_rows(prompts), None if hasattr(prompts, "__len__") else MOST_ROWS))
    name = f"prompts-{blake2b(repr(rows).encode(), digest_size=4).hexdigest()}"
    _lent[name] = rows
    try:
        yield name
    finally:
        _lent.pop(name, None)


def _rows(made: Any) -> Iterator[Any]:
    if not hasattr(made, "columns") or not hasattr(made, "notna"):
        return iter(cast(Iterable[Any], made))
    rows = made.astype(object).where(made.notna(), None).to_dict("records")
    return (
        {str(k): v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()} for row in rows
    )


def own_rows(name: str, most: int | None, notes: list[str]) -> Iterator[FileRow]:
    if name in _lent:
        yield from ((f"item {number}", row) for number, row in enumerate(_lent[name], 1))
        return
    with looked_up("dataset.source", name) as (found, _):
        made = found() if callable(found) else found
        if not hasattr(made, "__iter__") or isinstance(made, str | dict):
            raise InputError(
                f"{name} must yield rows, or return a list of them; it gave {type(made).__name__}."
            )
        rows = _rows(made)
        numbered = enumerate(islice(rows, most or MOST_ROWS), 1)
        yield from ((f"item {number}", row) for number, row in numbered)
        if not most and next(rows, None) is not None:
            notes.append(f"{name} was stopped after {MOST_ROWS:,} rows; set dataset.max_rows.")
