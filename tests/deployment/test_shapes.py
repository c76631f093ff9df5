"""Deployments of several servers: their commands, a real router, and real events."""

import json
import re
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.read import build, read_settings
from tests.support.programs import ROOT
from tests.support.results import stop_when, times_ms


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


def logging_replicas(count, tmp_path):
    """Each process logs the sessions that it met, in a file of its own."""
    command = ["{python}", "-m", "tests.support.session_log", "{port}", str(tmp_path / "met")]
    serve = {"engine": "command", "command": command, "replicas": count}
    return f"serve={json.dumps(serve)}", f"serve.env.PYTHONPATH={ROOT}", "target.model=m"


def sessions_met(tmp_path):
    return [set(log.read_text().split()) for log in tmp_path.glob("met-*")]


@pytest.mark.slow
def test_a_replica_that_is_added_gets_requests_from_a_real_router(run, tmp_path):
    keys = "serve.router.policy=round_robin", "load={rate: 10, duration: 120}"
    keys += ("events=[{at: 0.5, action: add}]",)
    both_used = stop_when(lambda _: sum(len(met) >= 5 for met in sessions_met(tmp_path)) == 2)
    summary = run(None, *logging_replicas(1, tmp_path), *keys, stop_rule=both_used).summary
    assert (summary["state"], len(sessions_met(tmp_path))) == ("interrupted", 2)
    assert summary["events"][0]["error"] is None
    assert summary["requests"]["http_error"] == summary["requests"]["connect_error"] == 0


@pytest.mark.slow
def test_a_url_is_called_and_a_replica_is_killed_and_comes_back_in_that_order(serve, run, tmp_path):
    calls = []
    hook = serve(routes={"/chaos": lambda exchange: calls.append(exchange.body) or {}})
    events = [
        {"at": 0.5, "action": "http", "url": f"{hook.url}/chaos", "body": {"pod": 1}},
        {"at": 1.5, "action": "kill", "replica": 1},
        {"at": 2.5, "action": "add"},
    ]
    keys = "load={rate: 30, duration: 120}", f"events={json.dumps(events)}"
    # The two replicas have had 45 requests by the kill, so this is the one that came back too.
    back = stop_when(
        lambda _: len(logs := sessions_met(tmp_path)) == 3 and sum(len(m) > 40 for m in logs) >= 2
    )
    result = run(None, *logging_replicas(2, tmp_path), *keys, page=True, stop_rule=back)
    called, killed, added = result.summary["events"]
    assert (result.summary["state"], calls) == ("interrupted", [{"pod": 1}])
    assert called["at_s"] < killed["at_s"] < added["at_s"]

    statuses, ends_ms = list(result.records["status"]), times_ms(result, "end_ns")
    failed = [n for n, status in enumerate(statuses) if status not in ("ok", "unfinished")]
    assert killed["failed"] + added["failed"] == len(failed) > 0
    assert min(ends_ms[n] for n in failed) > killed["at_s"] * 1000 - 1
    assert result.records["url"][failed].nunique() == 1
    later = result.records[failed[-1] + 1 :]
    assert later["url"][later["status"] == "ok"].nunique() == 2
    assert "kill" in (Path(result.dir) / "report.html").read_text()


@pytest.mark.slow
def test_agent_sessions_stay_on_one_replica_behind_a_real_router(run, tmp_path):
    agents = "dataset={kind: agent, prefix_tokens: 20, agent: {steps: 4, tool_time: 0}}"
    keys = "serve.router.policy=consistent_hash", "load={concurrency: 8, requests: 120}"
    result = run(None, *logging_replicas(2, tmp_path), agents, *keys)
    first, second = sessions_met(tmp_path)
    assert result.summary["requests"]["ok"] == 120
    assert min(len(first), len(second)) >= 2
    assert not first & second
