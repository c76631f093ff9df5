"""The limits that experiments reached: on the batch, and on the KV cache.

An experiment was *held* if requests waited through steps that read no prompt, or a stream was put aside.
Where it was held at about the most context that any experiment had, that is the KV cache. Where it was
held with far less, that is the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.calibration.experiment import Experiment
from orchestrator.steps.timings import open_at
from orchestrator.store.twin import Bound, Extent, Model

_IDLE_STEPS = 6  # with no first token, after which a waiting request is taken to be held
_LEAST_KV_TOKENS = 128


@dataclass(frozen=True)
class Peak:
    streams: int  # the most that decoded at once
    context: int  # the most tokens that they held
    held: bool
    preempted: bool = False


def peak_of(experiment: Experiment) -> Peak:
    timings, steps = experiment.timings, experiment.steps
    if not len(timings):
        return Peak(0, 0, False)
    # Just before an answer ends, well clear of any newcomer that takes its place.
    at_s = np.maximum(timings.last_s - 1.5 * timings.gap_s, (timings.first_s + timings.last_s) / 2)
    streams = open_at(timings.first_s, timings.last_s, at_s)
    context = steps.context.max() if steps else timings.context_at(at_s).max()
    idle_s, firsts_s = _IDLE_STEPS * timings.gap_s, np.sort(timings.first_s)
    latest_s = firsts_s[firsts_s.searchsorted(at_s, "right") - 1]
    sent_s = experiment.times.sent_s + idle_s
    first_s = np.nan_to_num(experiment.times.first_s, nan=np.inf)
    waited = open_at(sent_s, np.maximum(sent_s, first_s), at_s) > 0
    if experiment.kind == "mixed":
        # A long prompt also keeps requests waiting, but at no one number of streams.
        most = int(np.quantile(streams, 0.95))
        long = np.median(first_s - sent_s) > np.median(timings.last_s - timings.first_s) / 4
        held = bool(long and waited[streams >= most].mean() > 0.9)
        return Peak(most if held else int(streams.max()), int(context), held)
    held = bool((waited & (at_s - latest_s > idle_s - 1.5 * timings.gap_s)).any())
    if steps and experiment.kind == "full":
        held &= _was_idle(experiment, float(at_s.min()))
    pauses = steps.pauses if steps else None
    preempted = bool(
        pauses and (pauses.until_s - pauses.since_s)[~pauses.caught_up].max(initial=0) > idle_s
    )
    most = int(steps.streams.max()) if steps and preempted else int(streams.max())
    return Peak(max(1, most), int(context), held or preempted, preempted)


def _was_idle(experiment: Experiment, at_s: float) -> bool:
    """Whether the wait for the next first token was far longer than any before, so not its prompt."""
    firsts_s = np.sort(experiment.timings.first_s)
    before, after = firsts_s[firsts_s <= at_s], firsts_s[firsts_s > at_s]
    if not len(before) or not len(after):
        return True
    return bool(after[0] - before[-1] > 1.3 * np.diff(before, prepend=0).max())


def most_kv_tokens(experiments: Sequence[Experiment], model: Model, admission: str) -> int:
    """With a larger KV cache than this, an experiment that it held would have gone on."""
    seen, bounds = [(each, peak_of(each)) for each in experiments], list[int]()
    context = max(peak.context for _, peak in seen)
    for experiment, peak in seen:
        by_kv = peak.preempted or peak.streams < 0.95 * model.max_streams.value
        if experiment.kind == "full" and peak.held and by_kv:
            prompt, output = experiment.traffic.prompt.max(), experiment.traffic.output.max()
            each = model.block_tokens // 2 + output * (admission == "answer")
            unseen = peak.streams * each + (prompt + each) * (not peak.preempted)
            bounds.append(int(peak.context + unseen))
    return max(context, min(bounds, default=10**12))


def ceilings_of(experiments: list[Experiment]) -> tuple[Bound, Bound, Extent]:
    """The greatest batch, the size of the KV cache, and the most that was seen."""
    peaks = [peak_of(experiment) for experiment in experiments]
    streams, context = max(p.streams for p in peaks), max(p.context for p in peaks)
    longest = max(
        int((t.traffic.prompt + t.traffic.output)[t.counted].max(initial=0)) for t in experiments
    )
    held = [peak for peak in peaks if peak.held]
    by_kv = [
        p
        for p, experiment in zip(peaks, experiments, strict=True)
        # A run may have been held by another limit on the batch, so it has to come nearer.
        if p.held
        and p.context > (0.8 if experiment.kind == "mixed" else 0.5) * context
        and (p.streams < 0.95 * streams or p.preempted)
    ]
    by_batch = [
        p for p in held if p.streams >= 0.95 * streams and not (by_kv and p.context > 0.6 * context)
    ]
    streams = min((peak.streams for peak in by_batch), default=streams)
    kv_tokens = max(context, longest + 256, _LEAST_KV_TOKENS)
    if not by_kv:  # it held so much, with each stream's last block partly empty
        kv_tokens += 64 * streams
    return (
        Bound(streams, bool(by_batch)),
        Bound(kv_tokens, bool(by_kv)),
        Extent(longest, streams, context),
    )
