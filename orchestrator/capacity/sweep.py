"""`sweep`: a run, or a search, at every point of a grid."""

import re
from collections.abc import Iterator
from itertools import product
from typing import Any

from orchestrator.capacity.search import check_searchable, search
from orchestrator.capacity.series import Point, opened, run_point
from orchestrator.console import say, shown
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.reports.points import point_line
from orchestrator.reports.series import publish_series
from orchestrator.run.output import SERIES
from orchestrator.run.rig import Rig
from orchestrator.scenario.read import Settings, build, escaped, merge, nested
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting
from orchestrator.storage import Folder

_MOST_POINTS = 10_000
_FIXED = ("sweep.", "output.dir", "cluster.address")


def sweep(rig: Rig, settings: Settings, folder: Folder) -> None:
    """Run or resume the sweep in `folder`. A point that fails is noted, and the rest go on."""
    scenario, points = build(settings), points_of(settings)
    with opened(folder, "sweep", scenario) as series:
        series.points = [point for point, _ in points]
        for number, (point, own) in enumerate(points, 1):
            folder.write_json(SERIES, series)
            say(f"\nPoint {number} of {len(points)}: {point.name.partition('-')[2]}")
            if scenario.sweep.search:
                _search_at(rig, own, folder, point)
            elif summary := run_point(rig, own, folder, point):
                say(point_line(summary))
        series.finished = True
        folder.write_json(SERIES, series)


def points_of(settings: Settings) -> list[tuple[Point, Scenario]]:
    """Every point, checked, in an order that restarts servers as seldom as can be."""
    keys = build(settings).sweep
    grid = dict(sorted(_axes(keys.grid, ""), key=lambda axis: not axis[0].startswith("serve.")))
    if not grid and not keys.variants and keys.repeats == 1:
        raise InputError("nothing to sweep. Give a grid, like sweep.grid.load.rate=[5,10,20].")
    points: list[tuple[Point, Scenario]] = []
    variants = keys.variants or {"": {}}
    for (variant, overrides), *values in product(variants.items(), *grid.values()):
        if not isinstance(overrides, dict | None):
            raise InputError(
                f"sweep.variants.{variant} must hold settings, like {{serve.gpus: 4}}."
            )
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
            if len(points) > _MOST_POINTS:
                raise InputError(f"the sweep has over {_MOST_POINTS:,} points; shorten sweep.grid.")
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


def _search_at(rig: Rig, scenario: Scenario, folder: Folder, point: Point) -> None:
    try:
        capacity = search(rig, scenario, folder / point.name)
    except TokenstormError as error:
        point.error, point.exit_code = str(error), error.exit_code
        say(f"error: {error}")
        return
    publish_series(folder / point.name)
    point.dir, point.exit_code = point.name, Exit(capacity["exit_code"])
    say(capacity["answer"])
