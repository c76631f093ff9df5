"""Each kind of report.html, in a real browser with no network."""

import os
import re
import subprocess

import numpy as np
import pytest

from orchestrator.capacity.compare import compare
from orchestrator.capacity.outcomes import read_history
from orchestrator.capacity.series import Point, Series
from orchestrator.reports.comparison import comparison_page
from orchestrator.reports.history import history_report
from orchestrator.reports.page import write_page
from orchestrator.reports.series import answer, publish_series
from orchestrator.run.manifest import DatasetEntry, read_manifest
from orchestrator.storage import Folder
from tests.support.folders import START_NS, record, summary_of
from tests.support.programs import program

HOSTILE = (
    "</script><img id=owned src=x "
    "onerror=\"console.error('owned')\"><a href='http://x.invalid'>a</a>"
)


def browse(folder, tmp_path):
    """The page once its scripts have run, and what they wrote to the console."""
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    )
    flags += "--disable-component-update --disable-sync --enable-logging=stderr --dump-dom"
    command = [
        program("chromium"),
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/browser",
    ]
    if os.geteuid() == 0:
        command = ["unshare", "--net", *command, "--no-sandbox"]
    done = subprocess.run(
        [*command, f"file://{folder}/report.html"],
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    body = re.sub(r"<script.*?</script>", "", done.stdout, flags=re.S)
    return body, [
        line for line in done.stderr.splitlines() if ":CONSOLE" in line and "chrome://" not in line
    ]


def check(folder, tmp_path, charts):
    body, console = browse(folder, tmp_path)
    assert console == []
    places = body.split('<div class="chart')[2:] if charts else []
    drawn = [place for place in places if re.search(r'class="(js-line|point)"', place)]
    assert len(drawn) == body.count('class="chart"') + body.count('class="chart ') == charts
    assert "<img" not in re.sub(r'"[^"]*"', "", body)
    assert not re.search(r"<a [^>]*x\.invalid", body)
    return body


def a_run(path, slower=1, hours=0, ok=300):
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
        path, records, *settings, datasets=datasets, start_ns=START_NS + hours * 3600 * 10**9
    )


def test_a_run(tmp_path):
    a_run(tmp_path / "run")
    body = check(tmp_path / "run", tmp_path, charts=6)
    assert (
        body.index("Can the measurement be trusted?")
        < body.index("SLO met:")
        < body.index("Latency, ms")
    )
    assert "&lt;/script&gt;&lt;img id=owned" in body
    assert "tokenstorm run slo.ttft_ms=200" in body


def test_a_failed_run_and_an_empty_one(tmp_path):
    a_run(tmp_path / "failed", ok=0)
    assert "No request succeeded" in check(tmp_path / "failed", tmp_path, charts=1)
    summary_of(tmp_path / "empty", [], state="running")
    assert "The run is incomplete" in check(tmp_path / "empty", tmp_path, charts=0)


@pytest.mark.parametrize("kind", ["sweep", "search"])
def test_a_series(kind, tmp_path):
    folder, points = Folder.at(str(tmp_path / kind)), []
    for rate in (1, 2, 3):
        a_run(tmp_path / kind / str(rate), slower=rate)
        points.append(
            Point(str(rate), {"variant": HOSTILE, "load.rate": rate}, dir=str(rate), exit_code=0)
        )
    scenario = read_manifest(folder / "1").scenario
    folder.write_json(
        "series.json",
        Series(kind=kind, scenario=scenario, start_ns=START_NS, finished=True, points=points),
    )
    if kind == "search":
        found = {
            "over": "rate",
            "capacity": 2,
            "low": 2,
            "high": 3,
            "limited_by": "ttft_ms",
            "limits": {"ttft_ms": 200},
        }
        found |= {
            "attainment": 0.9,
            "output_tokens_per_s": 12,
            "gpus": 8,
            "capacity_per_gpu": 0.25,
            "exit_code": 0,
        }
        folder.write_json("capacity.json", found | {"answer": answer(found)})
    publish_series(folder)
    body = check(folder.path, tmp_path, charts=3)
    assert ('href="./2/report.html"' in body, ">knee<" in body, ">SLO<" in body) == (
        True,
        True,
        True,
    )
    assert ("Capacity: 2 requests/s" in body) == (kind == "search")


def test_a_history_and_a_comparison(tmp_path):
    folder = Folder.at(str(tmp_path / "nights"))
    for number in range(4):
        a_run(tmp_path / f"nights/{number}", slower=1 + (number == 3), hours=24 * number)
    history = read_history(folder)
    write_page(folder, history_report(folder, history, 7, 0.05)[1])
    assert "WORSE" in check(folder.path, tmp_path, charts=4)
    write_page(folder / "comparison", comparison_page(compare(history[:1], history[3], 0.05)))
    assert "REGRESSION" in check(f"{folder.path}/comparison", tmp_path, charts=1)
