"""A run's manifest: what is known at its start, joined with what is known at its end."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from orchestrator.findings import Finding
from orchestrator.fleet.fleet import Collected
from orchestrator.plan.size import is_timed, knows_its_rows
from orchestrator.run.prepare import Prepared
from orchestrator.store.manifest import ClientEntry, Ending, EventEntry, Manifest
from workers.client.counters import Counters

_CLOCK_STEP_NS = 50_000_000
_FROM_COUNTERS = {*Counters.__struct_fields__} & {*ClientEntry.__struct_fields__} - {"planned"}


@dataclass(frozen=True)
class End:
    ending: Ending
    collected: Collected
    events: Sequence[EventEntry]
    findings: Sequence[Finding]
    wall_stepped_ns: int


def started(manifest: Manifest, prepared: Prepared, start_ns: int) -> Manifest:
    plan, stop_ns = prepared.facts.plan, None
    if plan.stop_s is not None and is_timed(plan, prepared.size):
        stop_ns = start_ns + int(plan.stop_s * 1e9)
    return replace(manifest, start_ns=start_ns, stop_ns=stop_ns)


def noting(manifest: Manifest, findings: Sequence[Finding]) -> Manifest:
    return replace(manifest, findings=[*manifest.findings, *findings])


def joined(start: Manifest, prepared: Prepared, end: End) -> Manifest:
    plan, collected, findings = prepared.facts.plan, end.collected, [*end.findings]
    total = Counters.total([client.counters for client in collected.clients])
    if not knows_its_rows(plan, prepared.size):
        notes = plan.reuse_notes(plan.expected_positions(total.taken))
        findings += [Finding("dataset_reused", note) for note in notes]
    if abs(end.wall_stepped_ns) > _CLOCK_STEP_NS:
        message = (
            f"The driver's wall clock has stepped by {end.wall_stepped_ns / 1e9:+.2f} s. Latencies "
            "are not affected; times are those of the clock before the step."
        )
        findings.append(Finding("clock_stepped", message))
    counted_out = plan.closed_loop and total.planned == plan.requests
    return replace(
        noting(start, findings),
        state=end.ending.state,
        state_detail=end.ending.detail,
        stop_reason=end.ending.stop_reason,
        simulated=start.simulated or (total.simulated and not start.predicted),
        stop_ns=None if counted_out else start.stop_ns,
        halted_ns=collected.halted_ns,
        records=collected.written.rows if collected.all_nodes else None,
        shards=collected.written.checksums,
        clients=[_client(entry, prepared, collected) for entry in start.clients],
        events=[*end.events],
    )


def _client(entry: ClientEntry, prepared: Prepared, collected: Collected) -> ClientEntry:
    plan, planned, client = prepared.facts.plan, entry.planned, collected.clients[entry.client]
    counters, clock = client.counters, client.clock
    if planned is None or (plan.closed_loop and plan.stop_s is not None and not client.lost):
        planned = counters.planned  # only the client knows how many it had time for
    elif prepared.assignments[entry.client].quota is None:
        planned += counters.carried
    return replace(
        entry,
        planned=planned,
        lost=client.lost,
        clock_readings=clock.readings,
        clock_uncertainty_ns=clock.uncertainty_ns,
        clock_offset_ns=clock.readings[0].wall_ahead_ns,
        **{name: getattr(counters, name) for name in _FROM_COUNTERS},
    )
