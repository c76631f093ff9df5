"""One small dialect for each `target.api`: how to ask, and how to read the answer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from workers.dialects import anthropic, openai, rerank, responses, sglang, tgi, transcription
from workers.dialects.fields import translated
from workers.dialects.patterns import Varying
from workers.dialects.query import Query, has_grammar, merged
from workers.dialects.reply import Reply
from workers.model.session import CAPS, cap_in
from workers.model.target import Json, Target


@dataclass(frozen=True)
class Dialect:
    """All that the rest of the program may know of an API. Nothing else tests its name."""

    route: str
    body: Callable[[Query, Target], Json]
    read_event: Callable[[Reply, bytes], None]
    read_whole: Callable[[Reply, bytes], None]
    varying: Varying | None = None  # how one token's event may differ from the next
    whole_route: str | None = None  # for an answer that is not streamed, if that has its own
    generates: bool = True  # whether an answer has tokens at all
    # The fields that it has: n, ignore_eos, stream_options, max_completion_tokens, instructions.
    # And the inputs: messages (with tools and images), audio, documents, batches, and blocks (Anthropic's
    # content, untranslated).
    takes: tuple[str, ...] = ()
    encode: Callable[[Json], bytes] = msgspec.json.encode
    inputs: Callable[[Json], int] | None = None  # how many a body holds, if it may hold several
    holds_length: bool = True  # whether a request can keep the model from stopping early
    default_output_tokens: int | None = None  # the API's limit when a request sets none
    headers: dict[str, str] = field(default_factory=dict)
    key_header: str | None = None  # for the key, besides Authorization
    key_env: str = "OPENAI_API_KEY"
    operation: str = "text_completion"  # this and the next are OpenTelemetry's names
    provider: str = "openai"

    @property
    def uploads(self) -> bool:
        """Whether a request is one sound, as a file and not in base64."""
        return "audio" in self.takes and "messages" not in self.takes

    @property
    def talks(self) -> bool:
        """Whether it answers a prompt in text."""
        return self.generates and not self.uploads


DIALECTS = {
    "chat": Dialect(
        "/v1/chat/completions",
        openai.chat_body,
        openai.read_event,
        openai.read_whole,
        openai.VARYING,
        takes=("messages", "audio", "n", "ignore_eos", "stream_options", "max_completion_tokens"),
        operation="chat",
    ),
    "completions": Dialect(
        "/v1/completions",
        openai.completions_body,
        openai.read_event,
        openai.read_whole,
        openai.VARYING,
        takes=("n", "ignore_eos", "stream_options"),
        default_output_tokens=16,
    ),
    "responses": Dialect(
        "/v1/responses",
        responses.body,
        responses.read_event,
        responses.read_whole,
        responses.VARYING,
        takes=("messages", "instructions", "ignore_eos"),
        operation="chat",
    ),
    "messages": Dialect(
        "/v1/messages",
        anthropic.body,
        anthropic.read_event,
        anthropic.read_whole,
        anthropic.VARYING,
        takes=("messages", "blocks", "ignore_eos"),
        holds_length=False,
        default_output_tokens=anthropic.DEFAULT_MAX_TOKENS,
        headers={"anthropic-version": "2023-06-01"},
        key_header="x-api-key",
        key_env="ANTHROPIC_API_KEY",
        operation="chat",
        provider="anthropic",
    ),
    "tgi": Dialect(
        "/generate_stream",
        tgi.body,
        tgi.read_event,
        tgi.read_whole,
        whole_route="/generate",
        holds_length=False,
    ),
    "sglang": Dialect(
        "/generate",
        sglang.body,
        sglang.read_event,
        sglang.read_event,
        takes=("n", "ignore_eos"),
        default_output_tokens=128,
    ),
    "embeddings": Dialect(
        "/v1/embeddings",
        openai.embeddings_body,
        openai.read_embeddings,
        openai.read_embeddings,
        generates=False,
        takes=("batches",),
        inputs=openai.embeddings_inputs,
        operation="embeddings",
    ),
    "rerank": Dialect(
        "/v1/rerank",
        rerank.body,
        rerank.read,
        rerank.read,
        generates=False,
        takes=("documents",),
        inputs=rerank.inputs,
        operation="rerank",
    ),
    "transcription": Dialect(
        "/v1/audio/transcriptions",
        transcription.body,
        transcription.read_event,
        transcription.read_whole,
        openai.VARYING,
        takes=("audio",),
        encode=transcription.encode,
        holds_length=False,
        headers={"Content-Type": transcription.CONTENT_TYPE},
        operation="transcription",
    ),
}


def api_of(url: str) -> str | None:
    """The API whose route a URL ends in, unless another has that route too."""
    path = url.partition("?")[0].rstrip("/")
    shared = {dialect.whole_route for dialect in DIALECTS.values()}
    routes = {
        d.route.removeprefix("/v1"): api for api, d in DIALECTS.items() if d.route not in shared
    }
    return routes.get(max(filter(path.endswith, routes), key=len, default=""))


def request_body(query: Query, target: Target, row_fields: Json | None = None) -> Json:
    """The dialect's body. A dataset row's fields override it, and `target.extra_body` both."""
    dialect, fields = DIALECTS[target.api], row_fields or {}
    if (
        fields and target.extra_body
    ):  # a null there takes a field out, even one that we would refuse
        fields = {k: v for k, v in fields.items() if target.extra_body.get(k, True) is not None}
    if planned_length(query, target, fields) is None:
        target = replace(target, ignore_eos=bool(target.ignore_eos), min_tokens=False)
    cap = fields and (
        cap_in(fields) or cap_in(fields.get("parameters") or fields.get("sampling_params"))
    )
    if cap:  # it goes in this API's own field, unless a length takes its place
        own_name = "max_completion_tokens" in fields and "max_tokens" not in target.extra_body
        if own_name and "max_completion_tokens" in dialect.takes:
            target = replace(target, length_field="max_completion_tokens")
        query = replace(query, output_tokens=query.output_tokens or cap)
        fields = {name: value for name, value in fields.items() if name not in CAPS}
    body = merged(dialect.body(query, target), translated(target.api, fields)[0] if fields else {})
    return merged(body, target.extra_body) if target.extra_body else body


def dropped_fields(api: str, fields: Json) -> list[str]:
    """The names of a row's fields that are not sent to an API. It raises if one is refused."""
    return sorted(translated(api, fields)[1])


def planned_length(query: Query, target: Target, row_fields: Json | None = None) -> int | None:
    """The length that the answer should have, or None if it is free to end sooner.

    Once a grammar is complete, it allows only the end token. Forbidding that token too, with
    `ignore_eos`, crashes llama.cpp, so we do it only if the user asks.
    """
    if target.ignore_eos or not (row_fields or target.extra_body):
        return query.output_tokens
    fields = merged(row_fields or {}, target.extra_body)
    held = fields.get("ignore_eos", not has_grammar(fields))
    return query.output_tokens if held else None


def encoded_body(query: Query, target: Target, row_fields: Json | None = None) -> bytes:
    return DIALECTS[target.api].encode(request_body(query, target, row_fields))
