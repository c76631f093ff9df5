"""Searches on a twin, against long runs of its engines that share no code with them."""

import pandas as pd
import pytest
from msgspec.structs import replace

import tokenstorm
from scripts.benchmarks.twin import case_of, predicted
from tests.support.cases.case import Case
from tests.support.cases.long_run import Traffic, long_run
from tests.support.twins import exact_twin, saved

pytestmark = pytest.mark.slow
FLAGS = {"max_batch": 8, "step_ms": 20, "prefill_ms": 0.5}
SLO = {"ttft_ms": 900, "attainment": 0.95}
CHATS = {"input_tokens": 100, "output_tokens": 16, "turns": 4}


def test_a_calibrated_twin_finds_the_capacity_of_an_engine_with_another_shape():
    found = predicted(case_of(101, shaped=True))
    assert found.estimate == pytest.approx(1, abs=0.06)
    assert 0.8 < found.low <= 1 <= found.high < 1.25


@pytest.mark.parametrize("routing", ["round_robin", "session"])
def test_the_fewest_replicas_meet_the_slo_through_the_router_and_far_fewer_do_not(
    tmp_path, routing
):
    keys = {"dataset": CHATS, "slo": SLO, "load": {"think_time": 1}, "twin": {"routing": routing}}
    keys["search"] = {"over": "replicas", "demand": [30, 200], "spare": 2}
    path = saved(exact_twin(**FLAGS), tmp_path / "twin")
    result = tokenstorm.search(keys, path, "telemetry.gpus=2", f"output.dir={tmp_path}/size")
    found, sizing = result.summary, result.summary["sizing"]
    about = {"seed": 0, "traffic": "chats", "bound": "", "extra": "none", "over": "rate"}
    case = Case(
        **about,
        dataset=CHATS,
        load=keys["load"],
        slo=SLO,
        flags={"replicas": 1, "routing": routing},
    )
    traffic = Traffic(case, 100)

    def missed(replicas, rate):
        flags = FLAGS | {"replicas": replicas, "routing": routing}
        return long_run(replace(case, flags=flags), traffic, rate, 8000, seed=1).missed

    needed = sizing["needed"]
    assert missed(needed, 200) < 0.05 < missed(int(0.85 * needed), 200)
    assert missed(sizing["hours"][0]["at_most"] - 2, 30) < 0.05
    assert (found["predicted"], found["capacity"], found["gpus"]) == (
        True,
        needed + 2,
        2 * needed + 4,
    )
    assert ("scaled down" in result.text) == (needed > 16)

    priced = tokenstorm.search(
        keys, path, "telemetry.price_per_gpu_hour=3", f"output.dir={tmp_path}/size"
    )
    day = 6 * 12 * (sizing["hours"][0]["replicas"] + needed + 2)
    assert priced.summary["demand"]["cost_per_hour"] == 6 * (needed + 2)
    assert f"{day:,.2f} if scaled by the hour" in priced.text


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
