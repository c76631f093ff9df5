"""Routers, events, canaries and the engines' controls."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from orchestrator.errors import InputError, TargetError
from orchestrator.reducer.canaries import rose
from orchestrator.reports.sentences import event_lines
from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.manifest import CanaryCounts, EventEntry
from tests.support.folders import START_NS, codes, judged, ns, record
from tests.support.programs import ROOT
from workers.model import canary


def dry(*settings, file=None):
    return dry_run_text(build(read_settings(file, [*settings, "tokenizer.mode=none"])))


def test_a_dry_run_prints_each_nodes_command():
    text = dry("serve={engine: vllm, model: m, gpus: 16, nodes: 2, args: [-pp, 2]}")
    first, second = [line for line in text.splitlines() if "vllm serve" in line]
    assert "--tensor-parallel-size 8" in first
    assert "--node-rank 0" in first
    assert "--headless" in second
    assert "--node-rank 1" in second
    split = dry("serve={engine: sglang, model: m, prefill: {gpus: 4}, decode: {gpus: 8}}")
    assert re.findall(r"--disaggregation-mode (\w+)", split) == ["prefill", "decode"]
    assert "--pd-disaggregation" in split
    assert "--disable-retries" in split


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serve={engine: vllm, model: m, gpus: 9, nodes: 2}", "cannot share evenly"),
        ("serve={engine: vllm, model: m, prefill: {gpus: 1}}", "go together"),
        ("serve={engine: llamacpp, model: m, nodes: 2}", "runs on one node"),
        ("events=[{at: 1, action: kill}]", "only replicas that we started"),
        ("events=[{at: 99, action: http, url: 'localhost:1'}]", "after the load has ended"),
    ],
)
def test_shapes_that_cannot_be_are_refused(setting, message):
    with pytest.raises(InputError, match=message):
        dry(setting, "load.duration=10")


def outage(seed, bad_until_s, share=0.5, stray=0.002, rate=20):
    """A run of 60 s. From 20 s on, a share of them fail for a while."""
    rng, records = np.random.default_rng(seed), []
    for due_s in np.sort(rng.uniform(0, 60, 60 * rate)):
        if rng.random() < (share if 20 <= due_s < bad_until_s else stray):
            records.append(record([], due_s * 1000, end_ms=5, status="http_error", http_status=502))
        else:
            records.append(record([50, 60], due_s * 1000))
    killed = [EventEntry("kill", START_NS + ns(20_000), 0)]
    settings = "slo.ttft_ms=500", f"load.rate={rate}", "load.duration=60"
    return judged(records, *settings, events=killed)


def recoveries(seeds, *arguments, **options):
    return [outage(seed, *arguments, **options).events[0] for seed in range(seeds)]


def test_recovery_is_timed_over_many_seeds_and_stray_failures_do_not_prolong_it():
    timed = recoveries(20, 27)
    assert sum(abs(each.recovered_after_s - 7) < 1 for each in timed) >= 19
    assert sum(7 <= each.recovered_by_s < 8 for each in timed) >= 19
    assert sum(each.recovered_after_s == 0 for each in recoveries(20, 0)) >= 18
    assert [each.recovered_after_s for each in recoveries(20, 99)] == [None] * 20


def test_a_recovery_that_few_requests_saw_says_how_late_it_may_have_been():
    sparse = recoveries(40, 27, rate=3)
    assert sum(each.recovered_after_s < 6 for each in sparse) >= 4
    assert sum(7 <= each.recovered_by_s < 13 for each in sparse) >= 38
    assert "too few to tell" in next(event_lines(outage(0, 27, rate=3)))
    assert "too few" not in next(event_lines(outage(0, 27)))


@pytest.mark.parametrize(
    ("apart_ms", "failed"), [(3, [20, 20]), (497, [5, 15]), (503, [5, 15]), (1000, [10, 10])]
)
def test_a_failure_counts_for_the_latest_event_or_for_each_of_simultaneous_ones(apart_ms, failed):
    records = [record([], due, end_ms=5, status="http_error") for due in range(1050, 3000, 100)]
    events = [EventEntry("kill", START_NS + ns(at), 0) for at in (1000, 1000 + apart_ms)]
    summary = judged(records, "load.rate=10", "load.duration=3", events=events)
    assert [event.failed for event in summary.events] == failed


@pytest.mark.slow
def test_a_replica_that_is_added_gets_its_share_from_the_router(run):
    settings = (
        "serve={engine: simulator, router: {policy: round_robin}}",
        "load={rate: 10, duration: 16}",
    )
    summary = run(None, *settings, "events=[{at: 0.5, action: add}]").summary
    old, new = (each["output_tokens"] for each in summary["server"]["replicas"].values())
    assert (summary["events"][0]["error"], summary["failure_share"]) == (None, 0)
    assert old > new > 0


@pytest.mark.slow
def test_a_killed_replica_comes_back_and_a_url_is_called(serve, run):
    calls = []
    hook = serve(routes={"/chaos": lambda exchange: calls.append(exchange.body) or {}})
    events = [
        {"at": 0.5, "action": "http", "url": f"{hook.url}/chaos", "body": {"pod": 1}},
        {"at": 1.5, "action": "kill", "replica": 1},
        {"at": 2.5, "action": "add"},
    ]
    settings = "serve={engine: simulator, replicas: 2}", "load.rate=30", "load.duration=11"
    result = run(
        None, *settings, "slo={e2e_ms: 2000, attainment: 0.9}", f"events={json.dumps(events)}"
    )
    _, killed, added = result.summary["events"]
    assert (result.summary["state"], calls) == ("complete", [{"pod": 1}])
    assert killed["failed"] + added["failed"] == (result.records["status"] != "ok").sum() > 0
    back_s = added["at_s"] + added["duration_s"]
    assert killed["at_s"] + killed["recovered_after_s"] == pytest.approx(back_s, abs=1)
    assert "kill" in (Path(result.dir) / "report.html").read_text()


def test_agent_sessions_stay_on_one_replica_behind_a_real_router(run, tmp_path):
    """Each replica logs the sessions that it met."""
    command = [
        "{python}",
        "-m",
        "tests.support.session_log",
        "{port}",
        str(tmp_path / "met-{port}"),
    ]
    serve = {
        "engine": "command",
        "command": command,
        "replicas": 2,
        "env": {"PYTHONPATH": str(ROOT)},
    }
    settings = f"serve={json.dumps(serve)}", "serve.router.policy=consistent_hash", "target.model=m"
    agents = "dataset={kind: agent, prefix_tokens: 20, agent: {steps: 4, tool_time: 0}}"
    result = run(None, *settings, agents, "load.concurrency=8", "load.requests=120")
    first, second = (set(log.read_text().split()) for log in tmp_path.glob("met-*"))
    assert result.summary["requests"]["ok"] == 120
    assert min(len(first), len(second)) >= 2
    assert not first & second


def test_a_code_of_this_run_is_told_from_any_other():
    own, other = canary.code_of("run", 1), canary.code_of("run", 2)
    answers = f"It is {own.lower()}.", own[:-1], other, canary.code_of("earlier", 2)
    assert [canary.judge("run", own, a) for a in answers] == ["right", "wrong", "crossed", "wrong"]
    assert [canary.judge("run", None, a) for a in (other, "ABCDEFGHJK")] == ["leaked", None]


@pytest.mark.parametrize(
    ("idle", "loaded", "least", "most"), [(0.1, 0.1, 0, 3), (0, 0.02, 380, 400)]
)
def test_a_rise_is_told_from_chance_over_many_seeds(idle, loaded, least, most):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        at_idle = CanaryCounts(30, rng.binomial(30, idle), 2000, rng.binomial(2000, idle))
        alarms += rose(600, rng.binomial(600, loaded), at_idle)
    assert least <= alarms <= most


def canaries(run, fault, requests, *more):
    simulator = f"serve={{engine: simulator, args: [--step-ms, 0, --decode-ms, 0, {fault}]}}"
    load = "load.canaries=0.5", "load.concurrency=16", f"load.requests={requests}"
    return run(None, simulator, *load, *more).summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "code"), [("corrupt", "answers_wrong"), ("swap", "answers_crossed")]
)
def test_two_per_cent_of_answers_going_wrong_is_caught(fault, code, run):
    summary = canaries(run, f"--{fault}, 0.02", 2000)
    assert {f["code"]: f["severity"] for f in summary["findings"]}[code] == "missed"
    assert summary["canaries"]["idle_wrong"] == 0


@pytest.mark.slow
def test_a_sound_server_raises_no_alarm_in_20_runs_and_canaries_are_not_timed(run):
    for seed in range(20):
        summary = canaries(run, "--corrupt, 0", 60, f"seed={seed}")
        assert not codes(summary) & {"answers_wrong", "answers_crossed", "canaries_unjudged"}
        assert 0 < summary["canaries"]["answered"] == 60 - summary["latency_ms"]["e2e"]["count"]


@pytest.mark.parametrize(
    ("series", "rate", "length"),
    [
        (
            {
                "vllm:spec_decode_num_%s_total": {
                    "drafts": 2,
                    "draft_tokens": 8,
                    "accepted_tokens": 3,
                }
            },
            3 / 8,
            2.5,
        ),
        ({"sglang:%s_total": {"spec_verify_calls": 2, "generation_tokens": 4}}, None, 2),
        ({"trtllm_spec_decode_num_%s_tokens_total": {"draft": 4, "accepted": 1}}, 0.25, None),
    ],
)
def test_speculation_and_the_balance_of_replicas(series, rate, length, serve, run):
    ((pattern, each),) = series.items()

    def replica(weight):
        def page(_):
            counts = {pattern % name: n for name, n in each.items()}
            if "sglang" not in pattern:
                counts["trtllm_generation_tokens_total"] = 4
            return "\n".join(f"{k} {n * weight * len(server.load)}" for k, n in counts.items())

        server = serve(routes={"/metrics": page})
        return server.url

    urls = [replica(1), replica(3)]
    found = run(urls, "load.requests=4", f"telemetry.metrics_urls={json.dumps(urls)}").summary[
        "server"
    ]
    assert found["speculation"] == {"acceptance_rate": rate, "acceptance_length": length}
    assert ([r["output_tokens"] for r in found["replicas"].values()], found["imbalance"]) == (
        [8, 24],
        1.5,
    )


def test_the_cache_is_emptied_before_the_load_and_the_profiler_runs_over_it(serve, run):
    order = []

    def route(name):
        return lambda _: order.append((name, len(server.load))) or {}

    server = serve(
        routes={f"/{n}": route(n) for n in ("flush_cache", "start_profile", "stop_profile")}
    )
    load = "load={rate: 10, arrivals: constant, warmup: 1, duration: 1}"
    summary = run(server, "target.reset_cache=true", "telemetry.profile=true", load).summary
    assert [name for name, _ in order] == ["flush_cache", "start_profile", "stop_profile"]
    assert [sent for _, sent in order] == pytest.approx([0, 10, 20], abs=4)
    assert "profiled" in codes(summary)
    with pytest.raises(TargetError, match="VLLM_SERVER_DEV_MODE"):
        run(serve(), "target.reset_cache=true")
