"""Each kind of report.html, in a real browser with no network."""

import numpy as np
import pytest

from orchestrator.gate.compare import compare
from orchestrator.gate.levels import Rules
from orchestrator.gate.outcomes import read_history
from orchestrator.reports.comparison import comparison_page
from orchestrator.reports.history import history_report
from orchestrator.reports.page import write_page
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import DatasetEntry, read_manifest
from orchestrator.study.search import search
from orchestrator.study.series import Point, Series
from tests.support.bench import queue_bench
from tests.support.browser import check
from tests.support.folders import START_NS, record, summary_of

HOSTILE = (
    "</script><img id=owned src=x "
    "onerror=\"console.error('owned')\"><a href='http://x.invalid'>a</a>"
)


def a_run(path, slower=1, hours=0, ok=300, state="complete"):
    rng = np.random.default_rng(hours)
    records = [
        record(slower * rng.gamma(9, 5, 6).cumsum(), 3.6e6 * hours + 30 * n, dataset=HOSTILE)
        for n in range(ok)
    ]
    records += [
        record([], 3.6e6 * hours, end_ms=5, status="http_error", http_status=500, error=HOSTILE)
    ]
    datasets = [DatasetEntry(HOSTILE, "file", HOSTILE, 1, False, None)]
    settings = ["slo.ttft_ms=200", "slo.attainment=0.9", f"output.labels.a={HOSTILE}"]
    summary_of(
        path,
        records,
        *settings,
        datasets=datasets,
        state=state,
        start_ns=START_NS + hours * 3600 * 10**9,
    )


def test_a_run(tmp_path):
    a_run(tmp_path / "run")
    body = check(tmp_path / "run", tmp_path, charts=7)
    assert (
        body.index("Can the measurement be trusted?")
        < body.index("SLO met:")
        < body.index("Where the time went")
        < body.index("Latency, ms")
    )
    assert "&lt;/script&gt;&lt;img id=owned" in body
    assert "tokenstorm run slo.ttft_ms=200" in body


@pytest.mark.slow
def test_a_failed_run_and_an_empty_one(tmp_path):
    a_run(tmp_path / "failed", ok=0)
    assert "No request succeeded" in check(tmp_path / "failed", tmp_path, charts=2)
    summary_of(tmp_path / "empty", [], state="running")
    assert "The run is incomplete" in check(tmp_path / "empty", tmp_path, charts=0)


@pytest.mark.slow
def test_a_sweep_draws_every_point_and_its_points_share_one_plotly(tmp_path):
    folder, points = Folder.at(str(tmp_path / "sweep")), []
    folder.write("series.json", b"{}")
    for rate, code in ((1, 0), (2, 3), (3, 4)):
        a_run(
            tmp_path / "sweep" / str(rate),
            slower=rate,
            state="running" if code == 4 else "complete",
        )
        settings = {"variant": HOSTILE, "load.rate": rate}
        points.append(Point(str(rate), settings, dir=str(rate), exit_code=code))
    scenario = read_manifest(folder / "1").scenario
    scenario.slo.tpot_ms = 100
    series = Series(
        kind="sweep", scenario=scenario, start_ns=START_NS, finished=True, points=points
    )
    folder.write_json("series.json", series)
    publish_series(folder)
    body = check(folder.path, tmp_path, charts=3)
    wanted = ['href="./2/report.html"', ">Pareto front<", ">SLO: TPOT", ">3/s<", ">in doubt<"]
    assert [text for text in wanted if text not in body] == []
    assert (tmp_path / "sweep/2/report.html").stat().st_size < 300_000
    check(tmp_path / "sweep/2", tmp_path, charts=7)


@pytest.mark.slow
def test_a_search(tmp_path):
    scenario = build(read_settings(None, ["slo.ttft_ms=1000", "search.budget=2m"]))
    found = search(queue_bench(10, 0.48, 0.5), scenario, folder := Folder.at(f"{tmp_path}/search"))
    publish_series(folder)
    body = check(folder.path, tmp_path, charts=3)
    assert body.index("The limit itself is about") < body.index(f">estimate {found.estimate:.1f}<")


@pytest.mark.slow
def test_a_history_and_a_comparison(tmp_path):
    folder = Folder.at(str(tmp_path / "nights"))
    for number in range(4):
        a_run(tmp_path / f"nights/{number}", slower=1 + (number == 3), hours=24 * number)
    history = read_history(folder)
    write_page(folder, history_report(folder, history, Rules())[1])
    assert "WORSE" in check(folder.path, tmp_path, charts=4)
    write_page(folder / "comparison", comparison_page(compare(history[:1], history[3], 0.05)))
    assert "REGRESSION" in check(f"{folder.path}/comparison", tmp_path, charts=1)
