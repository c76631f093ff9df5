"""The functions that the `tokenstorm` package exports, and those that the commands share with them."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from os import PathLike
from typing import Any, Literal, Self

import pandas as pd

from orchestrator import results
from orchestrator.calibration import command as calibration
from orchestrator.clock import now_ns
from orchestrator.console import say
from orchestrator.errors import Exit, InputError
from orchestrator.gate import compare as gate
from orchestrator.gate import outcomes
from orchestrator.gate.comparison import Comparison
from orchestrator.gate.confirm import confirmed
from orchestrator.gate.levels import Rules
from orchestrator.readers.own import lent
from orchestrator.readers.user_code import lent_check
from orchestrator.reports.calibration import twin_page
from orchestrator.reports.page import write_page
from orchestrator.reports.publish import publish
from orchestrator.reports.series import publish_series
from orchestrator.results import Result
from orchestrator.run.execute import execute
from orchestrator.run.output import choose_folder, folder_at, twin_of
from orchestrator.run.resources import Resources
from orchestrator.runners import any_search, runner_of, virtual_runner
from orchestrator.scenario.keys import Settings
from orchestrator.scenario.read import build, is_override, merge, read_settings
from orchestrator.scenario.schema import Cluster, Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.store.summary import Summary
from orchestrator.study import search as searching
from orchestrator.study import sweep as sweeping
from orchestrator.study.series import Runner
from orchestrator.tuning.tune import tune
from orchestrator.virtual.world import VirtualWorld

Given = str | PathLike[str] | Mapping[str, Any] | None
Prompts = Iterable[Any] | pd.DataFrame | None
Check = Callable[[Any, Any], Any] | None
_connections: list["Connection"] = []


def run(
    scenario: Given = None, *overrides: str, prompts: Prompts = None, check: Check = None
) -> Result:
    """Run a scenario, given as a YAML file or a nested mapping, with any `key=value` overrides.

    `prompts` are texts, rows as a file would have them, `Session`s, or a DataFrame of rows.
    `check` is a function for `dataset.check`: (row, answer) -> whether the answer is right.

    Raises `InputError` or `TargetError` if no load could be sent. A run that sent load returns,
    whatever became of it: check `exit_code`. After Ctrl-C or SIGTERM it saves the run, and then
    raises `KeyboardInterrupt`. It uses the program's own Ray if that is running.
    """
    with _settings(scenario, overrides, prompts, check) as settings:
        result = run_once(settings)
    if result.exit_code == Exit.INTERRUPTED:
        raise KeyboardInterrupt(f"the run so far is saved in {result._folder}")
    return result


def search(
    scenario: Given = None, *overrides: str, prompts: Prompts = None, check: Check = None
) -> Result:
    """Find the highest load that meets the scenario's SLO. It is called like `run`, and resumes."""
    with _settings(scenario, overrides, prompts, check) as settings:
        return run_study(settings, "search")


def sweep(
    scenario: Given = None, *overrides: str, prompts: Prompts = None, check: Check = None
) -> Result:
    """Run every point of the scenario's `sweep`. It is called like `run`, and resumes."""
    with _settings(scenario, overrides, prompts, check) as settings:
        return run_study(settings, "sweep")


def calibrate(scenario: Given = None, *overrides: str) -> Result:
    """Probe a server, which saturates it, and write its twin to output.dir. It is called like `run`.

    Exit code 4 means that the twin does not fit the server, and so will predict nothing.
    """
    with _settings(scenario, overrides, None) as settings:
        return run_calibration(settings)


def compare(
    base: Result | str | PathLike[str],
    new: Result | str | PathLike[str],
    *,
    tolerance: float = Rules.tolerance,
    last: int = Rules.last,
    noise: float = Rules.noise,
) -> Result:
    """Judge `new` against one result, or against those in a folder. Exit code 3 is a regression."""
    if not (0 <= tolerance < 1 and 0 <= noise < 1) or last < 1:
        raise InputError("tolerance and noise must be shares below 1, and last at least 1.")
    rules = Rules(tolerance, last, noise)
    return results.of_comparison(compared(_folder_of(base), _folder_of(new), rules))


def accept(result: Result | str | PathLike[str]) -> None:
    """Make a result the reference: `compare` holds later results against it, and no earlier one."""
    outcomes.accept(_folder_of(result))


def _folder_of(result: Result | str | PathLike[str]) -> Folder:
    return folder_at(result.dir if isinstance(result, Result) else str(result))


