"""Recorded and generated sessions: their order, their times and their cache hits, in virtual time."""

import json

import pytest

from tests.support.folders import codes
from tests.support.results import times_ms
from tests.support.virtual import engine
from tests.support.virtual_server import Scripted, error


def words(request):
    return " ".join(str(message["content"]) for message in request.body["messages"]).split()


@pytest.fixture
def replay(run_virtual, tmp_path):
    """Replays one row against a server whose every answer takes 100 ms."""

    def replay(row):
        (tmp_path / "data.jsonl").write_text(json.dumps(row) + "\n")
        server = Scripted(lambda request: request.stream(first_ms=100, gap_ms=0))
        result = run_virtual(server, f"dataset.path={tmp_path}/data.jsonl")
        assert result.exit_code == 0
        return server, result

    return replay


def call(at_s, ids, **more):
    sizes = {"in": 4 * len(ids), "out": 2, "hash_ids": ids}
    return {"t": at_s, "type": "n", "api_time": 0.1} | sizes | more


def test_a_parent_waits_for_its_sub_agent_and_compaction_rewrites_the_prompt(replay):
    sub_agent = {"t": 0.3, "type": "subagent", "duration_ms": 600}
    sub_agent["requests"] = [call(0.3, [7, 8]), call(0.8, [7, 8, 9], think_time=0.4)]
    calls = [call(0, [1, 2]), sub_agent, call(1.1, [1, 2, 3]), call(1.3, [1, 5])]
    server, result = replay({"block_size": 4, "requests": calls})
    first, sub, sub_again, joined, compacted = prompts = list(map(words, server.load))
    assert list(map(len, prompts)) == [8, 8, 12, 12, 8]
    assert (joined[:8], sub_again[:8], compacted[:4]) == (first, sub, first[:4])
    assert (compacted[4:] != first[4:], sub[:4] != first[:4]) == (True, True)
    assert server.arrivals_ms() == pytest.approx([0, 300, 800, 1100, 1300], abs=1e-3)
    assert len({request.headers["x-session-id"] for request in server.load}) == 1
    sessions = result.summary["sessions"]
    assert (sessions["finished"], sessions["ideal_cache_hit_share"]) == (1, pytest.approx(20 / 48))
    spent_ms = [sessions[name]["mean"] for name in ("duration_ms", "model_wait_ms")]
    assert spent_ms == pytest.approx([1400, 500], abs=1e-3)


def test_spans_keep_their_order_and_overlap(replay):
    def span(start_ms, end_ms, tokens):
        about = {"gen_ai.operation.name": {"stringValue": "chat"}}
        about |= {
            f"gen_ai.usage.{k}_tokens": {"intValue": str(tokens)} for k in ("input", "output")
        }
        times = {"startTimeUnixNano": start_ms, "endTimeUnixNano": end_ms}
        times = {name: str(18 * 10**17 + at_ms * 10**6) for name, at_ms in times.items()}
        attributes = [{"key": key, "value": value} for key, value in about.items()]
        return {"traceId": "t", "attributes": attributes} | times

    spans = [span(500, 600, 9), span(0, 200, 60), span(10, 200, 61)]
    server, _ = replay({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]})
    assert [len(words(request)) for request in server.load] == [60, 61, 9]
    # The last follows the later of the two by the recorded 300 ms.
    assert server.arrivals_ms() == pytest.approx([0, 10, 410], abs=1e-3)


@pytest.mark.parametrize(("cache", "reached"), [(10**6, True), (1500, False)])
def test_a_small_cache_shows_as_a_gap_below_the_ideal(cache, reached, run_virtual):
    agents = "dataset={kind: agent, prefix_tokens: 200, input_tokens: 300, output_tokens: 4}"
    keys = agents, "dataset.agent={steps: 5, tool_time: 0}", "load={concurrency: 6, requests: 120}"
    result = run_virtual(None, engine(step_ms=1, cache_tokens=cache), *keys)
    sessions = result.summary["sessions"]
    gap = sessions["ideal_cache_hit_share"] - sessions["cache_hit_share"]
    assert (abs(gap) < 0.03, gap > 0.2) == (reached, not reached)
    assert (("cache_below_ideal" in codes(result.summary)), result.exit_code) == (not reached, 0)


def test_a_refusal_is_retried_when_asked_and_the_wait_is_in_the_latency(run_virtual):
    def run(retries):
        def busy_at_first(request):
            again = [each.id for each in server.seen].count(request.id) > 1
            return (
                request.stream(1, 20) if again else error(429, "busy", 4, **{"Retry-After": "0.3"})
            )

        server = Scripted(busy_at_first)
        return run_virtual(server, "load.requests=2", f"load.retries={retries}")

    assert run(0).summary["requests"]["http_error"] == 2
    result = run(2)
    assert (result.summary["requests"]["ok"], result.summary["refusals"]) == (2, 2)
    assert times_ms(result, "end_ns") == [324, 648]
    assert (result.summary["latency_ms"]["ttft"]["p50"], result.exit_code) == (324, 0)
