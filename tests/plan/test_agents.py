"""Recorded and generated sessions, as a recording server receives them."""

import json
from hashlib import blake2b

import pytest

from orchestrator.errors import InputError
from tests.support.folders import warned
from tests.support.plans import plan_of
from tests.support.programs import public_data
from tests.support.server import DONE, event, usage
from tests.support.virtual_server import Scripted

FAST = "load.speedup=2000", "tokenizer.mode=none", "target.api=completions"


def words(exchange):
    body = exchange.body
    return (body.get("prompt") or " ".join(str(m["content"]) for m in body["messages"])).split()


def reply(exchange):
    return [f"{exchange.index}-{n}" for n in range(exchange.body["max_tokens"])]


def ideal_hits(exchanges, block):
    """An unbounded cache of whole blocks, which keeps answers too. A word is a token."""
    seen, hits = set(), 0
    for exchange in exchanges:
        chain, prompt = blake2b(), words(exchange)
        whole = prompt + reply(exchange)
        for at in range(block, len(whole) + 1, block):
            chain.update(" ".join(whole[at - block : at]).encode())
            hits += block * (at <= len(prompt) and chain.digest() in seen)
            seen.add(chain.digest())
    return hits


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "requests", "inputs", "outputs", "block", "hits"),
    [
        ("weka_trace_0057.json", 8, 114_011, 1821, 64, 98_624),
        ("weka_trace_0091.json", 10, 1_284_267, 1447, 64, 1_153_920),
        ("weka_trace_0277.json", 53, 2_576_410, 31_862, 64, 2_248_896),
        ("bailian_traceA_13.jsonl", 13, 5825, 1022, 16, 4784),
        ("burstgpt_3_head.csv", 4, 3656, 776, None, None),
        ("burstgpt_3_as_mooncake_sessions.jsonl", 30, 25_988, 6426, None, None),
        # The provider's hits, less what was warm before each session began.
        ("tracelab_rounds.jsonl", 19, 514_012, 11_335, 1, 473_556 - 27_217 - 6912),
        ("tracelab_sessions.csv", 303, 1_150_397, 58_678, 1, 939_365),
        # Its recorded answers, at four characters a token. Its caps add up to 15,000.
        ("otel_multi_agent_research.json", 12, None, 1352, None, None),
        ("dag_fork.jsonl", 5, None, 50, None, None),
    ],
)
def test_public_traces(name, requests, inputs, outputs, block, hits, serve, run):
    async def in_full(exchange):
        exchange.head()
        said = ["probe"] if "probe" in exchange.id else reply(exchange)
        choice = {"text": " ".join(said), "finish_reason": "length"}
        exchange.write(event({"choices": [choice]}) + usage(len(words(exchange)), len(said)) + DONE)
        exchange.end()

    server = serve(in_full)
    result = run(server, f"dataset.path={public_data(f'traces/{name}')}", *FAST)
    prompts = [words(each) for each in server.load]
    assert (len(prompts), result.summary["requests"]["ok"]) == (requests, requests)
    assert sum(each.body["max_tokens"] for each in server.load) == pytest.approx(outputs, rel=0.01)
    if inputs:
        assert sum(map(len, prompts)) == pytest.approx(inputs, rel=0.01)
    if hits:
        sent = ideal_hits(server.load, block) / sum(map(len, prompts))
        told = result.records["ideal_cached_tokens"].sum() / result.records["input_tokens"].sum()
        assert (sent, told) == pytest.approx((hits / inputs, hits / inputs), abs=0.01)


def replayed(run_virtual, tmp_path, rows, *settings):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    server = Scripted()
    result = run_virtual(
        server, f"dataset.path={tmp_path}/data.jsonl", "tokenizer.mode=none", *settings
    )
    return server.load, result


def call(t, ids, **more):
    return {
        "t": t,
        "type": "n",
        "in": 4 * len(ids),
        "out": 2,
        "hash_ids": ids,
        "api_time": 0.1,
    } | more


def test_forks_open_with_their_parents_history_and_its_real_reply(run_virtual, tmp_path):
    def turn(text, **more):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | more

    rows = [{"session_id": "root", "turns": [turn("plan", forks=["a", "b"])]}]
    rows += [{"session_id": name, "turns": [turn(name)]} for name in "ab"]
    load, _ = replayed(run_virtual, tmp_path, rows)
    assert list(map(words, load)) == [["plan"], ["plan", "w0", "a"], ["plan", "w0", "b"]]


TOOL = {"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
TRANSCRIPT = {
    "tools": [TOOL],
    "messages": [
        {"role": "user", "content": "What is here?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "a.txt"},
        {"role": "assistant", "content": "One file."},
    ],
}


def test_a_transcript_is_a_request_for_each_answer_and_keeps_its_tool_calls(run_virtual, tmp_path):
    load, _ = replayed(run_virtual, tmp_path, [TRANSCRIPT])
    said = [[(m["role"], m.get("tool_calls")) for m in each.body["messages"]] for each in load]
    assert said == [[("user", None)], [("user", None), ("assistant", [CALL]), ("tool", None)]]
    assert [each.body["tools"] for each in load] == [[TOOL]] * 2


def test_a_recycled_session_misses_the_cache(run_virtual, tmp_path):
    rows = [{"block_size": 4, "requests": [call(0, [1, 2, 3])]}]
    load, _ = replayed(run_virtual, tmp_path, rows, "load={concurrency: 1, requests: 3}")
    assert (len(load), ideal_hits(load, 4)) == (3, 0)


def test_a_trace_is_repeated_as_it_is_if_that_is_asked_for(run_virtual, tmp_path):
    rows = [{"block_size": 4, "requests": [call(0, [1, 2, 3])]}]
    keys = "load={concurrency: 1, requests: 3}", "dataset.cache_bust=false"
    load, _ = replayed(run_virtual, tmp_path, rows, *keys)
    assert [words(each) for each in load] == [words(load[0])] * 3


@pytest.mark.parametrize(
    ("policy", "lengths"), [("skip", [8]), ("truncate", [8, 42, 8]), ("send", [8, 400, 8])]
)
def test_prompts_past_the_context(policy, lengths, run_virtual, tmp_path):
    calls = [call(0, [1, 2]), call(0.1, list(range(100))), call(0.2, [1, 3])]
    settings = "target.max_context=100", f"dataset.too_long={policy}"
    load, result = replayed(
        run_virtual, tmp_path, [{"block_size": 4, "requests": calls}], *settings
    )
    assert [len(words(each)) for each in load] == lengths
    assert warned(result.summary, "context of 100 tokens is too short")


def test_the_users_own_function_and_its_own_line(run_virtual, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tokenstorm import Session, Step\n"
        "def rows():\n"
        "    yield 'alone'\n"
        "    yield Session(['one', Step('two', 3)])\n"
        "def broken():\n"
        "    yield {}['missing']\n"
    )
    run_virtual(
        server := Scripted(), f"dataset.source={tmp_path}/mine.py:rows", "dataset.shuffle=false"
    )
    assert [words(each)[-1] for each in server.load] == ["alone", "one", "two"]
    with pytest.raises(InputError, match=r"(?s)mine.py\", line 6.*yield \{\}.*KeyError"):
        plan_of(f"dataset.source={tmp_path}/mine.py:broken")
