"""The `World` of runs in virtual time. Its clock and its servers last from one run to the next."""

import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from hashlib import blake2b
from typing import Any, TypeVar

from orchestrator.deployment.engines import layouts_of
from orchestrator.deployment.probe import pace_of, send_one
from orchestrator.fleet.clients import Clients, RemoteClient
from orchestrator.fleet.collector import Collector, Inputs
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import size_of
from orchestrator.run.execute import Conclude, carry_out
from orchestrator.run.keys import Keys
from orchestrator.run.output import check_vacant, twin_of
from orchestrator.run.prepare import checks_of, salted
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.run.world import Facts
from orchestrator.scenario.endpoints import resolve_target
from orchestrator.scenario.schema import Cluster, Scenario
from orchestrator.scenario.tenants import targets_of
from orchestrator.store.folder import Folder
from orchestrator.store.summary import Summary
from orchestrator.store.twin import Twin
from orchestrator.virtual.clock import VirtualClock, VirtualLoop, VirtualTimers
from orchestrator.virtual.servers import ROUTER_URL, VirtualServers, replica_url
from orchestrator.virtual.transport import VirtualTransport
from orchestrator.virtual.twin import as_heard_by, check_lengths
from orchestrator.watch.early_stop import StopRule
from orchestrator.watch.exporter import Exporter
from workers.client.host import ClientHost
from workers.client.request import Request
from workers.client.timers import Timers
from workers.dialects.query import Query
from workers.engine.service import Service
from workers.engine.settings import Settings
from workers.engine.wording import MODEL
from workers.model.target import Endpoint, Json, Target
from workers.transport.fetch import Fetch

T = TypeVar("T")
_START_NS = 946_684_800 * 10**9  # the year 2000, so that nobody takes a record's times for real
_NODE, _PROBE_TOKENS = "virtual", 16


class VirtualWorld:
    servers: VirtualServers  # once a run has begun

    def __init__(
        self, new_service: Callable[[Settings], Service] = Service, start_ns: int = _START_NS
    ) -> None:
        self._loop, self._new_service = VirtualLoop(), new_service
        self.clock = VirtualClock(self._loop, start_ns)
        self._loaded = Resources()  # it keeps datasets and tokenizers, and never starts Ray
        self._runs, self._is_up, self.keys = 0, False, Keys()

    def run(
        self, scenario: Scenario, folder: Folder, conclude: Conclude, rule: StopRule | None = None
    ) -> Summary:
        check_vacant(folder)
        twin = twin_of(scenario) if scenario.predicts else None
        if twin or not self._is_up or self.servers.changed or self.servers.keys != scenario.serve:
            self.start_servers(scenario, twin)
        self._runs = 1 if twin else self._runs + 1  # a prediction owes nothing to earlier ones
        return carry_out(self, self._facts(scenario, twin), folder, conclude, rule)

    def start_servers(self, scenario: Scenario, twin: Twin | None = None) -> None:
        self.stop_servers()
        self.servers = VirtualServers(self._loop, scenario, self._new_service, twin)
        self._is_up = True

    def stop_servers(self) -> None:
        self._is_up = False

    def with_timers(self, work: Callable[[Timers], Coroutine[Any, Any, T]]) -> T:
        timers = self._new_timers()
        try:
            return self._loop.run_until_complete(work(timers))
        finally:
            timers.stop()

    def close(self) -> None:
        self._loop.close()

    @property
    def fetch(self) -> Fetch:
        return self.servers.fetch

    def send_one(
        self, target: Target, endpoint: Endpoint, query: Query, name: str, fields: Json | None
    ) -> Request:
        sending = send_one(target, endpoint, query, name, fields, self._new_timers())
        return self._loop.run_until_complete(sending)

    def await_idle(self, target: Target, model: str | None, most_s: float) -> None:
        """An engine drops a request as soon as its client hangs up, so it is idle already."""

    def reset_caches(self, replicas: Target) -> None:
        for endpoint in replicas.endpoints:
            self.servers.site_at(endpoint.url).service.reset_cache()

    def start_clients(self, keys: Cluster, count: int) -> Clients:
        clients = Clients()
        clients.collectors = {_NODE: _InProcess(Collector(hurried=False), self._loop)}
        for _ in range(count):
            host = _InProcess(_Host(self.clock, self._new_timers), self._loop)
            clients.members.append(RemoteClient(host, _NODE, _NODE, 0, 1 << 30, count, None))
        return clients

    def stop_clients(self) -> None:
        """Each run has new ones."""

    def stored(self, inputs: Inputs) -> Inputs:
        return inputs

    def exporter(self, address: str | None) -> Exporter | None:
        return None

    def _new_timers(self) -> VirtualTimers:
        return VirtualTimers(self._loop, VirtualTransport(self._loop, self.servers))

    def _facts(self, scenario: Scenario, twin: Twin | None) -> Facts:
        run_id = blake2b(f"{scenario.seed}/{self._runs}".encode(), digest_size=4).hexdigest()
        scenario = salted(scenario, run_id)
        setup = Setup(
            heard := as_heard_by(twin, scenario) if twin else scenario, self._loaded, offline=True
        )
        plan, serve = Plan(scenario, setup.datasets), scenario.serve
        if twin:
            check_lengths(setup.datasets)
        urls = [ROUTER_URL] if twin else list(map(replica_url, range(len(layouts_of(scenario)))))
        replicas = resolve_target(heard, urls[: serve.replicas])
        ours = [ROUTER_URL] if serve.routed else urls[: serve.replicas]
        targets = [
            resolve_target(heard, keys.urls or ours, keys=keys)
            for keys in targets_of(heard).values()
        ]
        target = targets[setup.main]
        models: list[str | None] = [model or MODEL for model in setup.models]
        pace = None
        if scenario.target.check and plan.duration_s and scenario.load.start == "steady":
            query = Query(models[0], [{"role": "user", "content": "Count."}], _PROBE_TOKENS)
            pace = pace_of(
                self.send_one(target, target.endpoints[0], query, f"{run_id}-probe-0", None)
            )
        return Facts(
            run_id=run_id,
            scenario=scenario,
            plan=plan,
            size=size_of(plan, 1),
            target=target,
            own_targets={n: each for n, each in enumerate(targets) if each != target},
            checks=checks_of(scenario),
            replicas=replicas,
            scraped=resolve_target(heard, urls),
            twin=twin,
            engine=twin.engine if twin else None,
            gpus=twin.gpus * scenario.twin.replicas if twin and twin.gpus else None,
            models=models,
            pace=pace,
            tokenizer=setup.tokenizer_if_loaded,
            room_for_clients=1,  # which is never late, whatever its load
        )


class _Host(ClientHost):
    def __init__(self, clock: VirtualClock, new_timers: Callable[[], VirtualTimers]) -> None:
        super().__init__(lambda _: new_timers())
        self._clock = clock

    def clocks_ns(self) -> tuple[int, int]:
        return self._clock.now_ns() - self._clock.offset_ns, self._clock.now_ns()


class _InProcess:
    """Stands for an actor. A call has been answered by the time that it returns."""

    def __init__(self, callee: object, loop: VirtualLoop) -> None:
        self._callee, self._loop = callee, loop

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        result, answered = getattr(self._callee, method)(*arguments), Future[Any]()
        answered.set_result(
            self._loop.run_until_complete(result) if inspect.iscoroutine(result) else result
        )
        return answered

    def kill(self) -> None:
        """Only one that was lost is killed, and these cannot be."""
