"""Searches and sweeps, with real load."""

import csv
import json

import pytest

from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.run.resources import Resources
from orchestrator.runners import _await_empty_queues, runner_of
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.lock import locked
from orchestrator.study.search import search
from orchestrator.study.sweep import sweep
from scripts.benchmarks.referee import referee
from tests.support.programs import TOKENSTORM, cli, expect_exit, program, started, wait_for

SMALL = ["dataset.input_tokens=16", "dataset.output_tokens=5", "tokenizer.mode=none"]


def settings(url, *more):
    return read_settings(None, [f"target.url={url}", *SMALL, *more])


def rows(path):
    with (path / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_a_healthy_server_is_kept_however_short_the_drain(serve, monkeypatch):
    server, probes_at_stops = serve(), []
    resources = Resources()
    monkeypatch.setattr(resources, "stop_servers", lambda: probes_at_stops.append(len(server.seen)))
    monkeypatch.setattr("orchestrator.runners.sleep", lambda _: None)
    _await_empty_queues(resources, build(settings(server.url, "load.drain=0.000001")))
    assert len(server.seen) >= 2
    assert probes_at_stops == [0]  # a target.url stops any earlier servers, before the wait


@pytest.mark.slow
def test_a_frozen_server_of_ours_is_replaced_before_the_next_point(
    resources, tmp_path, monkeypatch
):
    def freeze(_, counters):
        if counters.ok:
            resources.servers.signal(0, "SIGSTOP")

    monkeypatch.setattr("orchestrator.run.world._LEAST_IDLE_WAIT_S", 1)
    keys = "serve.engine=simulator", *SMALL, "load={concurrency: 1, duration: 3, drain: 1}"
    scenario, runner = build(read_settings(None, keys)), runner_of(resources)
    first = runner.run(scenario, Folder.at(str(tmp_path / "1")), freeze)
    frozen = resources.servers
    second = runner.run(scenario, Folder.at(str(tmp_path / "2")), None)
    assert (first.requests.unfinished, second.requests.ok > 0) == (1, True)
    assert resources.servers is not frozen


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_repeats_no_finished_point(serve, tmp_path):
    async def handler(exchange):
        """Each point is one slow request. The second point's first try never gets its answer."""
        if "probe" in exchange.id:
            return await exchange.stream()
        return await exchange.stream(1, 600 if len(server.load) == 2 else 1)

    def kill_and_resume():
        server.seen.clear()
        with started([*TOKENSTORM, *arguments]) as process:
            wait_for(lambda: len(server.load) == 2)
            process.suspend()
            (home,) = runs.iterdir()
            with (
                pytest.raises(InputError, match="another tokenstorm is writing"),
                locked(Folder.at(str(home))),
            ):
                pass
        first = (home / "001-seed-1/summary.json").read_text()
        done = cli(*arguments)
        assert [row["dir"] for row in rows(home)] == ["001-seed-1", "002-seed-2-try2", "003-seed-3"]
        assert (home / "001-seed-1/summary.json").read_text() == first
        assert len(server.load) == 4
        return done

    server, runs = serve(handler), tmp_path / "runs"
    arguments = ["sweep", f"target.url={server.url}", *SMALL, "sweep.grid.seed=[1,2,3]"]
    arguments += ["load.requests=1", f"output.dir={runs}/{{date}}"]
    expect_exit(0, kill_and_resume, runs)
