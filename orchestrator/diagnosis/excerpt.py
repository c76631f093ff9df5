"""What a diagnosis reads: consecutive requests of a run, and what is known of their server."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.columns.rows import BURST_MS, Rows, or_zero
from orchestrator.steps.timings import Timings
from orchestrator.store.summary import Asked, ErrorKind, ServerFigures, Streams

_QUICK_SHARE, _MOST_BURST_GAP_S = 0.05, 0.001  # a share of a request's mean time for a chunk


@dataclass(frozen=True)
class Server:
    engine: str | None = None  # as `serve.engine` names them
    metrics: ServerFigures | None = None
    errors: list[ErrorKind] = field(default_factory=list)
    asked: Asked = field(default_factory=Asked)
    streams: Streams | None = None  # as we counted them
    batch_limit: int | None = None  # which only a twin's is known to have

    @property
    def queue_is_outside(self) -> bool:
        """The metrics cover our streams, and hardly any of the requests that waited."""
        theirs, ours = self.metrics, self.streams
        if not (theirs and theirs.running and theirs.waiting and ours):
            return False
        decoding, waiting = ours.decoding.mean or 0, ours.waiting.mean or 0
        unseen = waiting + decoding - (theirs.running.mean or 0)
        covered = (theirs.running.mean or 0) > 0.85 * decoding
        return covered and unseen > 1.5 and (theirs.waiting.mean or 0) < 0.1 * unseen

    @property
    def queue_is_inside(self) -> bool:
        """The metrics show most of the requests that waited."""
        theirs, ours = self.metrics and self.metrics.waiting, self.streams and self.streams.waiting
        return bool(theirs and ours and (theirs.mean or 0) > 0.5 * (ours.mean or 0))

    @property
    def kv_peak(self) -> float | None:
        """Of the fullest replica."""
        if self.metrics is None:
            return None
        uses = [own.kv_cache_use for own in self.metrics.replicas.values()]
        return max((use.max for use in (self.metrics.kv_cache_use, *uses) if use), default=None)


@dataclass(frozen=True)
class Excerpt:
    rows: Rows
    chosen: Mask  # the rows to explain; the others only shared the server with them
    span_s: tuple[float, float]  # in which it has every request; infinite at an end of the run
    address: Ints
    addresses: list[str]  # their names, if there are several
    chunks: Ints  # as in `Timings`
    chunks_s: Floats

    @cached_property
    def served(self) -> Mask:
        return ~np.isnan(self.rows.first_token_s)

    @cached_property
    def ideal(self) -> Floats:
        """Of each served request: the tokens that could have been cached, as the server counts."""
        return np.asarray(self.rows.could_be_cached[self.served])

    @cached_property
    def longest_gap_s(self) -> Floats:
        """Of each served request."""
        return or_zero(self.rows.max_itl[self.served]) / 1000

    @cached_property
    def tells_hits(self) -> bool:
        return not np.isnan(self.rows.cached_tokens).all()

    @cached_property
    def tells_queue(self) -> bool:
        """The server gives its own figure for most requests' wait."""
        return bool(np.mean(~np.isnan(self.rows.server_queue[self.served])) > 0.7)

    @cached_property
    def timings(self) -> Timings:
        """Of the served requests. Where the server tells no cache hits, the ideal ones stand in."""
        rows, served = self.rows, self.served
        cached = rows.cached_tokens[served]
        # A server that tells its hits may leave out a 0, and tells none for an unfinished answer.
        told, untold = rows.where("status", "ok")[served], self.ideal
        if self.tells_hits and self.ideal[told].any():
            untold = self.ideal * ~told * min(1, np.nansum(cached[told]) / self.ideal[told].sum())
        return Timings(
            rows.sent_s[served],
            rows.first_token_s[served],
            np.fmax(rows.first_token_s, rows.last_token_s)[served],
            np.nan_to_num(rows.input_tokens[served], nan=1).clip(1),
            np.where(np.isnan(cached), untold, cached),
            np.fmax(rows.output_tokens[served], 1),
            self.address[served],
            self.chunks[served],
            self.chunks_s,
        )

    @cached_property
    def burst_gap_s(self) -> float:
        """Chunks that are no further apart came in one burst."""
        timings = self.timings
        each_s = (timings.last_s - timings.sent_s) / timings.chunks.clip(1)
        return float(np.clip(_QUICK_SHARE * np.median(each_s), BURST_MS / 1000, _MOST_BURST_GAP_S))

    @cached_property
    def burst_share(self) -> float:
        gaps_s = self.timings.some_gaps_s
        return float(np.mean(gaps_s <= self.burst_gap_s)) if len(gaps_s) else 0
