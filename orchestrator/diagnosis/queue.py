"""Which requests waited in a queue, and what held it."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.diagnosis.ceilings import Ceiling, ceiling_of
from orchestrator.diagnosis.engine_view import EngineView
from orchestrator.diagnosis.own_time import OwnTime, fit_in_turn, reading_spans
from orchestrator.steps.timings import Spans, varies
from orchestrator.store.diagnosis import Code

JOINING_STEPS = 2.5  # a request may wait so many for its turn, with no queue at all
_PACE_LAG = 16
_FEWEST_TOKENS = 100  # of a prompt that may well take most of the time to its first token


@dataclass(frozen=True)
class Queue:
    """Its arrays have a value for each served request."""

    view: EngineView
    own: OwnTime

    @cached_property
    def read_s(self) -> Floats:
        return self.own.cost.of(self.view.timings.prompt, self.view.timings.fresh)

    @cached_property
    def own_s(self) -> Floats:
        return np.minimum(self.own.entry_s + self.read_s, self.view.ttft_s)

    @cached_property
    def admitted_s(self) -> Floats:
        return self.view.timings.first_s - self.own_s

    @cached_property
    def queued(self) -> Mask:
        joining_s = 1.5 * JOINING_STEPS * self.view.step_s
        return np.asarray(self.view.ttft_s > 1.2 * self.own_s + joining_s)

    @cached_property
    def _held_in_front(self) -> Mask:
        return np.asarray((self.view.front_s > self.own_s) & ~self.view.refused)

    @cached_property
    def stalls(self) -> Spans:
        """Where requests are let in at a pace, one that waits for an idle engine is held before it."""
        if not (times := self.view.times) or not (steps := self.view.steps):
            return Spans.none()
        return self.view.of_steps(times.stall_s * ((steps.streams > 0) | (self.pace_per_s is None)))

    @cached_property
    def busy(self) -> Spans:
        """When an engine read a prompt, or stalled."""
        steps, times = self.view.steps, self.view.times
        if not (steps and times and self.view.replicas.is_sharp):
            read = reading_spans(self.view.timings, self.read_s, self.read_s * self.own.in_turn)
            stalls = self.stalls
            return Spans.covering(
                np.append(read.since_s, stalls.since_s), np.append(read.until_s, stalls.until_s)
            )
        took_s = steps.until_s - steps.since_s
        idle_s = np.minimum(took_s, 2 * np.bincount(steps.first_step, self.own_s, len(steps)))
        reading_s = np.where(steps.streams > 0, took_s * times.reads, idle_s) * self.own.in_turn
        stalled_s = self.stalls.between(steps.since_s, steps.until_s)
        return self.view.of_steps(np.minimum(took_s, reading_s + stalled_s))

    @cached_property
    def pace_per_s(self) -> float | None:
        """The rate at which the requests that waited were let in, if it was far more even than chance."""
        view = self.view
        in_s = (self.admitted_s - view.shift_s)[self.queued]
        if (held := self._held_in_front).sum() > self.queued.sum():
            in_s = (view.timings.sent_s - view.shift_s)[held]
        if len(in_s := np.sort(in_s)) < 2 * _PACE_LAG:
            return None
        low, middle, high = np.quantile(in_s[_PACE_LAG:] - in_s[:-_PACE_LAG], [0.2, 0.5, 0.7])
        return float(_PACE_LAG / middle) if high - low < 0.07 * middle else None

    @cached_property
    def overtaken_share(self) -> float:
        """Of the requests that waited: those that a later one passed."""
        view = self.view
        order = np.argsort(view.timings.sent_s, kind="stable")
        first_s, queued = view.timings.first_s[order], self.queued[order]
        later_s = np.minimum.accumulate(first_s[::-1])[::-1]
        overtaken = later_s < first_s - np.maximum(self.own_s, 0.2 * view.ttft_s)[order]
        return float(overtaken[queued].sum() / max(1, queued.sum()))

    @property
    def is_mixture(self) -> bool:
        """One address hides several queues."""
        return not self.view.replicas.is_sharp and self.overtaken_share > 0.15

    @cached_property
    def prefill_load(self) -> float:
        """The share of the time with a queue that its prompts need, if they are read in turn."""
        timings, queued = self.view.timings, self.queued
        queue_s = Spans.covering(timings.sent_s[queued], timings.first_s[queued]).amounts.sum()
        return float(self.read_s[queued].sum() / queue_s) if queue_s else 0

    @cached_property
    def ceiling(self) -> Ceiling:
        """What held the requests that had reached the engine, or may have."""
        found = self._over(self.view.timings.sent_s[self.queued], self.admitted_s[self.queued])
        view = self.view
        if view.server.queue_is_outside:
            return replace(found, code="frontend", rival=None)
        if self._reads_a_little_each_step(found):
            return replace(found, code="prefill_backlog", rival=None, is_plain=False)
        if found.is_plain:
            is_blurred = found.code == "batch_full" and self._may_pass_one_stage
            return replace(found, rival=self._one_stage) if is_blurred else found
        if not self.own.in_turn and 0.7 < self.prefill_load < 1.3:  # as on GPUs of their own
            return replace(found, code="prefill_backlog", rival=None)
        if view.server.queue_is_inside:
            return found
        if self.pace_per_s:
            return self._paced(found)
        if view.replicas.is_sharp and not view.hides_replicas and self.overtaken_share > 0.7:
            # The engine took those that came later.
            return replace(found, code="frontend", rival=None)
        return found

    @cached_property
    def front(self) -> Ceiling:
        """What held requests before their headers. A server may send those once they have a place."""
        view, held = self.view, self._held_in_front
        found = self._over((view.timings.sent_s - view.front_s)[held], view.timings.sent_s[held])
        is_inside = not (view.server.queue_is_outside or view.excerpt.tells_queue)
        if is_inside and found.code == "batch_full" and found.is_plain and self.queued.mean() < 0.1:
            return found
        if self.pace_per_s:
            return self._paced(found)
        return replace(found, code="frontend", rival=None)

    def _reads_a_little_each_step(self, found: Ceiling) -> bool:
        """Under a small token budget every step is a little slower, and a first token's no more so."""
        view, steps, times = self.view, self.view.steps, self.view.times
        if not (steps and times and view.replicas.is_sharp and len(found.held)):
            return False
        held = found.held.between(steps.since_s, steps.until_s) > steps.took_s / 2
        held &= steps.streams > 0
        if held.sum() < 20 or view.timings.fresh.mean() < _FEWEST_TOKENS:
            return False
        extras = steps.took_s / (times.decode_s * times.factors).clip(1e-9) - 1
        at_firsts = (
            np.median(extras[steps.first_step[self.queued]]) if self.queued.any() else np.inf
        )
        is_even = at_firsts < 2 * np.median(extras[held])
        takes_steps = np.median(self.own_s) > 2.5 * np.median(view.step_s)
        return bool(np.mean(extras[held] > 0.04) > 0.85 and is_even and takes_steps)

    @property
    def _may_pass_one_stage(self) -> bool:
        """Any stage that takes requests in turn levels the streams, if the answers are equally long.

        Even the quickest request has then taken about as long as lies between two that queued.
        """
        view = self.view
        if varies(view.timings.output) or view.server.batch_limit:
            return False
        apart_s = np.diff(np.sort(view.timings.first_s[self.queued]))
        if len(apart_s) < _PACE_LAG:
            return False
        low_s, usual_s, high_s = np.quantile(apart_s, [0.2, 0.5, 0.8])
        is_even = usual_s > 2 * np.median(view.step_s) and high_s - low_s < 0.6 * usual_s
        return bool(is_even and 0.5 < view.ttft_s.min() / apart_s.mean() < 2)

    @property
    def _one_stage(self) -> Code:
        """Prompts are read at an even pace only if they are equally long."""
        return "frontend" if varies(self.view.timings.fresh) else "prefill_backlog"

    def _paced(self, found: Ceiling) -> Ceiling:
        """A busy frontend takes its time over a request that comes alone too. A limit lets it pass."""
        pace_per_s = self.pace_per_s or 0
        is_one_apart = 0.7 < self.view.ttft_s.min() * pace_per_s < 1.3
        may_be_prefill = is_one_apart and not varies(self.view.timings.fresh)
        rival: Code | None = "prefill_backlog" if may_be_prefill else None
        if self.own.entry_s * pace_per_s < 0.7:
            return replace(found, code="rate_limit", rival=rival)
        return replace(found, code="frontend", rival=rival or "rate_limit")

    def _over(self, since_s: Floats, until_s: Floats) -> Ceiling:
        if not len(since_s) + len(self.view.pauses.chunk):
            return Ceiling(Spans.none())
        about = self.admitted_s, self.busy
        return ceiling_of(self.view, (since_s, until_s), *about, is_mixture=self.is_mixture)


