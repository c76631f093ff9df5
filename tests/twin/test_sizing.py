"""Searches on a twin, against long runs of its engines that share no code with them."""

import pandas as pd
import pytest
from msgspec.structs import replace

import tokenstorm
from orchestrator.reports.series import publish_series
from orchestrator.study.hardware import give
from scripts.benchmarks.twin import predicted
from tests.support.browser import check
from tests.support.cases.case import Case
from tests.support.cases.draw import drawn
from tests.support.cases.long_run import Traffic, long_run
from tests.support.twins import exact_twin, saved
from workers.engine.counting import Counting

pytestmark = pytest.mark.slow
FLAGS = {"max_batch": 8, "step_ms": 20, "prefill_ms": 0.5}
SLO = {"ttft_ms": 900, "attainment": 0.95}
CHATS = {"input_tokens": 100, "output_tokens": 16, "turns": 4}


def test_a_calibrated_twin_finds_the_capacity_of_an_engine_with_another_shape():
    case, traffic, _ = drawn(100, extra="none", shape=("cliff", 1))
    _, estimate, low, high = predicted(replace(case, truth=1))
    allowed = 1 - case.slo["attainment"]
    assert 0.85 * estimate < low < estimate < high < 1.15 * estimate
    missed = [long_run(case, traffic, load, 15_000, seed=1).missed for load in (low, high)]
    assert missed[0] < allowed < missed[1]


def test_the_fewest_replicas_meet_the_slo_through_the_router_and_far_fewer_do_not(tmp_path):
    """Round-robin loses the more hits, the more replicas there are, so dividing would give 10."""
    keys = {"dataset": CHATS, "slo": SLO, "load": {"think_time": 1}}
    keys["search"] = {"over": "replicas", "demand": [20, 80], "spare": 2}
    path = saved(exact_twin(**FLAGS), tmp_path / "twin")
    result = tokenstorm.search(keys, path, "telemetry.gpus=2", f"output.dir={tmp_path}/size")
    found, sizing = result.summary, result.summary["sizing"]
    about = {"seed": 0, "traffic": "chats", "bound": "", "extra": "none", "over": "rate"}
    flags = FLAGS | {"replicas": 1, "routing": "round_robin"}
    case = Case(**about, dataset=CHATS, load=keys["load"], slo=SLO, flags=flags)

    def missed(replicas, rate):
        fleet = replace(case, flags=flags | {"replicas": replicas})
        return long_run(fleet, Traffic(case, 100), rate, 8000, seed=1).missed

    needed, safe, night = sizing["needed"], found["interval"][1] - 2, sizing["hours"][0]
    assert missed(safe, 80) < 0.05 < missed(int(0.9 * needed), 80)
    assert missed(night["at_most"] - 2, 20) < 0.05
    assert (found["predicted"], found["capacity"], found["gpus"]) == (
        True,
        needed + 2,
        2 * needed + 4,
    )
    assert (safe < 1.2 * needed, "scaled down" in result.text) == (True, True)

    give(result._folder, {(None, "telemetry.price_per_gpu_hour"): 3})
    day = 6 * 12 * (night["replicas"] + needed + 2)
    assert f"{day:,.2f} if scaled by the hour" in publish_series(result._folder).text
    assert tokenstorm.load(result.dir).summary["demand"]["cost_per_hour"] == 6 * (needed + 2)
    check(result.dir, tmp_path, charts=3)


def test_a_shared_prefix_is_counted_as_the_server_counts_it(tmp_path):
    """On a server that makes 1.5 tokens of a word, 400 words are as much work as 600 are on another."""
    capacities = []
    for per_word, words in ((1, 600), (1.5, 400)):
        twin = replace(exact_twin(**FLAGS), counting=Counting(space=per_word))
        dataset = {"input_tokens": words, "prefix_tokens": words * 3 // 4, "output_tokens": 4}
        given = saved(twin, tmp_path / f"twin{words}"), f"output.dir={tmp_path}/{words}"
        capacities.append(
            tokenstorm.search({"dataset": dataset, "slo": SLO}, *given).summary["capacity"]
        )
    assert capacities[1] == pytest.approx(capacities[0], rel=0.03)


def test_misses_that_come_in_streaks_lower_the_capacity_as_in_the_twins_own_runs(tmp_path):
    """Twelve prefixes take turns in a cache that holds about eight."""
    dataset = {"input_tokens": 800, "prefix_tokens": 768, "prefixes": 12, "output_tokens": 4}
    twin = exact_twin(**FLAGS | {"kv_tokens": 6500, "cache_tokens": 6500})
    given = {"dataset": dataset, "slo": SLO}, saved(twin, tmp_path / "twin")
    capacity = tokenstorm.search(*given, f"output.dir={tmp_path}/search").summary["capacity"]
    load = f"load={{rate: {capacity}, requests: 4000}}"
    run = tokenstorm.run(*given, load, f"output.dir={tmp_path}/run")
    assert run.summary["slo"]["attainment"] == pytest.approx(0.95, abs=0.02)


def test_a_sweep_of_searches_is_marked_and_is_not_resumed_on_another_twin(tmp_path):
    keys = {"dataset": {"input_tokens": 20, "output_tokens": 8}, "slo": SLO}
    keys["sweep"] = {"search": True, "grid": {"twin.max_streams": [2, 8]}}
    given = saved(exact_twin(**FLAGS), tmp_path / "twin"), f"output.dir={tmp_path}/sweep"
    result, table = tokenstorm.sweep(keys, *given), pd.read_csv(tmp_path / "sweep/sweep.csv")
    assert (list(table["predicted"]), list(table["best"])) == ([True, True], [False, True])
    assert (table["interval_low"] < 0.97 * table["capacity"]).all()
    assert ("PREDICTED" in result.text, "a batch limit of 8" in result.text) == (True, True)
    saved(exact_twin(**FLAGS | {"step_ms": 30}), tmp_path / "twin")
    with pytest.raises(tokenstorm.InputError, match="another calibration"):
        tokenstorm.sweep(keys, *given)


def test_an_slo_that_an_idle_server_misses_gets_no_count(tmp_path):
    keys = "search={over: replicas, demand: 50}", "slo.tpot_ms=10", "dataset.output_tokens=8"
    result = tokenstorm.search(
        saved(exact_twin(**FLAGS), tmp_path / "t"), *keys, f"output.dir={tmp_path}/s"
    )
    assert (result.summary["capacity"], "no number of replicas" in result.text) == (None, True)
