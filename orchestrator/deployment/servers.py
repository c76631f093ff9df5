"""The servers under test, as the driver sees them: it places, starts, watches and stops them."""

import re
from dataclasses import dataclass
from time import monotonic, sleep

from msgspec.structs import replace

from orchestrator.cluster.connect import is_embedded
from orchestrator.cluster.placement import Reservation, nodes
from orchestrator.console import counted, one_line, say, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.engines import Layout
from orchestrator.deployment.processes import Process
from orchestrator.errors import InputError, TargetError
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import secrets_of
from orchestrator.scenario.shapes import replicas_of_events
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import ServerEntry
from workers.model.target import Endpoint, Json, Target
from workers.serving.actor import ServerActor
from workers.serving.gpus import GpuSample
from workers.transport.fetch import HttpRequest, HttpResponse, fetch

_TRIES = 3
_PORT_TAKEN = re.compile(r"address (already )?in use|couldn.t bind|EADDRINUSE", re.I)


def layouts_of(scenario: Scenario, *, has_gpus: bool = False) -> list[Layout]:
    """The layout of each replica. Those that events add come last, and copy the last layout."""
    roles = scenario.serve.roles
    count = max(len(roles), *(number + 1 for number in replicas_of_events(scenario) if number), 0)
    by_role = {
        role: engines.layout(scenario, role, has_gpus=has_gpus) for role in dict.fromkeys(roles)
    }
    return [by_role[role] for role in roles + roles[-1:] * (count - len(roles))]


@dataclass
class _Replica:
    layout: Layout
    ranks: list[Process]

    def start(self) -> None:
        head = self.ranks[0]
        names = {"head": head.host, "head_port": str(head.place.head_port)}
        names |= {"nodes": str(len(self.ranks)), "role": self.layout.role or "both"}
        for rank, (process, launch) in enumerate(zip(self.ranks, self.layout.ranks, strict=True)):
            process.start(launch, names | {"rank": str(rank)})

    @property
    def entry(self) -> ServerEntry:
        first, *others = [process.entry for process in self.ranks]
        return replace(first, role=self.layout.role, gpus=self.layout.gpus, ranks=others)


