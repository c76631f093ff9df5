"""Divides each served request's time into its own work and the delays that it met, by cause.

A queue is often a consequence. While an engine never catches up, all the time that it has lost is
added to every later wait. So a wait goes first to the stalls, the cold start, the slow backend and
the cache misses since its queue formed, and only the rest to whatever held the queue. A closed loop
carries no such debt: its queue can last for the whole run, and is never longer for an old stall.
"""

from collections import defaultdict
from functools import cached_property

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.diagnosis.engine_view import EngineView
from orchestrator.diagnosis.own_time import backlog_waits_s, reading_spans
from orchestrator.diagnosis.queue import JOINING_STEPS, queue_of
from orchestrator.diagnosis.shares import Parts, added
from orchestrator.steps.timings import Spans
from orchestrator.store.diagnosis import Code

LOSSES: tuple[Code, ...] = ("stalls", "cold_start", "slow_backend", "cache_misses")
_HELD_SHARE = 0.2  # of a wait. Prompts are read in a full batch too, as places come free.
_MISSED_TOKENS, _MISSED_SHARE = 96, 0.15  # caches keep whole blocks, so smaller misses are none


class Delays:
    """Its arrays have a value for each served request."""

    def __init__(self, view: EngineView, long_prompt_s: float | None) -> None:
        """A prompt is long if its first token takes more than `long_prompt_s` with no queue."""
        self.view, timings, excerpt = view, view.timings, view.excerpt
        told_s = excerpt.rows.server_prefill[excerpt.served] / 1000
        reading = view.times.reading if view.times and view.replicas.is_sharp else None
        self.queue = queue_of(view, view.first_tokens.own_time(reading, told_s))
        missed = (excerpt.ideal - timings.cached).clip(0)
        least = np.maximum(_MISSED_TOKENS, _MISSED_SHARE * timings.fresh)
        self.missed_tokens = missed * (missed > least)
        needed = (timings.fresh - self.missed_tokens).clip(1)
        needless_s = self.queue.read_s - self.queue.own.cost.of(timings.prompt, needed)
        self._needless_s = np.minimum(needless_s, self.queue.own_s)
        self.own_s = self.queue.own_s - self._needless_s  # to its first token
        self.is_long = self.own_s > (long_prompt_s or max(1, 8 * float(np.median(self.own_s))))

        self.wait_s = view.ttft_s - self.queue.own_s
        self._held_s = self.queue.ceiling.held.between(timings.sent_s, self.queue.admitted_s)
        self.is_held = self._held_s > _HELD_SHARE * self.wait_s
        self._waits = self._divided_waits()
        self.before = self._before_first_token()
        self.after = self.during(np.arange(len(timings)), timings.first_s, timings.last_s)
        self.decoding_s = (timings.last_s - timings.first_s - sum(self.after.values())).clip(0)

    def during(self, requests: Ints, since_s: Floats, until_s: Floats) -> Parts:
        """The delays of some requests while they decoded. The rest of that time was decoding."""
        view, pauses, count = self.view, self.view.pauses, len(self.view.timings)
        bounds_s = np.zeros((2, count))
        bounds_s[:, requests] = since_s, until_s
        inside_s = np.clip([pauses.since_s, pauses.until_s], *bounds_s[:, pauses.request])
        paused_s = inside_s[1] - inside_s[0]
        parts: Parts = {
            code: np.bincount(pauses.request, paused_s * own, count)[requests].astype(float)
            for code, own in self.kinds_of_pause.items()
        }
        unpaused = 1 - sum(parts.values()) / (until_s - since_s).clip(1e-9)
        for code in LOSSES[:3]:
            parts[code] = self._lost[code].between(since_s, until_s) * unpaused
        if not view.replicas.is_sharp:  # a stall may have been another replica's
            longest_s = view.excerpt.longest_gap_s[requests]
            parts["stalls"] *= longest_s > 0.7 * self.queue.stalls.amounts.min(initial=np.inf)
        prefill_s = self.others_prefill.between(since_s, until_s) * unpaused
        parts["cache_misses"] = np.zeros(len(requests))
        for code, spans in self._prefill_caused_by.items():
            parts[code] += (taken_s := np.minimum(prefill_s, spans.between(since_s, until_s)))
            prefill_s = prefill_s - taken_s
        parts["prefill_interference"] = prefill_s
        return self._with_known_causes(parts, requests, until_s - since_s)

    @property
    def token_s(self) -> Floats:
        """Between each one's tokens, less its delays."""
        return np.asarray(self.decoding_s / np.maximum(1, self.view.timings.output - 1))

    @cached_property
    def kinds_of_pause(self) -> dict[Code, Mask]:
        """A preempted stream goes on where it stopped. One that was held back catches up."""
        pauses, excerpt = self.view.pauses, self.view.excerpt
        held = pauses.caught_up | (excerpt.rows.silent_tokens[excerpt.served] > 0)[pauses.request]
        preempted = ~held & (self.queue.ceiling.code == "kv_full")
        return {"kv_full": preempted, "frontend": held, "unknown": ~held & ~preempted}

    @cached_property
    def others_prefill(self) -> Spans:
        if times := self.view.times:
            return self.view.of_steps(times.prefill_s)
        return self._reading(self.queue.read_s)

    def _reading(self, counted_s: Floats) -> Spans:
        if not (self.queue.own.in_turn and counted_s.any()):
            return Spans.none()
        return reading_spans(self.view.timings, self.queue.read_s, counted_s)

    @cached_property
    def _lost(self) -> dict[Code, Spans]:
        cold = slow = Spans.none()
        if times := self.view.times:
            cold, slow = self.view.of_steps(times.cold_s), self.view.of_steps(times.slow_s)
        each = self.queue.stalls, cold, slow, self._reading(self._needless_s)
        return dict(zip(LOSSES, each, strict=True))

    @cached_property
    def _prefill_caused_by(self) -> dict[Code, Spans]:
        """The prompts that pile up during a stall then hold up every stream at once."""
        read_s, ttft_s = self.queue.read_s, self.view.ttft_s.clip(1e-9)
        piled = {code: self._reading(read_s * self._waits[code] / ttft_s) for code in LOSSES[:2]}
        return piled | {"cache_misses": self._lost["cache_misses"]}

    def _divided_waits(self) -> Parts:
        timings, queue, left_s, parts = self.view.timings, self.queue, self.wait_s, Parts()
        sent_s, first_s = timings.sent_s, timings.first_s
        formed_s = np.append(sent_s.min(), Spans.covering(sent_s, first_s).since_s)
        formed_s = formed_s[formed_s.searchsorted(sent_s, "right") - 1]
        answer_s, rows = float(np.mean(timings.last_s - first_s)), self.view.excerpt.rows
        # A closed or capped loop sends less when time is lost.
        if rows.closed_loop or np.mean(rows.cap_wait > 0) > 0.5:
            formed_s = np.maximum(formed_s, sent_s - answer_s * ~self.is_held)
        # Slow steps fill a batch for about an answer's time before any queue shows.
        since_s = formed_s - self.is_held * answer_s
        for code, spans in self._lost.items():
            lost_s = spans.between(since_s, queue.admitted_s if code == "cache_misses" else first_s)
            # Prompts do not explain a wait in which none was read.
            if code == "cache_misses" and queue.ceiling.code == "unknown":
                lost_s = np.minimum(lost_s, left_s - self._held_s * self.is_held).clip(0)
            parts[code] = np.minimum(left_s, lost_s)
            left_s = left_s - parts[code]

        reading_s = np.minimum(left_s, queue.busy.between(sent_s, first_s))
        backlog_s = np.minimum(reading_s, backlog_waits_s(timings, queue.read_s))
        backlog_s = np.where(self.is_held, backlog_s, reading_s)
        long = self._reading(queue.read_s * self.is_long)
        parts["long_prompts"] = np.minimum(backlog_s, long.between(formed_s, queue.admitted_s))
        parts["prefill_backlog"] = backlog_s - parts["long_prompts"]
        parts["slow_decode"] = np.minimum(left_s - backlog_s, JOINING_STEPS * self.view.step_s)
        held_s = (left_s - backlog_s - parts["slow_decode"]) * queue.queued
        return added(parts, {queue.ceiling.code: held_s})

    def _before_first_token(self) -> Parts:
        view, sent_s = self.view, self.view.timings.sent_s
        stalled_s = self.queue.stalls.between(sent_s - view.front_s, sent_s)
        parts = added(self._waits, {"stalls": stalled_s, "cache_misses": self._needless_s})
        front_s = (view.front_s - stalled_s).clip(0)
        parts = added(parts, {self.queue.front.code: front_s * ~view.refused})
        parts = added(parts, {"rate_limit": front_s * view.refused})
        parts = added(parts, {"frontend": view.buffered_s})
        return self._with_known_causes(parts, np.arange(len(sent_s)), view.ttft_s - self.own_s)

    def _with_known_causes(self, parts: Parts, requests: Ints, took_s: Floats) -> Parts:
        """Moves time to a cause that is known by other means."""
        ceiling = self.queue.ceiling
        is_full = ceiling.code == "kv_full" and (
            ceiling.is_plain or len(self.view.pauses.chunk) > 2
        )
        if is_full and self.view.timings.cached.any():
            # The prefix cache is the free part of the KV cache.
            evicted_s = parts.pop("cache_misses")
            parts = added(parts, {"kv_full": evicted_s})
        if (slowness := self.view.slowness[requests]).max(initial=1) > 1:
            parts = {code: seconds / slowness for code, seconds in parts.items()}
            parts = added(parts, {"slow_backend": took_s * (1 - 1 / slowness)})
        return defaultdict(lambda: np.zeros(len(requests)), parts)
