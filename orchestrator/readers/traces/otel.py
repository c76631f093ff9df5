"""OpenTelemetry's GenAI spans, flat or as OTLP JSON. A trace, or a conversation, is a session."""

from collections.abc import Iterator
from typing import Any

from orchestrator.readers import chats
from orchestrator.readers.cells import from_json, number, seconds, token_count
from orchestrator.readers.entry import Found, RecordedCall
from orchestrator.readers.request_fields import split_request
from orchestrator.readers.traces.blocks import Prefixes
from workers.dialects.query import text_of
from workers.model.session import Part, Step
from workers.model.target import Json

_OPERATIONS = ("chat", "text_completion", "generate_content")


def has_spans(row: Json) -> bool:
    lists = (row.get(name) for name in ("spans", "resourceSpans", "resource_spans"))
    if any(isinstance(spans, list) for spans in lists) and not row.keys() & {"text", "prompt"}:
        return True
    return "attributes" in row and bool(row.keys() & {"start_time", "startTimeUnixNano"})


class Spans:
    def __init__(self, key: str, *, keep_blocks: bool) -> None:
        self._key, self._keep_blocks, self._prefixes = key, keep_blocks, Prefixes("spans")

    def read(self, row: Json) -> Found:
        for span in _spans(row):
            given = _attributes(from_json(span.get("attributes")))
            about = {name.removeprefix("gen_ai."): value for name, value in given.items()}
            operation = about.get("operation.name") or str(span.get("name")).partition(" ")[0]
            if str(operation).strip().lower() in _OPERATIONS or (
                "input.messages" in about and "operation.name" not in about
            ):
                status = span.get("status") or {}
                code = str(status.get("code", status.get("status_code")))
                yield None if code == "2" or "ERROR" in code else self._call(span, about)

    def _call(self, span: Json, about: Json) -> RecordedCall | None:
        def count(*names: str) -> int | None:
            return token_count(names[0], next((about[n] for n in names if about.get(n)), None))

        inputs = count("usage.input_tokens", "usage.prompt_tokens")
        if given := from_json(about.get("input.messages")):
            system = from_json(about.get("system_instructions"))
            given = (
                [{"role": "system", "parts": system}, *given]
                if system and isinstance(given, list)
                else given
            )
            step = Step(list[Part](chats.messages_of(given, keep_blocks=self._keep_blocks)))
            tools = chats.tools_of(about.get("tool.definitions"), keep_blocks=self._keep_blocks)
            step.body = {"tools": tools} if tools else None
        elif inputs:  # its content was not recorded
            step = self._prefixes.step(inputs, None, 1, self._key)
        else:
            return None
        asked = {
            n.removeprefix("request."): v for n, v in about.items() if n.startswith("request.")
        }
        step.body = split_request(asked, set())[1] | (step.body or {}) or None
        step.set_recorded_length(count("usage.output_tokens", "usage.completion_tokens"))
        answers = chats.messages_of(
            from_json(about.get("output.messages")) or [], keep_blocks=False
        )
        reply = "".join(filter(None, map(chats.said_in, answers))) or text_of(
            about.get("output.text")
        )
        trace = (
            span.get("trace_id")
            or span.get("traceId")
            or (span.get("context") or {}).get("trace_id")
        )
        session = about.get("conversation.id") or about.get("session.id") or trace
        start_s, end_s = (self._time_s(span, which) for which in ("start", "end"))
        return RecordedCall(str(session), step, "beside", start_s, end_s, reply=reply or None)

    def _time_s(self, span: Json, which: str) -> float:
        names = f"{which}TimeUnixNano", f"{which}_time_unix_nano", f"{which}_time"
        value = next((span[name] for name in names if span.get(name) is not None), None)
        size = number(value, strict=False) or 0
        unit_s = next((unit for unit in (1e-9, 1e-6, 1e-3) if size * unit > 1e9), 1)
        return seconds(value, 1e-9 if names[2] not in span else unit_s, self._key)


def _spans(value: Any) -> Iterator[Json]:
    lists = ("resourceSpans", "resource_spans", "scopeSpans", "scope_spans", "spans")
    if isinstance(value, dict):
        inner = next((value[name] for name in lists if isinstance(value.get(name), list)), None)
        yield from [value] if inner is None else (span for each in inner for span in _spans(each))


def _attributes(given: Any) -> Json:
    if isinstance(given, list):
        return {str(pair.get("key")): _value(pair.get("value")) for pair in given}
    return given if isinstance(given, dict) else {}


def _value(typed: Any) -> Any:
    """OTLP wraps each value in the name of its type."""
    kind, value = next(iter(typed.items())) if isinstance(typed, dict) and typed else ("", typed)
    if kind.startswith("array"):
        return list(map(_value, value.get("values") or ()))
    return _attributes(value.get("values") or []) if kind.startswith("kvlist") else value
