"""The OpenAI API as a simulated server speaks it: what a request asks, and the bytes of its answer.

A word is a token, and every answer repeats the same few words. So the events of a stream are made
once, and differ only in their text, as a real server's do.
"""

from functools import cache, lru_cache
from typing import Annotated, Any
from zlib import crc32

import msgspec
from msgspec import Meta, Raw, Struct

from workers.engine.structured import Form, form_of
from workers.model.canary import ASKING
from workers.model.target import Json

MODEL = "simulated"
_WORDS = ["the", "storm", "of", "tokens", "rolls", "on"]
_UNCAPPED_TOKENS = 128
_DONE = b"data: [DONE]\n\n"
_Length = Annotated[int, Meta(ge=1)]
_encode = msgspec.json.encode


class _Part(Struct, gc=False):
    text: str | None = None


class _Message(Struct, gc=False):
    role: Any = None
    content: str | list[str | _Part] | None = None
    tool_calls: Raw = Raw()


class _StreamOptions(Struct, gc=False):
    include_usage: bool | None = None


class _Body(Struct, gc=False):
    messages: list[_Message] = []
    tools: Raw = Raw()
    tool_choice: Any = None
    response_format: Any = None
    prompt: str | list[str | int] | None = None
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    n: Annotated[int, Meta(ge=1, le=1024)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    cache_salt: str | None = None
    kv_transfer_params: dict[str, Any] | None = None


_decode = msgspec.json.Decoder(_Body, strict=False).decode


class Ask(Struct, frozen=True, gc=False):
    """What a request asks for."""

    chat: bool
    stream: bool
    include_usage: bool
    prompt_tokens: int  # 0 until they have been counted
    output_tokens: int  # of each choice
    choices: int
    finish_reason: str
    code: str  # that the answer must begin with, if it is a canary
    cache_salt: int
    hands_on: bool  # its answer tells a second server that the prompt is computed
    prefilled: bool  # it comes to that second server
    form: Form | None = None  # if its answer is JSON
    whole: bytes | None = None  # the answer, if it has no tokens


def for_inputs(tokens: list[int], answer: bytes) -> Ask:
    """An embedding or a rerank, in which each input takes the place of a choice."""
    return Ask(
        False, False, False, sum(tokens), 1, len(tokens), "stop", "", 0, False, False, whole=answer
    )


def read_request(data: bytes, *, chat: bool, tools: bool) -> tuple[Ask, str]:
    """Returns its prompt too, with any `tools` and calls. Raises ValueError if it is not valid."""
    try:
        body = _decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"this is not a request of the OpenAI API: {error}") from None
    if chat and body.messages:
        texts = [_text(message.content) for message in body.messages]
        if tools:
            extras = body.tools, *(message.tool_calls for message in body.messages[:-1])
            texts = [
                bytes(extra).decode(errors="replace") + text
                for extra, text in zip(extras, texts, strict=True)
            ]
    elif not chat and body.prompt is not None:
        texts = [body.prompt] if isinstance(body.prompt, str) else list(map(str, body.prompt))
    else:
        raise ValueError(f"the request has no {'messages' if chat else 'prompt'}")
    asked = texts and ASKING.search(texts[-1][-200:])
    cap = body.max_completion_tokens or body.max_tokens
    tokens = 1 if asked and not body.ignore_eos else cap or _UNCAPPED_TOKENS
    finish_reason, form = "length" if tokens == cap else "stop", None
    if (body.response_format or body.tools) and not (asked or tools):  # a twin only takes the time
        offered = msgspec.json.decode(body.tools) if body.tools and chat else None
        after_result = bool(body.messages) and body.messages[-1].role == "tool"
        form = form_of(body.response_format, offered, body.tool_choice, after_result=after_result)
        tokens = cap or max(tokens, form.least_tokens if form else 0)
        if (
            not body.ignore_eos
            and (form or offered)
            and tokens >= (form.least_tokens if form else 0)
        ):
            finish_reason = "tool_calls" if form and form.tool is not None else "stop"
    return Ask(
        chat=chat,
        stream=bool(body.stream),
        include_usage=bool(body.stream_options and body.stream_options.include_usage),
        prompt_tokens=0,
        output_tokens=tokens,
        choices=body.n or 1,
        finish_reason=finish_reason,
        form=form,
        code=asked[1] if asked else "",
        cache_salt=crc32((body.cache_salt or "").encode()),
        hands_on=bool(body.kv_transfer_params),
        prefilled=bool((body.kv_transfer_params or {}).get("do_remote_prefill")),
    ), " ".join(texts)


