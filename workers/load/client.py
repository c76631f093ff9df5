"""One client's part in one run: it paces its conversations, sends them and records them.

A client needs no orders after the start, only a supply of conversations and a renewed lease. Due
times are absolute, so a late wake-up never delays the requests after it. A client keeps time by its
own monotonic clock; adding `offset_ns` gives the driver's.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from copy import copy
from statistics import median
from time import monotonic_ns

import msgspec

from workers.dialects import request_body
from workers.dialects.ask import Ask
from workers.load.recorder import Batch, Recorder
from workers.load.request import Request
from workers.load.slots import Slots, share
from workers.load.tally import Tally
from workers.load.ticker import Ticker
from workers.orders import Conversation, Dataset, Json, Orders, Turn, level_at, stage_at
from workers.records import FAILURES, Record
from workers.tracing import trace_ids
from workers.wire.pool import Pool
from workers.wire.receiver import Receiver

LEASE_S = 12  # a client that has not heard from the driver for this long stops sending
_FIRST_BACKOFF_NS, _MAX_BACKOFF_NS = 20_000_000, 500_000_000
_LATE_SENDS_S = 1  # how long after the stop a request that was ready before it may still leave
_decode_block = msgspec.msgpack.Decoder(list[Conversation]).decode


class Client:
    def __init__(self, orders: Orders) -> None:
        self.offset_ns = 0
        self._orders = orders
        self._receiver = Receiver()
        self._ticker = Ticker(self._receiver)
        self._pools = [Pool(e, orders.target, self._receiver) for e in orders.target.endpoints]
        self._recorder = Recorder(orders, self._ticker)
        self._blocks: deque[bytes | None] = deque()  # None ends the plan
        self._conversations: deque[Conversation] = deque()
        self._supplied = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._tally = Tally()
        self._ttfts_ns: list[int] = []
        self._backoff_ns = 0
        self._start_ns = self._leased_ns = 0
        self._stop_ns = 2**63
        self._halted = asyncio.Event()
        self._bug: BaseException | None = None

    def supply(self, blocks: list[bytes | None]) -> None:
        """Take more of the plan. This also renews the lease."""
        self._leased_ns = monotonic_ns()
        self._blocks += blocks
        self._supplied.set()

    def halt(self) -> None:
        """End the run now. Open streams become `unfinished`."""
        self._halted.set()

    def report(self) -> tuple[Tally, list[Batch]]:
        """The counts so far, and the records since the last report."""
        tally, ticker = self._tally, self._ticker
        if self._ttfts_ns:
            tally.recent_ttft_ms = median(self._ttfts_ns[-200:]) / 1e6
            self._ttfts_ns.clear()
        tally.heard_ns = self._receiver.heard_ns and self._receiver.heard_ns + self.offset_ns
        tally.stalls, tally.stalled_ns = ticker.stalls, ticker.stalled_ns
        tally.longest_gap_ns, tally.clock_steps = ticker.longest_gap_ns, self._receiver.clock.steps
        return copy(tally), self._recorder.take(everything=self._halted.is_set() or tally.done)

    async def run(self, start_ns: int) -> None:
        """Send from `start_ns`, on the driver's clock, until the plan ends or we are halted."""
        self._start_ns, self._leased_ns = start_ns, monotonic_ns()
        if self._orders.stop_s is not None:
            self._stop_ns = start_ns + int(self._orders.stop_s * 1e9)
        cpu_ns = time.process_time_ns()
        self._spawn(asyncio.create_task(self._send_and_drain()))
        try:
            while not self._halted.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._halted.wait(), 0.5)
                self._tally.cpu_ns = time.process_time_ns() - cpu_ns
                if monotonic_ns() - self._leased_ns > LEASE_S * 1e9:
                    self._tally.lease_expired = True
                    break
        finally:
            await self.close()
        if self._bug is not None:
            raise self._bug
        self._tally.done = True

    async def close(self) -> None:
        if self._receiver.mid_pass:
            self._receiver.drain()
        self._receiver.drain()
        self._ticker.stop()
        # In batches, since a driver that waits for the records must still be answered.
        while tasks := list(self._tasks)[:500]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self._receiver.close()
        for pool in self._pools:
            await pool.close()

    def _now_ns(self) -> int:
        return monotonic_ns() + self.offset_ns

    def _spawn(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception() is not None:
            self._bug = task.exception()
            self.halt()

    async def _send_and_drain(self) -> None:
        await self._ticker.until(self._start_ns - self.offset_ns)
        timed = self._orders.stop_s is not None
        left_s = (self._stop_ns - self._now_ns()) / 1e9
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s + _LATE_SENDS_S if timed else None):
                await self._pace()
        if conversing := self._tasks - {asyncio.current_task()}:
            left_s = (self._stop_ns - self._now_ns()) / 1e9
            drain_s = max(0, left_s + self._orders.drain_s) if timed else None
            await asyncio.wait(conversing, timeout=drain_s)
        self.halt()

    async def _pace(self) -> None:
        orders, tally = self._orders, self._tally
        slots = self._slots()
        measured_ns = self._start_ns + int(orders.warmup_s * 1e9)
        while orders.quota is None or tally.planned < orders.quota:
            freed_ns = await slots.take() if slots else None
            if (conversation := await self._next_conversation()) is None:
                return
            if conversation.due_ns is None:
                due_ns = ready_ns = freed_ns + self.offset_ns if freed_ns else self._now_ns()
            else:
                due_ns = self._start_ns + conversation.due_ns
                ready_ns = max(due_ns, freed_ns + self.offset_ns) if freed_ns else due_ns
            if ready_ns >= self._stop_ns:
                return
            await self._ticker.until(ready_ns - self.offset_ns)

            warmup = due_ns < measured_ns
            if not warmup:
                if orders.quota is not None:
                    del conversation.turns[orders.quota - tally.planned :]
                tally.planned += len(conversation.turns)
            tally.taken += 1
            talk = self._converse(conversation, due_ns, ready_ns, warmup, slots)
            self._spawn(asyncio.create_task(talk))
            if conversation.due_ns is None and freed_ns is None:
                await asyncio.sleep(0)  # a closed loop opens its slots one at a time

    def _slots(self) -> Slots | None:
        orders = self._orders
        if not orders.closed_loop and orders.cap is None:
            return None

        def limit() -> int:
            elapsed_s = (self._now_ns() - self._start_ns) / 1e9
            total = orders.cap or round(level_at(orders.stages, elapsed_s))
            return share(total, orders.client, orders.clients)

        levels = {level for stage in orders.stages for level in (stage.first, stage.last)}
        return Slots(limit, changing=orders.closed_loop and len(levels) > 1)

    async def _next_conversation(self) -> Conversation | None:
        waited_from_ns = None
        while not self._conversations:
            if not self._blocks:
                waited_from_ns = waited_from_ns or self._now_ns()
                self._supplied.clear()
                await self._supplied.wait()
            elif (block := self._blocks.popleft()) is None:
                return None
            else:
                self._conversations += _decode_block(block)
        conversation = self._conversations.popleft()
        if waited_from_ns is not None:
            needed_ns = max(waited_from_ns, self._start_ns + (conversation.due_ns or 0))
            self._tally.starved_ns += max(0, self._now_ns() - needed_ns)
        return conversation

    async def _converse(
        self, talk: Conversation, due_ns: int, ready_ns: int, warmup: bool, slots: Slots | None
    ) -> None:
        orders = self._orders
        dataset = orders.datasets[talk.dataset]
        pool = self._pools[talk.number % len(self._pools)]
        history: list[Json] = []
        for position, turn in enumerate(talk.turns):
            index = talk.first_index + position
            name = f"{orders.run_id}-{index}"
            record = Record(name, index, orders.client, warmup, due_ns, ready_ns)
            record.conversation, record.turn = talk.number, position + 1
            record.dataset, record.url = dataset.name, pool.label
            history += _messages(turn, dataset)
            ask = Ask(dataset.model, history, turn.output_tokens)
            request = await self._send(record, turn, ask, pool)
            due_ns = ready_ns = record.end_ns + int(orders.think_s * 1e9)
            if request.status != "ok" or turn is talk.turns[-1] or due_ns >= self._stop_ns:
                break
            choices = request.decoder.reply.choices
            answer = choices[min(choices)].answer.decode() if choices else ""
            history.append({"role": "assistant", "content": answer})
            await self._ticker.until(due_ns - self.offset_ns)

        if slots is not None:
            freed_ns = request.end_ns + self._pause_ns(request)
            await self._ticker.until(min(freed_ns, self._stop_ns - self.offset_ns))
            slots.give_back(freed_ns)

    def _pause_ns(self, request: Request) -> int:
        """How long a closed loop's slot rests: to think, or so as not to spin on errors."""
        if not self._orders.closed_loop:
            return 0
        if request.status in FAILURES:
            self._backoff_ns = min(_MAX_BACKOFF_NS, 2 * self._backoff_ns or _FIRST_BACKOFF_NS)
        else:
            self._backoff_ns = 0
        return max(self._backoff_ns, int(self._orders.think_s * 1e9))

    async def _send(self, record: Record, turn: Turn, ask: Ask, pool: Pool) -> Request:
        orders, tally, offset_ns = self._orders, self._tally, self.offset_ns
        record.planned_output_tokens = turn.output_tokens
        record.planned_input_tokens = turn.input_tokens if record.turn == 1 else None
        if orders.stages:
            record.stage = stage_at(orders.stages, (record.due_ns - self._start_ns) / 1e9).number
        headers = f"X-Request-Id: {record.request_id}\r\n"
        if orders.trace_share and (ids := trace_ids(record.request_id, orders.trace_share)):
            record.trace_id = ids[0]
            headers += f"traceparent: 00-{ids[0]}-{ids[1]}-01\r\n"
        message = pool.message(headers, request_body(ask, orders.target, turn.body))

        hang_up = (orders.cancel_after_s, orders.cancel_after_chunks) if turn.cancel else ()
        request = Request(orders.target, self._ticker, tally, *hang_up)
        tally.count_started()
        try:
            await request.run(pool, message)
        finally:
            self._recorder.add(record, request, ask, offset_ns)
            tally.count_ended(record, request.decoder)
            if record.first_token_ns and record.sent_ns:
                self._ttfts_ns.append(record.first_token_ns - record.sent_ns)
        return request


def _messages(turn: Turn, dataset: Dataset) -> list[Json]:
    if turn.messages is not None:
        return turn.messages
    generated = dataset.corpus.compose(turn.passages) if dataset.corpus else ""
    return [{"role": "user", "content": turn.prompt or generated}]
