"""Reads any result (a run, a sweep or a search) as points with measures, ready to be compared."""

import math
from dataclasses import dataclass, field

from orchestrator.capacity.series import CAPACITY, read_series
from orchestrator.console import shown
from orchestrator.errors import Exit, InputError
from orchestrator.reducer.intervals import SECTIONS, t_value
from orchestrator.reducer.summary import SUMMARY, exit_code
from orchestrator.reports.publish import publish
from orchestrator.reports.wording import limits_text
from orchestrator.run.manifest import MANIFEST, Manifest, read_manifest
from orchestrator.run.output import SERIES
from orchestrator.storage import Folder
from workers.orders import Json

_LATENCIES = {"ttft_from_due": "TTFT", "tpot": "TPOT", "e2e_from_due": "End to end"}
_FEWEST_SAMPLES = 5
_BUSY_CORRELATION = 200  # requests that are worth one independent sample


@dataclass(frozen=True)
class Measure:
    value: float
    noise: float | None  # the standard error of its logarithm within the run; None if unknown
    higher_is_better: bool = False
    is_share: bool = False


@dataclass(frozen=True)
class Sample:
    """One run or one search."""

    measures: dict[str, Measure] = field(default_factory=dict)
    setup: Json = field(default_factory=dict)  # the scenario, versions and nodes
    lengths: dict[str, float] = field(default_factory=dict)  # mean tokens, as achieved
    requests: int = 0
    growing: bool = False
    problem: str | None = None
    failed: bool = False  # the problem is the server's, not the measurement's


@dataclass(frozen=True)
class Outcome:
    folder: Folder
    kind: str
    start_ns: int
    labels: dict[str, str]
    points: dict[str, list[Sample]]  # a sample for each repeat

    @property
    def sound(self) -> bool:
        return not any(sample.problem for samples in self.points.values() for sample in samples)


def is_result(folder: Folder) -> bool:
    return folder.has(MANIFEST) or folder.has(SERIES)


def read_outcome(folder: Folder) -> Outcome:
    if not is_result(folder):
        raise InputError(f"{folder} holds no run, sweep or search.")
    if folder.has(MANIFEST):
        manifest = read_manifest(folder)
        labels = manifest.scenario["output"]["labels"]
        return Outcome(folder, "run", manifest.start_ns, labels, {"": [_sample(folder)]})
    series = read_series(folder)
    points: dict[str, list[Sample]] = {"": [_sample(folder)]} if series.kind == "search" else {}
    for point in series.points if series.kind == "sweep" else ():
        name = ", ".join(f"{key}={shown(value)}" for key, value in sorted(point.settings.items()))
        absent = Sample(
            problem=point.error or "it was not run", failed=point.exit_code == Exit.TARGET_FAILED
        )
        points.setdefault(name, []).append(_sample(folder / point.dir) if point.dir else absent)
    points = points or {"": [Sample(problem="it was not run")]}
    return Outcome(
        folder, series.kind, series.start_ns, series.scenario["output"]["labels"], points
    )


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


def _sample(folder: Folder) -> Sample:
    if folder.has(SERIES):
        return _search_sample(folder)
    if not folder.has(MANIFEST):
        return Sample(problem="its folder is missing")
    if (manifest := read_manifest(folder)).state == "running":
        return Sample(problem="the run is incomplete")
    summary = folder.read_json(SUMMARY) if folder.has(SUMMARY) else publish(folder)
    return _run_sample(summary, manifest)


