"""Gives one answer its outcome. No reason holds any of the answer's text, so reasons may be saved."""

import json
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from workers.checks.expected import Expected, Schema, expected_of
from workers.dialects.query import text_of
from workers.model.said import RAISED, Call, Outcome, Said, SaidChoice, is_out_of_tokens
from workers.model.target import Json

_WORST_FIRST: tuple[Outcome, ...] = (
    "malformed",
    "wrong",
    "cut_off",
    "cut_at_length",
    "no_schema",
    "passed",
)
_decode = msgspec.msgpack.Decoder(Said).decode


class Checked(NamedTuple):
    outcome: Outcome
    reason: str | None = None


class Rules(NamedTuple):
    """Of one dataset."""

    api: str
    extra_body: Json
    validates: bool
    function: bytes | None = None  # `dataset.check`, pickled
    folder: str = ""  # in which its module is


class Answer(str):
    """What `dataset.check` is given: the answer's text, with these besides."""

    tool_calls: list[Json]  # each has a `name`, and its `arguments` as a dict
    finish_reason: str | None
    turn: int


class Examiner:
    def __init__(self, rules: list[Rules]) -> None:
        self._rules, self._functions = rules, list(map(_loaded, rules))
        self._expected = lru_cache(256)(self._read_fields)

    def __call__(self, dataset: int, encoded: bytes, row: bytes | None) -> Checked | None:
        """None if there is nothing to hold it against. Of several choices, the worst counts."""
        said, function = _decode(encoded), self._functions[dataset]
        expected = self._expected(dataset, msgspec.json.encode(said.fields))
        if not (expected or function):
            return None

        def of_choice(choice: SaidChoice) -> Checked:
            is_cut = is_out_of_tokens(choice.finish_reason)
            cut = Checked("cut_at_length" if said.has_our_length else "cut_off")
            if expected and is_cut:
                return cut
            found = _against(expected, choice)
            if function and found.outcome != "malformed":
                reason = _tried(function, _row(said, row), _answer(choice, said.turn))
                found = found if reason is None else cut if is_cut else Checked("wrong", reason)
            return found

        return _worst(list(map(of_choice, said.choices)))

    def _read_fields(self, dataset: int, fields: bytes) -> Expected:
        api, extra_body, validates, *_ = self._rules[dataset]
        # A body too odd to read is one that no server could have followed either.
        with suppress(ValueError, TypeError, LookupError, AttributeError):
            return expected_of(api, json.loads(fields), extra_body) if validates else Expected()
        return Expected()


def _loaded(rules: Rules) -> Callable[[Any, Answer], Any] | None:
    if rules.function is None:
        return None
    # On another node, a job's files are in the working folder and not at the driver's path.
    sys.path += [each for each in (rules.folder, os.getcwd()) if each not in sys.path]
    function: Callable[[Any, Answer], Any] = pickle.loads(rules.function)
    return function


def _worst(found: list[Checked]) -> Checked:
    return min(found, key=lambda each: _WORST_FIRST.index(each.outcome), default=Checked("passed"))


def _against(expected: Expected, choice: SaidChoice) -> Checked:
    calls = choice.calls
    if not calls and expected.must_call:
        return Checked("malformed", "no tool was called, though tool_choice requires a call")
    if not (calls and expected.has_tools):
        return (
            _as_json("the text", choice.text, expected.text) if expected.text else Checked("passed")
        )
    if expected.most_calls is not None and len(calls) > expected.most_calls:
        return Checked("malformed", "more tools were called than the request allows")
    return _worst([_of_call(expected, call) for call in calls if call.name is not None])


def _of_call(expected: Expected, call: Call) -> Checked:
    if (schema := expected.functions.get(call.name or "")) is None:
        return Checked("malformed", "a tool was called that was not offered")
    return _as_json(f"the call of {call.name}", call.arguments or "{}", schema, dict)


def _as_json(what: str, text: str, schema: Schema, kind: type = object) -> Checked:
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return Checked("malformed", f"{what} is not valid JSON")
    if not isinstance(value, kind):
        return Checked("malformed", f"{what} has no object as its arguments")
    if not schema.is_usable:
        return Checked(
            "no_schema", f"the schema for {what} is not valid, or refers to another document"
        )
    if (rule := schema.broken_rule(value)) is not None:
        return Checked("malformed", f"{what} breaks its schema at /{rule}")
    return Checked("passed")


def _row(said: Said, pickled: bytes | None) -> Any:
    if pickled is not None:
        return pickle.loads(pickled)
    messages = said.messages or [{}]
    return {"prompt": text_of(messages[-1].get("content")), "messages": messages}


def _answer(choice: SaidChoice, turn: int) -> Answer:
    answer = Answer(choice.text)
    answer.finish_reason, answer.turn, answer.tool_calls = choice.finish_reason, turn, []
    for call in choice.calls:
        arguments: Any = call.arguments
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments or "{}")
        answer.tool_calls.append({"name": call.name, "arguments": arguments})
    return answer


def _tried(function: Callable[[Any, Answer], Any], row: Any, answer: Answer) -> str | None:
    """Why the answer is wrong, if it is. An exception's message may quote it, and is left out."""
    try:
        if isinstance(result := function(row, answer), tuple):  # (False, "why") would be true
            return f"{RAISED} no error, but returned a tuple in place of True or False"
        return None if result else f"dataset.check returned {'None' if result is None else 'False'}"
    except (Exception, SystemExit) as error:
        theirs = traceback.extract_tb(error.__traceback__)[1:2]
        where = "".join(f" at line {frame.lineno}" for frame in theirs)
        if isinstance(error, AssertionError):
            return f"dataset.check failed its assertion{where}"
        return f"{RAISED} {type(error).__name__}{where}"
