"""Against a real llama.cpp server, whose own counters are the truth."""

import json
import re
from pathlib import Path

import pytest

import tokenstorm
from orchestrator.deployment.probe import send_one
from orchestrator.reports.publish import publish
from orchestrator.run.execute import execute
from orchestrator.runners import runner_of
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from tests.application.test_answers import rows_in
from tests.application.test_checks import as_schema
from tests.support.folders import warned
from tests.support.programs import (
    ROOT,
    cli,
    expect_exit,
    free_port,
    get,
    program,
    public_data,
    started,
    wait_for,
)
from workers.dialects.query import Query
from workers.model.target import Endpoint, Target
from workers.transport.fetch import run_async


def counter(llama, name):
    return int(float(re.search(rf"^llamacpp:{name}_total (\S+)", get(f"{llama}/metrics"), re.M)[1]))


def test_two_clients_on_real_text_count_what_the_server_counts(llama, run):
    before = {name: counter(llama, name) for name in ("prompt_tokens", "tokens_predicted")}
    text = f"dataset.path={ROOT}/orchestrator/prompts/prose.txt"
    settings = [
        "cluster.clients=2",
        "load.concurrency=4",
        "load.requests=12",
        "dataset.output_tokens={min: 3, max: 9}",
    ]
    result = run(llama, text, *settings, "target.check=false", f"telemetry.metrics_urls={llama}")
    tokens = result.summary["tokens"]
    assert (result.summary["requests"]["ok"], set(result.records["client"])) == (12, {0, 1})
    assert tokens["output"] == counter(llama, "tokens_predicted") - before["tokens_predicted"]
    assert (
        tokens["input"] - tokens["cached"]
        == counter(llama, "prompt_tokens") - before["prompt_tokens"]
    )
    assert result.summary["server"]["output_tokens"] == tokens["output"]
    assert not warned(result.summary, "The server counted")


def test_constrained_answers_pass_and_those_with_too_small_a_limit_are_cut_off(
    llama, run, tmp_path
):
    sky = {"enum": ["clear and sunny", "heavy rain"]}
    schema = {"properties": {"sky": sky}, "required": ["sky"], "additionalProperties": False}
    asking = as_schema({"type": "object", **schema})
    rows = [{"prompt": f"Day {n}?", "max_tokens": 200 if n % 2 else 3, **asking} for n in range(8)]
    result = run(llama, rows_in(tmp_path / "rows.jsonl", rows), "load.requests=8", "slo.e2e_ms=1e5")
    records = result.records.sort_values("source_row")
    assert list(records["check"]) == ["cut_off", "passed"] * 4
    assert result.summary["slo"]["misses"] == {"cut_off": 4}


@pytest.mark.slow
def test_a_chain_over_an_embedding_server_and_a_chat_server(llama, two_layers, run):
    url = f"http://127.0.0.1:{(port := free_port())}"
    options = f"--embeddings --pooling mean --host 127.0.0.1 --port {port} -t 1 --offline"
    mix = {
        "embed": {"url": url, "api": "embeddings", "batch": 3},
        "answer": {"prompt": "Answer this: {embed.prompt}", "output_tokens": 5},
    }
    dataset = {"input_tokens": 12, "mix": mix, "chains": {"rag": {"steps": list(mix)}}}
    keys = f"dataset={json.dumps(dataset)}", "load={concurrency: 2, requests: 12}"
    with started([program("llama-server"), "-m", two_layers, *options.split()]):
        wait_for(lambda: get(f"{url}/health"))
        result = run(llama, *keys, "slo={session_ms: 1e5, attainment: 0.5}")
    embed, answer = (result.records.query(f"dataset == '{name}'") for name in mix)
    assert (set(embed["peer"]), list(embed["inputs"])) == ({url[7:]}, [3] * 6)
    assert (set(answer["peer"]), list(answer["output_tokens"])) == ({llama[7:]}, [5] * 6)
    assert (embed["input_tokens"] >= 3 * 10).all()
    assert list(answer.sort_values("request_index")["due_ns"]) == list(
        embed.sort_values("request_index")["end_ns"]
    )
    assert result.summary["chains"]["rag"]["finished"] == 6
    assert result.summary["tenants"]["rag"]["attainment"] == 1


