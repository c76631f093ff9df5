"""The gate: holds a result against the earlier ones of its model and workload.

It passes only if no measure is worse, and the chief ones rule out a step. Where the noise between
results forbids that, it passes and says so. levels.py and noise.py have the statistics.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
from scipy import special

from orchestrator.errors import Exit
from orchestrator.gate.levels import FLAGGED, MANY_TIMES, Change, Level, Reading, Rules, reading_of
from orchestrator.gate.likeness import lost_cache, same_workload, setup_changes, unlike_work
from orchestrator.gate.noise import MEMORY, learn
from orchestrator.gate.outcomes import Outcome, Sample
from orchestrator.gate.work import WorkChange, work_changes
from orchestrator.judge.slo import tenant_name
from orchestrator.store.verdict import SloResult, Verdict

_TAIL_REQUESTS = 100  # beyond a percentile, so that one stall does not decide it
_LEAST_UNANSWERED, _FAR_MORE, _BY_CHANCE = 0.02, 10, 0.001

Doubt = Literal["many_times", "our_delay", "too_short", "unsteady"]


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
    creep: bool = False  # `base` is the reference, since the recent results hide the change
    doubt: Doubt | None = None  # why it keeps the gate from passing, though it is not flagged
    longer: float = 1  # by what factor runs must grow to settle it
    spread: float = 0  # between results
    may_hide_step: bool = False  # that spread is so wide that a step could pass

    @property
    def name(self) -> str:
        return _name_at(self.point, self.title)

    @property
    def ratio(self) -> float:
        return _ratio(self.new, self.base)


@dataclass(frozen=True)
class Miss:
    """By how much a prediction missed a measurement."""

    point: str
    measure: str
    title: str
    predicted: float
    interval: tuple[float, float]
    measured: float
    chief: bool

    @property
    def name(self) -> str:
        return _name_at(self.point, self.title)

    @property
    def error(self) -> float:
        return _ratio(self.predicted, self.measured) - 1

    @property
    def held(self) -> bool:
        return self.interval[0] <= self.measured <= self.interval[1]


@dataclass(frozen=True)
class TenantResult:
    point: str
    tenant: str
    before: SloResult | None  # in the latest baseline, if that had the same SLO
    result: SloResult
    is_new_miss: bool

    @property
    def title(self) -> str:
        return _name_at(self.point, f"The SLO of {tenant_name(self.tenant)}")

    @property
    def told(self) -> str:
        words = {"pass": "met", "fail": "MISSED", "inconclusive": "inconclusive"}
        if self.before == self.result:
            return f"{words[self.result]}, as in the baseline"
        before = f"; in the baseline it was {words[self.before].lower()}" if self.before else ""
        return words[self.result] + before


@dataclass
class Comparison:
    baselines: list[Outcome]
    new: Outcome
    rules: Rules
    differences: list[Difference] = field(default_factory=list)
    problems: list[tuple[Exit, str]] = field(default_factory=list)
    slos: list[TenantResult] = field(default_factory=list)  # if there are several tenants
    changes: list[str] = field(default_factory=list)
    work: list[WorkChange] = field(default_factory=list)  # behind the measures that changed
    unlike: bool = False  # it did other work or lost something, so it cannot join the baseline
    of_prediction: bool = False  # with a measurement, so it has `misses` and no `differences`
    misses: list[Miss] = field(default_factory=list)

    @property
    def undecided(self) -> list[Difference]:
        """The measures that keep it from passing, if nothing else does."""
        decided = self.problems or any(d.verdict == "worse" for d in self.differences)
        return [] if decided else [d for d in self.differences if d.doubt]

    @property
    def exit_code(self) -> Exit:
        if self.undecided or any(miss.chief and not miss.held for miss in self.misses):
            return Exit.INVALID
        worse = any(difference.verdict == "worse" for difference in self.differences)
        return max([Exit.MISSED if worse else Exit.OK, *(code for code, _ in self.problems)])


def _name_at(point: str, title: str) -> str:
    return f"{point}: {title}" if point else title


def _ratio(value: float, base: float) -> float:
    """Infinite from a share of 0 to any other."""
    return value / base if base else math.inf if value else 1


def baselines_for(new: Outcome, history: Sequence[Outcome]) -> list[Outcome]:
    """The usable results before `new` with its model and workload.

    If there is none, the latest of its kind, so that the comparison can say how they differ.
    """
    earlier = [o for o in history if o.start_ns < new.start_ns and o.kind == new.kind and o.usable]
    earlier = [outcome for outcome in earlier if outcome.predicted == new.predicted]
    return [outcome for outcome in earlier if same_workload(outcome, new)] or earlier[-1:]


def compare(
    baselines: list[Outcome],
    new: Outcome,
    tolerance: float = Rules.tolerance,
    last: int = Rules.last,
    noise: float = Rules.noise,
) -> Comparison:
    baseline = _Baseline(Rules(tolerance, last, noise))
    for outcome in baselines:
        baseline.add(outcome)
    return baseline.judge(new)


def compare_each(history: Sequence[Outcome], rules: Rules) -> list[Comparison]:
    """Each result against those before it with its model and workload, in one pass."""
    baselines: list[_Baseline] = []
    judged = []
    for outcome in history:
        alike = (each for each in baselines if same_workload(each.results[-1], outcome))
        if not outcome.usable:  # it may have failed before its model was known
            own = [each for each in baselines if each.results[-1].predicted == outcome.predicted]
            fallback = own[-1] if own else _Baseline(rules)
            judged.append(next(alike, fallback).judge(outcome))
            continue
        if (baseline := next(alike, None)) is None:
            baselines.append(baseline := _Baseline(rules))
        judged.append(baseline.add(outcome))
    return judged


@dataclass
class _Baseline:
    """What the results of one workload have shown, since the last that a user accepted."""

    rules: Rules
    results: list[Outcome] = field(default_factory=list)
    levels: dict[tuple[str, str], Level] = field(default_factory=dict)
    nights: int = 0  # the results that the levels have seen, accepted or not

    def add(self, new: Outcome) -> Comparison:
        found, readings = self.judge(new), _readings(new)
        if new.accepted:
            self.results = []
            for level in self.levels.values():
                level.restart([])
        elif found.unlike:
            return found
        self.results.append(new)
        self.nights += 1
        keys = [(point, name) for point, name in readings if not _in_doubt(new.points[point], name)]
        tested = _tested(readings)
        for key in keys:
            self.levels.setdefault(key, Level(self.rules)).add(readings[key], tested, self.nights)
        # A share's noise is that of its few misses, so it tells nothing of another measure's.
        shares = [key for key in keys if readings[key].measure.is_share]
        self._learn([key for key in keys if key not in shares])
        for key in shares:
            self._learn([key])
        return found

    def _learn(self, keys: list[tuple[str, str]]) -> None:
        levels = [self.levels[key] for key in keys]
        nights = range(max(0, self.nights - MEMORY) + 1, self.nights + 1)
        moves = np.array([level.moves(nights) for level in levels]).T
        for level, noise in zip(levels, learn(moves) if levels else [], strict=True):
            level.noise = noise

    def judge(self, new: Outcome) -> Comparison:
        result = Comparison(list(self.results), new, self.rules)
        if not self.results or self.results[-1].kind != new.kind:
            found = f"is a {self.results[-1].kind}" if self.results else "has no earlier valid one"
            _problem(
                result,
                "",
                Exit.INVALID,
                f"The new result is a {new.kind}, and the baseline {found}",
            )
            return result
        latest, readings = self.results[-1], _readings(new)
        points = [point for point in latest.points | new.points if _check(result, point)]
        result.changes = list(dict.fromkeys(result.changes))
        before, tested = _readings(latest), _tested(readings)
        itself = latest.start_ns == new.start_ns and all(  # a copy, so there is no noise
            math.isclose(before[key].value, readings[key].value, rel_tol=1e-6)
            for key in before.keys() & readings.keys()
        )
        for (point, name), reading in readings.items():
            if point in points and (point, name) in before:
                level = self.levels.get((point, name))
                if level and level.kept and not _in_doubt(new.points[point], name):
                    each = _difference(point, name, level, reading, tested, settled=itself)
                else:
                    each = _left_in_doubt(point, name, before[point, name], reading)
                result.differences.append(each)
        for point in points:
            _check_measures(result, point)
            _explain(result, point)
        return result


def _readings(outcome: Outcome) -> dict[tuple[str, str], Reading]:
    """Of the measures that every repeat has, by point and key."""
    return {
        (point, name): reading_of([sample.measures[name] for sample in repeats])
        for point, repeats in outcome.points.items()
        for name in repeats[0].measures
        if all(name in sample.measures for sample in repeats)
    }


def _tested(readings: dict[tuple[str, str], Reading]) -> int:
    return max(1, sum(reading.error is not None for reading in readings.values()))


def _in_doubt(repeats: list[Sample], name: str) -> bool:
    return any(sample.measures[name].in_doubt for sample in repeats)


def _difference(
    point: str, name: str, level: Level, new: Reading, tested: int, *, settled: bool
) -> Difference:
    shift, measure = level.shift(new, tested), new.measure
    change, interval = measure.sign * shift.size, None
    if shift.margin is not None:
        interval = math.exp(change - shift.margin), math.exp(min(50, change + shift.margin))
    # Sampling error falls with the root of a run's length, and matters until other noise is greater.
    least = min(each.error or 0 for each in level.kept[-level.rules.last :])
    error, between = max(new.error or 0, least), max(Rules.noise, level.rules.noise)
    if level.noise.is_wide:
        between = math.sqrt(max(between**2, level.spread**2 - error**2))
    longer, needed = (error / between) ** 2, measure.chief and not settled
    doubt: Doubt | None = None
    if not shift.verdict and shift.size > math.log(MANY_TIMES):
        doubt, longer = "many_times", _TAIL_REQUESTS / measure.requests_beyond
    elif needed and shift.undecided and longer > 1:
        doubt = "too_short"
    elif needed and shift.undecided and (not interval or shift.size > math.log1p(level.rules.step)):
        doubt = "unsteady"  # no run would decide a smaller change, so that passes with a warning
    return Difference(
        point,
        name,
        measure.title,
        shift.base,
        new.value,
        interval,
        shift.verdict,
        measure.is_share,
        unjudged=None if interval else "too_short",
        creep=shift.creep,
        doubt=doubt,
        longer=longer,
        spread=level.spread,
        may_hide_step=needed and shift.may_hide_step and longer <= 1,
    )


def _left_in_doubt(point: str, name: str, old: Reading, new: Reading) -> Difference:
    measure, many_times = new.measure, new.log - old.log > math.log(MANY_TIMES)
    doubt: Doubt | None = "our_delay" if measure.chief or many_times else None
    figures = point, name, measure.title, old.value, new.value
    return Difference(*figures, None, "", measure.is_share, "our_delay", doubt=doubt)


def _problem(result: Comparison, point: str, code: Exit, text: str) -> bool:
    result.problems.append((code, f"{f'At {point}: ' if point else ''}{text.rstrip('.')}."))
    return False


def _check(result: Comparison, point: str) -> bool:
    """Notes a point's problems, and returns whether its measures can be compared."""
    problem = partial(_problem, result, point)
    before, after = (each.points.get(point, []) for each in (result.baselines[-1], result.new))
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

    workload, others = setup_changes(before[0], after[0])
    result.changes += others
    if workload:
        return problem(Exit.INVALID, f"The workloads differ: {'; '.join(workload)}")
    if unlike := unlike_work(before, after) or unlike_work(
        result.baselines[0].points[point], after
    ):
        result.unlike = True
        return problem(Exit.INVALID, unlike)
    recent = [each.points[point] for each in result.baselines[-FLAGGED:]]
    if lost := lost_cache([recent, [result.baselines[0].points[point]]], after):
        result.unlike = True
        problem(Exit.MISSED, lost)
    if broken := _newly_broken(recent, after):
        result.unlike = True
        problem(Exit.MISSED, broken)
    if overloaded := _newly_overloaded(recent, after):
        problem(Exit.MISSED, overloaded)
    tenants = [name for name in after[0].slos if name is not None and len(after[0].slos) > 2]
    missed = [name for name in (*tenants, None) if _is_newly_missed(recent, after, name)]
    result.slos += [
        _tenant_result(point, name, before[0], after, name in missed) for name in tenants
    ]
    for name in () if overloaded else [name for name in missed if name is not None] or missed:
        whose = "The SLO" if name is None else f"The SLO of {tenant_name(name)}"
        problem(Exit.MISSED, f"{whose} was met before, and is now missed")
    return True


