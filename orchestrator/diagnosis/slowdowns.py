"""Divides each step's time into decoding, reading prompts, and time that the engine lost.

Lost time is what the costs of a step do not explain. Spread over the first steps of the run, it is a
cold start. Spread over one replica's steps while others keep their pace, it is a slow backend. Held
in one step, it is a stall.
"""

from dataclasses import dataclass, replace

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.steps.costs import DecodeCost, PrefillCost, Rounds, decode_cost
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import Spans, Timings, sum_at

_SLOWER, _FAR_SLOWER = 1.4, 2  # times the cost of its steps; the second where those are blurred
_FEWEST_STEPS, _FEWEST_COLD_STEPS = 12, 3  # to tell an engine's speed from
_STALL_STEPS, _LEAST_STALL_S = 4, 0.04
_SPARE = 1.3  # on what prompts are expected to cost


@dataclass(frozen=True)
class Surroundings:
    """What the table does not hold."""

    group: Ints  # of each request
    is_sharp: bool  # the table has one engine's steps at a time, with all the prompts that it read
    alone_s: Floats  # the time to its first token that the quickest requests suggest for each
    hidden_replicas: bool  # several stand behind one address
    firsts_s: Floats  # the times of all first tokens, in order
    shift_s: Floats  # by which each request was moved
    ideal: Floats | None  # the tokens that each could have had cached, if its hits are not told
    unserved_s: tuple[Floats, Floats]  # when requests that never got a token were open
    unserved_tokens: float  # the longest prompt among them
    span_s: tuple[float, float]  # outside it, some requests are not known

    @property
    def from_the_start(self) -> bool:
        return self.span_s[0] == -np.inf


@dataclass(frozen=True)
class StepTimes:
    """The arrays have the seconds of each step."""

    decode: DecodeCost
    prefill: PrefillCost  # by which a prompt holds up other streams
    reading: PrefillCost  # for which it is being read, with the decoding that goes on meanwhile
    cached: Floats  # of each request
    decode_s: Floats
    prefill_s: Floats
    reads: Mask
    cold_s: Floats
    slow_s: Floats
    stall_s: Floats
    factors: Floats  # how many times slower each step was, by a cold start or a slow backend


