"""Run folders that have been copied, cut, tidied or written by an earlier release."""

import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import tokenstorm
from orchestrator.errors import InputError, StorageError
from orchestrator.reports.publish import publish
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import ClientEntry
from orchestrator.store.shards import read_shard
from tests.support.folders import as_json, codes, record, warned, write_run
from tests.support.programs import FIXTURES
from workers.model.record import SHARD_HEADER, encode, to_batch

FORMATS = sorted(FIXTURES.glob("format-*"))
FIGURES = ("requests", "latency_ms", "throughput", "tokens", "server")


def figures(summary):
    return [summary[part] for part in FIGURES]


def six(path):
    records = [record([1 + n, 9 + n], due_ms=n) for n in range(6)]
    return write_run(path, records, per_shard=3, records=6, clients=[ClientEntry(0, "n", 1, 6)])


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def with_another_column(shard):
    table = pa.ipc.open_stream(shard.read_bytes()).read_all()
    table = table.append_column("more", pa.array(range(len(table))))
    with pa.ipc.new_stream(shard, table.schema) as writer:
        writer.write_table(table)


def flip(shard):
    data = bytearray(shard.read_bytes())
    data[-40] ^= 1
    shard.write_bytes(data)


HARM = {
    "deleted": (lambda shard: shard.unlink(), "shard_missing"),
    "all deleted": (lambda shard: shutil.rmtree(shard.parent), "shard_missing"),
    "cut": (lambda shard: shard.write_bytes(shard.read_bytes()[:-99]), "shard_damaged"),
    "emptied": (lambda shard: shard.write_bytes(b""), "shard_damaged"),
    "flipped": (flip, "shard_damaged"),
    "rewritten": (with_another_column, "shard_damaged"),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_harmed_shard_is_named_and_the_result_stays_whole(harm, tmp_path):
    before = publish(folder := six(tmp_path))
    records = pq.read_table(tmp_path / "requests.parquet")
    HARM[harm][0](tmp_path / "shards/client-0-3.arrow")
    after = publish(folder)
    assert figures(as_json(after)) == figures(as_json(before))
    assert (after.exit_code, codes(after)) == (0, {HARM[harm][1], "records_recovered"})
    assert warned(after, "client-0-3.arrow")
    assert pq.read_table(tmp_path / "requests.parquet").sort_by("request_index") == records


@pytest.mark.parametrize("merged", [None, b"PAR1 no longer"])
def test_what_cannot_be_rebuilt_whole_is_left_as_it_is(merged, tmp_path):
    publish(folder := six(tmp_path))
    (tmp_path / "shards/client-0-3.arrow").unlink()
    parquet = tmp_path / "requests.parquet"
    parquet.write_bytes(merged) if merged else parquet.unlink()
    before = contents(tmp_path)
    with pytest.raises(StorageError, match=r"left as it is.*client-0-3\.arrow"):
        publish(folder)
    assert contents(tmp_path) == before
    for name in ("summary.json", "requests.parquet"):
        (tmp_path / name).unlink(missing_ok=True)
    summary = publish(folder)
    assert (summary.requests.ok, summary.requests.lost, summary.exit_code) == (3, 3, 4)


def test_a_damaged_merged_file_is_rebuilt_from_whole_shards(tmp_path):
    publish(folder := six(tmp_path))
    (tmp_path / "requests.parquet").write_bytes(b"PAR1")
    with pytest.raises(StorageError, match="tokenstorm report"):
        _ = tokenstorm.load(tmp_path).records
    assert (publish(folder).exit_code, len(tokenstorm.load(tmp_path).records)) == (0, 6)


def test_copied_and_foreign_shards_are_named_and_ignored(tmp_path):
    folder, shards = six(tmp_path), tmp_path / "shards"
    shutil.copy(shards / "client-0-0.arrow", shards / "client-0-0 (1).arrow")
    shutil.copy(next((FORMATS[-1] / "shards").iterdir()), shards / "other.arrow")
    summary = publish(folder)
    assert (summary.requests.planned, summary.exit_code) == (6, 0)
    told = {finding.code: finding.message.rpartition(": ")[2] for finding in summary.findings}
    assert told == {"shard_copied": "client-0-0 (1).arrow.", "shard_foreign": "other.arrow."}


def test_no_flipped_bit_or_cut_changes_a_record_even_with_no_manifest_to_go_by():
    batches = [to_batch([record([1, 2 + n], request_index=n)]) for n in range(3)]
    data, rng = SHARD_HEADER + b"".join(map(encode, batches)), random.Random(0)
    rows = pa.Table.from_batches(batches).to_pylist()
    assert pa.ipc.open_stream(data).read_all().to_pylist() == rows  # it is plain Arrow
    for _ in range(600):
        at = rng.randrange(len(data))
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        table, whole = read_shard(flipped, checked=True)
        assert all(row in rows for row in table.to_pylist())
        assert whole == (len(table) == 3)
        cut = read_shard(data[:at], checked=True)[0].to_pylist()
        assert cut == rows[: len(cut)]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda scenario: scenario.update(load=None), "scenario.load"),
        (lambda scenario: scenario["slo"].update(ttft_ms="soon"), "slo.ttft_ms"),
    ],
)
def test_a_damaged_manifest_is_named(harm, message, tmp_path):
    folder = six(tmp_path)
    manifest = folder.read_json("manifest.json")
    harm(manifest["scenario"])
    folder.write_json("manifest.json", manifest)
    with pytest.raises(InputError, match=f"manifest.json .* is damaged.*{message}"):
        publish(folder)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_store_never_gets_half_a_file(error, tmp_path):
    store = Folder("store", fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "")
    store.write("file", b"whole")
    with pytest.raises(error), store.writer("file") as file:
        file.write(b"ha")
        raise error
    assert contents(tmp_path) == {tmp_path / "file": b"whole"}
