"""OpenAI's Responses API."""

from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects.ask import Ask, Count, text_of
from workers.orders import Json, Target
from workers.wire.reply import Reply

_ANSWERS = frozenset({"response.output_text.delta", "response.refusal.delta"})
_REASONING = frozenset({"response.reasoning_text.delta", "response.reasoning_summary_text.delta"})
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed"})


def body(ask: Ask, target: Target) -> Json:
    return {
        "model": ask.model,
        "input": ask.messages,
        "max_output_tokens": ask.output_tokens,
        "ignore_eos": ask.ignore_eos(target),
        "stream": target.stream,
    }


class _Details(Struct):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    reason: str | None = None


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Item(Struct):
    type: str | None = None
    content: Any = None
    arguments: Any = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    response: _Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_response = msgspec.json.Decoder(_Response, strict=False).decode


def read_event(reply: Reply, data: bytes) -> None:
    event = _decode_event(data)
    if event.type == "error" or event.error:
        reply.fail(data)
    elif event.type in _ENDINGS:
        response = event.response or _Response()
        _end(reply, response, response.status or event.type.removeprefix("response."))
    elif not isinstance(event.delta, str):
        return
    elif event.type in _ANSWERS:
        reply.output(0, event.delta)
    elif event.type in _REASONING:
        reply.output(0, "", event.delta)
    elif event.type == "response.function_call_arguments.delta":
        reply.output(0, "", event.delta, tool=True)


def read_whole(reply: Reply, data: bytes) -> None:
    response = _decode_response(data)
    for item in response.output or ():
        text = text_of(item.content) + text_of(item.arguments)
        reply.output(0, *((text, "") if item.type == "message" else ("", text)))
    _end(reply, response, response.status)


def _end(reply: Reply, response: _Response, status: str | None) -> None:
    if (usage := response.usage) is not None:
        reply.input_tokens = usage.input_tokens
        reply.cached_tokens = (usage.input_tokens_details or _Details()).cached_tokens
        reply.reasoning_tokens = (usage.output_tokens_details or _Details()).reasoning_tokens
        if usage.output_tokens is not None:
            reply.total(usage.output_tokens)
    if response.error or status not in ("completed", "incomplete"):
        reply.fail(response.error or f'the response ended with the status "{status}"')
        return
    reason = (response.incomplete_details or _Details()).reason or "max_output_tokens"
    cut_short = "length" if reason == "max_output_tokens" else reason
    reply.finish(0, "stop" if status == "completed" else cut_short)
    reply.done = True
