"""A sweep's or a search's results: the answer in words, and the files that show it."""

from collections.abc import Iterator
from itertools import groupby
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.errors import Exit
from orchestrator.reports.page import Conclusion, Page, Section, write_page
from orchestrator.reports.points import PointResult, points_csv, points_table
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.sentences import SIMULATED
from orchestrator.reports.series_charts import (
    capacity_chart,
    latency_charts,
    limit_chart,
    pareto_chart,
)
from orchestrator.reports.tables import aligned
from orchestrator.store.folder import Folder
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.series import Series, read_series

_MOST = "Which point is best?"
_UNITS = (
    "Latencies are in ms, and tokens/s are of output. Per user is 1 / TPOT p50, and cost/M is for a "
    "million output tokens. Each point links to its own report."
)
_FRONT = "Up and to the right is better. The front joins the steady points that none beats on both."


class SeriesReport(NamedTuple):
    rows: list[PointResult]
    page: Page
    text: str
    exit_code: Exit


def publish_series(folder: Folder) -> SeriesReport:
    """Write sweep.csv and report.html."""
    report = series_report(folder)
    folder.write("sweep.csv", points_csv(report.rows))
    write_page(folder, report.page)
    return report


def series_report(folder: Folder) -> SeriesReport:
    series = read_series(folder)
    rows = [PointResult.read(folder, point) for point in series.points]
    found = read_capacity(folder)
    if series.kind == "search":
        rows.sort(key=lambda row: list(row.point.settings.values()))
    simulated = any(each.simulated for row in rows if (each := row.summary or row.capacity))
    banner = SIMULATED if simulated else None
    table, answers = points_table(rows), _answers(series, rows, found)
    problems = [f"{row.label}: {one_line(row.problem, 400)}" for row in rows if not row.sound]

    runs, slo = list(_runs(folder, rows)), series.scenario.slo
    near = "The points near the limit; larger ones had more requests. The band is the 95% interval."
    sections = [
        Section(
            "Where is the limit?", near, charts=[limit_chart(rows, found, slo) if found else None]
        ),
        Section("Capacity of each layout", charts=[capacity_chart(rows)]),
        Section(
            "Throughput against each user's speed",
            _FRONT,
            charts=[None if found else pareto_chart(runs, slo)],
        ),
        Section("Problems", lines=problems),
        Section("Points", _UNITS, [table]),
        Section("Latency against throughput", charts=list(latency_charts(runs, slo))),
        *scenario_sections(series.kind, series.scenario),
    ]
    title = "Capacity search" if series.kind == "search" else "Sweep"
    labels = series.scenario.output.labels
    told = subtitle(series.start_ns, labels, counted(len(rows), "point"))
    page = Page(title, told, answers, sections, banner)

    text = "\n\n".join(filter(None, [banner, aligned(table), "\n".join(problems), answers[0].text]))
    codes = [row.point.exit_code or 0 for row in rows if row.point.exit_code != Exit.MISSED]
    worst = max([*codes, Exit.OK if series.finished else Exit.INVALID])
    code = Exit(found.exit_code if found and series.finished else worst)
    return SeriesReport(rows, page, f"\n{text}", code)


def _runs(folder: Folder, rows: list[PointResult]) -> Iterator[PointResult]:
    """The longer runs of a sweep's searches stand for them. Short ones only looked for the limit."""
    for row in rows:
        if row.capacity is None:
            yield row
            continue
        inner = folder / (row.point.dir or "")
        points = read_series(inner).points
        usual_s = median(point.seconds or 0 for point in points)
        for point in [point for point in points if (point.seconds or 0) >= usual_s]:
            yield PointResult.read(
                inner, replace(point, settings=row.point.settings | point.settings)
            )


