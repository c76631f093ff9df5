"""Follows one measure from result to result, and says whether a new value is a real change.

Values are logarithms, signed so that more is worse. A difference is then a ratio.

A few results say little about their own noise: with three, Student's t would hide a doubling. So we
start from an assumed noise between results, or from a run's own sampling error if that is more, and
let the history correct it. It is measured by the differences between neighbours, which a slow drift
hardly inflates. Flagged results are left out of both the level and the noise.

Two questions are asked of a difference. Is it more than noise? That is held to a small share of false
alarms, divided among all measures (Bonferroni). If not, does it rule out a step of 20%? If neither
holds, the result is undecided.
"""

import math
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, median
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from orchestrator.judge.intervals import t_value
from orchestrator.study.outcomes import Measure

FLAGGED = 3  # a step stays flagged for this many results, and is then the new level
MANY_TIMES = 3  # a measure that is this many times worse is never passed
_FALSE_ALARMS = 0.003  # over all measures, for each of the levels that a result is held against
_SHARE_TOLERANCE = 0.01
_STEP_MARGIN = 1.88  # standard errors, so that a step goes unseen 3% of the time
_LEAST_MARGIN = 2.4  # standard errors that a change must exceed, however few results there are
_BY_CHANCE = 0.015  # a history shows more noise than assumed if chance gives as much this rarely
_MEDIAN_SQUARE = 0.455  # of a standard normal value
_FEWEST_FOR_MEDIAN = 12
_SLIGHT = 1.4  # margins; a gain within this may be real, where a greater one may be a lucky night
_NOISE_MEMORY = 30  # results
_LEAST_NOISE = 1e-4

Change = Literal["worse", "better", ""]


@dataclass(frozen=True)
class Rules:
    tolerance: float = 0.05  # the smallest change that counts
    last: int = 7  # results in a level
    noise: float = 0.03  # between results, until they show their own

    @property
    def step(self) -> float:
        """The change that a pass must rule out."""
        return max(0.2, self.tolerance + 0.15)


class Reading(NamedTuple):
    """A measure in one result, over its repeats."""

    measure: Measure  # of the first repeat
    log: float
    error: float | None  # the standard error that sampling alone gives it; None if unknown

    @property
    def value(self) -> float:
        return math.exp(self.measure.sign * self.log)


class Shift(NamedTuple):
    """A reading against a level."""

    base: float
    size: float
    margin: float | None  # within which it may be noise; None if the noise is unknown
    verdict: Change
    undecided: bool  # it is not flagged, yet a step is not ruled out
    creep: bool = False  # it shows only against the reference


def reading_of(repeats: list[Measure]) -> Reading:
    logs = [each.sign * math.log(each.value) for each in repeats]
    noises = [each.noise for each in repeats if each.noise is not None]
    if len(noises) < len(repeats):
        return Reading(repeats[0], fmean(logs), None)
    variance = max(fmean(n**2 for n in noises), float(np.var(logs, ddof=1)) if logs[2:] else 0)
    return Reading(repeats[0], fmean(logs), math.sqrt(variance / len(logs)))