def step_times(timings: Timings, steps: Steps, around: Surroundings) -> StepTimes:
    factors, real_s = np.ones(len(steps)), steps.until_s - around.shift_s[steps.request]
    known = (real_s - steps.took_s >= around.span_s[0]) & (real_s <= around.span_s[1])
    cold = np.zeros_like(known)
    if around.from_the_start:
        most_s = np.quantile(real_s[:: 1 + len(steps) // 1000], 0.3)
        late = real_s >= min(most_s, around.firsts_s[len(around.firsts_s) * 2 // 3])
        if _opens_slowly(steps, real_s, late):
            cold = _cold_steps(steps, _Fit(timings, steps, known & late, around), real_s, around)
    fitted = _Fit(timings, steps, known & ~cold, around)
    group = around.group[steps.request]
    slow = _slow_steps(steps, fitted, group, real_s, known & ~cold)
    if slow.any():
        fitted = _Fit(timings, steps, known & ~cold & ~slow, around)
        slow = _slow_steps(steps, fitted, group, real_s, known & ~cold)
        factors[slow] = _factors(steps, fitted, group, slow)[group[slow]]
    if cold.any():
        ratios = steps.took_s[cold] / fitted.expected_s[cold].clip(1e-9)
        factors[cold] = np.minimum(ratios, 2 * np.median(ratios))
    factors = factors.clip(1)

    took_s = steps.took_s / factors
    extra_s = (took_s - fitted.decode_s).clip(0)
    stall_s = _stalls(timings, steps, fitted, extra_s, around, real_s) * known
    reads = fitted.reads(extra_s - stall_s)
    lost_s = steps.took_s - took_s
    cold_s, stall_s = lost_s * cold, stall_s * factors
    if around.from_the_start:  # as when the first request has to wait for a compiler
        opening = real_s - steps.took_s <= (timings.first_s - around.shift_s).min()
        cold_s, stall_s = cold_s + stall_s * opening, stall_s * ~opening
    prefill_s = fitted.allotted((extra_s - stall_s / factors) * reads, 2) * (steps.streams > 0)
    costs = fitted.decode, fitted.prefill, fitted.reading, fitted.cached
    return StepTimes(
        *costs, fitted.decode_s, prefill_s, reads, cold_s, lost_s * slow, stall_s, factors
    )


class _Fit:
    """The costs of the usable steps, and what they let one expect of every step."""

    def __init__(self, timings: Timings, steps: Steps, usable: Mask, around: Surroundings) -> None:
        ideal = around.ideal
        self._steps, self.decode = steps, decode_cost(steps, usable)
        self.decode_s = self.decode.of(steps)
        extra_s = (steps.took_s - self.decode_s).clip(0)
        # A short prompt hardly shows in a step, but its first token does.
        self._gives_first = np.bincount(steps.first_step, minlength=len(steps)) > 0
        reads = self.reads(extra_s)
        self.rounds = Rounds(timings, steps, usable)
        if ideal is not None:
            timings = replace(timings, cached=self._hits(timings, extra_s * reads, ideal))
            self.rounds = Rounds(timings, steps, usable)
        self.cached, self.prefill = timings.cached, self.rounds.cost(extra_s * reads)
        self.reading = self.rounds.cost(np.where(self._gives_first, extra_s, steps.took_s) * reads)

        pauses, prompt_s = steps.pauses, self.prefill.of(timings.prompt, timings.fresh)
        self.prompts_s = self.rounds.of_requests(prompt_s)
        resumed = steps.until_s.searchsorted(pauses.until_s - 0.4 * timings.gap_s)
        again_s = self.prefill.of(pauses.context, pauses.context)
        np.add.at(self.prompts_s, steps.round[resumed.clip(max=len(steps) - 1)], again_s)
        # A round's last step may begin on the prompts of the next, if those have come.
        came_s = np.full(self.rounds.count + 1, np.inf)
        np.minimum.at(came_s, self.rounds.of_request, timings.sent_s)
        begins_next = self._gives_first & (came_s[steps.round + 1] < steps.until_s)
        self.next_s = np.append(self.prompts_s, 0)[steps.round + 1] * begins_next
        if ideal is not None:  # any prompt may have missed the cache
            self.next_s += self.rounds.of_requests(self.prefill.token_s * timings.cached)[
                steps.round
            ]
        # Where prefill holds up no stream, it still takes its time on an idle engine.
        alone_s = np.zeros(self.rounds.count)
        np.maximum.at(alone_s, self.rounds.of_request, around.alone_s)
        self.prompts_s = np.maximum(self.prompts_s, alone_s * self.rounds.from_idle)
        idle_s = (extra_s - self.prompts_s[steps.round])[(steps.streams == 0) & usable]
        self.entry_s = max(0, float(np.median(idle_s))) if len(idle_s) > 2 else 0
        due_s = self.prompts_s + self.entry_s * self.rounds.from_idle
        shares = due_s / self.rounds.of_steps(extra_s * reads).clip(1e-9)
        self.expected_s = self.decode_s + extra_s * reads * np.minimum(1, shares)[steps.round]

    def reads(self, extra_s: Floats) -> Mask:
        shows = extra_s > self.decode.noise * self.decode_s
        return np.asarray((self._steps.waiting > 0) & (shows | self._gives_first))

    def allotted(self, extra_s: Floats, spare: float) -> Floats:
        """As much of each step's extra time as the prompts of its round explain."""
        spent_s = self.rounds.of_steps(extra_s).clip(1e-9)
        explained_s = spare * self.prompts_s + self.rounds.of_steps(self.next_s)
        explained_s += self.entry_s * self.rounds.from_idle
        return np.asarray(extra_s * np.minimum(1, explained_s / spent_s)[self._steps.round])

    def _hits(self, timings: Timings, extra_s: Floats, ideal: Floats) -> Floats:
        """A request missed the cache if reading it took nearer to the time of its whole prompt."""
        fresh_s, _ = self.rounds.fit(extra_s, timings.fresh, ideal)
        spent_s = self.rounds.of_steps(extra_s)
        halfway_s = fresh_s * self.rounds.of_requests(timings.fresh + 0.6 * ideal)
        missed = (spent_s > halfway_s)[self.rounds.of_request] & (ideal > 0.5 * timings.fresh)
        # Noise makes a few look so in any run.
        if not fresh_s or ideal[missed].sum() < 0.3 * ideal.sum():
            return ideal
        return np.where(missed, 0, ideal)


def _opens_slowly(steps: Steps, real_s: Floats, late: Mask) -> bool:
    """The first steps have the fewest streams, so on a warm engine they are among the quickest."""
    decodes = steps.streams > 0
    if not len(later_s := steps.took_s[decodes & late & (steps.part == 1)]):
        return False
    firsts = np.argpartition(real_s[decodes], min(_FEWEST_COLD_STEPS, decodes.sum()) - 1)
    opening_s = np.median(steps.took_s[decodes][firsts[:_FEWEST_COLD_STEPS]])
    return bool(opening_s > _SLOWER * np.quantile(later_s[:: 1 + len(later_s) // 1000], 0.1))


def _cold_steps(steps: Steps, fitted: _Fit, real_s: Floats, around: Surroundings) -> Mask:
    """The opening of the run in which slow steps most outnumber the others."""
    slower = steps.took_s > (_SLOWER if around.is_sharp else _FAR_SLOWER) * fitted.expected_s
    order = np.argsort(real_s, kind="stable")
    lead = np.where(slower, 1, -2 * (steps.streams > 0))[order].cumsum()
    if not len(lead) or lead.max() < _FEWEST_COLD_STEPS:
        return np.zeros(len(steps), bool)
    count = int(lead.argmax()) + 1
    is_cold = lead[count - 1] > 0.4 * count and len(order) > count + 5 * _FEWEST_STEPS
    return np.asarray(is_cold & (real_s - steps.took_s < real_s[order[count - 1]]))


def _factors(steps: Steps, fitted: _Fit, group: Ints, usable: Mask) -> Floats:
    """For each group, the median of its steps' times over their costs. NaN if it has too few."""
    rows = np.flatnonzero(usable & (steps.streams > 0))
    ratios = steps.took_s[rows] / fitted.expected_s[rows].clip(1e-9)
    ordered = np.sort(group[rows] * 1000 + ratios.clip(0, 999)) % 1000
    counts = np.bincount(group[rows], minlength=group.max() + 1)
    medians = np.append(ordered, 1)[counts.cumsum() - (counts + 1) // 2]
    return np.where(counts >= _FEWEST_STEPS, medians, np.nan)


def _slow_steps(steps: Steps, fitted: _Fit, group: Ints, real_s: Floats, usable: Mask) -> Mask:
    if not group.any():
        return np.zeros(len(steps), bool)
    factors = _factors(steps, fitted, group, usable)[group]
    if not (known := usable & ~np.isnan(factors)).any():
        return np.asarray(known)
    usual = np.quantile(factors[known][:: 1 + known.sum() // 2000], 0.25)
    slow, quick = known & (factors > _SLOWER * usual), known & (factors < 1.2 * usual)
    if not slow.any():
        return np.asarray(slow)
    since_s = real_s - steps.took_s
    beside_s = Spans.covering(since_s[quick], real_s[quick]).between(since_s[slow], real_s[slow])
    return np.asarray(slow & (beside_s.sum() > 0.15 * steps.took_s[slow].sum()))


def _may_be_misplaced(
    steps: Steps, rows: Ints, real_s: Floats, firsts_s: Floats, step_s: float
) -> Mask:
    """Steps of an idle replica while others worked, and steps that end with another's first token."""
    since_s, until_s = real_s[rows] - steps.took_s[rows], real_s[rows]
    quick = (steps.streams > 0) & (steps.took_s < np.quantile(steps.took_s, 0.9))
    working = Spans.covering((real_s - steps.took_s)[quick], real_s[quick]).between(
        since_s, until_s
    )
    came = firsts_s.searchsorted(until_s + 0.2 * step_s) - firsts_s.searchsorted(
        until_s - 0.2 * step_s
    )
    own = np.bincount(steps.first_step, minlength=len(steps))[rows]
    return np.where(steps.streams[rows] == 0, working > 0.3 * steps.took_s[rows], came > own)


def _stalls(
    timings: Timings,
    steps: Steps,
    fitted: _Fit,
    extra_s: Floats,
    around: Surroundings,
    real_s: Floats,
) -> Floats:
    step_s = fitted.decode_s / steps.part.clip(1e-9)
    usual_s = np.where(steps.streams > 0, step_s, fitted.decode.step_s + fitted.entry_s)
    floor_s = np.maximum(_LEAST_STALL_S, (_STALL_STEPS + fitted.decode.noise) * usual_s)
    rows = np.flatnonzero(extra_s > floor_s)
    own, rounds = steps.round[rows], fitted.rounds
    # What the other steps of its round took is no longer left to explain this one.
    reading_s = extra_s * fitted.reads(extra_s)
    others_s = rounds.of_steps(reading_s)[own] - reading_s[rows]
    longest_s = np.zeros(rounds.count)
    np.maximum.at(longest_s, own, extra_s[rows])
    left_s = fitted.prompts_s[own] - others_s * (extra_s[rows] == longest_s[own])
    explained_s = (left_s.clip(0) + fitted.next_s[rows]) * (steps.waiting[rows] > 0)
    tokens = np.array(around.unserved_tokens)
    unserved = Spans.covering(*around.unserved_s).between(
        real_s[rows] - steps.took_s[rows], real_s[rows]
    )
    explained_s += fitted.prefill.of(tokens, tokens) * (unserved > 0)
    if not around.is_sharp:  # any prompt that waits may be this stream's engine's
        waiting_s = sum_at(
            timings.sent_s,
            timings.first_s,
            around.alone_s,
            steps.until_s[rows] - 2 * step_s[rows] - 1e-3,
        )
        explained_s = np.maximum(explained_s, waiting_s.clip(max=2 * around.alone_s.max()))
    margin_s = (_SPARE - 1) * (explained_s + fitted.prompts_s[own] * (steps.waiting[rows] > 0))
    stall_s = np.zeros(len(steps))
    excess_s = extra_s[rows] - explained_s - fitted.entry_s * (steps.streams[rows] == 0)
    stall_s[rows] = excess_s * (excess_s > floor_s[rows] + margin_s)
    if around.hidden_replicas:  # a request may have been put with the wrong one
        stall_s[rows] *= ~_may_be_misplaced(
            steps, rows, real_s, around.firsts_s, fitted.decode.step_s
        )
    return stall_s
