"""The servers under test, as the driver sees them: it places, starts, watches and stops them."""

import re
from secrets import token_hex
from time import monotonic, sleep

from orchestrator.cluster.connect import is_embedded
from orchestrator.cluster.placement import Reservation, nodes
from orchestrator.console import counted, one_line, say, waiting
from orchestrator.deployment import engines
from orchestrator.deployment.engines import Layout, layouts_of
from orchestrator.deployment.preflight.check import check_nodes
from orchestrator.deployment.preflight.report import Report, tell
from orchestrator.deployment.processes import Process, Replica, first_error
from orchestrator.deployment.routers import PACKAGES, Worker, router
from orchestrator.errors import InputError, TargetError
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import secrets_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import ServerEntry
from workers.model.target import Endpoint, Json, Target
from workers.serving.actor import ServerActor
from workers.serving.gpus import GpuSample
from workers.transport.fetch import HttpRequest, HttpResponse, fetch

_TRIES = 3
_PORT_TAKEN = re.compile(r"address (already )?in use|couldn.t bind|EADDRINUSE", re.I)


class Servers:
    def __init__(self, scenario: Scenario) -> None:
        self._has_gpus = any(node.resources.get("GPU") for node in nodes())
        self.keys, self.layouts = scenario.serve, layouts_of(scenario, has_gpus=self._has_gpus)
        self.warnings: list[str] = []
        self.router: Process | None = None
        self.versions: dict[str, str] = {}  # of the engine and its packages
        self.is_warm = False  # each replica has answered once
        makes_key = self.keys.engine == "sglang" and scenario.telemetry.profile
        self.admin_key = engines.admin_key(self.keys) or (token_hex(16) if makes_key else None)
        self._wait_s = scenario.cluster.wait
        self._secrets = secrets_of(scenario) + [self.admin_key or ""] * makes_key
        self._replicas: list[Replica] = []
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
    def start(self, problems: list[str]) -> None:
        """Start the servers, again if another program takes a port before an engine binds it.

        `problems` are the workload's, which are reported with any of the nodes'.
        """
        for tries_left in reversed(range(_TRIES)):
            try:
                return self._start(problems)
            except TargetError:
                logs = ["".join(process.log) for process in self._processes if process.ending]
                if not tries_left or not any(map(_PORT_TAKEN.search, logs)):
                    raise
            say("A server's port was taken; starting again on another.")
            self.stop()
            self._replicas, self.router, self.warnings = [], None, []
        return None

    def check(self, problems: list[str]) -> Report | None:
        """Reserve the nodes, and refuse whatever would fail on them."""
        self._place()
        with waiting("Starting the serving actors"):
            hosts = [each.host for each in self._processes if each.place]
        for process in self._processes:
            process.direct = list(dict.fromkeys(hosts))
        if not self.keys.check:
            return None
        with waiting("Checking the serving nodes"):
            return check_nodes(
                self.keys, self._replicas, self.router, self._try_router, problems, self._secrets
            )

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

    def _start(self, problems: list[str]) -> None:
        serve = self.keys
        if report := self.check(problems):
            tell(report, self._secrets)
            self.versions = {name: " and ".join(found) for name, found in report.versions.items()}
        first = self._replicas[: len(serve.roles)]
        for replica in first:
            replica.start()
        unread = {p.place.node: p.place.gpu_problem for p in self._processes if p.place.gpu_problem}
        self.warnings += [f"No GPU readings from {node}: {why}." for node, why in unread.items()]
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
            self._start_router(self.router)
            self._await_health([self.router], "/readiness")

    def _start_router(self, process: Process) -> None:
        heads = zip(self.keys.roles, (each.ranks[0] for each in self._replicas), strict=False)
        workers = [Worker(role, head.url, str(head.place.side_port)) for role, head in heads]
        process.start(process.filled(router(self.keys, workers), {}))

    def _try_router(self, most_s: float) -> str | None:
        """Run it before stand-ins for the replicas, until it listens. Returns why it ended instead."""
        assert self.router is not None
        self._start_router(trial := self.router)
        deadline = monotonic() + most_s
        while not (trial.ending or self._ask([f"{trial.url}/liveness"])[0].status):
            if monotonic() > deadline:  # it has taken its arguments, and waits for real engines
                break
            sleep(0.1)
        ending, log = trial.ending, list(trial.log)
        trial.ask_to_stop()
        trial.wait()
        trial.ending = None
        trial.log.clear()
        if ending is None or any(map(_PORT_TAKEN.search, log)):
            return None
        said = one_line("".join(log[first_error(log) or -1 :][:1]), 400).rstrip(".")
        remedy = "Check serve.router.policy and serve.router.args."
        if "status 127" in ending or "No module named" in said:
            remedy = f"Run pip install {PACKAGES[self.keys.router_kind or '']} beside the engine."
        return f"on {trial.node.name}, the router does not start: {said or ending}. {remedy}"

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
        placed: dict[int, Replica] = {}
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
                placed[number] = replica = Replica(layout, [], {"admin_key": self.admin_key or ""})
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
