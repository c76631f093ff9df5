"""Sends an experiment from this process, with a client's own transport and decoder."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any, Protocol, TypeVar

import numpy as np

from orchestrator.calibration.experiment import Experiment, Kind
from orchestrator.clock import Clock
from orchestrator.steps.timings import Timings
from orchestrator.twin.replay import Times
from orchestrator.twin.traffic import FREE_SLOT, START, Traffic
from workers.client.recorder import Recorder
from workers.client.request import Request
from workers.client.timers import Timers
from workers.dialects import encoded_body
from workers.dialects.query import Query
from workers.model.assignment import Assignment
from workers.model.corpus import Corpus, Passage
from workers.model.record import FAILURES, Record
from workers.model.target import SIMULATOR, Target
from workers.transport.pool import Pool

T = TypeVar("T")
Prompt = list[Passage] | str


class Line(Protocol):
    """The way to a server, in real time or in virtual time."""

    @property
    def clock(self) -> Clock: ...

    def with_timers(self, work: Callable[[Timers], Coroutine[Any, Any, T]]) -> T: ...


class ProbeSender:
    def __init__(
        self, line: Line, target: Target, model: str | None, corpus: Corpus, cap: int | None
    ) -> None:
        """Never more than `cap` requests are open."""
        self.clock, self.cap, self.corpus = line.clock, cap, corpus
        self.records: list[Record] = []  # of all experiments
        self.prompts: list[Prompt] = []  # of those records
        self.simulated = False
        self.retry_after_s = 0.0  # that the last experiment's refusals asked for
        self._line, self._target, self._model, self._serials = line, target, model, count()

    def new_prompt(self, tokens: int) -> list[Passage]:
        return [Passage(0, next(self._serials), max(1, tokens))]

    def send(
        self,
        name: str,
        kind: Kind,
        traffic: Traffic,
        most_s: float,
        *,
        begin_s: float = np.inf,
        prompts: list[Prompt] | None = None,
    ) -> Experiment:
        """No request begins after `begin_s`, or after one has failed. At `most_s` it hangs up."""
        given = prompts or [self.new_prompt(tokens) for tokens in traffic.prompt.tolist()]
        texts = [each if isinstance(each, str) else self.corpus.compose([*each]) for each in given]
        queries = [
            Query(self._model, [{"role": "user", "content": text}], tokens)
            for text, tokens in zip(texts, traffic.output.tolist(), strict=True)
        ]
        self.retry_after_s = 0
        by_place = self._line.with_timers(
            lambda timers: self._send(timers, traffic, queries, min(begin_s, most_s), most_s)
        )
        for place, record in by_place.items():
            record.dataset, record.request_index = name, len(self.records)
            self.records.append(record)
            self.prompts.append(given[place])
        return _experiment(name, kind, traffic, by_place)

    async def _send(
        self, timers: Timers, traffic: Traffic, queries: list[Query], begin_s: float, most_s: float
    ) -> dict[int, Record]:
        target, records, failed = self._target, dict[int, Record](), asyncio.Event()
        pool = Pool(target.endpoints[0], target, timers.transport)
        recorder = Recorder(Assignment("", target, []), timers)
        names = [f"{self.corpus.salt}-probe-{next(self._serials)}" for _ in queries]
        messages = [
            pool.message(f"X-Request-Id: {name}\r\n", encoded_body(query, target, None))
            for name, query in zip(names, queries, strict=True)
        ]
        slots, start_ns = asyncio.Semaphore(self.cap or len(queries)), timers.now_ns()
        followers = {parent: place for place, parent in enumerate(traffic.parent.tolist())}
        waiting = iter(np.flatnonzero(traffic.parent == FREE_SLOT).tolist())

        async def chain(place: int | None, free_ns: int) -> None:
            """A request, and those that follow it."""
            while place is not None:
                due_ns = free_ns + int(1e9 * traffic.after_s[place])
                if due_ns > start_ns + 1e9 * begin_s:
                    return
                await timers.until(due_ns)
                async with slots:
                    if failed.is_set() or timers.now_ns() > start_ns + 1e9 * begin_s:
                        return
                    request = Request(target, timers)
                    record = Record(names[place], 0, 0, False, due_ns, due_ns)
                    record.planned_input_tokens = int(traffic.prompt[place])
                    record.planned_output_tokens = int(traffic.output[place])
                    try:
                        await request.run(pool, messages[place])
                    finally:
                        recorder.complete(record, request, queries[place], 0)
                        records[place] = record
                self.simulated |= request.decoder.http.headers.get(b"server") == SIMULATOR.encode()
                if request.status in FAILURES:
                    self.retry_after_s = max(self.retry_after_s, request.retry_after_s() or 0)
                    failed.set()
                place, free_ns = followers.get(place) or next(waiting, None), request.end_ns

        with suppress(TimeoutError):
            async with asyncio.timeout(max(most_s, 0)), asyncio.TaskGroup() as chains:
                for first in np.flatnonzero(traffic.parent == START).tolist():
                    chains.create_task(chain(first, start_ns))
        return dict(sorted(records.items()))


def _experiment(name: str, kind: Kind, planned: Traffic, by_place: dict[int, Record]) -> Experiment:
    kept = {
        place: record
        for place, record in by_place.items()
        if record.status not in FAILURES and record.sent_ns is not None
    }
    records, traffic = list(kept.values()), planned.taken(np.array(list(kept), np.int64))
    zero_ns = min((record.sent_ns or 0 for record in records), default=0)

    def column(field: str, zero: int = 0) -> "np.ndarray[Any, Any]":
        values = (getattr(record, field) for record in records)
        return np.array([np.nan if value is None else value - zero for value in values], float)

    sent_s, first_s, last_s = (
        column(field, zero_ns) / 1e9 for field in ("sent_ns", "first_token_ns", "last_token_ns")
    )
    served = ~np.isnan(first_s)
    whole = served & np.array([record.status == "ok" for record in records], bool)
    prompt = np.where(whole, column("input_tokens"), traffic.prompt).astype(np.int64)
    written = np.nan_to_num(column("output_tokens"), nan=1).clip(1)
    output = np.where(whole, written, traffic.output).astype(np.int64)
    told = column("cached_tokens")
    cached = np.where(np.isnan(told), traffic.cached, told).astype(np.int64)
    late_s = sent_s - column("due_ns", zero_ns) / 1e9
    after_s = np.where(traffic.parent == START, sent_s, traffic.after_s + late_s)
    traffic = Traffic(
        np.nan_to_num(after_s).clip(0),
        traffic.parent,
        prompt,
        output,
        cached,
        traffic.session,
        traffic.prefix,
    )
    chunks_s = [
        own_s + np.array(record.chunk_offset_ns or ()) / 1e9
        for own_s, record in zip(sent_s, records, strict=True)
    ]
    longest_s = np.array([np.diff(each).max(initial=0) for each in chunks_s])
    chunks = np.array(list(map(len, chunks_s)), np.int64)
    columns = sent_s, first_s, last_s, 1.0 * prompt, 1.0 * cached, written, 0 * chunks, chunks
    timings = Timings(*(each[served] for each in columns), np.concatenate([np.zeros(0), *chunks_s]))  # type: ignore[call-arg]
    times = Times(sent_s, first_s, last_s, longest_s, output, 0 * chunks)
    failed = sum(record.status in FAILURES for record in by_place.values())
    return Experiment(name, kind, traffic, times, whole, timings, failed)
