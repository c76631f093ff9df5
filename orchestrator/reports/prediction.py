"""What marks a prediction as one, and how it is held against a measurement."""

import math

from orchestrator.console import first_of, number, percent
from orchestrator.gate.comparison import Comparison, Miss
from orchestrator.reports.charts import BLUE, GREEN, GREY, NO_LEGEND, RED, figure, row_axis, trace
from orchestrator.reports.page import Section
from orchestrator.reports.tables import Table
from orchestrator.store.twin import Confirmation
from workers.model.target import Json


def confirm_text(confirm: Confirmation | None) -> str:
    if confirm is None:
        return ""
    return (
        f"To confirm it, run this against {confirm.against}, and then `tokenstorm compare` the two:\n"
        f"  {confirm.command}"
    )


def confirm_section(confirm: Confirmation | None) -> Section:
    if confirm is None:
        return Section("To confirm it")
    note = (
        f"Run this against {confirm.against}. `tokenstorm compare` of this folder and that run shows "
        "the twin's error."
    )
    return Section("To confirm it", note, code=confirm.command)


def error_text(miss: Miss) -> str:
    return f"{miss.error:+z.1%}" if math.isfinite(miss.error) else "no bound"


def misses_table(comparison: Comparison) -> Table:
    rows = []
    for miss in comparison.misses:
        form = percent if miss.measure.startswith("attainment") else number
        ends = " to ".join(map(form, miss.interval))
        figures = form(miss.predicted), ends, form(miss.measured), error_text(miss)
        rows.append([miss.name, *figures, "" if miss.held else "outside"])
    return Table(["Measure", "predicted", "its interval", "measured", "error", ""], rows)


def misses_conclusion(comparison: Comparison) -> str:
    misses = comparison.misses
    held = (
        f"{sum(miss.held for miss in misses)} of {len(misses)} measured figures lie within the "
        "predicted intervals"
    )
    chief = [f"{m.name.removesuffix(', ms')} {error_text(m)}" for m in misses if m.chief]
    told = f"{held}. The twin's error: {first_of(chief, 4, '; ')}."
    if all(miss.held for miss in misses if miss.chief):
        return f"CONFIRMED: {told}"
    return f"NOT CONFIRMED: {told} Go by the measurement, and calibrate again with it in calibrate.runs."


def misses_chart(comparison: Comparison) -> Json | None:
    misses, traces = [miss for miss in comparison.misses if miss.predicted][:60][::-1], []
    for row, miss in enumerate(misses):
        ends = [min(300, 100 * (end / miss.predicted - 1)) for end in miss.interval]
        real = min(300, 100 * (miss.measured / miss.predicted - 1))
        traces.append(trace("interval", ends, [row, row], GREY) | NO_LEGEND)
        traces.append(
            trace("measured", [real], [row], GREEN if miss.held else RED, "markers") | NO_LEGEND
        )
    across = {"title": "measured, against the prediction, %", "zerolinecolor": BLUE}
    return figure(
        traces, across, row_axis("", [miss.name for miss in misses]), 110 + 26 * len(misses)
    )
