"""Recognises the form of a dataset's row, and turns it into the turns of a conversation."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from orchestrator.scenario.schema import Source
from orchestrator.workload.cells import from_json, is_blank, seconds, token_count
from orchestrator.workload.rows import BadRow
from workers.corpus import Passage
from workers.dialects.ask import text_of
from workers.orders import Json, Turn

OWN, PREFIX, BLOCK = range(3)  # the families of generated passages

# What each field may be called, in order of preference.
_NAMES = {
    "prompt": ("prompt", "question", "text"),
    "system": ("system_prompt", "system"),
    "messages": ("messages", "conversations", "conversation", "turns"),
    "input_tokens": [
        "planned_input_tokens",
        "input_tokens",
        "tok_input_length",
        "input_length",
        "input_len",
        "context_tokens",
        "request_tokens",
    ],
    "output_tokens": [
        "output_tokens",
        "tok_output_length",
        "output_length",
        "output_len",
        "max_completion_tokens",
        "max_tokens",
        "max_output_tokens",
        "generated_tokens",
        "response_tokens",
        "planned_output_tokens",
    ],
    "timestamp": ("timestamp", "due_ns"),
}
_REQUEST_FIELDS = ("tools", "tool_choice", "parallel_tool_calls", "response_format")
_OURS_TO_SET = {"model", "stream", "stream_options", "n", "messages", "prompt", "input"}
_SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}


@dataclass
class Entry:
    turns: list[Turn]
    replies: list[str | None]  # the recorded answer to each turn, whose length stands for its own
    timestamp_s: float | None = None


@lru_cache(maxsize=4096)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class Form:
    def __init__(self, source: Source, path: str) -> None:
        self._source, self._path = source, path
        self._names = {
            field: [_plain(name) for name in ([given] if given else names)]
            for field, names in _NAMES.items()
            for given in [getattr(source.fields, field)]
        }
        if source.fields.prompt and not source.fields.messages:
            self._names["messages"] = []
        self._rows = 0
        self.single_prompt = False  # what the last row was

    def is_header(self, cells: list[str]) -> bool:
        names = {_plain(cell) for cell in cells}
        has = {field for field, known in self._names.items() if names.intersection(known)}
        return bool(has & {"prompt", "messages"}) or {"timestamp", "input_tokens"} <= has

    def is_metadata(self, row: Any) -> bool:
        """Whether this is the line with which llm-load-test's files open."""
        if not isinstance(row, dict) or self.is_header(list(row)):
            return False
        return "name" in row and ("version" in row or "license" in row)

    def unwrapped(self, row: Any) -> list[Any]:
        """The rows inside a file of the shape {"data": [...]}."""
        if isinstance(row, dict) and not self.is_header(list(row)) and "body" not in row:
            lists = [value for value in row.values() if isinstance(value, list) and value]
            if len(lists) == 1 and isinstance(lists[0][0], dict | str):
                return lists[0]
        return [row]

    def read(self, row: Any) -> Entry | None:
        """None for a row that stands for no request: a trace's failures, a chat with no question."""
        self._rows += 1
        row = {"prompt": row} if isinstance(row, str) else row
        if not isinstance(row, dict):
            raise BadRow('a row must be an object like {"prompt": "..."}.')
        body = {name: row[name] for name in _REQUEST_FIELDS if row.get(name)}
        if isinstance(row.get("body"), dict):  # an OpenAI batch file
            row = {"prompt": row["body"].get("input")} | row["body"]
            ours = _OURS_TO_SET.union(_NAMES["output_tokens"])
            body = {name: value for name, value in row.items() if name not in ours}
        cells = {_plain(name): value for name, value in row.items() if not is_blank(value)}
        found = {
            field: next((cells[name] for name in names if name in cells), None)
            for field, names in self._names.items()
        }
        self._check_named_fields(row)
        of_a_run = "duens" in cells  # a record of an earlier run
        if (of_a_run or found["prompt"]) and not isinstance(from_json(found["messages"]), list):
            found["messages"] = None  # a `conversation` or `turns` that is only an id or a count
        if of_a_run and (cells.get("status") != "ok" or "chunkchoice" in cells):
            # It failed, or its count is of several choices.
            found["output_tokens"] = cells.get("plannedoutputtokens")
        inputs = token_count("input_tokens", found["input_tokens"])
        outputs = token_count("output_tokens", found["output_tokens"])

        self.single_prompt = found["messages"] is None and found["prompt"] is not None
        if found["messages"] is not None:
            entry = self._chat(from_json(found["messages"]), found["system"])
        elif found["prompt"] is not None:
            entry = self._prompt(found["prompt"], found["system"])
        elif found["timestamp"] is not None and (inputs is not None or of_a_run):
            if not inputs or outputs == 0:
                return None
            entry = Entry([Turn(self._passages(inputs, cells.get("hashids")))], [None])
        else:
            raise BadRow(self._no_prompt(row))
        if not entry.turns:
            return None
        if outputs == 0 and not self._source.output_tokens:
            raise BadRow("the output length is 0; it must be at least 1.")
        for turn in entry.turns:
            turn.output_tokens, turn.body = outputs, body or None
        entry.turns[0].input_tokens = inputs
        if entry.turns[0].passages or self._source.kind == "trace":
            per_s = 1e9 if of_a_run else 1e3 if "hashids" in cells else 1  # Mooncake: ms
            entry.timestamp_s = seconds(found["timestamp"], per_s, self._path)
        return entry

    def _check_named_fields(self, row: Json) -> None:
        if self._rows > 1:
            return
        for field in _NAMES:
            name = getattr(self._source.fields, field)
            if name and _plain(name) not in map(_plain, row):
                raise BadRow(
                    f'no field "{name}" ({self._path}.fields.{field}). Found {_listed(row)}.'
                )

    def _no_prompt(self, row: Json) -> str:
        if self.is_header(list(row)):
            traced = not any(_plain(name) in self._names["prompt"] for name in row)
            return "the timestamp or a length is empty." if traced else "the prompt is empty."
        texts = [name for name, value in row.items() if isinstance(value, str)]
        likely = max(texts, key=lambda name: len(row[name]), default="FIELD")
        return (
            f"no prompt. Found the fields {_listed(row)}; "
            f"name one with {self._path}.fields.prompt={likely}."
        )

    def _prompt(self, prompt: Any, system: Any) -> Entry:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return self._chat(prompt, system)
        if not isinstance(prompt, str):
            raise BadRow(f"the prompt must be text, not {type(prompt).__name__}.")
        if (template := self._source.template) is not None:
            parts = {"{prompt}": prompt, "{system_prompt}": text_of(system)}
            prompt = re.sub(r"\{(system_)?prompt\}", lambda match: parts[match[0]], template)
        elif system:
            return self._chat([{"role": "user", "content": prompt}], system)
        return Entry([Turn(prompt=prompt)], [None])

    def _chat(self, messages: Any, system: Any) -> Entry:
        if not isinstance(messages, list):
            raise BadRow("messages must be a list.")
        whole = self._source.turns is None and all(
            isinstance(m, dict) and "role" in m for m in messages
        )
        messages = [_message(message) for message in messages]
        if system:
            messages.insert(0, {"role": "system", "content": text_of(system)})
        if whole and messages:
            return Entry([Turn(messages=messages)], [None])

        entry, waiting = Entry([], []), []
        for message in messages:
            if message["role"] in ("system", "developer", "user"):
                waiting.append(message)
            elif waiting and waiting[-1]["role"] == "user":
                entry.turns.append(Turn(messages=waiting))
                entry.replies.append(text_of(message.get("content")) or None)
                waiting = []
        if waiting and waiting[-1]["role"] == "user":
            entry.turns.append(Turn(messages=waiting))
            entry.replies.append(None)
        if all(reply is None for reply in entry.replies) and len(entry.turns) == 1 and not whole:
            asked = entry.turns[0].messages or []  # questions with no answers: a turn for each
            start = next(i for i, message in enumerate(asked) if message["role"] == "user") + 1
            entry.turns = [
                Turn(messages=asked[:start]),
                *(Turn(messages=[m]) for m in asked[start:]),
            ]
            entry.replies = [None] * len(entry.turns)
        most = self._source.turns
        return Entry(entry.turns[:most], entry.replies[:most])

    def _passages(self, tokens: int, block_ids: Any) -> list[Passage]:
        """A trace's prompt. Each block id stands for the same text wherever it appears."""
        block_ids, size, passages = from_json(block_ids or []), self._source.block_tokens, []
        if not isinstance(block_ids, list) or not all(isinstance(i, int) for i in block_ids):
            raise BadRow("hash_ids must be a list of whole numbers.")
        if len(block_ids) > math.ceil(tokens / size) + 1:
            raise BadRow(
                f"{len(block_ids)} blocks of {size} tokens are more than the prompt's {tokens}; "
                f"set {self._path}.block_tokens to the trace's block size."
            )
        for block_id in block_ids[: math.ceil(tokens / size)]:
            passages.append(Passage(BLOCK, block_id % 2**63, min(size, tokens)))
            tokens -= passages[-1].tokens
        return [*passages, Passage(OWN, self._rows, tokens)] if tokens else passages


def _listed(row: Json) -> str:
    return ", ".join(f'"{name[:40]}"' for name in list(row)[:20]) or "none"


def _message(message: Any) -> Json:
    if isinstance(message, str):
        return {"role": "user", "content": message}
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        return {k: v for k, v in message.items() if v is not None or k == "content"}
    if isinstance(message, dict) and isinstance(message.get("value"), str):
        role = _SHAREGPT_ROLES.get(str(message.get("from")).lower(), "assistant")
        return {"role": role, "content": message["value"]}
    raise BadRow('each message needs "role" and "content", or ShareGPT\'s "from" and "value".')
