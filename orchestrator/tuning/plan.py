"""What a tuning will try, how long each point lasts, and how its time is shared out."""

import math
from dataclasses import dataclass

from orchestrator.console import duration, shown, waiting
from orchestrator.errors import InputError
from orchestrator.scenario.keys import Settings, leaves
from orchestrator.scenario.read import build
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import own_rates
from orchestrator.study.finals import LEAST_ROUNDS
from orchestrator.study.grid import VARIANT, Grid, Place, dashed
from orchestrator.study.search import check_searchable
from orchestrator.tuning.proposals import is_ordered

LEAST_POINTS = 2 + 2 * LEAST_ROUNDS  # the start and one other, and their final rounds
_MOST_SIZE = 100_000
_LOADS = ("load.concurrency", "load.rate", "load.scale")
_POINTS = 50  # a point of no given length gets this part of the budget
_LEAST_RUN_S, _MOST_RUN_S, _MOST_SEARCH_S, _SEARCH_POINTS = 5, 120, 600, 6
_USUAL_ROUNDS, _MOST_ROUNDS, _MOST_FINALISTS, _FINALS_SHARE = 3, 5, 3, 0.4


@dataclass(frozen=True)
class FinalsPlan:
    finalists: int  # besides the start
    rounds: int

    @property
    def points(self) -> int:
        return (self.finalists + 1) * self.rounds


class TuningPlan:
    @waiting("Checking the sweep's settings")
    def __init__(self, settings: Settings) -> None:
        self.scenario, self.grid = build(settings), Grid(settings)
        self.budget_s = self.scenario.sweep.budget or 0
        if not self.grid.axes:
            raise InputError(
                "nothing to tune. Give a grid, like sweep.grid.serve.flags.max-num-seqs=[64,128,256]."
            )
        if self.grid.size > _MOST_SIZE:
            raise InputError(
                f"sweep.grid has {self.grid.size:,} settings, past the limit of {_MOST_SIZE:,}; "
                "give fewer values."
            )
        self.starts = self._starts(settings)
        self._check()

    def searches(self, scenario: Scenario) -> bool:
        """With no load of its own, a setting is given the most that it can take."""
        load = scenario.load
        paced = load.rate or load.concurrency or load.stages or load.speedup or load.replay_key
        return self.scenario.sweep.search or not (paced or own_rates(scenario))

    def scenario_at(self, place: Place) -> Scenario:
        """With a length, if it has none."""
        scenario = self.grid.scenario_at(place)
        load, share_s = scenario.load, math.floor(self.budget_s / _POINTS)
        if self.searches(scenario):
            least_s = _SEARCH_POINTS * (load.warmup + (load.duration or _LEAST_RUN_S))
            scenario.search.budget = scenario.search.budget or max(
                least_s, min(share_s, _MOST_SEARCH_S)
            )
            check_searchable(scenario)
        elif not (load.length_s or load.requests or load.speedup or load.replay_key):
            load.duration = max(_LEAST_RUN_S, min(share_s, _MOST_RUN_S))
        return scenario

    def load_s(self, scenario: Scenario) -> float | None:
        """Of one point, without the start of its servers."""
        if self.searches(scenario):
            return scenario.search.budget
        return scenario.load.length_s and scenario.load.warmup + scenario.load.length_s

    def finals(self, point_s: float, spare_s: float = 0) -> FinalsPlan:
        """`spare_s` is the time that is left once there is nothing more to try."""
        points = max(_FINALS_SHARE * self.budget_s, spare_s) / point_s
        given = self.scenario.sweep.repeats if self.scenario.sweep.repeats > 1 else None
        rounds = given or (_USUAL_ROUNDS if points >= 1.5 * _USUAL_ROUNDS else LEAST_ROUNDS)
        finalists = min(max(1, int(points / rounds) - 1), _MOST_FINALISTS, self.grid.size)
        fitting = min(int(spare_s / point_s / (finalists + 1)), _MOST_ROUNDS)
        return FinalsPlan(finalists, given or max(rounds, fitting))

    def _starts(self, settings: Settings) -> list[Place]:
        """The scenario as it is written, at each load in the grid from the lowest up."""
        given = {key.replace("_", "-"): value for key, value in leaves(settings)}
        start: list[int | None] = []
        for key, values in self.grid.axes.items():
            name = key.replace("_", "-")
            is_given = any(f"{each}.".startswith(f"{name}.") for each in given)
            has_default = is_given or ".flags." in key or key.startswith("serve.env.")
            if key == VARIANT or not has_default:
                start.append(0)
            elif is_given and name not in given:  # it is a mapping
                start.append(None)
            else:
                start.append(values.index(given.get(name)) if given.get(name) in values else None)
        for axis, (key, values) in enumerate(self.grid.axes.items()):
            if key in _LOADS and is_ordered(values) and not self.scenario.sweep.search:
                rising = sorted(range(len(values)), key=values.__getitem__)
                return [(*start[:axis], at, *start[axis + 1 :]) for at in rising]
        return [tuple(start)]

    def _check(self) -> None:
        """Each value once. Values that cannot go together are only a setting that fails."""
        start = self.starts[0]
        scenario = self.scenario_at(start)
        if scenario.predicts:
            raise InputError(
                "a twin's points take seconds, so remove sweep.budget to predict them all."
            )
        if (load_s := self.load_s(scenario)) and self.budget_s < LEAST_POINTS * load_s:
            key = "search.budget" if self.searches(scenario) else "load.duration"
            raise InputError(
                f"sweep.budget={shown(self.budget_s)}s is too short for the {LEAST_POINTS} points of "
                f"{duration(load_s)} that compare two settings. Give it at least "
                f"{shown(LEAST_POINTS * load_s)}s and the time of as many starts, or lower {key}."
            )
        for axis, values in enumerate(self.grid.axes.values()):
            for place in ((*start[:axis], at, *start[axis + 1 :]) for at in range(len(values))):
                try:
                    self.scenario_at(place)
                except InputError as error:
                    where = dashed(self.grid.shown_at(place))
                    raise InputError(f"at the sweep's point {where}: {error}") from None