def _answers(series: Series, rows: list[PointResult], found: Capacity | None) -> list[Conclusion]:
    sound = [row for row in rows if row.sound]
    told = f"{len(sound)} of {counted(len(rows), 'point')} gave a sound measurement."
    if doubtful := sum(row.point.exit_code == Exit.INVALID for row in sound):
        told += (
            f" In {doubtful} of those, our own delay touched latencies that decide nothing here."
        )
    trust = Conclusion(
        "Can the measurement be trusted?", "good" if sound == rows else "unsure", told
    )
    advice = f"The {series.kind} is unfinished; run it again with this output.dir to resume it."
    if found:
        tone = "good" if found.capacity and not found.exit_code else "bad"
        told = found.answer if series.finished else f"So far: {found.answer}\n{advice}"
        return [
            Conclusion("How much can it take?", tone if series.finished else "unsure", told),
            trust,
        ]
    if not series.finished:
        return [Conclusion("Is it finished?", "bad", advice), trust]
    repeats = [list(same) for _, same in groupby(sound, key=lambda row: row.point.settings)]
    held = [same for same in repeats if all(row.held for row in same)]
    answers = [_best(held) if held else _none_held(sound), trust]
    if short := [_shortfall(row) for row in sound if not row.held]:
        answers.append(Conclusion("Where did it fall short?", "unsure", first_of(short, 4, "\n")))
    return answers


def _shortfall(row: PointResult) -> str:
    attainment = row.cells.get("attainment")
    attained = "" if attainment is None else f", {percent(attainment)} attained"
    return f"{row.label}: {row.result}{attained}"


def _none_held(rows: list[PointResult]) -> Conclusion:
    text = "No point was valid, steady and within any SLO set."
    if rate := max((row.cells.get("sustained_per_s") or 0 for row in rows), default=0):
        text += (
            f" Overloaded, the server finished up to {number(rate)} requests/s; sweep below that."
        )
    return Conclusion(_MOST, "bad", text)


def _best(held: list[list[PointResult]]) -> Conclusion:
    """For each GPU, if all their counts are known. Repeats count by their mean."""

    def mean(same: list[PointResult], name: str) -> float:
        return fmean(row.cells.get(name) or 0 for row in same)

    per_gpu = all(row.cells.get("gpus") for same in held for row in same)
    ranks = ["capacity", "output_tokens_per_s", "requests_per_s"]
    ranks = ["capacity_per_gpu", "output_tokens_per_s_per_gpu", *ranks] if per_gpu else ranks
    best = max(held, key=lambda same: [mean(same, name) for name in ranks])
    first, for_each = best[0], " per GPU" if per_gpu else ""
    if first.capacity is not None:
        rivals = _rivals(first, [same[0] for same in held], per_gpu)
        told = f"{first.label} takes the most{for_each}.{rivals}\n{first.capacity.answer}"
        return Conclusion(_MOST, "good", told)
    result = first.cells["slo_result"]
    rate = mean(best, "output_tokens_per_s_per_gpu" if per_gpu else "output_tokens_per_s")
    told = f"The most output{' that met the SLO' if result else ''} "
    told += f"was {number(rate)} tokens/s{for_each}, at {first.label}."
    if any(row.cells["slo_result"] == "inconclusive" for row in best):
        told += " It would take a longer run to promise that."
    if speed := mean(best, "tokens_per_s_per_user_p50"):
        told += f" Each user got {number(speed)} tokens/s."
    if cost := mean(best, "cost_per_million_output_tokens"):
        told += f" A million output tokens cost {number(cost)}."
    return Conclusion(
        _MOST, "good", told + ("" if per_gpu else " Set telemetry.gpus to rank per GPU.")
    )


def _rivals(best: PointResult, rows: list[PointResult], per_gpu: bool) -> str:
    """Other searches that may truly take as much."""

    def end(row: PointResult, name: str) -> float:
        return float(row.cells[name] or row.cells["capacity"]) / (
            row.cells["gpus"] if per_gpu else 1
        )

    least = end(best, "interval_low")
    close = [row.label for row in rows if row is not best and end(row, "interval_high") >= least]
    return f" Its interval overlaps that of {first_of(close, 3)}." if close else ""
