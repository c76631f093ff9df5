"""Follows one measure from result to result, and says whether a new value is a real change.

Values are logarithms, signed so that more is worse. A difference is then a ratio.

A few results say little about their own noise: with three, Student's t would hide a doubling. So we
start from an assumed noise between results, or from a run's own sampling error if that is more, and
let the history correct it (noise.py). Flagged results are left out of the level.

Two questions are asked of a difference. Is it more than noise? That is held to a small share of false
alarms, divided among all measures (Bonferroni). If not, does it rule out a step of 20%?
"""

import math
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, median
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from orchestrator.gate.measures import LEAST_SHARE, Measure
from orchestrator.gate.noise import FEW_NIGHTS, Noise
from orchestrator.judge.intervals import t_value

FLAGGED = 3  # a step stays flagged for this many results, and is then the new level
MANY_TIMES = 3  # a measure that is this many times worse is never passed
_FALSE_ALARMS = 0.002  # over all measures, for each of the levels that a result is held against
_PAIR_SHARE = 3  # times as many for the level of the last two, whose error is greater
_SHARE_TOLERANCE = 0.01
_STEP_MARGIN = 1.9  # standard errors, so that a step goes unseen 3% of the time
_LEAST_STEP_MARGIN = 1.75  # and 4% of the time, where that would leave too little for the noise
_LEAST_MARGIN = 2.4  # standard errors that a change must exceed, however few results there are
_WANTED_MARGIN = 2.6  # and that it should exceed, if a step is still caught
_WIDE_FREEDOM = 8  # added for more noise than assumed, or Student's t would hide a doubling
_SLIGHT = 1.4  # margins; a gain within this may be real, where a greater one may be a lucky night
_FEW_STEPS = 3  # a measure that makes more of them jumps by nature, so they are its noise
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
    value: float  # to show


class Shift(NamedTuple):
    """A reading against a level."""

    base: float  # the level's value, to show
    size: float
    margin: float | None  # within which it may be noise; None if the noise is unknown
    verdict: Change
    undecided: bool  # it is not flagged, yet a step is not ruled out
    creep: bool = False  # it shows only against the reference
    may_hide_step: bool = False  # the margin is too wide to be sure of flagging one


def reading_of(repeats: list[Measure]) -> Reading:
    logs = [each.log for each in repeats]
    value = _mean_value(repeats[0], [each.value for each in repeats], fmean(logs))
    noises = [each.noise for each in repeats if each.noise is not None]
    if len(noises) < len(repeats):
        return Reading(repeats[0], fmean(logs), None, value)
    variance = max(fmean(n**2 for n in noises), float(np.var(logs, ddof=1)) if logs[2:] else 0)
    return Reading(repeats[0], fmean(logs), math.sqrt(variance / len(logs)), value)


def _mean_value(measure: Measure, values: list[float], mean_log: float) -> float:
    """The geometric mean, or the plain one of shares that are too small for their own logarithms."""
    if measure.is_share and min(values) < LEAST_SHARE:
        return fmean(values)
    return math.exp(measure.sign * mean_log)


