"""What sweeps and searches share: a folder of points that can be resumed, and series.json."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass
from itertools import count, repeat
from typing import Any, Literal

from msgspec import Struct

from orchestrator.clock import Clock
from orchestrator.console import say
from orchestrator.errors import Exit, InputError, KeyRefusedError, TokenstormError
from orchestrator.reducer.reduce import summary_of
from orchestrator.run.output import check_vacant
from orchestrator.scenario.schema import Cluster, Scenario
from orchestrator.scenario.secrets import hidden_digests, masked
from orchestrator.scenario.tenants import bust_caches
from orchestrator.store.folder import Folder
from orchestrator.store.lock import locked
from orchestrator.store.manifest import MANIFEST, SERIES, Manifest, read_manifest
from orchestrator.store.summary import Summary
from orchestrator.store.upgrade import FORMAT_VERSION, read_upgraded
from orchestrator.study.hardware import give, hardware_in, of_point, with_earlier_hardware
from orchestrator.study.replayed import Replayed
from orchestrator.study.resuming import Served, changed_inputs, changed_settings
from orchestrator.watch.early_stop import StopRule

CANNOT_GO_ON = "the {} cannot go on: "


@dataclass(frozen=True)
class Runner:
    """All that a study needs of the world, so that it can run in virtual time too."""

    run: Callable[[Scenario, Folder, StopRule | None], Summary]
    room_for_clients: Callable[[Cluster], int]
    show: Callable[[Summary], None]  # a point, as soon as it has been run
    publish: Callable[[Folder], object]  # a search within a sweep
    clock: Clock = Clock()
    served: Served = lambda _: []
    stop_servers: Callable[[], None] = lambda: None  # so that the next point starts them afresh
    # Why a scenario's servers would not be started, if the checks before a start know of a reason.
    refusal: Callable[[Scenario], str | None] = lambda _: None


Stage = Literal["start", "trial", "final"]


class Point(Struct):
    name: str
    settings: dict[str, Any] = {}  # what sets it apart, with secrets masked
    repeat: int = 1
    dir: str | None = None  # within the series' folder; None until it has been run
    error: str | None = None  # why it has no result
    exit_code: int | None = None
    seconds: float | None = None  # for which a search meant it to send
    took_s: float | None = None
    key_refused: bool = False  # which is why it has no result
    since_s: float | None = None  # where its stretch begins, if its search replays several
    stage: Stage | None = None  # these three are a tuning's
    place: tuple[int | None, ...] = ()  # in the grid
    is_start: bool = False


class Series(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    kind: Literal["sweep", "search"]
    scenario: Scenario
    start_ns: int
    finished: bool = False
    points: list[Point] = []
    hidden: dict[str, str] = {}  # a digest of each masked value, so that a change in it shows
    replayed: Replayed | None = None  # by each point of a search over the scale
    in_turns: bool = False  # its repeats were measured round by round, on fresh starts
    budget_needed_s: float | None = None  # by a tuning whose time ran out before its final rounds

    @property
    def tunes(self) -> bool:
        return self.kind == "sweep" and self.scenario.sweep.budget is not None

    def points_at(self, load: float | None) -> list[Point]:
        """A search's points that were run at this load, in order."""
        return [point for point in self.points if point.dir and load in point.settings.values()]


def read_series(folder: Folder) -> Series:
    return read_upgraded(folder, SERIES, Series)


@contextmanager
def opened(
    runner: Runner,
    folder: Folder,
    kind: Literal["sweep", "search"],
    scenario: Scenario,
    points: Iterable[tuple[Point, Scenario]] = (),
) -> Iterator[Series]:
    """A new series, or the one to resume, locked. A sweep gives the scenarios of its `points`."""
    series = Series(kind=kind, scenario=masked(scenario), start_ns=runner.clock.now_ns())
    if not folder.has(SERIES):
        check_vacant(folder)
    with locked(folder):
        # Until a point has been run there is nothing to protect, so a typo can still be put right.
        earlier = read_series(folder) if folder.has(SERIES) and any(runs_in(folder)) else None
        series.start_ns = earlier.start_ns if earlier else series.start_ns
        series.in_turns = earlier.in_turns if earlier else kind == "sweep"
        series.hidden = hidden_digests(scenario, salt=str(series.start_ns))
        if earlier:
            kept = _kept(folder, points) if points else zip(repeat(scenario), _finished(folder))
            _check_unchanged(runner, folder, earlier, series, kept)
            series.scenario = with_earlier_hardware(series.scenario, earlier.scenario)
            if kind == "search":  # its points depend on each other, and more time allows more
                series.points, series.replayed = earlier.points, earlier.replayed
                same_budget = earlier.scenario.search.budget == scenario.search.budget
                series.finished = earlier.finished and same_budget
            if series.tunes:
                _carry_over(earlier, series)
            say(f"Resuming the {kind} in {folder}")
        folder.write_json(SERIES, series)
        yield series


