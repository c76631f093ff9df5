"""Estimates the highest load that meets an SLO, from all of a search's points together.

One point says little: misses come in bursts, so a minute at the true limit may have none, or five
times too many. But the share that miss rises smoothly with the load, and near the limit it is close
to a straight line on a probit scale, against the logarithm of the load. We weigh every such line,
from nearly flat to a cliff, by how well it explains all the points, and read off where they cross
the share that is allowed. No queueing model is assumed. There are five corrections:

- A point counts as its requests divided by the size of a burst, which the points near it measure.
- A point is placed at its actual rate of arrivals, not the requested one, which removes much noise.
- A point starts with no backlog, so one that is only a few bursts long counts as a little easier.
- A point far past the limit counts for little, since the line is straight only near it.
- Some requests may miss at any load, such as the longest prompts, so the line has a floor.

The answer is the lower of the line's and any in ceilings.py.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from orchestrator.columns.percentiles import Floats
from orchestrator.study.ceilings import Ceiling, by_rate_limit, by_throughput
from orchestrator.study.trials import Trial

# The constants were set on the servers of tests/support/servers.py, and on the first 40 drawn cases.
_SLOPES = np.geomspace(1, 2000, 23)  # at the limit, of the log-odds of a miss
_FLOORS, _FLOOR_PRIOR = np.array([0, 0.2, 0.5, 0.8]), np.array([0.88, 0.06, 0.04, 0.02])
_LIMITS = 160  # candidate limits, in each of three passes over a narrower range
_FAR = 3.5  # in log-odds; past it, a point says only that it was at least this far
_SETTLING = 3  # bursts at a point's start that are discounted, since the server is still filling
_NEAR = 0.15  # in the logarithm of the load


class _Shape(NamedTuple):
    slope: float  # the likeliest
    bend: float  # the line's error in log-odds, for each unit of log-odds away from the limit
    easier: float  # in the logarithm of the load, for a point that is as long as one burst


# Where lengths vary, misses come with rare long requests, so the line is flatter and less straight.
_ONE_LENGTH, _VARIED = _Shape(15, 0.17, 0), _Shape(10, 0.3, 0.12)


@dataclass(frozen=True)
class Fit:
    """The weight of each line, by its limit and its slope. Loads are logarithms here."""

    limits: Floats
    weights: Floats
    ceilings: tuple[Ceiling, ...] = ()

    def quantile(self, share: float) -> float:
        """The load that the true limit is under, with this probability."""
        weights, loads = self.weights.sum(axis=1), self.limits
        under = weights.cumsum() - weights / 2
        for ceiling, error in self.ceilings:
            more = np.union1d(loads, ceiling + error * np.linspace(-4, 4, _LIMITS))
            loads, under = more, np.interp(more, loads, under, 0, 1)
            under += (1 - under) * special.ndtr((loads - ceiling) / error)
        return math.exp(np.interp(share, under, loads))

    def load_at(self, odds: float) -> float:
        """The load at which misses are probably this many times as likely as at the limit."""
        loads = (self.limits[:, None] + math.log(odds) / _SLOPES).ravel()
        order = loads.argsort()
        return math.exp(loads[order][self.weights.ravel()[order].cumsum().searchsorted(0.5)])


def fit(trials: list[Trial], allowed: float) -> Fit:
    """`allowed` is the share of requests that may miss."""
    loads, quota = [trial.load for trial in trials], by_rate_limit(trials, allowed)
    ceilings = tuple(each for each in (by_throughput(trials), quota) if each)
    shape = _shape_of(trials)
    slope_prior = 1 / (1 + (np.log(_SLOPES / shape.slope) / 1.2) ** 2) ** 1.5
    if quota:
        # It explains the refusals above it, so they say nothing of the line.
        trials = [t for t in trials if t.limit != "errors" or t.load < quota.load] or trials
    low, high = math.log(min(loads) / 8), math.log(max(loads) * 4)
    bursts = [trial.burst for trial in trials]
    for _ in range(3):
        limits = np.linspace(low, high, _LIMITS)
        scores = np.log(slope_prior[:, None] * _FLOOR_PRIOR)
        for trial, burst in zip(trials, bursts, strict=True):
            scores = scores + _score(trial, burst, allowed, limits, shape)
        weights = np.exp(scores - scores.max()).sum(axis=2)
        found = Fit(limits, weights / weights.sum())
        step = limits[1] - limits[0]
        low = max(low, math.log(found.quantile(1e-4)) - step)
        high = min(high, math.log(found.quantile(1 - 1e-4)) + step)
        bursts = [_burst_near(trial, trials) for trial in trials]
    return Fit(found.limits, found.weights, ceilings)


def _shape_of(trials: list[Trial]) -> _Shape:
    lengths = [trial.tokens_each for trial in trials if trial.tokens_each]
    return _ONE_LENGTH if len(lengths) > 2 and max(lengths) < 1.005 * min(lengths) else _VARIED


def _burst_near(own: Trial, trials: list[Trial]) -> float:
    """The burst size averaged over nearby points, since one point sees too few bursts to tell."""
    whole = [trial for trial in trials if trial.counts] or trials
    apart = np.log([trial.load / own.load for trial in whole]) / _NEAR
    weights = np.array([trial.requests for trial in whole]) / (1 + apart**2) ** 2 + 1e-9
    return math.exp(np.average(np.log([trial.burst for trial in whole]), weights=weights))


def _score(trial: Trial, burst: float, allowed: float, limits: Floats, shape: _Shape) -> Floats:
    """The logarithm of how likely a point was, under each line."""
    floors = allowed * _FLOORS
    density = math.exp(-(special.ndtri(allowed) ** 2) / 2) / math.sqrt(math.tau)
    steepness = _SLOPES[:, None] * allowed * (1 - allowed) / density  # on the probit scale
    easier = shape.easier * math.sqrt(min(1, burst / max(1, trial.requests))) * trial.counts
    rise = (math.log(trial.sent) - easier - limits)[:, None, None] * steepness
    probits = rise + special.ndtri((allowed - floors) / (1 - floors))
    # The line's spread includes the noise in the rate of arrivals. We know that rate, so take it out.
    probits /= np.sqrt(np.maximum(0.5, 1 - steepness**2 * trial.log_rate_variance))
    expected = floors + (1 - floors) * special.ndtr(probits.clip(-6, 6))

    far = special.expit(special.logit(allowed) + _FAR)
    requests = max(1, trial.requests / 2, trial.requests - _SETTLING * (burst - 1))
    worth = max(1, requests / burst)
    share = min(far, trial.misses / requests) if trial.counts else far
    likely = (share * worth + allowed) / (worth + 1)
    bend = shape.bend * (special.logit(likely) - special.logit(allowed))
    worth = 1 / (1 / worth + bend**2 * likely * (1 - likely))
    if share == far:
        expected = expected.clip(max=far)
    return np.asarray(worth * (share * np.log(expected) + (1 - share) * np.log1p(-expected)))
