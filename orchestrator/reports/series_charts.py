"""The charts of a sweep or search. Every point that has the figures is drawn, and marked as it went."""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from orchestrator.columns.percentiles import Floats
from orchestrator.console import number, percent, shown
from orchestrator.judge.slo import tenant_name
from orchestrator.reports import charts
from orchestrator.reports.charts import BLUE, GREEN, GREY, NO_LEGEND, RED, escape, figure, trace
from orchestrator.reports.points import result_text
from orchestrator.scenario.schema import Slo, limits_text
from orchestrator.store.summary import METRIC_NAMES
from orchestrator.study.capacity import Capacity
from orchestrator.study.point import OWN_RATE, PointResult, label_of
from orchestrator.study.trials import allowed_share
from workers.model.target import Json

_LOADS = {"load.rate": "{}/s", "load.concurrency": "c={}", "load.scale": "{}x"}
_LOGARITHMIC = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
_STREAMED = {"ttft_ms": "ttft_from_due", "tpot_ms": "tpot"}
_SYMBOLS = {"load met": "circle", "load missed": "circle-open", "overloaded": "x"}
_SYMBOLS |= {"wrong answers": "square-open", "in doubt": "diamond-open"}
_LABEL_ROOM = (0.055, 0.055)  # as shares of a chart's width and height
_SPEED = "tokens_per_s_per_user_p50"


def _mark(row: PointResult) -> str:
    if row.load == "unknown":
        return "in doubt"
    if row.verdict.answers == "wrong":
        return "wrong answers"
    return "overloaded" if row.verdict.overloaded else f"load {row.load}"


def _load(row: PointResult) -> list[float]:
    settings = row.point.settings
    own = [float(rate or 0) for key, rate in settings.items() if OWN_RATE.fullmatch(key)]
    return [*(float(settings.get(key) or 0) for key in _LOADS), *own]


def _short_label(row: PointResult) -> str:
    settings = row.point.settings
    loads = [form.format(shown(settings[key])) for key, form in _LOADS.items() if settings.get(key)]
    loads += [f"{shown(rate)}/s" for key, rate in settings.items() if OWN_RATE.fullmatch(key)]
    return ", ".join(loads) or row.label


def _layouts(rows: list[PointResult]) -> Iterator[tuple[str, str, list[PointResult]]]:
    """Lines along which only the load changes, with a name and a colour."""
    lines: dict[str, list[PointResult]] = {}
    for row in rows:
        rest = {
            key: value
            for key, value in row.point.settings.items()
            if not (key in _LOADS or OWN_RATE.fullmatch(key))
        }
        lines.setdefault((label_of(rest) or "points") + row.mark, []).append(row)
    ordered = (sorted(line, key=_load) for line in lines.values())
    return zip(lines, cycle(charts.PALETTE), ordered, strict=False)


def _dots(
    name: str, colour: str, rows: list[PointResult], xs: list[float], ys: list[float]
) -> Json:
    symbols = [_SYMBOLS[_mark(row)] for row in rows]
    dots = trace(
        name,
        xs,
        ys,
        colour,
        "markers+text",
        symbol=symbols,
        size=9,
        line={"width": 1.5, "color": colour},
    )
    told = [escape(f"{row.label}: {result_text(row)}") for row in rows]
    return dots | {"hovertext": told} | NO_LEGEND


def _key(rows: list[PointResult]) -> list[Json]:
    """Legend entries for the marks, unless every point met its load."""
    used = {_mark(row) for row in rows}
    marks = [mark for mark in _SYMBOLS if mark in used and used != {"load met"}]
    return [trace(mark, [None], [None], GREY, "markers", symbol=_SYMBOLS[mark]) for mark in marks]


