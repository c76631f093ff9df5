"""The settings that a sweep can try: its variants, and the values of each key in its grid."""

import math
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import product
from typing import Any
from zlib import crc32

from orchestrator.console import shown
from orchestrator.errors import InputError
from orchestrator.scenario.keys import Settings
from orchestrator.scenario.read import build, escaped, merge, nested
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting

# For each axis, the number of one of its values. None leaves that key as the scenario has it.
Place = tuple[int | None, ...]
VARIANT = "variant"  # the name of the axis that has the variants
_FIXED = ("sweep.", "output.dir", "cluster.address")


class Grid:
    """Its axes are in an order that restarts the servers as seldom as can be."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._keys = settings, build(settings).sweep
        for name, overrides in self._keys.variants.items():
            if not isinstance(overrides, dict | None):
                raise InputError(f"sweep.variants.{name} must hold keys, like {{serve.gpus: 4}}.")
        self.axes: dict[str, list[Any]] = (
            {VARIANT: list(self._keys.variants)} if self._keys.variants else {}
        )
        self.axes |= sorted(_axes(self._keys.grid, ""), key=lambda axis: not restarts(axis[0]))
        self.size = math.prod(map(len, self.axes.values()))

    def places(self) -> Iterator[Place]:
        return product(*(range(len(values)) for values in self.axes.values()))

    def values_at(self, place: Place) -> dict[str, Any]:
        pairs = zip(self.axes.items(), place, strict=True)
        return {key: values[at] for (key, values), at in pairs if at is not None}

    def shown_at(self, place: Place) -> dict[str, Any]:
        """With secrets masked."""
        values = self.values_at(place).items()
        return {key: v if key == VARIANT else masked_setting(key, v) for key, v in values}

    def scenario_at(self, place: Place) -> Scenario:
        own = self._settings
        for key, value in self.values_at(place).items():
            given = self._keys.variants[value] or {} if key == VARIANT else nested(key, value)
            own = merge(own, escaped(given))
        return build(own | {"sweep": None})


def restarts(key: str) -> bool:
    """Whether a change in this axis may restart the servers."""
    return key == VARIANT or key.startswith("serve.")


def dashed(settings: Mapping[str, Any]) -> str:
    return "-".join(f"{key.rpartition('.')[2]}-{shown(value)}" for key, value in settings.items())


def folder_name(number: int, settings: Mapping[str, Any], repeat: int | None = None) -> str:
    slug = re.sub(r"[^\w.]+", "-", dashed(settings), flags=re.ASCII).removeprefix("variant-")[:80]
    return "-".join(filter(None, [f"{number:03}", slug, f"repeat-{repeat}" * bool(repeat)]))


def in_round(scenario: Scenario, number: int) -> Scenario:
    """The points of one round get the same requests, and each round gets others."""
    if number == 1:
        return scenario
    scenario = deepcopy(scenario)
    scenario.seed = crc32(f"{scenario.seed} round {number}".encode())
    return scenario


def _axes(grid: dict[str, Any], prefix: str) -> Iterator[tuple[str, list[Any]]]:
    for name, values in grid.items():
        if (key := prefix + name).startswith(_FIXED):
            raise InputError(f"sweep.grid cannot vary {key}.")
        if isinstance(values, dict):
            yield from _axes(values, f"{key}.")
        elif isinstance(values, list) and values:
            yield key, values
        elif values is not None:
            raise InputError(f"sweep.grid.{key} must be a list of values, like [5, 10].")
