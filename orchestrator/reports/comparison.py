"""A comparison: as text, as Markdown for a pull request, and as report.html."""

import math
import re

from orchestrator.capacity.compare import Comparison, Difference
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reports.charts import BLUE, GREEN, GREY, NO_LEGEND, RED, figure, row_axis, trace
from orchestrator.reports.page import Answer, Page, Section
from orchestrator.reports.run_page import subtitle
from orchestrator.reports.tables import Table, aligned
from orchestrator.reports.wording import number, percent
from workers.orders import Json

_BLURRED = 1.2
_MOST_BARS = 60


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def _name(difference: Difference) -> str:
    return ": ".join(filter(None, [difference.point, difference.measure]))


def headline(difference: Difference) -> str:
    return f"{_name(difference).removesuffix(', ms')} {_change(difference.new / difference.base)}"


def tone(comparison: Comparison) -> str:
    return {Exit.OK: "good", Exit.INVALID: "unsure"}.get(comparison.exit_code, "bad")


def conclusion(comparison: Comparison) -> str:
    differences, code = comparison.differences, comparison.exit_code
    if code == Exit.INVALID:
        return "NOT COMPARABLE: the results are missing, invalid or of different workloads."
    if code == Exit.TARGET_FAILED:
        return "FAILED: the server failed where it did not before."
    if code == Exit.MISSED:
        worse = [headline(d) for d in differences if d.verdict == "worse"]
        listed = "; ".join(worse[:4]) + (f"; and {len(worse) - 4} more" if len(worse) > 4 else "")
        return f"REGRESSION: {listed or 'the server no longer keeps up'}."
    text = f"No regression beyond the noise and the tolerance of {percent(comparison.tolerance)}."
    central = [d.interval for d in differences if "p50" in d.measure or d.measure == "Capacity"]
    blur = max((math.sqrt(high / low) for low, high in filter(None, central)), default=1)
    if blur > _BLURRED:
        text += f" These results are noisy: a change of up to {_change(blur)} could go unseen."
    return text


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
    if table.rows:
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    parts += [
        "\n- ".join([f"{title}:\n", *map(inert, lines)])
        for title, lines in _notes(comparison).items()
        if lines
    ]
    return "\n\n".join(parts) + "\n"


def comparison_page(comparison: Comparison) -> Page:
    legend = "Grey is within the noise or the tolerance."
    return Page(
        "Comparison",
        subtitle(comparison.new.start_ns, comparison.new.labels, _against(comparison)),
        [Answer("Did it get worse?", tone(comparison), conclusion(comparison))],
        [
            *(Section(title, lines=lines) for title, lines in _notes(comparison).items()),
            Section("Changes, with their intervals", legend, charts=[_chart(comparison)]),
            Section("Figures", "Latencies are from the due time.", [_table(comparison)]),
        ],
    )


def _chart(comparison: Comparison) -> Json | None:
    judged = [d for d in comparison.differences if d.interval]
    if len(judged) > _MOST_BARS:
        judged = sorted(judged, key=lambda d: not d.verdict)[:_MOST_BARS]
    judged.reverse()
    traces = []
    for row, difference in enumerate(judged):
        colour = {"worse": RED, "better": GREEN}.get(difference.verdict, GREY)
        ends = [min(300, 100 * (ratio - 1)) for ratio in difference.interval or ()]
        change = 100 * (difference.new / difference.base - 1)
        traces.append(trace("interval", ends, [row, row], colour) | NO_LEGEND)
        traces.append(trace(_name(difference), [change], [row], colour, "markers") | NO_LEGEND)
    across = {"title": "change, %", "zerolinecolor": BLUE}
    return figure(traces, across, row_axis("", list(map(_name, judged))), 110 + 26 * len(judged))
