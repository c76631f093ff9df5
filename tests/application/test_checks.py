"""One answer against what its request asked for."""

import json
import socket

import cloudpickle
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import DONE, event, token
from tests.workers.test_decoder import HEAD, chunked
from workers.checks.examine import Examiner, Rules
from workers.dialects import DIALECTS
from workers.dialects.decoder import Decoder
from workers.model.said import Call, Said, SaidChoice
from workers.transport.connection import Reads

CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
GOOD, BAD = '{"city": "Oslo"}', '{"city": 7}'


def as_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tools(**more):
    offered = [{"name": "weather", "parameters": CITY}, {"name": "time"}]
    return {"tools": [{"type": "function", "function": each} for each in offered], **more}


def checked(fields, *answers, finish="stop", ours=False, api="chat", function=None):
    """Each answer is a choice: a text, or a list of calls."""
    choices = [
        SaidChoice(each, [], finish)
        if isinstance(each, str)
        else SaidChoice("", [Call(*call) for call in each], finish)
        for each in answers
    ]
    rules = Rules(api, {}, True, function and cloudpickle.dumps(function))
    said = Said(choices, fields, ours, 1, None, [{"role": "user", "content": "hi"}])
    return Examiner([rules])(0, msgspec.msgpack.encode(said), None)


ANY_JSON = {"response_format": {"type": "json_object"}}
ONLY_TIME = {"type": "function", "function": {"name": "time"}}
LOCAL = {"$defs": {"city": CITY}, "$ref": "#/$defs/city"}
OLD_DRAFT = {"type": "number", "minimum": 0, "exclusiveMinimum": True}


