"""One request, from connecting to its one status."""

import asyncio
from bisect import bisect_left
from itertools import accumulate
from time import monotonic_ns

from workers.dialects import DIALECTS
from workers.load.tally import Tally
from workers.load.ticker import Ticker
from workers.orders import Target
from workers.records import Status
from workers.wire.decoder import Decoder
from workers.wire.pool import ConnectError, Pool
from workers.wire.receiver import Connection, Drain, arrival_times

_READS_AT_ONCE = 64  # decoded together: fewer cost more each, and more would hold up a send
_LEAST_PAUSE_NS, _MOST_PAUSE_NS = 200_000_000, 2_000_000_000
_AFTER_END_MARKER_NS = 50_000_000  # how long the body may stay open once the stream has ended
_STALE_WITHIN_NS = 10**9  # a later hang-up may mean that the server had begun the work
_MIN_SLACK_NS = 2_000_000  # less than this is within the accuracy that we promise


class Request:
    """Times are monotonic. After `run`, `status` says how it ended, even if `run` was cancelled."""

    def __init__(
        self,
        target: Target,
        ticker: Ticker,
        tally: Tally,
        cancel_after_s: float | None = None,
        cancel_after_chunks: int | None = None,
    ) -> None:
        self.decoder = Decoder(DIALECTS[target.api], target.limits.response_bytes, target.n)
        self.status: Status = "unfinished"
        self.error: str | None = None
        self.started_ns = self.first_byte_ns = self.end_ns = self.arrived_ns = 0
        self.sent_ns: int | None = None
        self.peer: str | None = None
        self.retries = 0
        self.connect_lag_ns = 0
        self.kernel_times = True
        self.merged: list[tuple[int, int]] = []  # (chunk, how much earlier it may have come)
        self._target, self._ticker, self._tally = target, ticker, tally
        self._cancel_after_s, self._cancel_after_chunks = cancel_after_s, cancel_after_chunks
        self._connection: Connection | None = None
        self._reads = 0
        self._ended: asyncio.Future[bool] | None = None  # True: send again on a new connection

    async def run(self, pool: Pool, message: bytes) -> None:
        self.started_ns = monotonic_ns()
        try:
            connection = pool.take() or await self._connect(pool)
            if await self._exchange(pool, connection, message):
                self.retries, self.sent_ns = 1, None
                await self._exchange(pool, await self._connect(pool), message)
        except ConnectError as error:
            self.status, self.error = error.status, str(error)
        finally:
            self.end_ns = self.end_ns or monotonic_ns()
            self.decoder.http.release()

    async def _connect(self, pool: Pool) -> Connection:
        lag_ns = self._ticker.lag_so_far_ns()
        self._ticker.connecting += 1
        try:
            return await pool.connect()
        finally:
            self._ticker.connecting -= 1
            self.connect_lag_ns += self._ticker.lag_so_far_ns() - lag_ns

    async def _exchange(self, pool: Pool, connection: Connection, message: bytes) -> bool:
        self._connection, self.peer = connection, connection.peer
        self._ended = asyncio.get_running_loop().create_future()
        connection.begin(self._decode, eager=True)
        try:
            self.sent_ns = connection.send(message)
            self._check()
            return await self._ended
        except asyncio.CancelledError:
            self._decode()
            raise
        finally:
            self._connection = None
            if connection.new_segments() == self._reads and self.kernel_times:
                self.merged.clear()  # no two segments shared a read: the server wrote them as one
            pool.give_back(connection, reusable=self.decoder.reusable)

    def _decode(self) -> None:
        """Decode the reads that have piled up, each at its own time of arrival."""
        connection, decoder = self._connection, self.decoder
        if connection is None or self.sent_ns is None:
            return
        reads = connection.take_reads()
        if self.end_ns:
            decoder.reusable &= not reads
            return
        closed = bool(reads) and not reads[-3]
        while reads and not reads[-3]:
            del reads[-3:]
        if reads:
            self._feed(reads[0::3], reads[1::3], reads[2::3], self.arrived_ns or self.sent_ns)
        wanted, reply = self._cancel_after_chunks, decoder.reply
        connection.eager = wanted is not None or not reply.chunk_ns  # the first token is news
        if decoder.outcome is not None:
            decoder.reusable &= not closed
            self._end(*decoder.outcome, max(reply.now_ns, *reply.chunk_ns[-1:], self.sent_ns))
        elif closed:
            self._on_closed(connection)
        elif wanted is not None and len(reply.chunk_ns) >= wanted and not reply.done:
            self._end("cancelled", None, monotonic_ns())
        elif reply.done and reads:
            self._ticker.chore(self.arrived_ns + _AFTER_END_MARKER_NS, self._check)

    def _feed(
        self, data: list[bytes], stamps: list[bytes], drains: list[Drain], last_ns: int
    ) -> None:
        """Feed the decoder, and note the chunks whose times a late read may have moved."""
        times_ns, by_kernel = arrival_times(stamps, drains)
        if times_ns[0] < last_ns or times_ns != sorted(times_ns):  # as after a lost packet
            times_ns = list(accumulate(times_ns, max, initial=last_ns))[1:]
        decoder, chunk_ns = self.decoder, self.decoder.reply.chunk_ns
        chunks = len(chunk_ns)
        decoder.feed(data, times_ns)
        self._tally.count_chunks(chunks, len(chunk_ns))
        self._reads += len(data)
        self.first_byte_ns = self.first_byte_ns or times_ns[0]
        self.arrived_ns = times_ns[-1]
        self.kernel_times &= by_kernel

        # A kernel time is that of a read's last bytes, so it is exact for the event that ends it.
        doubtful, decoder.overtaken = decoder.overtaken, []
        for chunk in doubtful if by_kernel else range(chunks, len(chunk_ns)):
            slack_ns = chunk_ns[chunk] - max(
                drains[bisect_left(times_ns, chunk_ns[chunk])].previous_ns, last_ns
            )
            if slack_ns >= _MIN_SLACK_NS and decoder.streamed:
                self.merged.append((chunk, slack_ns))

    def _on_closed(self, connection: Connection) -> None:
        now_ns, decoder = monotonic_ns(), self.decoder
        reused = connection.idle_since_ns is not None
        if reused and not self.arrived_ns and now_ns - (self.sent_ns or 0) < _STALE_WITHIN_NS:
            self._connection = None
            if self._ended is not None and not self._ended.done():
                self._ended.set_result(True)
            return
        self._close(clean=not connection.reset)
        status, error = decoder.outcome or ("truncated", None)
        self._end(status, error, self.arrived_ns if status == "ok" else now_ns)

    def _close(self, *, clean: bool) -> None:
        chunks = len(self.decoder.reply.chunk_ns)
        self.decoder.close(clean=clean)  # which reads a body that had no other end
        self._tally.count_chunks(chunks, len(self.decoder.reply.chunk_ns))

    def _check(self) -> None:
        """Catch up on the reads, enforce the nearest limit, and arrange to look again."""
        self._decode()
        if self._connection is None or self.sent_ns is None or self.end_ns:
            return
        now_ns = monotonic_ns()
        deadline_ns, status, error = self._deadline(self.sent_ns)
        # What waits unread in the socket is not the server's silence.
        if deadline_ns > (now_ns if status == "cancelled" else self._ticker.receiver.read_until_ns):
            next_ns = min(deadline_ns, now_ns + self._pause_ns(now_ns - self.sent_ns))
            self._ticker.chore(max(now_ns, next_ns), self._check)
        elif self.decoder.reply.done:
            self._close(clean=False)
            self._end(*self.decoder.outcome or (status, error), deadline_ns)  # any later is our lag
        else:
            self._end(status, error, now_ns)

    def _pause_ns(self, open_ns: int) -> int:
        pause_ns = max(_LEAST_PAUSE_NS, open_ns * _READS_AT_ONCE // max(1, self._reads))
        # The idle limit may be the nearer one by the time that the first token has come.
        return min(pause_ns, _MOST_PAUSE_NS, int(self._target.limits.idle_s * 1e9))

    def _deadline(self, sent_ns: int) -> tuple[int, Status, str | None]:
        limits, reply = self._target.limits, self.decoder.reply
        if reply.done:
            return self.arrived_ns + _AFTER_END_MARKER_NS, "ok", None
        since_ns, limit_s, key = sent_ns, limits.total_s, "total"
        if reply.chunk_ns:
            if reply.chunk_ns[-1] + limits.idle_s * 1e9 < sent_ns + limit_s * 1e9:
                since_ns, limit_s, key = reply.chunk_ns[-1], limits.idle_s, "idle"
        elif self._target.stream and limits.first_token_s < limit_s:
            limit_s, key = limits.first_token_s, "first_token"
        deadline_ns = since_ns + int(limit_s * 1e9)
        if self._cancel_after_s is not None:
            hang_up_ns = sent_ns + int(self._cancel_after_s * 1e9)
            if hang_up_ns <= deadline_ns:
                return hang_up_ns, "cancelled", None
        return deadline_ns, "timeout", f"{_WAITED_FOR[key]} {limit_s:g} s (target.timeouts.{key})"

    def _end(self, status: Status, error: str | None, at_ns: int) -> None:
        self.status, self.error, self.end_ns = status, error, at_ns
        if self._ended is not None and not self._ended.done():
            self._ended.set_result(False)


_WAITED_FOR = {
    "first_token": "no first token within",
    "idle": "no further token for",
    "total": "not finished within",
}
