"""What a server says of a request's queue and prefill is recorded, however the answer comes."""

import json

import pytest

from tests.support.folders import ns
from tests.support.scripted import recorded
from tests.support.server import DONE, event
from workers.dialects import DIALECTS
from workers.dialects.reply import Reply

METRICS = {"metrics": {"queue_time_ms": 12.5, "time_to_first_token_ms": 80}}
TIMINGS = {"timings": {"prompt_ms": 31.25, "cache_n": 4}}
CHOICES = {"choices": [{"text": "a", "finish_reason": "stop"}]}
RESPONSE = {"status": "completed", "output": [{"type": "message", "content": "a"}]}


@pytest.mark.parametrize(
    ("told", "expected_ms"),
    [
        (METRICS, (12.5, 80)),
        (TIMINGS, (None, 31.25)),
        ({"metrics": {"queue_time_ms": "soon", "time_to_first_token_ms": 1e300}}, (None, None)),
        ({"metrics": [1]}, (None, None)),
    ],
)
def test_in_a_stream(told, expected_ms):
    ending = event({"choices": []} | told) + DONE
    found = recorded([(100, event(CHOICES).encode()), (101, ending.encode())])
    assert found.status == "ok"
    assert [found.server_queue_ns, found.server_prefill_ns] == [ms and ns(ms) for ms in expected_ms]


def test_in_a_stream_of_responses():
    ending = event({"type": "response.completed", "response": RESPONSE | METRICS})
    found = recorded([(100, ending.encode())], api="responses")
    assert (found.status, found.server_queue_ns, found.server_prefill_ns) == (
        "ok",
        ns(12.5),
        ns(80),
    )


@pytest.mark.parametrize(
    ("api", "answer", "expected"),
    [
        ("chat", CHOICES | METRICS, (ns(12.5), ns(80), None)),
        ("completions", CHOICES | TIMINGS, (None, ns(31.25), 4)),
        ("responses", RESPONSE | METRICS, (ns(12.5), ns(80), None)),
    ],
)
def test_in_a_whole_answer(api, answer, expected):
    DIALECTS[api].read_whole(reply := Reply(), json.dumps(answer).encode())
    assert (reply.queue_ns, reply.prefill_ns, reply.cached_tokens) == expected
