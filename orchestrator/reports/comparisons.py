"""Comparisons and histories: as text, as Markdown for a pull request, and as report.html."""

import math
import posixpath
import re
from datetime import UTC, datetime
from statistics import fmean

from orchestrator.capacity.compare import Comparison, Difference, baselines_for, compare
from orchestrator.capacity.outcomes import Outcome
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reports.charts import BLUE, GREEN, GREY, PALETTE, RED, figure, trace
from orchestrator.reports.page import REPORT, Answer, Page, Section
from orchestrator.reports.run_page import subtitle
from orchestrator.reports.terminal import aligned
from orchestrator.reports.wording import Table, number, percent
from orchestrator.storage import Folder
from workers.orders import Json

_HEADLINES = ("Capacity", "TTFT p50, ms", "TPOT p50, ms", "End to end p50, ms", "Output tokens/s")
_BLURRED = 1.2
_MOST_BARS = 60


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def _name(difference: Difference) -> str:
    return ": ".join(filter(None, [difference.point, difference.measure]))


def conclusion(comparison: Comparison) -> str:
    worse = [
        f"{_name(d).removesuffix(', ms')} {_change(d.new / d.base)}"
        for d in comparison.differences
        if d.verdict == "worse"
    ]
    listed = "; ".join(worse[:4]) + (f"; and {len(worse) - 4} more" if len(worse) > 4 else "")
    medians = [
        d.interval
        for d in comparison.differences
        if d.interval and ("p50" in d.measure or d.measure == "Capacity")
    ]
    blur = max((math.sqrt(high / low) for low, high in medians), default=1)
    caveat = f" These results are noisy: a change of up to {_change(blur)} could go unseen." * (
        blur > _BLURRED
    )
    return {
        Exit.OK: (
            "No regression beyond the noise and the tolerance "
            f"of {percent(comparison.tolerance)}.{caveat}"
        ),
        Exit.MISSED: f"REGRESSION: {listed or 'the server no longer keeps up'}.",
        Exit.INVALID: "NOT COMPARABLE: the results are missing, invalid or of different workloads.",
        Exit.TARGET_FAILED: "FAILED: the server failed where it did not before.",
    }[comparison.exit_code]


def _against(comparison: Comparison) -> str:
    baselines = comparison.baselines
    base = baselines[0].folder if len(baselines) == 1 else counted(len(baselines), "earlier result")
    return f"{comparison.new.folder} against {base}"


def _table(comparison: Comparison) -> Table:
    return Table(
        ["Measure", "base", "new", "change", "interval", "verdict"],
        [
            [
                _name(d),
                *map(percent if d.is_share else number, (d.base, d.new)),
                _change(d.new / d.base),
                " to ".join(map(_change, d.interval)) if d.interval else "not judged",
                d.verdict,
            ]
            for d in comparison.differences
        ],
    )


def _notes(comparison: Comparison) -> dict[str, list[str]]:
    return {
        "Problems": [one_line(text, 600) for _, text in comparison.problems],
        "What changed": comparison.changes,
    }


def comparison_text(comparison: Comparison) -> str:
    parts = [_against(comparison), aligned(_table(comparison)) if comparison.differences else ""]
    parts += ["\n  ".join([title, *lines]) for title, lines in _notes(comparison).items() if lines]
    return "\n\n".join(filter(None, [*parts, conclusion(comparison)]))


def comparison_markdown(comparison: Comparison) -> str:
    def inert(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~#!$])", r"\\\1", one_line(text, 2000)).replace("&", "&amp;")
        return text.replace("<", "&lt;").replace("@", "@&#8203;").replace("://", ":&#8203;//")

    table = _table(comparison)
    rows = [
        list(map(inert, table.header)),
        [":--", *["--:"] * 4, ":--"],
        *(list(map(inert, row)) for row in table.rows),
    ]
    parts = [f"**{inert(conclusion(comparison))}**", inert(_against(comparison))]
    parts += ["\n".join(f"| {' | '.join(row)} |" for row in rows)] * bool(table.rows)
    parts += [
        "\n- ".join([f"{title}:\n", *map(inert, lines)])
        for title, lines in _notes(comparison).items()
        if lines
    ]
    return "\n\n".join(parts) + "\n"


def comparison_page(comparison: Comparison) -> Page:
    judged = [d for d in comparison.differences if d.interval]
    judged = (
        sorted(judged, key=lambda d: not d.verdict)[:_MOST_BARS]
        if len(judged) > _MOST_BARS
        else judged
    )
    traces = []
    for row, difference in enumerate(reversed(judged)):
        colour = {"worse": RED, "better": GREEN}.get(difference.verdict, GREY)
        ends = [min(300, 100 * (ratio - 1)) for ratio in difference.interval or ()]
        dot = trace(
            _name(difference),
            [100 * (difference.new / difference.base - 1)],
            [row],
            colour,
            "markers",
        )
        traces += [
            each | {"showlegend": False}
            for each in (trace("interval", ends, [row, row], colour), dot)
        ]
    rows = {
        "title": "",
        "tickvals": list(range(len(judged))),
        "ticktext": [t["name"] for t in traces[1::2]],
        "zeroline": False,
    }
    chart = figure(
        traces, {"title": "change, %", "zerolinecolor": BLUE}, rows, 110 + 26 * len(judged)
    )
    tone = {Exit.OK: "good", Exit.INVALID: "unsure"}.get(comparison.exit_code, "bad")
    return Page(
        "Comparison",
        subtitle(comparison.new.start_ns, comparison.new.labels, _against(comparison)),
        [Answer("Did it get worse?", tone, conclusion(comparison))],
        [
            *(Section(title, lines=lines) for title, lines in _notes(comparison).items()),
            Section(
                "Changes, with their intervals",
                "Grey is within the noise or the tolerance.",
                charts=[chart],
            ),
            Section("Figures", "Latencies are from the due time.", [_table(comparison)]),
        ],
    )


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
        f"{d.verdict.upper()}: {_name(d).removesuffix(', ms')} {_change(d.new / d.base)}"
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