def _run_sample(summary: Json, manifest: Manifest) -> Sample:
    code, ok, slo = exit_code(summary), summary["requests"]["ok"], summary["slo"]
    nodes = {
        kind: sorted({entry.node for entry in getattr(manifest, kind)})
        for kind in ("clients", "servers")
    }
    setup = manifest.scenario | {"versions": manifest.versions, "nodes": nodes}
    setup["models"] = [dataset.model for dataset in manifest.datasets]
    if code == Exit.TARGET_FAILED:
        problem = summary["state_detail"] or "no request succeeded"
        return Sample(setup=setup, problem=problem, failed=True)
    if code in (Exit.INVALID, Exit.INTERRUPTED):
        problem = next(iter(summary["validity"]["reasons"]), "the run was interrupted")
        return Sample(setup=setup, problem=problem)
    if ok < _FEWEST_SAMPLES:
        return Sample(setup=setup, problem=f"only {ok} requests succeeded, too few to compare")

    measures = latency_measures(summary, steady=manifest.steady)
    if tokens_per_s := summary["throughput"]["output_tokens_per_s"]:
        # An open loop's throughput is what we offered; a closed loop's is as noisy as its latency.
        pace = measures.get("End to end p50, ms") if manifest.closed_loop else None
        measures["Output tokens/s"] = Measure(tokens_per_s, pace.noise if pace else None, True)
    unserved = summary["requests"]["unfinished"] + summary["held_back"]
    served = ok / (ok / (1 - summary["failure_share"]) + unserved)
    measures["Successes"] = Measure(served, math.sqrt(max(0, 1 - served) / ok), True, True)
    if slo and slo["attainment"] is not None:
        share = max(slo["attainment"], 1e-3)
        noise = (slo["interval"][1] - slo["interval"][0]) / share / 2 / t_value(SECTIONS - 1)
        measures[f"Attainment of {limits_text(slo['limits'])}"] = Measure(share, noise, True, True)
    lengths = {kind: (summary["tokens"][kind] or 0) / ok for kind in ("input", "output")}
    return Sample(measures, setup, lengths, ok, bool(summary["queue_growth_ms_per_s"]))


def latency_measures(summary: Json, *, steady: bool = True) -> dict[str, Measure]:
    measures = {}
    for metric, name in _LATENCIES.items():
        latency = summary["latency_ms"][metric]
        for percentile, interval in summary["intervals_ms"][metric].items():
            if not latency[percentile]:
                continue
            noise = None
            if interval and interval[0]:
                noise = math.log(interval[1] / interval[0]) / 2 / t_value(SECTIONS - 1)
            elif percentile == "p50":  # a short run still shows a shift past its whole spread
                noise = math.log(latency["p90"] / latency["p50"]) / 1.28
                if not steady:  # then length is not what it lacks; assume a busy queue
                    noise /= math.sqrt(max(1, latency["count"] / _BUSY_CORRELATION))
            measures[f"{name} {percentile}, ms"] = Measure(latency[percentile], noise)
    return measures


def _search_sample(folder: Folder) -> Sample:
    series = read_series(folder)
    if not series.finished or not folder.has(CAPACITY):
        died = any(point.exit_code == Exit.TARGET_FAILED for point in series.points[-1:])
        return Sample(setup=series.scenario, problem="the search did not finish", failed=died)
    found = folder.read_json(CAPACITY)
    if found["exit_code"] or found["capacity"] is None:
        nothing_held = not found["exit_code"] and found["low"] is None
        failed = nothing_held or found["exit_code"] == Exit.TARGET_FAILED
        return Sample(setup=series.scenario, problem=found["answer"], failed=failed)
    best = [p for p in series.points if p.dir and found["capacity"] in p.settings.values()][-1]
    run = _sample(folder / (best.dir or ""))
    setup = series.scenario | {
        name: run.setup.get(name) for name in ("versions", "nodes", "models")
    }
    setup["searched"] = {"over": found["over"], "slo": series.scenario["slo"]}
    noise = math.log((found["high"] or found["capacity"]) / found["capacity"]) / 2
    measures = {"Capacity": Measure(found["capacity"], noise, True)}
    if found["over"] == "concurrency" and not found["limits"]:  # a plateau, whose height matters
        measures |= {name: m for name, m in run.measures.items() if name == "Output tokens/s"}
    return Sample(measures, setup, run.lengths, run.requests)