def _tenant_result(
    point: str, name: str, before: Sample, after: list[Sample], is_new_miss: bool
) -> TenantResult:
    def result(sample: Sample) -> SloResult:
        return sample.verdict.tenants[name].result if sample.verdict else "inconclusive"

    results = set(map(result, after))
    alike = before.slos.get(name) == after[0].slos[name]
    now = results.pop() if len(results) == 1 else "inconclusive"
    return TenantResult(point, name, result(before) if alike else None, now, is_new_miss)


def _check_measures(result: Comparison, point: str) -> None:
    """Notes those that the baseline has and the new result lacks."""

    def titles(repeats: list[Sample]) -> dict[str, str]:
        """An attainment stands for any other, since `report` may judge by other limits."""
        return {
            name.partition(".{")[0]: measure.title
            for name, measure in repeats[0].measures.items()
            if all(name in sample.measures for sample in repeats)
        }

    before = result.baselines[-1].points[point]
    old, new = titles(before), titles(result.new.points[point])
    optional = {name for s in before for name, measure in s.measures.items() if measure.optional}
    if not (lost := [name for name in old if name not in new and name not in optional]):
        return
    result.unlike = True
    if any(name.endswith(("ttft_from_due.p50", "tpot.p50")) for name in lost):
        _problem(result, point, Exit.MISSED, "Answers are no longer streamed")
    else:  # a regression may be the cause, and must not be hidden
        code = Exit.MISSED if result.exit_code == Exit.MISSED else Exit.INVALID
        _problem(result, point, code, f"The new result lacks {'; '.join(old[n] for n in lost)}")


