"""Says whether a server fell behind its load, and what rate it did sustain.

Latencies cannot tell: the worse the overload, the fewer requests finish to give one. So we follow
the newest request that has been served. Were the server keeping up, it would have reached every
request offered longer ago than its quickest wait. Those between the two are its queue, whatever
the spread of lengths and however bursty the arrivals. The queue of a server that keeps up wanders
like the square root of the requests so far; under overload it grows in proportion to them.

A server may also keep its queue short by refusing requests. That is overload if it goes on, beside
requests that succeed. Both tests need only running counts, so they serve while a run goes too.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from orchestrator.columns.percentiles import Floats, Samples, percentile
from orchestrator.judge.intervals import SECTIONS
from orchestrator.scenario.schema import Load

LEAST_QUEUE, _DEVIATIONS, _LEAST_DISPERSION = 5, 1.4, 0.5
_LEAST_REFUSED, _LEAST_REFUSED_SHARE = 5, 0.03
_FILLING = 4  # as a batch fills, end-to-end times rise for this many times a request's length
_GROWTH_T, _LEAST_GROWTH, _LEAST_SLOPE = 6, 0.2, 0.003
_SLIGHTEST_OVERLOAD, _SLIGHT_OVERLOAD = 0.008, 0.03  # shares of the offered requests that pile up
_EXPLAINED, _MARGIN = 0.35, 2.5
_SHORTEST_FREEZE_S, _TIMES_USUAL = 2, 2
FEWEST_FROZEN = 4  # open requests; fewer may all be slow by chance
MOST_FREEZES = 3  # after which such silences count as this server's way of working


@dataclass(frozen=True)
class Counts:
    """A run so far, at a series of times. All are seconds from its start, or running totals."""

    dispersion: float  # of the arrivals by plan: their variance over their mean, 1 for Poisson's
    at_s: Floats
    offered: Floats
    ok: Floats
    refused: Floats
    waiting: Floats  # offered, and with no first token or ending yet
    unended: Floats
    newest_answered_s: Floats  # when it was offered; NaN until there is one
    newest_finished_s: Floats


@dataclass(frozen=True)
class Rise:
    ms_per_s: float
    first_ms: float
    last_ms: float


def planned_dispersion(load: Load) -> float:
    return 0 if load.arrivals == "constant" else 1 / (load.burstiness or 1)


def queue_growth(
    counts: Counts, since_s: float, until_s: float, caution: float = 1
) -> float | None:
    """The queue gained for each request served, if it grew through this span of the load."""
    for backlog, newest_s, lengths in (
        (counts.waiting, counts.newest_answered_s, 0),
        (counts.unended, counts.newest_finished_s, _FILLING),
    ):
        if np.isnan(newest_s).all():
            continue
        quickest_s = float(np.nanmin(counts.at_s - newest_s))
        reached = np.interp(np.nan_to_num(newest_s), counts.at_s, counts.offered)
        expected = np.interp(counts.at_s - quickest_s, counts.at_s, counts.offered)
        inside = ~np.isnan(newest_s) & (counts.at_s >= since_s + quickest_s)
        inside &= counts.at_s <= counts.at_s[counts.at_s[:-1].searchsorted(until_s + quickest_s)]
        if not inside.any() or until_s - since_s < lengths * quickest_s:
            continue
        queue = np.minimum(expected - reached, backlog)[inside]
        overtaken = (backlog - (counts.offered - reached))[inside][-1]
        if overtaken > queue[-1]:  # newer requests overtook most of these: slow, not queued
            continue
        before = float(np.interp(since_s, counts.at_s, counts.offered)) if since_s else 0
        gained, offered = queue[-1] - (queue[0] if since_s else 0), expected[inside][-1] - before
        chance = _DEVIATIONS * math.sqrt(_dispersion(counts, since_s, until_s) * max(0, offered))
        swamped = gained > max(2 * LEAST_QUEUE, caution * chance, 0.7 * offered)
        if swamped or (gained > caution * max(caution * LEAST_QUEUE, chance) and _rising(queue)):
            return float(gained / max(1, offered - gained))
    return None


def is_within_chance(gained: float, variance: float) -> bool:
    return gained < _DEVIATIONS * math.sqrt(variance)


def keeps_refusing(counts: Counts, since_s: float, until_s: float, caution: float = 1) -> bool:
    """Whether requests were refused throughout the later half of a span, as others succeeded."""
    edges_s = np.linspace((since_s + until_s) / 2, until_s, 5)
    refused, ok = (np.diff(np.interp(edges_s, counts.at_s, c)) for c in (counts.refused, counts.ok))
    least = max(_LEAST_REFUSED, _LEAST_REFUSED_SHARE * (refused + ok).sum())
    enough = refused.sum() >= caution * least
    mostly = (refused > ok).all() and ok.any()
    return bool(enough and (mostly or ((refused >= 1) & (ok > 0)).sum() >= 3))


def sustained_per_s(counts: Counts, since_s: float, until_s: float) -> float | None:
    """How fast requests finished. Batches finish in waves, so it is measured between waves."""
    gains = np.diff(counts.ok, prepend=0)
    rose = (gains > 0) & (counts.at_s >= since_s) & (counts.at_s <= until_s)
    after_s, gains = counts.at_s[rose] - since_s, gains[rose]
    if not len(gains):
        return None
    if len(gains) < 2 or after_s[-1] < 1.5 * after_s[0]:  # one wave
        return float(gains.sum() / max(after_s[-1], 1e-9))
    settled = len(gains) // 4 if after_s[-1] > 8 * after_s[0] else 0
    finished = gains.cumsum() - gains / 2
    weights = np.sqrt(gains[settled:])
    return float(np.polyfit(after_s[settled:], finished[settled:], 1, w=weights)[0])


def is_freeze(silent_s: float, usual_s: float) -> bool:
    """Whether a time with no output at all is far longer than this server's usual ones."""
    return bool(silent_s > max(_SHORTEST_FREEZE_S, _TIMES_USUAL * usual_s))


