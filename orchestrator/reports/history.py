"""A history of results, as text and as report.html."""

import posixpath
from collections import defaultdict
from datetime import UTC, datetime
from itertools import cycle
from statistics import fmean

from orchestrator.console import counted, number, one_line
from orchestrator.errors import Exit
from orchestrator.gate.compare import compare_each
from orchestrator.gate.comparison import Comparison
from orchestrator.gate.levels import Rules
from orchestrator.gate.outcomes import Outcome
from orchestrator.reports.charts import GREEN, PALETTE, RED, figure, trace
from orchestrator.reports.comparison import conclusion, headline, tone
from orchestrator.reports.page import REPORT, Conclusion, Page, Section
from orchestrator.reports.tables import Table, aligned
from orchestrator.store.folder import Folder
from workers.model.target import Json

_HEADLINES = ("capacity", "estimate", "ttft_from_due.p50", "tpot.p50", "e2e_from_due.p50", "tokens")
_PROBLEMS = {Exit.TARGET_FAILED: "failed", Exit.MISSED: "WRONG ANSWERS"}
_RING: Json = {"symbol": "circle-open", "size": 18, "line": {"width": 2}}


def history_report(folder: Folder, history: list[Outcome], rules: Rules) -> tuple[str, Page]:
    """Each result is compared with those before it that have its model and workload."""
    judged = compare_each(history, rules)
    samples = [sample for each in history for repeats in each.points.values() for sample in repeats]
    names = {key: s.measures[key].title for key in _HEADLINES for s in samples if key in s.measures}
    table, answers = _table(folder, judged, names), _answers(judged)
    charts = [_chart(name, title, judged) for name, title in names.items()]
    pairs = range(0, len(charts), 2)
    sections = [Section("" if at else "Over time", charts=charts[at : at + 2]) for at in pairs]
    sections.append(Section("Results", tables=[table]))
    page = Page("History", f"{counted(len(history), 'result')} in {folder}", answers, sections)
    return f"{aligned(table)}\n\nThe latest: {answers[0].text}", page


def _levels(outcome: Outcome, name: str) -> dict[str, float]:
    """A measure at each point that has it, as the mean of the repeats."""
    return {
        point: fmean(sample.measures[name].value for sample in samples)
        for point, samples in outcome.points.items()
        if all(name in sample.measures for sample in samples)
    }


def _table(folder: Folder, judged: list[Comparison], names: dict[str, str]) -> Table:
    if any(len(comparison.new.points) > 1 for comparison in judged):
        names = {}  # a sweep has no one figure
    rows = []
    for comparison in judged:
        outcome = comparison.new
        place = posixpath.relpath(outcome.folder.path, folder.path)
        labels = " ".join(f"{name}={value}" for name, value in outcome.labels.items())
        figures = [number(next(iter(_levels(outcome, name).values()), None)) for name in names]
        mark = "predicted; " * outcome.predicted + _mark(comparison)
        rows.append([place, _when(outcome)[:16], one_line(labels, 50), *figures, mark])
    header = ["Result", "UTC", "labels", *names.values(), "change"]
    return Table(header, rows, [f"{row[0]}/{REPORT}" for row in rows], prose=True)


def _answers(judged: list[Comparison]) -> list[Conclusion]:
    latest, alone = judged[-1], "It has no earlier valid result of its model and workload."
    told = conclusion(latest) if latest.baselines or not latest.new.usable else alone
    marked = sum(any(d.verdict for d in comparison.differences) for comparison in judged)
    changed = f"{marked} of {counted(len(judged), 'result')} differed from those before by more than noise."
    return [
        Conclusion("How is the latest result?", tone(latest), told),
        Conclusion("Has it changed over time?", "unsure" if marked else "good", changed),
    ]


def _models(outcome: Outcome) -> str:
    setups = [repeats[0].setup for repeats in outcome.points.values()]
    return " ".join(sorted({str(model) for each in setups for model in each.get("models") or ()}))


def _when(outcome: Outcome) -> str:
    return f"{datetime.fromtimestamp(outcome.start_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S}"


def _mark(comparison: Comparison) -> str:
    if not comparison.new.usable:
        samples = [sample for repeats in comparison.new.points.values() for sample in repeats]
        codes = {sample.exit_code for sample in samples}
        return next((mark for code, mark in _PROBLEMS.items() if code in codes), "invalid")
    if not comparison.baselines:
        return "first"
    marks = ["accepted"] if comparison.new.accepted else []
    if comparison.undecided:
        marks.append(f"undecided: {headline(comparison.undecided[0])}")
    if real := [d for d in comparison.differences if d.verdict]:
        first = min(real, key=lambda d: d.verdict != "worse")
        marks.append(f"{first.verdict.upper()}: {headline(first)}")
    if len(real) > 1:
        marks.append(f"{len(real) - 1} more")
    return ", ".join(marks + [one_line(text, 90) for _, text in comparison.problems[:1]])


def _chart(name: str, title: str, judged: list[Comparison]) -> Json | None:
    lines: dict[str, list[tuple[str, float]]] = defaultdict(list)
    marks: dict[str, list[tuple[str, float]]] = defaultdict(list)
    several = len({_models(comparison.new) for comparison in judged} - {""}) > 1
    for comparison in judged:
        when, models = _when(comparison.new), _models(comparison.new) if several else ""
        for point, level in _levels(comparison.new, name).items():
            lines[f"{'predicted ' * comparison.new.predicted}{models} {point}".strip()].append(
                (when, level)
            )
        for difference in comparison.differences:
            if difference.measure == name and difference.verdict:
                marks[difference.verdict].append((when, difference.new))
    traces = []
    for (point, dots), colour in zip(lines.items(), cycle(PALETTE), strict=False):
        times, levels = zip(*dots, strict=True)
        line = trace(point or title, times, levels, colour, "lines+markers")
        traces.append(line | {"showlegend": bool(point)})
    for verdict, dots in marks.items():
        times, levels = zip(*dots, strict=True)
        colour = RED if verdict == "worse" else GREEN
        traces.append(trace(verdict, times, levels, colour, "markers", **_RING))
    return figure(traces, {"title": "", "type": "date"}, title, 280)