@pytest.mark.parametrize(
    ("fields", "answer", "outcome"),
    [
        (as_schema(CITY), f"\n{GOOD} ", "passed"),
        (as_schema(CITY), BAD, "malformed"),
        (as_schema(CITY), f"```json\n{GOOD}\n```", "malformed"),
        (as_schema(CITY), GOOD + GOOD, "malformed"),
        (as_schema(LOCAL), GOOD, "passed"),
        (as_schema(LOCAL), BAD, "malformed"),
        (as_schema(OLD_DRAFT), "1", "passed"),
        (as_schema(OLD_DRAFT), "0", "malformed"),
        (as_schema({"type": "number"}), "NaN", "malformed"),
        (as_schema({"type": "no such type"}), GOOD, "no_schema"),
        (as_schema({"type": "no such type"}), "{", "malformed"),
        (ANY_JSON, BAD, "passed"),
        (ANY_JSON, "[]", "malformed"),
        (ANY_JSON, "[" * 100_000, "malformed"),
        (tools(), "It is sunny.", "passed"),
        (tools(), [("weather", GOOD), ("time", "")], "passed"),
        (tools(), [("weather", GOOD), ("weather", BAD)], "malformed"),
        (tools(), [("weather", "")], "malformed"),
        (tools(), [("time", "[]")], "malformed"),
        (tools(), [("rain", GOOD)], "malformed"),
        (tools(tool_choice="required"), "It is sunny.", "malformed"),
        (tools(tool_choice="none"), [("time", "{}")], "malformed"),
        (tools(tool_choice=ONLY_TIME), [("time", "{}")], "passed"),
        (tools(tool_choice=ONLY_TIME), [("weather", GOOD)], "malformed"),
        (tools(tool_choice=ONLY_TIME), "Noon.", "malformed"),
        (tools(parallel_tool_calls=False), [("time", "{}")] * 2, "malformed"),
        (tools() | as_schema(CITY), [("time", "{}")], "passed"),
        (tools() | as_schema(CITY), "It is sunny.", "malformed"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_answer_has_the_same_outcome_by_every_api(fields, answer, outcome, api):
    if api == "messages" and fields is ANY_JSON:  # it has no such mode
        api = "chat"
    assert checked(fields, answer, api=api).outcome == outcome


def test_a_request_that_asks_for_no_form_is_not_checked():
    assert checked({"response_format": {"type": "text"}}, "{") is None


@pytest.mark.parametrize(("ours", "outcome"), [(False, "cut_off"), (True, "cut_at_length")])
def test_an_answer_that_is_cut_off_goes_by_whose_limit_it_met(ours, outcome):
    assert checked(as_schema(CITY), '{"ci', finish="length", ours=ours).outcome == outcome


def test_the_worst_of_several_choices_counts():
    assert checked(as_schema(CITY), GOOD, BAD, GOOD).outcome == "malformed"


def test_a_schema_on_another_host_or_in_a_file_is_not_fetched(tmp_path):
    (path := tmp_path / "schema.json").write_text("false")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema"
        for schema in ({"$ref": url}, {"$ref": path.as_uri()}):
            assert checked(as_schema(schema), GOOD).outcome == "no_schema"
        assert checked(as_schema({"$schema": url, **CITY}), BAD).outcome == "malformed"
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_reason_quotes_the_answer():
    closed = as_schema(CITY | {"additionalProperties": False})
    reasons = [
        checked(closed, '{"city": "a", "private": 1}').reason,
        checked(tools(), [("private", "{}")]).reason,
        checked(None, "private", function=lambda row, answer: int(answer)).reason,
    ]
    assert [("private" in reason) for reason in reasons] == [False] * 3


@pytest.mark.parametrize(
    ("function", "outcome"),
    [
        (lambda row, answer: answer.tool_calls[0]["arguments"]["city"] == "Oslo", "passed"),
        (lambda row, answer: row["prompt"] == "hi", "passed"),
        (lambda row, answer: "Oslo" in answer, "wrong"),
        (lambda row, answer: None, "wrong"),
        (lambda row, answer: (False, "why"), "wrong"),
        (lambda row, answer: row["missing"], "wrong"),
    ],
)
def test_the_users_own_test(function, outcome):
    assert checked(tools(), [("weather", GOOD)], function=function).outcome == outcome


def chat_events(calls):
    def delta(index, function, **more):
        call = {"index": index, **more, "function": function}
        return event({"choices": [{"index": 0, "delta": {"tool_calls": [call]}}]})

    for _ in range(4):
        yield event({"choices": [{"index": 0, "delta": {"reasoning_content": "hm"}}]})
    for index, (name, pieces) in enumerate(calls):
        yield delta(index, {"name": name}, id=f"c{index}")
        yield from (delta(index, {"arguments": piece}) for piece in pieces)
    yield token(None, "tool_calls") + DONE


def named(kind, **fields):
    return f"event: {kind}\n{event({'type': kind, **fields})}"


def messages_events(calls):
    yield named("message_start", message={"usage": {"input_tokens": 1}})
    for index, (name, pieces) in enumerate(calls):
        block = {"type": "tool_use", "id": f"c{index}", "name": name, "input": {}}
        yield named("content_block_start", index=index, content_block=block)
        for piece in pieces:
            delta = {"type": "input_json_delta", "partial_json": piece}
            yield named("content_block_delta", index=index, delta=delta)
        yield named("content_block_stop", index=index)
    yield named("message_delta", delta={"stop_reason": "tool_use"}) + named("message_stop")


def responses_events(calls):
    for index, (name, pieces) in enumerate(calls):
        item = {"type": "function_call", "id": f"c{index}", "name": name, "arguments": ""}
        yield named("response.output_item.added", output_index=index, item=item)
        for piece in pieces:
            yield named("response.function_call_arguments.delta", output_index=index, delta=piece)
    yield named("response.completed", response={"status": "completed"})


EVENTS = {"chat": chat_events, "messages": messages_events, "responses": responses_events}
PIECES = st.lists(st.text('ab "\\{\né😀', min_size=1, max_size=4), min_size=1, max_size=30)


@settings(max_examples=90)
@given(
    st.sampled_from(list(EVENTS)),
    st.lists(st.tuples(st.sampled_from(["time", "weather"]), PIECES), min_size=1, max_size=3),
    st.booleans(),
)
def test_calls_are_put_together_from_their_pieces(api, calls, escaped):
    events = list(EVENTS[api](calls))
    if not escaped:
        events = [each.replace(json.dumps("é")[1:-1], "é") for each in events]
    data = [HEAD, *(chunked(each, head=b"", end=b"") for each in events), b"0\r\n\r\n"]
    decoder = Decoder(DIALECTS[api], 1 << 27)
    decoder.feed(Reads.of(data, range(len(data)), [0] * len(data)))
    assert decoder.outcome == ("ok", None)
    assert decoder.reply.choices[0].tool_calls() == [
        Call(name, "".join(pieces)) for name, pieces in calls
    ]
