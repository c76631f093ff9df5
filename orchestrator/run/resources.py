"""What is slow to get, and so is kept from run to run: Ray, the servers, the clients and loaded inputs."""

import dataclasses
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from msgspec.structs import replace

from orchestrator.clock import Clock
from orchestrator.cluster.actors import stored
from orchestrator.cluster.connect import check_room_here, connected
from orchestrator.deployment.controls import reset_caches
from orchestrator.deployment.engines import layouts_of
from orchestrator.deployment.probe import await_idle, send_one
from orchestrator.deployment.servers import Servers
from orchestrator.errors import InputError
from orchestrator.fleet.clients import Clients, room_for_clients
from orchestrator.fleet.collector import Inputs
from orchestrator.plan.datasets import Dataset
from orchestrator.run.keys import Keys
from orchestrator.run.workload_fit import workload_problems
from orchestrator.scenario.schema import Cluster, Scenario
from orchestrator.watch.exporter import Exporter
from workers.client.polling import ticker_for
from workers.client.request import Request
from workers.client.timers import Timers
from workers.client.tuning import raise_file_limit
from workers.dialects.query import Query
from workers.model.target import Endpoint, Json, Target
from workers.transport.build import BuildError
from workers.transport.fetch import HttpRequest, HttpResponse, fetch, run_async

T = TypeVar("T")


class Resources(ExitStack):
    """The real `World`."""

    clock, reset_caches = Clock(), staticmethod(reset_caches)

    def __init__(self) -> None:
        super().__init__()
        self.servers: Servers | None = None
        self.clients: Clients | None = None
        self.keys = Keys()
        self._kept: dict[str, tuple[str, Any]] = {}

    def keep(self, name: str, keys: object, make: Callable[[], T]) -> T:
        """Caches what `make` returns, until `keys` change."""
        if not self.has(name, keys):
            self._kept[name] = repr(keys), make()
        kept: T = self._kept[name][1]
        return kept

    def has(self, name: str, keys: object) -> bool:
        return name in self._kept and self._kept[name][0] == repr(keys)

    def forget(self, *names: str) -> None:
        for name in names:
            self._kept.pop(name, None)

    def send_one(
        self, target: Target, endpoint: Endpoint, query: Query, name: str, fields: Json | None
    ) -> Request:
        return run_async(send_one(target, self._renewed(endpoint), query, name, fields))

    def fetch(
        self, target: Target, calls: Sequence[HttpRequest], timeout_s: float
    ) -> list[HttpResponse]:
        calls = [dataclasses.replace(call, endpoint=self._renewed(call.endpoint)) for call in calls]
        return fetch(target, calls, timeout_s)

    def await_idle(self, target: Target, model: str | None, most_s: float) -> None:
        await_idle(
            replace(target, endpoints=list(map(self._renewed, target.endpoints))), model, most_s
        )

    def _renewed(self, endpoint: Endpoint) -> Endpoint:
        return endpoint.renewed(self.keys.current())

    def with_timers(self, work: Callable[[Timers], Coroutine[Any, Any, T]]) -> T:
        """For load that this process sends by itself."""

        async def timed() -> T:
            try:
                timers = ticker_for(compiled=True)
            except BuildError:
                timers = ticker_for(compiled=False)
            with closing(timers.transport):
                try:
                    return await work(timers)
                finally:
                    timers.stop()

        raise_file_limit()
        return run_async(timed())

    def start_servers(self, scenario: Scenario, datasets: list[Dataset] | None = None) -> Servers:
        """`datasets` are given if they could be read without a server."""
        layouts_of(scenario)  # so that a mistake in it shows before Ray starts
        keys = scenario.serve, scenario.target, dataclasses.replace(scenario.dataset, salt=None)
        problems = self.keep("workload", keys, lambda: workload_problems(scenario, datasets))
        self.connect(scenario.cluster)
        if not self.keeps_servers_for(scenario):
            self.stop_servers()
            self.servers = Servers(scenario)
            try:
                self.servers.start(problems)
            except InputError:  # the next run must not take them for servers that are up
                self.stop_servers()
                raise
        elif problems:
            raise InputError(" ".join(problems))
        assert self.servers is not None
        return self.servers

    def keeps_servers_for(self, scenario: Scenario) -> bool:
        return bool(scenario.serve.engine and self.servers and self.servers.suit(scenario))

    def refusal(self, scenario: Scenario) -> str | None:
        """Why its servers would not be started. It starts none."""
        if not scenario.serve.engine:
            return None
        layouts_of(scenario)
        self.connect(scenario.cluster)
        self.stop_servers()
        self.servers = Servers(scenario)
        try:
            self.servers.check([])
        except InputError as error:
            return str(error)
        finally:
            self.stop_servers()
        return None

    def stop_servers(self) -> None:
        if self.servers is not None:
            self.servers.stop()
        self.servers = None

    def room_for_clients(self, keys: Cluster) -> int:
        self.connect(keys)
        return room_for_clients(keys, self._serving_node_ids)

    def start_clients(self, keys: Cluster, count: int) -> Clients:
        check_room_here(keys.address, count)
        self.connect(keys)

        def start() -> Clients:
            self.stop_clients()
            self.clients = Clients()
            self.clients.start(keys, self._serving_node_ids, count)
            return self.clients

        if self.clients is not None and not self.clients.healthy():
            self.stop_clients()
        return self.keep("clients", (count, keys.labels, self._serving_node_ids), start)

    def stop_clients(self) -> None:
        if self.clients is not None:
            self.clients.stop()
        self.clients = None
        self.forget("clients")

    def exporter(self, address: str | None) -> Exporter | None:
        """It listens from the first run of a study to the last."""
        if address is None:
            return None
        return self.keep(
            f"exporter {address}", None, lambda: self.enter_context(closing(Exporter(address)))
        )

    def stored(self, inputs: Inputs) -> Any:
        """The inputs in Ray's object store. We hold on to them, so that no new object gets their `id`."""
        return self.keep("stored", list(map(id, inputs)), lambda: (stored(inputs), inputs))[0]

    @property
    def _serving_node_ids(self) -> set[str]:
        return self.servers.node_ids if self.servers else set()

    def connect(self, keys: Cluster) -> None:
        if not self.has("ray", None):
            self.keep("ray", None, lambda: self.enter_context(connected(keys.address)))
            self.callback(self.stop_servers)
            self.callback(self.stop_clients)
