"""One client's part in one run: it paces its sessions, sends them and records them.

A client needs no orders after the start, only a supply of sessions and a renewed lease. Due
times are absolute, so a late wake-up never delays the requests after it. A client keeps time by the
clock of its `Timers`; adding `offset_ns` gives the driver's.
"""

import asyncio
import math
from collections import deque
from contextlib import suppress
from itertools import chain

import msgspec

from workers.client.answers import is_checked, is_cut_off_blank, said_in, to_check
from workers.client.canaries import canary_query, judge_answer
from workers.client.counters import Counters
from workers.client.joining import Joining
from workers.client.recorder import Batch, Recorder
from workers.client.request import Request
from workers.client.session_progress import Due, SessionProgress
from workers.client.slots import Slots, share
from workers.client.timers import Timers
from workers.client.window import Window
from workers.dialects import DIALECTS, planned_length, request_body
from workers.dialects.query import Query
from workers.model import canary
from workers.model.assignment import Assignment, level_at, next_change_s, stage_at
from workers.model.record import FAILURES, Record, trace_ids
from workers.model.session import Session, Step
from workers.model.start import JOINED
from workers.model.target import Target
from workers.transport.pool import Pool

LEASE_S = 12  # a client that has not heard from the driver for this long stops sending
_FIRST_BACKOFF_NS, _MAX_BACKOFF_NS = 20_000_000, 500_000_000
_LATE_SENDS_S = 1  # how long after the stop a request that was ready before it may still leave
# Overdue requests start a few at a time. Otherwise each turn of the event loop would be longer than
# the last, until the client could not answer its collector and was reported lost.
_OVERDUE_NS, _OVERDUE_AT_ONCE = 100_000_000, 8
_PAST_NS = 1000  # so that a rounded time is on the far side of a change in the concurrency
_PRIMERS_AT_ONCE, _PRIMER_RETRIES, _RELEASES = 32, 5, 3
_POLL_NS = 100_000_000
_decode_block = msgspec.msgpack.Decoder(list[Session]).decode


