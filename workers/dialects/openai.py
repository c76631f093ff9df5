"""OpenAI's chat, completions and embeddings APIs, with the variations of compatible servers."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from workers.dialects.patterns import Varying
from workers.dialects.query import Count, Query, arguments_text, text_of
from workers.dialects.reply import Reply
from workers.model.target import Json, Target
from workers.transport.repeats import COUNT, DIGITS, TEXT, WORD

VARYING = Varying(
    **dict.fromkeys(
        ("content", "text", "reasoning", "reasoning_content", "refusal", "arguments"), TEXT
    ),
    completion_tokens=COUNT,
    total_tokens=COUNT,
    created=DIGITS,
    obfuscation=WORD,
)


def chat_body(query: Query, target: Target) -> Json:
    return {"messages": query.messages, **_generation(query, target)}


def completions_body(query: Query, target: Target) -> Json:
    return {"prompt": query.text, **_generation(query, target)}


def embeddings_body(query: Query, target: Target) -> Json:
    """Several messages that are all the user's are a batch of inputs."""
    messages = query.messages
    batch = len(messages) > 1 and all(message.get("role") == "user" for message in messages)
    texts = [text_of(message.get("content")) for message in messages] if batch else query.text
    return {"model": query.model, "input": texts}


def embeddings_inputs(body: Json) -> int:
    """A list of numbers is one input, given as tokens."""
    given = body.get("input")
    return len(given) if given and isinstance(given, list) and type(given[0]) is not int else 1


def _generation(query: Query, target: Target) -> Json:
    usage = target.stream and target.include_usage
    return {
        "model": query.model,
        target.length_field: query.output_tokens,
        "min_tokens": query.output_tokens if target.min_tokens else None,
        "n": target.n if target.n > 1 else None,
        "ignore_eos": query.ignore_eos(target),
        "stream": target.stream,
        "stream_options": {"include_usage": True} if usage else None,
    }


class _Details(Struct, gc=False):
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None
    # Other servers' spellings:
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None
    reasoning_tokens: Count | None = None  # SGLang
    cached_tokens: Count | None = None  # Moonshot, Together
    prompt_cache_hit_tokens: Count | None = None  # DeepSeek
    num_cached_tokens: Count | None = None  # Mistral
    cache_read_input_tokens: Count | None = None  # gateways to Anthropic's models
    cache_creation_input_tokens: Count | None = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct, gc=False):
    function: _Function | None = None
    index: int | None = None
    id: Any = None
    type: Any = None


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Other output. We need only know that it came.
    reasoning_text: Any = None
    reasoning_details: Any = None
    thinking: Any = None
    audio: Any = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    token_ids: list[Any] | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None  # Moonshot


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    timings: Any = None  # only llama.cpp has these
    metrics: Any = None  # vLLM's, with --enable-per-request-metrics
    error: Any = None
    message: Any = None  # older vLLM and some gateways put an error's message at the top
    detail: Any = None


class _Embeddings(_Event, gc=False):
    data: list[msgspec.Raw] | None = None


_NO_CALL, _NO_DETAILS = (None, _Function(), _Function("", "")), _Details()
_NO_VECTOR = re.compile(rb'"embedding": ?(null|""|\[\s*(\]|null))')
_decode = msgspec.json.Decoder(_Event, strict=False).decode
_decode_embeddings = msgspec.json.Decoder(_Embeddings, strict=False).decode


def read_event(reply: Reply, data: bytes) -> None:
    event = _decode(data)
    choices = event.choices
    usage = event.usage or (event.x_groq.usage if event.x_groq else None)
    if usage is not None:
        _read_usage(reply, usage, choices)
    for choice in choices or ():
        if usage is None and choice.usage is not None:
            _read_usage(reply, choice.usage, [choice])
        _read_choice(reply, choice, choice.delta, counted=(usage or choice.usage) is not None)
    if event.timings or event.metrics:
        _read_timings(reply, event)
    if event.error or not choices:
        _read_error(reply, event)


def _read_timings(reply: Reply, event: _Event) -> None:
    if isinstance(event.timings, dict):
        reply.server_times(None, event.timings.get("prompt_ms"))
        if reply.cached_tokens is None:
            cached = event.timings.get("cache_n")
            reply.cached_tokens = cached if type(cached) is int and 0 <= cached < 2**31 else None
    read_metrics(reply, event.metrics)


