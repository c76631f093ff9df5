"""Fits a prepared run to the clients that were started for it."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from orchestrator.console import one_line
from orchestrator.errors import InputError
from orchestrator.findings import Finding
from orchestrator.fleet.clients import Clients
from orchestrator.run.prepare import Prepared
from orchestrator.store.manifest import ClientEntry
from workers.client.slots import share

_SPARE_FILES = 128


def with_clients(prepared: Prepared, clients: Clients, serving_node_ids: set[str]) -> Prepared:
    """Enter the clients in the manifest, each with its transport. Refuses a load that they cannot open."""
    plan, manifest, members = prepared.facts.plan, prepared.manifest, clients.members
    wanted, entries, assignments = manifest.scenario.cluster.transport, [], []
    for number, client in enumerate(members):
        streams = share(int(min(plan.peak, plan.requests or plan.peak)), number, len(members))
        if plan.closed_loop and streams + _SPARE_FILES > client.open_files:
            raise InputError(
                f"a client on {client.node} may open {client.open_files:,} files, too few for its "
                f"{streams:,} streams. Raise `ulimit -n` there, or cluster.clients."
            )
        planned = prepared.size.requests_by_client[number] if prepared.size else None
        compiled = wanted != "python" and client.not_compiled is None
        entry = ClientEntry(number, client.node, client.pid, planned, cores=client.cores)
        entries.append(replace(entry, transport="compiled" if compiled else "python"))
        assignments.append(replace(prepared.assignments[number], compiled=compiled))
    warnings = _client_warnings(clients, set() if manifest.simulated else serving_node_ids, wanted)
    transport, findings = max(e.transport for e in entries), [*manifest.findings, *warnings]
    manifest = replace(manifest, clients=entries, transport=transport, findings=findings)
    return dataclasses.replace(prepared, assignments=assignments, manifest=manifest)


def _client_warnings(clients: Clients, serving: set[str], transport: str) -> Iterator[Finding]:
    members = clients.members
    if shared := sorted({client.node for client in members if client.node_id in serving}):
        message = f"Clients shared {', '.join(shared)} with the servers, and may have taken CPU from them."
        yield Finding("shared_machine", message)
    if clients.on_our_machine and len(members) > members[0].cores:
        message = f"This machine has fewer cores than the {len(members)} clients."
        yield Finding("shared_machine", message)
    lacking = [client for client in members if client.not_compiled]
    if lacking and transport != "python":
        nodes = one_line(", ".join(dict.fromkeys(client.node for client in lacking)))
        cause = f"There is no compiled transport on {nodes}: {lacking[0].not_compiled}."
        remedy = "On Linux, install a C compiler such as gcc, and then tokenstorm again."
        if transport == "compiled":
            raise InputError(f"{cause} {remedy} Or leave out cluster.transport.")
        cost = "The Python one is as exact while it keeps up, but takes about 1.5 times the CPU."
        yield Finding("python_transport", f"{cause} {cost}", remedy)
