"""What the judge says of runs whose faults are known, and what each reader makes of it."""

import csv
import json
import shutil
from dataclasses import replace

import pytest

import tokenstorm
from orchestrator.gate.compare import baselines_for, compare
from orchestrator.gate.outcomes import read_outcome
from orchestrator.judge.ranking import Candidate, best
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reports.comparison import conclusion
from orchestrator.reports.run_page import run_page
from orchestrator.reports.series import publish_series
from orchestrator.reports.terminal import run_text
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from tests.judge.runs import SLO, made_up
from tests.support.bench import bench_for
from tests.support.folders import codes, judged, record, write_run
from tests.support.programs import FIXTURES


def summary_with(*keys, **faults):
    records, manifest = made_up(**faults)
    return judged(records, *keys, **manifest)


def folder_with(path, *keys, **faults):
    records, manifest = made_up(**faults)
    reduce_run(folder := write_run(path, records, *keys, **manifest))
    return folder


def runner_with(faults_at, *keys):
    def run(scenario, folder, _):
        return reduce_run(folder_with(folder.path, *keys, **faults_at(scenario)))[1]

    return replace(bench_for(None), run=run)


def swept(path, points, *keys, grid=None):
    """The sweep's text, and its `best` column. Each point is given by its faults."""
    faults, folder = iter(points), Folder.at(str(path))
    settings = read_settings(None, [grid or f"sweep.grid.seed={[*range(len(points))]}", *keys])
    sweep(runner_with(lambda _: next(faults), *keys), settings, folder)
    text = publish_series(folder).text
    with (path / "sweep.csv").open(newline="") as file:
        return text, [row["best"] == "True" for row in csv.DictReader(file)]


def searched(path, faults_at, *keys):
    """From 8 to 16 requests/s."""
    scenario = build(read_settings(None, ["search={min: 8, max: 16, budget: 40}", *keys]))
    runner = runner_with(lambda own: faults_at(own.load.rate), *keys)
    return search(runner, scenario, Folder.at(str(path)))


def gate(path, base, new, *keys):
    before = read_outcome(folder_with(path / "base", *keys, **base))
    return compare([before], read_outcome(folder_with(path / "new", *keys, **new)), 0.05)


@pytest.mark.parametrize(
    ("faults", "keys", "load", "limited_by", "exit_code"),
    [
        ({}, [], "met", "offered_load", 0),
        ({"slow": 0.3}, [], "met", "offered_load", 0),
        ({"slow": 0.3}, [SLO], "missed", "ttft_ms", 3),
        ({"slow": 0.11}, [SLO], "missed", "ttft_ms", 0),
        ({"failed": 0.05}, [], "missed", "errors", 0),
        ({"failed": 0.05}, [SLO], "met", "offered_load", 0),
        ({"hung": 0.2}, [], "missed", "throughput", 0),
        ({"overloaded": True}, [], "missed", "throughput", 0),
        ({"overloaded": True}, [SLO], "missed", "ttft_ms", 3),
        ({"overloaded": True}, ["slo.ttft_ms=60000"], "missed", "throughput", 0),
        ({"late": 1, "lag_ms": 30}, [SLO], "met", "offered_load", 4),
        ({"late": 0.2, "lag_ms": 450}, [SLO], "unknown", "client_saturated", 4),
        ({"lost": True}, [SLO], "unknown", "invalid", 4),
        ({"lost": True, "canaries": 1}, [SLO], "missed", "wrong_answers", 4),
        ({"ending": "target_died"}, [SLO], "missed", "target_died", 5),
        ({"ending": "clearly_failed"}, [SLO], "missed", "throughput", 0),
        ({"ending": "out_of_time"}, [SLO], "unknown", "ended_early", 0),
        ({"ending": "interrupted"}, [SLO], "unknown", "ended_early", 130),
        ({"count": 0}, [], "unknown", "no_requests", 5),
    ],
)
def test_whether_the_load_was_met(faults, keys, load, limited_by, exit_code):
    verdict = summary_with(*keys, **faults).verdict
    assert (verdict.load, verdict.limited_by, verdict.exit_code) == (load, limited_by, exit_code)


