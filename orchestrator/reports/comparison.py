"""A comparison: as text and as report.html."""

import math

from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.errors import Exit
from orchestrator.gate.comparison import Comparison, Difference
from orchestrator.reports.charts import BLUE, GREEN, GREY, NO_LEGEND, RED, figure, row_axis, trace
from orchestrator.reports.page import Conclusion, Page, Section
from orchestrator.reports.prediction import misses_chart, misses_conclusion, misses_table
from orchestrator.reports.run_page import subtitle
from orchestrator.reports.sentences import PREDICTED
from orchestrator.reports.tables import Table, aligned
from orchestrator.rounding import rounded_up
from workers.model.target import Json

_SPARE = 2  # a short run's noise is itself uncertain, so advise more than it implies
_MOST_BARS = 60


def _change(ratio: float) -> str:
    if ratio == math.inf:
        return "up from 0"
    if ratio > 1e6:  # as for the interval of a share that is 0
        return "no bound"
    return f"{ratio - 1:+z.1%}" if ratio < 10 else f"x{ratio:,.0f}"


def headline(difference: Difference) -> str:
    change = _change(difference.ratio)
    return f"{_plain_name(difference)} {change}{' by creep' if difference.creep else ''}"


def _plain_name(difference: Difference) -> str:
    return difference.name.removesuffix(", ms")


def tone(comparison: Comparison) -> str:
    return {Exit.OK: "good", Exit.INVALID: "unsure"}.get(comparison.exit_code, "bad")


def conclusion(comparison: Comparison) -> str:
    differences, code, rules = comparison.differences, comparison.exit_code, comparison.rules
    if comparison.of_prediction and not comparison.problems:
        return misses_conclusion(comparison)
    if comparison.undecided:
        return f"UNDECIDED: {' '.join(doubts(comparison))}"
    why = [one_line(text, 300).rstrip(".") for each, text in comparison.problems if each == code]
    if code == Exit.INVALID:
        return f"NOT COMPARABLE: {first_of(why, 1)}."
    if code == Exit.TARGET_FAILED:
        return "FAILED: the server failed where it did not before."
    if code == Exit.MISSED:
        worse = [headline(d) for d in differences if d.verdict == "worse"]
        parts = dict.fromkeys(each.part for each in comparison.work if each.is_worse)
        told = f" What changed: {', '.join(parts)}." if parts else ""
        return f"REGRESSION: {first_of(why + worse, 4, '; ')}.{told}"
    text = f"No regression beyond the noise and the tolerance of {percent(rules.tolerance)}."
    if wide := [d for d in differences if d.may_hide_step]:
        text += (
            f" Results vary by about {max(d.spread for d in wide):.0%}, so a step of "
            f"{percent(rules.step)} could go unseen in {first_of(list(map(_plain_name, wide)), 3, '; ')}."
        )
    if in_doubt := [_plain_name(d) for d in differences if d.unjudged == "our_delay"]:
        text += f" Not judged, because of our own delay: {first_of(in_doubt, 4, '; ')}."
    return text


def doubts(comparison: Comparison) -> list[str]:
    """Why it is undecided, and what would decide it."""

    def named(doubt: str) -> str:
        return first_of([headline(d) for d in comparison.undecided if d.doubt == doubt], 3, "; ")

    told, step = [], percent(comparison.rules.step)
    if names := named("many_times"):
        told.append(f"{names}: many times worse, but in too few requests to rule out chance.")
    if names := named("too_short"):
        told.append(f"{names}: the runs are too short to rule out a step of {step}.")
    if told:
        told.append(_how_long(comparison))
    if names := named("our_delay"):
        told.append(
            f"{names}: our own delay could have moved that. Run it again with more clients."
        )
    if names := named("unsteady"):
        spread = max(d.spread for d in comparison.undecided if d.doubt == "unsteady")
        told.append(
            f"{names}: results vary by about {spread:.0%}, so a step of {step} is not ruled out, "
            "however long the runs. Use a quieter machine, or a higher --tolerance."
        )
    return told


