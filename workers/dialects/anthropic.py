"""Anthropic's Messages API."""

from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects.patterns import Varying
from workers.dialects.query import Count, Query, Unsupported, arguments_text, image_url, text_of
from workers.dialects.reply import Reply
from workers.model.session import content_parts
from workers.model.target import Json, Target
from workers.transport.repeats import TEXT

VARYING = Varying(text=TEXT, thinking=TEXT, partial_json=TEXT)

_SYSTEM = ("system", "developer")
DEFAULT_MAX_TOKENS = 4096  # this API requires a limit


def body(query: Query, target: Target) -> Json:
    given = [m.get("content") for m in query.messages if m.get("role") in _SYSTEM]
    system: str | list[Any] = "\n\n".join(map(text_of, given))
    if any(isinstance(content, list) for content in given):
        system = [part for content in given for part in content_parts(content)]
    return {
        "model": query.model,
        "system": system or None,
        "messages": _messages([m for m in query.messages if m.get("role") not in _SYSTEM]),
        "max_tokens": query.output_tokens or DEFAULT_MAX_TOKENS,
        "ignore_eos": query.ignore_eos(target),
        "stream": target.stream,
    }


def _messages(messages: list[Json]) -> list[Json]:
    found: list[Json] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        role, content = message["role"], message.get("content")
        thought = message.get("reasoning_content")
        if isinstance(content, list) or message.get("tool_calls") or thought:
            content = [
                *([{"type": "thinking", "thinking": thought, "signature": ""}] if thought else ()),
                *map(_block, content_parts(content)),
                *map(_use, message.get("tool_calls") or ()),
            ]
        if role != "tool":
            found.append({"role": role, "content": content})
            continue
        if before.get("role") != "tool":  # the results of calls made together share a message
            found.append({"role": "user", "content": []})
        result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id")}
        found[-1]["content"].append(result | {"content": content or ""})
    return found


def _block(part: Any) -> Any:
    kind = part.get("type")
    if kind in ("input_audio", "audio_url", "video_url"):
        raise Unsupported("video" if "video" in kind else "audio")
    if kind not in ("image_url", "file"):
        return part
    block, url = (
        ("image", image_url(part)) if kind != "file" else ("document", part[kind]["file_data"])
    )
    if not url.startswith("data:"):
        return {"type": block, "source": {"type": "url", "url": url}}
    about, _, data = url.partition(",")
    source = {"type": "base64", "media_type": about[5:].partition(";")[0], "data": data}
    return {"type": block, "source": source}


def _use(call: Json) -> Json:
    function = call["function"]
    try:
        arguments = msgspec.json.decode(function.get("arguments") or "{}", type=dict)
    except ValueError:
        raise Unsupported("a tool call whose arguments are not a JSON object") from None
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": arguments}


class _OutputDetails(Struct):
    thinking_tokens: Count | None = None


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None


class _Block(Struct):
    """A content block, or a delta to one, or a delta to the message."""

    type: str | None = None
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(Struct):
    content: list[_Block] | None = None
    stop_reason: str | None = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    index: int | None = None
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
        _read_block(reply, event.delta, event.index or 0)
    elif event.type == "content_block_start" and (block := event.content_block) is not None:
        if block.text or block.thinking or block.type == "tool_use":
            _read_block(reply, block, event.index or 0)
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
    for index, block in enumerate(message.content or ()):
        _read_block(reply, block, index)
    _end(reply, message.usage, message.stop_reason)


def _read_block(reply: Reply, block: _Block, index: int) -> None:
    if block.text is not None:
        reply.output(0, block.text)
    elif block.thinking is not None:
        reply.output(0, "", block.thinking)
    elif block.partial_json is not None or block.type == "tool_use":
        if block.type == "tool_use":
            reply.calls(0).name(index, block.name, arguments_text(block.input))
        reply.call_output(index, block.partial_json or "")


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
    if usage is not None and usage.output_tokens_details is not None:
        reply.reasoning_tokens = usage.output_tokens_details.thinking_tokens
    if stop_reason:
        reply.finish(0, stop_reason)
