"""Whether an answer is real, empty or filtered, as its record says."""

import json

import pytest

from tests.support.scripted import recorded
from tests.support.server import DONE, event, token, usage


def delta(**fields):
    return event({"choices": [{"delta": fields}]})


def whole(**message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "length"}
    return json.dumps({"choices": [choice], "usage": {"completion_tokens": 9}})


def anthropic(text, reason):
    said = event({"type": "content_block_delta", "delta": {"text": text}})
    return said + event({"type": "message_delta", "delta": {"stop_reason": reason}})


def incomplete(reason):
    response = {"status": "incomplete", "incomplete_details": {"reason": reason}}
    said = event({"type": "response.output_text.delta", "delta": "a"})
    return said + event({"type": "response.incomplete", "response": response})


def completed(item):
    return event({"type": "response.completed", "response": {"output": [item]}})


FILTERS = ("content_filter", "content_filtered", "SAFETY", "guardrail_intervened", "sensitive")
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}
CALL = [{"function": {"name": "ls"}}]


@pytest.mark.parametrize(
    ("api", "body", "answer"),
    [
        *(("chat", token("a", reason), "filtered") for reason in FILTERS),
        *(("chat", token("a", why), "real") for why in ("stop", "length", "eos", "function_call")),
        ("chat", token(None, "content_filter"), "filtered"),
        ("chat", token("a", "stop") + token("b", "content_filter", index=1), "filtered"),
        ("chat", token(None, "stop") + usage(5, 9) + DONE, "empty"),
        ("chat", token("") * 9 + token(None, "length") + usage(5, 9) + DONE, "empty"),
        ("chat", token(None, "stop") + token("b", "stop", index=1), "real"),
        ("chat", delta(reasoning="hm") + token(None, "length"), "real"),
        ("chat", delta(tool_calls=CALL) + token(None, "tool_calls"), "real"),
        ("chat", delta(thinking="hm") + token(None, "length"), "real"),
        ("chat", delta(reasoning_details=[{"text": "hm"}]) + token(None, "length"), "real"),
        ("chat", delta(audio={"data": "AA=="}) + token(None, "stop"), "real"),
        ("chat", delta(function_call={"name": None}) + token(None, "stop"), "empty"),
        ("responses", completed({"type": "function_call", "arguments": "{}"}), "real"),
        ("responses", completed({"type": "computer_call"}), "real"),
        ("responses", completed({"type": "message", "content": []}), "empty"),
        ("chat", whole(content=""), "empty"),
        ("chat", whole(content=None), "empty"),
        ("chat", whole(content="a"), "real"),
        ("chat", whole(content=None, tool_calls=CALL), "real"),
        ("messages", anthropic("a", "refusal"), "filtered"),
        ("messages", anthropic("", "end_turn"), "empty"),
        ("messages", anthropic("a", "pause_turn"), "real"),
        ("responses", incomplete("content_filter"), "filtered"),
        ("responses", incomplete("max_output_tokens"), "real"),
        ("chat", delta(refusal="No.") + token(None, "stop"), "filtered"),
        ("chat", delta(refusal="", content="a") + token(None, "stop"), "real"),
        ("chat", whole(content=None, refusal="No."), "filtered"),
        ("responses", incomplete(None).replace("output_text", "refusal"), "filtered"),
        ("responses", json.dumps({"status": "completed", "output": [REFUSAL]}), "filtered"),
        ("tgi", '{"generated_text": "", "details": {"generated_tokens": 9}}', "empty"),
        ("embeddings", '{"data": [{}], "usage": {"prompt_tokens": 9}}', "real"),
        ("rerank", '{"results": [{}]}', "real"),
    ],
)
def test_each_apis_spelling(api, body, answer):
    one = recorded([(5, body)], api=api)
    assert (one.status, one.answer) == ("ok", answer)


@pytest.mark.parametrize(
    ("vector", "status"),
    [([0.5], "ok"), ("AAAA", "ok"), *((no, "stream_error") for no in (None, [], [None], ""))],
)
def test_an_embedding_must_have_numbers(vector, status):
    body = json.dumps({"data": [{"embedding": vector}]})
    assert recorded([(1, body)], api="embeddings").status == status
