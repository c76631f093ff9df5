"""The points of a sweep or a search with their results, and which of them is best."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import msgspec
from msgspec.structs import asdict

from orchestrator.console import shown
from orchestrator.errors import Exit
from orchestrator.findings import Finding
from orchestrator.judge.ranking import Candidate, best
from orchestrator.reducer.reduce import summary_of
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.store.diagnosis import Cause
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SUMMARY
from orchestrator.store.summary import Summary
from orchestrator.store.verdict import LoadResult, Verdict
from orchestrator.study.capacity import (
    CAPACITY,
    Capacity,
    priced_sizing,
    read_capacity,
    with_answer,
    with_demand,
)
from orchestrator.study.series import Point, Series, read_series
from workers.model.target import Json

_OF_A_SEARCH = ["capacity", "low", "high", "limited_by", "output_tokens_per_s", "capacity_per_gpu"]
_OF_A_SEARCH += ["estimate", "gpus", "cost_per_million_output_tokens", "wrong_answers_at"]
_OF_A_SEARCH += ["predicted"]
OWN_RATE = re.compile(r"dataset\.(?:mix|chains)\.(.+)\.rate")  # the key of a tenant's
_LATENCIES = ("ttft", "ttft_from_due", "tpot", "itl", "e2e")


@dataclass(frozen=True)
class PointResult:
    """A point with its result: a run's summary, a search's capacity, or neither."""

    point: Point
    summary: Summary | None
    capacity: Capacity | None
    mark: str = ""  # see `look_alike_marks`
    best: bool = False
    ranked_per_gpu: bool = False
    findings: tuple[Finding, ...] = ()  # a search's are those of its point at the capacity

    @property
    def label(self) -> str:
        repeat = f" #{self.point.repeat}" if self.point.repeat > 1 else ""
        return (label_of(self.point.settings) or "run") + self.mark + repeat

    @property
    def verdict(self) -> Verdict:
        """A run's. For any other point it vouches for nothing."""
        return self.summary.verdict if self.summary else Verdict()

    @property
    def causes(self) -> list[Cause]:
        """Of a run's misses, or of those above a search's capacity."""
        diagnosis = (result := self.summary or self.capacity) and result.diagnosis
        return diagnosis.causes if diagnosis else []

    @property
    def exit_code(self) -> int | None:
        """`report` may have judged the run by another SLO since series.json was written."""
        if self.summary and self.point.exit_code != Exit.INTERRUPTED:
            return self.summary.exit_code
        return self.point.exit_code

    @property
    def load(self) -> LoadResult:
        if self.capacity and self.exit_code == Exit.OK:
            return self.capacity.load
        return "unknown" if self.exit_code == Exit.INTERRUPTED else self.verdict.load

    @property
    def layout(self) -> str:
        """What it has in common with the points that differ only in their load."""
        own = self.point.settings.items()
        return (
            str(
                [
                    each
                    for each in own
                    if not (each[0].startswith(("load.", "seed")) or OWN_RATE.fullmatch(each[0]))
                ]
            )
            + self.mark
        )

    @property
    def wrong_answers(self) -> bool:
        return self.verdict.answers == "wrong" or bool(
            self.capacity and self.capacity.wrong_answers_at
        )

    @property
    def usable(self) -> bool:
        """Whether it gave figures. Doubt in a latency that decides nothing leaves them usable."""
        if self.summary is None:
            return self.capacity is not None and self.exit_code == Exit.OK
        return self.verdict.can_use("slo") and self.exit_code != Exit.INTERRUPTED

    @cached_property
    def cells(self) -> Json:
        """Its figures, under the names that sweep.csv gives them."""
        if self.capacity is not None:
            return _search_cells(self.capacity)
        return {} if self.summary is None else _run_cells(self.summary)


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
    if found := read_capacity(folder):
        inner = read_points(folder, read_series(folder), found)
        findings = next((row.findings for row in inner if row.best), ())
    return PointResult(point, summary, found, mark, findings=findings)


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
    marks = look_alike_marks(series.points)
    rows = [read_point(folder, *each) for each in zip(series.points, marks, strict=True)]
    groups = [list(same) for _, same in groupby(rows, lambda row: (row.point.settings, row.mark))]
    # At a lower load, a layout that gave wrong answers may have had too few canaries to show it.
    wrong = {row.layout for row in rows if row.wrong_answers}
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


def _candidate(row: PointResult) -> Candidate:
    if row.capacity and (sizing := row.capacity.sizing):  # which wins by needing little
        return Candidate(row.load, None, sizing.load / (row.capacity.gpus or sizing.replicas))
    return Candidate(row.load, *map(row.cells.get, Candidate._fields[1:]))


def exit_code_of_series(series: Series, rows: list[PointResult], found: Capacity | None) -> Exit:
    """A point that misses its load is a result of a sweep or a search, and so no error."""
    if found and series.finished:
        return found.exit_code
    codes = [row.exit_code or 0 for row in rows if row.exit_code != Exit.MISSED]
    return Exit(max([*codes, Exit.OK if series.finished else Exit.INVALID]))