def _lines(rows: list[PointResult], x: str, y: str, *, labelled: bool) -> list[Json]:
    drawn = [row for row in rows if row.cells.get(x) and row.cells.get(y)]
    if not drawn:
        return []
    room = np.max([[row.cells[x], row.cells[y]] for row in drawn], axis=0) * _LABEL_ROOM
    traces: list[Json] = []
    taken: list[Floats] = []
    for name, colour, every in _layouts(rows):
        line = [row for row in every if row.cells.get(x) and row.cells.get(y)]
        xs, ys = ([row.cells[column] for row in line] for column in (x, y))
        sides = [
            labelled and _free_side(np.array(at), room, taken) for at in zip(xs, ys, strict=True)
        ]
        labels = [
            escape(_short_label(row)) if side else "" for row, side in zip(line, sides, strict=True)
        ]
        written = {"text": labels, "textposition": [f"{side or 'top'} center" for side in sides]}
        # Near the limit, points step back and forth, and joining them all would make a scribble.
        rising = ys if labelled else xs
        joined = [at for at, value in enumerate(rising) if value >= max(rising[: at + 1])]
        path = trace(name, [xs[at] for at in joined], [ys[at] for at in joined], colour)
        traces.append(path | {"hoverinfo": "skip", "showlegend": name != "points"})
        traces.append(_dots(name, colour, line, xs, ys) | written | {"textfont": {"color": colour}})
    return traces + _key(drawn)


def _free_side(place: Floats, room: Floats, taken: list[Floats]) -> str | None:
    """The side of a point on which its label fits, which is then added to `taken`."""
    for side, way in (("top", 1), ("bottom", -1)):
        own = place + room * [0, way]
        if not any((abs(own - other) < room).all() for other in taken):
            taken.append(own)
            return side
    return None


def latency_charts(rows: list[PointResult], slo: Slo) -> Iterator[Json | None]:
    if any(row.cells.get("ttft_p99_ms") for row in rows):
        x, title, metrics = "output_tokens_per_s", "output tokens/s", _STREAMED
    else:
        x, title, metrics = "requests_per_s", "requests/s", {"e2e_ms": "e2e"}
    for limit, metric in metrics.items():
        traces = _lines(rows, x, f"{metric}_p99_ms", labelled=False)
        if traces and limit in slo.limits:
            across = [0, *(at for each in traces for at in each["x"] if at)]
            traces.append(charts.limit_line("SLO", across, slo.limits[limit]))
        values = [value for each in traces for value in each["y"] if value]
        scale = _LOGARITHMIC if values and max(values) > 20 * min(values) else {}
        yield figure(traces, title, {"title": f"{METRIC_NAMES[metric]} p99, ms", **scale}, 360)


def pareto_front(rows: list[PointResult], y: str) -> list[PointResult]:
    """The points that no other beats on both speed for each user and throughput.

    A point that missed only a latency limit counts, since the chart shows that trade.
    """
    steady = [row for row in rows if row.verdict.is_steady]
    front: list[PointResult] = []
    known = [row for row in steady if row.cells.get(_SPEED) and row.cells.get(y)]
    for row in sorted(known, key=lambda row: (-row.cells[_SPEED], -row.cells[y])):
        if not front or row.cells[y] > front[-1].cells[y]:
            front.append(row)
    return front


def pareto_chart(rows: list[PointResult], slo: Slo) -> Json | None:
    y, title = "output_tokens_per_s", "output tokens/s"
    if all(row.cells["gpus"] for row in rows if row.cells.get(_SPEED)):
        y, title = f"{y}_per_gpu", f"{title} per GPU"
    if not (traces := _lines(rows, _SPEED, y, labelled=True)):
        return None
    front = pareto_front(rows, y)
    xs, ys = ([row.cells[column] for row in front] for column in (_SPEED, y))
    band = {"line": {"color": GREEN, "width": 11}, "opacity": 0.25, "hoverinfo": "skip"}
    traces.insert(0, trace("Pareto front", xs, ys, GREEN, "lines+markers", size=17) | band)
    if slo.tpot_ms:
        top = 1.05 * max(row.cells.get(y) or 0 for row in rows)
        name = f"SLO: {limits_text({'tpot_ms': slo.tpot_ms})}"
        traces.append(trace(name, [1000 / slo.tpot_ms] * 2, [0, top], RED, dash="dash"))
    return figure(traces, "tokens/s per user (1 / TPOT p50)", title, 400)