def below_offered(finished_per_s: float, offered_per_s: float, growth: float) -> float:
    """Chance can put the estimate of a slight overload's rate too high; its queue's growth cannot."""
    return finished_per_s if finished_per_s < offered_per_s else offered_per_s / (1 + growth)


def delay_rise(times_s: Samples, delays_ms: Samples, percent: float) -> Rise | None:
    """How a delay grows, if it rises steadily to the end of the run. A start-up rise does not.

    It sees a slight overload sooner than `queue_growth`, but needs every request's delay.
    """
    if len(times_s) < 2 * SECTIONS:
        return None
    spans = list(pairwise(times_s.bounds(SECTIONS)))
    at_s = np.array([percentile(times_s.between(*span), 50) for span in spans])
    levels = np.array([percentile(delays_ms.between(*span), percent) for span in spans])
    if at_s[-1] <= at_s[SECTIONS // 2]:
        return None
    slope, start = np.polyfit(at_s, levels, 1)
    scatter = np.sqrt(((levels - start - slope * at_s) ** 2).sum() / (SECTIONS - 2))
    late_slope = np.polyfit(at_s[SECTIONS // 2 :], levels[SECTIONS // 2 :], 1)[0]
    significant = slope * at_s.std() * math.sqrt(SECTIONS) > _GROWTH_T * scatter
    matters = slope > _LEAST_SLOPE * 1000 and levels[-1] > (1 + _LEAST_GROWTH) * levels[0]
    if not (significant and matters and late_slope > slope / 2):
        return None
    return Rise(float(slope), float(levels[0]), float(levels[-1]))


def is_queue(counts: Counts, delays_ms: Floats) -> bool:
    """Whether a rising delay is a queue, and not a server that gets slower whatever its load.

    Either way more and more requests are open. But arrivals also make their number swing about that
    trend, and only a queue's delays swing with it. So the swings show how much of the rise the open
    requests explain. Where they cannot, as with evenly spaced arrivals, all but the slightest
    shortfall counts as a queue. `delays_ms` is the mean of those offered just after each moment.
    """
    known = ~np.isnan(delays_ms) & (counts.ok > 0)  # until the first ends, open requests only rise
    if known.sum() < 2 * SECTIONS:
        return True
    at_s, offered, unended = counts.at_s[known], counts.offered[known], counts.unended[known]

    def slope(values: Floats) -> float:
        return float(np.polyfit(at_s, values, 1)[0])

    def swings(values: Floats) -> Floats:
        return np.asarray(values - np.polynomial.Polynomial.fit(at_s, values, 3)(at_s))

    more = swings(unended)
    longer_ms = swings(delays_ms[known])
    shortfall = slope(unended) / slope(offered)
    if swings(offered).std() > 1 and more.std() > 0.1 and (rise := slope(delays_ms[known])) > 0:
        ms_each = more @ longer_ms / (more @ more)
        error_ms = _MARGIN * (longer_ms - ms_each * more).std() / np.linalg.norm(more)
        explained, margin = np.abs(np.array([ms_each, error_ms]) * slope(unended) / rise)
        # The more requests pile up, the plainer the evidence for a mere drift must be.
        most = _EXPLAINED * min(1, _SLIGHT_OVERLOAD / max(shortfall, 1e-9))
        if abs(explained - most) > margin:
            return bool(explained > most)
    return shortfall > _SLIGHTEST_OVERLOAD


def _rising(queue: Floats) -> bool:
    if len(queue) < 3:
        return False
    early, middle, late = (part.mean() for part in np.array_split(queue, 3))
    return bool(late > middle > 0 and late > 1.5 * early and queue[-1] > 0.7 * queue.max())


def _dispersion(counts: Counts, since_s: float, until_s: float) -> float:
    """How bursty the arrivals are: as planned, or as measured if that is more, as in a trace."""
    edges_s = np.linspace(since_s, until_s, 4 * SECTIONS + 1)
    arrivals = np.diff(np.interp(edges_s, counts.at_s, counts.offered))
    variance = (np.diff(arrivals) ** 2).mean() / 2  # between neighbours, so a ramp adds nothing
    return max(_LEAST_DISPERSION, counts.dispersion, float(variance / max(arrivals.mean(), 1e-9)))
