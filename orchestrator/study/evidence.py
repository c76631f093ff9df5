"""What a search's points show so far: the loads that were met and missed, and the estimate between."""

import math
from dataclasses import dataclass

from orchestrator.judge.intervals import requests_to_show
from orchestrator.rounding import significant
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import Goal, goals_of
from orchestrator.study.estimate import Fit, fit
from orchestrator.study.trials import Trial, allowed_share

# The greatest chance of being past the limit at which a load may be named the capacity.
SURE = 0.05
_LIKELY = 0.25  # if its own run passed the SLO
_PLATEAU, _COLD = 0.95, 1.3


@dataclass(frozen=True)
class Evidence:
    trials: list[Trial]  # the usable ones, by load
    passed: Trial | None = None  # the capacity
    met: Trial | None = None  # the nearest under the estimate that met its load
    missed: Trial | None = None  # the nearest over it that did not
    estimate: float | None = None
    interval: tuple[float, float] | None = None
    fit: Fit | None = None


def seeks_plateau(scenario: Scenario) -> bool:
    """With no SLO a closed loop never misses, so find the fewest streams for nearly all throughput."""
    return scenario.search.over == "concurrency" and not goals_of(scenario)


def lowest_with_wrong_answers(trials: list[Trial]) -> float | None:
    return min((trial.load for trial in trials if trial.wrong_answers), default=None)


def cold_miss(trials: list[Trial]) -> Trial | None:
    """The lowest load that was missed only while the server may have been cold.

    It may have been if it missed at once, or if it was slower at first than under more load later.
    """
    if not (usable := [trial for trial in trials if not trial.unusable]):
        return None
    first, later = usable[0], [trial for trial in usable if not trial.early]
    quicker = any(t.load >= first.load and 0 < _COLD * t.tpot_ms < first.tpot_ms for t in later)
    missed = min((trial.load for trial in later if trial.limit), default=math.inf)
    early = [t for t in usable if t.early and t.limit and not t.wrong_answers and t.load < missed]
    return min(early, key=lambda t: t.load, default=None) if first.limit or quicker else None


def weigh(scenario: Scenario, trials: list[Trial]) -> Evidence:
    miss = cold_miss(trials)
    if miss and any(t.load >= miss.load and not (t.limit or t.early) for t in trials):
        trials = [trial for trial in trials if not trial.early or trial.wrong_answers]
    # A short point has too few canaries to show wrong answers, so its pass does not outweigh them.
    ceiling = lowest_with_wrong_answers(trials) or math.inf
    trials = [t for t in trials if not t.unusable and (t.load < ceiling or t.limit)]
    trials.sort(key=lambda t: (t.load, t.requests))
    met = [trial for trial in trials if trial.limit is None]
    missed = [trial for trial in trials if trial.limit is not None]
    if seeks_plateau(scenario):
        return _plateau(trials, met, missed)
    goals = goals_of(scenario)
    found = _lowest_fit(trials, goals) if trials else None
    if not (found and met and missed):
        passed = [trial for trial in met if trial.passed]
        return Evidence(trials, _last(passed), _last(met), _first(missed), fit=found)

    most = ceiling - (scenario.search.over == "concurrency")
    low, sure, estimate, high = (
        min(most, found.quantile(chance)) for chance in (SURE / 2, SURE, 0.5, 1 - SURE / 2)
    )
    likely = found.quantile(_LIKELY)
    needs = {goal.name: requests_to_show(goal.attainment) for goal in goals if goal.limits}

    def may_be_capacity(own: Trial) -> bool:
        """Its chance of being past the limit must be at most 25% if its own run passed.

        Otherwise it must be at most 5%, and enough requests must have tested this load or a higher one.
        """
        above = [t for t in trials if t.load >= own.load and not t.clearly_failed]
        wanted = (needs or {"": requests_to_show(scenario.slo.attainment)}).items()
        tested = all(sum(t.of(name).requests for t in above) >= count for name, count in wanted)
        return own.load <= (likely if own.passed else sure if tested else 0)

    def tidy(load: float) -> float:
        return math.floor(load) if scenario.search.over == "concurrency" else significant(load, 4)

    met = [trial for trial in met if trial.load <= estimate]
    best = _last(list(filter(may_be_capacity, met))) or _first(
        [trial for trial in met if trial.passed]
    )
    floor = met[-1].load if met else 0
    if not (missed := [trial for trial in missed if trial.load > floor]):  # a higher load was met
        return Evidence(trials, best, _last(met), fit=found)
    above = _first([trial for trial in missed if trial.load >= tidy(estimate)]) or missed[-1]
    return Evidence(trials, best, _last(met), above, tidy(estimate), (tidy(low), tidy(high)), found)


def _lowest_fit(trials: list[Trial], goals: list[Goal]) -> Fit:
    """Each tenant that has missed has a line of its own, and the first to cross its limit decides."""
    missing = {own.name for trial in trials for own in trial.tenants if own.misses}
    fits = [
        fit([trial.of(goal.name) for trial in trials], allowed_share(goal.attainment))
        for goal in goals
        if goal.name in missing
    ]
    target = max((goal.attainment for goal in goals), default=None)
    return (
        min(fits, key=lambda each: each.quantile(0.5))
        if fits
        else fit(trials, allowed_share(target))
    )


def _plateau(trials: list[Trial], met: list[Trial], missed: list[Trial]) -> Evidence:
    met = [trial for trial in met if not missed or trial.load < missed[0].load]
    if not met:
        return Evidence(trials, missed=_first(missed))
    enough = _PLATEAU * max(trial.tokens_per_s for trial in met)
    knee = next(trial for trial in met if trial.tokens_per_s >= enough)
    beyond = [Trial(trial.load, limit="throughput") for trial in met if trial.load > knee.load]
    if (above := _first(beyond + missed)) is None:
        return Evidence(trials, knee, knee)
    below = max((trial.load for trial in met if trial.load < knee.load), default=0)
    return Evidence(trials, knee, knee, above, knee.load, (below + 1, above.load - 1))


def _first(trials: list[Trial]) -> Trial | None:
    return trials[0] if trials else None


def _last(trials: list[Trial]) -> Trial | None:
    return trials[-1] if trials else None
