"""Turns a row's texts and messages into the steps of a session."""

import re
from typing import Any

from orchestrator.readers.cells import from_json, list_in
from orchestrator.readers.entry import BadRow, Entry
from orchestrator.readers.mapping.mapper import Mapping
from orchestrator.readers.mapping.names import plain, ranks
from orchestrator.readers.mapping.picker import PLACEHOLDER, Given
from orchestrator.readers.mapping.survey import text_in
from orchestrator.readers.messages import chats
from workers.dialects import Dialect
from workers.dialects.query import text_of
from workers.model.session import Step, content_parts
from workers.model.target import Json

_A_REQUEST = "messages, a request a row"


class Texts:
    def __init__(self, given: Given, dialect: Dialect, *, only_row: bool) -> None:
        """A chat that is a file's `only_row` is a transcript, and no single request."""
        self._is_only_row = only_row
        self.forms: dict[str, None] = {}  # descriptions of the forms seen so far
        self.single_prompt = False  # whether the last row was a single prompt
        self._source, self._dialect, self._blocks = given.source, dialect, "blocks" in dialect.takes
        self._template, self._key = given.source.template, given.key
        self._uploads, self._ranks = dialect.uploads, "documents" in dialect.takes
        self._setting = given.setting
        self._places_system = "{system_prompt}" in (self._template or "")

    def entry(self, mapping: Mapping, cells: Json, values: Json, body: Json) -> Entry:
        """`values` has the first cell of each field of ours, and `body` the row's request fields."""
        self.single_prompt, prompt = False, values.get("prompt")
        if self._uploads:
            self.forms["sounds"] = None
            return Entry([Step([])])
        if self._ranks:
            return self._ranking(values)
        if len(turns := mapping.fields.get("messages", ())) > 1:  # a turn in each
            values["messages"] = [cells[path] for path in turns]
        if type(given := values.get("messages")) is list or (given := _listed(given, prompt)):
            messages = chats.messages_of(given, keep_blocks=self._blocks)
            if "system" in values or "context" in values:
                messages = self._completed(messages, mapping, cells, values.get("system"))
            as_written = mapping.request or mapping.logged or body.get("continue_final_message")
            return self._chat(given, messages, mapping, as_written=bool(as_written))
        if isinstance(prompt, list) and not self._dialect.generates and len(prompt) > 1:
            self.forms["batches of texts"] = None
            return Entry([Step([{"role": "user", "content": _checked(text)} for text in prompt])])
        return self._prompt(self._text(mapping, cells, values), values)

    def _text(self, mapping: Mapping, cells: Json, values: Json) -> str:
        fields = mapping.fields
        paths = fields.get("prompt", ())
        if "context" in fields or len(paths) > 1:
            text = "\n\n".join(_lines(cells[path]) for path in fields.get("context", ()) + paths)
        elif type(prompt := values.get("prompt", "")) is list and len(prompt) > 1:
            joined = f"'{self._key}.template=\"{{{paths[0]}}}\"'"
            raise BadRow(
                f"the prompt must be text, not a list. Join its items with {joined}, or ask them in "
                f"turn with {self._setting('messages', paths[0])}."
            )
        else:
            text = _checked(prompt)
        if self._template is None:
            return text
        placed = {plain(path): _lines(cells[path]) for path in fields.get("template", ())}
        placed |= {"prompt": text, "systemprompt": text_of(values.get("system"))}

        def filled(match: re.Match[str]) -> str:
            return match[0][1:-1] if match[1] else placed.get(plain(match[2]), "")

        return PLACEHOLDER.sub(filled, self._template)

    def _prompt(self, prompt: str, values: Json) -> Entry:
        self.single_prompt, self.forms["prompts"] = True, None
        system = None if self._places_system else values.get("system")
        if "history" not in values:
            if system is None:
                return Entry([Step([prompt])], [None])
            return Entry(
                [Step([*self.opening(system), {"role": "user", "content": prompt}])], [None]
            )
        earlier = [
            dict(zip(("user", "assistant"), each, strict=False))
            if isinstance(each, list) and len(each) == 2 and not isinstance(each[0], dict)
            else each
            for each in list_in(values["history"]) or ()
        ]
        if not earlier:
            raise BadRow("its history must be a list of messages, or of questions and answers.")
        messages = chats.messages_of([*earlier, prompt], keep_blocks=self._blocks)
        return chats.one_request(self.opening(system) + messages)

    def opening(self, system: Any) -> list[Json]:
        """The system message, if there is one."""
        if type(system) is str and system[0] != "[":
            return [{"role": "system", "content": system}]
        if self._blocks and isinstance(system, list):  # Anthropic's, which may have cache_control
            return [{"role": "system", "content": system}]
        system = list_in(system) or system
        parts = (
            system.get("parts", system.get("content", system))
            if isinstance(system, dict)
            else system
        )
        if isinstance(parts, list):
            parts = [
                part.get("text") or part.get("content") if isinstance(part, dict) else part
                for part in parts
            ]
        if not (text := text_of(parts)) and text_in(parts):
            raise BadRow(
                f"its system prompt is not one text. Name one, or set {self._key}.fields.system=none."
            )
        return [{"role": "system", "content": text}] if text else []

    def _completed(
        self, messages: list[Json], mapping: Mapping, cells: Json, system: Any
    ) -> list[Json]:
        """With the row's system prompt, and its context before the first question."""
        if system is not None and not _opens_with(messages, opening := self.opening(system)):
            messages = opening + messages
        before = "".join(f"{_lines(cells[path])}\n\n" for path in mapping.fields.get("context", ()))
        if before and (asked := next((m for m in messages if m["role"] == "user"), None)):
            said = asked.get("content")
            asked["content"] = (
                before + said
                if isinstance(said, str)
                else content_parts(before) + content_parts(said)
            )
        return messages

    def _chat(
        self, given: list[Any], messages: list[Json], mapping: Mapping, *, as_written: bool
    ) -> Entry:
        """`given` is the row's own list, and `messages` that in the chat API's shape."""
        most, first = self._source.turns, given[0] if given else None
        by_turn = False
        if type(first) is list and first:  # a list of messages for each turn, or a pair
            by_turn, first = len(given) > 1 and chats.is_message(first[0]), first[0]
        as_requests = not by_turn and type(first) is dict and ("role" in first or "type" in first)
        if most is None and as_written and not by_turn:
            self.forms[_A_REQUEST] = None
            return Entry([Step(list(messages))] if messages else [])
        answers = [message["role"] for message in messages].count("assistant")
        if (
            most is None
            and as_requests
            and not (answers and self._is_transcript(messages, answers, mapping))
        ):
            self.forms[_A_REQUEST] = None
            if answers > 1:
                self.forms[f"a chat is one request ({self._key}.turns=1000 asks each turn)"] = None
            return chats.one_request(messages)
        entry = chats.conversation(messages, each_question=not (as_requests or answers))
        self.forms["transcripts with tool calls" if entry.recorded_session else "conversations"] = (
            None
        )
        if most:
            del entry.steps[most:], entry.replies[most:]
        return entry

    def _is_transcript(self, messages: list[Json], answers: int, mapping: Mapping) -> bool:
        """A field with no request's name, such as an agent's "history", holds one."""
        named = ranks(mapping.fields.get("messages", ("prompt",))[0])
        if ("messages" not in named and "prompt" not in named) or (
            self._is_only_row and answers > 1
        ):
            return True
        return messages[-1]["role"] == "assistant" and chats.uses_tools(messages)

    def _ranking(self, values: Json) -> Entry:
        if (documents := list_in(values.get("documents"))) is None or "prompt" not in values:
            raise BadRow('a row to rerank needs a "query", and a list of "documents".')
        self.forms["queries and documents"] = None
        texts = map(text_of, [values["prompt"], *documents])
        return Entry([Step([{"role": "user", "content": text} for text in texts])])