def read_metrics(reply: Reply, metrics: Any) -> None:
    """vLLM's time to the first token starts when the request leaves its queue."""
    if isinstance(metrics, dict):
        reply.server_times(metrics.get("queue_time_ms"), metrics.get("time_to_first_token_ms"))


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
    _read_timings(reply, event)
    _read_error(reply, event)
    reply.done = bool(choices)


def read_embeddings(reply: Reply, data: bytes) -> None:
    event = _decode_embeddings(data)
    if any(map(_NO_VECTOR.search, event.data or ())):
        reply.fail("an embedding is empty, or is not made of numbers")
    elif event.data:
        usage = event.usage or _Usage()
        reply.input_tokens = _given(usage.prompt_tokens, usage.input_tokens, usage.total_tokens)
        reply.vectors = len(event.data)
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
        reply.filtered |= bool(delta.refusal)
        if not (answer or other):
            more = delta.reasoning_text or delta.thinking or delta.reasoning_details or delta.audio
            other = more and (more if isinstance(more, str) else " ")
        if delta.tool_calls or delta.function_call not in _NO_CALL:
            tool = True
            other = _read_calls(reply, index, delta.tool_calls or [_ToolCall(delta.function_call)])

    if answer or other or tool:
        reply.output(index, answer or "", other or "", tool=tool)
    elif (answer == "" or choice.token_ids) and not role and not choice.finish_reason:
        reply.output(index, "")  # a token that has no printable text yet
    elif role:
        reply.choice(index)
    if choice.finish_reason:
        reply.finish(index, choice.finish_reason)


def _read_calls(reply: Reply, index: int, given: list[_ToolCall]) -> str:
    """Returns their text, which the caller adds to the choice."""
    calls, at, texts = reply.calls(index), len(reply.choice(index).other), list[str]()
    for place, call in enumerate(given):
        function = call.function or _Function()
        name, arguments = function.name or "", arguments_text(function.arguments)
        key = calls.key_of(place if call.index is None else call.index, str(call.id or ""), name)
        if call.function is not None and call.type != "custom":
            calls.name(key, name)
        if name:
            calls.mark(at, None)
        calls.mark(at := at + len(name.encode()), key)
        at += len(arguments.encode())
        texts += name, arguments
    return "".join(texts)


def _read_usage(reply: Reply, usage: _Usage, choices: list[_Choice] | None) -> None:
    prompt = usage.prompt_tokens or usage.input_tokens
    output = _given(usage.completion_tokens, usage.output_tokens)
    of_prompt = usage.prompt_tokens_details or usage.input_tokens_details or _NO_DETAILS
    of_output = usage.completion_tokens_details or usage.output_tokens_details or _NO_DETAILS
    reasoning = _given(of_output.reasoning_tokens, usage.reasoning_tokens)
    elsewhere = usage.cached_tokens, usage.prompt_cache_hit_tokens, usage.num_cached_tokens
    cached = _given(of_prompt.cached_tokens, *elsewhere, usage.cache_read_input_tokens)
    if prompt and output is not None:
        # Some tokens appear only in total_tokens: reasoning at xAI and Gemini, and the cached
        # prompt at some gateways.
        beyond = (usage.total_tokens or 0) - prompt - output
        of_cache = (cached or 0) + (usage.cache_creation_input_tokens or 0)
        if beyond > 0 and beyond == of_cache != reasoning:
            prompt += beyond
        elif beyond > 0 and reasoning in (None, beyond):
            output, reasoning = output + beyond, beyond
        elif reasoning and reasoning > output:
            output += reasoning
    reply.input_tokens = prompt or reply.input_tokens
    reply.cached_tokens = _given(cached, reply.cached_tokens)
    reply.reasoning_tokens = _given(reasoning, reply.reasoning_tokens)
    if output is None:
        return
    if choices and len(choices) == 1:
        reply.count(choices[0].index or 0, output)
    else:
        reply.total(output)


def _given(*counts: int | None) -> int | None:
    for count in counts:
        if count is not None:
            return count
    return None


def _read_error(reply: Reply, event: _Event) -> None:
    bare = event.choices is None and event.usage is None
    if error := event.error or (bare and (event.message or event.detail)):
        reply.fail(error)