def _explain(result: Comparison, point: str) -> None:
    changed = [
        each for each in result.differences if each.point == point and (each.verdict or each.doubt)
    ]
    if changed or result.exit_code == Exit.MISSED:
        crept = any(each.creep for each in changed)
        earlier = result.baselines[:1] if crept else result.baselines[-result.rules.last :]
        before = [sample for each in earlier for sample in each.points.get(point, [])]
        result.work += work_changes(before, result.new.points[point], point, result.rules.tolerance)


def _newly_broken(before: list[list[Sample]], after: list[Sample]) -> str | None:
    """Faults that the last results hardly had, so that their noise says nothing of them."""
    earlier = [sample for repeats in before for sample in repeats]
    if all(each.buffered for each in after) and not any(each.buffered for each in earlier):
        return "Tokens now come in bursts, so something buffers the stream"
    for tenant in ("", *after[0].by_tenant):
        (old, old_all), (new, new_all) = (_unanswered(side, tenant) for side in (earlier, after))
        far_more = new > new_all * max(_LEAST_UNANSWERED, _FAR_MORE * old / max(1, old_all))
        if (
            far_more
            and special.bdtrc(new - 1, old + new, new_all / (old_all + new_all)) <= _BY_CHANCE
        ):
            return (
                f"{new:,} of {new_all:,} requests{f' of {tenant}' * bool(tenant)} got no good answer, "
                f"against {old:,} of {old_all:,} before"
            )
    return None


