"""What sweeps and searches share: a folder of points that can be resumed, and series.json."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import count
from time import sleep
from typing import Any, Literal

import msgspec
from msgspec import Struct

from orchestrator.capacity.lock import locked
from orchestrator.clock import now_ns
from orchestrator.console import say, shown
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.reducer.summary import SUMMARY, exit_code
from orchestrator.reports.publish import publish
from orchestrator.run.execute import Referee, execute
from orchestrator.run.manifest import FORMAT_VERSION, MANIFEST, check_version, read_manifest
from orchestrator.run.output import SERIES, check_vacant
from orchestrator.run.rig import Rig
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked
from orchestrator.storage import Folder
from orchestrator.target.probe import await_idle
from workers.orders import Json

CAPACITY = "capacity.json"
_FREE_TO_CHANGE = ("output.dir", "output.labels", "cluster.address", "cluster.wait")


class Point(Struct):
    name: str
    settings: dict[str, Any] = {}  # what sets it apart, with secrets masked
    repeat: int = 1
    dir: str | None = None  # within the series' folder; None until it has been run
    error: str | None = None  # why it has no result
    exit_code: int | None = None


class Series(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: Literal["sweep", "search"]
    scenario: dict[str, Any]
    start_ns: int
    finished: bool = False
    points: list[Point] = []


def read_series(folder: Folder) -> Series:
    check_version(folder, folder.read_json(SERIES, dict).get("format_version"))
    series: Series = folder.read_json(SERIES, Series)
    return series


@contextmanager
def opened(
    folder: Folder, kind: Literal["sweep", "search"], scenario: Scenario
) -> Iterator[Series]:
    """A new series, or the one to resume, locked. Its points are entered afresh as they are met."""
    series = Series(kind=kind, scenario=masked(scenario), start_ns=now_ns())
    if not folder.has(SERIES):
        check_vacant(folder)
    with locked(folder):
        # Until a point has been run there is nothing to protect, so a typo can still be put right.
        if folder.has(SERIES) and _has_runs(folder):
            earlier = read_series(folder)
            _check_unchanged(folder, earlier, series)
            series.start_ns = earlier.start_ns
            say(f"Resuming the {kind} in {folder}")
        folder.write_json(SERIES, series)
        yield series


def _check_unchanged(folder: Folder, earlier: Series, series: Series) -> None:
    before = earlier.scenario | {"command": earlier.kind}
    after = msgspec.json.decode(msgspec.json.encode(series.scenario)) | {"command": series.kind}
    changes = differences(before, after)
    if changed := [text for key, text in changes.items() if not key.startswith(_FREE_TO_CHANGE)]:
        raise InputError(
            f"{folder} holds a {earlier.kind} of another scenario: {'; '.join(changed)}. "
            "Undo that to resume it, or choose another output.dir."
        )


def _has_runs(folder: Folder) -> bool:
    inner = [folder / entry.base_name for entry in folder.entries() if not entry.is_file]
    return any(each.has(MANIFEST) or _has_runs(each) for each in inner)


def differences(before: Json, after: Json, prefix: str = "") -> dict[str, str]:
    """Each dotted key whose value differs, with the change in words."""
    found: dict[str, str] = {}
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found |= differences(old, new, f"{prefix}{name}.")
        elif old != new:
            found[prefix + name] = f"{prefix}{name} was {shown(old)}, and is {shown(new)}"
    return found


def run_point(
    rig: Rig, scenario: Scenario, parent: Folder, point: Point, referee: Referee | None = None
) -> Json | None:
    """The point's summary, from its folder if it has finished before. None if it could not be run."""
    for attempt in count(1):  # what a killed attempt left stays as it is
        folder = parent / (point.name + (f"-try{attempt}" if attempt > 1 else ""))
        if not folder.has(MANIFEST):
            break
        if (summary := _finished(folder)) is not None:
            point.dir, point.exit_code = folder.name, exit_code(summary)
            return summary

    scenario = deepcopy(scenario)
    if scenario.dataset.salt:
        scenario.dataset.salt += f"-{parent.name}-{folder.name}"
    for source in (scenario.dataset, *scenario.dataset.mix.values()):
        source.cache_bust = source.cache_bust is not False
    try:
        summary = execute(rig, scenario, folder, referee)
    except TokenstormError as error:
        point.error, point.exit_code = str(error), error.exit_code
        say(f"error: {error}")
        return None
    point.dir, point.exit_code = folder.name, exit_code(summary)
    if point.exit_code == Exit.INTERRUPTED:
        raise KeyboardInterrupt
    requests = summary["requests"]
    if requests["ok"] < requests["planned"] and summary["state"] != "target_died":
        # The server may still be working on what we hung up on.
        sleep(1)
        if scenario.target.check:
            await_idle(rig.target(scenario), rig.model(scenario), scenario.load.drain)
    return summary


def _finished(folder: Folder) -> Json | None:
    try:
        if read_manifest(folder).state not in ("complete", "cut_short"):
            return None
    except InputError:  # killed as it wrote its first manifest
        return None
    summary: Json = folder.read_json(SUMMARY) if folder.has(SUMMARY) else publish(folder)
    failed = exit_code(summary) == Exit.TARGET_FAILED and summary["state"] != "cut_short"
    return None if failed else summary
