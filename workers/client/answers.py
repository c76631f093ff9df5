"""What a client does with an answer's text: it hands it on to be checked, or to a later step."""

import msgspec

from workers.dialects import DIALECTS
from workers.dialects.query import Query, has_grammar, text_of
from workers.dialects.reply import Choice, Reply
from workers.model import chain
from workers.model.assignment import Sender
from workers.model.record import Record
from workers.model.said import Said, SaidChoice, is_out_of_tokens
from workers.model.session import Session, Step, cap_in, content_parts
from workers.model.target import Json, Target

_NEARLY = 0.9
_encode = msgspec.msgpack.Encoder().encode


def is_checked(step: Step, sender: Sender, target: Target) -> bool:
    if step.canary or not DIALECTS[target.api].generates:
        return False
    if sender.has_check or not (step.body or target.extra_body):
        return sender.has_check
    return sender.validates and (has_grammar(step.body or {}) or has_grammar(target.extra_body))


def _has_our_length(record: Record, step: Step, target: Target) -> bool:
    """Whether any limit that it met was ours. One that ended far short of that met the server's."""
    if not step.output_tokens or step.output_tokens == step.cap or cap_in(target.extra_body):
        return False
    made = (record.output_tokens or 0) + (record.reasoning_tokens or 0)  # some count these apart
    return record.token_count_source != "server" or made >= _NEARLY * step.output_tokens - 1


def is_cut_off_blank(record: Record, step: Step, target: Target) -> bool:
    """A server may hold back JSON that is not whole. At our length that stays an empty answer."""
    blank = record.answer == "empty"
    return (
        blank
        and is_out_of_tokens(record.finish_reason)
        and not _has_our_length(record, step, target)
    )


def to_check(
    session: Session,
    place: int,
    sender: Sender,
    target: Target,
    query: Query,
    reply: Reply,
    record: Record,
) -> bytes:
    """A chain's step that has no row of its own is checked against the row of the first."""
    step = session.steps[place]
    choices = [
        SaidChoice(each.answer.decode(), each.tool_calls(), each.finish_reason)
        for each in reply.choices.values()
    ]
    ours = _has_our_length(record, step, target)
    rows = (
        (session.dataset_of(each), each.source_row)
        for each in (step, session.steps[0])
        if each.source_row is not None
    )
    source = next(rows, None)
    messages = query.messages if sender.has_check and source is None else None
    return _encode(Said(choices, step.body, ours, session.skipped + place + 1, source, messages))


def said_in(reply: Reply) -> str:
    """Servers refuse an empty message, so reasoning or a tool call stands in for a missing answer."""
    first = reply.choices[min(reply.choices)] if reply.choices else Choice()
    texts = (first.answer.decode(), first.other.decode())
    return next((text for text in texts if text.strip()), "...")


class ChainTexts:
    """The prompts and answers of a chain's steps so far."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def asking(self, sender: Sender, target: Target, messages: list[Json]) -> list[Json]:
        """The messages, with the entry's `prompt` in place of a rerank's query or the last text."""
        place = 0 if "documents" in DIALECTS[target.api].takes else len(messages) - 1
        message = messages[place] if messages else {}
        text = text_of(content := message.get("content"))
        if sender.prompt is not None:
            text = chain.filled(sender.prompt, self._texts | {chain.OWN_PROMPT: text})
            media = [part for part in content_parts(content) if not text_of(part)]
            content = [{"type": "text", "text": text}, *media] if media else text
            messages = [*messages[:place], message | {"content": content}, *messages[place + 1 :]]
        self._texts[f"{sender.name}.prompt"] = text
        return messages

    def note(self, sender: Sender, query: Query, reply: Reply) -> None:
        """A rerank's answer is the documents that it returned, the best first."""
        if reply.ranking is None:
            text = said_in(reply)
        else:
            documents = [text_of(each.get("content")) for each in query.messages[1:]] or [
                query.text
            ]
            text = "\n\n".join(documents[at] for at in reply.ranking if 0 <= at < len(documents))
        self._texts[f"{sender.name}.answer"] = text
