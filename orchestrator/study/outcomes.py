"""Reads any result (a run, a sweep or a search) as points with measures, ready to be compared."""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import product

from orchestrator.console import shown
from orchestrator.errors import Exit, InputError
from orchestrator.findings import Severity
from orchestrator.judge.intervals import SECTIONS, t_value
from orchestrator.reducer.reduce import summary_of
from orchestrator.scenario.schema import limits_text
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, SERIES, Manifest, read_manifest
from orchestrator.store.summary import METRIC_NAMES, Figures, Headline, Intervals, Summary
from orchestrator.store.verdict import Verdict
from orchestrator.study.capacity import read_capacity
from orchestrator.study.points import look_alike_marks
from orchestrator.study.series import read_series
from workers.model.target import Json

_LATENCIES = ("ttft_from_due", "tpot", "e2e_from_due")
_FEWEST_SAMPLES, _MOST_TURNS = 5, 8
_BUSY_CORRELATION = 200  # requests that are worth one independent sample


@dataclass(frozen=True)
class Measure:
    title: str
    value: float
    noise: float | None  # the standard error of its logarithm within the run; None if unknown
    higher_is_better: bool = False
    is_share: bool = False
    in_doubt: bool = False  # our own delay could have moved it


@dataclass(frozen=True)
class Sample:
    """One run or one search."""

    measures: dict[str, Measure] = field(default_factory=dict)  # by stable keys, like "tpot.p50"
    setup: Json = field(default_factory=dict)  # the scenario, versions and nodes
    lengths: dict[str, float] = field(default_factory=dict)  # mean tokens, as achieved
    requests: int = 0
    verdict: Verdict | None = None  # a run's
    # Its limits and target as they were judged, which `report` can change. A tenant's is by its name.
    slos: dict[str | None, tuple[dict[str, float], float]] = field(default_factory=dict)
    problem: str | None = None  # why it cannot be compared
    exit_code: Exit = Exit.INVALID  # of the gate, for that problem


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    kind: str
    start_ns: int
    labels: dict[str, str]
    points: dict[str, list[Sample]]  # a sample for each repeat

    @property
    def usable(self) -> bool:
        return not any(sample.problem for samples in self.points.values() for sample in samples)


def is_result(folder: Folder) -> bool:
    return folder.has(MANIFEST) or folder.has(SERIES)


def read_outcome(folder: Folder) -> Outcome:
    if not is_result(folder):
        raise InputError(f"{folder} holds no run, sweep or search.")
    if folder.has(MANIFEST):
        manifest = read_manifest(folder)
        labels = manifest.scenario.output.labels
        return Outcome(folder, "run", manifest.start_ns, labels, {"": [_sample(folder)]})
    series = read_series(folder)
    points: dict[str, list[Sample]] = {"": [_sample(folder)]} if series.kind == "search" else {}
    swept = series.points if series.kind == "sweep" else []
    for point, mark in zip(swept, look_alike_marks(swept), strict=True):
        name = ", ".join(f"{key}={shown(value)}" for key, value in sorted(point.settings.items()))
        code = _exit_code(failed=point.exit_code == Exit.TARGET_FAILED)
        absent = Sample(problem=point.error or "it was not run", exit_code=code)
        sample = _sample(folder / point.dir) if point.dir else absent
        points.setdefault(name + mark, []).append(sample)
    points = points or {"": [Sample(problem="it was not run")]}
    return Outcome(folder, series.kind, series.start_ns, series.scenario.output.labels, points)


def read_history(folder: Folder, depth: int = 2) -> list[Outcome]:
    """The results in a folder, or a level below, oldest first."""
    found = []
    for inner in (folder / entry.base_name for entry in folder.entries() if not entry.is_file):
        if is_result(inner):
            try:
                found.append(read_outcome(inner))
            except InputError as error:
                found.append(Outcome(inner, "damaged", 0, {}, {"": [Sample(problem=str(error))]}))
        elif depth > 1:
            found += read_history(inner, depth - 1)
    return sorted(found, key=lambda outcome: outcome.start_ns)


def _exit_code(*, failed: bool) -> Exit:
    return Exit.TARGET_FAILED if failed else Exit.INVALID


def _sample(folder: Folder) -> Sample:
    if folder.has(SERIES):
        return _search_sample(folder)
    if not folder.has(MANIFEST):
        return Sample(problem="its folder is missing")
    if (manifest := read_manifest(folder)).state == "running":
        return Sample(problem="the run is incomplete")
    return _run_sample(summary_of(folder), manifest)


