"""A sweep's or a search's results: the answer in words, and the files that show it."""

from collections.abc import Iterator
from statistics import fmean, median
from typing import NamedTuple

from msgspec.structs import replace

from orchestrator.console import counted, first_of, number, percent
from orchestrator.errors import Exit
from orchestrator.findings import caveats
from orchestrator.judge.contrast import Contrast
from orchestrator.reducer.reduce import summary_of
from orchestrator.reports.page import Conclusion, Page, Section, write_page
from orchestrator.reports.points import (
    bad_answer_lines,
    cause_lines,
    caveat_lines,
    gain_text,
    interval_text,
    points_csv,
    points_table,
    problem_lines,
    result_text,
)
from orchestrator.reports.prediction import confirm_section, confirm_text
from orchestrator.reports.publish import publish
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.sentences import banner_of
from orchestrator.reports.series_charts import (
    capacity_chart,
    latency_charts,
    limit_chart,
    pareto_chart,
)
from orchestrator.reports.sizing import fleets_table, hours_table, sizing_page
from orchestrator.reports.tables import aligned
from orchestrator.reports.tuning import (
    finals_table,
    flag_charts,
    progress_chart,
    to_paste,
    tuning_answer,
)
from orchestrator.scenario.schema import Slo
from orchestrator.scenario.tenants import common_slo
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES, read_manifest
from orchestrator.store.summary import SLO_REASONS
from orchestrator.store.twin import Confirmation
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.finals import Finals, finals_of
from orchestrator.study.grid import VARIANT
from orchestrator.study.point import PointResult
from orchestrator.study.points import (
    exit_code_of_series,
    margins,
    read_point,
    read_points,
    reprice_search,
)
from orchestrator.study.series import Series, pass_hardware_down, read_series
from orchestrator.study.sizing import Sizing

_MOST = "Which point is best?"
_UNITS = (
    "Latencies are in ms, and tokens/s are of output. Per user is 1 / TPOT p50, and cost/M is for a "
    "million output tokens. Each point links to its own report."
)
_TUNING_UNITS = (
    "Goodput is in requests/s, and latencies are in ms. Each point links to its own report."
)
_FINALS = "They took turns, on new requests. Only these rounds decide the answer and its intervals."
_BY_KEY = "The other keys vary too. Open marks missed the SLO, or were stopped early."
_MOST_RIVALS = 3
_FRONT = "Up and to the right is better. The front joins the steady points that none beats on both."


class SeriesReport(NamedTuple):
    rows: list[PointResult]
    page: Page
    text: str
    exit_code: Exit


def publish_series(folder: Folder) -> SeriesReport:
    """Write sweep.csv and report.html, with any GPU count or price that has been given since."""
    for inner in pass_hardware_down(folder, series := read_series(folder)):
        (publish_series if inner.has(SERIES) else publish)(inner)
    reprice_search(folder, series)
    report = series_report(folder)
    folder.write("sweep.csv", points_csv(report.rows))
    write_page(folder, report.page)
    return report


def series_report(folder: Folder) -> SeriesReport:
    series = read_series(folder)
    found = read_capacity(folder)
    rows = read_points(folder, series, found)
    if series.kind == "search":
        rows.sort(key=lambda row: list(row.point.settings.values()))
    banner = banner_of(*(each for row in rows if (each := row.summary or row.capacity)))
    confirm = found.confirm if found else _confirmation(rows)
    code = exit_code_of_series(series, rows, found)
    if found and (sizing := found.sizing) and found.confirm_dir:
        page, text = _sizing_report(folder / found.confirm_dir, series, found, sizing, banner)
        return SeriesReport(rows, page, text, code)
    finals = finals_of(rows) if series.finished else None
    table, answers = points_table(rows), _answers(series, rows, found, finals)
    again, pasted = finals_table(finals), to_paste(folder, series, finals)
    problems = list(problem_lines([row for row in rows if not row.usable]))
    problems += caveat_lines([row for row in rows if row.usable and series.kind == "sweep"])

    problems += bad_answer_lines([row for row in rows if row.usable])
    causes = list(cause_lines([row for row in rows if row.usable and series.kind == "sweep"]))

    runs = [] if series.tunes else list(_runs(folder, rows))  # its many settings make no lines
    slo = common_slo(series.scenario) or Slo()
    near = "The points near the limit; larger ones had more requests. The band is the 95% interval."
    sections = [
        Section("To use it", code=pasted),
        Section("The leaders, measured again", _FINALS, [again]),
        Section("What was tried", charts=[progress_chart(rows)] if series.tunes else []),
        Section("By each key", _BY_KEY, charts=list(flag_charts(rows)) if series.tunes else []),
        Section("Why", lines=causes),
        confirm_section(confirm),
        Section(
            "Where is the limit?",
            near,
            charts=[limit_chart(rows, found, slo) if found and found.over != "replicas" else None],
        ),
        Section("Capacity of each layout", charts=[None if series.tunes else capacity_chart(rows)]),
        Section(
            "Throughput against each user's speed",
            _FRONT,
            charts=[None if found else pareto_chart(runs, slo)],
        ),
        Section("Problems", lines=problems),
        Section("Points", _TUNING_UNITS if series.tunes else _UNITS, [table]),
        Section("Latency against throughput", charts=list(latency_charts(runs, slo))),
        *scenario_sections(series.kind, series.scenario),
    ]
    title = "Capacity search" if series.kind == "search" else "Tuning" if series.tunes else "Sweep"
    labels = series.scenario.output.labels
    told = subtitle(series.start_ns, labels, counted(len(rows), "point"))
    page = Page(title, told, answers, sections, banner)

    parts = banner, aligned(table), "\n".join(problems), "\n".join(causes)
    answer = again.rows and aligned(again), answers[0].text, pasted, confirm_text(confirm)
    text = "\n\n".join(part for part in (*parts, *answer) if part)
    return SeriesReport(rows, page, f"\n{text}", code)


