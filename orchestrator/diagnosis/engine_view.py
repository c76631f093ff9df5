"""The served requests of an excerpt as their engines saw them, with the steps where those show."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.ndimage import percentile_filter

from orchestrator.columns.percentiles import Floats, Ints
from orchestrator.diagnosis.excerpt import Excerpt, Server
from orchestrator.diagnosis.expected import Surroundings
from orchestrator.diagnosis.own_time import FirstTokens
from orchestrator.diagnosis.slowdowns import StepTimes, step_times
from orchestrator.steps.replicas import replicas_of
from orchestrator.steps.table import Steps, no_pauses, pauses_of, steps_of
from orchestrator.steps.timings import Spans, Timings

# With more tokens a chunk, or fewer chunks an answer, they show no more than the first and last do.
_COARSE, _FEWEST_CHUNKS = 24, 3
_BURST = 5  # chunks
_FAR_SLOWER, _NEIGHBOURS = 1.7, 41


class EngineView:
    """`timings` begin when a request reached its engine, and have the replicas far apart."""

    def __init__(self, excerpt: Excerpt, server: Server) -> None:
        self.excerpt, self.server, timings = excerpt, server, excerpt.timings
        self.buffered = excerpt.burst_share > 0.5
        # For so long a request was held on its way in, and its first token on its way out.
        self.refused = excerpt.rows.refusals[excerpt.served] > 0  # and sent again, within `front_s`
        self.front_s = np.maximum(self._front_s(timings), self._retrying_s(timings))
        self.buffered_s = self._buffered_s(timings)
        too_few = timings.tokens_a_chunk > _COARSE or timings.chunks.mean() < _FEWEST_CHUNKS
        if self.buffered or self.buffered_s.any() or too_few or not timings.chunks.all():
            timings = timings.without_chunks()
            timings = replace(timings, first_s=timings.first_s - self.buffered_s)
        self.replicas = replicas_of(timings)
        self.shift_s = self.replicas.replica.astype(float) * timings.span_s
        timings = timings.shifted(self.shift_s, self.front_s)

        self.steps: Steps | None = None
        self.times: StepTimes | None = None
        self.hides_replicas = self.replicas.count > max(1, len(excerpt.addresses))
        # With several tokens a chunk, a request is easily put with the wrong hidden replica.
        self.may_misplace = self.hides_replicas and timings.tokens_a_chunk > 1.5
        self.pauses = no_pauses(timings)
        if self.replicas.is_sharp:
            self.pauses = pauses_of(timings, may_be_mixed=self.hides_replicas)
        self.hits_are_known = excerpt.tells_hits or not excerpt.ideal.any()
        if not self.hits_are_known and (cached := _hits_by_metrics(excerpt, server)) is not None:
            timings, self.hits_are_known = replace(timings, cached=cached), True
        self.first_tokens = FirstTokens(timings)
        if len(timings.chunks_s):
            self.steps = steps_of(timings, self.pauses)
            self.times = step_times(timings, self.steps, self._surroundings(timings))
            if (self.times.cached != timings.cached).any():
                self.first_tokens = FirstTokens(
                    timings := replace(timings, cached=self.times.cached)
                )
        self.timings, self.ttft_s = timings, timings.first_s - timings.sent_s

    @cached_property
    def step_s(self) -> Floats:
        """An engine's step around each request's first token."""
        timings = self.timings
        if not (self.steps and self.times):
            return np.minimum(timings.pace_s, np.median(timings.pace_s))
        step_s = np.maximum(self.times.decode_s[self.steps.first_step], self.times.decode.step_s)
        return np.asarray(step_s / timings.tokens_a_chunk)

    @cached_property
    def slowness(self) -> Floats:
        """Where no steps show: how many times slower each stream was than those beside it, if far."""
        timings, found = self.timings, np.ones(len(self.timings))
        long = np.flatnonzero(timings.chunks > 5)
        if self.replicas.is_sharp or self.replicas.count > 1 or len(long) < _NEIGHBOURS:
            return found
        long = long[np.argsort(timings.first_s[long])]
        spread = np.outer(timings.chunks[long] - 3, np.linspace(0, 1, 9)).astype(np.int64)
        gaps_s = np.sort(timings.gaps_s[timings.starts[long, None] + 1 + spread])[:, 2]
        ratios = gaps_s / percentile_filter(gaps_s, 25, _NEIGHBOURS).clip(1e-6)
        if np.mean(slow := ratios > _FAR_SLOWER) > 0.05:
            found[long[slow]] = ratios[slow]
        return found

    @cached_property
    def token_s(self) -> float | None:
        """Between a stream's tokens while no prompt is read, if steps show."""
        if not (self.steps and self.times and self.replicas.is_sharp and self.steps.streams.any()):
            return None
        step_s, weights = self.times.decode_s * self.times.factors, self.steps.streams
        return float((step_s @ weights) / (self.steps.part @ weights) / self.timings.tokens_a_chunk)

    @cached_property
    def token_alone_s(self) -> float | None:
        """The same for a stream with at most one other, if the run had such times."""
        if not (steps := self.steps) or not self.replicas.is_sharp:
            return None
        alone = (steps.streams > 0) & (steps.streams < 3) & (steps.waiting == 0)
        return (
            float(np.median(steps.took_s[alone])) / self.timings.tokens_a_chunk
            if alone.sum() > 4
            else None
        )

    @property
    def token_ms_per_stream(self) -> float:
        """What one more stream of the usual length adds to each token."""
        if not self.times:
            return 0
        cost, timings = self.times.decode, self.timings
        context = np.average(timings.prompt + timings.output / 2, weights=timings.output)
        return float(1000 * (cost.stream_s + cost.context_s * context) / timings.tokens_a_chunk)

    def replica_at(self, at_s: Floats) -> Ints:
        """Whose these times of `timings` are."""
        real = self.excerpt.timings
        return np.asarray(
            ((at_s - real.sent_s.min()) / real.span_s + 0.25).astype(np.int64).clip(0)
        )

    def real_s(self, at_s: Floats) -> Floats:
        """Times of `timings`, as times of the run."""
        return np.asarray(at_s - self.excerpt.timings.span_s * self.replica_at(at_s))

    def of_steps(self, amounts_s: Floats) -> Spans:
        assert self.steps is not None
        return Spans(self.steps.since_s, self.steps.until_s, amounts_s)

    def _front_s(self, timings: Timings) -> Floats:
        """By the server's own timings, or else by headers that come before the first token."""
        rows, served = self.excerpt.rows, self.excerpt.served
        waits_s = (rows.ttft - rows.server_queue - rows.server_prefill)[served] / 1000
        known = ~np.isnan(waits_s)
        if not self.excerpt.tells_queue:
            header_s = rows.first_byte_ns[served] / 1e9
            least_s = max(0.001, 0.3 * timings.gap_s / timings.tokens_a_chunk)
            waits_s, known = header_s - timings.sent_s, timings.first_s - header_s > least_s
        if known.mean() < 0.7:
            return np.zeros(len(timings))
        return np.where(known, waits_s - np.quantile(waits_s[known], 0.02), 0).clip(0)

    def _retrying_s(self, timings: Timings) -> Floats:
        ttft_s = timings.first_s - timings.sent_s
        usual_s = np.median(ttft_s[~self.refused]) if not self.refused.all() else 0
        return np.asarray((ttft_s - usual_s).clip(0) * self.refused)

    def _buffered_s(self, timings: Timings) -> Floats:
        """A first token waited for as long as the others in its burst took to make."""
        long = timings.starts[timings.chunks > _BURST]
        opening_s = timings.chunks_s[long + _BURST - 1] - timings.chunks_s[long]
        opens_with_one = np.sum(opening_s < self.excerpt.burst_gap_s) > len(timings) / 2
        if not ((self.buffered or opens_with_one) and timings.chunks.all()):
            return np.zeros(len(timings))
        breaks = np.flatnonzero(timings.gaps_s > self.excerpt.burst_gap_s)
        ends = np.append(breaks, len(timings.gaps_s))[breaks.searchsorted(timings.starts)]
        burst = np.minimum(ends - timings.starts, timings.chunks)
        several = burst < timings.chunks
        pace_s = (timings.last_s - timings.first_s)[several] / (timings.chunks - burst)[several]
        held_s = (burst - 1) * (float(np.median(pace_s)) if len(pace_s) else timings.span_s)
        most_s = 0.95 * (timings.first_s - timings.sent_s - self.front_s)
        return np.asarray(np.minimum(held_s, most_s))

    def _surroundings(self, timings: Timings) -> Surroundings:
        excerpt, rows = self.excerpt, self.excerpt.rows
        unserved = ~excerpt.served & (rows.http_status < 400) & ~np.isnan(rows.sent_s)
        whole = unserved & rows.answered
        tokens = np.where(whole, rows.input_tokens, rows.planned_input_tokens)[unserved]
        tokens = np.fmax(tokens, excerpt.timings.prompt.mean())
        return Surroundings(
            group=self.replicas.group,
            is_sharp=self.replicas.is_sharp,
            is_sure=self.replicas.is_sharp and not self.may_misplace,
            alone_s=np.minimum(
                self.first_tokens.entry_s + self.first_tokens.read_s,
                timings.first_s - timings.sent_s,
            ),
            hidden_replicas=self.hides_replicas,
            firsts_s=np.sort(excerpt.timings.first_s),
            shift_s=self.shift_s,
            ideal=None if self.hits_are_known else excerpt.ideal,
            unserved_s=(rows.sent_s[unserved], rows.end_s[unserved]),
            unserved_tokens=float(tokens.max(initial=0)),
            unstreamed_s=(rows.sent_s[whole], rows.end_s[whole]),
            span_s=excerpt.span_s,
        )


def _hits_by_metrics(excerpt: Excerpt, server: Server) -> Floats | None:
    """Each request's cached tokens, if the server's total leaves little doubt of them."""
    if not server.metrics or (share := server.metrics.prefix_cache_hit_share) is None:
        return None
    of_ideal = share * excerpt.timings.prompt.sum() / excerpt.ideal.sum()
    return None if 0.15 < of_ideal < 0.85 else excerpt.ideal * round(min(1, of_ideal))
