"""Whether the nodes reach each other's ports, and the router starts. Stand-ins hold those ports."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from orchestrator.deployment.preflight.report import Report
from orchestrator.deployment.processes import Process, Replica
from workers.serving.network import Address, unreachable

_ROUTER_S = 15


def check_network(
    report: Report,
    replicas: list[Replica],
    router: Process | None,
    try_router: Callable[[float], str | None],
) -> None:
    ranks = [process for replica in replicas for process in replica.ranks]
    if not router and all(process.is_local for process in ranks):
        return
    try:
        for process in ranks:
            process.stand_in(listening=True)
        ways = _ways(replicas, router)
        with ThreadPoolExecutor(64) as pool:
            cut = list(
                pool.map(lambda p: (p.unreachable if p else unreachable)(list(ways[p])), ways)
            )
        for (source, targets), failed in zip(ways.items(), cut, strict=True):
            for (host, _), why in failed.items():
                told = (
                    f"{source.node.name if source else 'the driver'} cannot reach "
                    f"{targets[host, _].node.name} at {host} ({why}). Open the ports from 20000 up "
                    "between them, and start Ray with the --node-ip-address that they share."
                )
                report.problems[told] = []
        if router and (refusal := try_router(_ROUTER_S)):
            report.problems[refusal] = []
    finally:
        for process in ranks:
            process.stand_in(listening=False)


def _ways(
    replicas: list[Replica], router: Process | None
) -> dict[Process | None, dict[Address, Process]]:
    """Who must reach which ports, and whose those are. None is the driver."""
    ways: dict[Process | None, dict[Address, Process]] = {}

    def need(source: Process | None, target: Process, port: int) -> None:
        ways.setdefault(source, {})[target.host, port] = target

    prefills = [replica.ranks[0] for replica in replicas if replica.layout.role == "prefill"]
    for replica in replicas:
        head = replica.ranks[0]
        for source in {None, router}:
            need(source, head, head.place.port)
        for rank in replica.ranks[1:]:
            need(rank, head, head.place.head_port)
            need(head, rank, rank.place.head_port)
        for prefill in prefills if replica.layout.role == "decode" else ():
            need(head, prefill, prefill.place.side_port)
            need(prefill, head, head.place.side_port)
    return ways
