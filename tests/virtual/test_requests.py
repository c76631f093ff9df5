"""What a file's own request fields mean for the rest of a run."""

import json

from orchestrator.virtual.world import VirtualWorld
from tests.support.folders import codes
from tests.support.virtual import run_in


def rows_with(path, **fields):
    rows = ({"messages": [{"role": "user", "content": f"row {n}"}], **fields} for n in range(40))
    path.write_text("\n".join(map(json.dumps, rows)))
    return f"dataset.path={path}"


def test_a_length_beside_a_schema_is_not_planned(tmp_path):
    rows = rows_with(tmp_path / "rows.jsonl", response_format={"type": "json_object"})
    result = run_in(VirtualWorld(), tmp_path / "run", rows, "dataset.output_tokens=9")
    assert result.records["planned_output_tokens"].isna().all()
    assert "answers_short" not in codes(result.summary)


def test_a_tiny_cap_does_not_cut_a_canary_off(tmp_path):
    rows = rows_with(tmp_path / "rows.jsonl", max_tokens=2)
    records = run_in(VirtualWorld(), tmp_path / "run", rows, "load.canaries=0.5").records
    lengths = records.groupby(records["canary"].notna())["output_tokens"].agg(set)
    assert dict(lengths) == {False: {2}, True: {32}}
