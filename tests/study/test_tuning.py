"""Tunings, and sweeps with repeats, in virtual time. `scripts/benchmark tuning` has the long version."""

import csv
import io
import re
import shlex
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from orchestrator.errors import InputError, TargetError
from orchestrator.judge.contrast import contrasts
from orchestrator.reports.series import publish_series
from orchestrator.reports.tuning import flag_charts, progress_chart
from orchestrator.scenario.flags import of_pool
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.study.finals import hold_together
from orchestrator.study.grid import Grid
from orchestrator.study.point import PointResult
from orchestrator.study.series import Point, read_series
from orchestrator.study.sweep import sweep
from orchestrator.tuning.plan import TuningPlan
from orchestrator.tuning.proposals import Observation, Proposer
from orchestrator.tuning.tune import tune
from orchestrator.virtual.world import VirtualWorld
from tests.support.folders import judged, record
from tests.support.virtual import runner, settings
from tests.support.virtual_server import SILENCE, Scripted
from workers.engine.service import Service
from workers.engine.settings import settings_from

START_S = 30
# Its goodput rises with the batch, until a token takes over 25 ms: at 16 streams.
ENGINE = "serve.flags={max-batch: 2, step-ms: 10, decode-ms: 1}", "dataset.output_tokens=32"
ENGINE += "slo={tpot_ms: 25, attainment: 0.9}", "load={concurrency: 32, duration: 4}"


@pytest.fixture
def study(tmp_path):
    """Runs or resumes one. A start takes 30 s, and fails with a batch of 13."""

    def new_service(given):
        starts.append(given)
        world.clock.sleep_until(world.clock.now_ns() + START_S * 10**9)
        if given.max_batch == 13:
            raise TargetError("out of memory")
        return Service(given)

    def run(*keys, kind=tune, change=lambda own: own):
        began_ns = world.clock.now_ns()
        kind(
            change(replace(runner(world), publish=lambda _: None)), settings(*ENGINE, *keys), folder
        )
        run.took_s = (world.clock.now_ns() - began_ns) / 1e9
        return publish_series(folder)

    with closing(world := VirtualWorld(new_service)):
        run.starts = starts = []
        run.folder = folder = Folder.at(str(tmp_path))
        yield run


def batches(rows):
    return [row.point.settings.get("serve.flags.max-batch") for row in rows]


def test_the_best_under_the_slo_is_measured_again_and_can_be_pasted(study):
    grid = "sweep.grid.serve.flags.max-batch=[0, 2, 4, 8, 12, 13, 32]"
    report = study(grid, "sweep={budget: 15m, repeats: 2}", "telemetry.gpus=2")
    by_batch = dict(zip(batches(report.rows), report.rows, strict=True))
    assert [bool(by_batch[batch].point.error) for batch in (0, 13)] == [True, True]
    assert (by_batch[32].load, report.exit_code) == ("missed", 0)
    finals = [row for row in report.rows if row.point.stage == "final"]
    assert batches(finals) == [2, 12, 8, 4, 4, 8, 12, 2]
    assert [start.max_batch for start in study.starts[-8:]] == batches(finals)
    seeds = [read_manifest(study.folder / row.point.dir).scenario.seed for row in finals]
    assert (len(set(seeds[:4])), len({0, *seeds})) == (1, 3)

    table = csv.DictReader(io.StringIO(study.folder.read("sweep.csv").decode()))
    best = [row for row in table if row["best"] == "True"]
    assert [(row["serve.flags.max-batch"], row["stage"]) for row in best] == [("12", "final")] * 2
    assert float(best[0]["goodput_per_s_per_gpu"]) == pytest.approx(12 / 0.022 / 32 / 2, rel=0.03)
    assert "max-batch 12 is the best of the 7 settings" in report.text
    assert "more than the starting point's" in report.text
    *_, ours, _, theirs = report.text.splitlines()
    assert ours == "serve.flags.max-batch=12"
    assert settings_from(shlex.split(theirs)[6:]) == study.starts[-2]