def _text(content: str | list[str | _Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part if isinstance(part, str) else part.text or "" for part in content)
    return content or ""


def answer_words(opening: str, tokens: int) -> list[str]:
    """`opening`, if there is one, takes the place of the first."""
    words = _repeated(_WORDS, 0, tokens)
    words[0] = opening or words[0]
    return words


def token_events(ask: Ask, opening: str, choice: int, start: int, stop: int) -> list[bytes]:
    """The events of one choice's tokens from `start` up to `stop`, which must be beyond it."""
    if ask.form:
        return [_form_event(ask, ask.form, choice, token) for token in range(start, stop)]
    events = _repeated(_usual_events(ask.chat, choice), start, stop)
    if opening and start == 0:
        events[0] = _token_event(ask.chat, choice, opening, None)
    if stop == ask.output_tokens:
        word = opening if opening and stop == 1 else _WORDS[(stop - 1) % len(_WORDS)]
        events[-1] = _token_event(ask.chat, choice, word, ask.finish_reason)
    return events


def closing_events(ask: Ask, cached_tokens: int) -> list[bytes]:
    if not ask.include_usage:
        return [_DONE]
    return [b"data: %b\n\n" % _encode(_answer([]) | _usage(ask, cached_tokens)), _DONE]


def whole_answer(ask: Ask, opening: str, cached_tokens: int) -> bytes:
    if ask.whole is not None:
        return ask.whole
    form, tokens = ask.form, ask.output_tokens
    text = "".join(form.pieces(tokens)) if form else " " + " ".join(answer_words(opening, tokens))
    message = _content(text, form, opens=True)
    said = {"message": {"role": "assistant", **message}} if ask.chat else {"text": text}
    choices = [{"index": i, **said, "finish_reason": ask.finish_reason} for i in range(ask.choices)]
    handed_on = {"kv_transfer_params": {"do_remote_prefill": True}} if ask.hands_on else {}
    return _encode(_answer(choices) | _usage(ask, cached_tokens) | handed_on)


def error(status: int, message: str) -> bytes:
    return _encode({"error": {"message": message, "code": status}})


def models(name: str, context_tokens: int) -> bytes:
    listed = {"id": name, "object": "model", "max_model_len": context_tokens}
    return _encode({"object": "list", "data": [listed]})


def _repeated(cycle: list[Any], start: int, stop: int) -> list[Any]:
    first, length = start % len(cycle), stop - start
    return (cycle * ((first + length) // len(cycle) + 1))[first : first + length]


@cache
def _usual_events(chat: bool, choice: int) -> list[bytes]:
    return [_token_event(chat, choice, word, None) for word in _WORDS]


def _token_event(chat: bool, choice: int, word: str, finish_reason: str | None) -> bytes:
    said = {"delta": {"content": f" {word}"}} if chat else {"text": f" {word}"}
    listed = {"index": choice, **said, "finish_reason": finish_reason}
    return b"data: %b\n\n" % _encode(_answer([listed]))


_pieces = lru_cache(1024)(Form.pieces)


def _form_event(ask: Ask, form: Form, choice: int, token: int) -> bytes:
    piece = _pieces(form, ask.output_tokens)[token]
    said = {"delta": _content(piece, form, opens=token == 0)} if ask.chat else {"text": piece}
    reason = ask.finish_reason if token == ask.output_tokens - 1 else None
    return b"data: %b\n\n" % _encode(_answer([{"index": choice, **said, "finish_reason": reason}]))


def _content(text: str, form: Form | None, *, opens: bool) -> Json:
    if form is None or form.tool is None:
        return {"content": text}
    call: Json = {"index": 0, "function": {"arguments": text}}
    if opens:
        call |= {
            "id": "call_0",
            "type": "function",
            "function": {"name": form.tool, "arguments": text},
        }
    return {"tool_calls": [call]}


def _answer(choices: list[Json]) -> Json:
    return {"id": "sim", "model": MODEL, "choices": choices}


def _usage(ask: Ask, cached_tokens: int) -> Json:
    prompt, output = ask.prompt_tokens, ask.output_tokens * ask.choices
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached_tokens}}}