def test_with_no_slo_the_streams_that_the_end_of_a_run_cuts_off_are_no_misses():
    whole = [record([100, 1000], due_ms=1000 * wave) for wave in range(5) for _ in range(8)]
    cut = [record([100], due_ms=5000, end_ms=500, status="unfinished") for _ in range(8)]
    verdict = judged(whole + cut, "load.concurrency=8", closed_loop=True).verdict
    assert (verdict.load, verdict.limited_by) == ("met", "concurrency")


def test_a_tenant_that_misses_within_a_passing_whole_fails_the_run(tmp_path):
    folder = folder_with(tmp_path, SLO, count=2000, slow=0.05, tenants=True)
    run, summary = reduce_run(folder)
    verdict, tenants = summary.verdict, summary.tenants
    assert (verdict.slo.result, verdict.exit_code, verdict.load) == ("fail", 3, "missed")
    results = {name: own.result for name, own in verdict.tenants.items()}
    assert results == {"common": "pass", "rare": "fail"}
    assert sum(own.judged for own in tenants.values()) == summary.slo.judged
    assert (tenants["rare"].misses, tenants["common"].misses) == (summary.slo.misses, {})
    assert "tenant_missed_slo" in codes(summary)
    (answer,) = [each for each in run_page(run, summary).answers if "SLO" in each.question]
    assert (answer.tone, "SLO MISSED by rare." in answer.text) == ("bad", True)
    assert "common: SLO met; rare: SLO MISSED" in run_text(summary)


def test_a_run_with_no_mix_is_one_tenant():
    summary = summary_with(SLO, slow=0.3)
    assert (summary.tenants, summary.verdict.tenants) == (
        {"": summary.slo},
        {"": summary.verdict.slo},
    )
    assert codes(summary) == {"slo_missed"}


def test_the_best_is_ranked_per_gpu_by_the_mean_of_repeats_that_never_missed():
    def point(gpus, *repeats):
        return [Candidate(load, gpus, None, rate) for load, rate in repeats]

    small, big = point(1, ("met", 50), ("unknown", 1), ("met", 70)), point(8, ("met", 400))
    flaky = point(1, ("met", 900), ("missed", 900))
    assert best([big, flaky, small]) == (2, True)
    assert best([big, flaky, small, point(None, ("met", 1))]) == (0, False)
    assert best([flaky, point(1, ("unknown", 5))]) is None


def test_points_whose_masked_settings_look_alike_stay_apart(tmp_path):
    grid = "sweep={repeats: 2, grid: {target.headers.Authorization: [one-secret, another]}}"
    text, marked = swept(tmp_path, [{"count": n} for n in (100, 500, 100, 500)], grid=grid)
    assert marked == [False, False, True, True]
    assert "The most output was 198 tokens/s, at Authorization *** (2)." in text
    assert list(map(len, read_outcome(Folder.at(str(tmp_path))).points.values())) == [2, 2]


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_an_earlier_summary_keeps_the_verdict_that_it_was_given(name, tmp_path):
    """Today's rules would call 99 good requests of 100 inconclusive."""
    path = shutil.copytree(FIXTURES / name, tmp_path / name) / "summary.json"
    fields = json.loads(path.read_text())
    fields["slo"] |= {"result": "fail", "why": None, "judged": 100, "misses": {"ttft_ms": 2}}
    fields["slo"] |= {"attainment": 0.98, "attainment_without_our_delay": 0.98}
    fields["findings"] = [{"code": "slo_missed", "message": "Too few.", "severity": "missed"}]
    path.write_text(json.dumps(fields))
    verdict = tokenstorm.load(path.parent).summary["verdict"]
    assert (verdict["exit_code"], verdict["load"], verdict["limited_by"]) == (
        3,
        "missed",
        "ttft_ms",
    )
    assert verdict["tenants"] == {"": {"result": "fail", "reason": None}}


def test_wrong_answers_are_never_best(tmp_path):
    text, marked = swept(tmp_path, [{"canaries": 1, "count": 800}, {"canaries": 0}], SLO)
    assert (marked, "WRONG ANSWERS" in text, "at seed 1." in text) == ([False, True], True, True)


