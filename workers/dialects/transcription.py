"""OpenAI's transcription API. vLLM and SGLang stream it in the chat API's events."""

import struct
from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects import openai
from workers.dialects.query import Count, Query, Unsupported
from workers.dialects.reply import Reply
from workers.model.session import content_parts
from workers.model.target import Json, Target

_BOUNDARY = b"tokenstorm-8f3c1e5a97d24b60a1c7e3d9"
CONTENT_TYPE = f"multipart/form-data; boundary={_BOUNDARY.decode()}"
_RATE = 16_000


def wav_head(samples: int) -> bytes:
    """The WAV header for 16-bit mono sound at 16 kHz."""
    about = b"WAVEfmt ", 16, 1, 1, _RATE, 2 * _RATE, 2, 16, b"data", 2 * samples
    return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", 36 + 2 * samples, *about)


_SILENCE = {"data": wav_head(_RATE) + bytes(2 * _RATE), "format": "wav"}  # for the probe


def body(query: Query, target: Target) -> Json:
    parts = [part for message in query.messages for part in content_parts(message.get("content"))]
    sounds = [part["input_audio"] for part in parts if part.get("type") == "input_audio"]
    if len(sounds) > 1:
        raise Unsupported("a second sound")
    return {
        "model": query.model,
        "max_completion_tokens": query.output_tokens,
        "stream": target.stream,
        "stream_include_usage": (target.stream and target.include_usage) or None,
        "file": sounds[0] if sounds else _SILENCE,
    }


def encode(fields: Json) -> bytes:
    pieces: list[bytes] = []
    for name, value in fields.items():
        about = b"Content-Disposition: form-data; name=" + msgspec.json.encode(name)
        if name == "file":
            about += b'; filename="sound.%b"\r\nContent-Type: audio/%b' % (
                (value["format"].encode(),) * 2
            )
            value = value["data"]
        elif not isinstance(value, bytes):
            value = value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        pieces += b"--", _BOUNDARY, b"\r\n", about, b"\r\n\r\n", value, b"\r\n"
    return b"".join([*pieces, b"--", _BOUNDARY, b"--\r\n"])


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None


class _Event(Struct):
    type: str | None = None
    delta: str | None = None
    text: str | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event, strict=False).decode


def read_event(reply: Reply, data: bytes) -> None:
    event = _decode(data)
    if event.type == "transcript.text.delta":
        reply.output(0, event.delta or "")
    elif event.type == "transcript.text.done":
        _end(reply, event)
    else:
        openai.read_event(reply, data)


def read_whole(reply: Reply, data: bytes) -> None:
    event = _decode(data)
    if event.text is None:
        reply.fail(event.error or data)
    else:
        reply.output(0, event.text)
        _end(reply, event)


def _end(reply: Reply, event: _Event) -> None:
    if event.usage and event.usage.output_tokens is not None:
        reply.input_tokens = event.usage.input_tokens
        reply.total(event.usage.output_tokens)
    reply.finish(0, "stop")
    reply.done = True
