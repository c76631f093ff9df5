"""A comparison: as text and as report.html."""

import math

from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.errors import Exit
from orchestrator.reports.charts import BLUE, GREEN, GREY, NO_LEGEND, RED, figure, row_axis, trace
from orchestrator.reports.page import Conclusion, Page, Section
from orchestrator.reports.run_page import subtitle
from orchestrator.reports.tables import Table, aligned
from orchestrator.study.compare import CHIEF, Comparison, Difference
from workers.model.target import Json

_BLURRED = 1.2
_MOST_BARS = 60


def _change(ratio: float) -> str:
    return f"{ratio - 1:+.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def name_of(difference: Difference) -> str:
    return ": ".join(filter(None, [difference.point, difference.title]))


def headline(difference: Difference) -> str:
    return f"{name_of(difference).removesuffix(', ms')} {_change(difference.new / difference.base)}"


def tone(comparison: Comparison) -> str:
    return {Exit.OK: "good", Exit.INVALID: "unsure"}.get(comparison.exit_code, "bad")


def conclusion(comparison: Comparison) -> str:
    differences, code = comparison.differences, comparison.exit_code
    if code == Exit.INVALID and comparison.undecided:
        return "UNDECIDED: no measure got worse, but our own delay left the medians in doubt."
    if code == Exit.INVALID:
        return "NOT COMPARABLE: the results are missing, invalid or of different workloads."
    if code == Exit.TARGET_FAILED:
        return "FAILED: the server failed where it did not before."
    if code == Exit.MISSED:
        worse = [headline(d) for d in differences if d.verdict == "worse"]
        missed = [text.rstrip(".") for why, text in comparison.problems if why == Exit.MISSED]
        return f"REGRESSION: {first_of(worse or missed, 4, '; ')}."
    text = f"No regression beyond the noise and the tolerance of {percent(comparison.tolerance)}."
    central = [d.interval for d in differences if d.measure.endswith(CHIEF)]
    blur = max((math.sqrt(high / low) for low, high in filter(None, central)), default=1)
    if blur > _BLURRED:
        text += f" These results are noisy: a change of up to {_change(blur)} could go unseen."
    if in_doubt := [
        name_of(d).removesuffix(", ms") for d in differences if d.unjudged == "our_delay"
    ]:
        text += f" Not judged, because of our own delay: {first_of(in_doubt, 4, '; ')}."
    return text


def against(comparison: Comparison) -> str:
    baselines = comparison.baselines
    base = baselines[0].folder if len(baselines) == 1 else counted(len(baselines), "earlier result")
    return f"{comparison.new.folder} against {base}"


def table_of(comparison: Comparison) -> Table:
    rows = []
    for d in comparison.differences:
        levels = map(percent if d.is_share else number, (d.base, d.new))
        interval = " to ".join(map(_change, d.interval)) if d.interval else "not judged"
        interval = "not judged: in doubt" if d.unjudged == "our_delay" else interval
        rows.append([name_of(d), *levels, _change(d.new / d.base), interval, d.verdict])
    return Table(["Measure", "base", "new", "change", "interval", "verdict"], rows)


def notes(comparison: Comparison) -> dict[str, list[str]]:
    problems = [one_line(text, 600) for _, text in comparison.problems]
    titled = {"Problems": problems, "What changed": comparison.changes}
    return {title: lines for title, lines in titled.items() if lines}


def comparison_text(comparison: Comparison) -> str:
    parts = [against(comparison), aligned(table_of(comparison)) if comparison.differences else ""]
    parts += ["\n  ".join([title, *lines]) for title, lines in notes(comparison).items()]
    return "\n\n".join(filter(None, [*parts, conclusion(comparison)]))


def comparison_page(comparison: Comparison) -> Page:
    legend = "Grey is within the noise or the tolerance."
    return Page(
        "Comparison",
        subtitle(comparison.new.start_ns, comparison.new.labels, against(comparison)),
        [Conclusion("Did it get worse?", tone(comparison), conclusion(comparison))],
        [
            Section("Changes, with their intervals", legend, charts=[_chart(comparison)]),
            *(Section(title, lines=lines) for title, lines in notes(comparison).items()),
            Section("Figures", tables=[table_of(comparison)]),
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
        traces.append(trace(name_of(difference), [change], [row], colour, "markers") | NO_LEGEND)
    across = {"title": "change, %", "zerolinecolor": BLUE}
    return figure(traces, across, row_axis("", list(map(name_of, judged))), 110 + 26 * len(judged))