def test_wrong_answers_fail_a_searchs_point(tmp_path):
    found = searched(tmp_path, lambda rate: {"canaries": rate > 12}, SLO)
    assert (found.capacity <= 12 < found.high, found.cause) == (True, "wrong_answers")
    assert "answers were wrong" in found.answer


@pytest.mark.parametrize("base", [0, 1])
def test_wrong_answers_fail_the_gate_and_are_no_baseline(base, tmp_path):
    found = gate(tmp_path, {"canaries": base}, {"canaries": 1})
    assert (found.exit_code, "WRONG ANSWERS" in conclusion(found)) == (3, True)
    assert baselines_for(replace(found.new, start_ns=2**62), [found.new]) == []


def test_refusals_that_the_slo_allows_are_named_and_meet_it(tmp_path):
    faults = {"refused": 0.05, "count": 1000}
    summary = summary_with(SLO, **faults)
    assert (summary.verdict.server, codes(summary)) == (
        "refused_within_slo",
        {"refusals_within_slo"},
    )
    assert ("SLO met" in run_text(summary), "refused 50 requests" in run_text(summary)) == (
        True,
        True,
    )

    text, marked = swept(tmp_path / "sweep", [faults, {}], SLO)
    assert (marked, "pass, 5% refused" in text) == ([True, False], True)
    assert "that met the SLO" in text
    assert "The server refused 5% of its requests" in text

    found = searched(tmp_path / "search", lambda _: faults, SLO)
    assert (found.capacity, "The server refused 5%" in found.answer) == (16, True)


@pytest.mark.parametrize("keys", [[], ["slo.ttft_ms=500"]])
def test_refusals_that_no_slo_allows_are_overload(keys):
    summary = summary_with(*keys, refused=0.05, count=1000)
    assert (summary.verdict.load, summary.verdict.limited_by) == ("missed", "errors")
    assert "overloaded" in codes(summary)


def test_the_gate_sees_overload_in_a_run_with_stages(tmp_path):
    found = gate(tmp_path, {"staged": True}, {"staged": True, "overloaded": True})
    assert [(code, "no longer keeps up" in text) for code, text in found.problems] == [(3, True)]


def test_the_gate_fails_a_run_that_misses_an_slo_which_the_baseline_met(tmp_path):
    """Its attainment fell by too little for that measure to flag it."""
    keys = "slo={ttft_ms: 500, attainment: 0.997}"
    found = gate(tmp_path, {"count": 2000}, {"count": 2000, "slow": 0.008}, keys)
    assert not any(difference.verdict for difference in found.differences)
    assert (found.exit_code, "is now missed" in conclusion(found)) == (3, True)


@pytest.mark.parametrize("kind", ["empty", "filtered"])
def test_empty_and_filtered_answers_are_named_and_are_misses(kind, tmp_path):
    summary = summary_with(SLO, **{kind: 0.3})
    assert (getattr(summary.answers, kind), summary.answered) == (120, 280)
    assert (summary.slo.misses, summary.slo.attainment) == ({kind: 120}, 0.7)
    assert (codes(summary), summary.exit_code) == ({f"answers_{kind}", "slo_missed"}, 3)
    assert (f"120 {kind}" in run_text(summary), "ignore_eos" in run_text(summary)) == (True, False)

    text, marked = swept(tmp_path / "sweep", [{kind: 0.3, "count": 1000}, {}])
    assert (marked, f"30% {kind}" in text) == ([False, True], True)
    found = searched(tmp_path / "search", lambda rate: {kind: 0.3 * (rate > 12)})
    assert (found.capacity <= 12, f"answers were {kind}" in found.answer) == (True, True)
    comparison = gate(tmp_path, {}, {kind: 0.3})
    worse = {each.measure for each in comparison.differences if each.verdict == "worse"}
    assert (comparison.exit_code, worse) == (3, {"successes"})


@pytest.mark.parametrize("kind", ["empty", "filtered"])
def test_a_run_with_no_real_answer_has_not_succeeded(kind, tmp_path):
    summary = summary_with(**{kind: 1})
    assert (summary.exit_code, summary.verdict.limited_by) == (5, f"{kind}_answers")
    assert gate(tmp_path, {}, {kind: 1}).exit_code == 5
