"""Runs, sweeps and searches in virtual time."""

import json
import subprocess
import sys

import numpy as np
import pytest

from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from orchestrator.virtual.world import VirtualWorld
from tests.support.programs import ENV
from tests.support.virtual import engine, even, run_in, runner, settings

# Everything that draws on chance: arrivals, lengths, routing, stalls, retries, canaries and hang-ups.
EVENTFUL = [
    "dataset={turns: 3, input_tokens: {min: 20, max: 200}, output_tokens: {min: 2, max: 40}}",
    "load={rate: 30, duration: 8, retries: 2, canaries: 0.1, cancel: {fraction: 0.1}}",
    "cluster.clients=2",
    engine(
        replicas=2, routing="session", stall_ms=300, stall_every_s=2, quota_requests=20, swap=0.1
    ),
]


def test_every_time_is_exact(tmp_path):
    keys = "load={rate: 2, arrivals: constant, requests: 6}", "dataset.output_tokens=20"
    result = run_in(VirtualWorld(), tmp_path, even(8), *keys)
    table, start_ns = result.table, result.summary["start_ns"]
    assert list(result.records["sent_ns"] - start_ns) == [n * 500_000_000 for n in range(6)]
    for column, exact_ms in {"ttft_ms": 8, "tpot_ms": 8, "e2e_ms": 160, "send_lag_ms": 0}.items():
        assert list(table[column]) == pytest.approx([exact_ms] * 6, abs=0.001)
    assert (result.exit_code, result.summary["simulated"]) == (0, True)
    assert result.summary["server"]["output_tokens"] == 120


@pytest.mark.slow
def test_one_seed_gives_the_same_records_in_any_process_and_another_seed_does_not(tmp_path):
    first = run_in(VirtualWorld(), tmp_path / "first", *EVENTFUL)
    assert {"ok", "cancelled"} <= set(first.records["status"])
    assert first.summary["refusals"] > 0
    again = "import sys; from tests.support.virtual import *; run_in(VirtualWorld(), *sys.argv[1:])"
    command = [sys.executable, "-c", again, tmp_path / "again", *EVENTFUL]
    subprocess.run(command, check=True, env=ENV | {"PYTHONHASHSEED": "7"}, capture_output=True)
    for name in ("requests.parquet", "summary.json"):
        assert (tmp_path / "again" / name).read_bytes() == (tmp_path / "first" / name).read_bytes()
    other = run_in(VirtualWorld(), tmp_path / "other", *EVENTFUL, "seed=1")
    assert list(other.records["due_ns"]) != list(first.records["due_ns"])


def test_the_number_of_clients_changes_no_time(tmp_path):
    keys = "load={rate: 40, duration: 5}", "dataset.output_tokens=30"
    one, three = (
        run_in(VirtualWorld(), tmp_path / str(n), *keys, f"cluster.clients={n}") for n in (1, 3)
    )
    assert list(one.table["e2e_ms"]) == list(three.table["e2e_ms"])


def test_a_second_run_does_not_find_the_prompts_of_the_first_in_the_cache(tmp_path):
    world, keys = VirtualWorld(), ("dataset.input_tokens=200", "load.requests=5")
    cached = [
        run_in(world, tmp_path / str(n), *keys, *salt).summary["tokens"]["cached"]
        for n, salt in enumerate([[], [], ["dataset.salt=s"], ["dataset.salt=s"]])
    ]
    assert cached == [0, 0, 0, 5 * 192]


def test_events_strike_replicas_behind_a_router_at_their_times(tmp_path):
    events = [
        {"at": 5, "action": "pause", "replica": 0, "duration": 3},
        {"at": 15, "action": "kill", "replica": 1},
        {"at": 25, "action": "add", "replica": 2},
    ]
    keys = "serve={replicas: 2, router: {policy: round_robin}}", f"events={json.dumps(events)}"
    load = "load={rate: 20, arrivals: constant, duration: 35}", "dataset.output_tokens=50"
    result = run_in(VirtualWorld(), tmp_path, *keys, *load, even(10), "slo.ttft_ms=100")
    pause, kill, add = result.summary["events"]
    assert [event["at_s"] for event in (pause, kill, add)] == [5, 15, 25]
    assert (pause["duration_s"], pause["failed"]) == (3, 0)
    assert 3 < pause["recovered_after_s"] < 3.05  # a few steps
    assert kill["failed"] == result.summary["requests"]["truncated"] == 5  # 10 a second, for 0.5 s
    assert (add["failed"], add["missed"], add["error"]) == (0, 0, None)
    added = list(result.summary["server"]["replicas"].values())[-1]
    assert added["output_tokens"] == 100 * 50


def test_a_server_that_dies_ends_the_run(tmp_path):
    keys = "load={rate: 10, duration: 600}", engine(die_after_s=20)
    result = run_in(VirtualWorld(), tmp_path, *keys)
    assert (result.summary["state"], result.exit_code) == ("target_died", 5)
    assert result.table["due_s"].max() < 35


def test_a_sweep(tmp_path):
    """Four slots, each held for 0.2 s, finish 20 requests a second."""
    keys = "sweep.grid.load.rate=[5, 10, 40]", "load.duration=30", "dataset.output_tokens=20"
    sweep(runner(), settings(even(10, max_batch=4), *keys), folder := Folder.at(str(tmp_path)))
    report = publish_series(folder)
    assert [bool(row.summary.overload) for row in report.rows] == [False, False, True]
    assert report.rows[-1].summary.overload.sustained_per_s == pytest.approx(20, rel=0.01)
    assert (report.exit_code, "at rate 10." in report.text) == (0, True)


@pytest.mark.slow
def test_a_search_comes_near_the_limit_and_keeps_to_its_budget(tmp_path):
    """One seed shows that the parts are joined. tests/study scores the search over many."""
    keys = even(10, max_batch=4), "dataset.output_tokens=20", "slo={ttft_ms: 300, attainment: 0.9}"
    world = VirtualWorld()
    began_ns, scenario = world.clock.now_ns(), build(settings(*keys, "search.budget=100"))
    found = search(runner(world), scenario, Folder.at(str(tmp_path / "search")))
    assert found.exit_code == 0
    assert 75 < (world.clock.now_ns() - began_ns) / 1e9 <= 100

    def attainment(rate):
        result = run_in(
            world, tmp_path / str(rate), *keys, f"load={{rate: {rate}, requests: 1000}}"
        )
        return np.mean(result.table["ttft_from_due_ms"] <= 300)

    assert attainment(0.85 * found.estimate) >= 0.9 > attainment(1.15 * found.estimate)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("serve={engine: vllm, model: m}", "needs serve.engine=simulator"),
        ("serve.args=[--max-batch, 0]", "its flags: .*--max-batch"),
        ("serve.router.policy=random", "one of round_robin"),
    ],
)
def test_what_cannot_be_simulated_is_refused(setting, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_in(VirtualWorld(), tmp_path, setting)
