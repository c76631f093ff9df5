"""Seeded random values that are looked up by position, in any order and in constant memory."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from orchestrator.scenario.schema import Load
from orchestrator.scenario.values import MOST_PROMPT_TOKENS

BLOCK = 4096
K = TypeVar("K")
V = TypeVar("V")


class Recent(dict[K, V]):
    """A cache of a function's latest results. Unlike `functools.lru_cache`, it can be pickled."""

    def __init__(self, make: Callable[[K], V], most: int) -> None:
        self._make, self._most = make, most

    def __missing__(self, key: K) -> V:
        if len(self) >= self._most:
            del self[next(iter(self))]
        return self.setdefault(key, self._make(key))


def unit_gaps(load: Load, rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    """Gaps between arrivals, with a mean of 1."""
    if load.arrivals == "constant":
        return np.ones(count)
    shape = load.burstiness or 1.0
    return rng.gamma(shape, 1 / shape, count)


def generator(seed: int, purpose: str, block: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, block, *purpose.encode()])


def any_numbers(rng: np.random.Generator) -> Any:
    return rng.integers(2**31, size=BLOCK)


def by_position(
    seed: int, purpose: str, draw: Callable[[np.random.Generator], Any]
) -> Callable[[int], int]:
    """The function from a position to its value, where `draw` makes `BLOCK` values."""

    blocks = Recent[int, Any](lambda number: draw(generator(seed, purpose, number)), 128)
    return lambda position: int(blocks[position // BLOCK][position % BLOCK])


def lengths(length: int | dict[str, Any], seed: int, purpose: str) -> Callable[[int], int]:
    if isinstance(length, int):
        return lambda _: length

    def draw(rng: np.random.Generator) -> Any:
        if "mean" not in length:
            return rng.integers(length["min"], length["max"], BLOCK, endpoint=True)
        mean, std = length["mean"], length["std"]
        if length.get("distribution") == "lognormal":  # mean and std are those of the lengths
            variance = math.log1p((std / mean) ** 2)
            drawn = rng.lognormal(math.log(mean) - variance / 2, math.sqrt(variance), BLOCK)
        else:
            drawn = rng.normal(mean, std, BLOCK)
        return drawn.round().clip(length.get("min", 1), length.get("max", MOST_PROMPT_TOKENS))

    return by_position(seed, purpose, draw)


def mean_length(length: int | dict[str, Any]) -> float:
    if isinstance(length, int):
        return length
    return float(length.get("mean") or (length["min"] + length["max"]) / 2)
