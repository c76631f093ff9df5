"""One run, from a scenario to a reduced run folder."""

from collections.abc import Callable
from contextlib import closing, suppress

from msgspec.structs import replace

from orchestrator.clock import now_ns, wall_ahead_ns
from orchestrator.cluster.connect import is_embedded
from orchestrator.console import counted, one_line, say, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.controls import reset_caches
from orchestrator.deployment.scrape import Scraper, metrics_calls
from orchestrator.deployment.servers import Servers
from orchestrator.errors import InputError, StorageError, TargetError
from orchestrator.findings import Finding
from orchestrator.fleet.clients import Clients
from orchestrator.plan.size import is_timed, knows_its_rows
from orchestrator.run import signals
from orchestrator.run.canaries import IdleCanaries
from orchestrator.run.drive import Drive
from orchestrator.run.events import check_urls
from orchestrator.run.output import check_vacant, claim, rescue
from orchestrator.run.prepare import Prepared, prepare
from orchestrator.run.resources import Resources
from orchestrator.run.spans import check_tracing, export_spans
from orchestrator.run.watch import Watch
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, ClientEntry, Ending
from orchestrator.store.summary import Summary
from orchestrator.watch.early_stop import StopRule
from workers.client.counters import Counters
from workers.client.slots import share

_SPARE_FILES = 128
_LEAD_S, _LEAD_PER_CLIENT_S, _LEAD_FOR_STORE_S = 0.15, 0.001, 1  # time to tell all of the start
_CLOCK_STEP_NS = 50_000_000


def execute(
    resources: Resources,
    scenario: Scenario,
    folder: Folder,
    conclude: Callable[[Folder], Summary],
    stop_rule: StopRule | None = None,
) -> Summary:
    """Run the scenario into `folder`. Ctrl-C ends the load, but waits for `conclude` to reduce it."""
    check_vacant(folder)
    check_tracing(scenario.telemetry)
    check_urls(scenario.events)
    resources.exporter(scenario.telemetry.listen)
    metrics_calls(scenario, [])  # so that a mistake in them shows before any server starts
    try:
        prepared = prepare(resources, scenario)
    except TargetError:
        if resources.servers is not None:
            with suppress(StorageError):
                resources.servers.save_logs(folder)
                say(f"The servers' logs are in {folder / 'logs'}.")
        raise
    clients = resources.start_clients(scenario.cluster, len(prepared.assignments))
    _enrol(prepared, clients, resources.servers)
    _choose_transports(prepared, clients)
    canaries = IdleCanaries(prepared)
    prepared.manifest.idle_canaries = canaries.before() if scenario.load.canaries else None
    if scenario.target.reset_cache:
        reset_caches(prepared.replicas)
    drive = Drive(clients, prepared)
    with waiting("Giving the clients their first requests"):
        drive.prepare(lambda: resources.stored(prepared.inputs))
    with signals.deferred() as received:
        try:
            _send_load(prepared, drive, folder, resources, stop_rule, received)
        except BaseException:
            resources.stop_clients()
            raise
        if (idle := prepared.manifest.idle_canaries) and prepared.manifest.state == "complete":
            canaries.after(idle, Counters.total(drive.counters), lambda: bool(received))
            folder.write_json(MANIFEST, prepared.manifest)
        summary = conclude(folder)
    return summary.as_interrupted() if received else summary  # or a study would go on


def _enrol(prepared: Prepared, clients: Clients, servers: Servers | None) -> None:
    """Enter the clients in the manifest, and refuse a load that they cannot open."""
    plan, manifest, members = prepared.plan, prepared.manifest, clients.members
    for number, client in enumerate(members):
        planned = prepared.size.requests_by_client[number] if prepared.size else None
        entry = ClientEntry(number, client.node, client.pid, planned, cores=client.cores)
        manifest.clients.append(entry)
        streams = share(int(min(plan.peak, plan.requests or plan.peak)), number, len(members))
        if plan.closed_loop and streams + _SPARE_FILES > client.open_files:
            raise InputError(
                f"a client on {client.node} may open {client.open_files:,} files, too few for its "
                f"{streams:,} streams. Raise `ulimit -n` there, or cluster.clients."
            )
    serving = servers.node_ids if servers and not manifest.simulated else set()
    if shared := sorted({client.node for client in members if client.node_id in serving}):
        message = f"Clients shared {', '.join(shared)} with the servers, and may have taken CPU from them."
        manifest.findings.append(Finding("shared_machine", message))
    if is_embedded() and len(members) > members[0].cores:
        message = f"This machine has fewer cores than the {len(members)} clients."
        manifest.findings.append(Finding("shared_machine", message))


