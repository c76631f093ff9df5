"""Files with a message in each row: a session's messages become its conversation."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from orchestrator.readers.entry import Entry
from orchestrator.readers.messages import chats
from orchestrator.readers.messages.speakers import role_named
from orchestrator.readers.texts import Texts
from workers.model.session import Step
from workers.model.target import Json


class Message(Struct):
    row: Step  # its one part is the message, and the rest is what else its row gives
    system: Any
    parent: str | None
    order: float | None
    at_s: float | None
    pause_s: float | None  # before it


def conversations(
    rows: list[Message], texts: Texts, most: int | None, *, named: bool, keep_blocks: bool
) -> Iterator[Entry]:
    """`named` says whether the rows name their session. If not, they are the whole file."""
    for chat in [_in_order(rows)] if named else _split(rows):
        entry = _conversation(chat, texts, keep_blocks)
        yield Entry(
            entry.steps[:most], entry.replies[:most], entry.timestamp_s, entry.recorded_session
        )


def _role(message: Message) -> str | None:
    return role_named(_said(message)["role"])


def _said(message: Message) -> Json:
    (said,) = message.row.parts
    assert isinstance(said, dict)
    return said


def _split(rows: list[Message]) -> list[list[Message]]:
    """Questions alone are a request each. Otherwise a system message or a first turn begins a chat."""
    roles = list(map(_role, rows))
    if set(roles) == {"user"}:
        return [[row] for row in rows]
    found: list[list[Message]] = []
    for at, (row, role) in enumerate(zip(rows, roles, strict=True)):
        counts_anew = (row.order or 0) < (rows[at - 1].order or 0)
        if not at or counts_anew or (role == "system" and roles[at - 1] != "system"):
            found.append([])
        found[-1].append(row)
    return found


def _in_order(rows: list[Message]) -> list[Message]:
    """Of a tree of replies, the longest branch."""
    by_id = {row.row.source_id: row for row in rows}
    parents = [row.parent for row in rows if row.parent is not None]
    if parents and len(set(parents)) < len(parents) and by_id.keys() >= set(parents):

        def branch(row: Message) -> list[Message]:
            found = [row]
            while found[-1].parent is not None and len(found) <= len(rows):
                found.append(by_id[found[-1].parent])
            return found[::-1]

        return max(
            (branch(row) for name, row in by_id.items() if name not in parents),
            key=len,
            default=rows,
        )
    if all(row.order is not None for row in rows):  # a question and its answer may share a turn
        return sorted(rows, key=lambda row: (row.order, row.at_s or 0, _is_answer(row)))
    if all(row.at_s is not None for row in rows):
        return sorted(rows, key=lambda row: row.at_s or 0)
    return rows


def _is_answer(row: Message) -> bool:
    return "tool_calls" not in _said(row) and _role(row) == "assistant"


def _conversation(rows: list[Message], texts: Texts, keep_blocks: bool) -> Entry:
    opening = texts.opening(next((row.system for row in rows if row.system is not None), None))
    messages = chats.messages_of(list(map(_said, rows)), keep_blocks=keep_blocks)
    unanswered = all(message["role"] != "assistant" for message in messages)
    entry = chats.conversation(opening + messages, each_question=unanswered)
    turns, body, before = _turns(rows, each_question=unanswered), dict[str, Any](), None
    if len(turns) != len(entry.steps):  # some messages were empty, so only the fields are sure
        turns = [(rows, [])] * len(entry.steps)
    for step, (asked, answer) in zip(entry.steps, turns, strict=True):
        for row in asked:  # tools and other fields hold until they are changed
            body = body | (row.row.body or {})
        last, step.body = asked[-1], body or None
        step.source_row = last.row.source_row
        step.source_id = last.row.source_id
        step.model = last.row.model
        if asked is rows:
            continue
        lengths = [row.row.output_tokens or 0 for row in (*answer, last)]
        step.set_recorded_length(max(lengths) or None)
        if pauses := [row.pause_s for row in asked if row.pause_s is not None]:
            step.pause_s = max(pauses)
        elif before and last.at_s is not None and before.at_s is not None:
            step.pause_s, step.from_start = max(0, last.at_s - before.at_s), unanswered
        before = (answer or asked)[-1]
    entry.timestamp_s = rows[0].at_s
    entry.recorded_session |= any(step.pause_s for step in entry.steps)
    return entry


def _turns(
    rows: list[Message], *, each_question: bool
) -> list[tuple[list[Message], list[Message]]]:
    """The rows of each request, and those of its answer."""
    found: list[tuple[list[Message], list[Message]]] = [([], [])]
    for row in rows:
        asked, answer = found[-1]
        has_question = any(_role(each) in ("user", "tool") for each in asked)
        if _role(row) == "assistant" and has_question:
            answer.append(row)
        elif answer or (each_question and has_question):
            found.append(([row], []))
        else:
            asked.append(row)
    return found