def _listed(messages: Any, prompt: Any) -> list[Any] | None:
    """The messages in a cell that is no plain list of them, if it has any."""
    if messages is not None:
        if (listed := list_in(messages)) is not None:
            return listed
        if type(messages) is str:
            return chats.transcript(messages) or [{"role": "user", "content": messages}]
        return [messages]
    if type(prompt) is str and prompt[0] not in "[ ":
        return None
    if chats.is_message(prompt):
        return [prompt]
    if not (listed := list_in(prompt)) or not isinstance(listed[0], dict | list):
        return None
    if (flat := listed[0] if isinstance(listed[0], list) else listed) and all(
        map(chats.is_message, flat)
    ):
        return listed
    if not isinstance(prompt, list):
        return None
    parts = all(isinstance(part, dict) and not part.keys() & {"role", "call_id"} for part in listed)
    # If they are not parts, they are the Responses API's items.
    return [{"role": "user", "content": listed}] if parts else listed


def _opens_with(messages: list[Json], opening: list[Json]) -> bool:
    """A log may have the system prompt both apart and among the messages."""
    has, wanted = (
        " ".join(
            word for m in each if m["role"] == "system" for word in text_of(m["content"]).split()
        )
        for each in (messages[:4], opening)
    )
    return wanted in has


def _checked(prompt: Any) -> str:
    prompt = prompt[0] if type(prompt) is list and len(prompt) == 1 else prompt
    if type(prompt) in (int, float):  # a spreadsheet's cell
        return str(prompt)
    if not isinstance(prompt, str):
        raise BadRow(f"the prompt must be text, not {type(prompt).__name__}.")
    return prompt


def _lines(value: Any) -> str:
    value = from_json(value) if isinstance(value, str) and value.startswith("[") else value
    if isinstance(value, dict):
        value = value.get("text") or list(value.values())
    return "\n".join(map(_lines, value)) if isinstance(value, list) else str(value)
