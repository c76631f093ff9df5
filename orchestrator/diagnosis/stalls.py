"""Finds steps that took far longer than their streams and any prompt of ours explain."""

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.diagnosis.expected import Expected, Surroundings
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import Spans, Timings, sum_at

_STALL_STEPS, _LEAST_STALL_S = 4, 0.04
_SPARE = 1.3  # on what prompts are expected to cost


def stalls_s(
    timings: Timings,
    steps: Steps,
    fitted: Expected,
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


def are_prompts(timings: Timings, steps: Steps, stall_s: Floats, step_s: float) -> Mask:
    """Long steps are no stalls if they come with many prompts: each was waiting, and then was read."""
    in_time = timings.sent_s <= steps.since_s[steps.first_step] + step_s
    reads = np.bincount(steps.first_step[in_time], minlength=len(steps)) > 0
    found = reads & (stall_s > 0)
    common = (
        found.sum() >= max(4, 0.12 * reads.sum()) and stall_s[found].sum() > 0.6 * stall_s.sum()
    )
    return np.asarray(found & common)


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
