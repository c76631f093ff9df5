"""A comparison: as text, as Markdown for a pull request, and as report.html."""

import math
import re

from orchestrator.capacity.compare import Comparison, Difference
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reports.charts import BLUE, GREEN, GREY, RED, figure, trace
from orchestrator.reports.page import Answer, Page, Section
from orchestrator.reports.run_page import subtitle
from orchestrator.reports.terminal import aligned
from orchestrator.reports.wording import Table, number, percent

_BLURRED = 1.2
_MOST_BARS = 60


def change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def measure_name(difference: Difference) -> str:
    return ": ".join(filter(None, [difference.point, difference.measure]))


def conclusion(comparison: Comparison) -> str:
    worse = [
        f"{measure_name(d).removesuffix(', ms')} {change(d.new / d.base)}"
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
    caveat = f" These results are noisy: a change of up to {change(blur)} could go unseen." * (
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
                measure_name(d),
                *map(percent if d.is_share else number, (d.base, d.new)),
                change(d.new / d.base),
                " to ".join(map(change, d.interval)) if d.interval else "not judged",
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
            measure_name(difference),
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