def label_of(settings: Json) -> str:
    def name(key: str) -> str:
        return f"{own[1]} rate" if (own := OWN_RATE.fullmatch(key)) else key.rpartition(".")[2]

    return ", ".join(
        shown(value) if key == "variant" else f"{name(key)} {shown(value)}"
        for key, value in settings.items()
    )


def look_alike_marks(points: list[Point]) -> list[str]:
    """Different points of a sweep can have the same settings once secrets are masked.

    The second of those gets the mark " (2)", and so on. Repeats of a point share its mark.
    """
    seen, marks = Counter[str](), []
    for point in points:
        seen[label := str(point.settings)] += point.repeat == 1
        marks.append(f" ({seen[label]})" if seen[label] > 1 else "")
    return marks


def _search_cells(found: Capacity) -> Json:
    low, high = found.interval or (None, None)
    rate, gpus, demand = found.output_tokens_per_s, found.gpus, found.demand
    return {name: getattr(found, name) for name in _OF_A_SEARCH} | {
        "interval_low": low,
        "interval_high": high,
        "output_tokens_per_s_per_gpu": rate and gpus and rate / gpus,
        "demand_replicas": demand and demand.replicas,
        "demand_gpus": demand and demand.gpus,
        "demand_cost_per_hour": demand and demand.cost_per_hour,
    }


def _economy_cells(summary: Summary) -> Json:
    """As InferenceX defines them. A user's speed is one over TPOT, so its p99 is the slow tail."""
    gpus, tpot, rates = summary.gpus, summary.latency_ms.tpot, summary.throughput
    count, cost = gpus and gpus.count, gpus and gpus.cost_per_million_output_tokens
    inputs, outputs = rates.input_tokens_per_s, rates.output_tokens_per_s
    both = inputs + outputs if inputs is not None and outputs else None
    return {
        "gpus": count,
        "input_tokens_per_s_per_gpu": inputs / gpus.count if gpus and inputs else None,
        "total_tokens_per_s_per_gpu": both / gpus.count if gpus and both else None,
        "input_tokens_per_s_per_prefill_gpu": gpus and gpus.input_tokens_per_s_per_prefill_gpu,
        "output_tokens_per_s_per_decode_gpu": gpus and gpus.output_tokens_per_s_per_decode_gpu,
        "tokens_per_s_per_user_p50": 1000 / tpot.p50 if tpot.p50 else None,
        "tokens_per_s_per_user_p99": 1000 / tpot.p99 if tpot.p99 else None,
        "cost_per_million_output_tokens": cost,
        "cost_per_million_total_tokens": cost and both and outputs and cost * outputs / both,
    }


def _run_cells(summary: Summary) -> Json:
    tokens, slo = summary.tokens, summary.slo
    hits = summary.server and summary.server.prefix_cache_hit_share
    if tokens.cached is not None and tokens.input:
        hits = tokens.cached / tokens.input
    return {
        "predicted": summary.predicted,
        "valid": summary.validity.valid,
        "planned": summary.requests.planned,
        "ok": summary.requests.ok,
        "failure_share": summary.failure_share,
        **asdict(summary.throughput),
        **{
            f"{metric}_{percentile}_ms": summary.latency_ms.figure(metric, percentile)
            for metric in _LATENCIES
            for percentile in ("p50", "p99")
        },
        "attainment": slo and slo.attainment,
        "goodput_per_s": slo and slo.goodput_per_s,
        "slo_result": slo and slo.result,
        "queue_growth_ms_per_s": summary.queue_growth_ms_per_s,
        "cache_hit_share": hits,
        "output_tokens_per_s_per_gpu": summary.gpus and summary.gpus.output_tokens_per_s_per_gpu,
        "unfinished": summary.requests.unfinished,
        "sustained_per_s": summary.overload and summary.overload.sustained_per_s,
        "bad_answers": summary.answers.bad,
        **_tenant_cells(summary),
        **_economy_cells(summary),
        **_interval_cells(summary),
    }


def _tenant_cells(summary: Summary) -> Json:
    return {
        f"{figure}.{name}": value
        for name, own in summary.tenants.items()
        for figure, value in (
            ("attainment", own.attainment),
            ("goodput_per_s", own.goodput_per_s),
            ("slo_result", own.result),
        )
        if len(summary.tenants) > 1
    }


def _interval_cells(summary: Summary) -> Json:
    """The ends of a prediction's intervals."""
    if (prediction := summary.prediction) is None:
        return {}
    ends = prediction.throughput | {
        f"{metric}_{percentile}_ms": interval
        for metric in _LATENCIES
        for percentile in ("p50", "p99")
        if (interval := prediction.latency_ms.get(metric, {}).get(percentile))
    }
    ends |= {"attainment": summary.slo.interval} if summary.slo and summary.slo.interval else {}
    return {
        f"{name}_{end}": value
        for name, both in ends.items()
        for end, value in zip(("low", "high"), both, strict=True)
    }
