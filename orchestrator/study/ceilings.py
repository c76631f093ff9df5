"""Loads that no server could keep up, however well a short point went at them.

A queue too slow to reach a loose limit within a point would reach it in time, and a burst allowance
that outlasts a point would be spent. So beside the line that estimate.py fits to the misses, the
limit is under the server's greatest throughput, and under its rate limit.
"""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.store.summary import MINUTE_S
from orchestrator.study.trials import Trial

_MODEST = 1.35  # a server overloaded by more may have collapsed, and so understate its throughput
_NOISE, _LENGTH_SPREAD = 0.005, 0.9
_MOST_BURST_S = 180  # a point that was met with more than this to spare disproves a rate limit
_ALIKE, _UNEVEN, _FEW_REFUSED = 0.7, 0.02, 0.03
# A limit on tokens refuses the longer requests, so each refusal saves more than a usual one's tokens.
_LONGER = 1.6
_NEAR = 0.25  # in the logarithm of the load


class Ceiling(NamedTuple):
    log_load: float
    error: float

    @property
    def load(self) -> float:
        return math.exp(self.log_load)


def greatest_throughput(trials: list[Trial]) -> float | None:
    """The highest rate of finishing while a queue grew. None if a clearly higher load was met."""
    best = max(trial.finished_per_s or 0 for trial in trials)
    met = [trial for trial in trials if not trial.limit]
    # Long answers swell and shrink a batch so slowly that one point may take that for a queue.
    above = sum(t.requests for t in met if t.sent > 1.15 * best and t.seconds > 2 * t.answer_s)
    outvoted = above > 3 * sum(trial.requests for trial in trials if trial.finished_per_s)
    return None if outvoted or any(_kept_up_with(t) > 1.1 * best for t in met) else best


def _kept_up_with(met: Trial) -> float:
    """The least throughput that it shows. A server can hold some requests that it has no time for."""
    return met.sent / (1 + 2 / math.sqrt(met.requests or 1) + met.answer_s / (met.seconds or 1))


def by_throughput(trials: list[Trial]) -> Ceiling | None:
    best = greatest_throughput(trials) or 0
    full = [t for t in trials if (t.finished_per_s or 0) > 0.85 * best and t.load < _MODEST * best]
    if not full:
        return None
    counts = [1 + trial.requests for trial in full]
    rate = np.average([trial.finished_per_s or 0 for trial in full], weights=counts)
    return Ceiling(math.log(rate), _NOISE + _LENGTH_SPREAD / math.sqrt(sum(counts)))


def by_rate_limit(trials: list[Trial], allowed: float) -> Ceiling | None:
    """The load at which a server that lets only so much through refuses the share that is allowed."""
    limits = [
        t.rate_limit for t in trials if t.rate_limit and t.rate_limit.demand > 1 + 1.5 * allowed
    ]
    whole = [trial for trial in trials if trial.tokens_each and not trial.rate_limit]
    if not limits:
        return None
    # Less than a minute of refusals may show only a part of a limit that counts by the minute.
    minutes = [each for each in limits if round(each.requests / each.requests_per_s) >= MINUTE_S]
    limits = minutes if minutes and all(each.shown_by == "refusals" for each in limits) else limits
    best = max(limit.requests_per_s for limit in limits)
    limits = [limit for limit in limits if limit.requests_per_s > _ALIKE * best]
    limits = [limit for limit in limits if limit.shown_by != "refusals"] or limits
    counts = [limit.requests for limit in limits]
    rates = [(limit.requests_per_s, limit.tokens_per_s) for limit in limits]
    rate, tokens_per_s = np.average(rates, axis=0, weights=counts)
    by_headers, error = limits[0].shown_by != "refusals", _NOISE + 1 / sum(counts) ** 0.75

    on_tokens, answers = limits[0].shown_by == "tokens", sum(trial.requests for trial in whole)
    if answers:
        usual = sum(trial.tokens_each * trial.requests for trial in whole) / answers
        spread = _LENGTH_SPREAD * math.sqrt(1 / answers + 1 / sum(counts))
        on_tokens |= not by_headers and tokens_per_s / rate < usual * math.exp(-2 * spread)
        if on_tokens:
            rate = tokens_per_s / usual
            error = error + _LENGTH_SPREAD / math.sqrt(answers) + allowed / 2
    rate /= 1 - min(0.9, allowed * (_LONGER if on_tokens else 1))

    # Uneven traffic empties a bucket now and then, a little under its rate. No point is long enough
    # to show how often, so this is what the drawn cases lose on average.
    unevenness = np.median([math.sqrt(t.log_rate_variance * t.requests) for t in trials])
    lost = _UNEVEN * unevenness * bool(0 < allowed < _FEW_REFUSED)
    rate, error = rate * math.exp(-lost), error + lost

    if any(
        (trial.rate / rate - 1) * trial.seconds > _MOST_BURST_S
        for trial in trials
        if not trial.limit
    ):
        return None
    if any(trial.per_stream for trial in trials):
        return _in_streams(rate, error, trials)
    return Ceiling(math.log(rate), error)


def _in_streams(rate: float, error: float, trials: list[Trial]) -> Ceiling | None:
    """The closed loop that sends this rate, if each stream sends as much as in the nearest points."""
    if not (whole := [t for t in trials if t.per_stream and t.limit in (None, "rate_limit")]):
        return None
    loads, each = np.array([(trial.load, trial.per_stream) for trial in whole]).T
    weights = lengths = loads * [trial.seconds for trial in whole]
    for _ in range(3):
        load = rate / np.average(each, weights=weights)
        apart = abs(np.log(loads / load))
        weights = lengths / (1 + (apart / _NEAR) ** 2) ** 2
    requests = weights.sum() ** 2 / (weights**2 / (lengths * each)).sum()
    chance = math.hypot(error, _LENGTH_SPREAD / math.sqrt(requests))
    return Ceiling(math.log(load), chance + 0.02 + 0.3 * np.average(apart, weights=weights))
