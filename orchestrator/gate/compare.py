"""The gate: holds a result against the earlier ones of its model and workload.

It passes only if no measure is worse, and the chief ones rule out a step. Where the noise between
results forbids that, it passes and says so. levels.py and noise.py have the statistics.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from orchestrator.errors import Exit
from orchestrator.gate.comparison import Comparison, Difference, Doubt
from orchestrator.gate.levels import MANY_TIMES, Level, Reading, Rules, reading_of
from orchestrator.gate.likeness import same_workload
from orchestrator.gate.noise import MEMORY, learn
from orchestrator.gate.outcomes import Outcome, Sample
from orchestrator.gate.problems import check_measures, check_point, note_problem
from orchestrator.gate.work import work_changes

_TAIL_REQUESTS = 100  # beyond a percentile, so that one stall does not decide it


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
            note_problem(
                result,
                "",
                Exit.INVALID,
                f"The new result is a {new.kind}, and the baseline {found}",
            )
            return result
        latest, readings = self.results[-1], _readings(new)
        points = [point for point in latest.points | new.points if check_point(result, point)]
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
            check_measures(result, point)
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


def _explain(result: Comparison, point: str) -> None:
    changed = [
        each for each in result.differences if each.point == point and (each.verdict or each.doubt)
    ]
    if changed or result.exit_code == Exit.MISSED:
        crept = any(each.creep for each in changed)
        earlier = result.baselines[:1] if crept else result.baselines[-result.rules.last :]
        before = [sample for each in earlier for sample in each.points.get(point, [])]
        result.work += work_changes(before, result.new.points[point], point, result.rules.tolerance)
