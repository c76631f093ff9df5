"""A client's running counts, for the live view, the check that the target is alive, and the manifest."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct, structs

from workers.dialects.decoder import Decoder
from workers.model import goodness, pace
from workers.model.record import FAILURES, TOO_BUSY, Record
from workers.model.refusals import refuses_key
from workers.model.target import SIMULATOR

BUCKETS_AN_OCTAVE = 16  # bucket n holds the times up to 2 ** (n / 16) ms


def _added(each: Iterable[dict[Any, int]]) -> dict[Any, int]:
    total = Counter[Any]()
    for counts in each:
        total.update(counts)
    return total


_LATEST = ("heard_ns", "newest_answered_ns", "newest_finished_ns")
_WORST = ("longest_gap_ns", "busy_for_ns", "cpu_share")
_MERGERS: dict[str, Callable[[Any], Any]] = dict.fromkeys(("ttfts", "tpots", "errors"), _added)
_MERGERS |= dict.fromkeys(_LATEST + _WORST, max)
_MERGERS |= dict.fromkeys(("last_unanswered", "simulated", "lease_expired", "priming", "done"), any)


class Counters(Struct):
    taken: int = 0  # sessions begun
    joined: int = 0  # those of them that were under way at the start, or in reserve
    released: int = 0  # those of these that took part
    planned: int = 0  # requests after the warm-up, in the sessions begun so far
    carried: int = 0  # planned requests whose session began in the warm-up
    abandoned: int = 0  # planned requests that went unsent, because an earlier step failed
    started: int = 0
    ended: int = 0
    waiting: int = 0  # open, and with no token yet
    ok: int = 0
    failed: int = 0
    errors: dict[str, int] = {}  # failed requests, by kind
    refused: int = 0  # timed out, or got one of the statuses TOO_BUSY
    key_refusals: int = 0
    our_errors: int = 0
    cancelled: int = 0
    judged: int = 0  # requests that count toward the SLO
    missed: int = 0
    canaries: int = 0  # answered ones only
    wrong_canaries: int = 0
    chunks: int = 0
    ttfts: dict[int, int] = {}  # how many fell in each bucket
    tpots: dict[int, int] = {}
    # On the driver's clock: when any server last sent a byte; the `offered_ns` of the newest request
    # that has had a first token; and that of the newest one that has finished.
    heard_ns: int = 0
    newest_answered_ns: int = 0
    newest_finished_ns: int = 0
    waited_for_plan_ns: int = 0
    stalls: int = 0
    stalled_ns: int = 0
    longest_gap_ns: int = 0
    behind_ns: int = 0  # the time spent in long busy periods
    behind_cpu_ns: int = 0  # the CPU time used in those
    busy_for_ns: int = 0  # how long the current busy period has lasted
    clock_steps: int = 0
    cpu_ns: int = 0
    cpu_share: float = 0  # of one core, over the last few reports
    last_unanswered: bool = False  # the latest request lost its connection, or could not connect
    simulated: bool = False
    lease_expired: bool = False
    priming: bool = False  # it is sending the contexts of the sessions that are under way
    done: bool = False

    @staticmethod
    def total(each: "list[Counters]") -> "Counters":
        """The sum of counts, the latest of times, and whether any has a flag."""
        columns = zip(*map(structs.astuple, [Counters(), *each]), strict=True)
        merged = (_MERGERS.get(name, sum)(next(columns)) for name in Counters.__struct_fields__)
        return Counters(*merged)

    def copy(self) -> "Counters":
        return structs.replace(
            self, errors={**self.errors}, ttfts={**self.ttfts}, tpots={**self.tpots}
        )

    def forget_requests(self) -> None:
        """Those before the start are no part of the run."""
        for name, value in structs.asdict(Counters(taken=self.taken, joined=self.joined)).items():
            setattr(self, name, value)

    def count_started(self, requests: int = 1) -> None:
        self.started += requests
        self.waiting += requests

    def count_first_token(self, offered_ns: int, ttft_ns: int) -> None:
        self.waiting -= 1
        self.newest_answered_ns = max(self.newest_answered_ns, offered_ns)
        _count(self.ttfts, ttft_ns / 1e6)

    def count_outcome(
        self,
        record: Record,
        decoder: Decoder,
        chunks: int,
        offered_ns: int,
        limits_ms: dict[str, float] | None = None,
    ) -> None:
        """`chunks` is how many of its chunks are already counted. With limits, it is judged too."""
        status, tpots_ms = (
            record.status,
            pace.tpots_ms(record) if goodness.is_answered(record) else [],
        )
        for tpot_ms in tpots_ms:
            _count(self.tpots, tpot_ms)
        if limits_ms is not None:
            self.judge(record, limits_ms, tpots_ms)
        self.waiting -= not chunks
        if status == "ok":
            self.ok += 1
            self.newest_answered_ns = max(self.newest_answered_ns, offered_ns)
            self.newest_finished_ns = max(self.newest_finished_ns, offered_ns)
        elif status in FAILURES:
            kind = f"http_{record.http_status}" if status == "http_error" else status
            self.errors[kind] = self.errors.get(kind, 0) + 1
            self.failed += 1
            self.refused += status == "timeout" or record.http_status in TOO_BUSY
            self.key_refusals += refuses_key(record.http_status, record.error)
            self.our_errors += status == "client_error"
        self.cancelled += status == "cancelled"
        if record.canary in ("right", "wrong", "crossed") and not record.warmup:
            self.canaries += 1
            self.wrong_canaries += record.canary != "right"
        if status not in ("cancelled", "unfinished"):
            self.last_unanswered = status in ("connect_error", "truncated")
        self.chunks += max(0, (record.output_tokens or 0) - chunks)
        self.simulated |= decoder.http.headers.get(b"server") == SIMULATOR.encode()

    def judge(
        self, record: Record, limits_ms: dict[str, float], tpots_ms: list[float] | None = None
    ) -> None:
        """Count it toward the SLO. Pass its TPOTs if they are already known."""
        if goodness.is_judged(record):
            tpots_ms = pace.tpots_ms(record) if tpots_ms is None else tpots_ms
            self.judged += 1
            self.missed += not goodness.is_good(record, limits_ms, tpots_ms)


def _count(buckets: dict[int, int], time_ms: float) -> None:
    bucket = math.ceil(BUCKETS_AN_OCTAVE * math.log2(max(time_ms, 0.01)))
    buckets[bucket] = buckets.get(bucket, 0) + 1
