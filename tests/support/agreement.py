"""Checks that a run, its page, a sweep, a search and the gate all say the same of one result."""

import csv
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec

import tokenstorm
from orchestrator.gate.compare import compare
from orchestrator.gate.outcomes import read_outcome
from orchestrator.judge.verdict import with_verdict
from orchestrator.reducer.reduce import analysis_of, summary_of
from orchestrator.reports.points import points_csv
from orchestrator.reports.run_page import run_page
from orchestrator.reports.series import series_report
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES, read_manifest
from orchestrator.store.summary import Validity
from orchestrator.store.verdict import SloVerdict, Verdict
from orchestrator.study.conclude import conclude
from orchestrator.study.series import Point, Series
from orchestrator.study.trials import trial_of

TONES = {"met": "good", "missed": "bad", "unknown": "unsure"}


def check_agreement(path):
    """`path` is a local run folder, or a `Folder` for one. Returns the run's verdict."""
    folder = path if isinstance(path, Folder) else Folder.at(str(path))
    summary, scenario = summary_of(folder), read_manifest(folder).scenario
    _judge(summary)
    _run(folder, summary)
    _page(folder, summary)
    _sweep(folder, summary, scenario)
    _search(summary, scenario)
    _gate(folder, summary)
    return summary.verdict


def _judge(summary):
    """The stored verdict follows from the stored measurements alone, and its parts fit together."""
    verdict, change = summary.verdict, msgspec.structs.replace
    assert with_verdict(summary) == summary
    if summary.observed:
        blank = {"result": "inconclusive", "reason": None, "why": None}
        measured = change(
            summary,
            verdict=Verdict(),
            validity=Validity(),
            findings=[],
            overload=None,
            slo=summary.slo and change(summary.slo, **blank),
            tenants={name: change(slo, **blank) for name, slo in summary.tenants.items()},
        )
        assert with_verdict(measured).verdict == verdict
    result = verdict.slo and verdict.slo.result
    if verdict.load == "met":
        assert (verdict.ending, verdict.overloaded) == ("complete", False)
        assert (result == "fail", verdict.answers == "wrong") == (False, False)
        assert verdict.can_use("slo")
        assert verdict.exit_code == (0 if verdict.valid else 4)
    if result == "pass" and verdict.load == "missed":
        assert verdict.answers == "wrong"
    if verdict.exit_code == 3 and verdict.ending != "out_of_time":
        assert verdict.load == "missed"


def _run(folder, summary):
    verdict, opened = summary.verdict, tokenstorm.load(folder.path)
    fields, text, result = opened.summary, opened.text, verdict.slo and verdict.slo.result
    assert opened.exit_code == fields["verdict"]["exit_code"] == verdict.exit_code
    assert (fields["slo"] and fields["slo"]["result"]) == result
    met = "SLO met by every tenant" if len(verdict.tenants) > 1 else "SLO met:"
    assert (met in text, "SLO MISSED" in text) == (result == "pass", result == "fail")
    assert fields["validity"]["valid"] == verdict.valid == ("INVALID" not in text)
    assert ("WRONG ANSWERS" in text) == (verdict.answers == "wrong")
    assert ("Overloaded" in text) == verdict.overloaded
    assert (fields["overload"] is None) == (verdict.server == "kept_up")


def _page(folder, summary):
    verdict, page = summary.verdict, run_page(analysis_of(folder), summary)
    said = {answer.question: answer for answer in page.answers}
    slo, answers = said["Was the SLO met?"], said.get("Were the answers right?")
    assert said["What limited it?"].tone == TONES[verdict.load]
    assert said["What limited it?"].text
    assert (slo.tone == "bad") == (verdict.slo == SloVerdict("fail"))
    assert bool(answers and answers.tone == "bad") == (verdict.answers in ("wrong", "bad"))
    if verdict.exit_code != 130:
        trusted = said["Can the measurement be trusted?"].tone == "good"
        assert trusted == (verdict.exit_code in (0, 3))
    for name, own in verdict.tenants.items():
        if own.result == "fail":
            assert (slo.tone != "good", name in slo.text or len(verdict.tenants) == 1) == (
                True,
                True,
            )


def _sweep(folder, summary, scenario):
    """As a sweep's only point."""
    verdict = summary.verdict
    point = Point("only", {"seed": 1}, dir="only", exit_code=verdict.exit_code)
    series = Series(kind="sweep", scenario=scenario, start_ns=0, finished=True, points=[point])
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "only").symlink_to(Path(folder.path).resolve())
        Folder.at(scratch).write_json(SERIES, series)
        report = series_report(Folder.at(scratch))
    (row,) = csv.DictReader(io.StringIO(points_csv(report.rows).decode()))
    met, line = verdict.load == "met", report.text.partition("\nseed 1  ")[2].splitlines()[0]
    assert (row["best"], "The most output" in report.text) == (str(met), met)
    assert (int(row["exit_code"]), row["valid"]) == (verdict.exit_code, str(verdict.valid))
    assert row["slo_result"] == (verdict.slo.result if verdict.slo else "")
    assert report.exit_code == (0 if verdict.exit_code == 3 else verdict.exit_code)
    if verdict.can_use("slo") and verdict.ending != "out_of_time":
        assert ("overloaded" in line) == verdict.overloaded
        assert ("WRONG ANSWERS" in line) == (verdict.answers == "wrong")
        assert ("refused" in line) == bool(summary.refused)


def _search(summary, scenario):
    """As a search's only point."""
    verdict, trial = summary.verdict, trial_of(scenario, 10, summary.window_s, summary)
    series = Series(kind="search", scenario=scenario, start_ns=0, finished=True)
    found = conclude(scenario, series, [trial], {trial: summary}, None)
    bounds = {"met": (10, None), "missed": (None, 10), "unknown": (None, None)}
    # An unsteady point counts at the rate that was sent, and rejected requests are no evidence.
    special = {"not_steady": "met", "rejected_requests": "unknown"}
    assert (found.low, found.high) == bounds[load := special.get(verdict.limited_by, verdict.load)]
    promised = verdict.load == "met" and verdict.slo in (None, SloVerdict("pass"))
    assert found.capacity == (10 if promised else None)
    assert found.wrong_answers_at == (10 if verdict.answers == "wrong" else None)
    assert found.cause == (verdict.limited_by if load == "missed" else None)


def _gate(folder, summary):
    """Against a baseline with the same figures, whose server kept up and met the SLO."""
    verdict, new = summary.verdict, read_outcome(folder)
    (sample,) = new.points[""]
    fine = Verdict(exit_code=0, slo=verdict.slo and SloVerdict("pass"), load="met")
    fine = msgspec.structs.replace(fine, tenants=dict.fromkeys(verdict.tenants, SloVerdict("pass")))
    passed = replace(sample, verdict=fine, problem=None, exit_code=4)
    code = compare([replace(new, points={"": [passed]})], new, 0.05).exit_code
    medians = [f"latency_ms.{name}.p50" for name in ("ttft_from_due", "tpot", "e2e_from_due")]
    if verdict.ending == "incomplete":
        assert code == 4
    elif verdict.exit_code == 5:
        assert code == 5
    elif verdict.answers == "wrong":
        assert code == 3
    elif verdict.usable == "none" or verdict.exit_code == 130 or summary.answered < 5:
        assert code == 4
    elif verdict.overloaded or SloVerdict("fail") in (verdict.slo, *verdict.tenants.values()):
        assert code == 3
    else:
        assert code == (0 if all(map(verdict.can_use, medians)) else 4)
