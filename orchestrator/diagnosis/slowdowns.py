"""Divides each step's time into decoding, reading prompts, and time that the engine lost.

Lost time is what the costs of a step do not explain. Spread over the first steps of the run, it is a
cold start. Spread over one replica's steps while others keep their pace, it is a slow backend. Held
in one step, it is a stall.
"""

from dataclasses import dataclass

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.diagnosis.expected import Expected, Surroundings
from orchestrator.diagnosis.stalls import are_prompts, stalls_s
from orchestrator.steps.costs import DecodeCost, PrefillCost, decode_cost
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import Spans, Timings

_SLOWER, _FAR_SLOWER = 1.4, 2  # times the cost of its steps; the second where those are blurred
_FEWEST_STEPS, _FEWEST_COLD_STEPS = 12, 3  # to tell an engine's speed from
_LEAST_SLOW_SHARE = 0.03  # of all steps' time; less may be requests that were misplaced
_STEPS_TO_READ = 4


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
    reads_slowly: bool  # the slow backend is slow only with prompts
    factors: Floats  # how many times slower each step was, by a cold start or a slow backend


def step_times(timings: Timings, steps: Steps, around: Surroundings) -> StepTimes:
    factors, real_s = np.ones(len(steps)), steps.until_s - around.shift_s[steps.request]
    known = (real_s - steps.took_s >= around.span_s[0]) & (real_s <= around.span_s[1])
    cold = np.zeros_like(known)
    if around.from_the_start:
        most_s = np.quantile(real_s[:: 1 + len(steps) // 1000], 0.3)
        late = real_s >= min(most_s, around.firsts_s[len(around.firsts_s) * 2 // 3])
        if _opens_slowly(steps, real_s, late):
            cold = _cold_steps(
                steps, Expected(timings, steps, known & late, around), real_s, around
            )
    fitted = Expected(timings, steps, known & ~cold, around)
    group = around.group[steps.request]
    slow = _slow_steps(steps, fitted, around, real_s, known & ~cold)
    if around.is_sure and not slow.any():
        slow = _slow_by_own_costs(steps, group, known & ~cold)
    if slow.any():
        fitted = Expected(timings, steps, known & ~cold & ~slow, around)
        slow = _slow_steps(steps, fitted, around, real_s, known & ~cold)
        factors[slow] = _factors(steps, fitted, group, slow)[group[slow]]
    if cold.any():
        ratios = steps.took_s[cold] / fitted.expected_s[cold].clip(1e-9)
        factors[cold] = np.minimum(ratios, 2 * np.median(ratios))
    factors = factors.clip(1)

    took_s = steps.took_s / factors
    extra_s = (took_s - fitted.decode_s).clip(0)
    stall_s = stalls_s(timings, steps, fitted, extra_s, around, real_s) * known
    unseen_s = _unseen_prompts_s(steps, fitted, around, extra_s, real_s)
    extra_s, stall_s = extra_s - unseen_s, stall_s * (unseen_s == 0)
    misfit_s = stall_s * are_prompts(timings, steps, stall_s, fitted.decode.step_s)
    stall_s, lost_s = stall_s - misfit_s, steps.took_s - took_s
    reads = fitted.reads(extra_s - stall_s)
    prefill_s = fitted.allotted((extra_s - stall_s - misfit_s) * reads, 2)
    cold_s, slow_s, stall_s = lost_s * cold, lost_s * slow, stall_s * factors
    # If other prompts show at a lower cost, some replica reads them more slowly.
    shows = fitted.prefill.of(timings.prompt, timings.fresh).mean() > 0.5 * fitted.decode.step_s
    beside = misfit_s[steps.streams > 0].sum() > misfit_s.sum() / 4
    if group.any() and around.is_sure and around.ideal is None and shows and beside:
        slow_s += misfit_s
        some = misfit_s > 0
        factors[some] = steps.took_s[some] / (took_s - misfit_s)[some].clip(1e-9)
    else:
        prefill_s += misfit_s
    cold_s, stall_s = cold_s + stall_s * cold * reads, stall_s * ~(cold & reads)
    opening = real_s - steps.took_s <= around.firsts_s[0]
    if around.from_the_start and stall_s[opening].sum() > 2 * stall_s[~opening].max(initial=0):
        # As when the first request has to wait for a compiler.
        cold_s, stall_s = cold_s + stall_s * opening, stall_s * ~opening
    prefill_s = (prefill_s + unseen_s) * (steps.streams > 0)
    costs = fitted.decode, fitted.prefill, fitted.reading, fitted.cached
    return StepTimes(
        *costs, fitted.decode_s, prefill_s, reads, cold_s, slow_s, stall_s, not slow.any(), factors
    )


def _unseen_prompts_s(
    steps: Steps, fitted: Expected, around: Surroundings, extra_s: Floats, real_s: Floats
) -> Floats:
    """A request that is not streamed shows only as a long step, soon after it was sent."""
    sent_s, end_s = around.unstreamed_s
    if not len(sent_s):
        return np.zeros(len(steps))
    is_long = extra_s > fitted.decode_s
    since_s = real_s - steps.took_s
    # Its prompt is read within a few steps, not counting the long ones.
    long = Spans.covering(since_s[is_long], real_s[is_long])
    until_s = sent_s
    for _ in range(_STEPS_TO_READ):
        until_s = (
            sent_s + _STEPS_TO_READ * np.median(fitted.decode_s) + long.between(sent_s, until_s)
        )
    reading = Spans.covering(sent_s, np.minimum(until_s, end_s))
    found = is_long & (reading.between(since_s - 1e-4, since_s) > 0)
    return np.asarray(extra_s * found)


def _opens_slowly(steps: Steps, real_s: Floats, late: Mask) -> bool:
    """The first steps have the fewest streams, so on a warm engine they are among the quickest."""
    decodes = steps.streams > 0
    if not len(later_s := steps.took_s[decodes & late & steps.is_whole]):
        return False
    firsts = np.argpartition(real_s[decodes], min(_FEWEST_COLD_STEPS, decodes.sum()) - 1)
    opening_s = np.median(steps.took_s[decodes][firsts[:_FEWEST_COLD_STEPS]])
    return bool(opening_s > _SLOWER * np.quantile(later_s[:: 1 + len(later_s) // 1000], 0.1))


def _cold_steps(steps: Steps, fitted: Expected, real_s: Floats, around: Surroundings) -> Mask:
    """The opening of the run in which slow steps most outnumber the others."""
    slower = steps.took_s > (_SLOWER if around.is_sharp else _FAR_SLOWER) * fitted.expected_s
    order = np.argsort(real_s, kind="stable")
    # The cost of prompts may itself have been fitted to cold steps.
    only_decodes = (steps.streams > 0) & (fitted.expected_s == fitted.decode_s)
    lead = np.where(slower, 1, -2 * only_decodes)[order].cumsum()
    if not len(lead) or lead.max() < _FEWEST_COLD_STEPS:
        return np.zeros(len(steps), bool)
    count = int(lead.argmax()) + 1
    is_cold = (
        lead[count - 1] > 0.4 * (slower | only_decodes)[order[:count]].sum()
        and len(order) > count + 5 * _FEWEST_STEPS
    )
    return np.asarray(is_cold & (real_s - steps.took_s < real_s[order[count - 1]]))


def _factors(steps: Steps, fitted: Expected, group: Ints, usable: Mask) -> Floats:
    """For each group, the median of its steps' times over their costs. NaN if it has too few."""
    rows = np.flatnonzero(usable & (steps.streams > 0))
    ratios = steps.took_s[rows] / fitted.expected_s[rows].clip(1e-9)
    # Sorted by group, and then by ratio.
    ordered = np.sort(group[rows] * 1000 + ratios.clip(0, 999)) % 1000
    counts = np.bincount(group[rows], minlength=group.max() + 1)
    medians = np.append(ordered, 1)[counts.cumsum() - (counts + 1) // 2]
    return np.where(counts >= _FEWEST_STEPS, medians, np.nan)


def _slow_by_own_costs(steps: Steps, group: Ints, usable: Mask) -> Mask:
    """A slow replica gathers streams, and one fit to all replicas then blames its pace on those."""
    found = np.zeros(len(steps), bool)
    quiet = usable & steps.is_whole & (steps.waiting == 0) & (steps.streams > 0)
    large = np.flatnonzero(np.bincount(group[quiet]) > max(5 * _FEWEST_STEPS, 0.03 * quiet.sum()))
    if len(large) < 2:
        return found
    rows = [quiet & (group == each) for each in large]
    usual_s = np.array([np.median(steps.took_s[own]) for own in rows])
    quickest = rows[usual_s.argmin()]
    for place in np.flatnonzero(usual_s > _SLOWER * usual_s.min()):
        # Each must differ at the other's load too.
        quick_s = np.median(decode_cost(steps, quickest).of(steps)[rows[place]])
        slow_s = np.median(decode_cost(steps, rows[place]).of(steps)[quickest])
        if usual_s[place] > _SLOWER * quick_s and slow_s > _SLOWER * usual_s.min():
            found |= usable & (group == large[place])
    return found


def _slow_steps(
    steps: Steps, fitted: Expected, around: Surroundings, real_s: Floats, usable: Mask
) -> Mask:
    if not (group := around.group[steps.request]).any():
        return np.zeros(len(steps), bool)
    factors = _factors(steps, fitted, group, usable)[group]
    if not (known := usable & ~np.isnan(factors)).any():
        return np.asarray(known)
    least = _FAR_SLOWER if around.hidden_replicas and not around.is_sure else _SLOWER
    usual = np.quantile(factors[known][:: 1 + known.sum() // 2000], 0.25)
    slow, quick = known & (factors > least * usual), known & (factors < 1.2 * usual)
    if steps.took_s[slow].sum() <= _LEAST_SLOW_SHARE * steps.took_s.sum():
        return np.zeros(len(steps), bool)
    since_s = real_s - steps.took_s
    beside_s = Spans.covering(since_s[quick], real_s[quick]).between(since_s[slow], real_s[slow])
    return np.asarray(slow & (beside_s.sum() > 0.15 * steps.took_s[slow].sum()))
