"""A client's running counts, for the progress line, the watch on the target and the manifest."""

from msgspec import Struct

from workers.orders import SIMULATOR
from workers.records import FAILURES, Record
from workers.wire.decoder import Decoder


class Tally(Struct):
    taken: int = 0  # conversations
    planned: int = 0  # requests of the conversations begun after the warm-up
    started: int = 0
    ended: int = 0
    waiting: int = 0  # open, and with no token yet
    failed: int = 0
    our_errors: int = 0
    cancelled: int = 0
    chunks: int = 0
    recent_ttft_ms: float | None = None
    heard_ns: int = 0  # when a server last sent anything, on the driver's clock
    starved_ns: int = 0
    stalls: int = 0
    stalled_ns: int = 0
    longest_gap_ns: int = 0
    clock_steps: int = 0
    cpu_ns: int = 0
    last_unanswered: bool = False  # the latest request lost its connection, or found none
    simulated: bool = False
    lease_expired: bool = False
    done: bool = False

    def count_started(self) -> None:
        self.started += 1
        self.waiting += 1

    def count_chunks(self, before: int, after: int) -> None:
        """One stream has grown from `before` chunks."""
        self.chunks += after - before
        self.waiting -= before == 0 < after

    def count_ended(self, record: Record, decoder: Decoder) -> None:
        chunks = len(decoder.reply.chunk_ns)
        self.ended += 1
        self.waiting -= not chunks
        self.failed += record.status in FAILURES
        self.our_errors += record.status == "client_error"
        self.cancelled += record.status == "cancelled"
        if record.status not in ("cancelled", "unfinished"):
            self.last_unanswered = record.status in ("connect_error", "truncated")
        self.chunks += max(0, (record.output_tokens or 0) - chunks)
        self.simulated |= decoder.http.headers.get(b"server") == SIMULATOR.encode()
