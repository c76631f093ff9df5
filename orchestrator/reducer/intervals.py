"""Confidence intervals for latencies that queue, and so are not independent.

A slow request makes the next one slow, so a run holds far less evidence than its count suggests.
We cut the run into ten sections of time, which are nearly independent if they are long enough, and
take a t interval from the spread of their figures ("sectioning"). Whether they are long enough we
judge from the correlation time: the number of neighbouring samples that are worth one independent
sample. When the tail beyond a percentile holds too few of those, no method helps, and we give none.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from orchestrator.reducer.percentiles import Floats

SECTIONS = 10
_Z = 1.96
_LEAST_IN_TAIL = 10  # independent samples beyond a percentile
_CAUTION, _MARGINAL_WIDENING = 3, 8  # set by simulating M/M/1 queues
_SPREADS, _PEAK_DEVIATIONS = 6, (2.0, 4.0)  # likewise
_GROWTH_T, _LEAST_GROWTH, _LEAST_SLOPE = 6, 0.2, 0.003

Interval = tuple[float, float]


@cache
def t_value(freedom: int, confidence: float = 0.975) -> float:
    """A quantile of Student's t. For t = sqrt(f) tan(a), the angle's density is cos(a) ** (f - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.append(0, (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum())
    return math.sqrt(freedom) * math.tan(np.interp(2 * confidence - 1, mass / mass[-1], edges))


def in_order(times_s: Floats, values: Floats) -> Floats:
    return values[np.argsort(times_s, kind="stable")]


def correlation_time(ordered: Floats) -> float:
    """The sum of the autocorrelations of the ranks, up to where they first vanish."""
    if len(ordered) < 2 or ordered.min() == ordered.max():
        return 1.0
    _, kinds, counts = np.unique(ordered, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts)[kinds].astype(float)
    size = 1 << (2 * len(ranks)).bit_length()
    covariances = np.fft.irfft(np.abs(np.fft.rfft(ranks - ranks.mean(), size)) ** 2)[: len(ranks)]
    correlations = covariances / covariances[0]
    return max(1.0, float(2 * correlations[: np.argmax(correlations <= 0)].sum() - 1))


def _cautious(correlated: float) -> float:
    """A run that missed the longest bursts looks both quicker and less correlated than it is."""
    return 1 + _CAUTION * (correlated - 1)


def percentile_interval(ordered: Floats, percent: float, correlated: float) -> Interval | None:
    """The 95% interval, or None if the run is too short for one."""
    if len(ordered) < (needed := samples_needed(percent, correlated)):
        return None
    whole = float(np.percentile(ordered, percent))
    sections = np.array(
        [np.percentile(part, percent) for part in np.array_split(ordered, SECTIONS)]
    )
    # Ten sections may agree by luck, so the interval also spans what the ranks alone allow.
    # A run that is barely long enough may seem so by luck too, and gets a wider one.
    worth = len(ordered) / correlated / (1 + _MARGINAL_WIDENING * needed / len(ordered))
    low, high = np.quantile(ordered, _wilson(percent / 100, worth))
    if sections.min() > 0:
        factor = math.exp(_half_width(np.log(sections), math.log(whole)))  # latencies are skewed
        low, high = min(low, whole / factor), max(high, whole * factor)
    return float(low), float(high)


def samples_needed(percent: float, correlated: float) -> int:
    return math.ceil(_LEAST_IN_TAIL * _cautious(correlated) / (1 - percent / 100))


def attainment_interval(good: NDArray[np.bool_], strain: Floats) -> Interval:
    """The 95% interval for the share of good requests, given in order of time.

    `strain` is each request's latency as a share of its limit. Misses come in bursts, so a short run
    can see none by luck; we therefore count only independent samples. That matters less the further
    the run stayed from the limit, and with room enough every request counts.
    """
    share, finite = float(good.mean()), strain[np.isfinite(strain)]
    correlated, near = correlation_time(finite), 1 - _headroom(finite)
    low = _wilson(share, len(good) / _cautious(correlated) ** near)[0]
    high = _wilson(share, len(good) / correlated**near)[1]
    if len(good) >= SECTIONS:
        sections = np.array([part.mean() for part in np.array_split(good, SECTIONS)])
        half = _half_width(sections, share)
        low, high = max(0, min(low, share - half)), min(1, max(high, share + half))
    return low, high


def _headroom(strain: Floats) -> float:
    """From 0, if a burst could well have reached the limit, to 1, if that is out of the question."""
    if len(strain) < SECTIONS or strain.min() <= 0:
        return 0
    typical, slow = np.percentile(strain, [50, 98])
    if 1 - slow > _SPREADS * (slow - typical):
        return 1
    peaks = np.log([part.max() for part in np.array_split(strain, SECTIONS)])
    deviations = -peaks.mean() / max(peaks.std(ddof=1), 1e-9)
    return float(np.interp(deviations, _PEAK_DEVIATIONS, [0, 1]))


def requests_to_show(attainment: float) -> float:
    """How many independent requests, all good, it takes to show an attainment."""
    return math.inf if attainment >= 1 else math.ceil(_Z**2 * attainment / (1 - attainment))


def growth_ms_per_s(times_s: Floats, delays_ms: Floats) -> float | None:
    """How fast a delay grows, if it rises steadily to the end of the run. A start-up rise does not."""
    if len(times_s) < 2 * SECTIONS:
        return None
    at_s, medians = (
        np.array([np.median(part) for part in np.array_split(in_order(times_s, series), SECTIONS)])
        for series in (times_s, delays_ms)
    )
    if at_s[-1] <= at_s[SECTIONS // 2]:
        return None
    slope, level = np.polyfit(at_s, medians, 1)
    scatter = np.sqrt(((medians - level - slope * at_s) ** 2).sum() / (SECTIONS - 2))
    late_slope = np.polyfit(at_s[SECTIONS // 2 :], medians[SECTIONS // 2 :], 1)[0]
    significant = slope * at_s.std() * math.sqrt(SECTIONS) > _GROWTH_T * scatter
    matters = slope > _LEAST_SLOPE * 1000 and medians[-1] > (1 + _LEAST_GROWTH) * medians[0]
    return float(slope) if significant and matters and late_slope > slope / 2 else None


def _half_width(sections: Floats, whole: float) -> float:
    spread = math.sqrt(((sections - whole) ** 2).sum() / (len(sections) - 1))
    return t_value(len(sections) - 1) * spread / math.sqrt(len(sections))


def _wilson(share: float, count: float) -> Interval:
    centre = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - half) / scale), min(1.0, (centre + half) / scale)