class Servers:
    def __init__(self, scenario: Scenario) -> None:
        self._has_gpus = any(node.resources.get("GPU") for node in nodes())
        self.keys, self.layouts = scenario.serve, layouts_of(scenario, has_gpus=self._has_gpus)
        self.warnings: list[str] = []
        self.router: Process | None = None
        self._wait_s, self._secrets = scenario.cluster.wait, secrets_of(scenario)
        self._replicas: list[_Replica] = []
        self._reservations: list[Reservation] = []
        self._changed = False  # an event killed or added a replica, so the next run restarts all

    def suit(self, scenario: Scenario) -> bool:
        """Whether another run can use them as they are."""
        layouts = layouts_of(scenario, has_gpus=self._has_gpus)
        same = self.keys == scenario.serve and self.layouts == layouts
        return same and bool(self._replicas) and not self._changed and self.death() is None

    @property
    def entries(self) -> list[ServerEntry]:
        return [replica.entry for replica in self._replicas]

    @property
    def replica_urls(self) -> list[str]:
        """The URLs of the initial replicas, without those that events add."""
        return [replica.ranks[0].url for replica in self._replicas[: len(self.keys.roles)]]

    @property
    def gpus(self) -> int:
        return sum(layout.gpus for layout in self.layouts[: len(self.keys.roles)])

    @property
    def node_ids(self) -> set[str]:
        return {process.node.id for process in self._processes}

    def gpu_samples(self) -> list[GpuSample]:
        return [sample for process in self._processes for sample in process.gpus]

    def death(self, wait_s: float = 0) -> str | None:
        """If any rank or the router has died unexpectedly: how, with the end of its log."""
        deadline = monotonic() + wait_s
        while (
            not (ended := [each for each in self._processes if each.ending])
            and monotonic() < deadline
        ):
            sleep(0.05)
        return ended[0].death_message() if ended else None

    @waiting(None)
    def start(self) -> None:
        """Start the servers, again if another program takes a port before an engine binds it."""
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._start()
            except TargetError:
                logs = ["".join(process.log) for process in self._processes if process.ending]
                if not tries_left or not any(map(_PORT_TAKEN.search, logs)):
                    raise
            say("A server's port was taken; starting again on another.")
            self.stop()
            self._replicas, self.router, self.warnings = [], None, []
        return None

    def signal(self, number: int, name: str) -> None:
        self._changed |= name == "SIGKILL"
        for process in self._replicas[number].ranks:
            process.signal(name)

    def add(self, number: int) -> None:
        """Start a replica that was killed or held in reserve, and tell any router once it is healthy."""
        self._changed, replica = True, self._replicas[number]
        for process in replica.ranks:
            process.wait()
        replica.start()
        self._await_health(replica.ranks[:1], self.keys.health_path, quietly=True)
        if self.router and replica.ranks[0].running and number >= len(self.keys.roles):
            worker = {"url": replica.ranks[0].url}
            worker |= {"worker_type": "decode"} if self.keys.split else {}
            status = self._ask([f"{self.router.url}/workers"], worker)[0].status
            if status not in (200, 202):
                raise TargetError(f"the router answered {status} when asked to add the replica")

    def save_logs(self, folder: Folder) -> None:
        for process in self._processes:
            folder.write(
                f"logs/{re.sub(',? ', '-', process.name)}.log", "".join(list(process.log)).encode()
            )

    @waiting("Stopping the servers")
    def stop(self) -> None:
        for process in self._processes:
            process.ask_to_stop()
        for process in self._processes:
            process.wait()
        while self._reservations:
            self._reservations.pop().release()

    @property
    def _processes(self) -> list[Process]:
        ranks = [process for replica in self._replicas for process in replica.ranks]
        return [*ranks, self.router] if self.router else ranks

    def _start(self) -> None:
        serve = self.keys
        self._place()
        first = self._replicas[: len(serve.roles)]
        with waiting("Starting the serving actors"):
            for replica in first:
                replica.start()
        problems = {
            p.place.node: p.place.gpu_problem for p in self._processes if p.place.gpu_problem
        }
        self.warnings += [f"No GPU readings from {node}: {why}." for node, why in problems.items()]
        on_gpu_nodes = any(process.node.resources.get("GPU") for process in self._processes)
        if on_gpu_nodes and serve.gpus is None and not self.gpus and serve.engine == "command":
            self.warnings.append(
                "The server runs on a node with GPUs, but none is reserved, sampled or counted. "
                "Set serve.gpus to the number that a replica uses, or to 0."
            )
        say(
            f"Starting {counted(len(first), f'{serve.engine} server')}{' and a router' * serve.routed}."
        )
        heads = [replica.ranks[0] for replica in first]
        self._await_health(heads, serve.health_path)  # a router can be ready before its replicas
        if self.router:
            pairs = zip(serve.roles, heads, strict=True)
            self.router.start(
                engines.router(serve, [(r, p.url, str(p.place.side_port)) for r, p in pairs]), {}
            )
            self._await_health([self.router], "/readiness")

    def _place(self) -> None:
        """Pack single-node replicas together. Give each rank of a larger replica its own node."""
        serve, numbered = self.keys, list(enumerate(self.layouts))
        groups = [[each] for each in numbered if len(each[1].ranks) > 1]
        if groups and is_embedded():
            raise InputError(
                f"a replica of {len(groups[0][0][1].ranks)} nodes needs a cluster, and this is one "
                "machine. Submit the run to one, or set cluster.address (see docs/clusters.md)."
            )
        groups += filter(None, [[each for each in numbered if len(each[1].ranks) == 1]])
        placed: dict[int, _Replica] = {}
        for group in groups:
            bundles = [self._bundle(layout) for _, layout in group for _ in layout.ranks]
            room = Reservation(
                bundles, {}, "PACK" if len(bundles) == len(group) else "STRICT_SPREAD"
            )
            self._reservations.append(room)
            remedy = (
                "Change serve.gpus, serve.nodes, serve.replicas or serve.accelerator, add nodes"
            )
            places = iter(enumerate(room.wait(self._wait_s, self._needed(), remedy)))
            for number, layout in group:
                placed[number] = replica = _Replica(layout, [])
                for rank, (bundle, node) in zip(range(len(layout.ranks)), places, strict=False):
                    how: Json = {"num_cpus": 0, "max_concurrency": 4}
                    actor = room.start(
                        ServerActor, bundle, num_gpus=bundles[bundle].get("GPU", 0), **how
                    )
                    name = f"server {number}" + (f", rank {rank}" if rank else "")
                    replica.ranks.append(Process(name, actor, node, serve, self._secrets))
                    if serve.routed and not self.router:  # beside an engine, whose venv it may need
                        actor = room.start(ServerActor, bundle, **how)
                        self.router = Process("router", actor, node, serve, self._secrets)
        self._replicas = [placed[number] for number in sorted(placed)]

    def _bundle(self, layout: Layout) -> dict[str, float]:
        bundle: dict[str, float] = (
            {"GPU": layout.gpus // len(layout.ranks)} if layout.gpus else {"memory": 1}
        )
        accelerator = self.keys.accelerator
        return bundle | ({f"accelerator_type:{accelerator}": 0.001} if accelerator else {})

    def _needed(self) -> str:
        told, kind = [], f"{self.keys.accelerator} GPU" if self.keys.accelerator else "GPU"
        for layout in {layout.role: layout for layout in self.layouts}.values():
            count, ranks = self.layouts.count(layout), len(layout.ranks)
            where = f"each of {ranks} nodes" if ranks > 1 else "one node each"
            replicas = counted(count, f"{layout.role} replica" if layout.role else "replica")
            told.append(f"{replicas} of {counted(layout.gpus // ranks, kind)} on {where}")
        return " and ".join(told)

    def _ask(self, urls: list[str], body: Json | None = None) -> list[HttpResponse]:
        key = engines.api_key(self.keys)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return fetch(
            Target([]), [HttpRequest(Endpoint(url, url, headers), url, body) for url in urls], 10
        )

    def _await_health(self, starting: list[Process], path: str, *, quietly: bool = False) -> None:
        serve, began = self.keys, monotonic()
        tell_at = began + 10
        while True:
            answers = self._ask([f"{process.url}/{path.lstrip('/')}" for process in starting])
            # A 404 also shows that the server is up; it just has no health route.
            pairs = zip(starting, answers, strict=True)
            starting = [
                each for each, got in pairs if each.running and got.status not in (200, 404)
            ]
            if starting and monotonic() - began > serve.start_timeout:
                limit = f"{serve.start_timeout:g} s (serve.start_timeout)"
                starting[0].ending = f"was not healthy within {limit}"
            if (death := self.death()) is not None:
                raise TargetError(death)
            if not starting:
                return
            if monotonic() > tell_at and not quietly:
                last = one_line(starting[0].log[-1], 120) if starting[0].log else "no output yet"
                say(f"  {monotonic() - began:4.0f} s, {len(starting)} still starting: {last}")
                tell_at += 10
            sleep(0.2)
