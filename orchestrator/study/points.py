"""The points of a sweep or a search with their results, and which of them is best."""

import math
from collections import Counter
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import msgspec

from orchestrator.console import shown
from orchestrator.errors import Exit
from orchestrator.judge.contrast import Contrast, contrasts
from orchestrator.judge.ranking import Candidate, best
from orchestrator.reducer.reduce import summary_of
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SUMMARY
from orchestrator.store.summary import Summary
from orchestrator.study.answer import with_answer
from orchestrator.study.capacity import CAPACITY, Capacity, read_capacity
from orchestrator.study.conclude import priced_sizing, with_demand
from orchestrator.study.finals import finals_of
from orchestrator.study.point import LESS_WORK, OTHER_WORK, PointResult, with_unfair_marks
from orchestrator.study.series import Point, Series, read_series


def reprice_search(folder: Folder, series: Series) -> None:
    """Bring capacity.json in line with a GPU count or a price that was given after the search."""
    keys, found = series.scenario.telemetry, read_capacity(folder)
    if found and found.sizing:
        each = (
            math.ceil(keys.gpus / series.scenario.twin.replicas)
            if keys.gpus
            else found.sizing.gpus_each
        )
        folder.write_json(
            CAPACITY, with_answer(priced_sizing(found, each, keys.price_per_gpu_hour))
        )
        return
    if not (found and found.capacity and (gpus := keys.gpus or found.gpus)):
        return
    cost = cost_per_million(keys.price_per_gpu_hour, gpus, found.output_tokens_per_s)
    priced = msgspec.structs.replace(
        found,
        gpus=gpus,
        capacity_per_gpu=found.capacity / gpus,
        cost_per_million_output_tokens=cost,
    )
    unpriced = found.demand and keys.price_per_gpu_hour and not found.demand.cost_per_hour
    if priced != found or unpriced:
        best = [row for row in read_points(folder, series, found) if row.best]
        served_per_s = best[0].cells["requests_per_s"] if best else None
        folder.write_json(CAPACITY, with_demand(series.scenario, priced, served_per_s))


def read_point(parent: Folder, point: Point, mark: str = "") -> PointResult:
    if point.dir is None:
        return PointResult(point, None, None, mark)
    folder = parent / point.dir
    summary = summary_of(folder) if folder.has(SUMMARY) else None
    findings = tuple(summary.findings if summary else ())
    met: list[Summary] = []
    if found := read_capacity(folder):
        inner = read_points(folder, read_series(folder), found)
        findings = next((row.findings for row in inner if row.best), ())
        at_low = [row for row in inner if found.low in row.point.settings.values()]
        met = [row.summary for row in at_low if row.summary and row.holds]
    return PointResult(point, summary, found, mark, findings=findings, highest_met=[None, *met][-1])


def read_points(folder: Folder, series: Series, found: Capacity | None) -> list[PointResult]:
    """A sweep's best point is its winner, and a search's is the last that met its capacity."""
    if series.kind == "search":
        marks = ["" if p.since_s is None else f" from {shown(p.since_s)} s" for p in series.points]
        rows = [read_point(folder, *each) for each in zip(series.points, marks, strict=True)]
        at_capacity = [
            row for row in rows if found and found.capacity in row.point.settings.values()
        ]
        last = [row for row in at_capacity if row.load == "met"][-1:]
        return [replace(row, best=any(row is each for each in last)) for row in rows]
    if series.tunes:
        rows = with_unfair_marks([read_point(folder, point) for point in series.points], LESS_WORK)
        finals = finals_of(rows) if series.finished else None
        won = {row.point.name for row in finals.winner.rows} if finals else set()
        return [replace(row, best=row.point.name in won) for row in rows]
    marks = look_alike_marks(series.points)
    rows = [read_point(folder, *each) for each in zip(series.points, marks, strict=True)]
    groups = by_setting(rows := with_unfair_marks(rows, OTHER_WORK))
    # At a lower load, a layout that gave wrong answers may have had too few canaries to show it.
    wrong = {row.layout for row in rows if row.wrong_answers or row.unfair}
    winner = best(
        [[_candidate(row) for row in repeats if row.layout not in wrong] for repeats in groups]
    ) or best([list(map(_candidate, repeats)) for repeats in groups])
    if winner is None or not series.finished:
        return rows
    return [
        replace(
            row, best=place == winner.place and row.load == "met", ranked_per_gpu=winner.per_gpu
        )
        for place, repeats in enumerate(groups)
        for row in repeats
    ]


def by_setting(rows: list[PointResult]) -> list[list[PointResult]]:
    """Each point of a grid, as its repeats."""
    return [list(same) for _, same in groupby(rows, lambda row: (row.point.settings, row.mark))]


def margins(rows: list[PointResult]) -> list[tuple[PointResult, Contrast]]:
    """Of a sweep's best point over each other one that met its load in every round, nearest first."""
    groups = [
        same
        for same in by_setting(rows)
        if all(row.load == "met" and not (row.unfair or row.wrong_answers) for row in same)
    ]
    won = [place for place, same in enumerate(groups) if same[0].best]
    if not won or len(groups) < 2 or len(groups[0]) < 2:
        return []
    per_gpu = groups[won[0]][0].ranked_per_gpu
    scores = [[_candidate(row).score(per_gpu=per_gpu) for row in same] for same in groups]
    if not all(map(all, scores)):
        return []
    gains = zip(groups, contrasts(list(zip(*scores, strict=True)), won[0]), strict=True)
    return sorted(((same[0], gain) for same, gain in gains if not same[0].best), key=itemgetter(1))


def _candidate(row: PointResult) -> Candidate:
    if row.capacity and (sizing := row.capacity.sizing):  # which wins by needing little
        return Candidate(row.load, None, sizing.load / (row.capacity.gpus or sizing.replicas))
    return Candidate(row.load, *map(row.cells.get, Candidate._fields[1:]))


def exit_code_of_series(series: Series, rows: list[PointResult], found: Capacity | None) -> Exit:
    """A point that misses its load is a result of a sweep or a search, and so no error."""
    if found and series.finished:
        return found.exit_code
    if series.tunes and series.finished:  # and so is a setting that fails
        if series.budget_needed_s or all(row.is_in_doubt for row in rows if row.point.dir):
            return Exit.INVALID
        if any(row.usable for row in rows):
            return Exit.OK
    codes = [row.exit_code or 0 for row in rows if row.exit_code != Exit.MISSED]
    return Exit(max([*codes, Exit.OK if series.finished else Exit.INVALID]))


def look_alike_marks(points: list[Point]) -> list[str]:
    """Different points of a sweep can have the same settings once secrets are masked.

    The second of those gets the mark " (2)", and so on. Repeats of a point share its mark.
    """
    seen, marks = Counter[str](), []
    for point in points:
        seen[label := str(point.settings)] += point.repeat == 1
        marks.append(f" ({seen[label]})" if seen[label] > 1 else "")
    return marks