def queue_of(view: EngineView, own: OwnTime) -> Queue:
    """Settles what the time that every first token takes consists of."""
    step_s, fresh = float(np.median(view.step_s)), float(view.timings.fresh.mean())
    if own.entry_s > 4 * JOINING_STEPS * step_s:  # even the quickest may have waited for a place
        queue = Queue(view, replace(own, entry_s=step_s))
        # A delay on the way is the same for all, and a wait in a queue is not.
        quickest_s, usual_s = np.quantile(view.ttft_s, [0, 0.5])
        is_long = usual_s > 1.25 * quickest_s and own.entry_s > 40 * step_s
        if queue.ceiling.is_plain or (
            is_long and view.first_tokens.may_all_have_queued and not queue.pace_per_s
        ):
            return queue
    if not own.told_apart and fresh >= _FEWEST_TOKENS and own.entry_s > step_s:
        cost = replace(own.cost, token_s=own.cost.token_s + (own.entry_s - step_s) / fresh)
        in_turn = not view.replicas.is_sharp and fit_in_turn(view.timings, cost)
        if np.mean(cost.of(view.timings.prompt, view.timings.fresh) > 1.15 * view.ttft_s) < 0.05:
            own = OwnTime(step_s, cost, in_turn, told_apart=False)
        else:  # the longer prompts were too quick for that
            own = replace(own, told_apart=True)
    return Queue(view, own)
