"""A short run of a case with faults around its engines, as the records that a client would keep."""

from array import array
from heapq import heappop, heappush
from itertools import count
from random import Random

import numpy as np
from msgspec import Struct

from tests.support.folders import START_NS
from workers.engine.quota import Quota
from workers.engine.routing import ROUTINGS
from workers.engine.scheduler import NEVER, Engine, Job
from workers.engine.settings import Settings
from workers.model.record import Record

_DRAIN_S = 60


class Deployment(Struct, frozen=True, kw_only=True):
    flags: dict  # of the simulator
    seed: int
    duration_s: float
    rate: float
    streams: int = 0  # of a closed loop, which has no rate
    # What blurs the view from outside:
    labelled: bool = False  # each replica has its own URL
    tells_hits: bool = True
    early_headers: bool = True  # or else they come with the first token
    chunk_steps: int = 1  # a stream sends its tokens after so many of its steps
    step_tokens: int = 1  # as with speculative decoding
    network_ms: float = 0
    jitter_ms: float = 0  # the mean
    # Faults that the simulator has no flag for:
    long_share: float = 0  # of the sessions, which open with `long_tokens` more
    long_tokens: int = 0
    slow_factor: float = 1  # of the first replica
    stalls_together: bool = False
    frontend_ms: float = 0  # for each request, one at a time, before its headers
    paced_per_s: float = 0  # a gateway lets requests in no faster, and keeps the rest waiting
    flush_ms: float = 0  # a buffer passes a stream's tokens on only so often
    failing: float = 0
    client_pause_s: float = 0  # the client stands still for so long, every 20 s


class _Replica:
    def __init__(self, number, settings, factor):
        self.number, self.factor, self.load, self.stalled_until_ns = number, factor, 0, 0
        cold = settings.cold_factor if settings.cold_s else 1
        self.engine = Engine(settings.costs(factor * cold), settings.limits())


def records_of(case, traffic, deployment):
    return _Run(case, traffic, deployment).records()


