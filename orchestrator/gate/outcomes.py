"""Reads any result (a run, a sweep or a search) as points with measures, ready to be compared."""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import islice

import msgspec

from orchestrator.console import shown
from orchestrator.errors import Exit, InputError
from orchestrator.findings import Severity
from orchestrator.gate.measures import FEWEST_SAMPLES, Measure, run_measures
from orchestrator.judge.intervals import SECTIONS, t_value
from orchestrator.judge.slo import allows
from orchestrator.reducer.reduce import summary_of
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, SERIES, Manifest, read_manifest
from orchestrator.store.summary import (
    Summary,
)
from orchestrator.store.verdict import Verdict
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.point import cache_hit_share
from orchestrator.study.points import look_alike_marks
from orchestrator.study.search import whole_time
from orchestrator.study.series import read_series, runs_in
from workers.model.target import Json

ACCEPTED = "accepted.json"  # marks a result as the reference for those after it
_PREDICTED_NOISE = 0.015  # of a twin's capacity, from its seed


@dataclass(frozen=True)
class Sample:
    """One run or one search."""

    measures: dict[str, Measure] = field(default_factory=dict)  # by stable keys, like "tpot.p50"
    setup: Json = field(default_factory=dict)  # the scenario, versions and nodes
    lengths: dict[str, float] = field(default_factory=dict)  # mean tokens, as achieved
    requests: int = 0  # that were answered
    unanswered: int = 0
    # Each tenant's unanswered requests, and of how many.
    by_tenant: dict[str, tuple[int, int]] = field(default_factory=dict)
    buffered: bool = False  # its tokens came in bursts
    verdict: Verdict | None = None  # a run's
    # Its limits and target as they were judged, which `report` can change. A tenant's is by its name.
    slos: dict[str | None, tuple[dict[str, float], float]] = field(default_factory=dict)
    within: tuple[str, ...] = ()  # the tenants that met their targets as measured
    problem: str | None = None  # why it cannot be compared
    exit_code: Exit = Exit.INVALID  # of the gate, for that problem
    cache_share: float | None = None  # of the prompts' tokens
    cached_unplanned: bool = False  # the server knew prompts that the plan does not repeat
    # The most of that share that the run itself explains; an earlier run may explain the rest.
    own_cache_share: float = 1
    diagnosis: Diagnosis | None = None  # of a run; a search has that of its point at the capacity
    extent: tuple[str, float] | None = None  # the key that says how long it ran, and its value
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # of predicted measures


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    kind: str
    start_ns: int
    labels: dict[str, str]
    points: dict[str, list[Sample]]  # a sample for each repeat
    accepted: bool = False
    predicted: bool = False

    @property
    def usable(self) -> bool:
        return not any(sample.problem for samples in self.points.values() for sample in samples)


def is_result(folder: Folder) -> bool:
    return folder.has(MANIFEST) or folder.has(SERIES)


def read_outcome(folder: Folder) -> Outcome:
    if not is_result(folder):
        raise InputError(f"{folder} holds no run, sweep or search.")
    accepted = folder.has(ACCEPTED)
    if folder.has(MANIFEST):
        manifest = read_manifest(folder)
        labels = manifest.scenario.output.labels
        only = {"": [_sample(folder)]}
        return Outcome(folder, "run", manifest.start_ns, labels, only, accepted, manifest.predicted)
    series = read_series(folder)
    points: dict[str, list[Sample]] = {"": [_sample(folder)]} if series.kind == "search" else {}
    swept = series.points if series.kind == "sweep" else []
    swept = [point for point in swept if point.stage in (None, "final")]  # a tuning's answer
    for point, mark in zip(swept, look_alike_marks(swept), strict=True):
        name = ", ".join(f"{key}={shown(value)}" for key, value in sorted(point.settings.items()))
        code = _exit_code(failed=point.exit_code == Exit.TARGET_FAILED)
        absent = Sample(problem=point.error or "it was not run", exit_code=code)
        sample = _sample(folder / point.dir) if point.dir else absent
        points.setdefault(name + mark, []).append(sample)
    points = points or {"": [Sample(problem="it was not run")]}
    labels = series.scenario.output.labels
    predicted = any(read_manifest(run).predicted for run in islice(runs_in(folder), 1))
    return Outcome(folder, series.kind, series.start_ns, labels, points, accepted, predicted)