@dataclass
class Level:
    rules: Rules
    noise: Noise = field(default_factory=Noise)
    kept: list[Reading] = field(default_factory=list)  # the unflagged ones since the last step
    _kept_at: list[int] = field(default_factory=list)  # their places among all readings
    _flagged: list[Reading] = field(default_factory=list)  # the latest, while they agree
    _flagged_since: int = 0  # the night of the first of those
    _way: Change = ""  # in which those changed
    _former: list[Reading] = field(default_factory=list)  # the level before a step for the worse
    _moves: dict[int, float] = field(default_factory=dict)  # by night
    _steps: list[int] = field(default_factory=list)  # the nights on which the level changed
    _bad_night: int | None = None  # the latest on which it turned worse
    _latest: Reading | None = None
    _count: int = 0

    @property
    def spread(self) -> float:
        """The noise of one result, as it is now taken to be."""
        return math.sqrt(self.noise.variance) * self._assumed(self.kept[-1])

    def moves(self, nights: range) -> list[float]:
        """Each from the reading before, in units of the assumed noise. NaN for a step, or for none."""
        steps = [night for night in self._steps if night in nights]
        steps += [self._flagged_since] if self._flagged else []  # it may turn out to be one
        left_out = steps if len(steps) <= _FEW_STEPS else []
        if self._bad_night and len(nights) <= FEW_NIGHTS:  # or it could pass for wide noise
            left_out += [self._bad_night, self._bad_night + 1]
        return [math.nan if n in left_out else self._moves.get(n, math.nan) for n in nights]

    def shift(self, new: Reading, measures: int) -> Shift:
        """`measures` is how many are tested at once."""
        last = self.rules.last
        recent = self._against(self.kept[-last:], new, measures, for_step=True)
        others = []
        if new.measure.chief:
            # The last two have followed a gain that was too small to flag, and the others have not.
            others.append(self._against(self.kept[-2:], new, measures / _PAIR_SHARE, for_step=True))
        reference = self.kept[: min(last, math.ceil(len(self.kept) / 3))]
        others.append(self._against(reference, new, measures)._replace(creep=len(self.kept) > 2))
        if self._way == "better" and recent.verdict == "better":  # so the gain was no lucky night
            others.append(self._against(self._flagged, new, measures, for_step=True))
        shifts = [recent, *others]
        return min(shifts, key=lambda shift: ("worse", "better", "").index(shift.verdict))

    def add(self, new: Reading, measures: int, night: int) -> None:
        """`night` numbers the result, the same for all its measures."""
        self._count += 1
        latest, self._latest = self._latest, new
        if not (self.kept and latest):
            self.restart([new])
            return
        if new.error is not None and latest.error is not None:
            error = math.hypot(self._assumed(latest), self._assumed(new))
            self._moves[night] = (new.log - latest.log) / error
        shift = self.shift(new, measures)
        if self._undoes_step(new, shift, measures):
            self._steps.append(night)
            self.restart([*self._former, new])
            return
        way = shift.verdict or ("worse" if shift.size > math.log(MANY_TIMES) else "")
        if not way:
            self._keep(new)
            return
        if way != self._way or self._differs(self._flagged, new, measures):
            self._flagged, self._flagged_since = [], night
            self._bad_night = night if way == "worse" else self._bad_night
        self._way, self._flagged = way, [*self._flagged, new]
        if way == "better":
            if len(self._flagged) > 1:
                self._accept_step(former=[])
            elif -shift.size < _SLIGHT * (shift.margin or 0):  # leaving it out would hide a gain
                self.kept.append(new)
                self._kept_at.append(self._count)
        elif new.measure.needs_accept or shift.creep:
            return
        elif len(self._flagged) >= FLAGGED and self._was_sudden():
            self._accept_step(former=self.kept[-self.rules.last :])

    def restart(self, readings: list[Reading]) -> None:
        """Make these the level and the reference. What is known of the noise stays."""
        self.kept, self._flagged, self._way, self._former = readings, [], "", []
        self._kept_at = list(range(self._count - len(readings) + 1, self._count + 1))

    def _accept_step(self, former: list[Reading]) -> None:
        self._steps.append(self._flagged_since)
        self.restart(self._flagged)
        self._former = former

    def _undoes_step(self, new: Reading, shift: Shift, measures: int) -> bool:
        """Whether it fits the level before a step for the worse, and better than the one after."""
        if not self._former:
            return False
        back = self._against(self._former, new, measures)
        return not back.verdict and abs(back.size) < min(-shift.size, math.log(MANY_TIMES))

    def _keep(self, new: Reading) -> None:
        self.kept.append(new)
        self._kept_at.append(self._count)
        self._flagged, self._way = [], ""

    def _assumed(self, reading: Reading) -> float:
        """Before the history corrects it."""
        assumed = self.rules.noise * self.kept[-1].measure.sensitivity
        return max(assumed, reading.error or 0, _LEAST_NOISE)

    def _margin(self, errors: float, confidence: float) -> float:
        """A margin of so many standard errors, corrected by the history.

        Less noise than assumed is believed as far as Student's t allows. More is believed at once,
        but of a chief measure only when it is beyond chance, since a wider margin could hide a step.
        """
        variance, freedom = self.noise.variance, self.noise.freedom
        if variance < 1:
            return min(errors, _t_value(freedom, confidence) * math.sqrt(variance))
        if self.noise.is_wide or (freedom and not self.kept[-1].measure.chief):
            return _t_value(freedom + _WIDE_FREEDOM, confidence) * math.sqrt(variance)
        return errors

    def _against(
        self, level: list[Reading], new: Reading, measures: float, *, for_step: bool = False
    ) -> Shift:
        known = [each for each in level if each.error is not None]
        weights = [self._assumed(each) ** -2 for each in known or level]
        base_log = fmean([each.log for each in known or level], weights)
        base = _mean_value(new.measure, [each.value for each in known or level], base_log)
        size = new.log - base_log
        if not known or new.error is None:
            return Shift(base, size, None, "", undecided=True)
        error = math.sqrt(1 / sum(weights) + self._assumed(new) ** 2)
        # A calm history says nothing of a run whose own error is far more than theirs were.
        usual = 1.5 * median(each.error or 0 for each in known)
        unusual = math.sqrt(max(0, new.error**2 - usual**2))

        def margin(errors: float, confidence: float) -> float:
            return max(self._margin(errors, confidence) * error, errors * unusual)

        confidence = 1 - _FALSE_ALARMS / measures
        noise = margin(_z_value(confidence), confidence)
        if tails := self.noise.tail_freedom:
            noise = max(noise, _t_value(tails, confidence) * math.sqrt(self.noise.variance) * error)
        step = math.log1p(self.rules.step)
        ruled_out = max(
            step - margin(_STEP_MARGIN, 0.99),
            min(margin(_WANTED_MARGIN, 0.995), step - margin(_LEAST_STEP_MARGIN, 0.98)),
        )
        if for_step and new.measure.chief and ruled_out >= margin(_LEAST_MARGIN, 0.992):
            noise = min(noise, ruled_out)  # with few results, risk a false alarm and not a miss
        tolerance = min(self.rules.tolerance, _SHARE_TOLERANCE if new.measure.is_share else 1)
        if abs(size) > noise and abs(math.expm1(new.measure.sign * size)) > tolerance:
            return Shift(base, size, noise, "worse" if size > 0 else "better", undecided=False)
        return Shift(base, size, noise, "", size > ruled_out, may_hide_step=noise > ruled_out)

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
def _z_value(confidence: float) -> float:
    return float(special.ndtri(confidence))
