"""Signs in the token times that a server does what no twin does. A short check can miss these."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.joining import IN_STEP
from orchestrator.console import percent
from orchestrator.steps.costs import pairs
from orchestrator.steps.replicas import replicas_of
from workers.engine.scheduler import Costs

_FEWEST_PAIRS = 6  # of streams, to tell whether they keep step
_STALL_S, _STALL_STEPS, _FEWEST_STALLS, _STALLED = 0.4, 10, 3, 0.01  # the last is a share of time
_APART_S, _FEWEST_OVERTAKEN, _OVERTAKEN = 0.05, 5, 0.1  # and of a loop's requests


def unlike_any_twin(experiments: Sequence[Experiment], costs: Costs) -> list[str]:
    """The first reason, if there is one, since it may bring on the others."""
    return [*_pooled(experiments), *_batched_whole(experiments), *_stalling(experiments, costs)][:1]


def reorders(experiments: Sequence[Experiment]) -> bool:
    """Whether many of a queue began after one that was sent clearly later."""
    for timings in (each.timings for each in experiments if each.kind == "mixed"):
        sent_s, first_s, apart_s = timings.sent_s, timings.first_s, _APART_S + 2 * timings.gap_s
        later = sent_s > sent_s[:, None] + apart_s
        overtaken = (later & (first_s < first_s[:, None] - apart_s)).any(axis=1)
        if overtaken.sum() >= max(_FEWEST_OVERTAKEN, _OVERTAKEN * len(timings)):
            return True
    return False


def _pooled(experiments: Sequence[Experiment]) -> Iterator[str]:
    mixed = [
        t.timings for t in experiments if t.kind == "mixed" and t.steps and len(t.timings) >= 12
    ]
    counts = [replicas_of(timings).count for timings in mixed]
    if np.median(counts or [1]) >= 1.5 or _out_of_step(
        [e for e in experiments if e.kind == "beside"]
    ):
        yield (
            "The streams do not all keep step, so several engines stand behind this address. Calibrate "
            "one of them at its own address, and set twin.replicas to the number that you run."
        )


def _out_of_step(beside: Sequence[Experiment]) -> bool:
    """One engine gives a newcomer's second token in the very step that gives every stream its next."""
    near = list[bool]()
    for timings in (experiment.timings for experiment in beside if experiment.counted.all()):
        gap_s, each = timings.gap_s, np.split(timings.chunks_s, timings.starts[1:])
        jitter_s = np.quantile(abs(timings.some_gaps_s - gap_s), 0.4)
        if timings.tokens_a_chunk < 1.05 and jitter_s < IN_STEP * gap_s / 4:
            near += [
                bool(abs(stream_s - newcomer_s[1]).min() < IN_STEP * gap_s)
                for stream_s, newcomer_s in product(each, repeat=2)
                if len(newcomer_s) == 2 < len(stream_s)
                and stream_s[0] < newcomer_s[1] < stream_s[-1]
            ]
    return len(near) >= _FEWEST_PAIRS and bool(np.mean(near) < 0.6)


def _batched_whole(experiments: Sequence[Experiment]) -> Iterator[str]:
    beside = [each for each in experiments if each.kind == "beside" and each.counted.all()]
    waited = [
        each.times.first_s[each.traffic.output <= 2].min() > each.times.last_s[0] for each in beside
    ]
    if len(waited) > 1 and all(waited):
        yield (
            "A new request waits until the running ones have ended, although the batch has room. A twin "
            "is of an engine that batches continuously, so measure this one with `tokenstorm search`."
        )


def _stalling(experiments: Sequence[Experiment], costs: Costs) -> Iterator[str]:
    """A stall is a step far longer than the prompts that it ended, and the next one, can explain."""
    stalls_s, seen_s = list[float](), 0.0
    for experiment in experiments:
        if (steps := experiment.steps) is None or len(steps.pauses.since_s):
            continue
        timings = experiment.timings
        read_ns = costs.prefill_ns * timings.prompt + costs.chunk_ns
        read_ns += costs.attention_ns * pairs(timings.prompt, timings.prompt)
        order = np.argsort(timings.first_s)
        begin, end = (
            timings.first_s[order].searchsorted(at_s + timings.gap_s / 2)
            for at_s in (steps.since_s, steps.until_s)
        )
        read_s = np.append(0, read_ns[order].cumsum()) / 1e9
        end += np.append(timings.sent_s[order], np.inf)[end] < steps.until_s
        most_s = _STALL_S + _STALL_STEPS * timings.gap_s + 3 * (read_s[end] - read_s[begin])
        stalls_s += steps.took_s[(steps.streams > 0) & (steps.took_s > most_s)].tolist()
        seen_s += float(steps.took_s.sum())
    if len(stalls_s) >= _FEWEST_STALLS and sum(stalls_s) > _STALLED * seen_s:
        yield (
            f"The server stood still {len(stalls_s)} times for about {np.median(stalls_s):.1f} s, or "
            f"{percent(round(sum(stalls_s) / seen_s, 3))} of the time, which a twin cannot foresee. If it "
            "was still warming up, or its machine was busy, calibrate again. Otherwise measure it with "
            "`tokenstorm search`."
        )