@pytest.mark.slow
def test_it_keeps_to_its_budget_and_goes_on_with_a_larger_one(study):
    grid = f"sweep.grid.serve.flags={{max-batch: {[*range(2, 13)]}, late-steps: [0, 1, 2]}}"
    short = study(grid, "sweep.budget=2m")
    assert (short.exit_code, any(row.best for row in short.rows)) == (4, False)
    assert "sweep.budget=" in short.text
    report = study(grid, "sweep.budget=7m")
    assert 0.7 * 420 < study.took_s + short.rows[0].point.took_s <= 1.05 * 420
    assert report.rows[0].point == short.rows[0].point
    assert (report.exit_code, batches(row for row in report.rows if row.best)[0] > 5) == (0, True)
    starts = len(study.starts)
    assert study(grid, "sweep.budget=7m").text == report.text
    assert len(study.starts) == starts
    with pytest.raises(InputError, match="measured something else"):
        study(grid, "sweep.budget=7m", "slo.tpot_ms=30")


def test_an_interrupted_tuning_repeats_no_finished_point(study):
    def interrupting(own):
        def run(*arguments):
            if len(study.starts) == 3:
                raise KeyboardInterrupt
            return own.run(*arguments)

        return replace(own, run=run)

    keys = "sweep.grid.serve.flags.max-batch=[2, 8]", "sweep={budget: 10m, repeats: 2}"
    with pytest.raises(KeyboardInterrupt):
        study(*keys, change=interrupting)
    assert not any(row.best for row in publish_series(study.folder).rows)
    assert batches(study(*keys).rows) == [2, 8, 2, 8, 8, 2]
    assert len(study.starts) == 6


@pytest.mark.slow
def test_a_diagnosis_proposes_the_next_and_a_poor_setting_ends_early(study, capsys):
    grid = f"sweep.grid.serve.flags={{max-batch: [1, 2, 12], late-steps: {[*range(20)]}}}"
    keys = "serve.flags.late-steps=1", "slo={ttft_ms: 1500, tpot_ms: null}", "load.duration=20"
    rows = study(grid, *keys, "sweep.budget=10m").rows
    assert "max-batch 12, late-steps 1 (to ease batch_full)" in capsys.readouterr().err
    poor = [row for row in rows[1:] if batches([row])[0] < 12 and row.point.stage == "trial"]
    assert poor
    assert all(row.summary.state == "cut_short" for row in poor)


@pytest.mark.slow
def test_a_setting_far_behind_the_leader_is_stopped(study):
    keys = (
        "serve.flags.max-batch=32",
        "slo.tpot_ms=60",
        "load.duration=20",
        "sweep={budget: 9m, repeats: 2}",
    )
    rows = study("sweep.grid.serve.flags.max-batch=[4, 28]", *keys).rows
    assert [row.verdict.ending for row in rows[1:3]] == ["outdone", "complete"]
    slo = rows[1].summary.slo  # by which the requests that we cut off are no misses
    assert rows[1].summary.requests.unfinished > 0
    assert (slo.attainment, slo.misses, slo.result, rows[1].causes) == (1, {}, "inconclusive", [])
    assert rows[1].goodput_per_s == pytest.approx(4 / 0.014 / 32, rel=0.1)


@pytest.mark.slow
def test_the_start_is_taken_at_its_best_load_and_loads_share_a_start(study):
    grid = "sweep.grid={load.concurrency: [1, 8, 32], serve.flags.decode-ms: [1, 0.9]}"
    report = study(grid, "serve.flags.max-batch=64", "sweep={budget: 10m, repeats: 2}")
    finals = [row for row in report.rows if row.point.stage == "final"]
    assert len(study.starts) == 2 + len(finals)
    assert finals[0].setting_label == "start, concurrency 8"


@pytest.mark.slow
def test_settings_that_all_serve_the_offered_rate_are_not_told_apart(study):
    load = "load={concurrency: null, rate: 2, duration: 10}"
    text = study(
        "sweep.grid.serve.flags.max-batch=[8, 12]",
        "serve.flags.max-batch=10",
        load,
        "sweep.budget=8m",
    ).text
    assert "cannot be told apart" in text
    assert "sweep.search=true" in text


