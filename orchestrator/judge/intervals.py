"""Confidence intervals for latencies that queue, and so are not independent.

A percentile and an attainment ask the same thing from two sides: what share of requests lies beyond
some latency? For independent requests the binomial distribution answers that. But a slow request
makes the next one slow, so slow requests come in bursts, and a run holds as much evidence as its
count divided by the size of a burst. We measure that size as the factor by which correlation
inflates the variance of the share, at the level asked about and at lower ones that the run crossed
more often. A run that saw few bursts underrates them, so it gets a further margin.

Beyond the run's slowest requests we take the tail to fall exponentially, as a stable queue's does.
No interval can know of a queue that never formed while the run lasted.
"""

import math

import numpy as np
from scipy import special

from orchestrator.columns.percentiles import Samples, percentile, percentiles
from orchestrator.store.summary import Interval

SECTIONS = 10
_ERROR = 0.05
_FLAT = 0.005  # latencies within this share of each other are the same, whatever their order
_LEAST_BURSTS, _LEAST_SAMPLES = 2, 3  # an interval needs this many beyond its percentile
_CAUTION, _CAUTION_FOR_FEW = 1.25, 4  # set by simulating the servers in tests/support/queues.py
_BY_CHANCE = 1.9  # the inflation that ten sections of independent requests show one time in 20
_WIDE_MARGIN = 0.5  # if every latency is under this share of its limit, bursts do not matter
_MOST_POINTS = 1 << 16


def t_value(freedom: int, confidence: float = 0.975) -> float:
    return float(special.stdtrit(freedom, confidence))


def burst_size(ordered: Samples, percent: float) -> float:
    """How many neighbouring requests are worth one independent one, for this percentile."""
    levels = percentiles(ordered, sorted({min(percent, 50), min(percent, 90), percent}))
    return max(_inflation(ordered, level * (1 + _FLAT)) for level in levels)


def miss_burst_size(ratios: Samples) -> float:
    """The same for misses. The slowest twentieth stand in for them, since they may be few."""
    finite = ratios.mapped(lambda part: part.clip(max=2))
    slow = percentile(finite, 95) * (1 + _FLAT) if finite else 1
    return max(_inflation(finite, 1), _inflation(finite, min(1, slow)))


def samples_needed(percent: float, burst: float) -> int:
    return math.ceil(round(max(_LEAST_SAMPLES, _LEAST_BURSTS * burst) / (1 - percent / 100), 6))


def percentile_interval(ordered: Samples, percent: float, burst: float) -> Interval:
    """The 95% interval, for a run that has `samples_needed`."""
    count, share = len(ordered), percent / 100
    shares = _binomial(share, _worth(count, burst, 1 - share))
    low, middle, high = percentiles(ordered, [100 * shares[0], percent, 100 * shares[1]])
    if shares[1] > (seen := 1 - max(2, burst / 2) / count):
        beyond = math.log((1 - seen) / (1 - shares[1]))
        scale = _tail(ordered, min(share, 0.9))[1]
        high = max(high, percentile(ordered, 100 * max(0, seen)) + scale * beyond)
    return float(min(low, middle * (1 - _FLAT))), float(max(high, middle * (1 + _FLAT)))


def attainment_interval(ratios: Samples, sample_worth: float | None = None) -> Interval:
    """The 95% interval for the share of good requests.

    `ratios` is each request's latency as a share of its limit, in order of time, and infinite for
    one that failed. If only a sample of the answers was checked, it is no narrower than that allows.
    """
    low, high = _interval_by_bursts(ratios)
    if sample_worth is None:
        return low, high
    share = 1 - int(ratios.above(1, np.array([len(ratios)]))[0]) / len(ratios)
    least, most = _binomial(share, sample_worth)
    return min(low, least), max(high, most)


def _interval_by_bursts(ratios: Samples) -> Interval:
    """A run may have seen no burst of misses by luck, but the further it stayed from the limit, the
    less a burst could do. Far enough from it, every request counts.
    """
    within = ratios.mapped(lambda part: part[part <= 1])
    count, share, seen = len(ratios), len(within) / len(ratios), _inflation(ratios, 1)
    low, high = _binomial(share, _worth(count, seen, max(0.1, 1 - share)))
    if len(within) < 2 * SECTIONS or percentile(within, 100) <= _WIDE_MARGIN:
        return low, high
    finite = ratios.mapped(lambda part: part.clip(max=2))
    burst = max(seen, burst_size(finite, min(90, 100 * share)))
    by_bursts, high = _binomial(share, _worth(count, burst, max(0.1, 1 - share)))
    if share < 0.98:  # too much of the tail is past the limit for the rest to show its shape
        return by_bursts, high
    unseen = min(_share_beyond_limit(within, level, burst) for level in (0.9, 0.98))
    return max(by_bursts, min(low, share - unseen)), high


