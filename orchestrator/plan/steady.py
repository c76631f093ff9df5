"""Chooses how a timed run starts, so that its window shows what the server can keep up.

An empty server flatters its first requests, and an emptying one its last. Sessions take still
longer to build up, and until they have, a fraction of the rate is sent. So we add three things,
each only where it matters beside the run's length:

- The sessions that would be under way, by Little's law: their rate times their length.
- A warm-up until the server is nine tenths full. It fills as fast as its requests end.
- A cool-down, in which the load goes on unmeasured until the measured requests have ended.

All three depend on how long an answer takes. A probe shows only an idle server's pace, so a run
that goes by one warms up for longer, and holds more sessions in reserve.
"""

import math

import numpy as np

from orchestrator.plan.plan import Plan
from orchestrator.plan.replay import SLOWEST_UNIT_S, USUAL_TOKEN_S, Replay
from orchestrator.plan.schedule import Floats
from orchestrator.prompts.graphs import timeline_s
from workers.model.session import Step
from workers.model.start import Pace, Start

FULL = 0.9
_MATTERS, _LEAST_S = 0.05, 1.0  # of the run's length, and in all
_SAMPLE_SESSIONS, _SAMPLE_STEPS = 512, 20_000
_MOST_SLOWDOWN, _MOST_SLACK_S, _RESERVE_WARMUP_S = 3, 20, 6
_MOST_WARMUP_S, _PRIMING_S = 120, (10, 300)
_SHORT_QUEUE = 5


def start_for(plan: Plan, probed: Pace | None, *, has_events: bool) -> Start:
    load, duration_s = plan.load, plan.duration_s
    if plan.replay and load.skip is not None and load.start != "cold" and not plan.requests:
        return _part_way(plan, plan.replay, probed)
    if load.start == "cold" or duration_s is None or plan.requests or not plan.stages:
        return Start()
    sample = _sample(plan)
    steps = [step for session in sample for step in session]
    work = np.array([step.work for step in steps], float)
    idle = None if load.answer_time else probed
    tokens = float(np.mean([step.expected_tokens for step in steps]))
    answer_s = load.answer_time or (idle.first_s + idle.token_s * (tokens - 1) if idle else 0)
    unit_s, level = answer_s / float(work.mean()), plan.stages[0].first
    lengths_s, rests_s = (
        np.array([max(end_s for _, end_s in timeline_s(each, s)) for each in sample])
        + load.think_time * plan.closed_loop
        for s in (unit_s, 0)
    )

    sessions = reserve = 0
    least_s = max(_LEAST_S / 2, _MATTERS * duration_s / (_MOST_SLOWDOWN if idle else 1))
    busy_share = 1 - float(rests_s.sum() / lengths_s.sum()) if lengths_s.any() else 0
    chains = [each for each in sample if each[0].dataset is not None]
    if (
        len(steps) - sum(map(len, chains)) > len(sample) - len(chains)
        and _left_s(lengths_s) > least_s
    ):
        alive = level if plan.closed_loop else level * lengths_s.sum() / len(steps)
        sessions = round(alive) if level > 1 or not plan.closed_loop else 0
    # A chain's steps follow at once, so it fills the servers as one long request would.
    alone = [step.work for step in steps if step.dataset is None]
    open_s = unit_s * np.array([*alone, *(sum(step.work for step in each) for each in chains)])
    fill_s = _fill_s(open_s) if _left_s(open_s) > least_s else 0
    ramp_s = 0.0
    if plan.closed_loop and level > 1 and not sessions and not load.stages:
        ramp_s = float(lengths_s.mean())  # or its streams would start, and stay, in step
    fill_s *= level > 1 or not plan.closed_loop  # one stream fills a server at once
    warmup_s = max(fill_s, ramp_s, _LEAST_S * bool(sessions))
    if idle:
        warmup_s, ramp_s = (
            min(_MOST_SLOWDOWN * each, each + _MOST_SLACK_S) for each in (warmup_s, ramp_s)
        )
    if idle and busy_share > _MATTERS and not (plan.closed_loop or plan.cap):
        reserve = round(sessions * busy_share * (_MOST_SLOWDOWN - 1))
        warmup_s = max(warmup_s, _RESERVE_WARMUP_S * bool(reserve))
    warmup_s = round(min(warmup_s, max(_MOST_WARMUP_S, 4 * duration_s)), 3)

    scripted = bool(load.stages) or has_events  # its times are the user's, so we add none
    added_s = 0 if scripted or load.warmup else warmup_s
    rate = level / max(1e-9, float(lengths_s.sum()) / len(steps)) if plan.closed_loop else level
    silent_s = idle.first_s if idle and idle.streamed else _MOST_SLOWDOWN * answer_s
    return Start(
        answer_s=answer_s,
        unit_s=unit_s,
        warmup_s=added_s,
        ramp_s=min(ramp_s, added_s + load.warmup),
        cooldown_s=warmup_s if fill_s and not scripted else 0,
        most_waiting=_SHORT_QUEUE + 2 * rate * silent_s if idle else None,
        sessions=sessions,
        reserve=reserve if added_s or load.warmup else 0,
        busy_share=busy_share,
        indices=4 * max(map(len, sample)),
        longest_s=float(lengths_s.max()),
        # A server that keeps up reads more than these contexts while their sessions last.
        priming_s=float(np.clip(_MOST_SLOWDOWN * _left_s(lengths_s), *_PRIMING_S)),
    )


def _part_way(plan: Plan, replay: Replay, probed: Pace | None) -> Start:
    """A trace says which sessions are under way at `load.skip`. Its warm-up is the user's."""
    load, sessions = plan.load, plan.datasets[0].sessions
    usual = Step([], None, round(sessions.mean_output_tokens or 0) or None)
    idle_s = probed.first_s + probed.token_s * (usual.expected_tokens - 1) if probed else 0
    answer_s = load.answer_time or idle_s or USUAL_TOKEN_S * usual.expected_tokens
    under_way = replay.under_way(unit_s := min(answer_s / usual.work, SLOWEST_UNIT_S))
    mean_age_s = sum(map(replay.age_s, under_way)) / max(1, len(under_way))
    return Start(
        answer_s=answer_s,
        unit_s=unit_s,
        cooldown_s=min(_MOST_SLOWDOWN * answer_s, _MOST_WARMUP_S) if plan.stop_s else 0,
        sessions=len(under_way),
        indices=2 * int(replay.step_counts(under_way).max(initial=0)),
        priming_s=float(np.clip(_MOST_SLOWDOWN * mean_age_s, *_PRIMING_S)),
    )


def _sample(plan: Plan) -> list[list[Step]]:
    count = _SAMPLE_STEPS / plan.mean_steps if plan.mean_steps > 1 else _SAMPLE_SESSIONS
    return [plan.session(n).steps for n in range(math.ceil(min(count, 4 * _SAMPLE_SESSIONS)))]


def _left_s(lengths_s: Floats) -> float:
    """How long those under way at some moment have yet to go. Starting empty leaves that load out."""
    return float((lengths_s**2).sum() / max(2 * lengths_s.sum(), 1e-9))


def _fill_s(lengths_s: Floats) -> float:
    """When the requests that are open reach `FULL` of their steady number."""
    ordered = np.sort(np.append(0, lengths_s))
    open_ = ordered.cumsum() + ordered * np.arange(len(ordered))[::-1]
    return float(np.interp(FULL * open_[-1], open_, ordered))
