"""No figure may depend on which workers made it, or on which of them were lost on the way."""

import shutil
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import console
from orchestrator.errors import StorageError
from orchestrator.reducer import spread
from orchestrator.reducer.reduce import reduce_run
from orchestrator.store.folder import Folder
from orchestrator.store.sources import write_requests
from tests.support.folders import codes
from tests.support.pools import Elsewhere, divide_finely, pool_of, varied_run
from tests.support.programs import FIXTURES, wait_for


@pytest.fixture(autouse=True)
def finely(monkeypatch):
    divide_finely(monkeypatch)


def summary(folder, *workers, blind=0):
    return reduce_run(folder, pool=pool_of(*workers, blind=blind))[1]


@settings(max_examples=5)
@given(
    seed=st.integers(0, 1000),
    per_shard=st.integers(5, 60),
    turns=st.integers(2, 5).flatmap(lambda workers: st.permutations(range(workers))),
    blind=st.integers(0, 2),
    holders=st.integers(1, 5),
)
def test_the_summary_is_the_same_however_the_shards_are_split_among_workers(
    tmp_path_factory, seed, per_shard, turns, blind, holders
):
    folder = varied_run(tmp_path_factory.mktemp("run"), seed, per_shard)
    pool = pool_of(*(Elsewhere() for _ in turns), blind=blind)
    pool.members = [pool.members[turn] for turn in turns]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spread, "MOST_HOLDERS", holders)
        assert reduce_run(folder, pool=pool)[1] == summary(folder)
    assert len(pool.members) == len(turns)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        divide_finely(patch)
        return (folder := varied_run(tmp_path_factory.mktemp("run"))), summary(folder)


@pytest.mark.parametrize(
    "deaths",
    [
        [("digest", 2), None, None],
        [None, ("during", 1), ("drop_pieces", 1)],
        [("join", 2), ("meet", 2), None],
        [("apply", 8), ("apply", 150), None],  # amid percentiles, whose values must be made again
        [("apply", 40), ("digest", 5), ("apply", 90)],  # the driver is left to finish alone
    ],
    ids=str,
)
def test_what_a_lost_worker_held_is_made_again(known, deaths, capsys):
    folder, expected = known
    workers = [Elsewhere(dies_at) for dies_at in deaths]
    assert summary(folder, *workers) == expected
    assert [each.worker is None for each in workers] == [each is not None for each in deaths]
    assert capsys.readouterr().err.count("its work goes to") == sum(map(bool, deaths))


class Stale(Elsewhere):
    """Its node sees other bytes than the driver does, or none."""

    def __init__(self, view):
        super().__init__()
        self._view = view

    def call(self, method, *arguments):
        if method == "digest" and arguments[1].folder:
            task, shards, *rest = arguments
            arguments = task, replace(shards, folder=self._view), *rest
        return super().call(method, *arguments)


def test_a_node_with_a_stale_view_of_the_folder_is_sent_the_drivers(known, tmp_path):
    folder, expected = known
    for shard in shutil.copytree(folder.file("shards"), tmp_path / "cut").iterdir():
        shard.write_bytes(shard.read_bytes()[:-100])
    views = (Folder.at(str(tmp_path / name)) for name in ("cut", "absent"))
    pool = pool_of(*map(Stale, views))
    assert reduce_run(folder, pool=pool)[1] == expected
    assert len(pool.members) == 2


def test_copied_damaged_and_missing_shards_count_as_they_do_in_one_process(tmp_path):
    folder = varied_run(tmp_path)
    run, whole = reduce_run(folder)
    write_requests(folder, run.manifest)
    copied, damaged, missing, *_ = sorted(tmp_path.glob("shards/*"))
    shutil.copy(copied, copied.with_stem("a copy"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    missing.unlink()
    found = summary(folder, Elsewhere(("apply", 20)), Elsewhere())
    assert found == summary(folder)
    assert (found.requests, found.latency_ms.itl) == (whole.requests, whole.latency_ms.itl)
    assert codes(found) >= {"shard_copied", "shard_damaged", "shard_missing", "records_recovered"}


def test_a_shard_that_changes_before_it_is_read_again_is_an_error(tmp_path):
    class Tidying(Elsewhere):
        def kill(self):
            super().kill()
            for shard in tmp_path.glob("shards/*"):
                shard.write_bytes(b"")

    with pytest.raises(StorageError, match="changed while they were read"):
        summary(varied_run(tmp_path), Tidying(("apply", 1)), Elsewhere())
    assert not (tmp_path / "summary.json").exists()


def test_the_oldest_format_is_reduced_by_workers_too(tmp_path):
    folder = Folder.at(str(shutil.copytree(FIXTURES / "format-1", tmp_path / "run")))
    assert summary(folder, Elsewhere(("apply", 20)), Elsewhere()) == summary(folder)


def test_a_long_reduction_says_how_far_it_has_got(known, monkeypatch, capfd):
    def progress(reached):
        console.progress(reached)
        if reached == "read 160 of 160 records":
            wait_for(lambda: f"Working out the results: {reached}..." in capfd.readouterr().err)
            told.append(reached)

    told = []
    monkeypatch.setattr(console, "_REMIND_S", 0)
    monkeypatch.setattr(console, "_FIRST_WORD_S", 0)
    monkeypatch.setattr(spread, "progress", progress)
    assert (summary(known[0]), len(told)) == (known[1], 1)
