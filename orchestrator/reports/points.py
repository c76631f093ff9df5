"""The points of a sweep or search, as a line of text each, a table, and sweep.csv."""

import csv
import io
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from orchestrator.capacity.series import CAPACITY, Point
from orchestrator.console import one_line, shown
from orchestrator.errors import Exit
from orchestrator.reducer.summary import SUMMARY
from orchestrator.reports.page import REPORT
from orchestrator.reports.tables import Table
from orchestrator.reports.wording import number, percent, trust_lines
from orchestrator.storage import Folder
from workers.orders import Json

_OF_A_SEARCH = ("capacity", "low", "high", "limited_by", "output_tokens_per_s", "capacity_per_gpu")
_LATENCIES = ("ttft", "ttft_from_due", "tpot", "itl", "e2e")
_EARLY_ENDINGS = {"cut_short": "hopeless, so ended early", "interrupted": "interrupted"}
_COLUMNS = {
    "capacity": ("capacity", number),
    "low": ("held", number),
    "high": ("missed", number),
    "capacity_per_gpu": ("per GPU", number),
    "requests_per_s": ("requests/s", number),
    "output_tokens_per_s": ("tokens/s", number),
    "ttft_from_due_p50_ms": ("TTFT p50", number),
    "ttft_from_due_p99_ms": ("TTFT p99", number),
    "tpot_p99_ms": ("TPOT p99", number),
    "cache_hit_share": ("cache hits", percent),
    "attainment": ("attainment", percent),
}


@dataclass(frozen=True)
class Row:
    """A point with its result: a run's summary, a search's capacity, or neither."""

    point: Point
    summary: Json | None
    capacity: Json | None

    @staticmethod
    def read(parent: Folder, point: Point) -> "Row":
        def read(name: str) -> Any:
            found = point.dir and (parent / point.dir).has(name)
            return (parent / (point.dir or "")).read_json(name) if found else None

        return Row(point, read(SUMMARY), read(CAPACITY))

    @property
    def label(self) -> str:
        repeat = f" #{self.point.repeat}" if self.point.repeat > 1 else ""
        return (label_of(self.point.settings) or "run") + repeat

    @property
    def sound(self) -> bool:
        return self.point.exit_code in (Exit.OK, Exit.MISSED)

    @property
    def result(self) -> str:
        if self.summary is not None:
            return verdict(self.summary)
        if self.capacity is not None:
            return f"limited by {self.capacity['limited_by']}"
        return "failed" if self.point.error else "not run"

    @property
    def problem(self) -> str:
        if self.summary is not None:
            return " ".join(trust_lines(self.summary))
        return self.capacity["answer"] if self.capacity else self.point.error or "not run"

    @cached_property
    def cells(self) -> Json:
        """Its figures, under the names that sweep.csv gives them."""
        if self.capacity is not None:
            return {name: self.capacity[name] for name in _OF_A_SEARCH}
        return {} if self.summary is None else _run_cells(self.summary)


def label_of(settings: Json) -> str:
    return ", ".join(
        shown(value) if key == "variant" else f"{key.rpartition('.')[2]} {shown(value)}"
        for key, value in settings.items()
    )


def verdict(summary: Json) -> str:
    if summary["state"] == "target_died":
        return "server died"
    if not summary["validity"]["valid"]:
        return "INVALID"
    notes = [] if summary["requests"]["ok"] else ["nothing succeeded"]
    if summary["slo"] and summary["state"] != "cut_short":
        notes.append(summary["slo"]["result"])
    if summary["queue_growth_ms_per_s"]:
        notes.append("queue growing")
    if ending := _EARLY_ENDINGS.get(summary["state"]):
        notes.append(ending)
    if summary["failure_share"]:
        notes.append(f"{percent(summary['failure_share'])} failed")
    return ", ".join(notes) or "ok"


def point_line(summary: Json) -> str:
    cells = _run_cells(summary)
    line = (
        f"{verdict(summary)}: {number(cells['requests_per_s'])} requests/s, "
        f"TTFT p99 {number(cells['ttft_from_due_p99_ms'])} ms, "
        f"TPOT p99 {number(cells['tpot_p99_ms'])} ms"
    )
    if summary["slo"]:
        line += f", attainment {percent(cells['attainment'])}"
    return "\n".join(f"  {text}" for text in [line, *summary["validity"]["reasons"]])


def points_table(rows: list[Row]) -> Table:
    used = {
        name: column
        for name, column in _COLUMNS.items()
        if any(row.cells.get(name) is not None for row in rows)
    }

    def cells(row: Row) -> list[str]:
        figures = [form(row.cells.get(name)) for name, (_, form) in used.items()]
        return [row.label, *figures, row.result]

    header = ["Point", *(title for title, _ in used.values()), "result"]
    links = [row.point.dir and f"{row.point.dir}/{REPORT}" for row in rows]
    return Table(header, list(map(cells, rows)), links, prose=True)


def points_csv(rows: list[Row]) -> bytes:
    records = [_record(row) for row in rows]
    fullest_first = sorted(records, key=len, reverse=True)
    names = list(dict.fromkeys(name for record in fullest_first for name in record))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(record.get(name)) for name in names] for record in records)
    return text.getvalue().encode()


def _record(row: Row) -> Json:
    point = row.point
    return {
        "point": point.name,
        **point.settings,
        "repeat": point.repeat,
        "exit_code": point.exit_code,
        **row.cells,
        "dir": point.dir,
        "error": point.error and one_line(point.error, 400),
    }


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict | list):
        return shown(value)
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def _run_cells(summary: Json) -> Json:
    tokens, slo = summary["tokens"], summary["slo"] or {}
    hits = (summary["server"] or {}).get("prefix_cache_hit_share")
    if tokens["cached"] is not None and tokens["input"]:
        hits = tokens["cached"] / tokens["input"]
    return {
        "valid": summary["validity"]["valid"],
        "planned": summary["requests"]["planned"],
        "ok": summary["requests"]["ok"],
        "failure_share": summary["failure_share"],
        **summary["throughput"],
        **{
            f"{metric}_{percentile}_ms": summary["latency_ms"][metric][percentile]
            for metric in _LATENCIES
            for percentile in ("p50", "p99")
        },
        "attainment": slo.get("attainment"),
        "goodput_per_s": slo.get("goodput_per_s"),
        "slo_result": slo.get("result"),
        "queue_growth_ms_per_s": summary["queue_growth_ms_per_s"],
        "cache_hit_share": hits,
        "output_tokens_per_s_per_gpu": (summary["gpus"] or {}).get("output_tokens_per_s_per_gpu"),
    }
