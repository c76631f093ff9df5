"""`sweep` with a budget: it tries the settings that promise most, and measures the best again."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from statistics import median
from typing import NamedTuple

from orchestrator.console import duration, say
from orchestrator.deployment.engines import gpus_of
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.scenario.read import Settings
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import goals_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.study.finals import (
    LEAST_ROUNDS,
    counts_gpus,
    final_rounds,
    hold_together,
    score_of,
)
from orchestrator.study.grid import Place, folder_name, in_round, restarts
from orchestrator.study.point import LESS_WORK, PointResult, with_unfair_marks
from orchestrator.study.points import read_point
from orchestrator.study.raised import set_load
from orchestrator.study.search import search
from orchestrator.study.series import Point, Runner, Series, Stage, opened, read_series, run_point
from orchestrator.study.sweep import search_at
from orchestrator.study.trials import allowed_share
from orchestrator.tuning.hints import hinted
from orchestrator.tuning.plan import LEAST_POINTS, TuningPlan
from orchestrator.tuning.proposals import Proposer
from orchestrator.tuning.results import result_of
from orchestrator.watch.early_stop import EarlyStop, Outdone, StopRule

MOST_SETTINGS = 200
_NEAR_LEADER = (
    0.93  # of the leader's limit: a search begins there, and ends once it is surely lower
)
_MARGIN = 1.05  # on the time that a point is expected to take
_MOST_FAILURES = 10  # from the first point on


class _Next(NamedTuple):
    place: Place
    stage: Stage = "trial"
    repeat: int = 1
    why: str = ""


def tune(runner: Runner, settings: Settings, folder: Folder) -> None:
    """Run or resume the tuning in `folder`."""
    plan = TuningPlan(settings)

    def kept() -> Iterator[tuple[Point, Scenario]]:
        for point in read_series(folder).points:
            yield from [(point, plan.scenario_at(point.place))] if point.dir else ()

    with opened(runner, folder, "sweep", plan.scenario, kept()) as series:
        if not series.finished:
            _Tuning(runner, plan, folder, series).run()


class _Tuning:
    def __init__(self, runner: Runner, plan: TuningPlan, folder: Folder, series: Series) -> None:
        self._runner, self._plan, self._folder, self._series = runner, plan, folder, series
        self._grid, self._proposer = plan.grid, Proposer(plan.grid, plan.scenario.seed)
        if not any(
            point.dir for point in series.points
        ):  # what kept them from running may be mended
            series.points = []
        series.points = [point for point in series.points if point.took_s is not None]
        self._rows = with_unfair_marks([read_point(folder, p) for p in series.points], LESS_WORK)
        self._start_limit_s: float | None = None
        self._began_ns = runner.clock.now_ns() - round(
            1e9 * sum(p.took_s or 0 for p in series.points)
        )

    def run(self) -> None:
        if not self._rows:
            self._check_names()
        while step := self._next_start() or self._next_trial() or self._next_final():
            self._measure(step)
            if len(self._rows) == _MOST_FAILURES and not any(row.point.dir for row in self._rows):
                break
        is_short = self._leaders and not self._can_answer
        self._series.budget_needed_s = self._budget_needed_s if is_short else None
        self._series.finished = any(row.point.dir for row in self._rows)
        self._folder.write_json(SERIES, self._series)

    def _check_names(self) -> None:
        """If opposite corners of the grid are refused in the same words, all of it would be."""
        refusals = set[str | None]()
        for corner in (0, -1):
            place = tuple(corner % len(values) for values in self._grid.axes.values())
            try:
                refusals.add(self._runner.refusal(self._plan.scenario_at(place)))
            except InputError:  # which is about that setting alone
                return
            if None in refusals:
                return
        if len(refusals) == 1:
            raise InputError(refusals.pop())

    # Choosing the next point

    def _next_start(self) -> _Next | None:
        for place in self._plan.starts:
            if (row := self._settled(place)) is None:
                return _Next(place, "start")
            if not row.may_hold:  # nor would it under more load
                break
        return None

    def _next_trial(self) -> _Next | None:
        tried = {row.point.place for row in self._rows if self._settled(row.point.place)}
        point_s, last = self._point_s, self._rows[-1].point.place
        spare_s = self._left_s - self._plan.finals(point_s).points * point_s
        if len(tried - {*self._plan.starts}) == 0:  # one rival matters more than a third round
            spare_s = self._left_s - (LEAST_POINTS - 2) * point_s
        if final_rounds(self._rows) or len(tried) >= MOST_SETTINGS or spare_s < point_s:
            return None
        if last not in tried:
            return _Next(last, why="again, since its run was invalid")
        if (self._grid.size - len(tried) + 1) * point_s <= spare_s:  # there is time for them all
            return next((_Next(each) for each in self._grid.places() if each not in tried), None)
        per_gpu = counts_gpus(self._rows)
        leader = max(self._leaders or self._rows, key=partial(score_of, per_gpu=per_gpu))
        for place, cause in hinted(self._grid, leader.point.place, leader.causes):
            if place not in tried:
                return _Next(place, why=f"to ease {cause}")
        results = {
            row.point.place: result_of(row, per_gpu=per_gpu)
            for row in self._rows
            if not row.is_in_doubt
        }
        serving, kept_s = self._serving(last), min(point_s, self._load_s or point_s)
        proposed = self._proposer.next(
            results, tried, lambda each: kept_s if self._serving(each) == serving else point_s
        )
        return _Next(proposed) if proposed else None

    def _next_final(self) -> _Next | None:
        """The start and the leaders take turns. A leader that misses the SLO gives way to the next."""
        done, point_s = final_rounds(self._rows), self._point_s
        finals_s = sum(row.point.took_s or 0 for row in self._rows if row.point.stage == "final")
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
                return _Next(missing[0], "final", number) if fits else None
        return None

    # What is known so far

    def _settled(self, place: Place, final_round: int | None = None) -> PointResult | None:
        """Its result. A run that says nothing of the server is tried once more."""
        own = [
            row
            for row in self._rows
            if row.point.place == place
            and (row.point.repeat if row.point.stage == "final" else None) == final_round
        ]
        return own[-1] if own and (len(own) > 1 or not own[-1].is_in_doubt) else None

    @property
    def _leaders(self) -> list[PointResult]:
        """Those that met the SLO before the final rounds, with the best first."""
        rows = [row for row in self._rows if row.point.stage != "final"]
        missed = {row.point.place for row in rows if row.load == "missed"}
        rows = [row for row in rows if row.holds and row.point.place not in missed]
        return sorted(rows, key=partial(score_of, per_gpu=counts_gpus(rows)), reverse=True)

    @property
    def _candidates(self) -> list[PointResult]:
        """The leaders, and the best of those that may have missed by chance, if it is ahead of them."""
        leaders, per_gpu = self._leaders, counts_gpus(self._rows)
        trials = [row for row in self._rows if row.point.stage == "trial" and row.may_hold]
        best = max([*leaders[:1], *trials], key=partial(score_of, per_gpu=per_gpu), default=None)
        return [*leaders[:1], best, *leaders[1:]] if best else []

    @property
    def _start(self) -> PointResult | None:
        """At its best load. None if it gave nothing to compare with."""
        rows = [row for row in self._rows if row.point.stage == "start" and row.is_near_slo]
        return max(rows, key=lambda row: (row.holds, row.goodput_per_s), default=None)

    @property
    def _has_tried_others(self) -> bool:
        places = {row.point.place for row in self._rows}
        return bool(places - {*self._plan.starts}) or len(places) >= self._grid.size

    @property
    def _can_answer(self) -> bool:
        """Whether the time did not run out before two rounds. They may have ruled everyone out."""
        rounds = final_rounds(self._rows).values()
        waiting = {row.point.place for row in self._leaders} - final_rounds(self._rows).keys()
        holding = [own for own in rounds if hold_together(own.values())]
        return any(len(own) >= LEAST_ROUNDS for own in holding) or not (holding or waiting)

    @property
    def _budget_needed_s(self) -> float:
        return self._plan.budget_s - self._left_s + 2 * LEAST_POINTS * self._point_s

    @property
    def _left_s(self) -> float:
        return self._plan.budget_s - (self._runner.clock.now_ns() - self._began_ns) / 1e9

    @property
    def _load_s(self) -> float | None:
        return self._plan.load_s(self._plan.scenario_at(self._plan.starts[0]))

    @property
    def _point_s(self) -> float:
        """Of a whole point with a start of its servers. The first may have had weights to fetch."""
        whole = [
            row.point.took_s or 0
            for before, row in zip([None, *self._rows], self._rows, strict=False)
            if row.point.dir
            and row.ran_to_its_end
            and (
                before is None
                or row.point.stage == "final"
                or self._serving(before.point.place) != self._serving(row.point.place)
            )
        ]
        slowest_s = max(row.point.took_s or 0 for row in self._rows)
        return _MARGIN * (median(whole[-5:]) if whole else max(slowest_s, self._load_s or 0, 1))

    def _serving(self, place: Place) -> Place:
        return tuple(at for key, at in zip(self._grid.axes, place, strict=True) if restarts(key))

    # Measuring

    def _measure(self, step: _Next) -> None:
        runner, folder, points = self._runner, self._folder, self._series.points
        settings, is_final = self._grid.shown_at(step.place), step.stage == "final"
        is_start = step.place in self._plan.starts
        taken = {entry.base_name.partition("-")[0] for entry in folder.entries()}
        number = next(n for n in count(len(points) + 1) if f"{n:03}" not in taken)
        name = folder_name(
            number, {"variant": "start"} if is_start else settings, is_final * step.repeat
        )
        point = Point(
            name, settings, step.repeat, stage=step.stage, place=step.place, is_start=is_start
        )
        points.append(point)
        folder.write_json(SERIES, self._series)
        why = f" ({step.why})" * bool(step.why)
        left = duration(max(0, self._left_s))
        say(f"\nPoint {len(points)}, with {left} left: {PointResult(point, None, None).label}{why}")
        began_ns = runner.clock.now_ns()
        if is_final:
            runner.stop_servers()
        try:
            scenario = self._plan.scenario_at(step.place)
            if step.stage == "trial":
                self._limit_the_start(scenario, step.place)
            # The leaders were picked on the first round's requests, so those would flatter them.
            self._run(in_round(scenario, step.repeat + is_final), point)
        except TokenstormError as error:
            point.error, point.exit_code = str(error), error.exit_code
            say(f"error: {error}")
        if point.key_refused or (point.exit_code == Exit.INVALID and point.error):
            raise _ended(point)
        point.took_s = round((runner.clock.now_ns() - began_ns) / 1e9, 1)
        self._rows = with_unfair_marks([*self._rows, read_point(folder, point)], LESS_WORK)
        folder.write_json(SERIES, self._series)

    def _limit_the_start(self, scenario: Scenario, place: Place) -> None:
        """A start that hangs must leave time for the final rounds. A new limit would restart it."""
        if self._serving(place) != self._serving(self._rows[-1].point.place):
            point_s = self._point_s
            spare_s = self._left_s - self._plan.finals(point_s).points * point_s
            has_started = any(row.point.dir for row in self._rows)
            self._start_limit_s = round(max(spare_s, 2 * point_s)) if has_started else None
        if scenario.serve.engine and self._start_limit_s:
            scenario.serve.start_timeout = min(scenario.serve.start_timeout, self._start_limit_s)

    def _run(self, scenario: Scenario, point: Point) -> None:
        own = [row for row in self._leaders if row.point.place == point.place]
        leader = next(iter(own or self._leaders), None)
        share = (gpus_of(scenario) or 1) / (leader.gpus or 1) if leader and leader.gpus else 1
        may_stop = point.stage == "trial"
        if not self._plan.searches(scenario):
            rule = _stop_rule(scenario, leader, share) if may_stop else None
            run_point(self._runner, scenario, self._folder, point, rule)
            return
        load = 0.0
        if leader and leader.capacity and scenario.search.over != "concurrency":
            load = _NEAR_LEADER * share * (leader.capacity.estimate or leader.capacity.low or 0)
            set_load(scenario, float(f"{load:.4g}"))
        searching = partial(search, self._runner, scenario, outdone_below=load * may_stop)
        search_at(searching, self._runner, self._folder, point)


def _stop_rule(scenario: Scenario, leader: PointResult | None, share: float) -> StopRule | None:
    """`share` is this setting's GPUs over the leader's."""
    if not (scenario.load.duration or scenario.load.requests):
        return None
    target = min((goal.attainment for goal in goals_of(scenario)), default=None)
    failing = EarlyStop(scenario, allowed_share(target), float("inf"), float("inf"))
    if not (leader and leader.summary and leader.goodput_per_s):
        return failing
    answer_s = (leader.summary.latency_ms.e2e.p90 or 0) / 1000
    outdone = Outdone(share * leader.goodput_per_s, answer_s, leader.summary.window_s)
    return lambda *now: failing(*now) or outdone(*now)


def _ended(point: Point) -> TokenstormError:
    """For a failure that is no result of the setting, such as a full disk or a refused key."""
    error = TokenstormError(f"the sweep cannot go on: {point.error}")
    error.exit_code = Exit(point.exit_code or Exit.INVALID)
    return error
