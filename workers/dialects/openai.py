"""OpenAI's chat, completions and embeddings APIs, as the many servers that copy them speak them."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from workers.dialects.ask import Ask, Count, text_of
from workers.orders import Json, Target
from workers.wire.reply import Reply


def chat_body(ask: Ask, target: Target) -> Json:
    return {"messages": ask.messages, **_generation(ask, target)}


def completions_body(ask: Ask, target: Target) -> Json:
    return {"prompt": ask.text, **_generation(ask, target)}


def embeddings_body(ask: Ask, target: Target) -> Json:
    return {"model": ask.model, "input": ask.text}


def _generation(ask: Ask, target: Target) -> Json:
    usage = target.stream and target.include_usage
    return {
        "model": ask.model,
        target.length_field: ask.output_tokens,
        "n": target.n if target.n > 1 else None,
        "ignore_eos": ask.ignore_eos(target),
        "stream": target.stream,
        "stream_options": {"include_usage": True} if usage else None,
    }


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    function: _Function | None = None


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    token_ids: list[Any] | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: Any = None  # only llama.cpp has these
    error: Any = None
    message: Any = None  # older vLLM and some gateways put an error's message at the top
    detail: Any = None


class _Embeddings(_Event, gc=False):
    data: list[msgspec.Raw] | None = None


# The fast path's types admit nothing but one more piece of text for the first choice.


class _TokenDelta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    role: None = None
    refusal: None = None
    tool_calls: None = None
    function_call: None = None


class _TokenChoice(Struct, gc=False):
    index: Literal[0] = 0
    delta: _TokenDelta | None = None
    text: str | None = None
    token_ids: None = None
    finish_reason: None = None


class _TokenEvent(Struct, gc=False):
    choices: tuple[_TokenChoice]
    usage: None = None
    error: None = None


_decode_tokens = msgspec.json.Decoder(list[_TokenEvent]).decode
_decode = msgspec.json.Decoder(_Event, strict=False).decode
_decode_embeddings = msgspec.json.Decoder(_Embeddings, strict=False).decode


def read_event(reply: Reply, data: bytes) -> None:
    event = _decode(data)
    choices = event.choices
    if event.usage is not None:
        _read_usage(reply, event.usage, choices)
    if choices:
        for choice in choices:
            _read_choice(reply, choice, choice.delta, counted=event.usage is not None)
    if event.error or not choices:
        _read_error(reply, event)


def read_tokens(reply: Reply, array: bytes, times_ns: list[int]) -> bool:
    choices = [event.choices[0] for event in _decode_tokens(array)]
    deltas = [choice.delta for choice in choices if choice.delta is not None]
    if len(choices) != len(times_ns) or reply.choice(0).tokens is not None:
        return False
    if not deltas:
        answers, thoughts = [choice.text for choice in choices], []
    elif len(deltas) == len(choices):
        answers = [delta.content for delta in deltas]
        thoughts = [
            text for delta in deltas if (text := delta.reasoning or delta.reasoning_content)
        ]
    else:
        return False
    if len(thoughts) == len(choices) and not any(answers):
        reply.outputs(times_ns, "".join(thoughts), answer=False)
    elif not thoughts and None not in answers and reply.first_answer_ns is not None:
        reply.outputs(times_ns, "".join(filter(None, answers)), answer=True)
    else:
        return False
    return True


def read_whole(reply: Reply, data: bytes) -> None:
    event = _decode(data)
    choices = event.choices or []
    for choice in choices:
        _read_choice(reply, choice, choice.message, counted=True)
        if not choice.finish_reason:
            reply.finish(choice.index or 0, "stop")
    if (usage := event.usage) is not None:
        if event.timings is not None and len(choices) > 1 and usage.completion_tokens:
            # llama.cpp counts one choice. The others are as long only if all hit the limit.
            usage.completion_tokens *= len(choices)
            reply.totals_are_estimates = any(c.finish_reason != "length" for c in choices)
        _read_usage(reply, usage, None)
    _read_error(reply, event)
    reply.done = bool(choices)


def read_embeddings(reply: Reply, data: bytes) -> None:
    event = _decode_embeddings(data)
    if event.data:
        reply.input_tokens = event.usage.prompt_tokens if event.usage else None
        reply.total(0)
        reply.done = True
    else:
        _read_error(reply, event)


def _read_choice(reply: Reply, choice: _Choice, delta: _Delta | None, *, counted: bool) -> None:
    index = choice.index or 0
    if choice.token_ids and not counted:
        reply.count(index, (reply.choice(index).tokens or 0) + len(choice.token_ids))
    answer, other, role, tool = choice.text, None, None, False
    if delta is not None:
        role, other = delta.role, delta.reasoning or delta.reasoning_content
        if isinstance(content := delta.content, list):  # Mistral sends thinking as a typed part
            other = text_of([part.get("thinking") for part in content if isinstance(part, dict)])
            content = text_of(content)
        answer = delta.refusal or content
        if delta.tool_calls or delta.function_call:
            tool = True
            calls = [call.function for call in delta.tool_calls or ()] or [delta.function_call]
            other = "".join((f.name or "") + text_of(f.arguments) for f in calls if f is not None)

    if answer or other or tool:
        reply.output(index, answer or "", other or "", tool=tool)
    elif (answer == "" or choice.token_ids) and not role and not choice.finish_reason:
        reply.output(index, "")  # a token that has no printable text yet
    elif role:
        reply.choice(index)
    if choice.finish_reason:
        reply.finish(index, choice.finish_reason)


def _read_usage(reply: Reply, usage: _Usage, choices: list[_Choice] | None) -> None:
    reply.input_tokens = usage.prompt_tokens or reply.input_tokens
    if usage.prompt_tokens_details is not None:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    details = usage.completion_tokens_details
    if (reasoning := (details or usage).reasoning_tokens) is not None:
        reply.reasoning_tokens = reasoning
    if usage.completion_tokens is None:
        return
    if choices and len(choices) == 1:
        reply.count(choices[0].index or 0, usage.completion_tokens)
    else:
        reply.total(usage.completion_tokens)


def _read_error(reply: Reply, event: _Event) -> None:
    bare = event.choices is None and event.usage is None
    if error := event.error or (bare and (event.message or event.detail)):
        reply.fail(error)
