"""The client actors: placed, started, and grouped by node, each node with its collector."""

from dataclasses import dataclass

from orchestrator.cluster.actors import Actor, Callee, InProcess, Lost, answer
from orchestrator.cluster.connect import is_embedded
from orchestrator.cluster.placement import NODE_ID, Reservation, nodes, own_node_id
from orchestrator.console import counted, one_line, waiting
from orchestrator.errors import InputError
from orchestrator.fleet.collector import Collector
from orchestrator.scenario.schema import Cluster
from workers.client.actor import ClientActor
from workers.client.tuning import cores

START_S = 900  # a node may first have to install the job's packages


@dataclass(frozen=True)
class RemoteClient:
    actor: Callee
    node: str
    node_id: str
    pid: int
    open_files: int
    cores: int
    not_compiled: str | None


class Clients:
    def __init__(self) -> None:
        self.members: list[RemoteClient] = []
        self.collectors: dict[str, Callee] = {}  # by node id
        self.on_our_machine = False  # Ray is our own, and so lets them outnumber the cores
        self._actors: list[Actor] = []
        self._reservation: Reservation | None = None

    def start(self, keys: Cluster, serving_node_ids: set[str], count: int) -> None:
        if not is_embedded():
            self._place(keys, serving_node_ids, count)
        elif keys.labels:
            raise InputError("cluster.labels chooses among a cluster's nodes; see cluster.address.")
        else:
            self.on_our_machine = True
            self._actors = [Actor(ClientActor, num_cpus=0) for _ in range(count)]
        try:
            with waiting(f"Starting {counted(count, 'client')}"):
                self.members = self._described(START_S)
        except Lost as error:
            raise InputError(
                f"a client did not start: {one_line(str(error.__cause__ or error)[-400:], 400)} "
                "Every node needs tokenstorm and its dependencies; see docs/clusters.md."
            ) from None
        self.collectors = self.collectors or {own_node_id(): InProcess(Collector())}

    def healthy(self) -> bool:
        try:
            self._described(5)
            for collector in self.collectors.values():
                answer(collector.call("ready"), 5)
        except Lost:
            return False
        return True

    def collect_in_driver(self) -> None:
        for node_id, collector in self.collectors.items():
            collector.kill()
            self.collectors[node_id] = InProcess(Collector())

    def stop(self) -> None:
        for actor in (*self._actors, *self.collectors.values()):
            actor.kill()
        if self._reservation is not None:
            self._reservation.release()

    def _place(self, keys: Cluster, serving_node_ids: set[str], count: int) -> None:
        labels = _selector(keys, serving_node_ids, count)
        needed = f"{counted(count, 'client')} of 1 CPU each"
        if keys.labels:
            needed += " on nodes labelled " + ", ".join(map("=".join, keys.labels.items()))
        if serving_node_ids and labels != keys.labels:
            needed += ", away from the servers"
        self._reservation = room = Reservation([{"CPU": 1}] * count, labels, "SPREAD")
        placed = room.wait(keys.wait, needed, "Change cluster.clients or cluster.labels, add nodes")
        room.lend(placed)
        self._actors = [room.start(ClientActor, bundle, num_cpus=1) for bundle in range(count)]
        bundles = {node.id: bundle for bundle, node in enumerate(placed)}  # one on each node
        for node_id, bundle in bundles.items() if bundles.keys() != {own_node_id()} else ():
            self.collectors[node_id] = room.start(Collector, bundle, num_cpus=0)

    def _described(self, timeout_s: float) -> list[RemoteClient]:
        asked = [(actor, actor.call("describe")) for actor in self._actors]
        return [RemoteClient(actor, **answer(pending, timeout_s)) for actor, pending in asked]


def room_for_clients(keys: Cluster, serving_node_ids: set[str]) -> int:
    """How many clients can have a core each. One core of our own machine is left to the driver."""
    if is_embedded():
        return max(1, cores() - 1)
    return max(1, _cpus(_selector(keys, serving_node_ids)))


def _selector(keys: Cluster, serving_node_ids: set[str], count: int = 0) -> dict[str, str]:
    """The user's labels, and one that avoids the servers' and the driver's nodes if there is room."""
    own = own_node_id()
    for avoided, cpus in ((serving_node_ids | {own}, count), (serving_node_ids, 1)):
        labels = {NODE_ID: f"!in({','.join(sorted(avoided))})"} | keys.labels
        if avoided and cpus and _cpus(labels) >= cpus:
            return labels
    return keys.labels


def _cpus(labels: dict[str, str]) -> int:
    return int(sum(node.resources.get("CPU", 0) for node in nodes() if node.matches(labels)))
