"""All that a run knows of what lies outside it. `Resources` is the real world; see also virtual/."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from orchestrator.clock import Clock
from orchestrator.deployment.replicas import Replicas
from orchestrator.findings import Finding
from orchestrator.fleet.clients import Clients
from orchestrator.fleet.collector import Inputs
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size
from orchestrator.prompts.tokenizer import Tokenizer
from orchestrator.run.keys import Keys
from orchestrator.scenario.schema import Cluster, Load, Scenario
from orchestrator.store.manifest import ServerEntry
from orchestrator.store.twin import Twin
from orchestrator.watch.exporter import Exporter
from workers.client.request import Request
from workers.dialects.query import Query
from workers.model.assignment import USUAL_DRAIN_S
from workers.model.start import Pace
from workers.model.target import Endpoint, Json, Target
from workers.transport.fetch import Fetch

_LEAST_IDLE_WAIT_S = 15


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What had to be loaded, started or asked before a run could be prepared."""

    run_id: str
    scenario: Scenario  # with its salt
    plan: Plan
    size: Size | None  # for one client
    target: Target  # as the probe left it; of several, the one that stands for them all
    replicas: Target  # the servers themselves, behind any router of ours
    scraped: Target  # those, and the ones that events will add
    admin: Target | None = None  # those, if their caches and profilers take a key of their own
    models: list[str | None]  # of each dataset
    tokenizer: Tokenizer | None
    room_for_clients: int
    own_targets: dict[int, Target] = field(default_factory=dict)  # of the datasets with another
    checks: dict[int, tuple[bytes, str]] = field(default_factory=dict)  # as `Rules` has them
    pace: Pace | None = None  # of the probe
    weights: list[str | None] = field(default_factory=list)  # behind those models, if known
    versions: dict[str, str] = field(default_factory=dict)
    engine: str | None = None
    servers: list[ServerEntry] = field(default_factory=list)
    served_files: dict[str, str] = field(default_factory=dict)
    router: ServerEntry | None = None
    gpus: int | None = None
    twin: Twin | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def targets(self) -> list[Target]:
        """Of each dataset."""
        return [self.own_targets.get(which, self.target) for which in range(len(self.models))]


def idle_wait_s(load: Load) -> float:
    """The longest wait for a server to become idle. Showing that takes two requests, whatever the drain."""
    return max(load.drain or USUAL_DRAIN_S, _LEAST_IDLE_WAIT_S)


class World(Protocol):
    @property
    def clock(self) -> Clock: ...

    @property
    def servers(self) -> Replicas | None: ...

    @property
    def keys(self) -> Keys: ...

    @property
    def fetch(self) -> Fetch: ...

    def send_one(
        self, target: Target, endpoint: Endpoint, query: Query, name: str, fields: Json | None
    ) -> Request: ...

    def await_idle(self, target: Target, model: str | None, most_s: float) -> None: ...

    def reset_caches(self, replicas: Target) -> None: ...

    def start_clients(self, keys: Cluster, count: int) -> Clients: ...

    def stop_clients(self) -> None: ...

    def stored(self, inputs: Inputs) -> Any:
        """The inputs, in a form that every collector can be given."""

    def exporter(self, address: str | None) -> Exporter | None: ...
