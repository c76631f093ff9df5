"""Searches of sessions, rate limits and cold servers. `scripts/benchmark traffic` is the long form."""

import json
from contextlib import closing

import numpy as np
import pytest

from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.virtual.world import VirtualWorld
from scripts.benchmarks.traffic import fits_the_budget, ran, score, searched
from tests.support.cases.case import Case, stored_cases
from tests.support.cases.draw import drawn
from tests.support.cases.long_run import Traffic, long_run
from tests.support.limiters import by_the_minute
from tests.support.virtual import engine, even, runner, settings
from tests.support.virtual_server import Scripted, error

SLO = "slo={ttft_ms: 1000, attainment: 0.95}"


@pytest.fixture
def searching(tmp_path):
    def searching(*keys, server=None):
        with closing(VirtualWorld(server.new_service) if server else VirtualWorld()) as world:
            return search(runner(world), build(settings(*keys)), Folder.at(str(tmp_path)))

    return searching


@pytest.mark.slow
def test_default_searches_of_drawn_cases():
    cases = [case for case in stored_cases().values() if fits_the_budget(case)][:8]
    figures = score([searched(case, seed=0) for case in cases])
    assert figures["median error"] <= 0.1  # eight searches show it only to about 0.04
    assert figures["interval holds"] >= 0.6
    assert 0.75 < figures["median capacity"] <= figures["greatest capacity"] < 1.25


@pytest.mark.slow
def test_default_runs_of_drawn_cases():
    cases = [case for case in stored_cases().values() if case.extra != "cold_start"][:12]
    runs = [ran(case, seed=1) for case in cases]
    assert np.median([run[:4] for run in runs], axis=0) == pytest.approx([1] * 4, abs=0.12)
    assert not any(run.overloaded for run in runs)
    # Case 10 misses in rare episodes, which a default run of a dozen sessions often does not meet.
    assert {case.seed for case, run in zip(cases, runs, strict=True) if run.passed_at_130} <= {10}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [5, 17])
def test_the_stored_cases_are_the_generators_and_their_truth_holds(seed):
    (case, traffic, _), stored = drawn(seed), stored_cases()[seed]
    assert (case.dataset, case.flags, case.slo) == (stored.dataset, stored.flags, stored.slo)
    under, over = (long_run(case, traffic, stored.load_at(x), 20_000, seed=99) for x in (0.9, 1.15))
    assert under.missed < 1 - case.slo["attainment"] < over.missed


@pytest.mark.slow
def test_the_engines_alone_agree_with_a_long_virtual_run(tmp_path):
    case = stored_cases()[4]
    alone = long_run(case, Traffic(case), 3, 20_000, seed=0, names=["tpot_ms"]).taken_ms
    with closing(VirtualWorld(case.new_service)) as world:
        scenario = case.scenario("load={rate: 3, warmup: 300, duration: 1500, start: cold}")
        latency = runner(world).run(scenario, Folder.at(str(tmp_path)), None).latency_ms
    for name in ("ttft", "tpot", "e2e"):
        assert latency.figure(name, "p50") == pytest.approx(
            np.median(alone[f"{name}_ms"]), rel=0.06
        )


@pytest.mark.slow
def test_sessions_searched_by_rate_give_what_the_server_can_finish(searching):
    """Eight slots of 0.5 s finish 16 requests/s."""
    keys = "dataset={turns: 8, input_tokens: 8, output_tokens: 5}", "load.think_time=10"
    found = searching(even(100, max_batch=8), *keys, SLO, "search.budget=300")
    assert 11 < found.capacity <= found.estimate < 16.5
    assert not found.findings


def test_sending_contexts_counts_toward_the_budget(searching, tmp_path):
    keys = (
        "dataset={turns: 8, input_tokens: 8, output_tokens: 5}",
        "load={think_time: 60, rate: 15}",
    )
    searching(even(100, max_batch=8), *keys, SLO, "search.budget=40")
    points = json.loads((tmp_path / "series.json").read_text())["points"]
    summary = json.loads((tmp_path / points[0]["dir"] / "summary.json").read_text())
    (unsent,) = (each for each in summary["findings"] if each["code"] == "contexts_unsent")
    assert "in 20 s" in unsent["message"]


