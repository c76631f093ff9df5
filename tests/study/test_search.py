"""Searches of simulated servers whose capacity is known. `scripts/benchmark capacity` is the long form."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.study.evidence import weigh
from orchestrator.study.search import check_searchable, search, whole_time
from orchestrator.study.steps import next_step
from orchestrator.study.trials import Trial
from scripts.benchmarks.capacity import score, searched
from tests.support.bench import queue_bench
from tests.support.servers import OTHER_SERVERS, SERVERS, Server, slots


def scenario_of(*keys):
    return build(read_settings(None, keys))


@pytest.mark.slow
def test_default_searches_come_near_the_truth():
    results = [
        searched(name, server.capacity, seed)
        for name, server in SERVERS.items()
        for seed in range(3)
    ]
    figures = score(results)
    assert figures["median error"] <= 0.04  # 0.022 over 600 searches, which 18 show only to ±0.013
    assert min(figures["within 8%"], figures["interval holds"]) >= 0.8
    assert figures["median width"] < 0.2
    assert figures["median capacity"] >= 0.9
    assert max(figures["capacity too high"], figures["no answer"]) < 0.15
    assert figures["most minutes"] <= 10.001


@pytest.mark.slow
@pytest.mark.parametrize("name", ["even arrivals", "a limit of 30 s", "0.4% always fail"])
def test_servers_of_other_kinds(name):
    estimates = [searched(name, OTHER_SERVERS[name].capacity, seed).estimate for seed in range(3)]
    assert sorted(estimates)[1] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", SERVERS)
def test_the_capacities_that_we_judge_by_are_true(name):
    server = SERVERS[name]
    under, over = (server.missed(share * server.capacity, 100_000) for share in (0.97, 1.03))
    assert under < 0.01 < over


def walk(point, *keys):
    """The steps alone, with `point` for the server."""
    scenario, trials = scenario_of(*keys), []
    time = whole_time(scenario)
    while step := next_step(scenario, trials, seen := weigh(scenario, trials), time):
        trials.append(point(step.load, step.seconds))
        time = replace(time, left_s=time.left_s - step.seconds)
    return seen, trials


def cliff(capacity):
    def point(load, seconds):
        if load <= capacity:
            return Trial(load, seconds, passed=True, requests=100 * seconds, typical_s=0.1)
        return Trial(load, seconds, "ttft_ms", clearly_failed=True, requests=100, misses=100)

    return point


@settings(max_examples=15)
@given(st.floats(0.1, 4000))
def test_a_hard_limit_is_bracketed(capacity):
    seen, _ = walk(cliff(capacity), "slo.ttft_ms=1")
    near = 0.92 if capacity > 0.3 else 0.85  # where long points leave time for only eight
    assert near * capacity <= seen.passed.load <= capacity < seen.missed.load
    low, high = seen.interval
    assert (
        (near - 0.02) * capacity < low <= 1.01 * capacity
    )  # which may be the very load of a point
    assert 0.99 * capacity <= high < 1.1 * capacity


@settings(max_examples=15)
@given(st.integers(1, 30))
def test_concurrency_is_found_exactly(capacity):
    seen, _ = walk(cliff(capacity), "slo.ttft_ms=1", "search.over=concurrency")
    assert (seen.passed.load, seen.estimate, seen.missed.load) == (capacity, capacity, capacity + 1)


@given(st.integers(1, 18))
def test_with_no_slo_a_closed_loop_finds_its_plateau(most):
    seen, _ = walk(lambda n, s: Trial(n, s, tokens_per_s=min(n, most)), "search.over=concurrency")
    assert (seen.passed.load, seen.missed.limit) == (most, "throughput")


def test_with_no_slo_an_open_loop_finds_the_greatest_throughput(tmp_path):
    found = search(queue_bench(10, 0.1, 0.5), scenario_of(), Folder.at(str(tmp_path)))
    assert 17 < found.capacity < 20
    assert found.estimate == pytest.approx(20, rel=0.06)


def test_bounds_are_kept():
    seen, trials = walk(cliff(100), "slo.ttft_ms=1", "search={min: 3, max: 20}")
    assert (seen.passed.load, seen.missed, max(trial.load for trial in trials)) == (20, None, 20)
    seen, trials = walk(cliff(1), "slo.ttft_ms=1", "search.min=3")
    assert (seen.passed, [trial.load for trial in trials]) == (None, [3])


def test_an_unusable_point_is_no_upper_bound():
    fates = iter([False, True, True, False, True])

    def point(load, seconds):
        unusable = Trial(load, seconds, "clients", unusable=True, transient=True)
        return unusable if next(fates, False) else cliff(46)(load, seconds)

    assert walk(point, "slo.ttft_ms=1")[0].estimate == pytest.approx(46, rel=0.04)


@pytest.mark.parametrize("over", ["rate", "concurrency"])
def test_no_load_is_met_from_one_with_wrong_answers_up(over):
    passes = [Trial(load, 30, passed=True, requests=3000) for load in (4, 8, 12, 16)]
    wrong = Trial(8, 30, "errors", clearly_failed=True, wrong_answers=True)
    too_much = Trial(20, 30, "ttft_ms", requests=3000, misses=600)
    seen = weigh(scenario_of("slo.ttft_ms=1", f"search.over={over}"), [*passes, wrong, too_much])
    assert (seen.passed.load, seen.met.load, seen.missed) == (4, 4, wrong)
    assert 4 <= seen.estimate <= seen.interval[1] <= 8


def test_our_own_limit_leaves_only_a_lower_bound():
    def point(load, seconds):
        return cliff(99)(load, seconds) if load < 30 else Trial(load, seconds, "clients", True)

    seen, _ = walk(point, "slo.ttft_ms=1")
    assert (seen.passed.load > 20, seen.missed, seen.estimate) == (True, None, None)


def test_too_few_requests_give_no_capacity(tmp_path):
    scenario = scenario_of("slo={ttft_ms: 4000, attainment: 0.999}", "load.duration=20")
    found = search(queue_bench(1, 1, 2), scenario, Folder.at(str(tmp_path)))
    assert (found.capacity, "too few requests" in found.answer) == (None, True)


def test_a_server_that_is_slower_than_the_first_load(tmp_path):
    scenario = scenario_of("slo={ttft_ms: 8000, attainment: 0.8}", "search.budget=1h")
    found = search(queue_bench(1, 1, 6), scenario, Folder.at(str(tmp_path)))
    truth = Server(slots(1, 1, 6), {"ttft_ms": 8000, "attainment": 0.8}, 0.09).true_capacity(50_000)
    assert found.capacity <= truth == pytest.approx(found.estimate, rel=0.25)


def test_a_budget_bounds_the_time_and_a_larger_one_goes_on(tmp_path):
    folder, ran = Folder.at(str(tmp_path)), []
    bench = queue_bench(10, 0.48, 0.5, ran)
    first = search(bench, scenario_of("slo.ttft_ms=1000", "search.budget=90"), folder)
    assert len({scenario.seed for scenario, _ in ran}) == len(ran)
    assert 70 < sum(seconds for _, seconds in ran) <= 90
    assert search(bench, scenario_of("slo.ttft_ms=1000", "search.budget=90"), folder) == first
    assert len(ran) == first.points

    longer = search(bench, scenario_of("slo.ttft_ms=1000", "search.budget=10m"), folder)
    assert 560 < sum(seconds for _, seconds in ran) <= 600
    assert len(ran) == longer.points > first.points
    with pytest.raises(InputError, match="at least 90s"):
        check_searchable(scenario_of("search.budget=1m", "load.duration=30"))


def test_an_interrupted_search_gives_its_best_answer_and_resumes(tmp_path):
    folder, ran, scenario = Folder.at(str(tmp_path)), [], scenario_of("slo.ttft_ms=1000")
    bench = queue_bench(10, 0.48, 0.5, ran)

    def run(*arguments):
        if len(ran) == 8:
            raise KeyboardInterrupt
        return bench.run(*arguments)

    with pytest.raises(KeyboardInterrupt):
        search(replace(bench, run=run), scenario, folder)
    so_far = json.loads((tmp_path / "capacity.json").read_text())
    assert (so_far["estimate"], so_far["exit_code"]) == (pytest.approx(16.4, rel=0.15), 130)
    assert "So far" in publish_series(folder).text
    assert search(bench, scenario, folder).exit_code == 0
    assert sum(seconds for _, seconds in ran) <= 600.01


def test_a_demand_is_turned_into_replicas_gpus_and_cost(tmp_path):
    keys = ["slo={ttft_ms: 900, attainment: 0.5}", "search={min: 8, max: 8, demand: 50}"]
    keys += ["target.url=[a:1, b:1]", "telemetry={gpus: 8, price_per_gpu_hour: 2.5}"]
    found = search(queue_bench(10, 0.1, 0.5), scenario_of(*keys), Folder.at(str(tmp_path)))
    assert (found.demand.replicas, found.demand.gpus, found.demand.cost_per_hour) == (13, 52, 130)
    assert found.output_tokens_per_s == 16
    assert "50 requests/s take 13 replicas, or 52 GPUs, at 130.00 an hour." in found.answer
