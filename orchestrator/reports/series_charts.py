"""The charts of a sweep or search."""

import math
from collections.abc import Iterator
from itertools import cycle

from orchestrator.reports.charts import BLUE, NO_LEGEND, PALETTE, RED, figure, limit_line, trace
from orchestrator.reports.points import Row, label_of
from orchestrator.reports.wording import LIMIT_NAMES
from workers.orders import Json

_LOADS = ("load.rate", "load.concurrency")
_LOGARITHMIC = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
_STREAMED = {"ttft_ms": "ttft_from_due_p99_ms", "tpot_ms": "tpot_p99_ms"}


def _load(row: Row) -> list[float]:
    return [float(row.point.settings.get(key) or 0) for key in _LOADS]


def _lines(rows: list[Row]) -> Iterator[tuple[str, str, list[Row]]]:
    """The runs that served something, in lines along which only the load changes."""
    lines: dict[str, list[Row]] = {}
    for row in sorted(rows, key=_load):
        if row.sound and row.cells.get("requests_per_s"):
            rest = {key: value for key, value in row.point.settings.items() if key not in _LOADS}
            lines.setdefault(label_of(rest) or "points", []).append(row)
    return zip(lines, cycle(PALETTE), lines.values(), strict=False)


def latency_charts(rows: list[Row], slo: Json) -> list[Json | None]:
    if any(row.cells.get("ttft_p99_ms") for row in rows):
        x, title, columns = "output_tokens_per_s", "output tokens/s", _STREAMED
    else:
        x, title, columns = "requests_per_s", "requests/s", {"e2e_ms": "e2e_p99_ms"}
    charts = []
    for limit, y in columns.items():
        traces = [each for line in _lines(rows) for each in _line_and_knee(*line, x, y)]
        if traces and slo[limit]:
            across = [0, *(at for each in traces for at in each["x"])]
            traces.append(limit_line("SLO", across, slo[limit]))
        values = [value for each in traces for value in each["y"] if value]
        scale = _LOGARITHMIC if values and max(values) > 20 * min(values) else {}
        axis = {"title": f"{LIMIT_NAMES[limit]} p99, ms", **scale}
        charts.append(figure(traces, title, axis, 360))
    return charts


def _line_and_knee(name: str, colour: str, line: list[Row], x: str, y: str) -> Iterator[Json]:
    xs, ys = ([row.cells[column] for row in line] for column in (x, y))
    yield from _dots_and_line(name, colour, line, xs, ys, rising=xs)
    if len(line) > 2:
        knee = max(line, key=lambda row: row.cells[x] / (row.cells["e2e_p50_ms"] or math.inf)).cells
        ring: Json = {"labels": ["knee"], "symbol": "circle-open", "size": 18}
        yield trace("knee", [knee[x]], [knee[y]], colour, "markers+text", **ring) | NO_LEGEND


def _dots_and_line(
    name: str, colour: str, line: list[Row], xs: list[float], ys: list[float], rising: list[float]
) -> list[Json]:
    """The line passes over points that step back, which near the limit would make it a scribble."""
    joined = [at for at, value in enumerate(rising) if value >= max(rising[: at + 1])]
    dots = trace(name, xs, ys, colour, "markers", labels=[row.label for row in line])
    path = trace(name, [xs[at] for at in joined], [ys[at] for at in joined], colour)
    return [path | NO_LEGEND | {"hoverinfo": "skip"}, dots]


def interactivity_chart(rows: list[Row]) -> Json | None:
    rows = [row for row in rows if row.cells.get("tpot_p50_ms")]
    per_gpu = all(row.cells["output_tokens_per_s_per_gpu"] for row in rows)
    y, title = "output_tokens_per_s", "output tokens/s"
    y, title = (f"{y}_per_gpu", f"{title} per GPU") if per_gpu else (y, title)
    traces: list[Json] = []
    for name, colour, line in _lines(rows):
        xs, ys = [1000 / row.cells["tpot_p50_ms"] for row in line], [row.cells[y] for row in line]
        traces += _dots_and_line(name, colour, line, xs, ys, rising=[-x for x in xs])
    return figure(traces, "tokens/s for each user (1 / TPOT p50)", title, 340)


def capacity_chart(rows: list[Row]) -> Json | None:
    found = {row.label: row.capacity for row in rows if row.capacity}
    traces = [
        trace(name, found, [each[field] for each in found.values()], colour, "markers", size=12)
        for name, field, colour in (("capacity", "capacity", BLUE), ("first miss", "high", RED))
    ]
    over = next((each["over"] for each in found.values()), "")
    return figure(traces, {"title": "", "type": "category"}, over)
