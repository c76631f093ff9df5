"""One small dialect for each `target.api`: how to ask, and how to read the answer."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.dialects import anthropic, openai, responses, sglang, tgi
from workers.dialects.ask import Ask
from workers.orders import Json, Target
from workers.wire.reply import Reply


@dataclass(frozen=True)
class Dialect:
    route: str
    body: Callable[[Ask, Target], Json]
    read_event: Callable[[Reply, bytes], None]
    read_whole: Callable[[Reply, bytes], None]
    takes_messages: bool = False
    # Reads a JSON array of plain token events, given their times, or says that they are not that.
    read_tokens: Callable[[Reply, bytes, list[int]], bool] | None = None


DIALECTS = {
    "chat": Dialect(
        "/v1/chat/completions",
        openai.chat_body,
        openai.read_event,
        openai.read_whole,
        True,
        openai.read_tokens,
    ),
    "completions": Dialect(
        "/v1/completions",
        openai.completions_body,
        openai.read_event,
        openai.read_whole,
        False,
        openai.read_tokens,
    ),
    "embeddings": Dialect(
        "/v1/embeddings", openai.embeddings_body, openai.read_embeddings, openai.read_embeddings
    ),
    "responses": Dialect(
        "/v1/responses", responses.body, responses.read_event, responses.read_whole, True
    ),
    "messages": Dialect(
        "/v1/messages", anthropic.body, anthropic.read_event, anthropic.read_whole, True
    ),
    "tgi": Dialect("/generate_stream", tgi.body, tgi.read_event, tgi.read_whole),
    "sglang": Dialect("/generate", sglang.body, sglang.read_event, sglang.read_event),
}


def request_body(ask: Ask, target: Target, row_fields: Json | None = None) -> Json:
    """The dialect's body, under the dataset row's fields, under `target.extra_body`."""
    body = DIALECTS[target.api].body(ask, target)
    return _merged(_merged(body, row_fields or {}), target.extra_body)


def _merged(base: Json, extra: Json) -> Json:
    """`base` with `extra` laid over it, at every depth. A null removes its field."""
    merged = {key: value for key, value in base.items() if value is not None}
    for key, value in extra.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged(merged[key], value)
        else:
            merged[key] = value
    return merged
