"""One run, from a scenario to a reduced run folder."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from msgspec.structs import replace

from orchestrator.console import counted, say, waiting
from orchestrator.deployment.scrape import Scraper, metrics_calls
from orchestrator.errors import StorageError, TargetError
from orchestrator.findings import Finding
from orchestrator.fleet.fleet import Fleet
from orchestrator.run import manifests, signals
from orchestrator.run.cached import salted_if_cached
from orchestrator.run.canaries import IdleCanaries
from orchestrator.run.enrol import with_clients
from orchestrator.run.events import Events, check_urls
from orchestrator.run.gather import gather
from orchestrator.run.output import check_vacant, claim, rescue
from orchestrator.run.prepare import Prepared, first_requests, prepare, steadied
from orchestrator.run.resources import Resources
from orchestrator.run.spans import check_tracing, export_spans
from orchestrator.run.world import Facts, World
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, Ending, Manifest
from orchestrator.store.summary import Summary
from orchestrator.watch.early_stop import StopRule
from orchestrator.watch.liveness import Liveness
from orchestrator.watch.watch import Watch
from workers.client.counters import Counters

_LEAD_S, _LEAD_PER_CLIENT_S, _LEAD_FOR_STORE_S = 0.15, 0.001, 1  # time to tell all of the start
Conclude = Callable[[Folder], Summary]


def execute(
    resources: Resources,
    scenario: Scenario,
    folder: Folder,
    conclude: Conclude,
    stop_rule: StopRule | None = None,
) -> Summary:
    """Run the scenario into `folder`, in real time."""
    check_vacant(folder)
    check_tracing(scenario.telemetry)
    check_urls(scenario.events)
    resources.exporter(scenario.telemetry.listen)
    metrics_calls(scenario, [])  # so that a mistake in them shows before any server starts
    try:
        facts = gather(resources, scenario)
    except TargetError:
        if resources.servers is not None:
            with suppress(StorageError):
                resources.servers.save_logs(folder)
                say(f"The servers' logs are in {folder / 'logs'}.")
        raise
    return carry_out(resources, facts, folder, conclude, stop_rule)


def carry_out(
    world: World, facts: Facts, folder: Folder, conclude: Conclude, stop_rule: StopRule | None
) -> Summary:
    """Ctrl-C ends the load, but waits for `conclude` to reduce it."""
    facts = steadied(salted_if_cached(world, facts))
    scenario, prepared = facts.scenario, prepare(facts)
    for line in first_requests(facts.plan, prepared.assignments[0].senders):
        say(line)
    clients = world.start_clients(scenario.cluster, len(prepared.assignments))
    prepared = with_clients(prepared, clients, world.servers.node_ids if world.servers else set())
    canaries = IdleCanaries(world, prepared)
    idle = canaries.before() if scenario.load.canaries else None
    if scenario.target.reset_cache:
        world.reset_caches(facts.admin or facts.replicas)

    fleet = Fleet(clients, world.clock, prepared.inputs, world.keys)
    with waiting("Giving the clients their first requests"):
        stored = partial(world.stored, prepared.inputs)
        fleet.prepare(scenario, prepared.size, prepared.assignments, prepared.rules, stored)
    with signals.deferred() as received:
        manifest = replace(prepared.manifest, idle_canaries=idle)
        try:
            load = _Load(world, prepared, fleet, folder)
            manifest = load.send(manifest, stop_rule, lambda: bool(received))
        except BaseException:
            world.stop_clients()
            raise
        if idle and manifest.state == "complete":
            idle = canaries.after(idle, Counters.total(fleet.counters), lambda: bool(received))
            folder.write_json(MANIFEST, replace(manifest, idle_canaries=idle))
        summary = conclude(folder)
    return summary.as_interrupted() if received else summary  # or a study would go on


class _Load:
    """The sending of a run's load, from claiming its folder to saving all that came of it."""

    def __init__(self, world: World, prepared: Prepared, fleet: Fleet, folder: Folder) -> None:
        self._world, self._prepared, self._fleet, self._folder = world, prepared, fleet, folder
        facts = self._facts = prepared.facts
        self._scraper = Scraper(
            facts.scenario, facts.scraped, world.servers, world.clock, world.fetch
        )

    def send(
        self, manifest: Manifest, stop_rule: StopRule | None, interrupted: Callable[[], bool]
    ) -> Manifest:
        world, facts, folder, fleet = self._world, self._facts, self._folder, self._fleet
        start = self._begin(manifest, stop_rule, interrupted)
        endpoints = {each.url: each for target in facts.targets for each in target.endpoints}
        every = replace(facts.target, endpoints=list(endpoints.values()))
        liveness = Liveness(every, start.start_ns, world.clock, world.fetch)
        exporter = world.exporter(facts.scenario.telemetry.listen)
        sources = liveness, self._scraper, world.servers
        watch = Watch(
            start,
            facts.plan,
            self._prepared.size,
            *sources,
            stop_rule,
            exporter,
            lambda: world.keys.patience_s,
        )
        events = Events(world, facts, start.start_ns, watch.event_began)
        ending = Ending("aborted", "an error in tokenstorm ended the run")
        try:
            with closing(watch), closing(events):
                ending = fleet.run(start.start_ns, watch, interrupted)
                ending = watch.confirmed(ending, Counters.total(fleet.counters))
        finally:
            manifest = self._save(start, ending, events)
            if world.servers is not None:
                world.servers.save_logs(folder)
        if facts.scenario.telemetry.profile:
            folder.write_json(MANIFEST, manifest := manifests.noting(manifest, events.profiled()))
        return manifest

    def _begin(
        self, manifest: Manifest, stop_rule: StopRule | None, interrupted: Callable[[], bool]
    ) -> Manifest:
        folder, clients = self._folder, len(manifest.clients)
        claim(folder, manifest)
        for finding in manifest.findings:
            say(f"warning: {finding}")
        doing = f"Sending {manifest.load}, from {counted(clients, 'client')}"
        say(
            f"{f'Predicting {manifest.load}' if manifest.predicted else doing}.\nResults go to {folder}"
        )
        self._fleet.open(folder, manifest.run_id)
        if manifest.start.sessions:
            manifest = self._primed(manifest, stop_rule, interrupted)
        with waiting("Reading the servers' metrics"):
            self._scraper.start()
        lead_s = _LEAD_S + _LEAD_PER_CLIENT_S * clients + (0 if folder.local else _LEAD_FOR_STORE_S)
        start_ns = self._world.clock.now_ns() + int(lead_s * 1e9)
        folder.write_json(MANIFEST, start := manifests.started(manifest, self._prepared, start_ns))
        return start

    def _primed(
        self, manifest: Manifest, stop_rule: StopRule | None, interrupted: Callable[[], bool]
    ) -> Manifest:
        sessions, now_ns = counted(manifest.start.sessions, "session"), self._world.clock.now_ns
        began_ns = now_ns()

        def give_up() -> bool:
            spent_s = (now_ns() - began_ns) / 1e9
            ruled = stop_rule and stop_rule(spent_s, Counters(priming=True))
            return spent_s > manifest.start.priming_s or bool(ruled) or interrupted()

        with waiting(f"Sending the contexts of the {sessions} that would be under way"):
            if self._fleet.prime(give_up) or interrupted():
                return manifest
        message = (
            f"The server did not read the contexts of the {sessions} under way in "
            f"{(now_ns() - began_ns) / 1e9:.0f} s, so some of them met a cold cache."
        )
        return manifests.noting(manifest, [Finding("contexts_unsent", message)])

    @waiting("Saving the records")
    def _save(self, start: Manifest, ending: Ending, events: Events) -> Manifest:
        """Complete the run folder. The records come first, since a stopped job has only seconds."""
        folder, collected = self._folder, self._fleet.finish(hurried=ending.state == "interrupted")
        findings = [*events.findings, *self._world.keys.end_run()]
        stepped_ns = self._world.clock.wall_ahead_ns()
        end = manifests.End(ending, collected, events.entries, findings, stepped_ns)
        manifest, written = manifests.joined(start, self._prepared, end), collected.written
        try:
            if written.left:
                raise StorageError(written.problem or ending.detail)
            folder.write_json(MANIFEST, manifest)
        except StorageError as error:
            self._scraper.stop(settle=False)
            raise StorageError(rescue(folder, manifest, written.left, error)) from None

        warnings = self._scraper.finish(folder, settle=ending.state == "complete")
        if warnings := warnings + export_spans(self._facts.scenario.telemetry, folder, manifest):
            manifest = manifests.noting(manifest, [Finding("telemetry", text) for text in warnings])
            folder.write_json(MANIFEST, manifest)
        return manifest
