"""What a search's points show so far: the loads that held and missed, and the estimate between."""

import math
from dataclasses import dataclass

from orchestrator.judge.intervals import requests_to_show
from orchestrator.scenario.schema import Scenario
from orchestrator.study.estimate import Fit, fit
from orchestrator.study.trials import Trial, allowed_share

SURE = 0.05  # the chance that a load which the points vouch for is past the limit
_LIKELY = 0.25  # and that one is, whose own verdict was a pass
_PLATEAU = 0.95


@dataclass(frozen=True)
class Evidence:
    trials: list[Trial]  # none of them doubtful
    passed: Trial | None = None
    held: Trial | None = None
    missed: Trial | None = None
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    fit: Fit | None = None


def seeks_plateau(scenario: Scenario) -> bool:
    """With no SLO a closed loop never misses, so we want the fewest streams that get nearly all."""
    return scenario.search.over == "concurrency" and not scenario.slo.limits


def weigh(scenario: Scenario, trials: list[Trial]) -> Evidence:
    trials = sorted((t for t in trials if not t.unusable), key=lambda t: (t.load, t.requests))
    held = [trial for trial in trials if trial.limit is None]
    missed = [trial for trial in trials if trial.limit is not None]
    if seeks_plateau(scenario):
        return _plateau(trials, held, missed)
    found = fit(trials, allowed_share(scenario.slo)) if trials else None
    if not (found and held and missed):
        passed = [trial for trial in held if trial.passed]
        return Evidence(trials, _last(passed), _last(held), _first(missed), fit=found)

    low, sure, estimate, high = map(found.quantile, (SURE / 2, SURE, 0.5, 1 - SURE / 2))
    likely, needed = found.quantile(_LIKELY), requests_to_show(scenario.slo.attainment)

    def shown(own: Trial) -> bool:
        """By all the points, if enough requests met this load or more, or by its own verdict too."""
        met = sum(t.requests for t in trials if t.load >= own.load and not t.clearly_failed)
        return own.load <= (likely if own.passed else sure if met >= needed else 0)

    def tidy(load: float) -> float:
        return math.floor(load) if scenario.search.over == "concurrency" else float(f"{load:.4g}")

    held = [trial for trial in held if trial.load <= estimate]
    best = _last(list(filter(shown, held))) or _first([trial for trial in held if trial.passed])
    floor = held[-1].load if held else 0
    if not (missed := [trial for trial in missed if trial.load > floor]):  # they were strays
        return Evidence(trials, best, _last(held), fit=found)
    above = _first([trial for trial in missed if trial.load >= estimate]) or missed[-1]
    return Evidence(
        trials, best, _last(held), above, tidy(estimate), (tidy(low), tidy(high)), found
    )


def _plateau(trials: list[Trial], held: list[Trial], missed: list[Trial]) -> Evidence:
    held = [trial for trial in held if not missed or trial.load < missed[0].load]
    if not held:
        return Evidence(trials, missed=_first(missed))
    enough = _PLATEAU * max(trial.tokens_per_s for trial in held)
    knee = next(trial for trial in held if trial.tokens_per_s >= enough)
    beyond = [Trial(trial.load, limit="throughput") for trial in held if trial.load > knee.load]
    if (above := _first(beyond + missed)) is None:
        return Evidence(trials, knee, knee)
    below = max((trial.load for trial in held if trial.load < knee.load), default=0)
    return Evidence(trials, knee, knee, above, knee.load, (below + 1, above.load - 1))


def _first(trials: list[Trial]) -> Trial | None:
    return trials[0] if trials else None


def _last(trials: list[Trial]) -> Trial | None:
    return trials[-1] if trials else None
