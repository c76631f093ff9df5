"""The GPU count and the price, given afterwards, give what they would have given at the start."""

import json
import shutil

import pytest

import tokenstorm
from orchestrator.cli.main import _dispatch
from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.store.folder import Folder
from tests.study.test_resuming import SEARCH, study
from tests.study.test_series import rows
from tests.support.programs import FIXTURES

PRICE = "telemetry.price_per_gpu_hour=3.6"
VARIANTS = "sweep.variants={big: {load.rate: 30}, small: null}", "load={rate: 10, requests: 20}"
BY_VARIANT = "sweep.variants.big.telemetry.gpus=8", "telemetry.gpus=2", PRICE


def published(path, *keys):
    study(path, *keys)
    publish_series(Folder.at(str(path / "out")))
    return results(path)


def results(path):
    return rows(path / "out"), [json.loads(p.read_text()) for p in path.rglob("capacity.json")]


@pytest.mark.parametrize(
    ("keys", "hardware"),
    [
        (VARIANTS, BY_VARIANT),
        ((*SEARCH, "search.demand=95", "sweep={search: true, variants: {big: {}}}"), BY_VARIANT),
    ],
)
def test_a_study_takes_them_on_resuming_and_in_report(keys, hardware, tmp_path):
    wanted = published(tmp_path / "a", *keys, *hardware)
    assert wanted[0][0]["gpus"] == "8"
    assert published(tmp_path / "b", *keys) != wanted
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    assert published(tmp_path / "b", *keys, *hardware) == wanted
    assert _dispatch(["report", str(tmp_path / "c/out"), *hardware]) == 0
    assert results(tmp_path / "c") == wanted
    assert published(tmp_path / "c", *keys) == wanted  # the folder keeps them


def test_an_old_search_takes_them(tmp_path):
    old = shutil.copytree(FIXTURES / "search-format-1", tmp_path / "old")
    assert _dispatch(["report", str(old), "telemetry.gpus=4", PRICE]) == 0
    found = tokenstorm.load(old).summary
    assert (found["capacity_per_gpu"], "Per GPU, of 4: 10 " in found["answer"]) == (10, True)
    cost = 4 * 0.001 / found["output_tokens_per_s"] * 1e6
    assert found["cost_per_million_output_tokens"] == pytest.approx(cost)


@pytest.mark.parametrize("name", ["format-1", "format-3"])
def test_a_run_takes_them_one_at_a_time_even_without_its_telemetry(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / name)
    (run / "telemetry.parquet").unlink()
    for given in ("telemetry.gpus=2", "telemetry.gpus=4", PRICE):
        _dispatch(["report", str(run), given])
    summary = tokenstorm.load(run).summary
    cost = 4 * 0.001 / summary["throughput"]["output_tokens_per_s"] * 1e6
    assert summary["gpus"]["count"] == 4
    assert summary["gpus"]["cost_per_million_output_tokens"] == pytest.approx(cost)


@pytest.mark.parametrize(
    "given", ["telemetry.gpus=0", "telemetry.interval=1", "sweep.variants.no.telemetry.gpus=1"]
)
def test_other_keys_and_bad_values_change_nothing(given, tmp_path):
    old = shutil.copytree(FIXTURES / "sweep-format-2", tmp_path / "old")
    before = (old / "series.json").read_bytes()
    with pytest.raises(InputError, match=given.partition("=")[0]):
        _dispatch(["report", str(old), PRICE, given])
    assert (old / "series.json").read_bytes() == before
