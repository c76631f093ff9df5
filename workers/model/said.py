"""An answer that a client hands over to be checked, and what can come of that."""

from typing import Literal

from msgspec import Struct

from workers.model.target import Json

Outcome = Literal[
    "passed",
    "malformed",  # it fails to parse, to name an offered tool, or to fit its schema
    "wrong",  # it fails `dataset.check`
    "cut_off",  # at its request's own cap, or at the server's
    "cut_at_length",  # at a length that we set, which is no fault of the server
    "no_schema",  # it parses, but its schema cannot be used
    "unchecked",  # it was left out of a sample
]
BAD_OUTCOMES: tuple[Outcome, ...] = ("malformed", "wrong", "cut_off")
RAISED = "dataset.check raised"  # opens the reason, if the user's function gave no verdict
_OUT_OF_TOKENS = {"length", "max_tokens", "max_output_tokens", "model_length"}
_OUT_OF_TOKENS |= {"model_context_window_exceeded"}


def is_out_of_tokens(finish_reason: str | None) -> bool:
    return (finish_reason or "").lower() in _OUT_OF_TOKENS


class Call(Struct, array_like=True, frozen=True):
    name: str | None  # None for a tool that is no function, such as a provider's own
    arguments: str


class SaidChoice(Struct, array_like=True, frozen=True):
    text: str
    calls: list[Call]
    finish_reason: str | None


class Said(Struct, array_like=True, frozen=True):
    choices: list[SaidChoice]
    fields: Json | None  # of its row
    has_our_length: bool
    turn: int
    source: tuple[int, int] | None  # the dataset and the row that it came from
    messages: list[Json] | None  # for `dataset.check`, in place of a row
