"""Searches and sweeps, with real load."""

import asyncio
import csv
import json

import pytest

from orchestrator.api import runner_of
from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.lock import locked
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from scripts.benchmarks.referee import referee
from tests.support.programs import TOKENSTORM, cli, fine, program, started, wait_for

SMALL = ["dataset.input_tokens=16", "dataset.output_tokens=5", "tokenizer.mode=none"]


def settings(url, *more):
    return read_settings(None, [f"target.url={url}", *SMALL, *more])


def rows(path):
    with (path / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_hopeless_point_is_ended_early(resources, serve, tmp_path):
    server = serve(lambda _: asyncio.sleep(600))
    keys = ["target.check=false", "slo.ttft_ms=200", "search.min=50", "load.duration=60"]
    found = search(
        runner_of(resources), build(settings(server.url, *keys)), Folder.at(str(tmp_path))
    )
    assert (found.capacity, found.high) == (None, 50)
    assert len(server.load) < 600  # of 3,000


def test_a_point_that_our_clients_limit_is_never_the_capacity(resources, serve, tmp_path):
    """No client sends 30,000 requests in a second, so this one falls behind."""
    program("cc")
    keys = ["slo.ttft_ms=60000", "search.min=30000", "load.duration=0.2", "dataset.output_tokens=1"]
    with referee(tmp_path, ttft_ms=1) as server:
        found = search(
            runner_of(resources),
            build(settings(server.url, *keys)),
            Folder.at(str(tmp_path / "search")),
        )
    assert (found.capacity, found.high, found.limited_by, found.exit_code) == (
        None,
        None,
        "clients",
        4,
    )


def test_a_sweep_reuses_its_clients_and_outlives_a_failed_point(resources, serve, tmp_path):
    server, folder = serve(), Folder.at(str(tmp_path))
    variants = 'sweep.variants={"=down": {target.url: "127.0.0.1:1"}, up: {}}'
    sweep(
        runner_of(resources),
        settings(
            server.url,
            variants,
            "sweep.grid.load.rate=[20,40]",
            "sweep.repeats=2",
            "load.requests=3",
        ),
        folder,
    )
    assert publish_series(folder).exit_code == 5
    assert [
        (row["variant"], row["load.rate"], row["repeat"], row["ok"]) for row in rows(tmp_path)
    ] == [
        (variant, rate, repeat, ok)
        for variant, ok in (("'=down", ""), ("up", "3"))
        for rate in ("20", "40")
        for repeat in "12"
    ]
    assert len({exchange.prompt for exchange in server.load}) == 12
    assert (
        len(
            {
                json.loads(path.read_text())["clients"][0]["pid"]
                for path in tmp_path.glob("*/manifest.json")
            }
        )
        == 1
    )


def test_servers_restart_only_when_their_keys_change(resources, tmp_path):
    grid = "sweep.grid={load.concurrency: [1, 2], serve.args: [[--max-batch, 1], [--max-batch, 2]]}"
    sweep(
        runner_of(resources),
        read_settings(None, ["serve.engine=simulator", *SMALL, grid, "load.requests=2"]),
        Folder.at(str(tmp_path)),
    )
    urls = [
        json.loads(path.read_text())["servers"][0]["url"]
        for path in sorted(tmp_path.glob("*/manifest.json"))
    ]
    assert urls[0] == urls[1] != urls[2] == urls[3]


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_repeats_no_finished_point(serve, tmp_path):
    server = serve()
    arguments = [
        "sweep",
        f"target.url={server.url}",
        *SMALL,
        "sweep.grid.load.rate=[10,11,12]",
        "load.duration=1.5",
    ]
    arguments += [f"output.dir={tmp_path}/{{date}}"]
    with started([*TOKENSTORM, *arguments]) as process:
        home = wait_for(lambda: list(tmp_path.glob("*/002-*/shards")))[0].parents[1]
        process.suspend()
        with (
            pytest.raises(InputError, match="another tokenstorm is writing"),
            locked(Folder.at(str(home))),
        ):
            pass
    first = json.loads((home / "001-rate-10/summary.json").read_text())

    assert fine(cli(*arguments).returncode, tmp_path)
    assert [row["dir"] for row in rows(home)] == ["001-rate-10", "002-rate-11-try2", "003-rate-12"]
    assert json.loads((home / "001-rate-10/summary.json").read_text()) == first
    assert len({exchange.id.partition("-")[0] for exchange in server.load}) == 4