class _Run:
    def __init__(self, case, traffic, deployment):
        self._case, self._traffic, self._it = case, traffic, deployment
        self._settings = settings = Settings(**deployment.flags)
        factors = [deployment.slow_factor] + [1] * (settings.replicas - 1)
        self._replicas = [_Replica(n, settings, factor) for n, factor in enumerate(factors)]
        self._quota = Quota(settings.quota_requests, settings.quota_tokens, settings.quota_burst_s)
        # The traffic has its own dice, so that a fault changes nothing else.
        self._dice, self._chance = Random(deployment.seed), np.random.default_rng(deployment.seed)
        self._order, self._sessions, self._turns = count(), count(1), count()
        self._due, self._jobs, self._records = [], {}, []
        self._stop_ns, self._frontend_ns, self._paced_ns = round(deployment.duration_s * 1e9), 0, 0
        self._think_ns = round(case.load.get("think_time", 0) * 1e9)

    def records(self):
        due, replicas, over_ns = self._due, self._replicas, self._stop_ns + _DRAIN_S * 10**9
        for _ in range(self._it.streams or 1):
            self._at(round(self._dice.uniform(0, 1 + self._think_ns)), self._begin)
        self._plan_faults()
        while True:
            replica = min(replicas, key=lambda each: each.engine.news_ns)
            news_ns, due_ns = replica.engine.news_ns, due[0][0] if due else NEVER
            if min(news_ns, due_ns) > over_ns:
                break
            if news_ns <= due_ns:
                for job in dict.fromkeys(replica.engine.advance(news_ns)):
                    if job.ended:
                        self._end(job, news_ns)
            else:
                _, _, work, arguments = heappop(due)
                work(due_ns, *arguments)
        for job in list(self._jobs):
            self._end(job, over_ns)
        for record in self._records:
            record.end_ns = record.end_ns or START_NS + over_ns
        return self._records

    def _at(self, at_ns, work, *arguments):
        heappush(self._due, (at_ns, next(self._order), work, arguments))

    def _plan_faults(self):
        settings = self._settings
        for replica in self._replicas:
            if settings.cold_s:
                self._at(round(settings.cold_s * 1e9), self._warm, replica)
            dice = Random(f"{self._it.seed}/{0 if self._it.stalls_together else replica.number}")
            at_s = dice.uniform(3, settings.stall_every_s + 3)
            while settings.stall_ms and at_s < self._it.duration_s:
                self._at(round(at_s * 1e9), self._stall, replica)
                at_s += settings.stall_ms / 1000 + dice.expovariate(1) * settings.stall_every_s

    def _warm(self, now_ns, replica):
        replica.engine.advance(now_ns)
        replica.engine.set_costs(self._settings.costs(replica.factor))

    def _stall(self, now_ns, replica):
        replica.engine.advance(now_ns)
        replica.engine.delay(by_ns := round(self._settings.stall_ms * 1e6))
        replica.stalled_until_ns = now_ns + by_ns

    def _begin(self, now_ns):
        dice, it = self._dice, self._it
        steps, extra = dice.choice(self._traffic.sessions), dice.random() < it.long_share
        session = {"number": next(self._sessions), "steps": steps, "ended": set(), "open": 1}
        session["extra"] = extra * it.long_tokens
        if not it.streams and now_ns < self._stop_ns:
            shape = self._case.load.get("burstiness", 1)
            gap_s = dice.gammavariate(shape, self._traffic.mean_steps / it.rate / shape)
            self._at(now_ns + round(gap_s * 1e9), self._begin)
        self._send(now_ns, session, 0)

    def _send(self, now_ns, session, place):
        if now_ns >= self._stop_ns:
            return
        it, step = self._it, session["steps"][place]
        paused_ns = round(it.client_pause_s * 1e9) - (now_ns + 10**10) % (2 * 10**10)
        sent_ns, due_ns = now_ns + max(0, paused_ns), START_NS + now_ns
        record = Record("r", 0, 0, False, due_ns, due_ns, START_NS + sent_ns, START_NS + sent_ns)
        record.conversation, record.turn, record.url = session["number"], place + 1, "http://a"
        record.planned_input_tokens = step.prompt + session["extra"]
        if self._traffic.mean_steps > 1:
            before = [each for each in session["steps"][:place] if each.history == step.history]
            known = before and before[-1].prompt + before[-1].output + session["extra"]
            record.ideal_cached_tokens = known or step.prefix[1]
        self._records.append(record)
        self._frontend_ns = max(self._frontend_ns, sent_ns) + round(it.frontend_ms * 1e6)
        if it.paced_per_s:
            self._frontend_ns = self._paced_ns = max(
                self._frontend_ns, self._paced_ns + round(1e9 / it.paced_per_s)
            )
        self._at(self._frontend_ns, self._arrive, record, session, place)

    def _arrive(self, now_ns, record, session, place):
        step, settings, prompt = (
            session["steps"][place],
            self._settings,
            record.planned_input_tokens,
        )
        record.first_byte_ns = START_NS + now_ns + round(self._it.network_ms * 1e6)
        refused = self._quota.charge(prompt + step.output, now_ns)
        if refused or self._chance.random() < self._it.failing:
            record.status, record.http_status = "http_error", 429 if refused else 500
            record.end_ns, record.error = record.first_byte_ns + 1000, "no"
            return self._close(now_ns + 500_000_000, session)
        hashes, block = [], settings.block_tokens
        if settings.cache_tokens:
            shared, own = step.prefix[0] << 16, session["number"] << 32 | step.history << 16
            hashes += range(shared, shared + step.prefix[1] // block)
            hashes += range(own + len(hashes), own + (prompt + step.output) // block)
        turn = next(self._turns) % len(self._replicas)
        in_turn = self._replicas[turn:] + self._replicas[:turn]
        replica = ROUTINGS[settings.routing](in_turn, session["number"], hashes[: prompt // block])
        self._jobs[job := Job(prompt, step.output, hashes)] = record, session, place, replica
        replica.load += 1
        return self._at(max(now_ns, replica.stalled_until_ns), self._add, job, replica)

    def _add(self, now_ns, job, replica):
        replica.engine.advance(now_ns)
        replica.engine.add(job, now_ns)

    def _end(self, job, now_ns):
        record, session, place, replica = self._jobs.pop(job)
        replica.load -= 1
        replica.engine.advance(now_ns)
        record.url = f"http://{replica.number}" if self._it.labelled else record.url
        record.http_status, record.end_ns = 200, START_NS + now_ns
        if times_ns := replica.engine.times_ns(job):
            self._stream(record, job, np.frombuffer(times_ns, np.int64))
        if not job.ended:
            return
        record.status, record.end_ns = "ok", record.last_token_ns
        now_ns = record.end_ns - START_NS
        session["ended"].add(place)
        for later in session["steps"][place].before:
            if session["ended"].issuperset((step := session["steps"][later]).after):
                session["open"] += 1
                self._at(now_ns + step.pause_ns, self._send, session, later)
        self._close(now_ns, session)

    def _stream(self, record, job, times_ns):
        it = self._it
        record.input_tokens, record.token_count_source = job.prompt_tokens, "server"
        record.output_tokens = len(times_ns) * it.step_tokens
        record.cached_tokens = job.cached_tokens if it.tells_hits and job.ended else None
        times_ns = np.union1d(times_ns[:: it.chunk_steps], times_ns[-1:])
        offsets_ms = (times_ns + START_NS - record.sent_ns) / 1e6
        if it.flush_ms:
            held_ms = np.ceil(offsets_ms / it.flush_ms) * it.flush_ms
            offsets_ms = held_ms.clip(max=offsets_ms[-1])
        offsets_ms += it.network_ms + self._chance.exponential(it.jitter_ms, len(offsets_ms))
        offsets_ns = np.maximum.accumulate(offsets_ms * 1e6).astype(np.int64)
        record.chunk_offset_ns = array("q", offsets_ns.tobytes())
        record.first_token_ns = record.sent_ns + int(offsets_ns[0])
        record.last_token_ns = record.sent_ns + int(offsets_ns[-1])
        if not it.early_headers:
            record.first_byte_ns = record.first_token_ns

    def _close(self, now_ns, session):
        session["open"] -= 1
        if self._it.streams and not session["open"]:
            self._at(now_ns + self._think_ns, self._begin)
