"""`sweep`: a run, or a search, at every point of a grid."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

from orchestrator.console import say, shown, waiting
from orchestrator.errors import InputError, TokenstormError
from orchestrator.scenario.read import Settings, build, escaped, merge, nested
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.study.capacity import Capacity, read_capacity
from orchestrator.study.search import check_searchable, search
from orchestrator.study.series import Point, Runner, opened, run_point

Search = Callable[[Runner, Scenario, Folder], Capacity]
_MOST_POINTS = 10_000
_FIXED = ("sweep.", "output.dir", "cluster.address")


def sweep(runner: Runner, settings: Settings, folder: Folder, search: Search = search) -> None:
    """Run or resume the sweep in `folder`. A point that fails is noted, and the rest go on."""
    scenario, points = build(settings), points_of(settings)
    with opened(runner, folder, "sweep", scenario, points) as series:
        series.points = [point for point, _ in points]
        for number, (point, own) in enumerate(points, 1):
            folder.write_json(SERIES, series)
            say(f"\nPoint {number} of {len(points)}: {point.name.partition('-')[2]}")
            if scenario.sweep.search:
                _search_at(partial(search, runner, own), runner, folder, point)
            else:
                run_point(runner, own, folder, point)
        series.finished = True
        folder.write_json(SERIES, series)


@waiting("Checking the sweep's points")
def points_of(settings: Settings) -> list[tuple[Point, Scenario]]:
    """Every point, checked, in an order that restarts servers as seldom as can be."""
    keys = build(settings).sweep
    grid = dict(sorted(_axes(keys.grid, ""), key=lambda axis: not axis[0].startswith("serve.")))
    if not grid and not keys.variants and keys.repeats == 1:
        raise InputError("nothing to sweep. Give a grid, like sweep.grid.load.rate=[5,10,20].")
    points: list[tuple[Point, Scenario]] = []
    variants = keys.variants or {"": {}}
    if (size := math.prod(map(len, [variants, *grid.values()])) * keys.repeats) > _MOST_POINTS:
        raise InputError(
            f"the sweep has {size:,} points, past the limit of {_MOST_POINTS:,}; shorten "
            "sweep.grid or lower sweep.repeats."
        )
    for (variant, overrides), *values in product(variants.items(), *grid.values()):
        if not isinstance(overrides, dict | None):
            raise InputError(f"sweep.variants.{variant} must hold keys, like {{serve.gpus: 4}}.")
        own = merge(settings, escaped(overrides or {}))
        apart: dict[str, Any] = {"variant": variant} if variant else {}
        for key, value in zip(grid, values, strict=True):
            own = merge(own, nested(key, escaped(value)))
            apart[key] = masked_setting(key, value)
        label = "-".join(f"{key.rpartition('.')[2]}-{shown(value)}" for key, value in apart.items())
        try:
            scenario = build(own | {"sweep": None})
            if keys.search:
                check_searchable(scenario)
        except InputError as error:
            raise InputError(f"at the sweep's point {label}: {error}") from None
        slug = re.sub(r"[^\w.]+", "-", label, flags=re.ASCII).removeprefix("variant-")[:80]
        for repeat in range(1, keys.repeats + 1):
            words = [f"{len(points) + 1:03}", slug, f"repeat-{repeat}" if keys.repeats > 1 else ""]
            points.append((Point("-".join(filter(None, words)), apart, repeat), scenario))
    if len({scenario.predicts for _, scenario in points}) > 1:
        raise InputError(
            "some of the sweep's points ask a twin and others a server, and predictions are never "
            "ranked with measurements. Make two sweeps."
        )
    return points


def _axes(grid: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for name, values in grid.items():
        if (key := prefix + name).startswith(_FIXED):
            raise InputError(f"sweep.grid cannot vary {key}.")
        if isinstance(values, dict):
            yield from _axes(values, f"{key}.")
        elif isinstance(values, list) and values:
            yield key, values
        elif values is not None:
            raise InputError(f"sweep.grid.{key} must be a list of values, like [5, 10].")


def _search_at(
    search_in: Callable[[Folder], Capacity], runner: Runner, folder: Folder, point: Point
) -> None:
    try:
        capacity = search_in(folder / point.name)
    except TokenstormError as error:
        point.error, point.exit_code = str(error), error.exit_code
        say(f"error: {error}")
        return
    runner.publish(folder / point.name)
    point.dir, point.exit_code = point.name, capacity.exit_code
    say((read_capacity(folder / point.name) or capacity).answer)  # with any new GPU count