def _run_sample(summary: Summary, manifest: Manifest) -> Sample:
    verdict, answered, slo = summary.verdict, summary.answered, summary.slo
    nodes = {of: sorted({e.node for e in getattr(manifest, of)}) for of in ("clients", "servers")}
    setup = asdict(manifest.scenario) | {"versions": manifest.versions, "nodes": nodes}
    setup["models"] = [dataset.model for dataset in manifest.datasets]
    if problem := _problem(summary):
        return Sample(setup=setup, verdict=verdict, problem=problem[1], exit_code=problem[0])

    measures = latency_measures(summary.latency_ms, summary.intervals_ms, steady=manifest.steady)
    for name, measure in measures.items():
        measures[name] = replace(measure, in_doubt=not verdict.can_use(f"latency_ms.{name}"))
    for turn, group in list(summary.groups.get("turn", {}).items())[:_MOST_TURNS]:
        # A failed turn ends its conversation, so the pooled figures flatter a failing server.
        if (ttft := group.latency_ms.ttft_from_due).count >= _FEWEST_SAMPLES and ttft.p50:
            title = f"{METRIC_NAMES['ttft_from_due']} p50 of turn {turn}, ms"
            in_doubt = not verdict.can_use("latency_ms.ttft_from_due.p50")
            measures[f"turn.{turn}"] = Measure(title, ttft.p50, _spread(ttft), in_doubt=in_doubt)
    if tokens_per_s := summary.throughput.output_tokens_per_s:
        # An open loop's throughput is what we offered; a closed loop's is as noisy as its latency.
        pace = measures.get("e2e_from_due.p50")
        noise = pace.noise if pace and manifest.closed_loop else None
        measures["tokens"] = Measure("Output tokens/s", tokens_per_s, noise, True)
    served = answered / summary.demanded
    noise = math.sqrt((1 - served) / answered)
    measures["successes"] = Measure("Successes", served, noise, True, True)
    if slo and slo.attainment is not None and slo.interval:
        share, title = max(slo.attainment, 1e-3), f"Attainment of {limits_text(slo.limits)}"
        noise = (slo.interval[1] - slo.interval[0]) / share / 2 / t_value(SECTIONS - 1)
        in_doubt = not verdict.can_use("slo")
        measures[f"attainment.{slo.limits}"] = Measure(title, share, noise, True, True, in_doubt)
    tokens = summary.tokens
    lengths = {
        "input": (tokens.input or 0) / summary.requests.ok,
        "output": ((tokens.output or 0) - tokens.output_without_answer) / answered,
    }
    judged = [(None, slo), *summary.tenants.items()]
    slos = {tenant: (own.limits, own.target) for tenant, own in judged if own}
    return Sample(measures, setup, lengths, answered, verdict, slos)


def _problem(summary: Summary) -> tuple[Exit, str] | None:
    """Why a run cannot be compared, with the gate's exit code for that."""
    verdict = summary.verdict

    def told(severity: Severity) -> str:
        return " ".join(str(each) for each in summary.findings if each.severity == severity)

    if verdict.exit_code == Exit.TARGET_FAILED:
        return Exit.TARGET_FAILED, told("failed")
    if verdict.answers == "wrong":
        return Exit.MISSED, summary.found("answers_wrong", "answers_crossed")[0].message
    if verdict.usable == "none" or verdict.ending == "interrupted":
        return Exit.INVALID, told("invalid") or "it was interrupted"
    if summary.answered < _FEWEST_SAMPLES:
        return Exit.INVALID, f"only {summary.answered} requests succeeded, too few to compare"
    return None


def latency_measures(
    latencies: Headline[Figures], intervals: Headline[Intervals], *, steady: bool = True
) -> dict[str, Measure]:
    measures = {}
    for metric, percentile in product(_LATENCIES, Intervals.__struct_fields__):
        latency, noise = getattr(latencies, metric), None
        if not (figure := getattr(latency, percentile)):
            continue
        if (interval := getattr(getattr(intervals, metric), percentile)) and interval[0]:
            noise = math.log(interval[1] / interval[0]) / 2 / t_value(SECTIONS - 1)
        elif percentile == "p50":  # with no interval, only a shift past the whole spread counts
            noise = _spread(latency)
            if not steady:  # such a run never has intervals, so assume a busy queue's noise
                noise /= math.sqrt(max(1, latency.count / _BUSY_CORRELATION))
        title = f"{METRIC_NAMES[metric]} {percentile}, ms"
        measures[f"{metric}.{percentile}"] = Measure(title, figure, noise)
    return measures


def _spread(latency: Figures) -> float:
    """The standard deviation of the logarithm of one request's latency."""
    return math.log((latency.p90 or 1) / (latency.p50 or 1)) / 1.28


def _search_sample(folder: Folder) -> Sample:
    series, found = read_series(folder), read_capacity(folder)
    setup = asdict(series.scenario)
    if not series.finished or found is None:
        died = any(point.exit_code == Exit.TARGET_FAILED for point in series.points[-1:])
        code = _exit_code(failed=died)
        return Sample(setup=setup, problem="the search did not finish", exit_code=code)
    if found.wrong_answers_at and found.exit_code != Exit.TARGET_FAILED:
        problem = f"WRONG ANSWERS at {found.wrong_answers_at:,g} {found.unit}"
        return Sample(setup=setup, problem=problem, exit_code=Exit.MISSED)
    if found.exit_code or found.capacity is None:
        no_load_met = not found.exit_code and found.low is None
        failed = no_load_met or found.exit_code == Exit.TARGET_FAILED
        return Sample(setup=setup, problem=found.answer, exit_code=_exit_code(failed=failed))
    best = [p for p in series.points if p.dir and found.capacity in p.settings.values()][-1]
    run = _sample(folder / (best.dir or ""))
    setup |= {name: run.setup.get(name) for name in ("versions", "nodes", "models")}
    setup["searched"] = {"over": found.over, "slo": setup["slo"]}
    most = found.interval[1] if found.interval else found.high or found.capacity
    noise = math.log(most / found.capacity) / 2
    measures = {"capacity": Measure("Capacity", found.capacity, noise, True)}
    if found.estimate and found.interval and found.interval[0]:
        noise = math.log(most / found.interval[0]) / 2 / t_value(SECTIONS - 1)
        measures["estimate"] = Measure("Estimate", found.estimate, noise, True)
    if found.over == "concurrency" and not found.limits and "tokens" in run.measures:
        measures["tokens"] = run.measures["tokens"]  # this search looked for the most throughput
    return Sample(measures, setup, run.lengths, run.requests)
