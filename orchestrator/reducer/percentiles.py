"""Exact percentiles, by numpy's linear rule, of samples and of counted microseconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from workers.orders import Json

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99_9": 99.9, "max": 100}
_DENSE_US = 1 << 20


def _none() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class Histogram:
    """How often each whole microsecond occurred. Histograms merge with no loss.

    Like an array of samples, it has a length, and gives its mean and percentiles in milliseconds.
    """

    values_us: Ints = field(default_factory=_none)
    counts: Ints = field(default_factory=_none)

    @staticmethod
    def of(samples_ns: Ints) -> "Histogram":
        samples_us = (samples_ns + 500) // 1000
        dense = samples_us < _DENSE_US  # counted directly, since sorting them all is far slower
        counts = np.bincount(samples_us[dense])
        values = np.flatnonzero(counts)
        rare, rare_counts = np.unique(samples_us[~dense], return_counts=True)
        return Histogram(
            np.concatenate([values, rare]), np.concatenate([counts[values], rare_counts])
        )

    def plus(self, other: "Histogram", times: int = 1) -> "Histogram":
        both_us = np.concatenate([self.values_us, other.values_us])
        values, places = np.unique(both_us, return_inverse=True)
        weights = np.concatenate([self.counts, times * other.counts])
        counts = np.bincount(places, weights).astype(np.int64)
        return Histogram(values[counts > 0], counts[counts > 0])

    def __len__(self) -> int:
        return int(self.counts.sum())

    def mean(self) -> float:
        return float(np.average(self.values_us, weights=self.counts)) / 1000

    def percentiles(self, percents: Sequence[float] | Floats) -> Floats:
        ranks = np.asarray(percents) / 100 * (len(self) - 1)
        passed = self.counts.cumsum()
        below, above = (
            self.values_us[np.searchsorted(passed, rounded(ranks), side="right")]
            for rounded in (np.floor, np.ceil)
        )
        return np.asarray((below + (above - below) * (ranks % 1)) / 1000)


def percentiles(samples: Floats | Histogram, percents: Sequence[float] | Floats) -> Floats:
    if isinstance(samples, Histogram):
        return samples.percentiles(percents)
    return np.asarray(np.percentile(samples, percents))


def distribution(samples: Floats | Histogram) -> Json:
    """The count, mean and percentiles of milliseconds. With no samples they are null, not 0."""
    if not isinstance(samples, Histogram):
        samples = samples[~np.isnan(samples)]
    names = ["mean", *PERCENTILES]
    if not len(samples):
        return {"count": 0, **dict.fromkeys(names)}
    figures = [samples.mean(), *percentiles(samples, list(PERCENTILES.values()))]
    rounded = [round(float(figure), 6) for figure in figures]
    return {"count": len(samples), **dict(zip(names, rounded, strict=True))}
