"""The functions that the `tokenstorm` package exports, and those that the commands share with them."""

import atexit
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from os import PathLike
from time import sleep
from typing import Any, Literal, Self

import pandas as pd

from orchestrator import results
from orchestrator.calibration import command as calibration
from orchestrator.clock import now_ns
from orchestrator.console import say, waiting
from orchestrator.deployment.probe import await_idle
from orchestrator.errors import Exit, InputError
from orchestrator.gate import compare as gate
from orchestrator.gate import outcomes
from orchestrator.gate.confirm import confirmed
from orchestrator.gate.levels import Rules
from orchestrator.readers.own import lent
from orchestrator.readers.user_code import lent_check
from orchestrator.reports.calibration import twin_page
from orchestrator.reports.page import write_page
from orchestrator.reports.points import show_point
from orchestrator.reports.publish import publish
from orchestrator.reports.series import publish_series
from orchestrator.results import Result
from orchestrator.run.execute import Conclude, execute
from orchestrator.run.output import choose_folder, folder_at, twin_of
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.world import idle_wait_s
from orchestrator.scenario.read import Settings, build, merge, read_settings
from orchestrator.scenario.schema import Cluster, Scenario
from orchestrator.sizing.replicas import size
from orchestrator.sizing.search import search as search_twin
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.store.summary import Summary
from orchestrator.study import search as searching
from orchestrator.study import sweep as sweeping
from orchestrator.study.capacity import Capacity
from orchestrator.study.series import Runner
from orchestrator.tuning.tune import tune
from orchestrator.virtual.world import VirtualWorld
from orchestrator.watch.early_stop import StopRule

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


def any_search(runner: Runner, scenario: Scenario, folder: Folder) -> Capacity:
    if not scenario.predicts:
        return searching.search(runner, scenario, folder)
    return (size if scenario.search.over == "replicas" else search_twin)(runner, scenario, folder)


def compared(base: Folder, new: Folder, rules: Rules) -> gate.Comparison:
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


def runner_of(resources: Resources) -> Runner:
    """The runner by which a sweep or a search sends real load."""

    left_busy: Scenario | None = None  # the last point, if its server may still be working on it

    def run_point(scenario: Scenario, folder: Folder, stop_rule: StopRule | None) -> Summary:
        nonlocal left_busy
        last, left_busy = left_busy, None
        if last and (not last.serve.engine or resources.keeps_servers_for(scenario)):
            _await_empty_queues(resources, last)
        summary = execute(resources, scenario, folder, publish, stop_rule)
        hung_up = summary.requests.ok < summary.requests.planned or summary.warmup_s > 0
        if hung_up and summary.state not in ("target_died", "interrupted") and not scenario.events:
            left_busy = scenario
        return summary

    def served(scenario: Scenario) -> list[tuple[str | None, str | None]]:
        if scenario.serve.engine:  # starting it could take minutes, and its files are compared
            return []
        setup = Setup(scenario, resources)
        return list(zip(setup.models, setup.weights, strict=True))

    return Runner(
        run_point,
        resources.room_for_clients,
        show_point,
        publish_series,
        served=served,
        stop_servers=resources.stop_servers,
        refusal=resources.refusal,
    )


def _await_empty_queues(resources: Resources, scenario: Scenario) -> None:
    """Servers of our own that do not recover are stopped, so that the next point starts new ones."""
    sleep(1)
    if not scenario.target.check:
        return
    with waiting("Waiting for the server to empty its queue"):
        setup, most_s = Setup(scenario, resources), idle_wait_s(scenario.load)
        sites = dict(zip(setup.sites, setup.models, strict=True))
        are_idle = [await_idle(site.target, model, most_s) for site, model in sites.items()]
    if not all(are_idle):
        resources.stop_servers()


def virtual_runner(world: VirtualWorld, conclude: Conclude = publish) -> Runner:
    """Load in virtual time, for a sweep or a search."""

    def run_point(scenario: Scenario, folder: Folder, stop_rule: StopRule | None) -> Summary:
        return world.run(scenario, folder, conclude, stop_rule)

    return Runner(
        run_point,
        lambda _: 1,
        show_point,
        publish_series,
        world.clock,
        stop_servers=world.stop_servers,
    )


@contextmanager
def _settings(
    scenario: Given, overrides: tuple[str, ...], prompts: Prompts, check: Check = None
) -> Iterator[Settings]:
    if isinstance(scenario, str) and "=" in scenario and "/" not in scenario.partition("=")[0]:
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
