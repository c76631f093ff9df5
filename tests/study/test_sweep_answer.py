"""What a sweep says of its points, and which it names best."""

import pytest

from orchestrator.console import number
from orchestrator.reports.series import publish_series
from orchestrator.store.folder import Folder
from orchestrator.virtual.world import VirtualWorld
from tests.application.test_answers import JSON
from tests.judge.test_verdict import swept
from tests.study.test_resuming import study
from tests.study.test_series import rows
from tests.support.virtual import even, runner
from tests.support.virtual_server import Scripted


def report_of(path, script, *keys):
    study(path, *keys, using=runner(VirtualWorld(Scripted(script).new_service)))
    return publish_series(Folder.at(str(path / "out")))


def test_a_points_warnings_reach_the_text_the_page_and_the_csv(tmp_path):
    keys = "sweep.grid.dataset.output_tokens=[8,512]", "load.requests=5"
    text = report_of(tmp_path, lambda request: request.stream(8), *keys).text
    whole, short = (line for line in text.splitlines() if line.startswith("output_tokens"))
    assert (whole.endswith(" ok"), short.endswith(" warned of answers_short")) == (True, True)
    told = "answers_short at output_tokens 512: 5 of 5 answers came out shorter than asked"
    assert (told in text, told in (tmp_path / "out/report.html").read_text()) == (True, True)
    assert ["answers_short" in row["findings"] for row in rows(tmp_path / "out")] == [False, True]


def test_the_headline_of_a_sweep_of_searches_has_its_winners_warnings(tmp_path):
    keys = "sweep={search: true, grid: {seed: [1]}}", "search={min: 9, max: 9}", "load.duration=1"
    headline = report_of(tmp_path, lambda request: request.stream(2), *keys).page.answers[0]
    assert (headline.tone, "answers_short" in headline.text) == ("unsure", True)


def test_the_points_of_a_swept_header_stay_apart_and_show_its_values(tmp_path):
    def script(request):
        return request.stream(
            first_ms={"low": 388, "high": 28}[request.headers["x-priority"]], gap_ms=4
        )

    keys = "sweep.grid.target.headers.X-Priority=[low,high]", "load.requests=5"
    text = report_of(tmp_path, script, *keys).text
    assert "The most output was 100 tokens/s, at X-Priority high." in text
    assert [row["target.headers.X-Priority"] for row in rows(tmp_path / "out")] == ["low", "high"]


GARBLED = {"count": 900, "canaries": 1}


def test_a_layout_that_garbles_under_load_does_not_win_at_a_lower_one(tmp_path):
    grid = "sweep.grid={serve.replicas: [1, 2], load.rate: [1, 2]}"
    points = [{"count": 500}, GARBLED, {"count": 100}, {"count": 200}]
    assert swept(tmp_path, points, grid=grid)[1] == [False, False, False, True]


def test_the_only_layout_is_named_with_its_wrong_answers(tmp_path):
    text, best = swept(tmp_path, [{"count": 500}, GARBLED], grid="sweep.grid.load.rate=[1,2]")
    assert (best, "The same server gave WRONG ANSWERS at rate 2" in text) == ([True, False], True)


def test_a_sweep_of_embeddings_names_its_requests_and_no_output(tmp_path):
    study(tmp_path, "target.api=embeddings", "sweep.grid.load.concurrency=[1,2]", "load.duration=2")
    answer = publish_series(Folder.at(str(tmp_path / "out"))).page.answers[0].text
    per_s = number(float(rows(tmp_path / "out")[1]["requests_per_s"]))
    assert answer.startswith(f"The highest throughput was {per_s} requests/s, at concurrency 2.")


@pytest.mark.parametrize(
    ("requests", "spoil_from", "told"),
    [(16, 2, "cannot tell whether"), (100, 2, "rises with load"), (100, 0, "shows no rise")],
)
def test_whether_bad_answers_rise_with_load_takes_evidence(tmp_path, requests, spoil_from, told):
    keys = even(20, spoil=0.3, spoil_from=spoil_from), *JSON, f"load.requests={requests}"
    study(tmp_path, *keys, "sweep.grid.load.concurrency=[1,4]")
    text = publish_series(Folder.at(str(tmp_path / "out"))).text
    (line,) = (line for line in text.splitlines() if "share of bad answers" in line)
    assert told in line
