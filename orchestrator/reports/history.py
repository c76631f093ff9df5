"""A history of results, as text and as report.html."""

import posixpath
from datetime import UTC, datetime
from statistics import fmean

from orchestrator.capacity.compare import Comparison, baselines_for, compare
from orchestrator.capacity.outcomes import Outcome
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reports.charts import GREEN, PALETTE, RED, figure, trace
from orchestrator.reports.comparison import change, conclusion, measure_name
from orchestrator.reports.page import REPORT, Answer, Page, Section
from orchestrator.reports.terminal import aligned
from orchestrator.reports.wording import Table, number
from orchestrator.storage import Folder
from workers.orders import Json

_HEADLINES = ("Capacity", "TTFT p50, ms", "TPOT p50, ms", "End to end p50, ms", "Output tokens/s")


def history_report(
    folder: Folder, history: list[Outcome], last: int, tolerance: float
) -> tuple[str, Page]:
    """Each result is held against those before it."""
    judged = [
        compare(baselines_for(outcome, history, last), outcome, tolerance) for outcome in history
    ]
    levels = [
        {
            (point, name): fmean(s.measures[name].value for s in samples)
            for point, samples in outcome.points.items()
            for name in _HEADLINES
            if all(name in s.measures for s in samples)
        }
        for outcome in history
    ]
    names = [
        name for name in _HEADLINES if any(name == key[1] for level in levels for key in level)
    ]
    single = all(len(outcome.points) == 1 for outcome in history)
    rows, links = [], []
    for outcome, comparison, level in zip(history, judged, levels, strict=True):
        place = posixpath.relpath(outcome.folder.path, folder.path)
        links.append(f"{place}/{REPORT}")
        figures = (
            [number(level.get((next(iter(outcome.points)), name))) for name in names]
            if single
            else []
        )
        labels = " ".join(f"{name}={value}" for name, value in outcome.labels.items())
        rows.append([place, _when(outcome)[:16], one_line(labels, 50), *figures, _mark(comparison)])
    table = Table(
        ["Result", "UTC", "labels", *(names if single else []), "change"],
        rows,
        list(links),
        prose=True,
    )

    marked = sum(any(d.verdict for d in comparison.differences) for comparison in judged)
    latest = judged[-1]
    told = (
        conclusion(latest)
        if latest.baselines
        else "It has no earlier valid result to be held against."
    )
    tone = {Exit.OK: "good", Exit.INVALID: "unsure"}.get(latest.exit_code, "bad")
    answers = [Answer("How is the latest result?", tone, told)]
    answers.append(
        Answer(
            "Has it changed over time?",
            "unsure" if marked else "good",
            (
                f"{marked} of {counted(len(history), 'result')} "
                "differed from those before by more than noise."
            ),
        )
    )
    charts = [_history_chart(name, history, judged, levels) for name in names]
    sections = [
        Section("Over time" if not at else "", charts=charts[at : at + 2])
        for at in range(0, len(charts), 2)
    ]
    page = Page(
        "History",
        f"{counted(len(history), 'result')} in {folder}",
        answers,
        [*sections, Section("Results", tables=[table])],
    )
    return f"{aligned(table)}\n\nThe latest: {told}", page


def _when(outcome: Outcome) -> str:
    return f"{datetime.fromtimestamp(outcome.start_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S}"


def _mark(comparison: Comparison) -> str:
    if not comparison.new.sound:
        return (
            "failed"
            if any(s.failed for each in comparison.new.points.values() for s in each)
            else "invalid"
        )
    if not comparison.baselines:
        return "first"
    real = sorted(
        (d for d in comparison.differences if d.verdict), key=lambda d: d.verdict != "worse"
    )
    marks = [
        f"{d.verdict.upper()}: {measure_name(d).removesuffix(', ms')} {change(d.new / d.base)}"
        for d in real[:1]
    ]
    marks += [f"{len(real) - 1} more"] * (len(real) > 1)
    return ", ".join(marks + [one_line(text, 90) for _, text in comparison.problems[:1]])


def _history_chart(
    name: str,
    history: list[Outcome],
    judged: list[Comparison],
    levels: list[dict[tuple[str, str], float]],
) -> Json | None:
    traces = []
    for place, point in enumerate(dict.fromkeys(point for level in levels for point, _ in level)):
        seen = [
            (_when(o), level[point, name])
            for o, level in zip(history, levels, strict=True)
            if (point, name) in level
        ]
        line = trace(
            point or name,
            [at for at, _ in seen],
            [v for _, v in seen],
            PALETTE[place % len(PALETTE)],
            "lines+markers",
        )
        traces.append(line | {"showlegend": bool(point)})
    for verdict, colour in (("worse", RED), ("better", GREEN)):
        real = [
            (_when(c.new), d.new)
            for c in judged
            for d in c.differences
            if (d.measure, d.verdict) == (name, verdict)
        ]
        traces.append(
            trace(
                verdict,
                [at for at, _ in real],
                [v for _, v in real],
                colour,
                "markers",
                symbol="circle-open",
                size=18,
                line={"width": 2},
            )
        )
    return figure(traces, {"title": "", "type": "date"}, name, 280)