def _carry_over(earlier: Series, tuning: Series) -> None:
    """With another budget it tries more settings, so its final rounds become trials like any other."""
    tuning.points = earlier.points
    if earlier.scenario.sweep.budget == tuning.scenario.sweep.budget:
        tuning.finished, tuning.budget_needed_s = earlier.finished, earlier.budget_needed_s
        return
    for point in (point for point in tuning.points if point.stage == "final"):
        point.stage, point.repeat = "trial", point.repeat + 1


def _check_unchanged(
    runner: Runner,
    folder: Folder,
    earlier: Series,
    series: Series,
    kept: Iterable[tuple[Scenario, Manifest]],
) -> None:
    changed = [f"this is a {series.kind}"] * (series.kind != earlier.kind)
    changed += changed_settings(earlier.scenario, series.scenario, earlier.hidden, series.hidden)
    if changed := changed or changed_inputs(kept, runner.served):
        raise InputError(
            f"{folder} holds a {earlier.kind} that measured something else: {'; '.join(changed)}. "
            "It is left as it is. Undo that to resume it, or choose another output.dir."
        )


def _kept(
    folder: Folder, points: Iterable[tuple[Point, Scenario]]
) -> Iterator[tuple[Scenario, Manifest]]:
    scenarios = {point.name: scenario for point, scenario in points}
    for inner in _folders(folder):
        if scenario := scenarios.get(inner.name) or scenarios.get(inner.name.rpartition("-try")[0]):
            yield from zip(repeat(scenario), _finished(inner))


def _finished(folder: Folder) -> Iterator[Manifest]:
    return (read_manifest(run) for run in runs_in(folder) if finished(run))


def runs_in(folder: Folder) -> Iterator[Folder]:
    if folder.has(MANIFEST):
        yield folder
    else:
        for inner in _folders(folder):
            yield from runs_in(inner)


def _folders(folder: Folder) -> list[Folder]:
    return [folder / entry.base_name for entry in folder.entries() if not entry.is_file]


def pass_hardware_down(folder: Folder, series: Series) -> list[Folder]:
    """Give each point the GPU count and price in series.json. Returns those to which they are new."""
    hardware = hardware_in(asdict(series.scenario))
    if series.scenario.search.over == "replicas":  # whose points each have another GPU count
        hardware.pop((None, "telemetry.gpus"), None)
    return [
        folder / point.dir
        for point in series.points
        if point.dir and give(folder / point.dir, of_point(hardware, point.settings))
    ]


def run_point(
    runner: Runner,
    scenario: Scenario,
    parent: Folder,
    point: Point,
    stop_rule: StopRule | None = None,
) -> Summary | None:
    """The point's summary, from its folder if it has finished before. None if it could not be run."""
    for attempt in count(1):  # what a killed or invalid attempt left stays as it is
        folder = parent / (point.name + (f"-try{attempt}" if attempt > 1 else ""))
        summary = finished(folder)
        if summary and not summary.verdict.valid:  # it makes a sweep exit 4, so measure it again
            summary = None
        if summary or not folder.has(MANIFEST):
            break
    try:
        scenario = _uncached(scenario, f"{parent.name}-{folder.name}")
        summary = summary or runner.run(scenario, folder, stop_rule)
    except TokenstormError as error:
        note_failure(point, error)
        return None
    point.dir, point.exit_code = folder.name, summary.exit_code
    if point.exit_code == Exit.INTERRUPTED:
        raise KeyboardInterrupt
    runner.show(summary)
    return summary


def note_failure(point: Point, error: TokenstormError) -> None:
    point.error, point.exit_code = str(error), error.exit_code
    point.key_refused = isinstance(error, KeyRefusedError)
    say(f"error: {error}")


def cannot_go_on(kind: Literal["sweep", "search"], point: Point) -> TokenstormError:
    """The error that ends a study at a point that failed, with that point's exit code."""
    error = TokenstormError(f"{CANNOT_GO_ON.format(kind)}{point.error}")
    error.exit_code = Exit(point.exit_code or Exit.INVALID)
    return error


def _uncached(scenario: Scenario, name: str) -> Scenario:
    """So that no point finds the prompts of another in the server's cache."""
    scenario = deepcopy(scenario)
    if scenario.dataset.salt:
        scenario.dataset.salt += f"-{name}"
    bust_caches(scenario)
    return scenario


def finished(folder: Folder) -> Summary | None:
    """The summary of a run that came to its end, or that a search stopped.

    None if it must be run again: it was cut off, or the server gave nothing.
    """
    try:
        if read_manifest(folder).state == "running":
            return None
    except InputError:  # never begun, or killed as it wrote its first manifest
        return None
    verdict = (summary := summary_of(folder)).verdict
    stopped = verdict.ending in ("clearly_failed", "out_of_time", "outdone")
    complete = verdict.ending == "complete" and verdict.exit_code != Exit.TARGET_FAILED
    return summary if stopped or complete else None