def accept(folder: Folder) -> None:
    if (outcome := read_outcome(folder)).predicted:
        raise InputError(f"{folder} cannot be a reference: it is a prediction.")
    samples = [each for repeats in outcome.points.values() for each in repeats]
    if problem := next((sample.problem for sample in samples if sample.problem), None):
        raise InputError(f"{folder} cannot be a reference: {problem.rstrip('.')}.")
    folder.write_json(ACCEPTED, {"accepted": True})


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
    verdict, answered, tokens = summary.verdict, summary.answered, summary.tokens
    nodes = {of: sorted({e.node for e in getattr(manifest, of)}) for of in ("clients", "servers")}
    setup: Json = asdict(manifest.scenario) | {"versions": manifest.versions, "nodes": nodes}
    setup["load"]["scale"] = manifest.scenario.load.scale or 1
    setup["models"] = [dataset.model for dataset in manifest.datasets]
    if problem := _problem(summary):
        return Sample(setup=setup, verdict=verdict, problem=problem[1], exit_code=problem[0])
    lengths = {
        "input": (tokens.input or 0) / summary.requests.ok,
        "output": ((tokens.output or 0) - tokens.output_without_answer) / answered,
    }
    judged = [(None, summary.slo), *summary.tenants.items()]
    return Sample(
        run_measures(summary, manifest),
        setup,
        lengths,
        answered,
        unanswered=summary.demanded - answered + summary.answers.bad,
        by_tenant={
            name: (own.judged - own.right, own.judged)
            for name, own in summary.groups.get("dataset", {}).items()
        },
        buffered=bool(summary.found("stream_buffered")),
        verdict=verdict,
        slos={tenant: (own.limits, own.target) for tenant, own in judged if own},
        within=tuple(
            name
            for name, own in summary.tenants.items()
            if own.reason == "too_short" and allows(own.target, own.miss_share)
        ),
        cache_share=cache_hit_share(summary),
        cached_unplanned=bool(summary.found("prompts_cached")),
        own_cache_share=_own_cache_share(summary, manifest),
        diagnosis=summary.diagnosis,
        extent=_extent(summary, manifest),
        intervals=_predicted_intervals(summary),
    )


def _predicted_intervals(summary: Summary) -> dict[str, tuple[float, float]]:
    if (prediction := summary.prediction) is None:
        return {}
    found = {
        f"{metric}.{column}": interval
        for metric, columns in prediction.latency_ms.items()
        for column, interval in columns.items()
    }
    if tokens := prediction.throughput.get("output_tokens_per_s"):
        found["tokens"] = tokens
    if (slo := summary.slo) and slo.interval:
        found[f"attainment.{slo.limits}"] = slo.interval
    return found


def _own_cache_share(summary: Summary, manifest: Manifest) -> float:
    new_salt = manifest.scenario.dataset.salt in (None, manifest.run_id)
    if new_salt and all(dataset.salted or not dataset.rows for dataset in manifest.datasets):
        return 1  # no earlier run sent these prompts
    return (summary.sessions and summary.sessions.ideal_cache_hit_share) or 0


def _extent(summary: Summary, manifest: Manifest) -> tuple[str, float] | None:
    """None where stages or a trace decide it."""
    if not manifest.steady:
        return None
    load = manifest.scenario.load
    if load.duration and not load.requests:
        return "load.duration", load.duration
    return "load.requests", load.requests or summary.demanded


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
    if summary.answered < FEWEST_SAMPLES:
        return Exit.INVALID, f"only {summary.answered} requests succeeded, too few to compare"
    return None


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
    tried = series.points_at(found.capacity)
    hardest = [p for p in tried if found.replayed and p.since_s == found.replayed.since_s]
    run = _sample(folder / (found.confirm_dir or (hardest or tried or series.points)[-1].dir or ""))
    setup |= {name: run.setup.get(name) for name in ("versions", "nodes", "models")}
    setup["searched"] = {"over": found.over, "slo": setup["slo"], "tenant": found.tenant}
    setup["searched"]["tenants"] = msgspec.to_builtins(found.tenants)
    if replayed := found.replayed:  # a busiest stretch is judged more strictly than a whole trace
        setup["searched"]["replayed"] = replayed.part
    setup["load"][found.over] = None  # it only says where the search starts
    if found.tenant:
        setup["dataset"]["chains" if found.counts_sessions else "mix"][found.tenant]["rate"] = None
    measures = _search_measures(found, found.capacity, run)
    extent = "search.budget", whole_time(series.scenario, replayed).left_s
    intervals = {"estimate": found.interval} if found.predicted and found.interval else {}
    return Sample(
        measures,
        setup,
        run.lengths,
        run.requests,
        diagnosis=run.diagnosis,
        extent=extent,
        intervals=intervals,
    )


def _search_measures(found: Capacity, capacity: float, run: Sample) -> dict[str, Measure]:
    if found.predicted:  # its interval is the twin's error, and no noise between two searches
        return {
            "estimate": Measure(
                "Estimate",
                found.estimate or capacity,
                _PREDICTED_NOISE,
                found.over != "replicas",
                chief=True,
            )
        }
    most = found.interval[1] if found.interval else found.high or capacity
    measures = {"capacity": Measure("Capacity", capacity, math.log(most / capacity) / 2, True)}
    chief: str | None = "capacity"
    if found.estimate and found.interval and found.interval[0]:
        noise = math.log(most / found.interval[0]) / 2 / t_value(SECTIONS - 1)
        measures[chief := "estimate"] = Measure("Estimate", found.estimate, noise, True)
    if (
        found.over == "concurrency"
        and not (found.limits or found.tenants)
        and "tokens" in run.measures
    ):
        measures[chief := "tokens"] = run.measures["tokens"]  # it looked for the most throughput
    elif found.over == "concurrency" and most - capacity <= 1:
        chief = None  # streams are whole, so no longer search can be more exact
    return {name: replace(measure, chief=name == chief) for name, measure in measures.items()}