def test_a_start_far_past_the_slo_gives_no_gain(study):
    text = study(
        "sweep.grid.serve.flags.max-batch=[8]", "serve.flags.max-batch=17", "sweep.budget=4m"
    ).text
    assert "The starting point missed the SLO" in text
    assert "more than" not in text


def test_one_stray_miss_does_not_rule_out_a_setting_that_meets_the_slo():
    def rounds(*late):
        """Of 100 requests each."""
        runs = [
            [record([2000 if n < count else 50, 2050], 40 * n) for n in range(100)]
            for count in late
        ]
        return [PointResult(Point("p"), judged(each, "slo.ttft_ms=1000"), None) for each in runs]

    assert [row.holds for row in rounds(2, 0)] == [False, True]
    assert hold_together(rounds(2, 0, 1))
    assert not hold_together(rounds(2, 2, 0))
    assert hold_together(rounds(2), planned=3)
    assert not hold_together(rounds(9), planned=20)


def test_a_setting_whose_server_hangs_is_stopped_and_has_no_goodput(tmp_path):
    def new_service(given):
        def answer(request):
            hangs = given.max_batch == 3 and len(server.seen) > 30
            return SILENCE if hangs else request.stream(8, 20, 160 / given.max_batch)

        return (server := Scripted(answer)).new_service(given)

    keys = "sweep={budget: 100s, repeats: 2}", "sweep.grid.serve.flags.max-batch=[3, 4]"
    keys += "serve.flags.max-batch=2", "load={concurrency: 8, duration: 6}", "slo.ttft_ms=100"
    with closing(world := VirtualWorld(new_service)):
        own = replace(runner(world), publish=lambda _: None)
        tune(own, settings(*keys, "slo.attainment=0.5"), folder := Folder.at(str(tmp_path)))
    report = publish_series(folder)
    (hung,) = (row for row in report.rows if batches([row]) == [3])
    assert (hung.verdict.ending, hung.cells["goodput_per_s"]) == ("clearly_failed", None)
    assert 10 < hung.point.took_s < 20
    dots = [
        (label.partition(":")[0], y)
        for chart in (progress_chart(report.rows), *flag_charts(report.rows))
        for trace in chart["data"]
        for label, y in zip(trace["hovertext"], trace["y"], strict=True)
    ]
    assert [y for label, y in dots if label == hung.label] == [0]
    assert re.search(r"max-batch 3 .* ≥\d+.*% .*stopped early", report.text)
    assert batches(row for row in report.rows if row.best) == [4, 4]


@pytest.mark.slow
def test_a_setting_that_cuts_answers_short_does_not_win(study, monkeypatch):
    def asked(self, *arguments):
        ask, *rest = usual(self, *arguments)
        is_cut = self.settings.max_batch == 3
        return structs.replace(ask, output_tokens=4) if is_cut else ask, *rest

    usual = Service._asked
    monkeypatch.setattr(Service, "_asked", asked)
    report = study("sweep.grid.serve.flags.max-batch=[3, 4]", "sweep={budget: 6m, repeats: 2}")
    assert batches(row for row in report.rows if row.best) == [4, 4]
    assert "max-batch 3 served more by doing less (answers_short)" in report.text


def test_a_trials_start_may_take_only_the_time_that_can_be_spared(study):
    rows = study("sweep.grid.serve.flags.max-batch=[4]", "sweep={budget: 6m, repeats: 2}").rows
    limits_s = [
        read_manifest(study.folder / row.point.dir).scenario.serve.start_timeout for row in rows
    ]
    assert limits_s[1] < 3 * START_S < limits_s[0] == limits_s[2]


def test_when_no_setting_meets_the_slo_none_is_named(study):
    report = study("sweep.grid.serve.flags.max-batch=[4, 8]", "slo.tpot_ms=5", "sweep.budget=10m")
    assert "No setting kept up and met the SLO" in report.text
    assert (report.exit_code, any(row.best for row in report.rows)) == (0, False)