@pytest.mark.slow
def test_the_llm_load_test_file_from_the_command_line(llama, tmp_path):
    path = public_data("llm_load_test_500.jsonl")
    settings = ["load.concurrency=2", "load.requests=2", "dataset.filter.max_total_tokens=200"]
    settings += [f"target.url={llama}", f"dataset.path={path}", f"output.dir={tmp_path}"]
    expect_exit(0, lambda: cli("run", *settings), tmp_path)
    records = tokenstorm.load(tmp_path).records
    assert list(records["output_tokens"]) == list(records["planned_output_tokens"])


@pytest.mark.slow
def test_a_queue_for_its_four_slots_is_named_with_its_own_flag(llama, run):
    lengths = "dataset={input_tokens: 8, output_tokens: {min: 20, max: 40}}"
    result = run(
        llama,
        lengths,
        "target.api=completions",
        "load={concurrency: 16, requests: 24}",
        "slo.ttft_ms=0.1",
    )
    cause = result.summary["diagnosis"]["causes"][0]
    assert (cause["code"], "(-np, and -c with it)" in cause["remedy"]) == ("batch_full", True)
    assert "Never more than 4 streams" in cause["evidence"]
    records = result.records
    assert (records["server_prefill_ns"] < records["first_token_ns"] - records["sent_ns"]).all()


@pytest.mark.slow
def test_200_streams_back_to_back(llama, run, tmp_path):
    (tmp_path / "one.txt").write_text("1")
    settings = [
        "target.api=completions",
        f"dataset.path={tmp_path}/one.txt",
        "dataset.cache_bust=false",
        "dataset.output_tokens=1",
    ]
    assert run(llama, *settings, "load.requests=200").summary["requests"]["ok"] == 200


@pytest.mark.slow
def test_cancellations_and_two_choices_add_up(llama, run):
    settings = [
        "target.n=2",
        "load.cancel.fraction=0.4",
        "load.cancel.after_chunks=2",
        "dataset.output_tokens=8",
    ]
    result = run(llama, *settings, "load.concurrency=2", "load.requests=12")
    counts, ok = result.summary["requests"], result.records[result.records["status"] == "ok"]
    assert 0 < counts["cancelled"] == 12 - counts["ok"]
    assert (set(ok["output_tokens"]), {tuple(each) for each in ok["choice_tokens"]}) == (
        {16},
        {(8, 8)},
    )


@pytest.mark.parametrize(
    ("kind", "mode"), [("random", "hf"), ("sonnet", "hf"), ("sonnet", "server")]
)
def test_generated_prompts_have_the_length_asked_and_share_only_what_is_asked(
    kind, mode, llama, smol, run
):
    settings = [
        f"dataset.kind={kind}",
        f"tokenizer.mode={mode}",
        f"tokenizer.name={smol}",
        "load.requests=4",
    ]
    settings += [
        "target.api=completions",
        "dataset.output_tokens=1",
        "dataset.input_tokens={min: 60, max: 90}",
    ]
    # A salt of its own for each case, since chance may match a first token left in the server's cache.
    apart = run(llama, *settings, f"dataset.salt={kind}{mode}").records
    assert list(apart["input_tokens"]) == list(apart["planned_input_tokens"])
    assert set(apart["cached_tokens"]) == {0}
    shared = run(llama, *settings, f"dataset.salt={mode}{kind}", "dataset.prefix_tokens=50").records
    assert list(shared["input_tokens"]) == list(shared["planned_input_tokens"])
    assert list(shared["cached_tokens"]) == [0, 50, 50, 50]


