"""`sweep`: a run, or a search, at every point of a grid."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from orchestrator.console import say, waiting
from orchestrator.errors import InputError, TokenstormError
from orchestrator.scenario.keys import Settings
from orchestrator.scenario.read import build
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.grid import VARIANT, Grid, dashed, folder_name, in_round
from orchestrator.study.search import check_searchable, search
from orchestrator.study.series import Point, Runner, note_failure, opened, run_point

Search = Callable[[Runner, Scenario, Folder], Capacity]
Planned = tuple[Point, Scenario]
_MOST_POINTS = 10_000


def sweep(runner: Runner, settings: Settings, folder: Folder, search: Search = search) -> None:
    """Run or resume the sweep in `folder`. A point that fails is noted, and the rest go on."""
    scenario, points = build(settings), points_of(settings)
    with opened(runner, folder, "sweep", scenario, points) as series:
        series.points, turns = [point for point, _ in points], in_turns(points)
        for number, (point, own) in enumerate(turns, 1):
            folder.write_json(SERIES, series)
            say(f"\nPoint {number} of {len(points)}: {point.name.partition('-')[2]}")
            if number > 1 and point.repeat != turns[number - 2][0].repeat:
                runner.stop_servers()
            if scenario.sweep.search:
                search_at(partial(search, runner, own), runner, folder, point)
            else:
                run_point(runner, own, folder, point)
        series.finished = True
        folder.write_json(SERIES, series)


@waiting("Checking the sweep's points")
def points_of(settings: Settings) -> list[Planned]:
    """Every point, checked, with its repeats after it."""
    keys, grid = build(settings).sweep, Grid(settings)
    if not grid.axes and keys.repeats == 1:
        raise InputError("nothing to sweep. Give a grid, like sweep.grid.load.rate=[5,10,20].")
    if (size := grid.size * keys.repeats) > _MOST_POINTS:
        raise InputError(
            f"the sweep has {size:,} points, past the limit of {_MOST_POINTS:,}; shorten "
            "sweep.grid, lower sweep.repeats, or have it searched within a sweep.budget."
        )
    points: list[Planned] = []
    for place in grid.places():
        apart = grid.shown_at(place)
        try:
            scenario = grid.scenario_at(place)
            if keys.search:
                check_searchable(scenario)
        except InputError as error:
            raise InputError(f"at the sweep's point {dashed(apart)}: {error}") from None
        for repeat in range(1, keys.repeats + 1):
            name = folder_name(len(points) + 1, apart, repeat if keys.repeats > 1 else None)
            points.append((Point(name, apart, repeat), in_round(scenario, repeat)))
    if len({scenario.predicts for _, scenario in points}) > 1:
        raise InputError(
            "some of the sweep's points ask a twin and others a server, and predictions are never "
            "ranked with measurements. Make two sweeps."
        )
    return points


def in_turns(points: list[Planned]) -> list[Planned]:
    """Round by round. Every other round takes the layouts backwards, so that a drift favours none."""
    turns: list[Planned] = []
    for number in range(1, max(point.repeat for point, _ in points) + 1):
        own = (each for each in points if each[0].repeat == number)
        layouts = [list(same) for _, same in groupby(own, _layout)]
        turns += [each for layout in layouts[:: 1 if number % 2 else -1] for each in layout]
    return turns


def _layout(planned: Planned) -> object:
    point, scenario = planned
    return point.settings.get(VARIANT), scenario.serve, scenario.target.url


def search_at(
    search_in: Callable[[Folder], Capacity], runner: Runner, folder: Folder, point: Point
) -> None:
    try:
        capacity = search_in(folder / point.name)
    except TokenstormError as error:
        note_failure(point, error)
        return
    runner.publish(folder / point.name)
    point.dir, point.exit_code = point.name, capacity.exit_code
    say((read_capacity(folder / point.name) or capacity).answer)  # with any new GPU count
