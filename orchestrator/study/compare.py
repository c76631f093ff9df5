"""Compares results, and says which differences are real.

Everything is done on logarithms, so a difference is a ratio. Noise comes from within each run, or,
given three or more results or repeats, from how they differ among themselves if that is more. The
more measures we look at, the likelier that one strays by chance, so their intervals widen together
(Bonferroni) to keep false alarms under 5% for the comparison as a whole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean, stdev
from typing import Literal, NamedTuple

from orchestrator.errors import Exit
from orchestrator.judge.intervals import SECTIONS, t_value
from orchestrator.store.verdict import Verdict
from orchestrator.study.outcomes import Measure, Outcome, Sample
from orchestrator.study.resuming import differences

# The gate cannot pass while a measure whose key ends like one of these is in doubt.
CHIEF = (".p50", "capacity", "estimate")
_FLAGGED = 3  # a change stays flagged for this many results, and is then the new level
_FALSE_ALARMS = 0.05
_SHARE_TOLERANCE, _LENGTH_TOLERANCE = 0.01, 0.05
_WORKLOAD = ("dataset.", "load.", "target.api", "target.stream", "target.n", "searched.")
_ONLY_CHANGES = {f"load.{name}" for name in ("duration", "requests", "warmup", "drain")}
_ONLY_CHANGES.add("target.api_key_env")
_UNREMARKABLE = ("dataset.salt", "output.", "sweep.")

Change = Literal["worse", "better", ""]


@dataclass(frozen=True)
class Difference:
    point: str
    measure: str  # its key
    title: str
    base: float
    new: float
    interval: tuple[float, float] | None  # of new / base; None if the noise is unknown
    verdict: Change
    is_share: bool = False
    unjudged: Literal["our_delay", "too_short"] | None = None


@dataclass
class Comparison:
    baselines: list[Outcome]
    new: Outcome
    tolerance: float
    differences: list[Difference] = field(default_factory=list)
    problems: list[tuple[Exit, str]] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    undecided: bool = False

    @property
    def exit_code(self) -> Exit:
        worse = any(difference.verdict == "worse" for difference in self.differences)
        return max([Exit.MISSED if worse else Exit.OK, *(code for code, _ in self.problems)])


class _Pair(NamedTuple):
    point: str
    measure: str
    before: list[list[Measure]]  # the repeats of each earlier result
    after: list[Measure]


def baselines_for(new: Outcome, history: Sequence[Outcome], last: int) -> list[Outcome]:
    """The latest usable results before `new` that have the same workload as the very latest.

    There are at least `_FLAGGED`, so that one from before a recent change is among them.
    """
    earlier = [o for o in history if o.start_ns < new.start_ns and o.kind == new.kind and o.usable]
    return [outcome for outcome in earlier if _same_workload(outcome, earlier[-1])][
        -max(last, _FLAGGED) :
    ]


def compare(baselines: list[Outcome], new: Outcome, tolerance: float, last: int = 7) -> Comparison:
    result = Comparison(baselines, new, tolerance)
    if not baselines or baselines[-1].kind != new.kind:
        found = f"is a {baselines[-1].kind}" if baselines else "has no earlier valid one"
        message = f"The new result is a {new.kind}, and the baseline {found}."
        result.problems.append((Exit.INVALID, message))
        return result
    pairs: list[_Pair] = []
    for point in baselines[-1].points | new.points:
        before = [outcome.points[point] for outcome in baselines if point in outcome.points]
        after = new.points.get(point, [])
        if _comparable(result, point, before[-1] if before else [], after):
            if missed := _newly_missed(before, after):
                _problem(result, point, Exit.MISSED, missed)
            every = [sample for samples in [*before[-1:], after] for sample in samples]
            for name in after[0].measures:
                if all(name in sample.measures for sample in every):
                    old = [measures for each in before if (measures := _measures(each, name))]
                    pairs.append(_Pair(point, name, old, _measures(after, name)))
    looks = max(2, sum(pair.after[0].noise is not None for pair in pairs))
    result.differences = [_difference(pair, tolerance, looks, last) for pair in pairs]
    in_doubt = [
        d for d in result.differences if d.unjudged == "our_delay" and d.measure.endswith(CHIEF)
    ]
    if in_doubt and not result.exit_code:
        result.undecided = True
        for d in in_doubt:
            text = f"{d.title} is not judged: our own delay could have moved it"
            _problem(result, d.point, Exit.INVALID, text)
    result.changes = list(dict.fromkeys(result.changes))
    return result


def _newly_missed(before: list[list[Sample]], after: list[Sample]) -> str | None:
    """How the server misses a load that it met in one of the last results, if it plainly does."""

    def overloaded(repeats: list[Sample]) -> bool:
        return all(sample.verdict and sample.verdict.overloaded for sample in repeats)

    if overloaded(after) and not all(map(overloaded, before[-_FLAGGED:])):
        queued = any(sample.verdict and sample.verdict.server == "queue_grew" for sample in after)
        how = "its queue grows" if queued else "it keeps refusing requests"
        return f"The server no longer keeps up: {how}"
    for tenant, slo in after[0].slos.items():
        alike = [each for each in before[-_FLAGGED:] if each[0].slos.get(tenant) == slo]
        if all(_slo_was(sample, tenant) == "failed" for sample in after) and any(
            all(_slo_was(sample, tenant) == "met" for sample in each) for each in alike
        ):
            whose = "The SLO" if tenant is None else f"The SLO of {tenant}"
            return f"{whose} was met before, and is now missed"
    return None


def _slo_was(sample: Sample, tenant: str | None) -> Literal["met", "failed"] | None:
    """A run too short to pass has still met its SLO, if it met its load."""
    verdict = sample.verdict or Verdict()
    slo = verdict.slo if tenant is None else verdict.tenants.get(tenant)
    if slo is None:
        return None
    if slo.result == "fail":
        return "failed"
    return "met" if slo.result == "pass" or verdict.load == "met" else None


def _problem(result: Comparison, point: str, code: Exit, text: str) -> bool:
    result.problems.append((code, f"{f'At {point}: ' if point else ''}{text.rstrip('.')}."))
    return False


def _measures(repeats: list[Sample], name: str) -> list[Measure]:
    return [sample.measures[name] for sample in repeats if name in sample.measures]


def _workload_changes(before: Sample, after: Sample) -> tuple[list[str], list[str]]:
    """The differences in set-up that change the workload, and the others."""
    found = differences(before.setup, after.setup)
    keys = [key for key in found if not key.startswith(_UNREMARKABLE)]
    workload = [key for key in keys if key.startswith(_WORKLOAD) and key not in _ONLY_CHANGES]
    return [found[key] for key in workload], [found[key] for key in keys if key not in workload]


def _same_workload(first: Outcome, second: Outcome) -> bool:
    return first.points.keys() == second.points.keys() and not any(
        _workload_changes(samples[0], second.points[point][0])[0]
        for point, samples in first.points.items()
    )


def _comparable(result: Comparison, point: str, before: list[Sample], after: list[Sample]) -> bool:
    problem = partial(_problem, result, point)
    if wrong := [sample for sample in after if sample.exit_code == Exit.MISSED]:
        return problem(Exit.MISSED, wrong[0].problem or "")  # whatever the baseline is
    if not after or not before:
        side = "new result" if before else "baseline"
        return problem(Exit.INVALID, f"The point is missing from the {side}")
    base_problem = next((sample.problem for sample in before if sample.problem), None)
    failed_before = any(sample.exit_code == Exit.TARGET_FAILED for sample in before)
    for sample in sorted(after, key=lambda sample: -sample.exit_code):
        if sample.exit_code == Exit.TARGET_FAILED and not failed_before:
            return problem(Exit.TARGET_FAILED, f"Newly failed: {sample.problem}")
        if sample.problem:
            return problem(Exit.INVALID, f"The new result cannot be used: {sample.problem}")
    if base_problem:
        return problem(Exit.INVALID, f"The baseline cannot be used: {base_problem}")

    workload, others = _workload_changes(before[0], after[0])
    result.changes += others
    if workload:
        return problem(Exit.INVALID, f"The workloads differ: {'; '.join(workload)}")
    for kind in before[0].lengths.keys() & after[0].lengths.keys():
        old, new = (fmean(each.lengths.get(kind, 0) for each in side) for side in (before, after))
        chance = 1 / math.sqrt(min(before[0].requests, after[0].requests))  # noise, if lengths vary
        dataset, canaries = after[0].setup["dataset"], after[0].setup["load"]["canaries"]
        fixed = isinstance(dataset[f"{kind}_tokens"], int) and not (dataset["path"] or canaries)
        if abs(new - old) > (_LENGTH_TOLERANCE + (0 if fixed else chance)) * old:
            lengths = f"{old:,.1f} tokens, then {new:,.1f}"
            return problem(Exit.INVALID, f"The achieved {kind} length differs: {lengths}")
    return True


def _level(measures: list[Measure]) -> tuple[float, float | None]:
    """The mean logarithm of some repeats, and its standard error."""
    logs = [math.log(m.value) for m in measures]
    noises = [m.noise for m in measures if m.noise is not None]
    if len(noises) < len(measures):
        return fmean(logs), None
    noise = max(math.sqrt(fmean(noise**2 for noise in noises)), stdev(logs) if len(logs) > 2 else 0)
    return fmean(logs), noise / math.sqrt(len(logs))


def _difference(pair: _Pair, tolerance: float, looks: int, last: int) -> Difference:
    """Goes through the earlier results in order, to find the level to compare the new one with.

    A result that was itself flagged is left out of the level, or the change would count as noise.
    If later results return to the level, it was noise after all and is put back. If they stay
    changed, they become the new level.
    """
    nights = [repeats for repeats in pair.before if not any(m.in_doubt for m in repeats)]
    if not nights or any(measure.in_doubt for measure in pair.after):
        unjudged = _compared(pair, tolerance, looks)
        return replace(unjudged, interval=None, verdict="", unjudged="our_delay")
    level, way = nights[:1], ""
    flagged: list[list[Measure]] = []
    for night in nights[1:]:
        found = _compared(pair._replace(before=level[-last:], after=night), tolerance, looks)
        if found.verdict != way:
            level, flagged = level + flagged, []
        (flagged if (way := found.verdict) else level).append(night)
        if len(flagged) == _FLAGGED:
            level, flagged = flagged, []
    return _compared(pair._replace(before=level[-last:]), tolerance, looks)


def _compared(pair: _Pair, tolerance: float, looks: int) -> Difference:
    point, name, before, after = pair
    olds, (new, new_noise) = [_level(repeats) for repeats in before], _level(after)
    old, old_noise = fmean(level for level, _ in olds), olds[-1][1]
    confidence, interval = 1 - _FALSE_ALARMS / looks, None
    verdict: Change = ""
    if old_noise is not None and new_noise is not None:
        noise = math.hypot(old_noise / math.sqrt(len(olds)), new_noise)
        half = t_value(SECTIONS - 1, confidence) * noise
        if len(olds) > 2:
            nightly = stdev(level for level, _ in olds) * math.sqrt(1 + 1 / len(olds))
            half = max(half, t_value(len(olds) - 1, confidence) * nightly)
        interval = math.exp(new - old - half), math.exp(min(50, new - old + half))
        tolerance = min(tolerance, _SHARE_TOLERANCE) if after[0].is_share else tolerance
        if abs(new - old) > half and abs(math.expm1(new - old)) > tolerance:
            verdict = "better" if (new > old) == after[0].higher_is_better else "worse"
    levels, first = (math.exp(old), math.exp(new)), after[0]
    found = Difference(point, name, first.title, *levels, interval, verdict, first.is_share)
    return found if interval else replace(found, unjudged="too_short")
