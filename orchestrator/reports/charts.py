"""Plotly figures as plain data. Plotly reads some HTML in labels, so every label is escaped here."""

import html
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from orchestrator.rounding import significant
from workers.model.target import Json

# Told apart by colour-blind readers, on a light page and a dark one.
BLUE, ORANGE, GREEN = "#3987e5", "#e8833a", "#2aa889"
PURPLE, RED, GREY = "#a56ee0", "#e5484d", "#8b95a5"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#c9a227", "#d55fa0", GREY)
_PANEL_HEIGHT = 165
SHADE = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "fillcolor": GREY, "opacity": 0.12}
SHADE["line"] = {"width": 0}
NO_LEGEND = {"showlegend": False}
escape = partial(html.escape, quote=False)  # Plotly would show &quot; as it stands


def trace(
    name: str,
    x: Iterable[Any],
    y: Iterable[Any],
    colour: str,
    mode: str = "lines",
    *,
    dash: str = "solid",
    labels: Sequence[str] = (),
    **marker: Any,
) -> Json:
    return {
        "name": escape(name),
        "x": list(map(_plain, x)),
        "y": list(map(_plain, y)),
        "mode": mode,
        "line": {"color": colour, "width": 2, "dash": dash},
        "marker": {"color": colour, "size": 8, **marker},
        "text": [escape(label) for label in labels],
        "textposition": "top left",
        "cliponaxis": False,
    }


def bars(name: str, x: Iterable[Any], y: Iterable[Any], colour: str) -> Json:
    points = {"x": list(map(_plain, x)), "y": list(map(_plain, y))}
    return {
        "type": "bar",
        "name": escape(name),
        "marker": {"color": colour, "line": {"width": 0}},
        **points,
    }


def limit_line(name: str, x: Sequence[float], level: float) -> Json:
    return trace(name, [min(x), max(x)], [level, level], RED, dash="dash")


def row_axis(title: str, names: list[str]) -> Json:
    """For a chart with a named row at each whole number."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": list(map(escape, names))}
    return {"title": title, "zeroline": False, **ticks}


def figure(traces: list[Json], x: str | Json, y: str | Json, height: int = 320) -> Json | None:
    if not _have_points(traces):
        return None
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    layout = {"xaxis": _axis(x), "yaxis": _axis(y), "height": height, "legend": legend}
    return {"data": traces, "layout": layout}


def with_bar_mode(chart: Json, mode: str) -> Json:
    """Plotly would reverse the legend of stacked bars, and hide that of a single trace."""
    legend = chart["layout"]["legend"] | {"traceorder": "normal"}
    layout = chart["layout"] | {"barmode": mode, "legend": legend, "showlegend": True}
    return chart | {"layout": layout}


def panels(
    stack: dict[str, list[Json]],
    x: str,
    shaded: list[tuple[float, float]],
    marks: Sequence[tuple[float, str]] = (),
) -> Json | None:
    """Charts one above another on a single x axis, each with its own legend."""
    stack = {title: traces for title, traces in stack.items() if _have_points(traces)}
    if not stack:
        return None
    layout: Json = {"height": 70 + _PANEL_HEIGHT * len(stack), "hovermode": "x", "showlegend": True}
    data = []
    for place, (title, traces) in enumerate(stack.items()):
        suffix, top = str(place + 1) if place else "", 1 - place / len(stack)
        domain = [1 - (place + 1) / len(stack), top - 0.22 / len(stack)]
        layout[f"yaxis{suffix}"] = _axis(title) | {"domain": domain}
        layout[f"legend{suffix}"] = {"orientation": "h", "x": 0, "y": top, "yanchor": "top"}
        layout["xaxis"] = _axis(x) | {"anchor": f"y{suffix}"}
        placed = {"yaxis": f"y{suffix}", "legend": f"legend{suffix}"}
        data += [each | placed for each in traces if each["y"]]
    layout["shapes"] = [SHADE | {"x0": x0, "x1": x1} for x0, x1 in shaded if x1 > x0]
    line = {
        "type": "line",
        "yref": "paper",
        "y0": 0,
        "y1": 1,
        "line": {"color": RED, "dash": "dot", "width": 1},
    }
    layout["shapes"] += [line | {"x0": at, "x1": at} for at, _ in marks]
    label = {
        "yref": "paper",
        "y": 1,
        "yanchor": "bottom",
        "showarrow": False,
        "font": {"color": RED},
    }
    layout["annotations"] = [label | {"x": at, "text": escape(name)} for at, name in marks]
    layout["margin"] = {"t": 24 if marks else 8}
    return {"data": data, "layout": layout}


def _axis(given: str | Json) -> Json:
    axis = {"title": given} if isinstance(given, str) else given
    return {"rangemode": "tozero"} | axis | {"title": {"text": escape(axis["title"])}}


def _have_points(traces: list[Json]) -> bool:
    return any(value is not None for each in traces for value in each["y"])


def _plain(value: Any) -> str | float | None:
    if isinstance(value, str):
        return escape(value)
    return significant(value, 6) if value is not None and np.isfinite(value) else None
