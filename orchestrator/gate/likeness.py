"""Whether two results did the same work, as planned and as it turned out."""

import math
import re
from statistics import fmean, median_low

from orchestrator.console import percent
from orchestrator.gate.outcomes import Outcome, Sample
from orchestrator.study.resuming import differences
from workers.model.target import Json

_LENGTH_TOLERANCE, _CACHE_TOLERANCE = 0.05, 0.05
_WORKLOAD = (
    *("models", "dataset.", "load.", "events", "searched."),
    *(f"target.{name}" for name in ("api", "stream", "n", "extra_body")),
)
_ONLY_CHANGES = {
    f"load.{name}" for name in ("duration", "requests", "warmup", "drain", "answer_time")
}
_ONLY_CHANGES.add("target.api_key_env")
_OF_A_TENANTS_TARGET = re.compile(r"dataset\.(mix|chains)\..+\.(url|headers|api_key_\w+|slo)\b")
_UNREMARKABLE = ("dataset.salt", "output.", "sweep.")


def setup_changes(before: Sample, after: Sample) -> tuple[list[str], list[str]]:
    """The differences in set-up that change the model or the workload, and the others."""
    if before.setup == after.setup:
        return [], []
    found = differences(before.setup, after.setup)
    keys = [key for key in found if not key.startswith(_UNREMARKABLE)]
    workload = [key for key in keys if key.startswith(_WORKLOAD) and key not in _ONLY_CHANGES]
    workload = [key for key in workload if not _OF_A_TENANTS_TARGET.match(key)]
    if "load.stages" in workload and _stages(before.setup) == _stages(after.setup):
        workload.remove("load.stages")
    return [found[key] for key in workload], [found[key] for key in keys if key not in workload]


def same_workload(first: Outcome, second: Outcome) -> bool:
    """A point that has no set-up, since it was never run, agrees with any."""
    kinds = {(each.kind, each.predicted) for each in (first, second)}
    if len(kinds) > 1 or first.points.keys() != second.points.keys():
        return False
    pairs = ((samples[0], second.points[point][0]) for point, samples in first.points.items())
    return not any(setup_changes(a, b)[0] for a, b in pairs if a.setup and b.setup)


def unlike_work(before: list[Sample], after: list[Sample]) -> str | None:
    """How the repeats of one workload still differ in what the server had to do."""
    for kind in sorted(before[0].lengths.keys() & after[0].lengths.keys()):
        old, new = (fmean(each.lengths.get(kind, 0) for each in side) for side in (before, after))
        if abs(new - old) > (_LENGTH_TOLERANCE + _length_noise(before[0], after[0], kind)) * old:
            return f"The achieved {kind} length differs: {old:,.1f} tokens, then {new:,.1f}"
    old, new = _cache_share(before), _cache_share(after)
    if _cache_differs(before, after) and _remembers(before if old > new else after):
        return (
            f"The server had {percent(old)} of the prompts' tokens cached, and now {percent(new)}."
            " If it remembers an earlier run, run both with dataset.cache_bust=true and no"
            " dataset.salt; if not, its prefix cache has changed"
        )
    return None


def lost_cache(levels: list[list[list[Sample]]], after: list[Sample]) -> str | None:
    """How the cached share fell below a level, which is the median of some results' repeats."""
    for results in levels:
        old, new = median_low(map(_cache_share, results)), _cache_share(after)
        before = next(each for each in results if _cache_share(each) == old)
        if new < old and _cache_differs(before, after) and not _remembers(before):
            return (
                f"The prefix cache got worse: {percent(old)} of the prompts' tokens were cached, "
                f"and now {percent(new)}"
            )
    return None


def _cache_share(repeats: list[Sample]) -> float:
    return fmean(each.cache_share or 0 for each in repeats)


def _cache_differs(before: list[Sample], after: list[Sample]) -> bool:
    firsts = before[0], after[0]
    # Some servers leave the count out when it is 0.
    if any(s.cache_share is None for s in firsts) and not any(s.cached_unplanned for s in firsts):
        return False
    by_chance = 0.5 / math.sqrt(_fewest(*firsts))
    return abs(_cache_share(after) - _cache_share(before)) > _CACHE_TOLERANCE + by_chance


def _remembers(repeats: list[Sample]) -> bool:
    """Whether the server may have had prompts cached from an earlier run."""
    return any(
        each.cached_unplanned or (each.cache_share or 0) > each.own_cache_share + _CACHE_TOLERANCE
        for each in repeats
    )


def _stages(setup: Json) -> list[Json]:
    """With each duration as a share of the whole, so that a run can be made longer."""
    stages = setup["load"]["stages"]
    whole = sum(stage["duration"] or 0 for stage in stages) or 1
    return [stage | {"duration": round((stage["duration"] or 0) / whole, 3)} for stage in stages]


def _fewest(before: Sample, after: Sample) -> int:
    return max(1, min(before.requests, after.requests))


def _length_noise(before: Sample, after: Sample, kind: str) -> float:
    """How far a mean length may stray by chance, if lengths vary by as much as their mean."""
    dataset = after.setup["dataset"]
    drawn = any(dataset[key] for key in ("path", "source", "mix", "turns"))
    drawn |= dataset["kind"] == "agent" or after.setup["load"]["canaries"] > 0
    if isinstance(dataset[f"{kind}_tokens"], int) and not drawn:
        return 0
    # With one seed, the shorter run's requests are among the longer run's.
    shared = before.setup["seed"] == after.setup["seed"] and "searched" not in after.setup
    variance = abs(1 / before.requests + (-1 if shared else 1) / after.requests)
    return max(1 / math.sqrt(_fewest(before, after)), 3 * math.sqrt(variance))
