"""Over generated runs, the live view, the early stop and every reader of the verdict agree."""

import math
from random import Random
from types import SimpleNamespace

import pytest

from orchestrator.gate.compare import compare
from orchestrator.gate.outcomes import read_outcome
from orchestrator.judge.slo import allowed_share
from orchestrator.reports.series import series_report
from orchestrator.scenario.read import build
from orchestrator.store.folder import Folder
from orchestrator.study.sweep import sweep
from orchestrator.virtual.world import VirtualWorld
from orchestrator.watch.early_stop import EarlyStop
from tests.support.agreement import check_agreement
from tests.support.virtual import engine, runner, settings, without_page

SEEDS = range(16)


class Watched(VirtualWorld):
    """Keeps the live view's latest moment."""

    def __init__(self):
        super().__init__()
        self.live = SimpleNamespace()

    def exporter(self, _):
        return self.live


def generated(seed):
    """Its four slots finish about 20 requests a second."""
    rng = Random(seed)
    rate = rng.choice([6, 12, 17, 30, 45])
    faults = [
        {},
        {"quota_requests": 0.95 * rate, "quota_burst_s": 0.5},
        {"corrupt": 0.6},
        {"max_queue": 2},
        {"stall_ms": 1500, "stall_every_s": 4},
        {"die_after_s": 6},
        {"kv_tokens": 96},
        {"cold_s": 3},
    ][seed % 8]
    load = rng.choice(
        [
            f"rate: {rate}, duration: 12",
            f"rate: {rate}, duration: 10, warmup: 2",
            f"rate: {rate}, duration: 12, concurrency: 6",
            f"stages: [{{rate: 5, duration: 4}}, {{rate: {rate}, duration: 8}}]",
            f"concurrency: {rate // 4}, duration: 12",
        ]
    )
    slo = rng.choice(["", "ttft_ms: 400", "e2e_ms: 900, attainment: 0.8", "max_itl_ms: 50"])
    lengths = "input_tokens: 16, output_tokens: {min: 10, max: 30}"
    dataset = rng.choice(["", ", turns: 3", ", mix: {short: {}, long: {input_tokens: 60}}"])
    return [
        engine(step_ms=10, decode_ms=0, prefill_ms=0, max_batch=4, seed=seed, **faults),
        f"load={{{load}, drain: {rng.choice([1, 60])}, canaries: {0.3 * ('corrupt' in faults)}}}",
        f"dataset={{{lengths}{dataset}}}",
        f"slo={{{slo}}}",
        f"seed={seed}",
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_disagrees_about_one_run(seed, tmp_path):
    scenario, world = build(settings(*generated(seed))), Watched()
    summary = world.run(scenario, Folder.at(str(tmp_path / "whole")), without_page)
    verdict, live = check_agreement(tmp_path / "whole"), world.live.latest

    if slo := summary.slo:  # requests that never got a slot reached no client
        good = round((slo.attainment or 0) * slo.judged)
        counts = live.counters
        assert (counts.judged - counts.missed, counts.judged) == (
            good,
            slo.judged - summary.held_back,
        )
    assert verdict.overloaded or not live.overloaded

    if not scenario.load.stages:  # which a search does not have
        allowed = allowed_share(scenario.slo.attainment if slo else None)
        rule, folder = (
            EarlyStop(scenario, allowed, 2, math.inf),
            Folder.at(str(tmp_path / "stopped")),
        )
        if VirtualWorld().run(scenario, folder, without_page, rule).state == "cut_short":
            assert verdict.load == check_agreement(folder).load == "missed"


@pytest.mark.slow
def test_a_layout_with_wrong_answers_wins_no_sweep_of_searches_and_passes_no_gate(tmp_path):
    sound, garbling = (
        engine(step_ms=ms, max_batch=4, corrupt=share).partition("=")[2]
        for ms, share in ((40, 0), (20, 0.5))
    )
    keys = settings(
        "load={rate: 2, canaries: 0.3}",
        "slo={ttft_ms: 800, attainment: 0.8}",
        "search={budget: 100, max: 16}",
        f"sweep.variants={{sound: {{serve.args: {sound}}}, garbling: {{serve.args: {garbling}}}}}",
        "sweep.search=true",
    )
    folder = Folder.at(str(tmp_path))
    sweep(runner(), keys, folder)
    report = series_report(folder)
    assert [(row.load, row.best) for row in report.rows] == [("met", True), ("missed", False)]
    assert "WRONG ANSWERS" in report.text
    first, second = (read_outcome(folder / row.point.dir) for row in report.rows)
    assert (compare([first], second, 0.05).exit_code, second.usable) == (3, False)