def _choose_transports(prepared: Prepared, clients: Clients) -> None:
    wanted, manifest = prepared.scenario.cluster.transport, prepared.manifest
    for number, client in enumerate(clients.members):
        compiled = wanted != "python" and client.not_compiled is None
        prepared.assignments[number] = replace(prepared.assignments[number], compiled=compiled)
        manifest.clients[number].transport = "compiled" if compiled else "python"
    manifest.transport = max(entry.transport for entry in manifest.clients)
    lacking = [client for client in clients.members if client.not_compiled]
    if lacking and wanted != "python":
        nodes = one_line(", ".join(dict.fromkeys(client.node for client in lacking)))
        cause = f"There is no compiled transport on {nodes}: {lacking[0].not_compiled}."
        remedy = "On Linux, install a C compiler such as gcc, and then tokenstorm again."
        if wanted == "compiled":
            raise InputError(f"{cause} {remedy} Or leave out cluster.transport.")
        cost = "The Python one is as exact while it keeps up, but takes about 1.5 times the CPU."
        manifest.findings.append(Finding("python_transport", f"{cause} {cost}", remedy))


def _send_load(
    prepared: Prepared,
    drive: Drive,
    folder: Folder,
    resources: Resources,
    stop_rule: StopRule | None,
    received: list[int],
) -> None:
    servers, exporter = resources.servers, resources.exporter(prepared.scenario.telemetry.listen)
    manifest, plan, clients = prepared.manifest, prepared.plan, len(prepared.assignments)
    claim(folder, manifest)
    for finding in manifest.findings:
        say(f"warning: {finding}")
    say(f"Sending {manifest.load}, from {counted(clients, 'client')}.\nResults go to {folder}")
    drive.open(folder)
    watched = prepared.replicas
    if servers is not None:  # those that events will add too
        urls = [entry.url for entry in servers.entries]
        watched = resolve_target(prepared.scenario, urls, engines.api_key(servers.keys))
    scraper = Scraper(prepared.scenario, watched, servers)
    with waiting("Reading the servers' metrics"):
        scraper.start()
    lead_s = _LEAD_S + _LEAD_PER_CLIENT_S * clients + (0 if folder.local else _LEAD_FOR_STORE_S)
    manifest.start_ns = now_ns() + int(lead_s * 1e9)
    if plan.stop_s is not None and is_timed(plan, prepared.size):
        manifest.stop_ns = manifest.start_ns + int(plan.stop_s * 1e9)
    folder.write_json(MANIFEST, manifest)

    ending = Ending("aborted", "an error in tokenstorm ended the run")
    try:
        with closing(Watch(prepared, servers, stop_rule, scraper, exporter)) as watch:
            ending = drive.run(watch, lambda: bool(received))
            ending = watch.confirmed(ending, Counters.total(drive.counters))
    finally:
        manifest.state, manifest.state_detail = ending.state, ending.detail
        manifest.stop_reason = ending.stop_reason
        _save(prepared, drive, folder, scraper)
        if servers is not None:
            servers.save_logs(folder)
    if prepared.scenario.telemetry.profile:
        watch.events.await_profile()
        folder.write_json(MANIFEST, manifest)


@waiting("Saving the records")
def _save(prepared: Prepared, drive: Drive, folder: Folder, scraper: Scraper) -> None:
    """Complete the run folder. The records come first, since a stopped job has only seconds."""
    manifest, written = prepared.manifest, drive.finish()
    _note_what_was_sent(prepared, drive.counters)
    try:
        if written.left:
            raise StorageError(written.problem or manifest.state_detail)
        folder.write_json(MANIFEST, manifest)
    except StorageError as error:
        scraper.stop(settle=False)
        raise StorageError(rescue(folder, manifest, written.left, error)) from None

    warnings = scraper.finish(folder, settle=manifest.state == "complete")
    if warnings := warnings + export_spans(prepared.scenario.telemetry, folder, manifest):
        manifest.findings += [Finding("telemetry", warning) for warning in warnings]
        folder.write_json(MANIFEST, manifest)


def _note_what_was_sent(prepared: Prepared, counters: list[Counters]) -> None:
    """Enter in the manifest what only the run could tell."""
    manifest, plan, total = prepared.manifest, prepared.plan, Counters.total(counters)
    manifest.simulated |= total.simulated
    for entry, own in zip(manifest.clients, counters, strict=True):
        timed_out = plan.closed_loop and plan.stop_s is not None and not entry.lost
        if entry.planned is None or timed_out:
            entry.planned = own.planned
        elif prepared.assignments[entry.client].quota is None:
            entry.planned += own.carried
    if plan.closed_loop and total.planned == plan.requests:
        manifest.stop_ns = None
    if not knows_its_rows(plan, prepared.size):
        notes = plan.reuse_notes(plan.expected_positions(total.taken))
        manifest.findings += [Finding("dataset_reused", note) for note in notes]
    if abs(stepped_ns := wall_ahead_ns()) > _CLOCK_STEP_NS:
        message = (
            f"The driver's wall clock has stepped by {stepped_ns / 1e9:+.2f} s. Latencies are not "
            "affected; times are those of the clock before the step."
        )
        manifest.findings.append(Finding("clock_stepped", message))
