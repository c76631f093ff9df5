"""What a run needs that is slow to get: Ray, servers, clients, the tokenizer and the datasets.

Each is made when first asked for, and kept for as long as the keys behind it stay the same. So a
mistake in a file shows before Ray starts, and a sweep pays for each thing once.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.cluster import engines
from orchestrator.cluster.connect import connected
from orchestrator.console import say
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Scenario
from orchestrator.target.endpoints import resolve_target
from orchestrator.target.probe import list_models
from orchestrator.workload.datasets import Dataset, load_datasets
from orchestrator.workload.tokenizer import NONE, Tokenizer, load_tokenizer, server_tokenizer
from workers.orders import Target

if TYPE_CHECKING:
    from orchestrator.cluster.clients import Clients
    from orchestrator.cluster.servers import Servers

T = TypeVar("T")


class Rig(ExitStack):
    def __init__(self, *, offline: bool = False) -> None:
        super().__init__()
        self.servers: Servers | None = None
        self.tokenizer_in_use: Tokenizer | None = None
        self.tokenizer_warnings: list[str] = []
        self._offline = offline  # for a dry run, which neither starts nor asks any server
        self._clients: Clients | None = None
        self._kept: dict[str, tuple[str, Any]] = {}

    def target(self, scenario: Scenario) -> Target:
        if scenario.serve.engine is None:
            if not scenario.target.urls:
                raise InputError(
                    "no target. Name a server with target.url=http://localhost:8000, or have one "
                    "started with serve.engine. `tokenstorm demo` needs neither."
                )
            self._stop_servers()
            return resolve_target(scenario, scenario.target.urls)
        urls = [entry.url for entry in self._serving(scenario).entries]
        return resolve_target(scenario, urls, engines.api_key(scenario.serve))

    def models(self, scenario: Scenario) -> list[str]:
        """The models that the target lists."""
        target = self.target(scenario)
        return self._keep("models", target.endpoints, lambda: list_models(target))

    def model(self, scenario: Scenario) -> str | None:
        if scenario.target.model or self._offline:
            return scenario.target.model
        return next(iter(self.models(scenario)), scenario.serve.model)

    def tokenizer(self, scenario: Scenario) -> Tokenizer:
        def from_server() -> Tokenizer | None:
            if self._offline:
                return NONE
            return server_tokenizer(self.target(scenario), self.model(scenario))

        def load() -> Tokenizer:
            self.tokenizer_warnings = []
            name = scenario.tokenizer.name or scenario.serve.model or self.model(scenario)
            loaded = load_tokenizer(scenario.tokenizer, name, from_server, self.tokenizer_warnings)
            say(f"Tokenizer: {loaded}.")
            return loaded

        self.tokenizer_in_use = self._keep("tokenizer", self._tokenizer_keys(scenario), load)
        return self.tokenizer_in_use

    def datasets(self, scenario: Scenario) -> list[Dataset]:
        keys = replace(scenario.dataset, salt=None), scenario.seed, scenario.target.api
        return self._keep(
            "datasets",
            (keys, self._tokenizer_keys(scenario)),
            lambda: load_datasets(scenario, lambda: self.tokenizer(scenario)),
        )

    def room_for_clients(self, scenario: Scenario) -> int:
        self._connect(scenario)
        from orchestrator.cluster.clients import room_for_clients

        return room_for_clients(scenario.cluster, self._serving_node_ids)

    def clients(self, scenario: Scenario, count: int) -> "Clients":
        self._connect(scenario)
        from orchestrator.cluster.clients import Clients

        def start() -> Clients:
            self.stop_clients()
            self._clients = Clients(scenario.cluster, self._serving_node_ids, count)
            return self._clients

        if self._clients is not None and None in self._clients.read_clocks(1, 10):
            self.stop_clients()
        return self._keep(
            "clients", (count, scenario.cluster.labels, self._serving_node_ids), start
        )

    def stop_clients(self) -> None:
        if self._clients is not None:
            self._clients.stop()
        self._clients = None
        self._kept.pop("clients", None)

    @property
    def _serving_node_ids(self) -> set[str]:
        return self.servers.node_ids if self.servers else set()

    def _connect(self, scenario: Scenario) -> None:
        if "ray" not in self._kept:
            self._kept["ray"] = "", self.enter_context(connected(scenario.cluster.address))
            self.callback(self._stop_servers)
            self.callback(self.stop_clients)

    def _serving(self, scenario: Scenario) -> "Servers":
        engines.command(scenario.serve)  # so that a mistake in it shows before Ray starts
        self._connect(scenario)
        from orchestrator.cluster.servers import Servers

        if self.servers is None or self.servers.keys != scenario.serve or not self.servers.healthy:
            self._stop_servers()
            self.servers = Servers(scenario)
            self.servers.start()
        return self.servers

    def _stop_servers(self) -> None:
        if self.servers is not None:
            self.servers.stop()
            self.servers = None
            if self.tokenizer_in_use and self.tokenizer_in_use.mode == "server":
                self._kept.pop("tokenizer", None)
                self._kept.pop("datasets", None)

    def _tokenizer_keys(self, scenario: Scenario) -> object:
        return scenario.tokenizer, scenario.target.model, scenario.target.url, scenario.serve.model

    def _keep(self, name: str, keys: object, make: Callable[[], T]) -> T:
        if self._kept.get(name, ("",))[0] != repr(keys):
            self._kept[name] = repr(keys), make()
        kept: T = self._kept[name][1]
        return kept
