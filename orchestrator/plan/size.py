"""Counts a plan's requests, by client and by stage, before the run and in constant memory."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import count

import numpy as np

from orchestrator.console import counted, first_of, waiting
from orchestrator.errors import InputError
from orchestrator.plan.datasets import Dataset
from orchestrator.plan.plan import NEVER_NS, Plan
from orchestrator.prompts.draws import BLOCK


@dataclass(frozen=True)
class Size:
    """The measured part of a plan, which leaves out the warm-up."""

    requests_by_client: list[int]
    sessions: int
    last_due_s: float
    end_index: int  # one past the last request, the warm-up's included
    positions: list[int]  # how far into each dataset it reaches
    requests_by_stage: dict[int, int]


@waiting("Laying out the plan")
def size_of(plan: Plan, clients: int) -> Size | None:
    """None for a closed loop that only time ends."""
    if plan.closed_loop and plan.requests is None:
        return None
    warmup_ns = 0 if plan.closed_loop else int(plan.load.warmup * 1e9)
    stop_ns = NEVER_NS if plan.stop_s is None else int(plan.stop_s * 1e9)
    by_client, positions = np.zeros(clients, np.int64), np.zeros(len(plan.datasets), np.int64)
    sessions = last_due_ns = end_index = 0
    starts_ns = [round(stage.start_s * 1e9) for stage in plan.stages[1:]]
    by_span = np.zeros(len(starts_ns) + 1)
    for block in count():
        frame = plan.frame(block)
        measured = np.where(frame.due_ns >= warmup_ns, frame.steps, 0)
        room = (plan.requests or math.inf) - by_client.sum() - (measured.cumsum() - measured)
        sent = int(((frame.due_ns < stop_ns) & (room > 0)).sum())
        allowed = np.where(measured, room, np.inf)  # the last session may be cut short
        steps = np.minimum(frame.steps, allowed)[:sent].astype(np.int64)
        measured = np.minimum(measured[:sent], steps)
        owners = plan.owners(block * BLOCK + np.arange(sent), clients)
        by_client += np.bincount(owners, measured, clients).astype(np.int64)
        spans = np.searchsorted(starts_ns, frame.due_ns[:sent], side="right")
        by_span += np.bincount(spans, measured, len(by_span))
        positions += np.bincount(frame.dataset[:sent], minlength=len(positions))
        sessions += int(np.count_nonzero(measured))
        if sent:
            last_due_ns = int(frame.due_ns[sent - 1])
            end_index = int(frame.first_index[sent - 1] + steps[-1])
        if sent < BLOCK:
            break
    goes_on = plan.replay and plan.replay.has_earlier and plan.mean_steps > 1
    if not (sessions or plan.start.sessions or goes_on):
        key = "load.scale" if plan.replay else "load.rate"
        raise InputError(f"no request falls due after the warm-up; raise {key} or the duration.")
    by_stage = Counter[int]()
    for span, requests in zip(plan.stages, by_span, strict=False):
        if span.number and not plan.closed_loop:
            by_stage[span.number] += int(requests)
    reach = last_due_ns / 1e9, end_index, positions.tolist()
    return Size(by_client.tolist(), sessions, *reach, dict(by_stage))


def offered_per_s(plan: Plan, size: Size | None) -> float | None:
    """An open loop's planned rate. Random arrivals make it differ from `load.rate`."""
    if size is None or plan.closed_loop or plan.mean_steps > 1:  # sessions pace themselves
        return None
    requests = sum(size.requests_by_client)
    if plan.duration_s is not None and is_timed(plan, size):
        return requests / plan.duration_s
    span_s = size.last_due_s - plan.load.warmup
    gaps = size.sessions - (plan.load.warmup == 0)
    return requests / size.sessions * gaps / span_s if span_s > 0 else plan.load.rate


def is_timed(plan: Plan, size: Size | None) -> bool:
    """Whether the clock ends the sending, before the count or the trace runs out."""
    if size is None or plan.closed_loop or plan.stop_s is None:
        return plan.stop_s is not None
    trace_ends = plan.trace_s is not None and size.positions[0] >= len(plan.trace_s)
    if plan.replay and plan.load.skip is not None and plan.mean_steps > 1:
        trace_ends = False  # the sessions that are under way go on
    elif plan.replay:  # which lays out only what can be sent
        trace_ends &= plan.replay.length_s / (plan.load.speedup or 1) < plan.stop_s + (
            plan.load.skip or 0
        )
    return not trace_ends and sum(size.requests_by_client) != plan.requests


def describe(plan: Plan, size: Size | None) -> str:
    load = plan.load
    if plan.replay:
        users, recorded = plan.replay.users, plan.replay.recorded_users
        shape = f"a trace of {plan.replay.length_s:,.1f} s"
        if load.scale:
            shape += f" with {load.scale:g} times the users ({users:,} in place of {recorded:,})"
        shape += f" at {load.speedup:g} times its speed" if load.speedup else ""
        shape += f", from {load.skip:g} s on," if load.skip else ""
    elif plan.trace_s is not None:
        sessions = (
            f"{counted(len(plan.trace_s), 'session')} begun within"
            if plan.has_pauses
            else "a trace of"
        )
        shape = f"{sessions} {plan.trace_s[-1]:,.1f} s"
        shape += f" at {load.speedup:g} times its speed" if load.speedup else ""
    else:
        rate = f"{plan.peak:,.4g} requests/s"
        streams = counted(plan.peak, "session" if plan.has_pauses else "stream")
        shape = f"{counted(len(load.stages), 'stage')} of up to " if load.stages else ""
        shape += streams + " at once" * plan.has_pauses if plan.closed_loop else rate
        if own := [_own_rate(dataset) for dataset in plan.datasets if dataset.rate]:
            shape += f" ({first_of(own, 6)})"
    shape += f" (at most {plan.cap:,} at once)" if plan.cap else ""
    timed = plan.duration_s is not None and is_timed(plan, size)
    requests = sum(size.requests_by_client) if size else 0
    shape += f" for {plan.duration_s:g} s" if timed else f" for {counted(requests, 'request')}"
    if plan.replay and plan.replay.has_earlier and plan.has_pauses and not (timed or plan.requests):
        shape += " and those of the sessions under way" * (load.start == "steady")
    return shape + (f" after {load.warmup:.3g} s of warm-up" if load.warmup else "")


def _own_rate(dataset: Dataset) -> str:
    rate = (dataset.rate or 0) * dataset.sessions.mean_steps
    return f"{dataset.chain or dataset.name} {rate:,.4g}{' sessions' * bool(dataset.chain)}/s"


def knows_its_rows(plan: Plan, size: Size | None) -> bool:
    """Whether the rows used are known in advance. They are not if a closed loop is timed."""
    return size is not None and not (plan.closed_loop and (plan.load.warmup or plan.stop_s))