def load(path: str | PathLike[str]) -> Result:
    """Open the folder of a run, a search, a sweep or a twin, local or by URI."""
    return results.opened(folder_at(str(path)))


class Connection:
    """Keeps Ray, the clients and any servers from call to call, until it is closed."""

    def __init__(self, address: str | None) -> None:
        self._resources = Resources()
        self._resources.connect(Cluster(address))
        _connections.append(self)
        atexit.register(self.close)

    def close(self) -> None:
        if self in _connections:
            _connections.remove(self)
            atexit.unregister(self.close)
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect(address: str | None = None) -> Connection:
    """Start Ray once, or join the cluster at `address`, for all the calls until it is closed."""
    return Connection(address)


def run_once(settings: Settings, show: Callable[[Summary], None] | None = None) -> Result:
    _note_unused_sweep(scenario := build(settings), "run")
    folder = choose_folder(scenario.output.dir)
    conclude = partial(publish, show=show)
    if scenario.predicts:
        with closing(_twin_world()) as world:
            return results.of_run(world.run(scenario, folder, conclude), folder)
    with _resources() as resources:
        return results.of_run(execute(resources, scenario, folder, conclude), folder)


def run_calibration(settings: Settings) -> Result:
    folder = choose_folder((scenario := build(settings)).output.dir)
    with _resources() as resources:
        twin = calibration.calibrate(resources, scenario, folder)
    write_page(folder, twin_page(twin))
    return results.of_twin(twin, folder)


def run_study(
    settings: Settings, kind: Literal["search", "sweep"], tell: Callable[[str], None] = say
) -> Result:
    """If it is interrupted, `tell` gets the answer so far."""
    folder = choose_folder((scenario := build(settings)).output.dir)
    tunes = kind == "sweep" and scenario.sweep.budget
    first = sweeping.points_of(settings)[0][1] if kind == "sweep" and not tunes else scenario
    try:
        with _runner(first) as runner:
            if tunes:
                tune(runner, settings, folder)
            elif kind == "sweep":
                sweeping.sweep(runner, settings, folder, any_search)
            else:
                searching.check_searchable(scenario)
                _note_unused_sweep(scenario, kind)
                any_search(runner, scenario, folder)
    except KeyboardInterrupt:
        if folder.has(SERIES):
            tell(f"{publish_series(folder).text}\nTo resume: output.dir={folder}")
        raise
    return results.of_study(publish_series(folder), folder)


def compared(base: Folder, new: Folder, rules: Rules) -> Comparison:
    outcome = outcomes.read_outcome(new)
    if outcomes.is_result(base):
        baselines = [outcomes.read_outcome(base)]
        if baselines[0].predicted != outcome.predicted:
            return confirmed(baselines[0], outcome, rules)
    elif history := outcomes.read_history(base):
        baselines = gate.baselines_for(outcome, history)
    else:
        raise InputError(f"{base} holds no run, sweep or search.")
    return gate.compare(baselines, outcome, rules.tolerance, rules.last, rules.noise)


@contextmanager
def _settings(
    scenario: Given, overrides: tuple[str, ...], prompts: Prompts, check: Check = None
) -> Iterator[Settings]:
    if isinstance(scenario, str) and is_override(scenario):
        overrides = (scenario, *overrides)
        scenario = None
    settings = read_settings(scenario, overrides)
    with ExitStack() as stack:
        if prompts is not None:
            name = stack.enter_context(lent(prompts))
            settings = merge(settings, {"dataset": {"source": name, "path": None}})
        if check is not None:
            settings = merge(
                settings, {"dataset": {"check": stack.enter_context(lent_check(check))}}
            )
        yield settings


@contextmanager
def _runner(scenario: Scenario) -> Iterator[Runner]:
    if scenario.predicts:
        twin_of(scenario)  # so that a wrong path shows before a folder is made
        with closing(_twin_world()) as world:
            yield virtual_runner(world)
    else:
        with _resources() as resources:
            yield runner_of(resources)


def _twin_world() -> VirtualWorld:
    return VirtualWorld(start_ns=now_ns())


@contextmanager
def _resources() -> Iterator[Resources]:
    if not _connections:
        with Resources() as own:
            yield own
        return
    shared = _connections[-1]._resources
    # A file or a server may have changed since.
    shared.forget("datasets", "digests", "models", "workload")
    yield shared


def _note_unused_sweep(scenario: Scenario, kind: str) -> None:
    if scenario.sweep.grid or scenario.sweep.variants:
        say(f"This is one {kind}, without the scenario's sweep; `tokenstorm sweep` runs that.")