def plainly_below(share: float, count: float, target: float) -> bool:
    """Whether this run missed a target by more than a few stray requests, in whatever order."""
    return _binomial(share, count)[1] < target


def requests_to_show(attainment: float) -> float:
    """How many independent requests, all good, it takes to show an attainment."""
    return math.inf if attainment >= 1 else math.ceil(math.log(_ERROR) / math.log(attainment))


def requests_to_settle(share: float, count: int, low: float, target: float) -> float:
    """About how many requests would show the target, if the run went on as it has."""
    if share <= target:
        return math.inf
    worth = 1.0
    while _binomial(share, worth)[0] < low:
        worth *= 1.05
    needed = worth
    while _binomial(share, needed)[0] < target:
        needed *= 1.05
    return max(requests_to_show(target), count * needed / min(worth, count), 1.1 * count)


def _share_beyond_limit(ratios: Samples, level: float, lower_burst: float) -> float:
    """An upper bound, from an exponential tail fitted to the few bursts that passed `level`."""
    threshold, scale = _tail(ratios, level)
    levels = percentiles(ratios, [90, 100 * level])
    own = max(_inflation(ratios, each * (1 + _FLAT)) for each in levels)
    burst = math.sqrt(own * max(own, lower_burst))
    bursts = 1 + len(ratios) * (1 - level) / burst
    scale = max(scale, _tail(ratios, 0.98)[1], 1e-9)
    scale *= bursts / special.gammaincinv(bursts, _ERROR / 2)
    return (1 - _binomial(level, len(ratios) / burst)[0]) * math.exp((threshold - 1) / scale)


def _tail(values: Samples, level: float) -> tuple[float, float]:
    """A quantile, and how far beyond it lie, on average, the values that pass it."""
    threshold = percentile(values, 100 * level)
    return threshold, values.mapped(lambda part: part[part >= threshold]).mean() - threshold


def _inflation(ordered: Samples, level: float) -> float:
    """The variance of the share above a level, over what independent requests would give.

    The sum of the autocorrelations finds short, strong bursts, and the spread among ten sections
    finds slow drift under much noise.
    """
    if (count := len(ordered)) < 2 * SECTIONS:
        return 1.0
    fine = np.r_[0 : count : math.ceil(count / _MOST_POINTS), count]
    coarse = ordered.bounds(SECTIONS)
    by_fine, by_coarse = np.split(ordered.above(level, np.append(fine, coarse)), [len(fine)])
    share = by_fine[-1] / count
    if not (variance := share * (1 - share)):
        return 1.0
    sums = np.diff(by_fine) - share * np.diff(fine)
    spectrum = np.abs(np.fft.rfft(sums, 1 << (2 * len(sums)).bit_length())) ** 2
    covariances = np.fft.irfft(spectrum)[: len(sums) // 2 * 2] / (count * variance)
    pairs = covariances.reshape(-1, 2).sum(axis=1)
    summed = 2 * pairs[: np.argmax(pairs <= 0)].sum() - covariances[0]
    spread = np.var(np.diff(by_coarse) / np.diff(coarse), ddof=1) * count / SECTIONS / variance
    return float(max(1, summed, spread if spread > _BY_CHANCE else 1))


def _worth(count: int, burst: float, tail: float) -> float:
    """How many independent requests a run is worth."""
    bursts = max(1, count * tail / burst)
    return count / (1 + (burst - 1) * (_CAUTION + _CAUTION_FOR_FEW / bursts))


def _binomial(share: float, count: float) -> Interval:
    """Clopper and Pearson's interval. With no miss it is one-sided."""
    good, bad = share * count, (1 - share) * count
    low = special.betaincinv(good, bad + 1, _ERROR / 2 if bad else _ERROR) if good else 0
    high = special.betaincinv(good + 1, bad, 1 - _ERROR / 2) if bad else 1
    return float(low), float(high)
