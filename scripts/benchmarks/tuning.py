"""Tunings in virtual time, of generated engines whose best settings are known."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import count, repeat

import numpy as np

from scripts.benchmarks.options import Options
from tests.support.tunable import Tunable, tuned, twins_told_apart

_ENGINES, _PAIRS = {"concurrency": 20, "rate": 10}, 5  # a search takes three times as long


def _with_two_settings(seed: int, over: str) -> Tunable:
    """Finding the best of the whole grid takes 20 s."""
    engine = Tunable(seed, over)
    grid = {flag: [value] for flag, value in zip(engine.grid, engine.start, strict=True)}
    engine.grid = grid | {"max-batch": [*grid["max-batch"], engine.grid["max-batch"][-1]]}
    return engine


def _engine(draw: Callable[[int, str], Tunable], number: int, over: str) -> Tunable:
    """The first of its seeds for which few settings are near the best, and the start is none of them."""
    drawn = (draw(number + 1000 * attempt, over) for attempt in count())
    return next(
        e for e in drawn if 0 < len(e.leaders) <= 0.05 * e.size and e.start not in e.leaders
    )


def _trials(draw: Callable[[int, str], Tunable], number: int, over: str, seeds: int) -> list[tuple]:
    engine, rows = _engine(draw, number, over), []
    for seed in range(seeds):
        winner, gain, settings, points = tuned(engine, seed)
        share = engine.truth(winner) / engine.truth(engine.leaders[0]) if winner else 0
        held = error = width = np.nan
        if gain:
            truth = engine.goodput(winner) / engine.goodput(engine.start) - 1
            held, error = gain.low <= truth <= gain.high, (1 + gain.gain) / (1 + truth) - 1
            width = (gain.high - gain.low) / 2 / (1 + gain.gain)
        rows.append((share, held, error, width, settings, points))
    print(f"  engine {number}: {len(engine.leaders)} near the best;", np.round(rows, 3).tolist())
    return rows


def tuning(options: Options) -> None:
    """Tunings of generated engines from --first-seed on: --only concurrency, or rate."""
    engines, draw = options.size(
        (_ENGINES, Tunable), quick=({"concurrency": 1}, _with_two_settings)
    )
    for over in options.only.split(",") if options.only else engines:
        numbers = range(options.first_seed, options.first_seed + engines.get(over, 1))
        with ProcessPoolExecutor(2) as pool:
            results = pool.map(
                _trials, repeat(draw), numbers, repeat(over), repeat(options.repeats)
            )
            share, held, error, width, settings, points = np.vstack(list(results)).T
        print(
            f"Over {over}, {len(share)} tunings: {np.mean(share >= 0.95):.0%} within 5% of the best "
            f"(median {np.median(share):.1%}, least {share.min():.1%}); {np.nanmean(held):.0%} of "
            f"{np.isfinite(held).sum()} intervals hold the gain, with a median half-width of "
            f"{np.nanmedian(width):.1%} and a mean error of {np.nanmean(error):+.1%}; "
            f"{settings.max():.0f} settings at most, in {np.median(points):.0f} points."
        )


def identical(options: Options) -> None:
    """Sweeps with repeats of variants that are the same, on the engines of `tuning`."""
    engines, pairs = options.size((_ENGINES["concurrency"], _PAIRS), quick=(1, 1))
    cases = [
        (Tunable(options.first_seed + number, "concurrency"), seed, 2 + seed % 3, 2 + seed // 3 % 3)
        for number in range(engines)
        for seed in range(number * pairs, (number + 1) * pairs)
    ]
    with ProcessPoolExecutor(2) as pool:
        found = pool.map(twins_told_apart, *zip(*cases, strict=True))
        apart = [each for each in found if each is not None]
    print(
        f"Identical variants were told apart in {sum(apart)} of {len(apart)} sweeps that compared them."
    )
