"""Which point a tuning measures next, from its results and the time that is left. It runs nothing."""

from collections.abc import Callable
from functools import cached_property, partial
from statistics import median
from typing import NamedTuple

from orchestrator.study.finals import (
    LEAST_ROUNDS,
    counts_gpus,
    final_rounds,
    hold_together,
    score_of,
)
from orchestrator.study.grid import Place, restarts
from orchestrator.study.point import LESS_WORK, PointResult, with_unfair_marks
from orchestrator.study.series import Stage
from orchestrator.tuning.hints import hinted
from orchestrator.tuning.plan import LEAST_POINTS, TuningPlan
from orchestrator.tuning.proposals import Proposer
from orchestrator.tuning.results import result_of

MOST_SETTINGS = 200
_MARGIN = 1.05  # on the time that a point is expected to take


class Next(NamedTuple):
    place: Place
    stage: Stage = "trial"
    repeat: int = 1
    why: str = ""


class Chooser:
    def __init__(self, plan: TuningPlan, spent_s: Callable[[], float]) -> None:
        self.rows: list[PointResult] = []
        self._plan, self._spent_s = plan, spent_s
        self._grid, self._proposer = plan.grid, Proposer(plan.grid, plan.scenario.seed)

    def note(self, *rows: PointResult) -> None:
        self.rows = with_unfair_marks([*self.rows, *rows], LESS_WORK)

    def next(self) -> Next | None:
        return self._next_start() or self._next_trial() or self._next_final()

    @property
    def spare_s(self) -> float:
        """The time that the final rounds leave."""
        return self._left_s - self._plan.finals(self.point_s).points * self.point_s

    @property
    def budget_needed_s(self) -> float | None:
        """One that would do, if the time has run out too soon."""
        is_short = self.leaders and not self._can_answer
        return self._spent_s() + 2 * LEAST_POINTS * self.point_s if is_short else None

    def _next_start(self) -> Next | None:
        for place in self._plan.starts:
            if (row := self._settled(place)) is None:
                return Next(place, "start")
            if not row.may_hold:  # nor would it under more load
                break
        return None

    def _next_trial(self) -> Next | None:
        tried = {row.point.place for row in self.rows if self._settled(row.point.place)}
        point_s, last = self.point_s, self.rows[-1].point.place
        spare_s = self.spare_s
        if tried <= {*self._plan.starts}:  # one rival matters more than a third round
            spare_s = self._left_s - (LEAST_POINTS - 2) * point_s
        if final_rounds(self.rows) or len(tried) >= MOST_SETTINGS or spare_s < point_s:
            return None
        if last not in tried:
            return Next(last, why="again, since its run was invalid")
        if (self._grid.size - len(tried) + 1) * point_s <= spare_s:  # there is time for them all
            return next((Next(each) for each in self._grid.places() if each not in tried), None)
        per_gpu = counts_gpus(self.rows)
        leader = max(self.leaders or self.rows, key=partial(_promise, per_gpu=per_gpu))
        for place, cause in hinted(self._grid, leader.point.place, leader.causes):
            if place not in tried:
                return Next(place, why=f"to ease {cause}")
        results = {
            row.point.place: result_of(row, per_gpu=per_gpu)
            for row in self.rows
            if not row.is_in_doubt
        }
        serving, kept_s = self.serving(last), min(point_s, self._load_s or point_s)
        proposed = self._proposer.next(
            results, tried, lambda each: kept_s if self.serving(each) == serving else point_s
        )
        return Next(proposed) if proposed else None

    def _next_final(self) -> Next | None:
        """The start and the leaders take turns. A leader that misses the SLO gives way to the next."""
        done, point_s = final_rounds(self.rows), self.point_s
        finals_s = sum(row.point.took_s or 0 for row in self.rows if row.point.stage == "final")
        plan, start = self._plan.finals(point_s, self._left_s + finals_s), self._start
        rivals = [
            place
            for place in dict.fromkeys(row.point.place for row in self._candidates)
            if place not in self._plan.starts
            and hold_together(
                [r for r in done.get(place, {}).values() if not r.is_in_doubt], plan.rounds
            )
        ]
        rivals = sorted(rivals, key=lambda place: place not in done)[: plan.finalists]
        if not rivals and not (start and start.may_hold and self._has_tried_others):
            return None
        places = [start.point.place, *rivals] if start else rivals
        had = max((len(done[place]) for place in rivals if place in done), default=0)
        if had > 1:  # a newcomer is of use only if it can catch up
            places = [
                each
                for each in places
                if each in done or (plan.rounds + len(places)) * point_s <= self._left_s
            ]
        for number in range(1, plan.rounds + 1):
            turns = places[:: 1 if number % 2 else -1]
            if missing := [each for each in turns if not self._settled(each, number)]:
                needed = len(missing) + len(places) * max(0, LEAST_ROUNDS - number)
                fits = (
                    needed * point_s / _MARGIN <= self._left_s + (_MARGIN - 1) * self._plan.budget_s
                )
                return Next(missing[0], "final", number) if fits else None
        return None

    # What is known so far

    def _settled(self, place: Place, final_round: int | None = None) -> PointResult | None:
        """Its result. A run that says nothing of the server is tried once more."""
        own = [
            row
            for row in self.rows
            if row.point.place == place
            and (row.point.repeat if row.point.stage == "final" else None) == final_round
        ]
        return own[-1] if own and (len(own) > 1 or not own[-1].is_in_doubt) else None

    @property
    def leaders(self) -> list[PointResult]:
        """Those that met the SLO before the final rounds, with the best first."""
        rows = [row for row in self.rows if row.point.stage != "final"]
        missed = {row.point.place for row in rows if row.load == "missed"}
        rows = [row for row in rows if row.holds and row.point.place not in missed]
        return sorted(rows, key=partial(score_of, per_gpu=counts_gpus(rows)), reverse=True)

    @property
    def _candidates(self) -> list[PointResult]:
        """The leaders, and the best of those that may have missed by chance, if it is ahead of them."""
        leaders, per_gpu = self.leaders, counts_gpus(self.rows)
        trials = [row for row in self.rows if row.point.stage == "trial" and row.may_hold]
        best = max([*leaders[:1], *trials], key=partial(score_of, per_gpu=per_gpu), default=None)
        return [*leaders[:1], best, *leaders[1:]] if best else []

    @property
    def _start(self) -> PointResult | None:
        """At its best load. None if it gave nothing to compare with."""
        rows = [row for row in self.rows if row.point.stage == "start" and row.is_near_slo]
        return max(rows, key=lambda row: (row.holds, row.goodput_per_s), default=None)

    @property
    def _has_tried_others(self) -> bool:
        places = {row.point.place for row in self.rows}
        return bool(places - {*self._plan.starts}) or len(places) >= self._grid.size

    @property
    def _can_answer(self) -> bool:
        """Whether the time did not run out before two rounds. They may have ruled everyone out."""
        rounds = final_rounds(self.rows).values()
        waiting = {row.point.place for row in self.leaders} - final_rounds(self.rows).keys()
        holding = [own for own in rounds if hold_together(own.values())]
        return any(len(own) >= LEAST_ROUNDS for own in holding) or not (holding or waiting)

    @property
    def _left_s(self) -> float:
        return self._plan.budget_s - self._spent_s()

    @cached_property
    def _load_s(self) -> float | None:
        return self._plan.load_s(self._plan.scenario_at(self._plan.starts[0]))

    @property
    def point_s(self) -> float:
        """Of a whole point with a start of its servers. The first may have had weights to fetch."""
        whole = [
            row.point.took_s or 0
            for before, row in zip([None, *self.rows], self.rows, strict=False)
            if row.point.dir
            and row.ran_to_its_end
            and (
                before is None
                or row.point.stage == "final"
                or self.serving(before.point.place) != self.serving(row.point.place)
            )
        ]
        slowest_s = max(row.point.took_s or 0 for row in self.rows)
        return _MARGIN * (median(whole[-5:]) if whole else max(slowest_s, self._load_s or 0, 1))

    def serving(self, place: Place) -> Place:
        return tuple(at for key, at in zip(self._grid.axes, place, strict=True) if restarts(key))


def _promise(row: PointResult, *, per_gpu: bool) -> float:
    """Its score. While no setting meets the SLO, one that was stopped may still show the way."""
    return (row.seen_goodput_per_s or 0) / ((row.gpus or 1) if per_gpu else 1)
