"""The part of a run's page that says why: its causes, where the time went, and the worst moment."""

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints
from orchestrator.columns.sections import Values
from orchestrator.console import percent
from orchestrator.diagnosis.diagnose import Explanation
from orchestrator.diagnosis.pictures import PHASES, UNSEEN, Bar, Spent
from orchestrator.reducer.analysis import Analysis
from orchestrator.reports.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    bars,
    figure,
    row_axis,
    trace,
    with_bar_mode,
)
from orchestrator.reports.page import Section
from orchestrator.reports.sentences import PHASE_NAMES
from workers.model.target import Json

_COLOURS = dict(zip((*PHASES, UNSEEN), (ORANGE, GREEN, PURPLE, BLUE, RED, GREY), strict=True))
_NAMES = PHASE_NAMES | {UNSEEN: "no token"}
# What held a stream up is drawn over its decoding.
_LAYERS = (UNSEEN, "decoding", "prefill", "others_prefill", "queue", "stalls")
_MOST_BINS, _REQUESTS_A_BIN, _ROW_HEIGHT = 60, 8, 12


def why_section(run: Analysis, found: Explanation) -> Section:
    causes, share, note = found.diagnosis.shown_causes(), found.diagnosis.examined_share, None
    if share < 1:
        note = f"The run is too large to read whole, so this is from {percent(round(share, 3))} of it. "
        note += "Pale bars only divide the rest at the first token."
    title = "Why" if causes else "Where the time went"
    return Section(
        title, note, charts=[_time_spent(run, found.spent, whole=share == 1)], causes=causes
    )


def worst_moment_section(found: Explanation) -> Section:
    note = "The requests around the worst one of the first cause. Those marked ● share that cause."
    return Section("The worst moment", note, charts=[_timeline(found.timeline())])


def _time_spent(run: Analysis, spent: list[Spent], *, whole: bool) -> Json | None:
    """The mean time of the requests that fell due in each part of the run."""
    if not sum(len(each.due_s) for each in spent):
        return None
    due_s = np.concatenate([each.due_s for each in spent])
    seconds = np.vstack([each.seconds for each in spent])
    bins = int(np.clip(len(due_s) // _REQUESTS_A_BIN, 1, _MOST_BINS))
    width_s = (run.requests.most(lambda r: r.due_s) or run.end_s or 1) / bins
    unit, scale = ("s", 1) if seconds.sum(axis=1).mean() > 1 else ("ms", 1000)

    def bin_of(due_s: Floats) -> Ints:
        return (due_s // width_s).astype(np.int64).clip(0, bins - 1)

    def drawn(name: str, colour: str, sums_s: Floats, counts: Floats) -> list[Json]:
        used = np.flatnonzero(counts)
        means = scale * sums_s[used] / counts[used]
        return [bars(name, (used + 0.5) * width_s, means, colour) | {"width": width_s}] * bool(
            means.any()
        )

    def totals(of: Values) -> Floats:
        each = run.requests.map(lambda r: np.bincount(bin_of(r.due_s), np.nan_to_num(of(r)), bins))
        return np.asarray(sum(each))

    traces, counts = [], np.bincount(bin_of(due_s), minlength=bins).astype(float)
    for phase, column in zip(PHASES, seconds.T, strict=True):
        sums_s = np.bincount(bin_of(due_s), column, bins).astype(float)
        traces += drawn(_NAMES[phase], _COLOURS[phase], sums_s, counts)
    if not whole:
        rest = totals(lambda r: ~np.isnan(r.ttft)) * (counts == 0)
        pale = drawn("to the first token", ORANGE, totals(lambda r: r.ttft_from_due) / 1000, rest)
        pale += drawn("after it", BLUE, totals(lambda r: r.e2e - r.ttft) / 1000, rest)
        traces += [each | {"opacity": 0.35} for each in pale]
    chart = figure(traces, "due time, s", f"{unit} per request", 270)
    return chart and with_bar_mode(chart, "stack")


def _timeline(timeline: list[Bar]) -> Json | None:
    traces = []
    for phase in _LAYERS:
        spans = [
            (row, since_s, until_s)
            for row, bar in enumerate(timeline)
            for own, since_s, until_s in bar.spans
            if own == phase
        ]
        if spans:
            rows, since_s, until_s = np.transpose(spans)
            lying = {"orientation": "h", "base": since_s.round(4).tolist(), "width": 0.75}
            lying |= {"legendrank": list(_COLOURS).index(phase), "hoverinfo": "name"}
            traces.append(bars(_NAMES[phase], until_s - since_s, rows, _COLOURS[phase]) | lying)
    if failed := {row: bar.failed_s for row, bar in enumerate(timeline) if bar.failed_s}:
        traces.append(trace("failed", failed.values(), failed, RED, "markers", symbol="x"))
    names = [f"{'● ' * bar.is_blamed}#{bar.index}" for bar in timeline]
    down = {"range": [len(names) - 0.4, -0.6], "showgrid": False, "tickfont": {"size": 9}}
    across = {"title": "seconds from the start", "rangemode": "normal"}
    height = 110 + _ROW_HEIGHT * max(8, len(names))
    chart = figure(traces, across, row_axis("request", names) | down, height)
    return chart and with_bar_mode(chart, "overlay")