@pytest.mark.slow
def test_sessions_searched_by_concurrency_do_not_start_at_once_on_a_cold_cache(searching):
    agents = "{kind: agent, prefix_tokens: 2000, input_tokens: 300, output_tokens: 8}"
    keys = f"dataset={agents}", "dataset.agent={tool_time: 3s, subagents: 0}", "slo.ttft_ms=1000"
    search_keys = "search={over: concurrency, budget: 100, max: 48}", "load.concurrency=12"
    found = searching(engine(prefill_ms=0.1), *keys, *search_keys)
    assert (found.low, found.limited_by) == (48, "search.max")


@pytest.mark.slow
@pytest.mark.parametrize("shown", [True, False])
@pytest.mark.parametrize("quota", [{"quota_requests": 5}, {"quota_tokens": 100}])
def test_a_burst_allowance_is_no_capacity(quota, shown, searching):
    about = dict.fromkeys(("seed", "traffic", "bound", "extra", "over", "dataset", "load", "flags"))
    server = Case(**about, shows_quota=shown)
    found = searching(even(10, quota_burst_s=60, **quota), "slo.ttft_ms=1000", server=server)
    assert found.interval[0] < 5.05 < found.interval[1]
    assert (found.estimate, found.rate_limit_per_s) == pytest.approx((5, 5), rel=0.04)
    assert (4.2 < found.capacity < 5.06, "burst allowance" in found.answer) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("headers", [True, False])
@pytest.mark.parametrize("sliding", [True, False])
def test_a_limit_that_counts_by_the_minute(sliding, headers, searching):
    server = by_the_minute(300, sliding=sliding, headers=headers)
    found = searching(SLO, "search.budget=5m", server=server)
    assert found.rate_limit_per_s == pytest.approx(5, rel=0.05)
    assert found.capacity <= found.estimate == pytest.approx(5 / 0.95, rel=0.05)


def test_a_search_too_short_for_such_a_limit_says_so(searching):
    keys = SLO, "load.rate=16", "search.budget=60"
    found = searching(*keys, server=by_the_minute(100, sliding=False, headers=False))
    assert found.budget_needed_s >= 300


@pytest.mark.slow
@pytest.mark.parametrize("first_rate", [1, 8])
def test_a_cold_server_is_tried_again(first_rate, searching):
    server = even(100, max_batch=8, cold_s=25, cold_factor=8)
    found = searching(
        server, "dataset.output_tokens=5", SLO, f"load.rate={first_rate}", "search.budget=300"
    )
    assert found.estimate == pytest.approx(14.5, rel=0.12)


@pytest.mark.parametrize("status", [401, 400])
def test_a_point_that_load_did_not_spoil_is_no_evidence(status, searching):
    def script(request):
        expired = request.arrived_ns > server.seen[0].arrived_ns + 2.5e9
        return error(status, "token expired") if expired else request.stream()

    keys = (
        "load={rate: 10, duration: 1}",
        "search.budget=20",
        "slo={ttft_ms: 1000, attainment: 0.8}",
    )
    found = searching(*keys, server=(server := Scripted(script)))
    assert (found.estimate, found.high, found.exit_code) == (None, None, 5)
    assert found.limited_by == {401: "key_refused", 400: "rejected_requests"}[status]
    assert "says nothing of its capacity" in found.answer


def test_the_points_findings_reach_the_answer(searching, tmp_path):
    keys = "dataset.output_tokens=512", "search={demand: 100, budget: 20, max: 30}", "load.rate=10"
    found = searching(
        *keys, "slo={e2e_ms: 1000, attainment: 0.8}", server=Scripted(lambda r: r.stream(8))
    )
    (finding,) = json.loads((tmp_path / "capacity.json").read_text())["findings"]
    assert (finding["code"], finding["message"] in found.answer) == ("answers_short", True)
    assert finding["message"] in publish_series(Folder.at(str(tmp_path))).text
    assert finding["message"][:30] in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_budget_that_a_search_names_is_enough(searching):
    """One slot of 0.5 s, and 99% of requests, take more than five minutes."""
    keys = even(100, max_batch=1), "dataset.output_tokens=5", "slo.ttft_ms=3000"
    needed_s = (short := searching(*keys, "search.budget=300")).budget_needed_s
    assert f"search.budget={needed_s / 60:.0f}m" in short.answer
    found = searching(*keys, f"search.budget={needed_s}")
    assert (found.budget_needed_s, found.capacity > 1) == (None, True)