def limit_chart(rows: list[PointResult], found: Capacity, slo: Slo) -> Json | None:
    """A search's points, by the share that missed or else by their throughput, and its answer."""
    middle = found.estimate or found.capacity or 0
    least, most = found.interval or (middle, middle)
    hardest_s = found.replayed and found.replayed.since_s  # whose points the estimate is of
    runs = [row for row in rows if row.summary and row.point.since_s in (None, hardest_s)]
    near = [row for row in runs if 0.6 * least <= max(_load(row)) <= 1.5 * most]
    runs = near if len(near) > 3 else runs
    loads, axis = [max(_load(row)) for row in runs], {"title": "output tokens/s"}
    ys = [row.cells["output_tokens_per_s"] or 0 for row in runs]
    traces, bottom = _key(runs), 0.0
    tenant = found.limited_tenant if found.tenants else None
    if runs and (slo.limits or tenant is not None):
        allowed = allowed_share(
            slo.attainment if tenant is None else found.tenants[tenant].attainment
        )
        cell = "attainment" if tenant is None else f"attainment.{tenant}"
        title = (
            "requests that missed the SLO" if tenant is None else f"misses of {tenant_name(tenant)}"
        )
        bottom = allowed / 30
        ys = [max(bottom, 1 - (row.cells.get(cell) or 0)) for row in runs]
        ticks = [share for power in range(-1, 5) if (share := allowed * 10**power) < 1.01]
        marks: Json = {"tickvals": [bottom, *ticks], "ticktext": ["none", *map(percent, ticks)]}
        axis = {"title": title, "type": "log", **marks}
        traces.append(charts.limit_line("allowed", [*loads, least, most], allowed))
    counts = np.array([row.cells["planned"] for row in runs])
    dots = _dots("points", BLUE, runs, loads, ys)
    dots["marker"]["size"] = (7 + 11 * np.sqrt(counts / counts.max(initial=1))).round(1).tolist()
    height = [bottom, 1.1 * max([*ys, 100 * bottom])]
    for name, load, colour in (
        ("capacity", found.capacity, GREEN),
        ("estimate", found.estimate, GREY),
    ):
        traces += [trace(f"{name} {number(load)}", [load] * 2, height, colour)] if load else []
    chart = figure([*traces, dots], {"title": found.unit, "rangemode": "normal"}, axis, 380)
    if chart and least < most:
        chart["layout"]["shapes"] = [charts.SHADE | {"x0": least, "x1": most}]
    return chart


def capacity_chart(rows: list[PointResult]) -> Json | None:
    found = {row.label: row.capacity for row in reversed(rows) if row.capacity}
    per_gpu = all(each.gpus for each in found.values() if each.capacity)
    traces, unit = [], ""
    for place, each in enumerate(found.values()):
        gpus, unit = (each.gpus or 1) if per_gpu else 1, each.unit
        for name, loads, colour, mode in (
            ("95% interval", each.interval or (), GREY, "lines"),
            ("estimate", [each.estimate], GREY, "markers"),
            ("capacity", [each.capacity], GREEN, "markers"),
        ):
            xs = [load / gpus for load in loads if load]
            own = trace(name, xs, [place] * len(xs), colour, mode, size=11)
            traces.append(own | {"showlegend": place == 0})
    names = charts.row_axis("", list(found)) | {"range": [-0.6, len(found) - 0.4]}
    return figure(traces, unit + (" per GPU" if per_gpu else ""), names, 110 + 36 * len(found))