@pytest.mark.parametrize("api", ["responses", "messages"])
def test_its_other_apis(api, llama, run):
    summary = run(llama, f"target.api={api}", "load.requests=2").summary
    assert (summary["latency_ms"]["ttft"]["count"], summary["tokens"]["output"]) == (2, 8)


@pytest.mark.parametrize("where", ["row", "extra_body"])
def test_a_schema_ends_the_answer_and_the_server_survives(where, llama):
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}}
    endpoint = Endpoint(f"{llama}/v1/chat/completions", "llama")
    target = Target([endpoint], extra_body=fields if where == "extra_body" else {})
    query = Query("smol", [{"role": "user", "content": "Is it raining?"}], 200)
    request = run_async(send_one(target, endpoint, query, "a", fields if where == "row" else None))
    assert request.status == "ok", request.error
    assert json.loads(request.decoder.reply.choice(0).answer) in ("yes", "no")
    assert get(f"{llama}/health")


def test_it_can_be_co_scheduled(two_layers, run):
    venv = Path(program("llama-server")).parents[1]
    settings = [
        f"serve.model={two_layers}",
        f"serve.venv={venv}",
        "serve.args=[-t, 1, -c, 1024, --api-key, canary-1]",
    ]
    result = run(None, "serve.engine=llamacpp", *settings, "load.requests=3")
    assert result.summary["server"]["output_tokens"] == result.summary["tokens"]["output"] == 12
    assert warned(result.summary, "Clients shared")
    folder = Path(result.dir)
    assert "listening" in (folder / "logs/server-0.log").read_text()
    manifest = (folder / "manifest.json").read_text()
    assert "canary-1" not in manifest
    assert json.loads(manifest)["servers"][0]["url"].startswith("http://127.0.0.1:")


@pytest.mark.slow
def test_a_search_over_a_co_scheduled_server_finds_its_one_slot(two_layers, resources, tmp_path):
    """With one slot, a second stream waits for a whole answer, which a first token never takes."""
    venv = Path(program("llama-server")).parents[1]
    keys = [
        "serve.engine=llamacpp",
        f"serve.model={two_layers}",
        f"serve.venv={venv}",
        "serve.args=[-t, 1, -np, 1, -c, 512]",
    ]
    keys += [
        "target.api=completions",
        "dataset={input_tokens: 2, output_tokens: 64}",
        "load.requests=3",
        "tokenizer.mode=none",
    ]
    execute(
        resources, build(read_settings(None, keys)), Folder.at(str(tmp_path / "alone")), publish
    )
    quickest_ms = tokenstorm.load(tmp_path / "alone").table["e2e_ms"].min()
    limit = f"slo={{ttft_ms: {quickest_ms / 3}, attainment: 0.5}}"
    # Two points take six answers' time, which is the machine's to set. The rest is to spare.
    budget = f"search={{over: concurrency, max: 2, budget: {9 + 12 * quickest_ms / 1000}}}"
    found = search(
        runner_of(resources),
        build(read_settings(None, [*keys, limit, budget])),
        Folder.at(str(tmp_path / "search")),
    )
    # So few requests bracket the limit, but whether they are enough to pass is up to chance.
    assert (found.low, found.high, found.limited_by) == (1, 2, "ttft_ms")


@pytest.mark.slow
def test_agent_sessions_hit_its_cache_as_the_plan_allows(llama, run):
    agents = "dataset={kind: agent, prefix_tokens: 60, input_tokens: 30,"
    agents += " agent: {steps: 4, tool_time: 0, subagents: 0}}"
    sessions = run(llama, agents, "load={concurrency: 1, requests: 10}").summary["sessions"]
    assert sessions["ideal_cache_hit_share"] > 0.5
    assert sessions["cache_hit_share"] == pytest.approx(sessions["ideal_cache_hit_share"], abs=0.08)
