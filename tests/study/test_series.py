"""Searches and sweeps, on a simulated queue whose capacity is known."""

import csv
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from orchestrator.cli.main import _dispatch
from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.lock import locked
from orchestrator.study.search import search
from orchestrator.study.sweep import points_of, sweep
from tests.support.bench import queue_bench
from tests.support.folders import record, summary_of
from tests.support.programs import FIXTURES, ROOT


def settings(*given):
    return read_settings(None, given)


def rows(path):
    with (path / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_search_finds_the_known_capacity_and_a_second_one_runs_nothing(tmp_path):
    keys = ["load={arrivals: constant, duration: 5}", "slo={ttft_ms: 400, attainment: 0.95}"]
    scenario, folder, ran = build(settings(*keys)), Folder.at(str(tmp_path)), []
    found = search(queue_bench(12, 0.2, 0.24, ran), scenario, folder)
    assert found.capacity == pytest.approx(50, rel=0.05)
    assert found.capacity <= found.low < found.high
    assert found.interval[0] <= 50.1 <= found.interval[1]
    assert f"Capacity: {found.capacity:g} requests/s" in found.answer
    assert search(queue_bench(12, 0.2, 0.24, ran), scenario, folder) == found
    assert len(ran) == found.points


def test_a_search_at_each_point_of_a_sweep(tmp_path):
    keys = [
        "sweep={search: true, grid: {seed: [1, 2]}}",
        "search.max=1",
        "slo={ttft_ms: 900, attainment: 0.3}",
    ]
    sweep(queue_bench(12, 0.2, 0.24), settings(*keys), folder := Folder.at(str(tmp_path)))
    publish_series(folder)
    assert [(float(row["capacity"]), row["limited_by"]) for row in rows(tmp_path)] == [
        (1, "search.max")
    ] * 2


def test_a_sweep_names_slight_and_gross_overload_and_its_lower_bounds(tmp_path):
    keys = ["sweep.grid.load.rate=[28,120]", "load={duration: 3, drain: 0.5, arrivals: constant}"]
    sweep(queue_bench(5, 0.2, 0.25), settings(*keys), folder := Folder.at(str(tmp_path)))
    text = publish_series(folder).text
    assert [float(row["sustained_per_s"]) for row in rows(tmp_path)] == pytest.approx(
        [20, 20], rel=0.05
    )
    assert re.search(r"rate 120 .*≥.*overloaded, 29\d unfinished", text)


def test_the_best_point_is_the_best_for_each_gpu_that_met_the_slo(tmp_path):
    keys = ["sweep.variants={big: {telemetry.gpus: 8, load.rate: 30}, small: {telemetry.gpus: 2}}"]
    keys += ["sweep.grid.seed=[1]", "load={rate: 10, duration: 20, arrivals: constant}"]
    keys += ["telemetry.price_per_gpu_hour=3.6", "slo={ttft_ms: 400, attainment: 0.9}"]
    sweep(queue_bench(20, 0.2, 0.25), settings(*keys), folder := Folder.at(str(tmp_path)))
    assert "tokens/s per GPU, at small" in publish_series(folder).text
    small = {
        name: float(text) for name, text in rows(tmp_path)[1].items() if "_per_" in name and text
    }
    # Ten requests a second, each of 10 tokens in and 2 out, 50 ms apart, on 2 GPUs at 0.001 a second.
    assert small == pytest.approx(
        small
        | {"input_tokens_per_s_per_gpu": 50, "output_tokens_per_s_per_gpu": 10}
        | {"total_tokens_per_s_per_gpu": 60, "tokens_per_s_per_user_p50": 20}
        | {"cost_per_million_output_tokens": 100, "cost_per_million_total_tokens": 100 / 6},
        rel=0.02,
    )


def test_a_resumed_sweep_runs_an_invalid_point_again(tmp_path):
    keys, folder = ["sweep.grid.load.rate=[5, 6]", "load.requests=9"], Folder.at(str(tmp_path))
    late = [record([10, 20], due_ms=100 * n, lag_ms=50) for n in range(50)]
    bench, ran = queue_bench(5, 0.2, 0.25), []

    def run(scenario, own, rule):
        return (
            summary_of(own.path, late)
            if scenario.load.rate == 6
            else bench.run(scenario, own, rule)
        )

    sweep(replace(bench, run=run), settings(*keys), folder)
    assert publish_series(folder).exit_code == 4
    sweep(queue_bench(5, 0.2, 0.25, ran), settings(*keys), folder)
    assert ([scenario.load.rate for scenario, _ in ran], publish_series(folder).exit_code) == (
        [6],
        0,
    )


def test_a_dry_run_says_what_a_study_will_do_and_for_how_long(capsys):
    keys = ["target.url=127.0.0.1:9", "tokenizer.mode=none", "slo.ttft_ms=500", "--dry-run"]
    assert _dispatch(["search", *keys]) == 0
    told = capsys.readouterr().out
    assert yaml.safe_load(told)["slo"] == {"ttft_ms": 500}
    assert ("highest rate with TTFT ≤ 500 ms" in told, "about 11 min" in told) == (True, True)
    assert ("closed loop" in told, len(told.splitlines()) < 25) == (False, True)
    assert _dispatch(["sweep", *keys, "sweep.grid.load.rate=[1,2,3]", "load.duration=5m"]) == 0
    assert "Time: about 15 min." in capsys.readouterr().out
    assert _dispatch(["sweep", str(ROOT / "conf/capacity.yaml"), *keys[1:]]) == 0
    assert "Time: about 40 min, besides 2 starts of the servers." in capsys.readouterr().out


def test_a_sweep_is_not_resumed_with_another_scenario(tmp_path):
    keys, folder = ["sweep.grid.load.rate=[5]", "load.requests=9"], Folder.at(str(tmp_path))
    sweep(queue_bench(5, 0.2, 0.25), settings(*keys), folder)
    with pytest.raises(InputError, match=r"load.requests was 9, and is 6"):
        sweep(queue_bench(5, 0.2, 0.25), settings(*keys, "load.requests=6"), folder)


@pytest.mark.parametrize("block_tokens", [512, None])
def test_a_sweep_of_format_1_opens_rebuilds_compares_and_resumes(block_tokens, tmp_path, capsys):
    old, new = (shutil.copytree(FIXTURES / "sweep-format-1", tmp_path / name) for name in "ab")
    written = rows(old)
    assert _dispatch(["report", str(new)]) == 0
    for before, after in zip(written, rows(new), strict=True):
        assert before.items() <= after.items()
    assert _dispatch(["compare", str(old), str(new)]) == 0
    assert re.search(r"load.rate=20: TTFT from due p50, ms .* \+0.0%", capsys.readouterr().out)

    shutil.rmtree(old / written[1]["dir"])
    given, ran = json.loads((old / "series.json").read_text())["scenario"], []
    given["dataset"]["block_tokens"] = block_tokens
    sweep(queue_bench(5, 0.2, 0.25, ran), read_settings(given, []), folder := Folder.at(str(old)))
    assert ([scenario.load.rate for scenario, _ in ran], publish_series(folder).exit_code) == (
        [20],
        0,
    )
    assert written[0].items() <= rows(old)[0].items()


def test_a_lease_keeps_others_out_until_it_expires(tmp_path):
    from pyarrow import fs

    store = Folder("store", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "")
    with locked(store), pytest.raises(InputError, match="another tokenstorm"), locked(store):
        pass
    store.write_json(".lock", {"owner": "killed long ago", "at_s": 0})
    with locked(store):
        assert store.read_json(".lock")["owner"] != "killed long ago"
    assert not Path(tmp_path, ".lock").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("{load.rat: [1]}", "Did you mean load.rate"),
        ("{load.rate: [1, -1]}", "point rate--1"),
        ("{load.rate: 5}", "must be a list"),
        ("{}", "nothing to sweep"),
        (
            f"{{load.rate: {[*range(1, 102)]}, seed: {[*range(100)]}}}",
            "10,100 points.*limit of 10,000",
        ),
    ],
)
def test_every_point_is_checked_before_any_is_run(grid, message):
    with pytest.raises(InputError, match=message):
        points_of(settings(f"sweep.grid={grid}"))