def _unanswered(samples: list[Sample], tenant: str) -> tuple[int, int]:
    """Also of how many."""
    counts = [
        each.by_tenant.get(tenant, (0, 0))
        if tenant
        else (each.unanswered, each.requests + each.unanswered)
        for each in samples
    ]
    return sum(each[0] for each in counts), sum(each[1] for each in counts)


def _newly_overloaded(before: list[list[Sample]], after: list[Sample]) -> str | None:
    """How the server fails to keep up with a load that it took in one of the last results."""

    def overloaded(repeats: list[Sample]) -> bool:
        return all(sample.verdict and sample.verdict.overloaded for sample in repeats)

    if overloaded(after) and not all(map(overloaded, before)):
        queued = any(sample.verdict and sample.verdict.server == "queue_grew" for sample in after)
        how = "its queue grows" if queued else "it keeps refusing requests"
        return f"The server no longer keeps up: {how}"
    return None


def _is_newly_missed(before: list[list[Sample]], after: list[Sample], tenant: str | None) -> bool:
    alike = [each for each in before if each[0].slos.get(tenant) == after[0].slos.get(tenant)]
    return all(_slo_was(sample, tenant) == "failed" for sample in after) and any(
        all(_slo_was(sample, tenant) == "met" for sample in each) for each in alike
    )


def _slo_was(sample: Sample, tenant: str | None) -> Literal["met", "failed"] | None:
    """A run too short to pass has still met its SLO, if it met its load."""
    verdict = sample.verdict or Verdict()
    slo = verdict.slo if tenant is None else verdict.tenants.get(tenant)
    if slo is None:
        return None
    if slo.result == "fail":
        return "failed"
    return (
        "met" if slo.result == "pass" or verdict.load == "met" or tenant in sample.within else None
    )