def _how_long(comparison: Comparison) -> str:
    needs: dict[str | None, float] = {}
    for d in comparison.undecided:
        if d.doubt in ("too_short", "many_times"):
            key, size = comparison.new.points[d.point][0].extent or (None, 1)
            needs[key] = max(needs.get(key, 0), size * max(2, _SPARE * d.longer))
    ways = [
        f"{rounded_up(size)} times as long, in every stage or with more of the trace"
        if key is None
        else f"with {key}={rounded_up(size)}{'' if key == 'load.requests' else 's'}"
        for key, size in needs.items()
    ]
    return f"Run both the baseline and the new build {', or '.join(ways)}."


def against(comparison: Comparison) -> str:
    baselines = comparison.baselines
    base = baselines[0].folder if len(baselines) == 1 else counted(len(baselines), "earlier result")
    since = f", since {baselines[0].folder}" if len(baselines) > 1 else ""
    new_is, base_is = (
        " (predicted)" * any(o.predicted for o in side) for side in ([comparison.new], baselines)
    )
    return f"{comparison.new.folder}{new_is} against {base}{base_is}{since}"


def table_of(comparison: Comparison) -> Table:
    if comparison.of_prediction:
        return misses_table(comparison)
    rows = []
    for d in comparison.differences:
        levels = map(percent if d.is_share else number, (d.base, d.new))
        interval = " to ".join(map(_change, d.interval)) if d.interval else "not judged"
        interval = "not judged: in doubt" if d.unjudged == "our_delay" else interval
        verdict = "undecided" if d.doubt else d.verdict + (", by creep" if d.creep else "")
        rows.append([d.name, *levels, _change(d.ratio), interval, verdict])
    return Table(["Measure", "base", "new", "change", "interval", "verdict"], rows)


def notes(comparison: Comparison) -> dict[str, list[str]]:
    problems = [one_line(text, 600) for _, text in comparison.problems]
    changes = [*map(str, comparison.work), *comparison.changes]
    tenants = [f"{each.title}: {each.told}." for each in comparison.slos]
    titled = {
        "Problems": problems,
        "Tenants": tenants,
        "What changed": changes,
        "Notes": _hints(comparison),
    }
    return {title: lines for title, lines in titled.items() if lines}


def _hints(comparison: Comparison) -> list[str]:
    hints = []
    if len(comparison.baselines) == 1 and comparison.differences:
        hints.append(
            "One pair cannot show the noise between nights, so it is taken to be "
            f"{percent(comparison.rules.noise)} (--noise). A folder of earlier results shows it."
        )
    changed = comparison.unlike or comparison.exit_code == Exit.MISSED
    new = comparison.new
    if changed and new.usable and not (new.accepted or new.predicted):
        hints.append(f"If this change is meant: tokenstorm accept {comparison.new.folder}")
    return hints


def comparison_text(comparison: Comparison) -> str:
    parts = [against(comparison), aligned(table) if (table := table_of(comparison)).rows else ""]
    parts += ["\n  ".join([title, *lines]) for title, lines in notes(comparison).items()]
    return "\n\n".join(filter(None, [*parts, conclusion(comparison)]))


def comparison_page(comparison: Comparison) -> Page:
    legend = "Grey is within the noise or the tolerance."
    question = "Did it get worse?"
    changes = Section("Changes, with their intervals", legend, charts=[_chart(comparison)])
    if comparison.of_prediction:
        question = "Was the prediction right?"
        changes = Section(
            "Measured, within the predicted intervals", charts=[misses_chart(comparison)]
        )
    return Page(
        "Comparison",
        subtitle(comparison.new.start_ns, comparison.new.labels, against(comparison)),
        [Conclusion(question, tone(comparison), conclusion(comparison))],
        [
            changes,
            *(Section(title, lines=lines) for title, lines in notes(comparison).items()),
            Section("Figures", tables=[table_of(comparison)]),
        ],
        PREDICTED if comparison.new.predicted and not comparison.of_prediction else None,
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
        change = 100 * (difference.ratio - 1)
        traces.append(trace("interval", ends, [row, row], colour) | NO_LEGEND)
        traces.append(trace(difference.name, [change], [row], colour, "markers") | NO_LEGEND)
    across = {"title": "change, %", "zerolinecolor": BLUE}
    return figure(traces, across, row_axis("", [d.name for d in judged]), 110 + 26 * len(judged))
