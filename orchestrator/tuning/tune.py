"""`sweep` with a budget: it tries the settings that promise most, and measures the best again."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import count

from orchestrator.console import duration, say
from orchestrator.deployment.engines import gpus_of
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.rounding import significant
from orchestrator.scenario.keys import Settings
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import loosest_target
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.study.grid import VARIANT, Place, folder_name, in_round
from orchestrator.study.point import PointResult
from orchestrator.study.points import read_point
from orchestrator.study.raised import set_load
from orchestrator.study.search import search
from orchestrator.study.series import (
    CANNOT_GO_ON,
    Point,
    Runner,
    Series,
    cannot_go_on,
    note_failure,
    opened,
    read_series,
    run_point,
)
from orchestrator.study.sweep import search_at
from orchestrator.study.trials import allowed_share
from orchestrator.tuning.choosing import Chooser, Next
from orchestrator.tuning.plan import TuningPlan
from orchestrator.watch.early_stop import EarlyStop, Hung, Outdone, StopRule

# A search begins at this share of the leader's limit, and ends once its own is surely lower.
_NEAR_LEADER = 0.93
_MOST_FAILURES = 10  # from the first point on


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
        self._grid, self._chooser = plan.grid, Chooser(plan, self._spent_s)
        self._start_limit_s: float | None = None
        # If none ran before, the cause may have been mended since, so all are tried again.
        series.points = [p for p in series.points if p.took_s is not None and self._any_ran]
        self._chooser.note(*(read_point(folder, point) for point in series.points))
        earlier_s = sum(point.took_s or 0 for point in series.points)
        self._began_ns = runner.clock.now_ns() - round(1e9 * earlier_s)

    def run(self) -> None:
        series = self._series
        if not series.points:
            self._check_names()
        while (self._any_ran or len(series.points) < _MOST_FAILURES) and (
            step := self._chooser.next()
        ):
            self._measure(step)
        series.budget_needed_s, series.finished = self._chooser.budget_needed_s, self._any_ran
        self._folder.write_json(SERIES, series)

    @property
    def _any_ran(self) -> bool:
        return any(point.dir for point in self._series.points)

    def _spent_s(self) -> float:
        return (self._runner.clock.now_ns() - self._began_ns) / 1e9

    def _check_names(self) -> None:
        """If opposite corners of the grid are refused in the same words, all of it would be."""
        refusals = []
        for corner in (0, -1):
            place = tuple(corner % len(values) for values in self._grid.axes.values())
            try:
                refusal = self._runner.refusal(self._plan.scenario_at(place))
            except InputError:  # which is about that setting alone
                return
            if refusal is None:
                return
            refusals.append(refusal)
        # A parser quotes an unknown flag with its value.
        if len({re.sub(r"(\s--?[\w.-]+) [^-\s]\S*", r"\1", each) for each in refusals}) == 1:
            raise InputError(refusals[0])

    def _measure(self, step: Next) -> None:
        runner, folder, points = self._runner, self._folder, self._series.points
        settings, is_final = self._grid.shown_at(step.place), step.stage == "final"
        is_start = step.place in self._plan.starts
        taken = {entry.base_name.partition("-")[0] for entry in folder.entries()}
        number = next(n for n in count(len(points) + 1) if f"{n:03}" not in taken)
        name = folder_name(
            number, {VARIANT: "start"} if is_start else settings, is_final * step.repeat
        )
        point = Point(
            name, settings, step.repeat, stage=step.stage, place=step.place, is_start=is_start
        )
        points.append(point)
        folder.write_json(SERIES, self._series)
        why = f" ({step.why})" * bool(step.why)
        left = duration(max(0, self._plan.budget_s - self._spent_s()))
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
            note_failure(point, error)
        if point.key_refused or (point.exit_code == Exit.INVALID and point.error):
            raise cannot_go_on("sweep", point)  # a full disk, say, is no result of the setting
        point.took_s = round((runner.clock.now_ns() - began_ns) / 1e9, 1)
        self._chooser.note(read_point(folder, point))
        folder.write_json(SERIES, self._series)

    def _limit_the_start(self, scenario: Scenario, place: Place) -> None:
        """A slower start could not be repeated in two final rounds. A new limit would restart it."""
        known = self._chooser
        if known.serving(place) != known.serving(known.rows[-1].point.place):
            has_started = self._any_ran
            self._start_limit_s = (
                round(max(known.spare_s / 3, 2 * known.point_s)) if has_started else None
            )
        if scenario.serve.engine and self._start_limit_s:
            scenario.serve.start_timeout = min(scenario.serve.start_timeout, self._start_limit_s)

    def _run(self, scenario: Scenario, point: Point) -> None:
        own = [row for row in self._chooser.leaders if row.point.place == point.place]
        leader = next(iter(own or self._chooser.leaders), None)
        share = (gpus_of(scenario) or 1) / (leader.gpus or 1) if leader and leader.gpus else 1
        may_stop = point.stage == "trial"
        if not self._plan.searches(scenario):
            rule = _stop_rule(scenario, leader, share) if may_stop else None
            run_point(self._runner, scenario, self._folder, point, rule)
            return
        load = 0.0
        if leader and leader.capacity and scenario.search.over != "concurrency":
            load = _NEAR_LEADER * share * (leader.capacity.estimate or leader.capacity.low or 0)
            set_load(scenario, significant(load, 4))
        searching = partial(search, self._runner, scenario, outdone_below=load * may_stop)
        search_at(searching, self._runner, self._folder, point)
        point.error = point.error and point.error.removeprefix(CANNOT_GO_ON.format("search"))


def _stop_rule(scenario: Scenario, leader: PointResult | None, share: float) -> StopRule | None:
    """`share` is this setting's GPUs over the leader's."""
    if not (scenario.load.duration or scenario.load.requests):
        return None
    target = loosest_target(scenario)
    failing = EarlyStop(scenario, allowed_share(target), float("inf"), float("inf"))
    if not (leader and leader.summary and leader.goodput_per_s):
        return failing
    answer_s = (leader.summary.latency_ms.e2e.p90 or 0) / 1000
    outdone = Outdone(share * leader.goodput_per_s, answer_s, leader.summary.window_s)
    hung = Hung(answer_s)
    return lambda *now: failing(*now) or outdone(*now) or hung(*now)
