"""One request, from connecting until it has a status."""

import asyncio
from array import array
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from random import Random
from time import time
from weakref import ref
from zlib import crc32

from workers.client.timers import Timers
from workers.dialects import DIALECTS
from workers.dialects.decoder import Decoder
from workers.model.record import Status
from workers.model.target import Target
from workers.transport.connection import Connection, Reads
from workers.transport.dial import ConnectError
from workers.transport.pool import Pool

_AFTER_END_MARKER_NS = 50_000_000  # how long the body may stay open once the stream has ended
_UNREAD_NS = 500_000  # how soon to check a timeout again, if sockets are still to be read
_SUCCESSORS_FIRST_NS = 10_000_000  # how long decoding a stream's end waits for the next sends
_ENDING_BYTES = 2048
_RETRIED = (429, 503)
_FIRST_BACKOFF_S, _MOST_BACKOFF_S = 0.5, 8
_CLOSING_NS = 1_000_000  # how often to ask whether a closed connection's request was read
_MIN_SLACK_NS = 2_000_000  # a read that was less late is within our stated accuracy


class Request:
    """Times are monotonic. After `run`, `status` says how it ended, even if `run` was cancelled."""

    def __init__(
        self,
        target: Target,
        timers: Timers,
        cancel_s: float | None = None,
        chunks: int | None = None,
        *,
        awaited: bool = True,
    ) -> None:
        """It hangs up after `cancel_s`, or after that many `chunks`.

        It is `awaited` if another request waits for its end, which must then be noticed at once.
        """
        self._awaited = awaited or cancel_s is not None or chunks is not None
        self.target, self._timers, self._counters = target, timers, timers.counters
        self._now_ns = timers.now_ns
        self.decoder = self._new_decoder()
        self.status: Status = "unfinished"
        self.error: str | None = None
        self.remedy: str | None = None  # for a failure to connect, if we know one
        self.started_ns = self.first_byte_ns = self.end_ns = self.arrived_ns = 0
        self.sent_ns: int | None = None
        self.peer: str | None = None
        self.retries = 0  # 1 if it was sent again because a close raced with it
        self.refusals = 0  # how often it was sent again after a 429 or 503
        self.offered_ns = 0  # on the driver's clock: when it was due, plus any lag of ours
        self.connect_lag_ns = 0
        self.kernel_times = True
        self.merged: list[tuple[int, int]] = []  # (chunk, how much earlier it may have come)
        self.finish_slack_ns = 0  # how much earlier the finish event may have come
        # Called with the stream's end time before its last reads are decoded, so that the next
        # request can leave sooner. That is not always possible; `handed_on` says whether it was.
        self.on_over: Callable[[int], None] | None = None
        self.handed_on = False
        self._rest: Reads | None = None
        self._segments: int | None = None
        self._tried_ns = 0  # when the latest try was sent
        self._cancel_after_s, self._cancel_after_chunks = cancel_s, chunks
        self._connection: Connection | None = None
        self._reads = 0
        # The latest try: its connection, and whether to try again on a new one, once it has ended.
        self._sending: tuple[Connection, asyncio.Future[bool]] | None = None

    def begin(self, pool: Pool, message: bytes, due_ns: int) -> None:
        """Send it on an idle connection, now or at `due_ns`, if there is one. `run` must follow."""
        now_ns = self._now_ns()
        if self._timers.ahead_of(due_ns) > now_ns or (idle := pool.take()) is None:
            return
        if due_ns <= now_ns:
            self.started_ns, due_ns = now_ns, 0
        self._send(pool, idle, message, due_ns)

    async def run(self, pool: Pool, message: bytes, retries: int = 0, due_ns: int = 0) -> None:
        """If it is cancelled before `due_ns`, it has not begun, and `started_ns` stays 0."""
        self._timers.requests += 1
        try:
            if self._sending is None:
                self.begin(pool, message, due_ns)
            if self._sending is None or await self._until_ended():
                self.retries, self.sent_ns = int(self.sent_ns is not None), None
                await self._timers.until(due_ns)
                self.started_ns = self.started_ns or self._now_ns()
                await self._try(pool, message)
            while self.refusals < retries and await self._wait_to_retry(message):
                await self._try(pool, message)
        except ConnectError as error:
            self.status, self.error, self.remedy = error.status, str(error), error.remedy
        finally:
            self._timers.requests -= 1
            self.end_ns = self.end_ns or self._now_ns()
            self.decoder.http.release()

    async def _try(self, pool: Pool, message: bytes) -> None:
        """Send it, and send it again on a new connection if a close raced with the send."""
        first_ns, idle = self.sent_ns, None if self.retries else pool.take()
        self._send(pool, idle or await self._connect(pool), message)
        if await self._until_ended():
            self.retries, self.sent_ns = 1, first_ns
            self._send(pool, await self._connect(pool), message)
            await self._until_ended()

    def retry_after_s(self) -> float | None:
        """How long a server that refused it asked us to wait."""
        http = self.decoder.http
        if http.status not in _RETRIED or b"retry-after" not in http.headers:
            return None
        asked = http.headers[b"retry-after"].decode(errors="replace")
        with suppress(ValueError, OverflowError):
            dated = not asked[:1].isdigit()
            wait_s = parsedate_to_datetime(asked).timestamp() - time() if dated else float(asked)
            return min(max(0, wait_s), self.target.limits.total_s)
        return None

    async def _wait_to_retry(self, message: bytes) -> bool:
        """Returns whether to retry. With no Retry-After header, the wait doubles each time."""
        if self.status != "http_error" or self.decoder.http.status not in _RETRIED:
            return False
        if (wait_s := self.retry_after_s()) is None:
            jitter = Random(crc32(message, self.refusals)).uniform(0.75, 1)  # the same in every run
            wait_s = min(_MOST_BACKOFF_S, _FIRST_BACKOFF_S * 2**self.refusals) * jitter
        again_ns = self.end_ns + int(wait_s * 1e9)
        if again_ns - (self.sent_ns or 0) >= self.target.limits.total_s * 1e9:
            return False
        self.decoder.http.release()
        self.decoder, self.status, self.error = self._new_decoder(), "unfinished", None
        self.refusals += 1
        self.first_byte_ns = self.end_ns = self.arrived_ns = self._reads = 0
        await self._timers.until(again_ns)
        return True

    def _new_decoder(self) -> Decoder:
        target, skim = self.target, self._timers.transport.skim
        return Decoder(DIALECTS[target.api], target.limits.response_bytes, target.n, skim)

    def drop_chunks(self, dropped: list[int]) -> None:
        """Remove these chunks from a request that has ended."""
        if not dropped:
            return
        reply, gone = self.decoder.reply, set(dropped)
        kept = [chunk for chunk in range(len(reply.chunk_ns)) if chunk not in gone]
        reply.chunk_ns = array("q", [reply.chunk_ns[chunk] for chunk in kept])
        reply.chunk_choice = array("h", [reply.chunk_choice[chunk] for chunk in kept])
        reply.chunk_tokens, reply.empty = array("i"), []
        self.merged = [(bisect_left(kept, c), slack) for c, slack in self.merged if c not in gone]

    async def _connect(self, pool: Pool) -> Connection:
        self._timers.set_connecting(+1)
        lag_ns = self._timers.lag_so_far_ns()
        try:
            connection, waited_ns = await pool.connector.connect()
            self.connect_lag_ns += waited_ns
            return connection
        finally:
            self.connect_lag_ns += self._timers.lag_so_far_ns() - lag_ns
            self._timers.set_connecting(-1)

    def _send(self, pool: Pool, connection: Connection, message: bytes, due_ns: int = 0) -> None:
        """Now, or at `due_ns`."""
        self._connection, self._pool, self.peer = connection, pool, connection.peer
        self._sending = connection, asyncio.Future()
        connection.requests += 1
        connection.listen(self._decode, awaited=self._awaited)
        if due_ns:
            connection.send_at(message, due_ns)
        self._tried_ns = due_ns or connection.send(message)
        self.sent_ns = None if due_ns else self.sent_ns or self._tried_ns
        self._check_later(self._tried_ns, self._deadline(self.sent_ns or due_ns)[0])

    async def _until_ended(self) -> bool:
        """Await the outcome of `_send`. True means: try a new connection."""
        assert self._sending is not None
        connection, ended = self._sending
        try:
            return await ended
        except asyncio.CancelledError:
            if not self.handed_on:
                connection.listen(None)
                self._decode()
            raise
        finally:
            if self.handed_on:
                self._decode_rest()
            else:
                self._give_back(connection, reusable=self.decoder.reusable)
            if self._segments == self._reads and self.kernel_times:
                # Each read was one segment, so events that share a time were sent together.
                self.merged, self.finish_slack_ns = [], 0

    def _give_back(self, connection: Connection, *, reusable: bool) -> None:
        self._connection, self._segments = None, connection.new_segments()
        self._pool.give_back(connection, reusable=reusable)

    def _decode_rest(self) -> None:
        if (reads := self._rest) is not None:
            self._rest = None
            self._feed(reads, self.arrived_ns)
            if self.decoder.outcome is None:
                self._close(clean=False)
            self._end(*self.decoder.outcome or ("truncated", None), self.arrived_ns)

    def _decode(self) -> None:
        """Decode the reads that have piled up, each at its own time of arrival."""
        connection, decoder = self._connection, self.decoder
        if connection is None:
            return
        reads = connection.take_reads()
        if reads.sent_ns:
            self.started_ns = self.sent_ns = self._tried_ns = reads.sent_ns
        if self.sent_ns is None:  # it is not due yet
            if reads.closed:
                self._wake(again=True)
            return
        if self.end_ns:
            decoder.reusable &= not (reads.data or reads.closed)
            return
        wanted, reply = self._cancel_after_chunks, decoder.reply
        if self.on_over and reply.chunk_ns and self._seems_to_end_well(reads.data):
            self.handed_on, self._rest = True, reads
            self._give_back(connection, reusable=not reads.closed)
            self.on_over(max(reads.marks[-2], self.arrived_ns))
            later_ns = self._timers.soon_after(self._now_ns() + _SUCCESSORS_FIRST_NS)
            self._timers.call_at(later_ns, self._decode_rest)
            return
        if reads.data:
            self._feed(reads, self.arrived_ns or self._tried_ns)
        if decoder.outcome is not None:
            decoder.reusable &= not reads.closed
            self._end(*decoder.outcome, max(reply.now_ns, *reply.chunk_ns[-1:], self.sent_ns))
        elif reads.closed:
            self._on_closed(connection)
        elif wanted is not None and len(reply.chunk_ns) >= wanted and not reply.done:
            self._end("cancelled", None, self._now_ns())
        elif reply.done and reads.data:
            self._timers.call_at(self.arrived_ns + _AFTER_END_MARKER_NS, self.check)
        elif connection.on_urgent and connection.eager and wanted is None and reply.chunk_ns:
            # The first token has come, so the others can be decoded in batches.
            connection.listen(self._decode, eager=False, awaited=self._awaited)
            self._pool.connector.keep_ticket(connection)

    def _seems_to_end_well(self, data: bytes) -> bool:
        """A slot rests after an error, so an ending that may hold one is decoded first."""
        return self.decoder.http.ends_with(data) and b"error" not in data[-_ENDING_BYTES:]

    def _feed(self, reads: Reads, last_ns: int) -> None:
        """Feed the decoder, and note the chunks whose times a late read may have moved."""
        marks, decoder, chunk_ns = reads.marks, self.decoder, self.decoder.reply.chunk_ns
        if marks[1] < last_ns:  # stamped before the send or the previous read; keep times in order
            marks[1::3] = array("q", [max(at_ns, last_ns) for at_ns in marks[1::3]])
        chunks = len(chunk_ns)
        decoder.feed(reads)
        self._count_chunks(chunks)
        self._reads += len(marks) // 3
        self.first_byte_ns = self.first_byte_ns or marks[1]
        self.arrived_ns = marks[-2]
        self.kernel_times &= reads.by_kernel

        # A kernel time is that of a read's last bytes, so it is exact for the event that ends it.
        doubtful = decoder.overtaken if reads.by_kernel else range(chunks, len(chunk_ns))
        if decoder.streamed:
            times_ns = marks[1::3]
            for chunk in doubtful:
                if slack_ns := _slack_ns(chunk_ns[chunk], marks, times_ns, last_ns):
                    self.merged.append((chunk, slack_ns))
            if (finished_ns := decoder.reply.finished_ns) > last_ns:
                self.finish_slack_ns = _slack_ns(finished_ns, marks, times_ns, last_ns)
        decoder.overtaken.clear()

    def _on_closed(self, connection: Connection) -> None:
        """A kept-alive connection may have been closing as we sent. Any other close is the outcome."""
        if connection is not self._connection or self.end_ns:
            return
        now_ns, decoder = self._now_ns(), self.decoder
        if connection.idle_since_ns is not None and not self.arrived_ns:
            if (unread := connection.closed_unread(self._tried_ns)) is None:
                connection.listen(lambda: None)
                self._timers.call_at(now_ns + _CLOSING_NS, partial(self._on_closed, connection))
                return
            if unread:
                self._connection = None
                self._wake(again=True)
                return
        self._close(clean=not connection.reset)
        status, error = decoder.outcome or ("truncated", None)
        self._end(status, error, self.arrived_ns if status == "ok" else now_ns)

    def _close(self, *, clean: bool) -> None:
        chunks = len(self.decoder.reply.chunk_ns)
        self.decoder.close(clean=clean)  # this decodes a body that only the close ends
        self._count_chunks(chunks)

    def _count_chunks(self, before: int) -> None:
        chunk_ns = self.decoder.reply.chunk_ns
        self._counters.chunks += len(chunk_ns) - before
        if chunk_ns and not before:
            self._counters.count_first_token(self.offered_ns, chunk_ns[0] - (self.sent_ns or 0))

    def check(self) -> None:
        """Decode what has come, apply the nearest timeout, and schedule the next check."""
        if self._connection is None or self.end_ns:
            return
        read_until_ns = self._timers.transport.read_until_ns
        self._decode()
        now_ns = self._now_ns()
        if self._connection is None or self.end_ns:
            return
        if self.sent_ns is None:
            self._timers.call_at(now_ns + _UNREAD_NS, self.check)
            return
        deadline_ns, status, error = self._deadline(self.sent_ns)
        # A timeout counts only once we have read all that arrived before it.
        if deadline_ns > (now_ns if status == "cancelled" else read_until_ns):
            self._check_later(now_ns, deadline_ns)
        elif self.decoder.reply.done:
            self._close(clean=False)
            # It ends at the deadline and not now, since we may be late.
            self._end(*self.decoder.outcome or (status, error), deadline_ns)
        else:
            self._end(status, error, now_ns)

    def _check_later(self, now_ns: int, deadline_ns: int) -> None:
        reads_at_once = self._timers.reads_at_once
        pause_ns = (now_ns - self._tried_ns) * reads_at_once // max(1, self._reads)
        # Once a first token comes, the idle timeout may be nearer than this deadline.
        most_ns = min(self._timers.most_pause_ns, int(self.target.limits.idle_s * 1e9))
        pause_ns = min(max(self._timers.least_pause_ns, pause_ns), most_ns)
        next_ns = min(deadline_ns, self._timers.soon_after(now_ns + pause_ns))
        self._timers.call_at(max(now_ns + _UNREAD_NS, next_ns), partial(_check_if_alive, ref(self)))

    def _deadline(self, sent_ns: int) -> tuple[int, Status, str | None]:
        limits, reply = self.target.limits, self.decoder.reply
        if reply.done:
            return self.arrived_ns + _AFTER_END_MARKER_NS, "ok", None
        since_ns, limit_s, key = sent_ns, limits.total_s, "total"
        if reply.chunk_ns:
            if reply.chunk_ns[-1] + limits.idle_s * 1e9 < sent_ns + limit_s * 1e9:
                since_ns, limit_s, key = reply.chunk_ns[-1], limits.idle_s, "idle"
        elif (
            self.target.stream
            and self._tried_ns + limits.first_token_s * 1e9 < sent_ns + limit_s * 1e9
        ):
            since_ns, limit_s, key = self._tried_ns, limits.first_token_s, "first_token"
        deadline_ns = since_ns + int(limit_s * 1e9)
        if self._cancel_after_s is not None:
            hang_up_ns = sent_ns + int(self._cancel_after_s * 1e9)
            if hang_up_ns <= deadline_ns:
                return hang_up_ns, "cancelled", None
        return deadline_ns, "timeout", _timed_out(key, limit_s)

    def _end(self, status: Status, error: str | None, at_ns: int) -> None:
        self.status, self.error, self.end_ns = status, error, at_ns
        self._wake(again=False)

    def _wake(self, *, again: bool) -> None:
        if self._sending is not None and not (ended := self._sending[1]).done():
            ended.set_result(again)


def _slack_ns(at_ns: int, marks: "array[int]", times_ns: "array[int]", last_ns: int) -> int:
    """How much earlier than its read an event may have come, if that is enough to matter."""
    most_ns = at_ns - max(marks[3 * bisect_left(times_ns, at_ns) + 2], last_ns)
    return most_ns if most_ns >= _MIN_SLACK_NS else 0


def _check_if_alive(request: "ref[Request]") -> None:
    """Most requests end before their next check, and memory is freed fastest while it is cached."""
    if (alive := request()) is not None:
        alive.check()


_WAITED_FOR = {
    "first_token": "no first token within",
    "idle": "no further token for",
    "total": "not finished within",
}


@cache
def _timed_out(key: str, limit_s: float) -> str:
    return f"{_WAITED_FOR[key]} {limit_s:g} s (target.timeouts.{key})"
