"""Everything that is known about earlier formats. Each file is upgraded as it is read.

No file is changed on disk. A key, a field or a column that was added since a file was written needs
nothing here: it reads as its default, or as null. A step is needed only where a name or a meaning
changed. `format_version` keeps saying which release wrote the file.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.errors import InputError, StorageError
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import hidden_digests, masked_setting
from orchestrator.store.folder import Folder
from workers.model.record import FAILURES, SCHEMA, Record
from workers.model.target import MASK, Json

FORMAT_VERSION = 3
T = TypeVar("T")
Step = Callable[[Json, Folder], None]  # changes a file's fields to those of the next format

_REQUIRED_COLUMNS = set(Record.__struct_fields__[: -len(Record.__struct_defaults__)])
# Defaults that were recorded whether or not the key was set: the first by format 1 only.
_RECORDED_UNSET = {"block_tokens": 512, "api_key_env": "OPENAI_API_KEY", "drain": 60.0}
_RECORDED_UNSET |= {"too_long": "skip"}
_SLO_REASONS_2 = {
    "the run is too short to tell": "too_short",
    "the queue was still growing": "queue_grew",
    "most answers came in one piece, with no time between tokens to judge": "in_one_piece",
    "our own delay decides it": "our_delay",
    "the run did not finish": "unfinished_run",
    "no request was judged": "no_requests",
}


def read_upgraded(folder: Folder, name: str, shape: type[T]) -> T:
    fields = folder.read_json(name, dict)
    try:
        if (version := fields.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {version}; upgrade tokenstorm to read it."
            )
        for step in _STEPS.get(name, ())[version - 1 :]:
            step(fields, folder)
        return msgspec.convert(fields, shape, str_keys=True)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{name} in {folder} is damaged: {error}.") from None


def upgraded_records(table: pa.Table) -> pa.Table:
    """With exactly today's columns. Raises `KeyError` if the table does not hold records."""
    for name in set(SCHEMA.names) - set(table.schema.names) - _REQUIRED_COLUMNS:
        table = table.append_column(name, pa.nulls(len(table), SCHEMA.field(name).type))
    return table.select(SCHEMA.names).cast(SCHEMA)


def is_same_setting(name: str, old: Any, new: Any) -> bool:
    return bool(
        old == new or (name in _RECORDED_UNSET and {old, new} == {_RECORDED_UNSET[name], None})
    )


def _manifest_1(manifest: Json, folder: Folder) -> None:
    manifest["batch_checksums"] = False
    manifest["findings"] = [{"code": "setup", "message": text} for text in manifest["warnings"]]
    turns, records = manifest["scenario"]["dataset"]["turns"] or 1, _records_1(folder)
    length_ns = int(records["end_ns"].max()) - manifest["start_ns"] if len(records) else 0
    failed = records[records["status"].isin(FAILURES) & ~records["warmup"]]
    for client in manifest["clients"]:
        own = failed[failed["client"] == client["client"]]
        client["abandoned"] = int((turns - own["turn"]).clip(0).sum())
        # A client's CPU time is known only for the whole run, and not for the times it was behind.
        client["behind_ns"], client["behind_cpu_ns"] = length_ns, client["cpu_ns"]


def _records_1(folder: Folder) -> Any:
    """A few columns as a DataFrame, which is empty if the run has not been reduced."""
    names = ["client", "warmup", "status", "turn", "end_ns"]
    with suppress(OSError, StorageError, pa.ArrowException):
        path = folder.file("requests.parquet")
        return pq.read_table(path, columns=names, filesystem=folder.filesystem).to_pandas()
    return SCHEMA.empty_table().select(names).to_pandas()


def _manifest_2(manifest: Json, _: Folder) -> None:
    _add_stop_reason(manifest)
    manifest["scenario"] = masked_setting("", manifest["scenario"])  # format 3 masks more
    for client in manifest["clients"]:
        client["waited_for_plan_ns"] = client["starved_ns"]


def _summary_1(summary: Json, _: Folder) -> None:
    """It has no findings, and shows overload only as the growth of a queue."""
    validity, requests, slo = summary["validity"], summary["requests"], summary["slo"]
    found = [("format_1", text, "warning") for text in validity["warnings"]]
    found += [("format_1", text, "invalid") for text in validity["reasons"]]
    excused = requests["cancelled"] + requests["client_error"] + requests["lost"]
    if summary["state"] == "target_died":
        found.append(("target_died", summary["state_detail"] or "", "failed"))
    if not requests["ok"] and requests["planned"] > requests["unsent"] + excused:
        found.append(("nothing_succeeded", "No request succeeded.", "failed"))
    if slo and slo["result"] == "fail":
        found.append(("slo_missed", "Too few requests met the SLO.", "missed"))
    if summary["state"] == "interrupted":
        found.append(("interrupted", "The run was interrupted.", "interrupted"))
    names = "code", "message", "severity"
    summary["findings"] = [dict(zip(names, finding, strict=True)) for finding in found]
    if summary["queue_growth_ms_per_s"]:
        rates = summary["throughput"]
        summary["overload"] = {
            "shown_by": "queue",
            "offered_per_s": rates["offered_per_s"],
            "sustained_per_s": rates["requests_per_s"],
        }


def _summary_2(summary: Json, _: Folder) -> None:
    """It keeps the results of its checks. The judge reads those, and they need their codes."""
    _add_stop_reason(summary)
    summary["answers"] = {"empty": summary.get("empty_answers")}
    if slo := summary["slo"]:
        slo["reason"] = _SLO_REASONS_2.get(slo["why"])
        if len(names := list(summary["groups"].get("dataset", [""]))) == 1:
            summary["tenants"] = {names[0]: slo}


def _series_2(series: Json, _: Folder) -> None:
    """Format 3 masks more, and keeps digests of the masked values. Those need the values in clear."""
    if MASK not in str(scenario := series["scenario"]):
        typed = msgspec.convert(scenario, Scenario)
        series["hidden"] = hidden_digests(typed, salt=str(series["start_ns"]))
    series["scenario"] = masked_setting("", scenario)
    for point in series["points"]:
        point["settings"] = {k: masked_setting(k, v) for k, v in point["settings"].items()}


def _add_stop_reason(fields: Json) -> None:
    if fields["state"] == "cut_short":
        out_of_time = fields["state_detail"] == "search.budget was spent"
        fields["stop_reason"] = "out_of_time" if out_of_time else "clearly_failed"


# For each file, the step from format 1 to 2, and then from 2 to 3.
_STEPS: dict[str, tuple[Step, ...]] = {
    "manifest.json": (_manifest_1, _manifest_2),
    "summary.json": (_summary_1, _summary_2),
    "series.json": (lambda *_: None, _series_2),
}
