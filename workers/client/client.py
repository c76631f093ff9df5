"""One client's part in one run: it paces its sessions, sends them and records them.

A client needs no orders after the start, only a supply of sessions and a renewed lease. Due
times are absolute, so a late wake-up never delays the requests after it. A client keeps time by the
clock of its `Timers`; adding `offset_ns` gives the driver's.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from workers.client.counters import Counters
from workers.client.joining import Joining
from workers.client.recorder import Batch, Recorder
from workers.client.request import Request
from workers.client.session_progress import Due, History, SessionProgress
from workers.client.slots import Slots, share
from workers.client.steps import PreparedStep, Steps
from workers.client.successors import Successors
from workers.client.supply import Supply
from workers.client.timers import Timers
from workers.client.window import Window
from workers.model.assignment import Assignment, level_at, next_change_s
from workers.model.record import FAILURES
from workers.model.session import Session
from workers.model.start import JOINED

LEASE_S = 12  # a client that has not heard from the driver for this long stops sending
_FIRST_BACKOFF_NS, _MAX_BACKOFF_NS = 20_000_000, 500_000_000
_LATE_SENDS_S = 1  # how long after the stop a request that was ready before it may still leave
# Overdue requests start a few at a time. Otherwise each turn of the event loop would be longer than
# the last, until the client could not answer its collector and was reported lost.
_OVERDUE_NS, _OVERDUE_AT_ONCE = 100_000_000, 8
_PAST_NS = 1000  # so that a rounded time is on the far side of a change in the concurrency
_PRIMERS_AT_ONCE, _PRIMER_RETRIES, _RELEASES = 32, 5, 3
_POLL_NS = 100_000_000


class Client:
    def __init__(self, assignment: Assignment, timers: Timers) -> None:
        self.offset_ns = 0
        self._assignment, self._timers = assignment, timers
        self._counters, self._transport = timers.counters, timers.transport
        self._keys: dict[str, str] = {}
        self._recorder = Recorder(assignment, timers)
        self._steps = Steps(assignment, timers, self._recorder)
        self._cpu_readings: deque[tuple[int, int]] = deque(maxlen=4)  # the time, and the CPU used
        self._closed = False
        self._supply = Supply()
        self._successors = Successors(self._supply, timers, self._prepare_ahead)
        self._loop = asyncio.get_running_loop()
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
        self._supply.add(blocks)

    def renew(self, keys: dict[str, str]) -> None:
        """Requests from now on carry these keys, each in place of the one that it is listed under."""
        if keys != self._keys:
            self._keys = keys
            self._recorder.hide(keys.values())
            self._steps.renew(keys)
            self._successors.forget()  # they carry the old keys

    def halt(self) -> None:
        """End the run now. Open streams become `unfinished`."""
        self._halted.set()

    def open_requests(self) -> int:
        return self._timers.requests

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
        self._spawn(self._prime)

    async def run(self, start_ns: int) -> None:
        """Send from `start_ns`, on the driver's clock, until the plan ends or we are halted."""
        if self._assignment.start.sessions:
            await self._cancel_tasks()
            self._counters.forget_requests()
        self._window, self._leased_ns = Window(self._assignment, start_ns), self._timers.now_ns()
        self._cpu_readings.append((self._leased_ns, self._timers.cpu_ns()))
        self._spawn(self._send_and_drain)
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
            self._tasks.difference_update(tasks)  # some had not begun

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

    def _spawn(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        self._tasks.add(self._loop.create_task(self._watched(work, arguments)))

    async def _watched(
        self, work: Callable[..., Coroutine[Any, Any, None]], arguments: tuple[Any, ...]
    ) -> None:
        """A done callback would cost each session another turn of the event loop."""
        try:
            await work(*arguments)
        except Exception as bug:
            self._bug = bug
            self.halt()
        finally:
            self._tasks.discard(asyncio.current_task(self._loop))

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
                progress = SessionProgress(primer, measured=False)
                await self._run_steps(progress, [Due(0, now_ns)], now_ns)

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
                self._begin(session, at_ns, at_ns, None)

    def _released(self) -> list[Session]:
        self._counters.released += len(sessions := self._joining.release())
        return [session for session in sessions if session.steps]

    async def _send_and_drain(self) -> None:
        window, timed = self._window, self._assignment.stop_s is not None
        self._supply.sessions.extendleft(reversed(self._released()))
        await self._timers.until(window.start_ns - self.offset_ns)
        if self._assignment.start.reserve:
            self._spawn(self._release_reserve)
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
            prepared = None
            if session.due_ns is None:
                assert slots is not None
                prepared = self._successors.take(session, slots.size)
                due_ns = max(window.start_ns, (freed_ns or slots.added_ns) + self.offset_ns)
                if due_ns < window.since_ns and window.holds_back(due_ns, counters):
                    due_ns, prepared = await self._when_unqueued(due_ns), None  # keys may change
                ready_ns = due_ns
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
            elif not self._begin(session, due_ns, ready_ns, prepared):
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

    def _begin(
        self, session: Session, due_ns: int, ready_ns: int, prepared: PreparedStep | None
    ) -> bool:
        """Returns False if the quota has no room for it."""
        progress = prepared.progress if prepared else SessionProgress(session, measured=False)
        window = self._window
        if session.number < JOINED:  # the others are counted when a step of theirs is measured
            begins_ns = due_ns + int(session.steps[0].pause_s * 1e9)
            progress.measured = not window.in_warmup(begins_ns) and due_ns < window.stop_ns
        if progress.measured and not self._count_as_planned(progress):
            return False
        if prepared is not None:
            if self._halted.is_set():  # its task might be cancelled before it could record it
                return False
            progress.begun += 1
            self._start(prepared, due_ns, ready_ns)
            prepared.request.begin(prepared.pool, prepared.message, ready_ns - self.offset_ns)
        self._spawn(self._run_session, progress, due_ns, ready_ns, prepared)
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
        supply = self._supply
        if supply.sessions or supply.peek(0):
            return supply.sessions.popleft()
        waited_from_ns = self._now_ns()
        if not await supply.wait():
            return None
        session = supply.sessions.popleft()
        if self._window.start_ns:
            needed_ns = max(waited_from_ns, self._window.start_ns + (session.due_ns or 0))
            self._counters.waited_for_plan_ns += max(0, self._now_ns() - needed_ns)
        return session

    async def _run_session(
        self, progress: SessionProgress, due_ns: int, ready_ns: int, started: PreparedStep | None
    ) -> None:
        """`started` is its only step, if that has been started already."""
        if started is not None:
            await self._run_step(started)
            last = started.request
        else:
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
            place, due_ns = due[0].place, due[0].due_ns
            history = progress.begin(progress.session.steps[place])
            leaves_ns = ready_ns if ready_ns > due_ns else due_ns
            await self._timers.until(self._timers.ahead_of(leaves_ns - self.offset_ns))
            prepared = self._prepare(progress, place, history)
            self._start(prepared, due_ns, leaves_ns)
            due = await self._run_step(prepared)
            if not (due and (due := [each for each in due if self._is_sent(progress, each)])):
                return prepared.request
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

    def _prepare_ahead(self, session: Session) -> PreparedStep:
        return self._prepare(SessionProgress(session, measured=False), 0, ([], 0))

    def _prepare(self, progress: SessionProgress, place: int, history: History) -> PreparedStep:
        awaited = (
            len(progress.session.steps) > 1
            or self._slots is not None
            or self._assignment.retries > 0
            or not self._window.start_ns
        )
        return self._steps.prepare(progress, place, history, awaited=awaited)

    def _start(self, prepared: PreparedStep, due_ns: int, ready_ns: int) -> None:
        self._steps.start(prepared, due_ns, ready_ns, self._window, self.offset_ns)
        pauses = self._assignment.think_s or self._backoff_ns
        if self._slots and not pauses and len(prepared.progress.session.steps) == 1:
            prepared.request.on_over = self._hand_on

    async def _run_step(self, prepared: PreparedStep) -> list[Due]:
        """Returns the steps that fall due after it."""
        request, record, window = prepared.request, prepared.record, self._window
        retries = self._assignment.retries if window.start_ns else _PRIMER_RETRIES
        try:
            await request.run(
                prepared.pool, prepared.message, retries, record.ready_ns - prepared.offset_ns
            )
        finally:
            following = self._steps.finish(prepared, window)
        if record.warmup and request.status == "ok" and window.start_ns:
            self._joining.note(prepared.step, (record.end_ns - record.due_ns) / 1e9)
        return following

    def _pause_ns(self, request: Request) -> int:
        """How long a closed loop's slot stays empty: the think time, or a backoff after an error."""
        if not self._assignment.closed_loop:
            return 0
        longer_ns = min(_MAX_BACKOFF_NS, 2 * self._backoff_ns or _FIRST_BACKOFF_NS)
        self._backoff_ns = longer_ns if request.status in FAILURES else 0
        asked_s = request.retry_after_s() or 0
        return max(self._backoff_ns, int(max(asked_s, self._assignment.think_s) * 1e9))
