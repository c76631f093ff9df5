"""Seeded random values that can be had by position, in any order and in constant memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

BLOCK = 4096


def generator(seed: int, purpose: str, block: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, block, *purpose.encode()])


def by_position(
    seed: int, purpose: str, draw: Callable[[np.random.Generator], Any]
) -> Callable[[int], int]:
    """The function from a position to its value, where `draw` makes `BLOCK` values."""

    @lru_cache(maxsize=16)
    def block(number: int) -> list[int]:
        return list(draw(generator(seed, purpose, number)).tolist())

    return lambda position: block(position // BLOCK)[position % BLOCK]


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
        return drawn.round().clip(length.get("min", 1), length.get("max", 2**24)).astype(int)

    return by_position(seed, purpose, draw)


def mean_length(length: int | dict[str, Any]) -> float:
    if isinstance(length, int):
        return length
    return float(length.get("mean") or (length["min"] + length["max"]) / 2)
