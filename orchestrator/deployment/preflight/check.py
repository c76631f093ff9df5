"""Runs all the checks, on all nodes at once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from orchestrator.console import counted
from orchestrator.deployment.preflight.gpus import check_gpus, memory_of
from orchestrator.deployment.preflight.network import check_network
from orchestrator.deployment.preflight.report import Report, lines_of
from orchestrator.deployment.preflight.software import check_engine, note_router, survey_of
from orchestrator.deployment.processes import Process, Replica
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve
from workers.model.target import redact

_MOST_SHOWN = 12


def check_nodes(
    serve: Serve,
    replicas: list[Replica],
    router: Process | None,
    try_router: Callable[[float], str | None],
    known: list[str],
    secrets: list[str],
) -> Report:
    """Raises `InputError` with all the problems, and those that were `known` before."""
    report = Report({problem: [] for problem in known})
    by_node: dict[str, list[tuple[Replica, int]]] = {}
    for replica in replicas:
        for rank, process in enumerate(replica.ranks):
            by_node.setdefault(process.node.id, []).append((replica, rank))
    with ThreadPoolExecutor(64) as pool:
        surveys = pool.map(lambda ranks: survey_of(serve, ranks), by_node.values())
        check_network(report, replicas, router, try_router)
        if router:
            note_router(report, serve, router)
        found = dict(zip(by_node, surveys, strict=True))
        memories = list(pool.map(lambda replica: memory_of(serve, replica), replicas))
    for node, ranks in by_node.items():
        check_engine(report, serve, ranks, found[node])
    for replica, memory in zip(replicas, memories, strict=True):
        check_gpus(report, serve, replica, memory, found[replica.ranks[0].node.id])
    for package, versions in report.versions.items():
        if len(versions) > 1:
            told = "; ".join(lines_of(versions))
            report.notes[f"The nodes have different versions of {package}: {told}"] = []
    if report.problems:
        lines = [*lines_of(report.problems)]
        lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"] * (len(lines) > _MOST_SHOWN)
        told = f"no engine was started, because of {counted(len(report.problems), 'problem')}:"
        told += "".join(f"\n  - {line}" for line in lines)
        told += "".join(f"\n  Not checked: {line}" for line in lines_of(report.unchecked))
        raise InputError(
            redact(f"{told}\n  To start all the same, set serve.check=false.", secrets)
        )
    return report
