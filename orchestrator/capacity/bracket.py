"""Which load to try next. It reads no clock and runs nothing, so a resumed search retraces its steps.

Grow until a load misses, then close in. An overloaded point tells us how fast the server finishes
requests, which is usually the answer, so we try just under that and step outward in growing steps.
Where that stops paying we bisect. The highest load that held is then run again, for longer.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from orchestrator.scenario.schema import Search

_MOST_POINTS = 40
_CONFIRMATIONS = 4
_LEAST_RATE = 0.01
_PLATEAU = 0.95
_CANNOT_GO_ON = ("invalid", "target_died")


@dataclass(frozen=True)
class Trial:
    load: float
    held: bool  # it met the SLO as measured, and its queue did not grow
    passed: bool = False  # and it was long enough to be sure
    limit: str | None = None  # what it ran into
    typical_ms: float | None = None
    finished_per_s: float | None = None  # while it was overloaded
    tokens_per_s: float = 0
    alone: bool = False  # its requests hardly overlapped, so less load would not help
    too_short: bool = False


@dataclass
class Bracket:
    capacity: float | None = None
    low: float | None = None
    high: float | None = None
    limited_by: str | None = None
    trials: list[Trial] = field(default_factory=list)

    def note(self, trial: Trial) -> None:
        self.trials.append(trial)
        misses = [each for each in self.trials if not each.held]
        lowest = min(misses, key=lambda each: each.load, default=None)
        self.high, self.limited_by = (lowest.load, lowest.limit) if lowest else (None, None)
        below = [each for each in self.trials if each.held and each.load < (self.high or math.inf)]
        self.low = max((each.load for each in below), default=None)
        self.capacity = max((each.load for each in below if each.passed), default=None)


Steps = Generator[tuple[float, bool], Trial, None]  # yields (load, whether to confirm it)


def rounding(keys: Search) -> Callable[[float], float]:
    def tidy(load: float) -> float:
        load = min(max(load, keys.min or 0), keys.max or math.inf)
        return max(1, round(load)) if keys.over == "concurrency" else float(f"{load:.4g}")

    return tidy


def find_limit(keys: Search, first: float, bracket: Bracket) -> Steps:
    tidy, load, step = rounding(keys), rounding(keys)(first), None
    for _ in range(_MOST_POINTS):
        bracket.note(trial := (yield load, False))
        low, high, tried = bracket.low, bracket.high, {each.load for each in bracket.trials}
        if trial.limit in ("clients", *_CANNOT_GO_ON) and low is None:
            return
        guess = trial.finished_per_s and tidy(trial.finished_per_s * (1 - keys.precision / 2))
        if high is None:
            unloaded_ms = bracket.trials[0].typical_ms or 0
            load = tidy(load * (4 if (trial.typical_ms or 0) <= 1.5 * unloaded_ms else 2))
        elif low and (high <= low * (1 + keys.precision) or trial.limit in _CANNOT_GO_ON):
            break
        elif guess and step is None and 0.9 * (low or 0) < guess < 1.1 * high:
            step = keys.precision * 0.95
            load = tidy(min(max(guess, (low or 0) * (1 + step)), high / (1 + step)))
        elif low is None:
            if trial.alone or load <= _LEAST_RATE:
                return
            load = tidy(load / 4)
        else:
            load = middle = math.sqrt(low * high)
            if step is not None:
                outward = low * (1 + step) if trial.held else high / (1 + step)
                load = min(middle, outward) if trial.held else max(middle, outward)
                step *= 2
            load = tidy(middle) if tidy(load) in tried else tidy(load)
        if load in tried:
            break
    if bracket.limited_by not in _CANNOT_GO_ON:
        yield from _confirm(keys, bracket)


def _confirm(keys: Search, bracket: Bracket) -> Steps:
    load, step = bracket.low, keys.precision * 0.95
    for _ in range(_CONFIRMATIONS):
        if load is None:
            return
        bracket.note(trial := (yield load, True))
        lower = rounding(keys)(min(load / (1 + step), load - (keys.over == "concurrency")))
        if trial.passed or (trial.held and trial.too_short) or lower >= load:
            return
        if lower <= (bracket.capacity or 0):
            return
        load, step = lower, step * 2.5


def find_plateau(keys: Search, first: float, bracket: Bracket) -> Steps:
    """With no SLO, a closed loop never misses: find the fewest streams that get nearly all there is."""
    tidy, load = rounding(keys), rounding(keys)(first)
    for _ in range(_MOST_POINTS):
        bracket.note((yield load, False))
        rates = {
            t.load: t.tokens_per_s
            for t in bracket.trials
            if t.held and t.load <= (bracket.low or 0)
        }
        if not rates or bracket.limited_by in _CANNOT_GO_ON:
            return
        enough = _PLATEAU * max(rates.values())
        knee = min(streams for streams, rate in rates.items() if rate >= enough)
        beyond = min((streams for streams in rates if streams > knee), default=None)
        below = max((streams for streams in rates if streams < knee), default=knee)
        if beyond is not None:
            bracket.capacity = bracket.low = knee
            bracket.high, bracket.limited_by = beyond, "throughput"
        if beyond is None and bracket.high is None:
            load = tidy(2 * load)
        else:
            below, above = (below, knee) if beyond else (knee, bracket.high or knee)
            load = tidy(math.sqrt(below * above)) if above > below * (1 + keys.precision) else below
        if any(trial.load == load for trial in bracket.trials):
            return
