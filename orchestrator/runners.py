"""How a sweep or a search runs its points: with real load, or in virtual time."""

from time import sleep

from orchestrator.console import waiting
from orchestrator.deployment.probe import await_idle
from orchestrator.reports.points import show_point
from orchestrator.reports.publish import publish
from orchestrator.reports.series import publish_series
from orchestrator.run.execute import Conclude, execute
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.world import idle_wait_s
from orchestrator.scenario.schema import Scenario
from orchestrator.sizing.replicas import size
from orchestrator.sizing.search import search as search_twin
from orchestrator.store.folder import Folder
from orchestrator.store.summary import Summary
from orchestrator.study import search as searching
from orchestrator.study.capacity import Capacity
from orchestrator.study.series import Runner
from orchestrator.virtual.world import VirtualWorld
from orchestrator.watch.early_stop import StopRule


def any_search(runner: Runner, scenario: Scenario, folder: Folder) -> Capacity:
    if not scenario.predicts:
        return searching.search(runner, scenario, folder)
    return (size if scenario.search.over == "replicas" else search_twin)(runner, scenario, folder)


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
