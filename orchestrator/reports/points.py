"""The points of a sweep or search, as a line of text each, a table, and sweep.csv."""

import csv
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import asdict

from orchestrator.console import number, one_line, percent, say, shown
from orchestrator.errors import Exit
from orchestrator.reducer.slo import FAILURES_ALLOWED
from orchestrator.reports.page import REPORT
from orchestrator.reports.sentences import trust_lines
from orchestrator.reports.tables import Table
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SUMMARY
from orchestrator.store.summary import Summary, read_summary
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.series import Point
from workers.model.target import Json

_OF_A_SEARCH = ["capacity", "low", "high", "limited_by", "output_tokens_per_s", "capacity_per_gpu"]
_OF_A_SEARCH += ["estimate", "gpus", "cost_per_million_output_tokens"]
_LATENCIES = ("ttft", "ttft_from_due", "tpot", "itl", "e2e")
_EARLY_ENDINGS = {"cut_short": "hopeless, so ended early", "interrupted": "interrupted"}
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "capacity": ("capacity", number),
    "estimate": ("estimate", number),
    "interval_low": ("from", number),
    "interval_high": ("to", number),
    "capacity_per_gpu": ("capacity per GPU", number),
    "requests_per_s": ("requests/s", number),
    "output_tokens_per_s": ("tokens/s", number),
    "output_tokens_per_s_per_gpu": ("per GPU", number),
    "tokens_per_s_per_user_p50": ("per user", number),
    "cost_per_million_output_tokens": ("cost/M", number),
    "demand_replicas": ("replicas needed", "{:,}".format),
    "demand_gpus": ("GPUs needed", "{:,}".format),
    "ttft_from_due_p50_ms": ("TTFT from due p50", number),
    "ttft_from_due_p99_ms": ("TTFT from due p99", number),
    "tpot_p99_ms": ("TPOT p99", number),
    "cache_hit_share": ("cache hits", percent),
    "attainment": ("attainment", percent),
}


@dataclass(frozen=True)
class PointResult:
    """A point with its result: a run's summary, a search's capacity, or neither."""

    point: Point
    summary: Summary | None
    capacity: Capacity | None

    @staticmethod
    def read(parent: Folder, point: Point) -> "PointResult":
        if point.dir is None:
            return PointResult(point, None, None)
        folder = parent / point.dir
        summary = read_summary(folder) if folder.has(SUMMARY) else None
        return PointResult(point, summary, read_capacity(folder))

    @property
    def label(self) -> str:
        repeat = f" #{self.point.repeat}" if self.point.repeat > 1 else ""
        return (label_of(self.point.settings) or "run") + repeat

    @property
    def sound(self) -> bool:
        """Doubt in a figure that the SLO does not name leaves it so."""
        if self.summary is not None and self.point.exit_code == Exit.INVALID:
            return not self.summary.invalid_for("slo")
        return self.point.exit_code in (Exit.OK, Exit.MISSED)

    @property
    def overloaded(self) -> bool:
        return bool(self.summary and self.summary.overloaded)

    @property
    def held(self) -> bool:
        """It was sound and steady, and met any SLO as measured."""
        if self.summary is None:
            return self.sound and bool(self.cells.get("capacity"))
        slo = self.summary.slo
        within = (slo.attainment or 0) >= slo.target if slo else not self.failing
        return self.sound and within and not self.overloaded

    @property
    def failing(self) -> bool:
        return (self.cells.get("failure_share") or 0) > FAILURES_ALLOWED

    @property
    def result(self) -> str:
        if self.summary is not None:
            return verdict(self.summary)
        if self.capacity is not None:
            return f"limited by {self.capacity.limited_by}"
        return "failed" if self.point.error else "not run"

    @property
    def problem(self) -> str:
        if self.point.exit_code == Exit.INTERRUPTED:
            return "It was interrupted, so it does not count."
        if self.summary is not None:
            return " ".join(trust_lines(self.summary))
        return self.capacity.answer if self.capacity else self.point.error or "not run"

    @cached_property
    def cells(self) -> Json:
        """Its figures, under the names that sweep.csv gives them."""
        if self.capacity is not None:
            return _search_cells(self.capacity)
        return {} if self.summary is None else _run_cells(self.summary)


def label_of(settings: Json) -> str:
    return ", ".join(
        shown(value) if key == "variant" else f"{key.rpartition('.')[2]} {shown(value)}"
        for key, value in settings.items()
    )


def verdict(summary: Summary) -> str:
    if summary.state == "target_died":
        return "server died"
    if summary.stop_reason == "out_of_time":
        return "out of time"
    if summary.invalid_for("slo"):
        return "INVALID"
    notes = [] if summary.requests.ok else ["nothing succeeded"]
    if summary.slo and summary.state != "cut_short":
        notes.append(summary.slo.result)
    if summary.overloaded:
        notes.append("overloaded")
    if unfinished := summary.requests.unfinished:
        notes.append(f"{unfinished:,} unfinished")
    if ending := _EARLY_ENDINGS.get(summary.state):
        notes.append(ending)
    if summary.failure_share:
        notes.append(f"{percent(summary.failure_share)} failed")
    if not summary.validity.valid:
        notes.append("some latencies in doubt")
    return ", ".join(notes) or "ok"


