"""Sessions whose steps go to different entries, in virtual time."""

import json

import pytest

import tokenstorm
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from tests.support.agreement import check_agreement
from tests.support.server import DONE, token, usage
from tests.support.virtual import even, runner, settings
from tests.support.virtual_server import SILENCE, Answer, Scripted, error

MIX = {
    "embed": {"api": "embeddings", "batch": 3},
    "rerank": {"api": "rerank", "documents": 4, "prompt": "{embed.prompt}"},
    "answer": {"prompt": "{rerank.answer}|{embed.prompt}"},
}
RAG = (
    f"dataset={json.dumps({'input_tokens': 8, 'output_tokens': 2, 'mix': MIX})}",
    "dataset.chains.rag={steps: [embed, rerank, answer], rate: 10}",
    "load={duration: 6, arrivals: constant}",
)


def limit(ms):
    return f"dataset.chains.rag.slo={{session_ms: {ms}, attainment: 0.9}}"


def whole(after_ms, **body):
    return Answer([(after_ms, json.dumps(body))], headers={"Content-Type": "application/json"})


def pipeline(request, rerank_ms=60, vectors=3):
    if "input" in request.body:
        count = min(vectors, len(request.body["input"]))
        return whole(20, data=[{"index": n, "embedding": [0.5]} for n in range(count)])
    if "documents" in request.body:
        ranked = [{"index": 0, "relevance_score": 0.2}, {"index": 2, "relevance_score": 0.9}]
        return whole(rerank_ms, results=ranked)
    return Answer([(120, token("{embed.prompt}", "stop") + usage(8, 1) + DONE)])


def test_each_step_follows_the_last_and_uses_its_answer(run_virtual):
    result = run_virtual(server := Scripted(pipeline), *RAG, "load.warmup=0")
    steps = iter(server.load)
    for embed, rerank, answer in zip(steps, steps, steps, strict=True):
        documents, query = rerank.body["documents"], rerank.body["query"]
        assert embed.body["input"][-1] == query
        assert answer.prompt == f"{documents[2]}\n\n{documents[0]}|{query}"
        gaps_ns = rerank.arrived_ns - embed.arrived_ns, answer.arrived_ns - rerank.arrived_ns
        assert gaps_ns == (20e6, 60e6)
    chain = result.summary["chains"]["rag"]
    assert (chain["started"], chain["finished"], chain["duration_ms"]["p99"]) == (60, 60, 200)
    shares = {name: step["share"] for name, step in chain["steps"].items()}
    assert shares == {"embed": 0.1, "rerank": 0.3, "answer": 0.6}
    embedded = result.summary["groups"]["dataset"]["embed"]["throughput"]
    assert (embedded["requests_per_s"], embedded["inputs_per_s"]) == pytest.approx((10, 30))


@pytest.mark.parametrize(("ms", "result", "code"), [(204, "pass", 0), (196, "fail", 3)])
def test_an_slo_bounds_the_whole_session(run_virtual, ms, result, code):
    verdict = check_agreement(run_virtual(Scripted(pipeline), *RAG, limit(ms)).dir)
    assert (verdict.tenants["rag"].result, verdict.exit_code) == (result, code)


def test_slow_sessions_at_the_end_of_a_run_are_not_left_out(run_virtual):
    server = Scripted(lambda r: pipeline(r, 8000 if "probe" not in r.id and r.index >= 135 else 60))
    summary = run_virtual(server, *RAG, limit(500), "load.warmup=0").summary
    slo, steps = summary["tenants"]["rag"], summary["chains"]["rag"]["steps"]
    assert (slo["judged"], slo["misses"], slo["result"]) == (60, {"session_ms": 15}, "fail")
    assert steps["rerank"]["share_of_late"] > 0.98
    assert list(summary["diagnosis"]["tenants"]) == ["rerank"]


@pytest.mark.parametrize(
    "failing", [lambda r: error(500, "no"), lambda r: pipeline(r, vectors=2)], ids=["500", "short"]
)
def test_a_step_that_fails_ends_its_session_as_a_miss(run_virtual, failing):
    def script(request):
        return (failing if "probe" not in request.id and request.index % 12 == 0 else pipeline)(
            request
        )

    summary = run_virtual(Scripted(script), *RAG, limit(500), "load.warmup=0").summary
    chain, slo = summary["chains"]["rag"], summary["tenants"]["rag"]
    assert (chain["finished"], chain["steps"]["embed"]["failed"]) == (45, 15)
    assert (slo["attainment"], slo["result"]) == (0.75, "fail")


def test_a_step_that_hangs_has_its_share_of_the_time(run_virtual):
    def script(request):
        return (
            SILENCE if "probe" not in request.id and request.index % 15 == 1 else pipeline(request)
        )

    summary = run_virtual(Scripted(script), *RAG, limit(500), "load.drain=3").summary
    step, tenants = summary["chains"]["rag"]["steps"]["rerank"], summary["tenants"]
    assert (step["unfinished"], step["share"] > 0.8, step["share_of_late"] > 0.99) == (
        12,
        True,
        True,
    )
    assert [tenants[name]["goodput_per_s"] for name in ("rag", "rerank")] == pytest.approx(
        [8, 8], abs=0.2
    )


def test_the_simulator_counts_no_tokens_for_embeddings(run_virtual):
    result = run_virtual(None, *RAG, even(5), limit(500))
    assert (result.exit_code, result.summary["findings"]) == (0, [])


@pytest.mark.slow
def test_a_search_of_a_chain_counts_sessions(tmp_path):
    """Each takes 4 of the server's 80 steps a second."""
    two = "dataset={input_tokens: 8, output_tokens: 2, mix: {a: {}, b: {}}}"
    keys = two, "dataset.chains.rag.steps=[a, b]", limit(1000), *RAG[2:], even(50, max_batch=4)
    found = search(runner(), build(settings(*keys)), Folder.at(str(tmp_path)))
    assert (found.counts_sessions, 18 <= found.capacity <= 20.5) == (True, True)


@pytest.mark.parametrize(
    ("key", "told"),
    [
        ("dataset.chains.rag.steps=[embed, nothing]", "names nothing, which is not in dataset.mix"),
        ("dataset.chains.rag.steps=[answer, embed, rerank]", "no earlier step of its chain"),
        ("dataset.mix.answer.prompt='x {embed.answer}'", "an embedding is no text"),
        ("dataset.mix.embed.rate=1", "move its rate to dataset.chains.rag.rate"),
        ("dataset.chains.rag.slo.ttft_ms=5", "Put ttft_ms in the slo of a step's entry"),
    ],
)
def test_a_chain_that_cannot_work_is_refused(key, told):
    with pytest.raises(tokenstorm.InputError, match=told):
        build(settings(*RAG, key))
