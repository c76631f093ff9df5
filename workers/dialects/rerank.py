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


def inputs(body: Json) -> int:
    return len(body.get("documents") or body.get("texts") or ())


class _Usage(Struct):
    prompt_tokens: Count | None = None
    total_tokens: Count | None = None


class _Result(Struct):
    index: int | None = None
    relevance_score: float | None = None
    score: float | None = None  # SGLang and TEI


class _Answer(Struct):
    results: list[_Result] | None = None
    data: list[_Result] | None = None  # Voyage
    usage: _Usage | None = None
    error: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Answer | list[_Result], strict=False).decode


def read(reply: Reply, data: bytes) -> None:
    answer = _decode(data)
    answer = _Answer(answer) if isinstance(answer, list) else answer
    if results := answer.results or answer.data:
        results.sort(key=lambda each: -(each.relevance_score or each.score or 0))
        reply.ranking = [each.index for each in results if each.index is not None]
        usage = answer.usage or _Usage()
        reply.input_tokens = usage.prompt_tokens or usage.total_tokens
        reply.total(0)
        reply.done = True
    elif answer.error or answer.message:
        reply.fail(answer.error or answer.message)