def show_point(summary: Summary) -> None:
    cells, bound = _run_cells(summary), "≥" if summary.lower_bounds else ""
    line = (
        f"{verdict(summary)}: {number(cells['requests_per_s'])} requests/s, "
        f"TTFT from due p99 {bound}{number(cells['ttft_from_due_p99_ms'])} ms, "
        f"TPOT p99 {number(cells['tpot_p99_ms'])} ms"
    )
    if summary.slo:
        line += f", attainment {percent(cells['attainment'])}"
    reasons = summary.validity.reasons if summary.invalid_for("slo") else []
    say("\n".join(f"  {text}" for text in [line, *reasons]))


def points_table(rows: list[PointResult]) -> Table:
    known = {name for row in rows for name, value in row.cells.items() if value is not None}
    if not any(row.cells.get("cache_hit_share") for row in rows):
        known.discard("cache_hit_share")
    used = {name: column for name, column in _COLUMNS.items() if name in known}

    def cells(row: PointResult) -> list[str]:
        figures = {
            name: "-" if (value := row.cells.get(name)) is None else form(value)
            for name, (_, form) in used.items()
        }
        for name, text in figures.items() if row.cells.get("unfinished") else ():
            figures[name] = f"≥{text}" if name.endswith("_ms") and text != "-" else text
        return [row.label, *figures.values(), row.result]

    header = ["Point", *(title for title, _ in used.values()), "result"]
    links = [row.point.dir and f"{row.point.dir}/{REPORT}" for row in rows]
    return Table(header, list(map(cells, rows)), links, prose=True)


def points_csv(rows: list[PointResult]) -> bytes:
    records = [_record(row) for row in rows]
    fullest_first = sorted(records, key=len, reverse=True)
    names = list(dict.fromkeys(name for record in fullest_first for name in record))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(record.get(name)) for name in names] for record in records)
    return text.getvalue().encode()


def _record(row: PointResult) -> Json:
    point = row.point
    about = {"point": point.name, **point.settings, "repeat": point.repeat}
    ending = {"dir": point.dir, "error": point.error and one_line(point.error, 400)}
    return about | {"exit_code": point.exit_code} | row.cells | ending


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict | list):
        return shown(value)
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def _search_cells(found: Capacity) -> Json:
    low, high = found.interval or (None, None)
    rate, gpus, demand = found.output_tokens_per_s, found.gpus, found.demand
    return {name: getattr(found, name) for name in _OF_A_SEARCH} | {
        "interval_low": low,
        "interval_high": high,
        "output_tokens_per_s_per_gpu": rate and gpus and rate / gpus,
        "demand_replicas": demand and demand.replicas,
        "demand_gpus": demand and demand.gpus,
        "demand_cost_per_hour": demand and demand.cost_per_hour,
    }


def _economy_cells(summary: Summary) -> Json:
    """As InferenceX defines them. A user's speed is one over TPOT, so its p99 is the slow tail."""
    gpus, tpot, rates = summary.gpus, summary.latency_ms.tpot, summary.throughput
    count, cost = gpus and gpus.count, gpus and gpus.cost_per_million_output_tokens
    inputs, outputs = rates.input_tokens_per_s, rates.output_tokens_per_s
    both = inputs + outputs if inputs is not None and outputs else None
    return {
        "gpus": count,
        "input_tokens_per_s_per_gpu": inputs / gpus.count if gpus and inputs else None,
        "total_tokens_per_s_per_gpu": both / gpus.count if gpus and both else None,
        "input_tokens_per_s_per_prefill_gpu": gpus and gpus.input_tokens_per_s_per_prefill_gpu,
        "output_tokens_per_s_per_decode_gpu": gpus and gpus.output_tokens_per_s_per_decode_gpu,
        "tokens_per_s_per_user_p50": 1000 / tpot.p50 if tpot.p50 else None,
        "tokens_per_s_per_user_p99": 1000 / tpot.p99 if tpot.p99 else None,
        "cost_per_million_output_tokens": cost,
        "cost_per_million_total_tokens": cost and both and outputs and cost * outputs / both,
    }


def _run_cells(summary: Summary) -> Json:
    tokens, slo = summary.tokens, summary.slo
    hits = summary.server and summary.server.prefix_cache_hit_share
    if tokens.cached is not None and tokens.input:
        hits = tokens.cached / tokens.input
    return {
        "valid": summary.validity.valid,
        "planned": summary.requests.planned,
        "ok": summary.requests.ok,
        "failure_share": summary.failure_share,
        **asdict(summary.throughput),
        **{
            f"{metric}_{percentile}_ms": summary.latency_ms.figure(metric, percentile)
            for metric in _LATENCIES
            for percentile in ("p50", "p99")
        },
        "attainment": slo and slo.attainment,
        "goodput_per_s": slo and slo.goodput_per_s,
        "slo_result": slo and slo.result,
        "queue_growth_ms_per_s": summary.queue_growth_ms_per_s,
        "cache_hit_share": hits,
        "output_tokens_per_s_per_gpu": summary.gpus and summary.gpus.output_tokens_per_s_per_gpu,
        "unfinished": summary.requests.unfinished,
        "sustained_per_s": summary.overload and summary.overload.sustained_per_s,
        **_economy_cells(summary),
    }
