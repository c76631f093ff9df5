"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects.ask import Ask, Count, text_of
from workers.orders import Json, Target
from workers.wire.reply import Reply

_DEFAULT_MAX_TOKENS = 4096  # this API requires a limit


def body(ask: Ask, target: Target) -> Json:
    system = [text_of(m.get("content")) for m in ask.messages if m.get("role") == "system"]
    return {
        "model": ask.model,
        "system": "\n\n".join(system) or None,
        "messages": [message for message in ask.messages if message.get("role") != "system"],
        "max_tokens": ask.output_tokens or _DEFAULT_MAX_TOKENS,
        "ignore_eos": ask.ignore_eos(target),
        "stream": target.stream,
    }


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None


class _Block(Struct):
    """A content block, or a delta to one, or a delta to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None


class _Message(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    message: _Message | str | None = None
    content_block: _Block | None = None
    delta: _Block | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_message = msgspec.json.Decoder(_Message, strict=False).decode


def read_event(reply: Reply, data: bytes) -> None:
    event = _decode_event(data)
    if event.type == "error" or event.error:
        reply.fail(data)
    elif event.type == "content_block_delta" and event.delta is not None:
        _read_block(reply, event.delta)
    elif event.type == "content_block_start" and (block := event.content_block) is not None:
        if block.text or block.thinking or block.type == "tool_use":
            _read_block(reply, block)
    elif event.type == "message_start" and isinstance(event.message, _Message):
        _read_input(reply, event.message.usage)  # its output count comes before any output
    elif event.type == "message_delta":
        _end(reply, event.usage, event.delta.stop_reason if event.delta else None)
    elif event.type == "message_stop":
        reply.done = True


def read_whole(reply: Reply, data: bytes) -> None:
    message = _decode_message(data)
    if message.error:
        reply.fail(message.error)
    for block in message.content or ():
        _read_block(reply, block)
    _end(reply, message.usage, message.stop_reason)


def _read_block(reply: Reply, block: _Block) -> None:
    if block.text is not None:
        reply.output(0, block.text)
    elif block.thinking is not None:
        reply.output(0, "", block.thinking)
    elif block.partial_json is not None or block.type == "tool_use":
        reply.output(0, "", block.partial_json or "", tool=True)


def _read_input(reply: Reply, usage: _Usage | None) -> None:
    if usage is None or usage.input_tokens is None:
        return
    # This API leaves cached tokens out of its input count; the others include them.
    if usage.cache_read_input_tokens is not None:
        reply.cached_tokens = usage.cache_read_input_tokens
    whole = usage.input_tokens + (reply.cached_tokens or 0)
    whole += usage.cache_creation_input_tokens or 0
    reply.input_tokens = max(whole, reply.input_tokens or 0)


def _end(reply: Reply, usage: _Usage | None, stop_reason: str | None) -> None:
    _read_input(reply, usage)
    if usage is not None and usage.output_tokens is not None:
        reply.total(usage.output_tokens)
    if stop_reason:
        reply.finish(0, stop_reason)
