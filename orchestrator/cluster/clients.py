"""The client actors, as the driver holds them: placed, started, and timed against its clock."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, remove_placement_group

from orchestrator.clock import now_ns
from orchestrator.cluster.connect import cores, is_embedded
from orchestrator.cluster.placement import NODE_ID, nodes, reserve, start_actor
from orchestrator.console import counted, one_line
from orchestrator.errors import InputError
from orchestrator.run.manifest import ClockReading
from orchestrator.scenario.schema import Cluster
from workers.load.actor import ClientActor

_START_S = 900  # a node may first have to install the job's packages


@dataclass(frozen=True)
class RemoteClient:
    actor: Any
    node: str
    node_id: str
    pid: int
    open_files: int

    def read_clock(self, probes: int, timeout_s: float) -> ClockReading | None:
        """The quickest of several round trips. The client read its clock somewhere within it."""
        readings = []
        try:
            for _ in range(probes):
                asked_ns = now_ns()
                steady_ns, wall_ns = ray.get(self.actor.clocks_ns.remote(), timeout=timeout_s)
                half_ns = (now_ns() - asked_ns) // 2
                at_ns = asked_ns + half_ns
                readings.append(ClockReading(at_ns, at_ns - steady_ns, wall_ns - at_ns, half_ns))
        except RayError:
            pass
        return min(readings, key=lambda reading: reading.uncertainty_ns, default=None)


class Clients:
    def __init__(self, keys: Cluster, serving_node_ids: set[str], count: int) -> None:
        self.members: list[RemoteClient] = []
        self._actors: list[Any] = []
        self._group: PlacementGroup | None = None
        try:
            self._start(keys, serving_node_ids, count)
        except BaseException:
            self.stop()
            raise

    def read_clocks(self, probes: int, timeout_s: float) -> list[ClockReading | None]:
        with ThreadPoolExecutor(1 + len(self.members) // 16) as pool:
            return list(pool.map(lambda client: client.read_clock(probes, timeout_s), self.members))

    def stop(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._group is not None:
            remove_placement_group(self._group)

    def _start(self, keys: Cluster, serving_node_ids: set[str], count: int) -> None:
        if is_embedded() and keys.labels:
            raise InputError("cluster.labels chooses among a cluster's nodes; see cluster.address.")
        if not is_embedded():  # our own machine we may oversubscribe
            labels = _selector(keys, serving_node_ids, count)
            needed = f"{counted(count, 'client')} of 1 CPU each"
            if keys.labels:
                needed += " on nodes labelled " + ", ".join(map("=".join, keys.labels.items()))
            if serving_node_ids and labels != keys.labels:
                needed += ", away from the servers"
            remedy = "Change cluster.clients or cluster.labels, add nodes"
            self._group = reserve([{"CPU": 1}] * count, labels, "SPREAD", keys.wait, needed, remedy)
        cpus = 1 if self._group else 0
        self._actors = [
            start_actor(ClientActor, self._group, k, num_cpus=cpus) for k in range(count)
        ]
        try:
            about = ray.get([actor.describe.remote() for actor in self._actors], timeout=_START_S)
        except RayError as error:
            raise InputError(
                f"a client did not start: {one_line(str(error)[-400:], 400)} Every node needs "
                "tokenstorm and its dependencies; see docs/clusters.md."
            ) from None
        self.members = [
            RemoteClient(a, **told) for a, told in zip(self._actors, about, strict=True)
        ]


def room_for_clients(keys: Cluster, serving_node_ids: set[str]) -> int:
    """How many clients can have a core each. One core of our own machine is left to the driver."""
    if is_embedded():
        return max(1, cores() - 1)
    return max(1, _cpus(_selector(keys, serving_node_ids)))


def _selector(keys: Cluster, serving_node_ids: set[str], count: int = 0) -> dict[str, str]:
    """The user's labels, and off the serving nodes and the driver's as far as the cluster allows."""
    own = ray.get_runtime_context().get_node_id()
    for avoided, cpus in ((serving_node_ids | {own}, count), (serving_node_ids, 1)):
        labels = {NODE_ID: f"!in({','.join(sorted(avoided))})"} | keys.labels
        if avoided and cpus and _cpus(labels) >= cpus:
            return labels
    return keys.labels


def _cpus(labels: dict[str, str]) -> int:
    return int(sum(node.resources.get("CPU", 0) for node in nodes() if node.matches(labels)))