@dataclass
class Level:
    rules: Rules
    kept: list[Reading] = field(default_factory=list)  # the unflagged ones since the last step
    _kept_at: list[int] = field(default_factory=list)  # their places among all readings
    _flagged: list[Reading] = field(default_factory=list)  # the latest, while they agree
    _way: Change = ""  # in which those changed
    _former: list[Reading] = field(default_factory=list)  # the level before a step for the worse
    # Squares of the differences between neighbours, in units of their assumed noise.
    _squares: list[float] = field(default_factory=list)  # of the kept readings
    _all_squares: list[float] = field(default_factory=list)
    _latest: Reading | None = None
    _has_gained: bool = False  # a reading has been flagged as better
    _count: int = 0

    @property
    def spread(self) -> float:
        """The noise of one result, as it is now taken to be."""
        return self._margin(1, 0.84) * self._noise(self.kept[-1])

    @property
    def excess_spread(self) -> float | None:
        """The spread of all readings, flagged ones too, if it is far more than their noise."""
        if len(self._all_squares) <= FLAGGED:
            return None
        spread = math.sqrt(median(self._all_squares) / _MEDIAN_SQUARE) * self._noise(self.kept[-1])
        return spread if spread > 1.5 * max(self.spread, self.rules.noise) else None

    def shift(self, new: Reading, measures: int) -> Shift:
        """`measures` is how many are tested at once."""
        last = self.rules.last
        recent = self._against(self.kept[-last:], new, measures, for_step=True)
        # The last two have followed a gain that was too small to flag, and the others have not.
        others = [self._against(self.kept[-2:], new, measures, for_step=True)]
        reference = self.kept[: min(last, math.ceil(len(self.kept) / 3))]
        others.append(self._against(reference, new, measures)._replace(creep=len(self.kept) > 2))
        if self._way == "better" and recent.verdict == "better":  # so the gain was no lucky night
            others.append(self._against(self._flagged, new, measures, for_step=True))
        shifts = [recent, *others]
        return min(shifts, key=lambda shift: ("worse", "better", "").index(shift.verdict))

    def add(self, new: Reading, measures: int) -> None:
        self._count += 1
        latest, self._latest = self._latest, new
        if not (self.kept and latest):
            self.restart([new])
            return
        shift = self.shift(new, measures)
        self._all_squares = self._with_square(self._all_squares, latest, new)
        way = shift.verdict or ("worse" if shift.size > math.log(MANY_TIMES) else "")
        if not way:
            self._keep(new)
            return
        if way != self._way or self._differs(self._flagged, new, measures):
            self._flagged = []
        self._way, self._flagged = way, [*self._flagged, new]
        if way == "better":
            self._has_gained = True
            undone = self._former and not self._differs(self._former, new, measures)
            if undone or len(self._flagged) > 1:
                self.restart([*self._former, new] if undone else self._flagged)
            elif -shift.size < _SLIGHT * (shift.margin or 0):  # leaving it out would hide a gain
                self.kept.append(new)
                self._kept_at.append(self._count)
        elif len(self._flagged) >= FLAGGED and not shift.creep and self._was_sudden():
            former = self.kept[-self.rules.last :]
            self.restart(self._flagged)
            self._former = former

    def restart(self, readings: list[Reading]) -> None:
        """Make these the level and the reference. What is known of the noise stays."""
        self.kept, self._flagged, self._way, self._former = readings, [], "", []
        self._kept_at = list(range(self._count - len(readings) + 1, self._count + 1))

    def _with_square(self, squares: list[float], before: Reading, new: Reading) -> list[float]:
        if new.error is None or before.error is None:
            return squares
        error = math.hypot(self._noise(before), self._noise(new))
        return [*squares, ((new.log - before.log) / error) ** 2][-_NOISE_MEMORY:]

    def _keep(self, new: Reading) -> None:
        self._squares = self._with_square(self._squares, self.kept[-1], new)
        self.kept.append(new)
        self._kept_at.append(self._count)
        self._flagged, self._way = [], ""

    def _noise(self, reading: Reading) -> float:
        """Before the history corrects it."""
        assumed = self.rules.noise * self.kept[-1].measure.sensitivity
        return max(assumed, reading.error or 0, _LEAST_NOISE)

    def _margin(self, errors: float, confidence: float) -> float:
        """A margin of so many standard errors, corrected by the history.

        Less noise than assumed is believed as far as Student's t allows. More is believed at once,
        but of a chief measure only when it is beyond chance, since a wider margin could hide a step.
        """
        count, seen = len(self._squares), fmean(self._squares or [1])
        freedom = round(2 * count**2 / (3 * count - 1))  # neighbouring differences overlap
        if seen < 1:
            return min(errors, _t_value(freedom, confidence) * math.sqrt(seen))
        if not count or (self.kept[-1].measure.chief and seen < _variance_by_chance(freedom)):
            seen = 1
        # Noise far above the assumed gets flagged itself, so the kept readings understate it. Unlike
        # bad nights it strays both ways, and then the median over all readings measures it.
        if self._has_gained and len(self._all_squares) >= _FEWEST_FOR_MEDIAN:
            whole = median(self._all_squares) / _MEDIAN_SQUARE
            seen = max(seen, whole * (whole > _variance_by_chance(len(self._all_squares) // 3)))
        return errors * math.sqrt(seen)

    def _against(
        self, level: list[Reading], new: Reading, measures: int, *, for_step: bool = False
    ) -> Shift:
        known = [each for each in level if each.error is not None]
        weights = [self._noise(each) ** -2 for each in known or level]
        base = fmean([each.log for each in known or level], weights)
        size = new.log - base
        if not known or new.error is None:
            return Shift(base, size, None, "", undecided=True)
        error = math.sqrt(1 / sum(weights) + self._noise(new) ** 2)
        # A calm history says nothing of a run whose own error is far more than theirs were.
        usual = 1.5 * median(each.error or 0 for each in known)
        unusual = math.sqrt(max(0, new.error**2 - usual**2))

        def margin(errors: float, confidence: float) -> float:
            return max(self._margin(errors, confidence) * error, errors * unusual)

        confidence = 1 - _FALSE_ALARMS / measures
        noise = margin(_z_value(confidence), confidence)
        ruled_out = math.log1p(self.rules.step) - margin(_STEP_MARGIN, 0.99)
        if for_step and new.measure.chief and ruled_out >= margin(_LEAST_MARGIN, 0.992):
            noise = min(noise, ruled_out)  # with few results, risk a false alarm and not a miss
        tolerance = min(self.rules.tolerance, _SHARE_TOLERANCE if new.measure.is_share else 1)
        if abs(size) > noise and abs(math.expm1(new.measure.sign * size)) > tolerance:
            return Shift(base, size, noise, "worse" if size > 0 else "better", undecided=False)
        return Shift(base, size, noise, "", undecided=size > ruled_out)

    def _differs(self, level: list[Reading], new: Reading, measures: int) -> bool:
        shift = self._against(level, new, measures)
        return bool(shift.verdict) or abs(shift.size) > math.log(MANY_TIMES)

    def _was_sudden(self) -> bool:
        """Whether one step explains the flagged readings clearly better than any steady climb."""
        parts = self.kept[-self.rules.last :], self._flagged
        before_at = self._kept_at[-self.rules.last :]
        at = np.array([*before_at, *range(self._count - len(parts[1]) + 1, self._count + 1)])
        logs = [each.log for part in parts for each in part]
        shapes = [at > before_at[-1], *((at - since).clip(0) for since in before_at)]
        step, *climbs = (np.polyfit(1.0 * shape, logs, 1, full=True)[1][0] for shape in shapes)
        return bool(step + 3 * self.spread**2 < min(climbs))


_t_value = cache(t_value)


@cache
def _variance_by_chance(freedom: int) -> float:
    return float(special.chdtri(freedom, _BY_CHANCE) / freedom)


@cache
def _z_value(confidence: float) -> float:
    return float(special.ndtri(confidence))