class Client:
    def __init__(self, assignment: Assignment, timers: Timers) -> None:
        self.offset_ns = 0
        self._assignment, self._timers = assignment, timers
        self._counters, self._transport = timers.counters, timers.transport
        self._targets = [sender.target or assignment.target for sender in assignment.senders]
        self._pools: list[list[Pool]] = []  # of each dataset; those with one target share theirs
        for place, target in enumerate(self._targets):
            first = self._targets.index(target)
            new = (Pool(endpoint, target, self._transport) for endpoint in target.endpoints)
            self._pools.append(list(new) if first == place else self._pools[first])
        self._keys: dict[str, str] = {}
        self._recorder = Recorder(assignment, timers)
        self._cpu_readings: deque[tuple[int, int]] = deque(maxlen=4)  # the time, and the CPU used
        self._closed = False
        self._blocks: deque[bytes | None] = deque()  # None ends the plan
        self._sessions: deque[Session] = deque()
        self._supplied = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots: Slots | None = None
        self._backoff_ns = 0
        self._leased_ns = 0
        self._window, self._joining = Window(assignment, 0), Joining(assignment.start, [])
        self._halted = asyncio.Event()
        self._bug: BaseException | None = None

    def supply(self, blocks: list[bytes | None]) -> None:
        """Take more of the plan. This also renews the lease."""
        self._leased_ns = self._timers.now_ns()
        self._blocks += blocks
        self._supplied.set()

    def renew(self, keys: dict[str, str]) -> None:
        """Requests from now on carry these keys, each in place of the one that it is listed under."""
        if keys != self._keys:
            self._keys = keys
            self._recorder.hide(keys.values())
            for pool in chain.from_iterable(self._pools):
                pool.renew(keys)

    def halt(self) -> None:
        """End the run now. Open streams become `unfinished`."""
        self._halted.set()

    def report(self) -> tuple[Counters, list[Batch]]:
        """The counts so far, and the records since the last report."""
        counters, heard_ns = self._counters, self._transport.heard_ns
        counters.heard_ns = heard_ns and heard_ns + self.offset_ns
        counters.busy_for_ns = 0 if self._halted.is_set() else self._timers.busy_for_ns()
        if self._cpu_readings and not counters.done:
            self._read_cpu()
        return counters.copy(), self._recorder.take(
            everything=self._halted.is_set() or counters.done
        )

    def prime(self) -> None:
        """Take the sessions that are under way, and send their contexts until the run starts."""
        self._counters.priming = True
        self._spawn(asyncio.create_task(self._prime()))

    async def run(self, start_ns: int) -> None:
        """Send from `start_ns`, on the driver's clock, until the plan ends or we are halted."""
        if self._assignment.start.sessions:
            await self._cancel_tasks()
            self._counters.forget_requests()
        self._window, self._leased_ns = Window(self._assignment, start_ns), self._timers.now_ns()
        self._cpu_readings.append((self._leased_ns, self._timers.cpu_ns()))
        self._spawn(asyncio.create_task(self._send_and_drain()))
        self._check_lease()
        try:
            await self._halted.wait()
        finally:
            await self.close()
        if self._bug is not None:
            raise self._bug
        self._read_cpu()
        self._counters.done = True

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._timers.stop()
        await self._cancel_tasks()
        self._transport.close()

    async def _cancel_tasks(self) -> None:
        """In batches, since a driver that waits for the records must still be answered."""
        while tasks := list(self._tasks)[:500]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _check_lease(self) -> None:
        if (ends_ns := self._leased_ns + LEASE_S * 10**9) > self._timers.now_ns():
            self._timers.call_at(ends_ns, self._check_lease)
        else:
            self._counters.lease_expired = True
            self.halt()

    def _read_cpu(self) -> None:
        readings, now_ns, cpu_ns = self._cpu_readings, self._timers.now_ns(), self._timers.cpu_ns()
        self._counters.cpu_ns += cpu_ns - readings[-1][1]
        self._counters.cpu_share = (cpu_ns - readings[0][1]) / max(1, now_ns - readings[0][0])
        readings.append((now_ns, cpu_ns))

    def _now_ns(self) -> int:
        return self._timers.now_ns() + self.offset_ns

    def _spawn(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self._bug = task.exception()
            self.halt()

    async def _prime(self) -> None:
        assignment, counters, start = self._assignment, self._counters, self._assignment.start
        own = share(start.sessions + start.reserve, assignment.client, assignment.clients)
        sessions = []
        while counters.joined < own and (session := await self._next_session()):
            counters.taken = counters.joined = counters.joined + 1
            sessions.append(session)
            self._joining = Joining(start, sessions)
        primers = iter(self._joining.primers())

        async def send() -> None:
            for primer in primers:
                if self._timers.now_ns() > self._leased_ns + LEASE_S * 10**9:
                    return
                now_ns = self._now_ns()
                await self._run_step(
                    SessionProgress(primer, measured=False), Due(0, now_ns), now_ns
                )

        most = (
            own
            if assignment.cap is None
            else share(assignment.cap, assignment.client, assignment.clients)
        )
        await asyncio.gather(*(send() for _ in range(min(_PRIMERS_AT_ONCE, most))))
        counters.priming = False

    async def _release_reserve(self) -> None:
        window = self._window
        for part in range(1, _RELEASES + 1):
            at_ns = window.start_ns + (window.since_ns - window.start_ns) * part // _RELEASES
            await self._timers.until(at_ns - self.offset_ns)
            for session in self._released():
                self._begin(session, at_ns, at_ns)

    def _released(self) -> list[Session]:
        self._counters.released += len(sessions := self._joining.release())
        return [session for session in sessions if session.steps]

    async def _send_and_drain(self) -> None:
        window, timed = self._window, self._assignment.stop_s is not None
        self._sessions.extendleft(reversed(self._released()))
        await self._timers.until(window.start_ns - self.offset_ns)
        if self._assignment.start.reserve:
            self._spawn(asyncio.create_task(self._release_reserve()))
        left_s = (min(window.last_ns, window.drained_ns) - self._now_ns()) / 1e9
        if self._assignment.drain_s is None:
            left_s = (window.last_ns - self._now_ns()) / 1e9
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s + _LATE_SENDS_S if timed else None):
                await self._pace()
        if window.last_ns > window.stop_ns:  # nobody waits for the requests of a cool-down
            await self._timers.until(window.stop_ns + _POLL_NS - self.offset_ns)
        elif running := self._tasks - {asyncio.current_task()}:
            left_s = max(0, window.drained_ns - self._now_ns()) / 1e9
            await asyncio.wait(running, timeout=left_s if timed else None)
        while window.is_worth_waiting(self._now_ns()):
            await self._timers.until(self._timers.now_ns() + _POLL_NS)
        self.halt()

    async def _pace(self) -> None:
        assignment, counters, window = self._assignment, self._counters, self._window
        slots = self._slots = self._new_slots()
        while assignment.quota is None or counters.planned < assignment.quota:
            freed_ns = await slots.take() if slots else None
            if (session := await self._next_session()) is None:
                return
            if session.due_ns is None:
                assert slots is not None
                free_since_ns = (freed_ns or slots.added_ns) + self.offset_ns
                due_ns = ready_ns = await self._when_unqueued(max(window.start_ns, free_since_ns))
            else:
                due_ns = window.start_ns + session.due_ns
                ready_ns = max(due_ns, freed_ns + self.offset_ns) if freed_ns else due_ns
            if ready_ns >= (window.stop_ns if due_ns < window.stop_ns else window.last_ns):
                return
            await self._timers.until(self._timers.ahead_of(ready_ns - self.offset_ns))
            held = session.number < JOINED and window.holds_back(due_ns, counters)
            if due_ns >= window.stop_ns and (held or not window.open):
                return
            counters.taken += session.number < JOINED
            if held and session.due_ns is not None:
                if slots:
                    slots.give_back(ready_ns - self.offset_ns)
            elif not self._begin(session, due_ns, ready_ns):
                return
            if session.due_ns is None and freed_ns is None:
                await asyncio.sleep(0)  # a closed loop opens its slots one at a time
            elif counters.taken % _OVERDUE_AT_ONCE == 0 and self._now_ns() - ready_ns > _OVERDUE_NS:
                await asyncio.sleep(0)

    async def _when_unqueued(self, due_ns: int) -> int:
        """When a closed loop's free slot may be used."""
        window = self._window
        while due_ns < window.since_ns and window.holds_back(due_ns, self._counters):
            due_ns = min(window.since_ns, self._now_ns() + _POLL_NS)
            await self._timers.until(due_ns - self.offset_ns)
        return due_ns

    def _begin(self, session: Session, due_ns: int, ready_ns: int) -> bool:
        """Returns False if the quota has no room for it."""
        progress, window = SessionProgress(session, measured=False), self._window
        if session.number < JOINED:  # the others are counted when a step of theirs is measured
            begins_ns = due_ns + int(session.steps[0].pause_s * 1e9)
            progress.measured = not window.in_warmup(begins_ns) and due_ns < window.stop_ns
        if progress.measured and not self._count_as_planned(progress):
            return False
        self._spawn(asyncio.create_task(self._run_session(progress, due_ns, ready_ns)))
        return True

    def _count_as_planned(self, progress: SessionProgress) -> int:
        """Add the session's remaining steps to the plan's count, and drop any beyond the quota."""
        steps, quota = progress.session.steps, self._assignment.quota
        if quota is not None:
            del steps[progress.begun + quota - self._counters.planned :]
        self._counters.planned += len(steps) - progress.begun
        return len(steps) - progress.begun

    def _new_slots(self) -> Slots | None:
        assignment = self._assignment
        if not assignment.closed_loop and assignment.cap is None:
            return None

        def size() -> tuple[int, int | None]:
            total, changes_ns = assignment.cap, None
            if total is None:
                elapsed_s = (self._now_ns() - self._window.start_ns) / 1e9
                total = round(level_at(assignment.stages, elapsed_s))
                if (at_s := next_change_s(assignment.stages, elapsed_s)) < math.inf:
                    changes_ns = self._window.start_ns - self.offset_ns + int(at_s * 1e9) + _PAST_NS
            return share(total, assignment.client, assignment.clients), changes_ns

        return Slots(self._timers, size)

    async def _next_session(self) -> Session | None:
        waited_from_ns = None
        while not self._sessions:
            if not self._blocks:
                waited_from_ns = waited_from_ns or self._now_ns()
                self._supplied.clear()
                await self._supplied.wait()
            elif (block := self._blocks.popleft()) is None:
                return None
            else:
                self._sessions += _decode_block(block)
        session = self._sessions.popleft()
        if waited_from_ns is not None and self._window.start_ns:
            needed_ns = max(waited_from_ns, self._window.start_ns + (session.due_ns or 0))
            self._counters.waited_for_plan_ns += max(0, self._now_ns() - needed_ns)
        return session

    async def _run_session(self, progress: SessionProgress, due_ns: int, ready_ns: int) -> None:
        first = progress.first_steps(due_ns)
        joined = progress.session.number >= JOINED
        if joined and not (first := [each for each in first if self._is_sent(progress, each)]):
            return  # its pause outlasts the run, and it keeps its slot
        last = await self._run_steps(progress, first, ready_ns)
        if progress.failed:
            self._counters.abandoned += len(progress.session.steps) - progress.begun
        if self._slots is not None:
            freed_ns = last.end_ns + self._pause_ns(last)
            if progress.cut_off and self._assignment.closed_loop:  # it holds its slot to the end
                freed_ns = max(freed_ns, self._window.last_ns - self.offset_ns)
            if not last.handed_on:
                await self._timers.until(min(freed_ns, self._window.last_ns - self.offset_ns))
                self._slots.give_back(freed_ns)

    def _hand_on(self, end_ns: int) -> None:
        assert self._slots is not None
        self._counters.ended += 1
        self._slots.give_back(end_ns)

    async def _run_steps(self, progress: SessionProgress, due: list[Due], ready_ns: int) -> Request:
        """Run some steps and all that follow from them. Returns the request that ended last."""
        while len(due) == 1:
            request, due = await self._run_step(progress, due[0], ready_ns)
            if not (due := [each for each in due if self._is_sent(progress, each)]):
                return request
        branches = [self._run_steps(progress, [each], ready_ns) for each in due]
        return max(await asyncio.gather(*branches), key=lambda request: request.end_ns)

    def _is_sent(self, progress: SessionProgress, due: Due) -> bool:
        """Whether a later step is due within the run. A session is counted once it leaves the warm-up.

        A chain goes on to its end, and is measured whole or not at all. If the run's end cut it off,
        the slow ones would be left out.
        """
        if progress.session.is_chain:
            return due.place < len(progress.session.steps)
        if due.due_ns >= self._window.stop_ns:
            progress.cut_off |= due.due_ns >= self._window.last_ns
            return due.due_ns < self._window.last_ns
        if not progress.measured and not self._window.in_warmup(due.due_ns):
            progress.measured = True
            self._counters.carried += self._count_as_planned(progress)
        return due.place < len(progress.session.steps)

    async def _run_step(
        self, progress: SessionProgress, due: Due, ready_ns: int
    ) -> tuple[Request, list[Due]]:
        assignment, counters, session = self._assignment, self._counters, progress.session
        step, index = session.steps[due.place], session.first_index + due.place
        dataset = session.dataset_of(step)
        sender, target, pools = (
            assignment.senders[dataset],
            self._targets[dataset],
            self._pools[dataset],
        )
        pool, texts = pools[session.endpoint % len(pools)], progress.texts
        history, known_tokens = progress.begin(step)
        name, ready_ns = f"{assignment.run_id}-{index}", max(ready_ns, due.due_ns)
        await self._timers.until(self._timers.ahead_of(ready_ns - self.offset_ns))
        window = self._window
        with_session = (due.place == 0 or session.is_chain) and session.number < JOINED
        measured = progress.measured and (with_session or window.holds(due.due_ns))
        record = Record(name, index, assignment.client, not measured, due.due_ns, ready_ns)
        record.conversation, record.turn = session.number, session.skipped + due.place + 1
        record.dataset, record.chain, record.url = sender.name, sender.chain, pool.label
        record.session_steps = session.length or None
        record.source_row, record.source_id = step.source_row, step.source_id
        messages, model = [*history, *step.messages(sender)], step.model or sender.model
        messages = texts.asking(sender, target, messages) if texts else messages
        sent = [*messages, {"role": "assistant", "content": ""}] if step.opens_answer else messages
        query, offset_ns = Query(model, sent, step.output_tokens), self.offset_ns
        if code := canary.code_of(assignment.run_id, index) if step.canary else None:
            query = canary_query(query, code, step.cap)
        message, request = self._prepare(
            record, step, query, target, pool, alone=len(session.steps) == 1
        )
        key = (self._pools.index(pools), pool.renewals) if target.renews_key else None
        if sender.prompt is not None:
            record.planned_input_tokens = None
        retries = assignment.retries if window.start_ns else _PRIMER_RETRIES
        counters.count_started()
        if measured:
            window.open[request] = due.due_ns
        try:
            await request.run(pool, message, retries, ready_ns - offset_ns)
        finally:
            window.closed(request)
            if request.started_ns:
                chunks = len(request.decoder.reply.chunk_ns)
                self._recorder.complete(record, request, query, offset_ns)
                if assignment.canaries:
                    record.canary = judge_answer(assignment.run_id, code, request)
                if known_tokens and step.generated and not request.decoder.reply.input_tokens:
                    # The plan knows its length better than an estimate from its text does.
                    planned = known_tokens + (step.input_tokens or 0)
                    record.input_tokens = record.input_tokens and planned
                record.ideal_cached_tokens = _ideal_cached(record, step, known_tokens)
                following = progress.ended(due.place, record)
                said = None
                if window.start_ns and is_checked(step, sender, target):
                    if is_cut_off_blank(record, step, target):
                        record.check = "cut_off"
                    elif record.answer == "real":
                        reply = request.decoder.reply
                        said = (
                            dataset,
                            to_check(session, due.place, sender, target, query, reply, record),
                        )
                self._recorder.add(record, said, key)
                counters.ended += not request.handed_on
                limits_ms = assignment.limits_ms if sender.limits_ms is None else sender.limits_ms
                counters.count_outcome(
                    record, request.decoder, chunks, request.offered_ns, limits_ms
                )
            else:  # the run was halted before the request left
                counters.count_started(-1)
        if request.status == "ok" and window.start_ns and not measured:
            self._joining.note(step, (record.end_ns - record.due_ns) / 1e9)
        if texts and following:
            texts.note(sender, query, request.decoder.reply)
        if request.status in ("ok", "cancelled") and progress.is_continued(due.place):
            answer = step.answer or {"role": "assistant", "content": said_in(request.decoder.reply)}
            if assignment.canaries and not step.answer:  # or a later answer could repeat a code
                answer["content"] = canary.CODE.sub("CODE", answer["content"])
            live = (
                0 if step.answer else (record.output_tokens or 0) - (record.reasoning_tokens or 0)
            )
            planned = known_tokens + (step.input_tokens or 0) if step.hang_up else 0
            tokens = (record.input_tokens or planned) + live // target.n
            progress.keep_history(due.place, [*messages, answer], tokens)
        return request, following

    def _pause_ns(self, request: Request) -> int:
        """How long a closed loop's slot stays empty: the think time, or a backoff after an error."""
        if not self._assignment.closed_loop:
            return 0
        longer_ns = min(_MAX_BACKOFF_NS, 2 * self._backoff_ns or _FIRST_BACKOFF_NS)
        self._backoff_ns = longer_ns if request.status in FAILURES else 0
        asked_s = request.retry_after_s() or 0
        return max(self._backoff_ns, int(max(asked_s, self._assignment.think_s) * 1e9))

    def _prepare(
        self, record: Record, step: Step, query: Query, target: Target, pool: Pool, *, alone: bool
    ) -> tuple[bytes, Request]:
        assignment, dialect = self._assignment, DIALECTS[target.api]
        if dialect.generates:
            record.planned_output_tokens = planned_length(query, target, step.body)
        record.planned_input_tokens = (
            None if step.continues is not None or step.canary else step.input_tokens
        )
        if assignment.stages:
            due_s = (record.due_ns - self._window.start_ns) / 1e9
            record.stage = stage_at(assignment.stages, due_s).number
        headers = f"X-Request-Id: {record.request_id}\r\n"
        for name in target.session_headers:
            headers += f"{name}: {assignment.run_id}-s{record.conversation}\r\n"
        if assignment.trace_share and (ids := trace_ids(record.request_id, assignment.trace_share)):
            record.trace_id = ids[0]
            headers += f"traceparent: 00-{ids[0]}-{ids[1]}-01\r\n"
        body = request_body(query, target, step.body)
        record.inputs = dialect.inputs(body) if dialect.inputs else None
        message = pool.message(headers, dialect.encode(body))

        hang_up = (assignment.cancel_after_s, assignment.cancel_after_chunks) if step.cancel else ()
        if step.hang_up and not step.canary:
            hang_up = step.hang_up.limits(stream=target.stream)
        awaited = (
            not alone
            or assignment.closed_loop
            or bool(assignment.cap or assignment.retries or not self._window.start_ns)
        )
        request = Request(target, self._timers, *hang_up, awaited=awaited)
        request.offered_ns = record.due_ns + max(0, self._now_ns() - record.ready_ns)
        if alone and self._slots and not (assignment.think_s or self._backoff_ns):
            request.on_over = self._hand_on
        return message, request


def _ideal_cached(record: Record, step: Step, known_tokens: int) -> int | None:
    if step.continues is not None:
        own = round((step.shared or 0) * (step.input_tokens or 0))  # as when it is asked again
        return min(known_tokens + own, record.input_tokens or 0)
    tokens = record.planned_input_tokens or record.input_tokens
    return None if step.shared is None or not tokens else round(step.shared * tokens)