def _sizing_report(
    sample: Folder, series: Series, found: Capacity, sizing: Sizing, banner: str | None
) -> tuple[Page, str]:
    """`sample` is a predicted run of its traffic."""
    twin = read_manifest(sample).twin
    assert twin is not None
    tables = [aligned(each) for each in (fleets_table(sizing), hours_table(sizing)) if each.rows]
    text = "\n\n".join(filter(None, [banner, *tables, found.answer, confirm_text(found.confirm)]))
    return sizing_page(series, found, sizing, twin, summary_of(sample)), f"\n{text}"


def _confirmation(rows: list[PointResult]) -> Confirmation | None:
    """Of a predicted sweep's best point."""
    for row in (row for row in rows if row.best):
        own = row.capacity or row.summary
        return own.confirm if own else None
    return None


def _runs(folder: Folder, rows: list[PointResult]) -> Iterator[PointResult]:
    """The runs to chart. Of a search within a sweep, the short ones are left out as too noisy."""
    for row in rows:
        if row.capacity is None:
            yield row
            continue
        inner = folder / (row.point.dir or "")
        points = read_series(inner).points
        usual_s = median(point.seconds or 0 for point in points)
        points = [] if row.capacity.over == "replicas" else points  # which are searches
        for point in [point for point in points if (point.seconds or 0) >= usual_s]:
            settings = row.point.settings | point.settings
            yield read_point(inner, replace(point, settings=settings), row.mark)


def _answers(
    series: Series, rows: list[PointResult], found: Capacity | None, finals: Finals | None
) -> list[Conclusion]:
    usable = [row for row in rows if row.usable]
    told = f"{len(usable)} of {counted(len(rows), 'point')} gave a usable measurement."
    if in_doubt := sum(row.exit_code == Exit.INVALID for row in usable):
        told += f" In {in_doubt} of those, our own delay moved latencies that decide nothing here."
    if warned := sum(bool(caveats(row.findings)) for row in usable if series.kind == "sweep"):
        told += f" {warned} of those had warnings, which are under Problems."
    tone = "good" if len(usable) == len(rows) and not warned else "unsure"
    trust = Conclusion("Can the measurement be trusted?", tone, told)
    if any(row.cells.get("predicted") for row in rows):
        trust = _sureness(rows, found)
    advice = f"The {series.kind} is unfinished; run it again with this output.dir to resume it."
    if found:
        tone = "good" if found.load == "met" else "bad"
        told = found.answer if series.finished else f"So far: {found.answer}\n{advice}"
        return [
            Conclusion("How much can it take?", tone if series.finished else "unsure", told),
            trust,
        ]
    if series.tunes and rows and all(row.point.error for row in rows):
        advice = "No setting started. Mend the cause, and run this again with the same output.dir."
    if not series.finished:
        return [Conclusion("Is it finished?", "bad", advice), trust]
    if series.tunes:
        return [tuning_answer(series, rows, finals), trust]
    answers = [_best(series, rows) if any(row.best for row in rows) else _none_met(usable), trust]
    if short := [_shortfall(row) for row in rows if row.load == "missed"]:
        answers.append(Conclusion("Where did it fall short?", "unsure", first_of(short, 4, "\n")))
    return answers


def _sureness(rows: list[PointResult], found: Capacity | None) -> Conclusion:
    findings = found.findings if found else [finding for row in rows for finding in row.findings]
    beyond = [str(finding) for finding in findings if finding.code == "beyond_probes"][:1]
    told = beyond or ["It lies within what the calibration probed."]
    told += [] if found else ["sweep.csv and each point's report have the intervals."]
    return Conclusion(
        "How sure is the prediction?", "unsure" if beyond else "good", "\n".join(told)
    )


def _shortfall(row: PointResult) -> str:
    attainment = row.cells.get("attainment")
    attained = "" if attainment is None else f", {percent(attainment)} attained"
    return f"{row.label}: {result_text(row)}{attained}"


