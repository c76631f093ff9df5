"""What a release wrote opens, rebuilds, resumes and compares in every later one."""

import json
import shutil
import zlib

import pyarrow as pa
import pytest

import tokenstorm
from orchestrator.errors import InputError
from orchestrator.reports.publish import publish
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.store.shards import read_shard
from orchestrator.store.summary import read_summary
from tests.store.test_sources import FIGURES, FORMATS, HARM, figures, six
from tests.support.folders import as_json, codes, record, summary_of
from workers.model import record as records


def within(old, new):
    """Later releases may add fields, at any depth."""
    if isinstance(old, dict):
        return all(name in new and within(value, new[name]) for name, value in old.items())
    return old == new


@pytest.mark.parametrize("fixture", FORMATS, ids=lambda path: path.name)
def test_a_run_folder_of_every_format_opens_whole(fixture, tmp_path):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    kept, opened = json.loads((tmp_path / "summary.json").read_text()), tokenstorm.load(tmp_path)
    records = opened.records
    assert (opened.exit_code, within(kept, opened.summary)) == (0, True)
    for derived in ("summary.json", "requests.parquet"):
        (tmp_path / derived).unlink()
    rebuilt = tokenstorm.load(tmp_path)
    for part in (*FIGURES, "validity"):
        assert within(kept[part], json.loads(json.dumps(rebuilt.summary[part])))
    for name in ("attainment", "result", "goodput_per_s", "misses"):
        assert rebuilt.summary["slo"][name] == kept["slo"][name]
    assert rebuilt.records[records.columns].to_json() == records.to_json()


@pytest.mark.parametrize("harm", HARM)
def test_a_folder_of_format_1_loses_nothing_either(harm, tmp_path):
    shutil.copytree(FORMATS[0], tmp_path, dirs_exist_ok=True)
    before = tokenstorm.load(tmp_path)
    records = before.records
    HARM[harm][0](next((tmp_path / "shards").iterdir()))
    (tmp_path / "telemetry.parquet").unlink()
    after = publish(Folder.at(str(tmp_path)))
    assert all(map(within, figures(before.summary), figures(as_json(after))))
    assert tokenstorm.load(tmp_path).records[records.columns].to_json() == records.to_json()


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="upgrade"):
        summary_of(tmp_path, [], format_version=99)


def edited(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


def test_a_key_that_was_added_since_takes_its_default(tmp_path):
    before = publish(folder := six(tmp_path))
    edited(tmp_path / "manifest.json", lambda fields: fields["scenario"]["load"].pop("retries"))
    edited(tmp_path / "manifest.json", lambda fields: fields["scenario"].pop("telemetry"))
    assert read_manifest(folder).scenario.load.retries == 0
    assert publish(folder) == before


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("column", ["canary", "trace_id", "cached_tokens", "merged_chunk"])
def test_a_column_that_was_added_since_is_null(column, finished, monkeypatch):
    batch = records.to_batch([record([1, 2])])
    older = batch.drop_columns(column)
    with monkeypatch.context() as patch:
        patch.setattr(records, "SCHEMA", older.schema)
        patch.setattr(records, "SHARD_HEADER", header := older.schema.serialize().to_pybytes())
        data = header + records.encode(older)
    table, whole = read_shard(data, zlib.crc32(data) if finished else None, checked=True)
    assert (table, whole) == (pa.Table.from_batches([batch]), True)


@pytest.mark.parametrize("fixture", FORMATS[:2], ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("detail", "code"),
    [
        ("search.budget was spent", "out_of_time"),
        ("12 requests had already missed, so it could not pass", "clearly_failed"),
    ],
)
def test_the_sentence_that_ended_a_point_becomes_a_code(fixture, detail, code, tmp_path):
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    for name in ("manifest.json", "summary.json"):
        edited(
            tmp_path / name, lambda fields: fields.update(state="cut_short", state_detail=detail)
        )
    folder = Folder.at(str(tmp_path))
    assert read_summary(folder).stop_reason == publish(folder).stop_reason == code


def test_what_a_manifest_of_format_1_said_is_kept(tmp_path):
    def change(manifest):
        manifest["warnings"] = ["The probe failed."]
        manifest["clients"][0]["starved_ns"] = 10**9

    shutil.copytree(FORMATS[0], tmp_path, dirs_exist_ok=True)
    edited(tmp_path / "manifest.json", change)
    assert codes(publish(Folder.at(str(tmp_path)))) == {"setup", "driver_too_slow"}
