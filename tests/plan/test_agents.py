"""Recorded and generated sessions, as a recording server receives them."""

import json
from hashlib import blake2b

import pytest

from orchestrator.errors import InputError
from tests.support.folders import warned
from tests.support.plans import fed, plan_of
from tests.support.programs import public_data
from tests.support.server import DONE, event, usage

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
        ("otel_multi_agent_research.json", 12, None, 15_000, None, None),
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


def replayed(serve, run, tmp_path, rows, *settings):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    server = serve()
    result = run(server, f"dataset.path={tmp_path}/data.jsonl", "tokenizer.mode=none", *settings)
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


def test_a_parent_waits_for_its_sub_agent_and_compaction_rewrites_the_prompt(serve, run, tmp_path):
    helper = {"t": 0.3, "type": "subagent", "duration_ms": 600}
    helper["requests"] = [call(0.3, [7, 8]), call(0.8, [7, 8, 9], think_time=0.4)]
    calls = [call(0, [1, 2]), helper, call(1.1, [1, 2, 3]), call(1.3, [1, 5])]
    load, result = replayed(serve, run, tmp_path, [{"block_size": 4, "requests": calls}])
    first, sub, sub_again, joined, compacted = prompts = [words(each) for each in load]
    assert list(map(len, prompts)) == [8, 8, 12, 12, 8]
    assert (joined[:8], sub_again[:8], compacted[:4]) == (first, sub, first[:4])
    assert (compacted[4:] != first[4:], sub[:4] != first[:4]) == (True, True)
    assert load[2].arrived - load[1].written[-1] > 0.39
    assert load[3].arrived > load[2].written[-1]
    assert len({each.headers["x-session-id"] for each in load}) == 1
    sessions = result.summary["sessions"]
    assert (sessions["finished"], sessions["ideal_cache_hit_share"]) == (
        1,
        pytest.approx(20 / 48, abs=0.02),
    )
    assert sessions["duration_ms"]["mean"] > sessions["model_wait_ms"]["mean"] + 400


def test_forks_open_with_their_parents_history_and_its_real_reply(serve, run, tmp_path):
    def turn(text, **more):
        return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | more

    rows = [{"session_id": "root", "turns": [turn("plan", forks=["a", "b"])]}]
    rows += [{"session_id": name, "turns": [turn(name)]} for name in "ab"]
    load, _ = replayed(serve, run, tmp_path, rows)
    assert list(map(words, load)) == [["plan"], ["plan", "w0", "a"], ["plan", "w0", "b"]]


def test_spans_keep_their_order_and_overlap(serve, run, tmp_path):
    def span(start_s, end_s, tokens):
        about = {"gen_ai.operation.name": {"stringValue": "chat"}}
        about |= {
            f"gen_ai.usage.{k}_tokens": {"intValue": str(tokens)} for k in ("input", "output")
        }
        times = {"startTimeUnixNano": start_s, "endTimeUnixNano": end_s}
        times = {name: str(int((1.8e9 + at_s) * 1e9)) for name, at_s in times.items()}
        return {
            "traceId": "t",
            "attributes": [{"key": k, "value": v} for k, v in about.items()],
        } | times

    spans = [span(0.5, 0.6, 9), span(0, 0.2, 60), span(0.01, 0.2, 61)]
    load, _ = replayed(
        serve, run, tmp_path, [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]
    )
    assert [len(words(each)) for each in load] == [60, 61, 9]
    assert load[1].arrived < load[0].written[-1] < load[1].written[-1] + 0.2 < load[2].arrived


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


def test_a_transcript_is_a_request_for_each_answer_and_keeps_its_tool_calls(serve, run, tmp_path):
    load, _ = replayed(serve, run, tmp_path, [TRANSCRIPT])
    said = [[(m["role"], m.get("tool_calls")) for m in each.body["messages"]] for each in load]
    assert said == [[("user", None)], [("user", None), ("assistant", [CALL]), ("tool", None)]]
    assert [each.body["tools"] for each in load] == [[TOOL]] * 2


def test_a_steady_number_of_sessions_starts_part_way():
    first = fed(
        plan_of(
            "dataset.kind=agent", "tokenizer.mode=none", "load={concurrency: 60, requests: 900}"
        )
    )
    assert len({session.skipped for session in first[:60]}) > 5
    assert not any(session.skipped for session in first[60:])


def test_a_recycled_session_misses_the_cache(serve, run, tmp_path):
    rows = [{"block_size": 4, "requests": [call(0, [1, 2, 3])]}]
    load, _ = replayed(serve, run, tmp_path, rows, "load={concurrency: 1, requests: 3}")
    assert (len(load), ideal_hits(load, 4)) == (3, 0)


@pytest.mark.parametrize(
    ("policy", "lengths"), [("skip", [8]), ("truncate", [8, 42, 8]), ("send", [8, 400, 8])]
)
def test_prompts_past_the_context(policy, lengths, serve, run, tmp_path):
    calls = [call(0, [1, 2]), call(0.1, list(range(100))), call(0.2, [1, 3])]
    settings = "target.max_context=100", f"dataset.too_long={policy}"
    load, result = replayed(serve, run, tmp_path, [{"block_size": 4, "requests": calls}], *settings)
    assert [len(words(each)) for each in load] == lengths
    assert warned(result.summary, "context of 100 tokens is too short")


@pytest.mark.parametrize(("cache", "reached"), [(10**6, True), (1500, False)])
def test_a_small_cache_shows_as_a_gap_below_the_ideal(cache, reached, run):
    agents = "dataset={kind: agent, prefix_tokens: 200, input_tokens: 300, agent: {steps: 5, tool_time: 0}}"
    simulator = f"serve={{engine: simulator, args: [--step-ms, 1, --cache-tokens, {cache}]}}"
    summary = run(None, simulator, agents, "load={concurrency: 6, requests: 120}").summary
    gap = summary["sessions"]["ideal_cache_hit_share"] - summary["sessions"]["cache_hit_share"]
    assert (abs(gap) < 0.03, gap > 0.2) == (reached, not reached)
    assert ("cache_below_ideal" in [f["code"] for f in summary["findings"]]) != reached


def test_the_users_own_function_and_its_own_line(serve, run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tokenstorm import Session, Step\n"
        "def rows():\n"
        "    yield 'alone'\n"
        "    yield Session(['one', Step('two', 3)])\n"
        "def broken():\n"
        "    yield {}['missing']\n"
    )
    run(server := serve(), f"dataset.source={tmp_path}/mine.py:rows", "dataset.shuffle=false")
    assert [words(each)[-1] for each in server.load] == ["alone", "one", "two"]
    with pytest.raises(InputError, match=r"(?s)mine.py\", line 6.*yield \{\}.*KeyError"):
        plan_of(f"dataset.source={tmp_path}/mine.py:broken")


def test_a_refusal_is_retried_when_asked_and_the_wait_is_in_the_latency(serve, run):
    async def busy_at_first(exchange):
        if "probe" in exchange.id or [each.id for each in server.seen].count(exchange.id) > 1:
            return await exchange.stream()
        return exchange.reply(429, {"error": "busy"}, Retry_After="0.3")

    server = serve(busy_at_first)
    once, again = (run(server, "load.requests=2", f"load.retries={n}").summary for n in (0, 2))
    assert (once["requests"]["http_error"], again["requests"]["ok"], again["refusals"]) == (2, 2, 2)
    assert again["latency_ms"]["ttft"]["p50"] > 300