@pytest.mark.slow
def test_with_no_load_each_setting_is_searched(study):
    keys = (
        "load=null",
        "slo={ttft_ms: 500, tpot_ms: 100}",
        "search.budget=40",
        "serve.flags.max-batch=8",
    )
    report = study(
        "sweep.grid.serve.flags.max-batch=[2, 16]", *keys, "sweep={budget: 12m, repeats: 3}"
    )
    assert report.rows[1].capacity.outdone
    assert batches(row for row in report.rows if row.best) == [16] * 3
    assert "at its limit" in report.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["sweep.budget=1h"], "nothing to tune"),
        (["sweep={budget: 10, grid: {seed: [1, 2]}}"], "at least 24s"),
        (["sweep={budget: 1h, grid: {serve.replicas: [1, -1]}}"], "point replicas--1"),
    ],
)
def test_what_cannot_be_tuned_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        TuningPlan(settings(*ENGINE, *keys))


def test_a_misspelt_flag_is_refused_before_any_load_and_a_wrong_value_is_not(study):
    def refusal(scenario):
        try:
            settings_from(of_pool(scenario.serve, None).args)
        except ValueError as error:
            return str(error)

    how = {"change": lambda own: replace(own, refusal=refusal)}
    with pytest.raises(InputError, match="max-btach"):
        study("sweep.grid.serve.flags.max-btach=[1, 2]", "sweep.budget=1h", **how)
    assert not study.starts
    report = study(
        "sweep.grid.serve.flags.max-batch=[0, 13]",
        "serve.flags.max-batch=13",
        "sweep.budget=1h",
        **how,
    )
    assert (report.exit_code, "No setting started" in report.text) == (5, True)


def test_repeats_take_turns_on_fresh_starts_and_give_an_interval(study):
    variants = "sweep.variants={a: {}, b: {serve.flags.max-batch: 8}, same: {}}"
    text = study(variants, "serve.flags.max-batch=12", "sweep.repeats=2", kind=sweep).text
    assert [start.max_batch for start in study.starts] == [12, 8, 12, 12, 8, 12]
    assert "more than at b (95% interval +" in text
    assert "cannot be told apart from same" in text
    assert [point.repeat for point in read_series(study.folder).points] == [1, 2] * 3


@pytest.mark.parametrize(("points", "rounds"), [(2, 2), (2, 5), (4, 3), (12, 2)])
def test_the_intervals_hold_though_the_best_was_picked_and_still_show_a_real_gain(points, rounds):
    dice, wrong, shown = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        table = np.exp(dice.normal(0, 0.03, (rounds, points)) + dice.normal(0, 0.1, (rounds, 1)))
        wrong += any(each.is_clear for each in contrasts(table, table.sum(axis=0).argmax()))
        table[:, 0] *= 2.5 if rounds == 2 else 1.3
        shown += all(each.low > 0 for each in contrasts(table, 0)[1:])
    assert wrong <= 65  # 5%, and chance
    assert shown >= 900


@pytest.mark.slow
def test_proposals_find_a_best_setting_that_lies_beside_failing_and_missing_ones():
    def result(place):
        batch, budget, memory, kernel = place
        if memory + budget > 5:
            return None
        speed = (1 + batch / 4) * (1 + budget / 10) * (1 + memory / 8) * kernels[kernel]
        return Observation(speed * dice.lognormal(0, 0.02), 3.5 - batch)

    axes = {f"serve.flags.{name}": [1, 2, 3, 4, 5] for name in ("aa", "bb", "cc")}
    grid = Grid(settings(f"sweep.grid={axes | {'serve.flags.dd': list('wxyz')}}"))
    found = 0
    for seed in range(10):
        dice, results = np.random.default_rng(seed), {}
        kernels, proposer = dice.permutation([0.8, 0.9, 1, 1.1]), Proposer(grid, seed)
        while len(results) < 20:
            place = proposer.next(results, results, lambda _: 1)
            results[place] = result(place)
        best = (3, 1, 4, kernels.argmax()), (3, 2, 3, kernels.argmax())
        found += any(place in results for place in best)
    assert found >= 8  # by chance, 2 of 500 settings are among 20 one time in 13
