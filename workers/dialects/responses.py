"""OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from workers.dialects.openai import read_metrics
from workers.dialects.patterns import Varying
from workers.dialects.query import (
    Count,
    Query,
    Unsupported,
    arguments_text,
    image_url,
    is_text,
    text_of,
)
from workers.dialects.reply import Reply
from workers.model.target import Json, Target
from workers.transport.repeats import DIGITS, TEXT, WORD

VARYING = Varying(delta=TEXT, sequence_number=DIGITS, obfuscation=WORD)

_ANSWERS = frozenset({"response.output_text.delta", "response.refusal.delta"})
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed"})


def body(query: Query, target: Target) -> Json:
    return {
        "model": query.model,
        "input": [item for message in query.messages for item in _items(message)],
        "max_output_tokens": query.output_tokens,
        "ignore_eos": query.ignore_eos(target),
        "stream": target.stream,
    }


def _items(message: Json) -> Iterator[Json]:
    role, content = message["role"], message.get("content")
    if thought := message.get("reasoning_content"):
        about: Json = {
            "type": "reasoning",
            "id": f"rs_{crc32(thought.encode()):08x}",
            "summary": [],
        }
        yield about | {"content": [{"type": "reasoning_text", "text": thought}]}
    if role == "tool":
        if isinstance(content, list) and not all(map(is_text, content)):
            raise Unsupported("media in a tool's result")
        about = {"type": "function_call_output", "call_id": message.get("tool_call_id")}
        yield about | {"output": text_of(content)}
    elif isinstance(content, list) and role != "assistant":
        yield {"role": role, "content": list(map(_part, content))}
    elif content or not (thought or message.get("tool_calls")):
        yield {"role": role, "content": text_of(content)}
    for call in message.get("tool_calls") or ():
        yield {"type": "function_call", "call_id": call["id"], **call["function"]}


def _part(part: Json) -> Json:
    kind = part.get("type")
    if kind in ("input_audio", "audio_url", "video_url"):
        raise Unsupported("video" if "video" in kind else "audio")
    if kind == "file":
        return {"type": "input_file", **part["file"]}
    if kind == "image_url":
        detail = part["image_url"].get("detail") if isinstance(part["image_url"], dict) else None
        return {"type": "input_image", "image_url": image_url(part), "detail": detail or "auto"}
    return {"type": "input_text", "text": part["text"]} if kind == "text" else part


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
    name: str | None = None
    content: Any = None
    arguments: Any = None
    input: Any = None


class _Response(Struct):
    status: str | None = None
    output: list[_Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    metrics: Any = None  # vLLM's, with --enable-per-request-metrics
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item: _Item | None = None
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
        if not reply.chunk_ns:  # some servers send an item only whole
            _read_output(reply, response)
        _read_calls(reply, response)
        _end(reply, response, response.status or event.type.removeprefix("response."))
    elif event.item is not None:
        _read_call(reply, event.output_index or 0, event.item)
    elif not isinstance(event.delta, str):
        return
    elif event.type in _ANSWERS:
        reply.output(0, event.delta)
        reply.filtered |= bool(event.delta) and "refusal" in event.type
    elif event.type.startswith("response.reasoning"):
        reply.output(0, "", event.delta)
    elif "_call" in event.type:  # of a function, a custom tool, MCP, code or a shell
        reply.call_output(event.output_index or 0, event.delta)


def read_whole(reply: Reply, data: bytes) -> None:
    _read_output(reply, response := _decode_response(data))
    _read_calls(reply, response)
    _end(reply, response, response.status)


def _read_output(reply: Reply, response: _Response) -> None:
    for item in response.output or ():
        text = text_of(item.content) + text_of(item.arguments) + text_of(item.input)
        tool = (item.type or "").endswith("_call")
        reply.output(0, *((text, "") if item.type == "message" else ("", text)), tool=tool)
        parts = item.content if isinstance(item.content, list) else ()
        reply.filtered |= any(isinstance(part, dict) and part.get("refusal") for part in parts)


def _read_calls(reply: Reply, response: _Response) -> None:
    """Where the stream named its calls, those stand: the closing event may number them anew."""
    if not (reply.choices and any(call.name for call in reply.choice(0).tool_calls())):
        for place, item in enumerate(response.output or ()):
            _read_call(reply, place, item)


def _read_call(reply: Reply, place: int, item: _Item) -> None:
    if item.type == "function_call":
        reply.calls(0).name(place, item.name, arguments_text(item.arguments))
    elif (item.type or "").endswith("_call"):
        reply.calls(0).mark(len(reply.choice(0).other), place)


def _end(reply: Reply, response: _Response, status: str | None) -> None:
    if (usage := response.usage) is not None:
        reply.input_tokens = usage.input_tokens
        reply.cached_tokens = (usage.input_tokens_details or _Details()).cached_tokens
        reply.reasoning_tokens = (usage.output_tokens_details or _Details()).reasoning_tokens
        if usage.output_tokens is not None:
            reply.total(usage.output_tokens)
    read_metrics(reply, response.metrics)
    if response.error or status not in ("completed", "incomplete"):
        reply.fail(response.error or f'the response ended with the status "{status}"')
        return
    reason = (response.incomplete_details or _Details()).reason or "max_output_tokens"
    cut_short = "length" if reason == "max_output_tokens" else reason
    reply.finish(0, "stop" if status == "completed" else cut_short)
    reply.done = True
