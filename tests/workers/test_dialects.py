"""Each API over a real socket: what we ask, and what we make of its answers and its failures."""

import asyncio
import json

import pandas as pd
import pytest

from tests.support.server import DONE, event


def named(payload):
    return f"event: {payload['type']}\n{event(payload)}"


def sglang(text, ids, total, finish=None):
    meta = {
        "finish_reason": finish,
        "prompt_tokens": 5,
        "completion_tokens": total,
        "cached_tokens": 2,
    }
    return event({"text": text, "output_ids": ids, "meta_info": meta})


RESPONSE = {
    "status": "incomplete",
    "incomplete_details": {"reason": "max_output_tokens"},
    "usage": {"input_tokens": 5, "input_tokens_details": {"cached_tokens": 2}, "output_tokens": 3},
}
DETAILS = {"finish_reason": "length", "generated_tokens": 3, "input_length": 5}
USAGE = {"prompt_tokens": 5, "completion_tokens": 3}
LENGTH = {"type": "length"}

# For each API: its route, where the output length goes, a stream that says "Hot tea" in three
# tokens after a prompt of five, the same as one document, and an error inside a stream.
# The finish is sent with the last text. A pause before it would count as a token that gave no chunk.
APIS = {
    "completions": (
        "/v1/completions",
        lambda body: body["max_tokens"],
        [
            event({"choices": [{"text": "Hot"}]}),
            event({"choices": [{"text": None}]}),
            event({"choices": [{"text": " tea", "finish_reason": "length"}], "usage": USAGE}),
        ],
        {"choices": [{"text": "Hot tea", "finish_reason": "length"}], "usage": USAGE},
        event({"error": {"message": "busy"}}),
    ),
    "responses": (
        "/v1/responses",
        lambda body: body["max_output_tokens"],
        [
            named({"type": "response.created", "response": {"status": "in_progress"}}),
            named({"type": "response.reasoning_text.delta", "delta": "Hm"}),
            named({"type": "response.output_text.delta", "delta": "Hot tea"})
            + named({"type": "response.incomplete", "response": RESPONSE}),
        ],
        RESPONSE
        | {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": "Hot tea"}]}]
        },
        named(
            {
                "type": "response.failed",
                "response": {"status": "failed", "error": {"message": "busy"}},
            }
        ),
    ),
    "messages": (
        "/v1/messages",
        lambda body: body["max_tokens"],
        [
            named(
                {
                    "type": "message_start",
                    "message": {
                        "usage": {
                            "input_tokens": 3,
                            "cache_read_input_tokens": 2,
                            "output_tokens": 1,
                        }
                    },
                }
            ),
            named({"type": "content_block_start", "content_block": {"type": "text", "text": ""}}),
            named(
                {
                    "type": "content_block_delta",
                    "delta": {"type": "thinking_delta", "thinking": "Hm"},
                }
            ),
            named(
                {
                    "type": "content_block_delta",
                    "delta": {"type": "signature_delta", "signature": "x"},
                }
            ),
            named(
                {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "Hot tea"}}
            )
            + named(
                {
                    "type": "message_delta",
                    "delta": {"stop_reason": "max_tokens"},
                    "usage": {"output_tokens": 3},
                }
            ),
            named({"type": "message_stop"}),
        ],
        {
            "content": [{"type": "text", "text": "Hot tea"}],
            "stop_reason": "max_tokens",
            "usage": {"input_tokens": 5, "output_tokens": 3},
        },
        named({"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}),
    ),
    "tgi": (
        "/generate_stream",
        lambda body: body["parameters"]["max_new_tokens"],
        [
            event({"token": {"text": "Hot"}, "generated_text": None, "details": None}),
            event({"token": {"text": None}, "generated_text": None, "details": None}),
            event({"token": {"text": " tea"}, "generated_text": "Hot tea", "details": DETAILS}),
        ],
        {"generated_text": "Hot tea", "details": DETAILS},
        event({"error": "busy", "error_type": "overloaded"}),
    ),
    "sglang": (
        "/generate",
        lambda body: body["sampling_params"]["max_new_tokens"],
        [sglang("Hot", [1], 1), sglang("Hot tea", [1, 2, 3], 3, LENGTH), DONE],
        json.loads(sglang("Hot tea", [1, 2, 3], 3, LENGTH).removeprefix("data: ")),
        sglang("Hot", [1], 1, {"type": "abort", "message": "busy"}) + DONE,
    ),
}


@pytest.mark.parametrize("api", APIS)
def test_an_api(api, serve, run):
    route, length_of, stream, whole, failure = APIS[api]
    scripts = [stream, [stream[0], failure], stream[:1]]

    async def handler(exchange):
        if exchange.index == 3:
            return exchange.reply(200, whole)
        exchange.head()
        for part in scripts[exchange.index]:
            await asyncio.sleep(0.01)
            exchange.write(part)
        return exchange.end()

    server = serve(handler)
    records = run(
        server, f"target.api={api}", "target.check=false", "load.requests=4", "output.text=true"
    ).records
    assert {(e.path, length_of(e.body)) for e in server.load} == {(route, 4)}
    assert list(records["status"]) == ["ok", "stream_error", "truncated", "ok"]
    assert records["error"][1] == "busy"
    for row in (0, 3):
        said = records.loc[
            row, ["output_text", "input_tokens", "output_tokens", "token_count_source"]
        ]
        assert list(said) == ["Hot tea", 5, 3, "server"]
    assert len(records["chunk_offset_ns"][0]) == 2
    assert pd.isna(records["first_token_ns"][3])
    thinks = api in ("responses", "messages")
    assert (records["first_answer_ns"][0] == records["last_token_ns"][0]) >= thinks


def test_sglang_increments_that_repeat_are_not_taken_for_cumulative_text(serve, run):
    async def handler(exchange):
        exchange.reply(
            200, sglang("ha", [1], 1) + sglang("ha", [1], 2) + sglang("ha!", [1, 2], 4, LENGTH)
        )

    record = run(
        serve(handler), "target.api=sglang", "load.requests=1", "output.text=true"
    ).records.iloc[0]
    assert (record["output_text"], list(record["chunk_tokens"])) == ("hahaha!", [1, 1, 2])


def test_embeddings_have_an_end_to_end_time_and_no_first_token(serve, run):
    async def handler(exchange):
        exchange.reply(
            200, {"data": [{"embedding": [0.5] * 200_000}], "usage": {"prompt_tokens": 16}}
        )

    server = serve(handler)
    summary = run(server, "target.api=embeddings", "load.requests=3").summary
    assert (server.load[0].path, set(server.load[0].body)) == ("/v1/embeddings", {"input"})
    assert (summary["latency_ms"]["e2e"]["count"], summary["latency_ms"]["ttft"]["p50"]) == (
        3,
        None,
    )
    assert (summary["tokens"]["input"], summary["tokens"]["output"]) == (48, 0)


def test_chat_without_streaming(serve, run):
    async def handler(exchange):
        await asyncio.sleep(0.05)
        exchange.reply(
            200,
            {"choices": [{"message": {"content": "Tea"}, "finish_reason": "stop"}], "usage": USAGE},
        )

    server = serve(handler)
    summary = run(server, "target.stream=false", "load.requests=2").summary
    assert server.load[0].body["stream"] is False
    assert "stream_options" not in server.load[0].body
    assert summary["latency_ms"]["ttft"]["count"] == summary["latency_ms"]["tpot"]["count"] == 0
    assert summary["latency_ms"]["e2e"]["p50"] >= 50
    assert summary["throughput"]["output_tokens_per_s"] > 0
