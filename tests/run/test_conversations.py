"""Conversations of several turns, in virtual time."""

import pytest

from tests.support.folders import warned
from tests.support.server import DONE, event, token, usage
from tests.support.virtual_server import MS, Answer, Scripted, error


def test_conversations_carry_real_replies_and_stay_put(run_virtual):
    server = Scripted(
        lambda r: Answer([(30, token(f"reply {r.index}", "stop") + usage(9, 2) + DONE)])
    )
    keys = "dataset.turns=3", "load={think_time: 0.2, concurrency: 2, requests: 12}"
    result = run_virtual(server, *keys, "serve.replicas=2", "cluster.clients=2")
    for third in server.load[2::3]:
        replies = [message["content"] for message in third.body["messages"][1::2]]
        assert replies == [f"reply {third.index - 2}", f"reply {third.index - 1}"]
    for _, talk in result.records.groupby("conversation"):
        assert list(talk["turn"]) == [1, 2, 3]
        assert (talk["url"].nunique(), talk["client"].nunique()) == (1, 1)
        assert list(talk["due_ns"][1:]) == list(talk["end_ns"][:2] + 200 * MS)
    assert sorted(server.arrivals_ms()) == [230 * (n // 2) for n in range(12)]
    assert {request.replica for request in server.load} == {0, 1}
    turns = {turn: group["ok"] for turn, group in result.summary["groups"]["turn"].items()}
    assert (turns, result.exit_code) == ({"1": 4, "2": 4, "3": 4}, 0)


def test_a_failed_turn_ends_its_conversation(run_virtual):
    server = Scripted(lambda _: error(500, "no"))
    summary = run_virtual(server, "dataset.turns=3", "load.requests=3").summary
    counts = summary["requests"]
    assert (counts["planned"], counts["http_error"], counts["unsent"]) == (3, 1, 2)
    assert warned(summary, "2 later turns went unsent")


@pytest.mark.parametrize(
    ("delta", "kept"),
    [
        ({"reasoning_content": "Hm, tea"}, "Hm, tea"),
        ({"tool_calls": [{"function": {"name": "brew", "arguments": "{}"}}]}, "brew{}"),
        ({"content": "\n"}, "..."),
        ({}, "..."),
    ],
)
def test_no_empty_message_enters_a_conversation(delta, kept, run_virtual):
    reply = event({"choices": [{"delta": delta, "finish_reason": "length"}]})
    server = Scripted(lambda _: Answer([(10, reply + usage(9, 2) + DONE)]))
    run_virtual(server, "dataset.turns=2", "load.requests=2")
    assert server.load[1].body["messages"][1] == {"role": "assistant", "content": kept}
