"""The part of a run's page that says why: its causes, where the time went, and the worst moment."""

import numpy as np

from orchestrator.console import percent
from orchestrator.diagnosis.pictures import PHASES, Bar, Spent
from orchestrator.reducer.analysis import Analysis
from orchestrator.reports.charts import BLUE, GREEN, ORANGE, PURPLE, RED, bars, figure, row_axis
from orchestrator.reports.page import Section
from orchestrator.reports.sentences import PHASE_NAMES
from workers.model.target import Json

_COLOURS = dict(zip(PHASES, (ORANGE, GREEN, PURPLE, BLUE, RED), strict=True))
_MOST_BINS, _REQUESTS_A_BIN, _ROW_HEIGHT = 60, 8, 12


def why_sections(run: Analysis) -> list[Section]:
    if (found := run.explanation) is None:
        return []
    causes, share = found.diagnosis.causes, found.diagnosis.examined_share
    note = f"The run is too large to read whole, so this is from {percent(round(share, 3))} of it."
    around = (
        "The requests around the worst one of the first cause. Those marked ● share that cause."
    )
    chart = _time_spent(found.spent, run.end_s)
    return [
        Section(
            "Why" if causes else "Where the time went",
            note if share < 1 else None,
            charts=[chart],
            causes=causes,
        ),
        Section("The worst moment", around, charts=[_timeline(found.timeline)]),
    ]


def _time_spent(spent: list[Spent], end_s: float) -> Json | None:
    """The mean time of the requests that fell due in each part of the run."""
    if not (count := sum(len(each.due_s) for each in spent)):
        return None
    due_s, seconds = (
        np.concatenate([each.due_s for each in spent]),
        np.vstack([each.seconds for each in spent]),
    )
    bins = _MOST_BINS if len(spent) > 1 else int(np.clip(count // _REQUESTS_A_BIN, 1, _MOST_BINS))
    width_s = max(float(due_s.max()), end_s if bins == 1 else 0, 1e-3) / bins
    places = (due_s // width_s).astype(np.int64).clip(0, bins - 1)
    counts = np.bincount(places, minlength=bins)
    used, scale = np.flatnonzero(counts), 1 if seconds.sum(axis=1).mean() > 1 else 1000
    traces = [
        bars(PHASE_NAMES[phase], (used + 0.5) * width_s, means * scale, _COLOURS[phase])
        | {"width": width_s}
        for phase, column in zip(PHASES, seconds.T, strict=True)
        if (means := np.bincount(places, column, bins)[used] / counts[used]).any()
    ]
    chart = figure(traces, "due time, s", f"{'s' if scale == 1 else 'ms'} per request", 270)
    return chart and _with_layout(chart, "stack")


def _timeline(timeline: list[Bar]) -> Json | None:
    traces = []
    # What held a stream up is drawn over its decoding.
    for phase in ("decoding", "prefill", "others_prefill", "queue", "stalls"):
        spans = [
            (row, *span[1:])
            for row, bar in enumerate(timeline)
            for span in bar.spans
            if span[0] == phase
        ]
        if spans:
            rows, since_s, until_s = np.transpose(spans)
            own = {
                "orientation": "h",
                "base": since_s.round(4).tolist(),
                "legendrank": PHASES.index(phase),
            }
            traces.append(
                bars(PHASE_NAMES[phase], until_s - since_s, rows, _COLOURS[phase])
                | own
                | {"width": 0.75, "hoverinfo": "name"}
            )
    names = [f"{'● ' * bar.is_blamed}#{bar.index}" for bar in timeline]
    down = row_axis("request", names) | {
        "range": [len(names) - 0.4, -0.6],
        "showgrid": False,
        "tickfont": {"size": 9},
    }
    across = {"title": "seconds from the start", "rangemode": "normal"}
    chart = figure(traces, across, down, 110 + _ROW_HEIGHT * max(8, len(names)))
    return chart and _with_layout(chart, "overlay")


def _with_layout(chart: Json, mode: str) -> Json:
    legend = chart["layout"]["legend"] | {"traceorder": "normal"}
    return chart | {
        "layout": chart["layout"] | {"barmode": mode, "legend": legend, "showlegend": True}
    }
