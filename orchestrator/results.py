"""`Result`: a run, a search, a sweep or a comparison, as a Python program sees it."""

import html
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, cast

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import asdict

from orchestrator.gate.comparison import Comparison
from orchestrator.reducer.reduce import analysis_of, summary_of
from orchestrator.reducer.table import request_table
from orchestrator.reports import exports
from orchestrator.reports.calibration import exit_code_of, twin_page, twin_text
from orchestrator.reports.comparison import comparison_page, comparison_text
from orchestrator.reports.page import Page
from orchestrator.reports.points import points_csv
from orchestrator.reports.publish import publish
from orchestrator.reports.run_page import run_page
from orchestrator.reports.series import SeriesReport, series_report
from orchestrator.reports.terminal import run_text
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import REQUESTS, SERIES, read_manifest
from orchestrator.store.sources import read_requests
from orchestrator.store.summary import Summary
from orchestrator.store.twin import PROBES, TWIN, Twin, read_twin
from orchestrator.study.capacity import read_capacity
from orchestrator.study.series import read_series
from workers.model.target import Json

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

# "" is the one tenant of a run with no mix, whose figures are those under `slo`.
_NOT_FIGURES = (
    "format_version",
    "start_ns",
    "groups",
    "replicas",
    "limits",
    "observed",
    "scenario",
    "verdict",
    "",
)


@dataclass(frozen=True)
class Result:
    """`summary` is a run's summary.json, a search's capacity.json, twin.json or `compare --json`."""

    summary: dict[str, Any] = field(repr=False)
    _folder: Folder = field(repr=False)
    exit_code: int  # what the command line would have exited with
    kind: Literal["run", "search", "sweep", "comparison", "twin"]
    text: str = field(repr=False)  # what it would have printed
    _page: Callable[[], Page] = field(repr=False, compare=False)
    _table: Callable[[], pd.DataFrame] = field(repr=False, compare=False)

    def __repr__(self) -> str:
        return f"<Result in {self._folder}, exit code {self.exit_code}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(f'{self.text.strip()}{chr(10)}Results: {self._folder}')}</pre>"

    @property
    def dir(self) -> str:
        return self._folder.path if self._folder.local else self._folder.location

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each request with its latencies in ms; or for each point, or each measure."""
        return self._table()

    @cached_property
    def records(self) -> pd.DataFrame:
        """requests.parquet; a study's have their `point` too. Integers are nullable."""
        if self._folder.has(SERIES):
            each = [point.records.assign(point=point._folder.name) for point in self.points]
            return pd.concat(each, ignore_index=True) if each else pd.DataFrame()
        return records_of(self._folder)

    @cached_property
    def points(self) -> list["Result"]:
        """The runs of a search, or the runs or searches of a sweep."""
        points = read_series(self._folder).points if self._folder.has(SERIES) else []
        return [opened(self._folder / point.dir) for point in points if point.dir]

    @property
    def metrics(self) -> dict[str, float]:
        """Every number in `summary` under a dotted name, as MLflow and W&B take them."""
        return dict(_flat(self.summary, "")) | {"exit_code": float(self.exit_code)}

    @cached_property
    def charts(self) -> dict[str, "Figure"]:
        """The report's charts, by title, as Plotly figures."""
        from plotly.graph_objects import Figure

        found = {}
        for section in self._page().sections:
            charts = list(filter(None, section.charts))
            for chart in charts:
                which = f": {chart['data'][0]['name']}" if len(charts) > 1 else ""
                found[section.title + which] = Figure(chart).update_layout(template="simple_white")
        return found


def _flat(value: Any, name: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from () if key in _NOT_FIGURES else _flat(inner, f"{name}.{key}")
    elif isinstance(value, list) and name.endswith(("interval", "p50", "p90", "p99")):
        yield from _flat(dict(zip(("low", "high"), value, strict=True)), name)
    elif isinstance(value, list) and name.endswith(("events", "points")):
        yield from _flat(dict(enumerate(value)), name)
    elif isinstance(value, list) and name.endswith("measures"):
        yield from _flat(
            {".".join(filter(None, [m["point"], m["measure"]])): m for m in value}, name
        )
    elif isinstance(value, int | float) and np.isfinite(value):
        yield re.sub(r"[^\w./-]+", "_", name[1:], flags=re.ASCII), float(value)


def records_of(folder: Folder) -> pd.DataFrame:
    nullable = {pa.int64(): pd.Int64Dtype()}
    table = read_requests(folder, name=PROBES if folder.has(TWIN) else REQUESTS)
    return cast(pd.DataFrame, table.to_pandas(types_mapper=nullable.get))


def opened(folder: Folder) -> Result:
    """A run that was never reduced is reduced first."""
    if folder.has(TWIN):
        return of_twin(read_twin(folder), folder)
    if folder.has(SERIES):
        return of_study(series_report(folder), folder)
    read_manifest(folder)
    return of_run(summary_of(folder) if folder.has(REQUESTS) else publish(folder), folder)


def of_run(summary: Summary, folder: Folder) -> Result:
    fields = msgspec.json.decode(msgspec.json.encode(summary))

    def page() -> Page:
        return run_page(analysis_of(folder), summary)

    table = partial(request_table, folder)
    return Result(fields, folder, int(summary.exit_code), "run", run_text(summary), page, table)


def of_study(report: SeriesReport, folder: Folder) -> Result:
    found = read_capacity(folder)

    def table() -> pd.DataFrame:
        return pd.read_csv(io.BytesIO(points_csv(report.rows)))

    points = [
        {"name": row.point.name, "settings": row.point.settings, **row.cells, "best": row.best}
        | {"findings": [finding.code for finding in row.findings]}
        for row in report.rows
    ]
    predicted = any(row.cells.get("predicted") for row in report.rows)
    fields = found or {
        "answer": report.page.answers[0].text,
        "predicted": predicted,
        "points": points,
    }
    summary: Json = msgspec.json.decode(msgspec.json.encode(fields))
    kind = read_series(folder).kind
    return Result(
        summary, folder, int(report.exit_code), kind, report.text, lambda: report.page, table
    )


def of_twin(twin: Twin, folder: Folder) -> Result:
    rows = [
        {"check": check.name, "figure": name, **asdict(each), "error": each.error}
        for check in twin.checks
        for name, each in check.figures.items()
    ]
    fields, code = msgspec.json.decode(msgspec.json.encode(twin)), int(exit_code_of(twin))
    page, table = partial(twin_page, twin), partial(pd.DataFrame, rows)
    return Result(fields, folder, code, "twin", twin_text(twin, folder), page, table)


def of_comparison(comparison: Comparison) -> Result:
    summary, code = msgspec.json.decode(exports.as_json(comparison)), int(comparison.exit_code)
    page, table = partial(comparison_page, comparison), partial(pd.DataFrame, summary["measures"])
    return Result(
        summary, comparison.new.folder, code, "comparison", comparison_text(comparison), page, table
    )
