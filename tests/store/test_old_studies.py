"""Sweeps and searches of every format open, rebuild, compare and resume."""

import json
import shutil

import pytest

import tokenstorm
from orchestrator.cli.main import _dispatch
from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from tests.store.test_upgrade import within
from tests.study.test_series import rows
from tests.support.programs import FIXTURES
from tests.support.virtual import runner, settings


def each(pattern):
    return pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob(pattern)))


def settings_of(path, *overrides):
    written = json.loads((FIXTURES / path.name / "series.json").read_text())["scenario"]
    return read_settings(written, overrides)


@each("s*-format-*")
def test_it_opens_rebuilds_and_compares(name, tmp_path):
    old, new = (shutil.copytree(FIXTURES / name, tmp_path / copy) for copy in "ab")
    opened, written = tokenstorm.load(old), rows(old)
    assert (opened.exit_code, len(opened.points)) == (0, len(written))
    assert len(opened.records) == sum(int(row["planned"]) for row in written)
    if opened.kind == "search":
        assert within(json.loads((old / "capacity.json").read_text()), opened.summary)

    for derived in new.glob("*/summary.json"):
        derived.unlink()
    assert _dispatch(["report", str(new)]) == 0
    assert all(
        before.items() <= after.items() for before, after in zip(written, rows(new), strict=True)
    )
    compared = tokenstorm.compare(old, new)
    assert compared.exit_code == 0
    assert [m["new"] / m["base"] for m in compared.summary["measures"]] == pytest.approx(
        [1] * max(1, len(compared.summary["measures"]))
    )


@each("sweep-format-*")
def test_a_sweep_resumes_with_the_point_that_it_lacks(name, tmp_path):
    old = shutil.copytree(FIXTURES / name, tmp_path / name)
    first, second = rows(old)
    shutil.rmtree(old / second["dir"])
    sweep(runner(), settings_of(old), folder := Folder.at(str(old)))
    assert publish_series(folder).exit_code == 0
    kept, made = rows(old)
    assert first.items() <= kept.items()
    assert (made["ok"], made["ttft_p50_ms"] == second["ttft_p50_ms"]) == (second["ok"], False)


@each("search-format-*")
def test_a_finished_search_keeps_its_answer_and_an_unfinished_one_goes_on(name, tmp_path):
    old = shutil.copytree(FIXTURES / name, tmp_path / name)
    folder, points = Folder.at(str(old)), [row["dir"] for row in rows(old)]
    found = search(runner(), build(settings_of(old, "search.demand=100")), folder)
    assert (found.capacity, found.points, found.demand.replicas) == (40, len(points), 3)

    series = json.loads((old / "series.json").read_text())
    (old / "series.json").write_text(
        json.dumps(series | {"finished": False, "points": series["points"][:1]})
    )
    for later in points[1:]:
        shutil.rmtree(old / later)
    before = (old / points[0] / "summary.json").read_bytes()
    found = search(runner(), build(settings_of(old)), folder)
    assert (found.capacity, found.exit_code, found.points > 1) == (40, 0, True)
    assert (old / points[0] / "summary.json").read_bytes() == before


def test_what_an_old_sweep_left_in_clear_is_not_shown_again_and_may_not_change(tmp_path, capsys):
    old = shutil.copytree(FIXTURES / "sweep-format-2", tmp_path / "sweep-format-2")
    assert '"PLACE": "here"' in (old / "series.json").read_text()
    assert _dispatch(["report", str(old)]) == 0
    pages = [path.read_text() for path in old.rglob("report.html")]
    assert [("PLACE" in page, "PLACE: here" in page) for page in pages] == [(True, False)] * 3
    with pytest.raises(InputError, match=r"serve\.env\.PLACE has another masked value"):
        sweep(runner(), settings_of(old, "serve.env.PLACE=there"), Folder.at(str(old)))


def test_a_resumed_sweep_may_have_a_new_credential_but_no_other_masked_value(tmp_path):
    def resume(priority, key):
        headers = f"target.headers={{X-Priority: {priority}, X-Api-Key: {key}}}"
        keys = settings(headers, "sweep.grid.load.rate=[10]", "load.requests=3")
        sweep(runner(), keys, Folder.at(str(tmp_path)))

    resume("low", "first-key")
    resume("low", "second-key")
    with pytest.raises(InputError, match=r"headers\.X-Priority has another masked value"):
        resume("high", "second-key")
