"""One run, from a scenario to a reduced run folder."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.clock import now_ns, wall_ahead_ns
from orchestrator.cluster.connect import is_embedded
from orchestrator.console import counted, say
from orchestrator.errors import InputError, StorageError, TargetError
from orchestrator.reports.publish import publish
from orchestrator.run import signals
from orchestrator.run.counting import with_counts
from orchestrator.run.liveness import Liveness
from orchestrator.run.manifest import MANIFEST, ClientEntry
from orchestrator.run.output import check_vacant, claim, rescue
from orchestrator.run.prepare import Prepared, prepare
from orchestrator.run.progress import Progress
from orchestrator.run.rig import Rig
from orchestrator.run.shards import ShardWriter
from orchestrator.scenario.schema import Scenario
from orchestrator.storage import Folder
from orchestrator.telemetry.scrape import Scraper, metrics_calls
from orchestrator.telemetry.spans import check_tracing, export_spans
from orchestrator.workload.feed import Feed
from workers.load.recorder import Batch
from workers.load.slots import share
from workers.load.tally import Tally
from workers.orders import Json

if TYPE_CHECKING:
    from orchestrator.cluster.clients import Clients
    from orchestrator.run.drive import Drive, Ending

_SPARE_FILES = 128
_LEAD_S, _LEAD_PER_CLIENT_S, _LEAD_FOR_STORE_S = 0.15, 0.001, 1  # time to tell all of the start
_CLOCK_STEP_NS = 50_000_000

# Sees a run as it goes: the time, the clients' counts and the new records. It may give a reason to stop.
Referee = Callable[[float, list[Tally], list[Batch]], str | None]


def execute(rig: Rig, scenario: Scenario, folder: Folder, referee: Referee | None = None) -> Json:
    """Run the scenario into `folder`, and return its summary."""
    check_vacant(folder)
    check_tracing(scenario.telemetry)
    metrics_calls(scenario, [])
    try:
        prepared = prepare(rig, scenario)
    except TargetError:
        if rig.servers is not None:
            with suppress(StorageError):
                rig.servers.save_logs(folder)
                say(f"The servers' logs are in {folder / 'logs'}.")
        raise
    clients = rig.clients(scenario, len(prepared.orders))
    _enrol(prepared, clients, rig)

    from orchestrator.run.drive import Drive  # these import Ray, which the rig has now set up

    plan, count = prepared.plan, len(prepared.orders)
    feeds = [Feed(plan, prepared.size, client, count) for client in range(count)]
    drive = Drive(clients, feeds, prepared.manifest.clients)
    drive.prepare(prepared.orders)
    with signals.deferred() as received:
        try:
            _send_load(rig, prepared, drive, folder, referee, lambda: bool(received))
        except BaseException:
            rig.stop_clients()
            raise
        summary = publish(folder, trace=partial(export_spans, scenario))
    if received and summary["state"] != "interrupted":
        summary["state"] = "interrupted"  # the folder is whole, but a series must still stop
    return summary


def _enrol(prepared: Prepared, clients: "Clients", rig: Rig) -> None:
    """Enter the clients in the manifest, and refuse a load that they cannot open."""
    plan, manifest, members = prepared.plan, prepared.manifest, clients.members
    for number, client in enumerate(members):
        planned = prepared.size.requests_by_client[number] if prepared.size else None
        manifest.clients.append(ClientEntry(number, client.node, client.pid, planned))
        streams = share(int(min(plan.peak, plan.requests or plan.peak)), number, len(members))
        if plan.closed_loop and streams + _SPARE_FILES > client.open_files:
            raise InputError(
                f"a client on {client.node} may open {client.open_files:,} files, too few for its "
                f"{streams:,} streams. Raise `ulimit -n` there, or cluster.clients."
            )
    serving = rig.servers.node_ids if rig.servers and not manifest.simulated else set()
    if shared := sorted({client.node for client in members if client.node_id in serving}):
        manifest.warnings.append(
            f"Clients shared {', '.join(shared)} with the servers, "
            "and may have taken CPU from them."
        )
    if is_embedded() and len(members) > rig.room_for_clients(prepared.scenario) + 1:
        manifest.warnings.append(f"This machine has fewer cores than the {len(members)} clients.")


def _send_load(
    rig: Rig,
    prepared: Prepared,
    drive: "Drive",
    folder: Folder,
    referee: Referee | None,
    interrupted: Callable[[], bool],
) -> None:
    from orchestrator.run.drive import Ending

    manifest, plan, size, servers = prepared.manifest, prepared.plan, prepared.size, rig.servers
    target = prepared.orders[0].target
    claim(folder, manifest)
    say(
        f"Sending {manifest.load}, from {counted(len(prepared.orders), 'client')}.\n"
        f"Results go to {folder}"
    )
    scraper = Scraper(prepared.scenario, target, servers)
    scraper.start()
    lead_s = _LEAD_S + _LEAD_PER_CLIENT_S * len(prepared.orders)
    manifest.start_ns = now_ns() + int(
        (lead_s if folder.local else lead_s + _LEAD_FOR_STORE_S) * 1e9
    )
    if plan.stop_s is not None and plan.is_timed(size):
        manifest.stop_ns = manifest.start_ns + int(plan.stop_s * 1e9)
    folder.write_json(MANIFEST, manifest)

    writer = ShardWriter(folder, partial(with_counts, tokenizer=prepared.counter))
    fresh: list[Batch] = []

    def keep(client: int, batches: list[Batch]) -> None:
        writer.add(client, batches)
        fresh.extend(batches)

    def watch(elapsed_s: float, tallies: list[Tally]) -> Ending | None:
        writer.flush()
        progress.update(elapsed_s, tallies)
        hopeless = referee(elapsed_s, tallies, fresh) if referee else None
        fresh.clear()
        death = liveness.death(elapsed_s, tallies)
        if servers and (exited := servers.death()):
            when = f"{elapsed_s:.1f} s into the run"
            death = f"The target died {when}. {liveness.lately()} The {exited}"
        if death:
            return Ending("target_died", death)
        if problem := writer.problem():
            return Ending("aborted", problem)
        return Ending("cut_short", hopeless) if hopeless else None

    ending = Ending("aborted", "an error in tokenstorm ended the run")
    total = size.end_index if size and manifest.stop_ns is None else None
    with ExitStack() as stack:
        stack.callback(lambda: _save(folder, prepared, drive, ending, writer, scraper, rig))
        liveness = stack.enter_context(closing(Liveness(target, manifest.start_ns)))
        seconds = plan.stop_s if total is None else None
        progress = stack.enter_context(closing(Progress(seconds, total, plan.load.warmup)))
        drive.start(manifest.start_ns)
        ending = drive.run(keep, watch, interrupted)
        if ending.state == "complete" and (death := liveness.death_at_end(drive.tallies)):
            exited = servers and servers.death(wait_s=2)
            ending = Ending("target_died", f"{death} The {exited}" if exited else death)


def _save(
    folder: Folder,
    prepared: Prepared,
    drive: "Drive",
    ending: "Ending",
    writer: ShardWriter,
    scraper: Scraper,
    rig: Rig,
) -> None:
    """Complete the run folder. The records come first, since a stopped job has only seconds."""
    manifest, plan = prepared.manifest, prepared.plan
    unwritten = writer.close()
    manifest.state, manifest.state_detail = ending.state, ending.detail
    manifest.halted_ns = drive.halted_ns
    manifest.records = writer.rows
    manifest.simulated |= any(tally.simulated for tally in drive.tallies)
    for entry, tally in zip(manifest.clients, drive.tallies, strict=True):
        timed_out = plan.closed_loop and plan.stop_s is not None and not entry.lost
        entry.planned = tally.planned if entry.planned is None or timed_out else entry.planned
    if plan.closed_loop and sum(t.planned for t in drive.tallies) == plan.requests:
        manifest.stop_ns = None
    if prepared.size is None:
        taken = sum(tally.taken for tally in drive.tallies)
        manifest.warnings += plan.reuse_notes(plan.expected_positions(taken))
    if abs(stepped_ns := wall_ahead_ns()) > _CLOCK_STEP_NS:
        manifest.warnings.append(
            f"The driver's wall clock has stepped by {stepped_ns / 1e9:+.2f} s. Latencies are not "
            "affected; times are those of the clock before the step."
        )
    try:
        if unwritten:
            raise StorageError(writer.problem() or ending.detail)
        folder.write_json(MANIFEST, manifest)
    except StorageError as error:
        scraper.stop(settle=False)
        raise StorageError(rescue(folder, manifest, unwritten, error)) from None

    if warnings := scraper.finish(folder, settle=ending.state == "complete"):
        manifest.warnings += warnings
        folder.write_json(MANIFEST, manifest)
    if rig.servers is not None:
        rig.servers.save_logs(folder)
