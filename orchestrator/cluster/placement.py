"""Reserves room on the cluster, or says what was needed and what the cluster has."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.connect import UNNICED, is_embedded, on_kubernetes
from orchestrator.console import counted, say
from orchestrator.errors import InputError

NODE_ID = "ray.io/node-id"
_AUTOSCALER_WAIT_S, _FIXED_WAIT_S = 600, 10
_MOST_NODES_SHOWN = 8


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    address: str
    resources: dict[str, float]
    labels: dict[str, str]

    def matches(self, labels: dict[str, str]) -> bool:
        """Whether Ray's label selector takes this node: `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
        return all(
            (self.labels.get(key) in _values(wanted.lstrip("!"))) != wanted.startswith("!")
            for key, wanted in labels.items()
        )

    def __str__(self) -> str:
        parts = [counted(self.resources.get("CPU", 0), "CPU")]
        if gpus := self.resources.get("GPU"):
            kinds = [
                r.partition(":")[2] for r in self.resources if r.startswith("accelerator_type:")
            ]
            parts.append(counted(gpus, " ".join([*kinds, "GPU"])))
        parts += [
            f"{k}={v}"
            for k, v in self.labels.items()
            if "ray.io/" not in k and "tokenstorm" not in k
        ]
        return f"{self.name} ({', '.join(parts)})"


def nodes() -> list[Node]:
    return [
        Node(
            n["NodeID"],
            n["NodeManagerHostname"],
            n["NodeManagerAddress"],
            n["Resources"],
            n["Labels"],
        )
        for n in ray.nodes()  # type: ignore[no-untyped-call]
        if n["Alive"]
    ]


def reserve(
    bundles: Sequence[dict[str, float]],
    labels: dict[str, str],
    strategy: str,
    wait_s: float | None,
    needed: str,
    remedy: str,
) -> PlacementGroup:
    try:
        selectors = [labels] * len(bundles) if labels else None
        group: PlacementGroup = placement_group(
            list(bundles), strategy, bundle_label_selector=selectors
        )
    except ValueError as error:
        raise InputError(f"cluster.labels: {error}") from None
    wait_s = _default_wait_s() if wait_s is None else wait_s
    began = monotonic()
    try:
        if not group.wait(2):
            say(f"Waiting up to {wait_s:g} s for room for {needed}.")
            while not group.wait(1):
                if monotonic() - began > wait_s:
                    raise InputError(
                        f"no room for {needed}. {_describe_cluster()} {remedy}, or give an "
                        "autoscaler longer with cluster.wait."
                    )
    except BaseException:
        remove_placement_group(group)
        raise
    return group


def start_actor(kind: type, group: PlacementGroup | None, bundle: int, **resources: Any) -> Any:
    placed = PlacementGroupSchedulingStrategy(group, bundle) if group else None
    environment = None if is_embedded() else {"env_vars": UNNICED}
    options = {
        "scheduling_strategy": placed,
        "runtime_env": environment,
        "enable_task_events": False,
    }
    return ray.remote(kind).options(**options, **resources).remote()


def _values(selector: str) -> list[str]:
    listed = selector.lower().startswith("in(")
    return [value.strip() for value in selector[3:-1].split(",")] if listed else [selector]


def _default_wait_s() -> float:
    launcher = Path("~/ray_bootstrap_config.yaml").expanduser()
    launched = launcher.is_file() and "provider" in launcher.read_text()
    autoscaled = (on_kubernetes() or launched) and not is_embedded()
    return _AUTOSCALER_WAIT_S if autoscaled else _FIXED_WAIT_S


def _describe_cluster() -> str:
    alive, free = nodes(), ray.available_resources()
    listed = "; ".join(map(str, alive[:_MOST_NODES_SHOWN]))
    more = f" and {len(alive) - _MOST_NODES_SHOWN} more" if len(alive) > _MOST_NODES_SHOWN else ""
    return (
        f"The cluster has {listed}{more}, with {counted(free.get('CPU', 0), 'CPU')} and "
        f"{counted(free.get('GPU', 0), 'GPU')} free."
    )
