"""Reserves room on the cluster, or says what was needed and what the cluster has."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import ray
from ray._private import state
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cluster.actors import Actor
from orchestrator.cluster.connect import is_embedded, on_kubernetes
from orchestrator.console import counted, first_of, say
from orchestrator.errors import InputError

NODE_ID = "ray.io/node-id"
_AUTOSCALER_WAIT_S, _FIXED_WAIT_S = 600, 10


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
            kinds = [name.split(":")[1] for name in self.resources if "accelerator_type:" in name]
            parts.append(counted(gpus, " ".join([*kinds, "GPU"])))
        theirs = [name for name in self.labels if not name.startswith(("ray.io/", "tokenstorm"))]
        parts += [f"{name}={self.labels[name]}" for name in theirs]
        return f"{self.name} ({', '.join(parts)})"


def nodes() -> list[Node]:
    fields = ("NodeID", "NodeManagerHostname", "NodeManagerAddress", "Resources", "Labels")
    return [Node(*map(node.get, fields)) for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def own_node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


class Reservation:
    """A placement group: either all of its bundles of resources are reserved, or none is."""

    def __init__(self, bundles: list[dict[str, float]], labels: dict[str, str], how: str) -> None:
        selectors = [labels] * len(bundles) if labels else None
        try:
            self._group = ray.util.placement_group(bundles, how, bundle_label_selector=selectors)
        except ValueError as error:
            raise InputError(f"cluster.labels: {error}") from None

    def wait(self, wait_s: float | None, needed: str, remedy: str) -> list[Node]:
        """The node of each bundle, once there is room."""
        wait_s = _default_wait_s() if wait_s is None else wait_s
        began = monotonic()
        if not self._group.wait(2):
            say(f"Waiting up to {wait_s:g} s for room for {needed}.")
            while not self._group.wait(1):
                if monotonic() - began > wait_s:
                    raise InputError(
                        f"no room for {needed}. {_describe_cluster()} {remedy}, or give an "
                        "autoscaler longer with cluster.wait."
                    )
        by_id = {node.id: node for node in nodes()}
        placed = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
        return [by_id[placed[bundle]] for bundle in sorted(placed)]

    def start(self, kind: type, bundle: int, **resources: Any) -> Actor:
        placed = PlacementGroupSchedulingStrategy(self._group, bundle)
        return Actor(kind, scheduling_strategy=placed, **resources)

    def lend(self, placed: list[Node]) -> None:
        """Its CPUs are idle between runs, so `start_on_spare_cpus` may use them."""
        _lent[self] = placed

    def release(self) -> None:
        """This also ends the actors in it."""
        _lent.pop(self, None)
        ray.util.remove_placement_group(self._group)


_lent: dict[Reservation, list[Node]] = {}  # each with the node of each bundle


def start_on_spare_cpus(
    kind: type, most: int, most_a_node: int, labels: dict[str, str], **options: Any
) -> list[tuple[str, Actor]]:
    """Actors with their nodes' names, the nodes taking turns. None waits for room.

    They take the CPUs that were lent, if any were. Otherwise they take free ones, on nodes that have
    these labels and no GPU in use, since a server there may be under test.
    """
    alive = {node.id: node for node in nodes()}
    starts = defaultdict[str, list[Callable[..., Actor]]](list)
    for room, placed in _lent.items():
        for bundle, node in enumerate(placed):
            starts[node.id].append(partial(room.start, kind, bundle, num_cpus=0))
    unused = {} if _lent else state.available_resources_per_node()  # type: ignore[no-untyped-call]
    for node_id, free in unused.items():
        found = alive.get(node_id)
        if found and found.matches(labels) and free.get("GPU", 0) >= found.resources.get("GPU", 0):
            start = partial(Actor, kind, num_cpus=1, label_selector={NODE_ID: node_id})
            starts[node_id] += [start] * int(free.get("CPU", 0))
    usable = [node_id for node_id in sorted(starts.keys() & alive) if starts[node_id]]
    usable = [node_id for node_id in usable if node_id != own_node_id()] or usable
    turns = [(n, turn) for turn in range(most_a_node) for n in usable if turn < len(starts[n])]
    return [(alive[n].name, starts[n][turn](**options)) for n, turn in turns[:most]]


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
    cpus, gpus = (counted(free.get(kind, 0), kind) for kind in ("CPU", "GPU"))
    return f"The cluster has {first_of(alive, 8, '; ')}, with {cpus} and {gpus} free."
