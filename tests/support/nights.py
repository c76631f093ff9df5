"""Simulated histories for the gate. Every measure strays on its own, which gives chance most tries."""

import numpy as np

from orchestrator.gate.compare import compare, compare_each
from orchestrator.gate.levels import Rules
from orchestrator.gate.measures import Measure
from orchestrator.gate.outcomes import Outcome, Sample

NOISE = 0.03
# Each measure's key, its error within a run, and whether it is a chief one.
_RUN = [
    (f"{metric}.{percentile}", error, percentile == "p50" and metric != "e2e_from_due")
    for metric in ("ttft_from_due", "tpot", "e2e_from_due")
    for percentile, error in (("p50", 0.01), ("p90", 0.015), ("p99", 0.025))
]
_SEARCH = [("estimate", 0.02, True), ("capacity", 0.03, False)]
KINDS = {"run": ([""], _RUN), "sweep": (["8", "32", "128"], _RUN), "search": ([""], _SEARCH)}
PASTS = {
    "one night": [1],
    "two nights": [1, 1],
    "three nights": [1] * 3,
    "twenty nights": [1] * 20,
    "a bad night": [1] * 5 + [3, 1],
    "a bad last night": [1] * 5 + [3],
    "a bad first night": [3, 1],
    "three bad nights": [1] * 5 + [1.2] * 3 + [1],
    "a lucky night": [1] * 5 + [0.7, 1],
    "a step for the worse": [1] * 5 + [1.2] * 4,
    "a step for the better": [1] * 5 + [0.8] * 2,
    "a gain of 8%": [1] * 7 + [0.92] * 2,
}
# A night's strays for each point and measure, with a standard deviation of 1.
SHAPES = {
    "normal": lambda rng, size: rng.normal(size=size),
    "shared": lambda rng, size: np.full(size, rng.normal()),
    "heavy-tailed": lambda rng, size: rng.standard_t(4, size) / np.sqrt(2),
}


def history(kind, slowdowns, seed, noise=NOISE, shape="normal"):
    """The slowdowns hit only the first chief measure of the first point."""
    rng, (points, keys) = np.random.default_rng(seed), KINDS[kind]

    def night(slowdown):
        strays = noise * SHAPES[shape](rng, (len(points), len(keys)))
        return {
            point: sample(np.exp(each), slowdown if point == points[0] else 1)
            for point, each in zip(points, strays, strict=True)
        }

    def sample(factors, slowdown):
        factors[0] *= slowdown
        higher = kind == "search"
        measures = {
            key: Measure(key, 100 / factor if higher else 100 * factor, error, higher, chief=chief)
            for (key, error, chief), factor in zip(keys, factors.tolist(), strict=True)
        }
        return [Sample(measures)]

    return [Outcome(None, kind, at, {}, night(slowdown)) for at, slowdown in enumerate(slowdowns)]


def calm_codes(kind, seeds, nights=30, noise=NOISE, shape="normal"):
    """The exit codes of unchanged servers: a row for each history, from its second night."""
    histories = (history(kind, [1] * nights, seed, noise, shape) for seed in seeds)
    return np.array([[n.exit_code for n in compare_each(each, Rules())[1:]] for each in histories])


def false_alarms(kind, seeds, nights=30, noise=NOISE, shape="normal"):
    """For each night after the first, the share of histories in which it does not pass."""
    return np.mean(calm_codes(kind, seeds, nights, noise, shape) != 0, axis=0)


def _flags_the_slowdown(comparison):
    return comparison.exit_code == 3 and comparison.differences[0].verdict == "worse"


def step_caught(kind, past, seeds, noise=NOISE):
    """The step is from the last level that held."""
    slowdowns = [*past, 1.2 * (past[-1] if past[-1] < 3 else 1)]
    histories = (history(kind, slowdowns, seed, noise) for seed in seeds)
    return np.mean([_flags_the_slowdown(compare(each[:-1], each[-1])) for each in histories])


def creep_caught(kind, calm, seeds):
    """Seven nights of 3% come to 23%."""
    slowdowns = [1] * calm + [1.03**night for night in range(1, 8)]
    judged = (compare_each(history(kind, slowdowns, seed), Rules()) for seed in seeds)
    return np.mean([any(map(_flags_the_slowdown, each[calm:])) for each in judged])
