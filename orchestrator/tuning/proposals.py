"""Which setting a tuning should try next, from the results so far. It runs nothing.

Three Gaussian processes learn from the settings that were tried: whether the server starts, how many
requests it serves, and by what margin it meets the SLO. They are kept apart because the best setting
tends to lie at the edge of one that fails, and a single score would have a cliff just there. The next
setting has the greatest expected improvement, times its chances of starting and of meeting the SLO,
for the time that it takes.

Each flag mostly acts by itself, so most of the kernel is a sum over the flags. A few points cannot
fit its constants, which were set on the engines of tests/support/tunable.py from seed 100 on.
Numbers count by their rank within an axis, so [8, 16, 64] are evenly spaced. Other values are all
equally unlike each other.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from orchestrator.columns.percentiles import Floats
from orchestrator.study.grid import Grid, Place

_SPREAD_OUT = 5  # settings are far apart, until this many have started
_NOISE, _LEAST_VARIANCE = 0.03, 0.3  # as shares of the variance of the results


class Observation(NamedTuple):
    requests_per_s: float
    margin: float  # above 0 if it met the SLO


class _Kernel(NamedTuple):
    additive_share: float
    flag_length: float  # over which one flag's own effect changes; an axis is 1 long
    joint_length: float


_OF_FIGURES, _OF_STARTS = _Kernel(0.8, 0.35, 0.6), _Kernel(0.5, 1, 0.7)
_STARTS_PRIOR = 0.3  # between -1 for a setting that fails, and 1


def is_ordered(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


class Proposer:
    def __init__(self, grid: Grid, seed: int) -> None:
        self._places = list(grid.places())
        self._rows = {place: row for row, place in enumerate(self._places)}
        columns = zip(grid.axes.values(), np.array(self._places).T, strict=True)
        blocks = [_features(values)[column] for values, column in columns]
        self._features = np.hstack(blocks)
        self._axes = np.repeat(range(len(blocks)), [block.shape[1] for block in blocks])
        self._tie_breakers = np.random.default_rng(seed).uniform(1, 1.05, len(self._places))

    def next(
        self,
        results: Mapping[Place, Observation | None],
        tried: Collection[Place],
        cost: Callable[[Place], float],
    ) -> Place | None:
        """A result is None for a setting that served nothing. Returns None if all were tried."""
        known = {self._rows[place]: got for place, got in results.items() if place in self._rows}
        served = {row: got for row, got in known.items() if got}
        few = len(served) < _SPREAD_OUT
        worth = self._remoteness(list(known)) if few else self._improvement(served)
        if len(served) < len(known):
            starts = np.array([1 if got else -1 for got in known.values()]) - _STARTS_PRIOR
            mean, spread = self._posterior(_OF_STARTS, list(known), starts, scaled=False)
            worth *= special.ndtr(2 * (mean + _STARTS_PRIOR) / spread)
        worth = (worth + 1e-14) * self._tie_breakers / list(map(cost, self._places))
        worth[[self._rows[place] for place in tried if place in self._rows]] = 0
        return self._places[int(worth.argmax())] if worth.any() else None

    def _remoteness(self, rows: list[int]) -> Floats:
        """From the settings that were tried, but not so far as the corners, which often fail."""
        features = self._features
        apart = [np.linalg.norm(features - features[row], axis=1) for row in rows]
        from_middle = np.linalg.norm(features - features.mean(axis=0), axis=1)
        return np.asarray((np.min(apart, axis=0) if rows else 1) * np.exp(-from_middle))

    def _improvement(self, served: dict[int, Observation]) -> Floats:
        rows, (rates, margins) = list(served), np.array(list(served.values())).T
        mean, spread = self._posterior(_OF_FIGURES, rows, rates / rates.max())
        z = (mean - max(mean[rows][margins > 0], default=mean[rows].min())) / spread
        gain = spread * (z * special.ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))
        margin, doubt = self._posterior(_OF_FIGURES, rows, margins)
        return np.asarray(gain * special.ndtr(margin / doubt) ** 0.75)

    def _posterior(
        self, shape: _Kernel, rows: list[int], values: Floats, *, scaled: bool = True
    ) -> tuple[Floats, Floats]:
        """The mean and the standard deviation at every setting."""
        # It takes a second to import, which no other command should pay.
        from sklearn.gaussian_process import GaussianProcessRegressor
        from sklearn.gaussian_process.kernels import Matern

        axes = set(self._axes)
        kernel = (1 - shape.additive_share) * Matern(shape.joint_length, nu=2.5)
        for axis in axes:
            lengths = np.where(self._axes == axis, shape.flag_length, 1e9)
            kernel += shape.additive_share / len(axes) * Matern(lengths, nu=2.5)
        middle, scale = (values.mean(), values.std() + 1e-3) if scaled else (0, 1)
        model = GaussianProcessRegressor(kernel, alpha=_NOISE, optimizer=None)
        model.fit(self._features[rows], standard := (values - middle) / scale)
        mean, spread = model.predict(self._features, return_std=True)
        variance = max(_LEAST_VARIANCE, standard @ model.alpha_ / len(rows)) if scaled else 1
        return middle + scale * mean, scale * np.sqrt(variance) * spread.clip(1e-5)


def _features(values: list[Any]) -> Floats:
    """A row for each value."""
    if is_ordered(values) or len(values) <= 2:
        ranks = np.argsort(np.argsort(values)) if is_ordered(values) else np.arange(len(values))
        return np.asarray(ranks[:, None] / max(1, len(values) - 1))
    return np.asarray(np.eye(len(values)) / 2**0.5)
