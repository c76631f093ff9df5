"""Searches and sweeps, with real load."""

import asyncio
import csv
import json
from pathlib import Path

import pytest

from orchestrator.capacity.lock import locked
from orchestrator.capacity.search import search
from orchestrator.capacity.sweep import points_of, sweep
from orchestrator.errors import InputError
from orchestrator.reports.series import publish_series
from orchestrator.scenario.read import build, read_settings
from orchestrator.storage import Folder
from scripts.benchmarks.referee import referee
from tests.support.programs import FINE, TOKENSTORM, cli, program, started, wait_for

SMALL = ["dataset.input_tokens=16", "dataset.output_tokens=5", "tokenizer.mode=none"]


def settings(url, *more):
    return read_settings(None, [f"target.url={url}", *SMALL, *more])


def rows(path):
    with (path / "sweep.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_search_finds_the_referees_known_capacity(rig, tmp_path):
    program("cc")
    keys = ["load.arrivals=constant", "load.duration=2.5", "slo.ttft_ms=400", "slo.attainment=0.95"]
    folder = Folder.at(str(tmp_path / "search"))
    with referee(tmp_path, ttft_ms=200, itl_ms=10, slots=12) as server:  # 12 / 0.24 s
        found = search(rig, build(settings(server.url, *keys)), folder)
        assert search(rig, build(settings(server.url, *keys)), folder) == found
    assert found["capacity"] == pytest.approx(50, rel=0.05)
    assert found["capacity"] <= found["low"] < found["high"]
    assert f"Capacity: {found['capacity']:g} requests/s" in found["answer"]
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("search/*/summary.json")]
    assert len(summaries) == found["points"]  # the second search ran nothing
    assert sum(summary["validity"]["valid"] for summary in summaries) <= 12


def test_a_hopeless_point_is_ended_early(rig, serve, tmp_path):
    server = serve(lambda _: asyncio.sleep(600))
    keys = ["target.check=false", "slo.ttft_ms=200", "search.min=50", "load.duration=60"]
    found = search(rig, build(settings(server.url, *keys)), Folder.at(str(tmp_path)))
    assert (found["capacity"], found["high"]) == (None, 50)
    assert len(server.load) < 600  # of 3,000


def test_a_point_that_our_clients_limit_is_never_the_capacity(rig, serve, tmp_path):
    """No client sends 30,000 requests in a second, so this one falls behind."""
    program("cc")
    keys = ["slo.ttft_ms=60000", "search.min=30000", "load.duration=0.2", "dataset.output_tokens=1"]
    with referee(tmp_path, ttft_ms=1) as server:
        found = search(rig, build(settings(server.url, *keys)), Folder.at(str(tmp_path / "search")))
    assert (found["capacity"], found["high"], found["limited_by"], found["exit_code"]) == (
        None,
        None,
        "clients",
        4,
    )


def test_a_sweep_reuses_its_clients_and_outlives_a_failed_point(rig, serve, tmp_path):
    server, folder = serve(), Folder.at(str(tmp_path))
    variants = 'sweep.variants={"=down": {target.url: "127.0.0.1:1"}, up: {}}'
    sweep(
        rig,
        settings(
            server.url,
            variants,
            "sweep.grid.load.rate=[20,40]",
            "sweep.repeats=2",
            "load.requests=3",
        ),
        folder,
    )
    assert publish_series(folder)[1] == 5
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


def test_servers_restart_only_when_their_keys_change(rig, tmp_path):
    grid = "sweep.grid={load.concurrency: [1, 2], serve.args: [[--max-batch, 1], [--max-batch, 2]]}"
    sweep(
        rig,
        read_settings(None, ["serve.engine=simulator", *SMALL, grid, "load.requests=2"]),
        Folder.at(str(tmp_path)),
    )
    urls = [
        json.loads(path.read_text())["servers"][0]["url"]
        for path in sorted(tmp_path.glob("*/manifest.json"))
    ]
    assert urls[0] == urls[1] != urls[2] == urls[3]


def test_a_search_at_each_point_of_a_sweep(rig, serve, tmp_path):
    server = serve(lambda exchange: exchange.stream(first_s=0.2))
    keys = [
        "sweep.search=true",
        "sweep.grid.seed=[1,2]",
        "search={over: concurrency, max: 1}",
        "load.requests=2",
    ]
    sweep(
        rig,
        settings(server.url, *keys, "slo={ttft_ms: 60000, attainment: 0.3}"),
        Folder.at(str(tmp_path)),
    )
    publish_series(Folder.at(str(tmp_path)))
    assert [(float(row["capacity"]), row["limited_by"]) for row in rows(tmp_path)] == [
        (1, "search.max")
    ] * 2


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
        overlapping = cli(*arguments)
    assert (overlapping.returncode, "another tokenstorm is writing" in overlapping.stderr) == (
        2,
        True,
    )
    first = json.loads((home / "001-rate-10/summary.json").read_text())

    changed = cli(*arguments, "dataset.output_tokens=6")
    assert (changed.returncode, "dataset.output_tokens was 5, and is 6" in changed.stderr) == (
        2,
        True,
    )
    assert cli(*arguments).returncode in FINE
    assert [row["dir"] for row in rows(home)] == ["001-rate-10", "002-rate-11-try2", "003-rate-12"]
    assert json.loads((home / "001-rate-10/summary.json").read_text()) == first
    assert len({exchange.id.partition("-")[0] for exchange in server.load}) == 4


def test_a_lease_keeps_others_out_until_it_expires(tmp_path):
    from pyarrow import fs

    store = Folder("store", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "")
    with locked(store), pytest.raises(InputError, match="another tokenstorm"), locked(store):
        pass
    store.write_json(".lock", {"owner": "killed long ago", "at_s": 0})
    with locked(store):
        assert store.read_json(".lock")["owner"] != "killed long ago"
    assert not Path(tmp_path, ".lock").exists()


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ("{load.rat: [1]}", "Did you mean load.rate"),
        ("{load.rate: [1, -1]}", "point rate--1"),
        ("{load.rate: 5}", "must be a list"),
        ("{}", "nothing to sweep"),
    ],
)
def test_every_point_is_checked_before_any_is_run(grid, message):
    with pytest.raises(InputError, match=message):
        points_of(settings("host", f"sweep.grid={grid}"))
