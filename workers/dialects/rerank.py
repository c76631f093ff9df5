"""Reranking, as vLLM, SGLang, llama.cpp, Cohere and TEI have it. The first message is the query."""

from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects.query import Count, Query, text_of
from workers.dialects.reply import Reply
from workers.model.target import Json, Target


def body(query: Query, target: Target) -> Json:
    asked, *documents = [text_of(message.get("content")) for message in query.messages] or [""]
    return {"model": query.model, "query": asked, target.documents_field: documents or [asked]}


class _Usage(Struct):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None


class _Answer(Struct):
    results: list[msgspec.Raw] | None = None
    data: list[msgspec.Raw] | None = None  # Voyage
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Answer | list[msgspec.Raw], strict=False).decode


def read(reply: Reply, data: bytes) -> None:
    answer = _decode(data)
    answer = _Answer(answer) if isinstance(answer, list) else answer
    if answer.results or answer.data:
        usage = answer.usage or _Usage()
        reply.input_tokens = usage.prompt_tokens or usage.total_tokens
        reply.total(0)
        reply.done = True
    elif answer.error or answer.message:
        reply.fail(answer.error or answer.message)