def _none_met(rows: list[PointResult]) -> Conclusion:
    if any(row.capacity and row.load == "unknown" for row in rows):
        text = (
            "No search found a capacity: the loads that were met had too few requests to pass. "
            "Raise search.budget, or lower slo.attainment."
        )
        return Conclusion(_MOST, "unsure", text)
    text = "No point was valid, kept up, gave good answers and met any SLO that was set."
    rates = [row.cells["sustained_per_s"] or 0 for row in rows if row.verdict.overloaded]
    if rate := max(rates, default=0):
        text += (
            f" Overloaded, the server finished up to {number(rate)} requests/s; sweep below that."
        )
    return Conclusion(_MOST, "bad", text)


def _best(series: Series, rows: list[PointResult]) -> Conclusion:
    """Its figures are the means of its repeats."""
    best = [row for row in rows if row.best]
    first, per_gpu = best[0], best[0].ranked_per_gpu
    for_each = " per GPU" if per_gpu else ""

    gains = margins(rows) if series.in_turns and not first.cells["predicted"] else []

    def mean(name: str) -> float:
        return fmean(row.cells.get(name) or 0 for row in best)

    if first.capacity is not None:
        others = [row for row in rows if row.load == "met" and not row.best]
        rivals = _rivals(first, others, per_gpu)
        does = "needs the fewest" if first.capacity.sizing else f"takes the most{for_each}"
        rivals = "" if first.capacity.sizing or gains else rivals
        told = f"{first.label} {does}.{rivals}\n{first.capacity.answer}"
        return _with_doubts(told, rows, gains)
    predicted = "predicted " * first.cells["predicted"]
    if mean("output_tokens_per_s"):
        what, unit = f"most {predicted}output", "tokens/s"
        rate = mean("output_tokens_per_s_per_gpu" if per_gpu else "output_tokens_per_s")
    else:  # as for embeddings
        what, unit = f"highest {predicted}throughput", "requests/s"
        rate = mean("requests_per_s") / (mean("gpus") if per_gpu else 1)
    within = " that met the SLO" if first.verdict.slo else ""
    told = f"The {what}{within} was {number(rate)} {unit}{for_each}, at {first.label}."
    if any(row.verdict.slo and row.verdict.slo.result != "pass" for row in best):
        whys = {row.verdict.slo and row.verdict.slo.reason for row in best}
        why = next(text for reason, text in SLO_REASONS.items() if reason in whys)
        told += f" That is no promise, since {why}."
    if refused := fmean(row.summary.refused_share for row in best if row.summary):
        told += f" The server refused {percent(refused)} of its requests."
    if speed := mean("tokens_per_s_per_user_p50"):
        told += f" Each user got {number(speed)} tokens/s."
    if cost := mean("cost_per_million_output_tokens"):
        told += f" A million output tokens cost {number(cost)}."
    if not per_gpu:
        key = "sweep.variants.NAME.telemetry.gpus" if VARIANT in first.point.settings else None
        told += f" To rank per GPU, give {key or 'telemetry.gpus'} to `tokenstorm report`."
    return _with_doubts(told, rows, gains)


def _with_doubts(
    told: str, rows: list[PointResult], gains: list[tuple[PointResult, Contrast]]
) -> Conclusion:
    best, doubts = [row for row in rows if row.best], list[str]()
    for row, gain in [(row, gain) for row, gain in gains if gain.is_clear][:_MOST_RIVALS]:
        told += f"\nThat is {gain_text(gain)} than at {row.label} ({interval_text(gain)})."
    if close := [
        f"{row.label} ({interval_text(gain)})" for row, gain in gains if not gain.is_clear
    ]:
        doubts.append(
            f"It cannot be told apart from {first_of(close, _MOST_RIVALS, '; ')}. More "
            "sweep.repeats would narrow that."
        )
    if codes := list(caveats(finding for row in best for finding in row.findings)):
        doubts.append(f"Before you rely on that point, read its warnings: {', '.join(codes)}.")
    if wrong := [row.label for row in rows if row.wrong_answers and row.layout == best[0].layout]:
        doubts.append(
            f"The same server gave WRONG ANSWERS at {first_of(wrong, 3)}; fix that first."
        )
    return Conclusion(_MOST, "unsure" if doubts else "good", "\n".join([told, *doubts]))


def _rivals(best: PointResult, others: list[PointResult], per_gpu: bool) -> str:
    """Other searches that may truly take as much."""

    def end(row: PointResult, name: str) -> float:
        gpus = (row.cells["gpus"] or 1) if per_gpu else 1
        return float(row.cells[name] or row.cells["capacity"]) / gpus

    least = end(best, "interval_low")
    close = [row.label for row in others if end(row, "interval_high") >= least]
    return f" Its interval overlaps that of {first_of(close, 3)}." if close else ""
