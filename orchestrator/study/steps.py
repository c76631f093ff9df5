"""Which load a search tries next, and for how long. It reads no clock and runs nothing.

Short points grow the load until the server is past its limit, which shows its greatest throughput.
Most of the time goes to ever longer points, in turn just under the estimate and above it, where
there are enough misses to count. The last are at the highest load that is very likely under the limit.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, takewhile

from orchestrator.rounding import significant
from orchestrator.scenario.schema import MOST_SCALE, Scenario, Search
from orchestrator.scenario.tenants import strictest_target
from orchestrator.store.summary import MINUTE_S
from orchestrator.study.ceilings import by_rate_limit, greatest_throughput
from orchestrator.study.evidence import SURE, Evidence, cold_miss, seeks_plateau
from orchestrator.study.raised import given_load
from orchestrator.study.trials import NOT_LOAD, Trial, allowed_share

_LEAST_RATE = 0.01
_ODDS_ABOVE, _LAST_POINTS = 3.5, 2
_LENGTHS = 2.5  # a point lasts at least this many times as long as a slow request
_FEWEST_REQUESTS = 10
_LONGEST = 3  # long or rare requests stretch a point to at most this many times its usual length
_TRIES, _TRANSIENT_TRIES = 2, 4  # unusable points, after which we give up on measuring a load
_MOST_UNUSABLE = 8  # points in a row
_MOST_POINTS = 60
_FAR_UNDER = 0.85
# A rate limit so near the estimate is measured on this many requests.
_BINDS, _LET_THROUGH = 1.1, 200
FINAL = ("target_died", *NOT_LOAD)


@dataclass(frozen=True)
class TimeBudget:
    short_s: float  # of a point that only looks for the limit
    usual_s: float
    left_s: float
    between_s: float = 0  # that a point takes besides its own seconds


@dataclass(frozen=True)
class NextPoint:
    load: float
    seconds: float
    whole_minute: bool = False  # it is to be refused for so long, to measure a rate limit


def first_load(scenario: Scenario) -> float:
    keys = scenario.search
    return within(keys, given_load(scenario) or keys.min or 1)


def next_step(
    scenario: Scenario, trials: list[Trial], seen: Evidence, time: TimeBudget
) -> NextPoint | None:
    unusable = len(list(takewhile(lambda trial: trial.unusable, reversed(trials))))
    replays = scenario.search.over == "scale"  # and a part of a replay would miss its peak
    spent = time.left_s < time.short_s / (1 if replays else 2) or len(trials) >= _MOST_POINTS
    if trials and (spent or unusable >= _MOST_UNUSABLE or trials[-1].limit in FINAL):
        return None
    if not seen.trials:
        step: NextPoint | None = NextPoint(first_load(scenario), time.short_s)
    elif (load := unmeasured_limit(trials)) and time.left_s > MINUTE_S:
        step = NextPoint(load, 2 * MINUTE_S, whole_minute=True)
    elif (miss := cold_miss(trials)) and _is_worth_retrying(miss, trials):
        step = NextPoint(miss.load, time.short_s)
    else:
        step = (_toward_plateau if seeks_plateau(scenario) else _toward_limit)(scenario, seen, time)
    if step is None:
        return None
    load = within(scenario.search, step.load)
    reached = seen.trials[-1].load if seen.trials else 0
    failed = sorted(
        (t.load, t.transient) for t in trials if t.unusable and reached < t.load <= load
    )
    tries = accumulate(1 / (_TRANSIENT_TRIES if transient else _TRIES) for _, transient in failed)
    if too_high := [tried for (tried, _), count in zip(failed, tries, strict=True) if count >= 1]:
        load = within(scenario.search, math.sqrt(reached * too_high[0]))  # halfway to that load
        if not reached or load < 1.15 * reached:
            return None
    if replays:
        return NextPoint(load, time.usual_s, step.whole_minute)
    seconds, keys = step.seconds, scenario.load
    if scenario.search.over == "rate" and not keys.duration and not keys.requests:
        seconds = max(seconds, min(_FEWEST_REQUESTS / load, _LONGEST * time.usual_s))
    return NextPoint(
        load, math.floor(1000 * min(seconds, time.left_s) + 1e-6) / 1000, step.whole_minute
    )


def unmeasured_limit(trials: list[Trial]) -> float | None:
    """A load that would show a rate limit, if one has refused too unevenly to be measured."""
    throttled = [trial for trial in trials if trial.throttled and trial.limit]
    if not throttled or len(throttled) > 2 or any(trial.rate_limit for trial in trials):
        return None
    met = (trial.load for trial in trials if not trial.limit)
    return min(throttled[0].load, 2 * max(met, default=math.inf))


def _is_worth_retrying(miss: Trial, trials: list[Trial]) -> bool:
    later = [trial for trial in trials if not (trial.early or trial.unusable)]
    tried = any(trial.load >= miss.load for trial in later)
    return bool(later) and not tried


def within(keys: Search, load: float) -> float:
    load = min(max(load, keys.min or _LEAST_RATE), keys.max or math.inf)
    load = min(load, MOST_SCALE) if keys.over == "scale" else load
    return max(1, round(load)) if keys.over == "concurrency" else significant(load, 4)


def _toward_limit(scenario: Scenario, seen: Evidence, time: TimeBudget) -> NextPoint | None:
    keys, trials, bottom, top = scenario.search, seen.trials, seen.trials[0], seen.trials[-1]
    met = [trial for trial in trials if trial.limit is None]
    least_s = _LENGTHS * max((trial.long_s for trial in met), default=0)
    least_s = min(max(least_s, time.between_s), _LONGEST * time.usual_s)
    if top.limit is None and seen.missed is None and within(keys, 2 * top.load) > top.load:
        unloaded = len(met) == len(trials) and top.typical_s <= 1.5 * bottom.typical_s
        grown = (4 if unloaded else 2) * min(top.load, top.sent)  # sessions may have held it back
        return NextPoint(
            max(grown, 1.25 * top.load, top.load + (keys.over == "concurrency")), time.short_s
        )
    if not met:
        load = min(bottom.load / 2, 0.7 * (bottom.finished_per_s or bottom.load / 3))
        if within(keys, load) < bottom.load and not bottom.no_overlap:
            return NextPoint(load, time.short_s)
        if bottom.clearly_failed:
            return None
    at_most = seen.passed and within(keys, 2 * seen.passed.load) == seen.passed.load
    return None if at_most else _narrow(scenario, seen, time, max(time.usual_s, least_s))


def _narrow(
    scenario: Scenario, seen: Evidence, time: TimeBudget, least_s: float
) -> NextPoint | None:
    assert seen.fit is not None
    keys = scenario.search
    (low, high), passed = seen.interval or (0, math.inf), seen.passed.load if seen.passed else 0
    narrow = high <= low * (1 + keys.precision)
    if narrow and low <= passed * (1 + keys.precision):
        return None
    spare_s = time.left_s - _LAST_POINTS * time.usual_s
    seconds = max(least_s, sum(trial.seconds for trial in seen.trials) / 4)
    if keys.over == "scale":  # whose points are all alike
        seconds = least_s = time.usual_s + time.between_s
        spare_s = time.left_s + time.between_s - _LAST_POINTS * seconds
    if last := spare_s < time.usual_s / 2:
        seconds = least_s
    elif spare_s < 1.5 * seconds:
        seconds = max(least_s, spare_s)

    by_streams = keys.over == "concurrency"
    chances = 0.9 * SURE, 0.4, 0.5
    safe, under, middle = (
        math.floor(load) if by_streams else load for load in map(seen.fit.quantile, chances)
    )
    if time.left_s < 2 * seconds and passed < _FAR_UNDER * safe:
        # It is the last chance of a capacity, so it must stay safe if it lowers the estimate.
        safer = seen.fit.quantile(SURE / 4)
        safe = max(math.floor(safer) if by_streams else safer, (safe + passed) / 2)
    if (last or narrow) and safe > 1.005 * passed:
        return NextPoint(safe, seconds)
    quota = by_rate_limit(seen.trials, allowed_share(strictest_target(scenario)))
    if quota and quota.load < _BINDS * (middle + by_streams):
        # Points a little above it would live on the burst allowance, and show nothing.
        measured = sum(trial.rate_limit.requests for trial in seen.trials if trial.rate_limit)
        if measured < _LET_THROUGH and len(seen.trials) % 2:
            return NextPoint(2 * quota.load, seconds)
        if not by_streams:
            return NextPoint(under, seconds)
    if by_streams and all(trial.load != within(keys, middle) for trial in seen.trials):
        return NextPoint(middle, seconds)
    if len(seen.trials) % 2 == 0:
        return NextPoint(under, seconds)
    above = max(seen.fit.load_at(_ODDS_ABOVE), middle + by_streams)
    most = [greatest_throughput(seen.trials) or math.inf, *(c.load for c in seen.fit.ceilings)]
    highest = max((trial.load for trial in seen.trials if not trial.limit), default=0)
    return NextPoint(min(above, 1.2 * max(min(most), highest)), seconds)


def _toward_plateau(scenario: Scenario, seen: Evidence, time: TimeBudget) -> NextPoint | None:
    if seen.met is None:
        return None
    knee, tried = seen.met.load, [trial.load for trial in seen.trials]
    below = max((load for load in tried if load < knee), default=knee)
    if seen.missed is None:
        load = 2 * knee
    else:
        ends = (below, knee) if seen.missed.limit == "throughput" else (knee, seen.missed.load)
        wide = ends[1] > ends[0] * (1 + scenario.search.precision)
        load = math.sqrt(ends[0] * ends[1]) if wide else knee
    return None if within(scenario.search, load) in tried else NextPoint(load, time.usual_s)
