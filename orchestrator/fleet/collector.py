"""One node's share of a run: it supplies that node's clients, and writes their records.

The driver calls it once a round, and it then makes one exchange with each client. The client gets
more of the plan and a new lease, and hands over its counts and records. Leases are renewed only
that way, so clients stop by themselves when the driver or the collector is gone.
"""

import math
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from orchestrator.cluster.actors import Callee, Lost, answer
from orchestrator.errors import StorageError, TargetError
from orchestrator.fleet.checking import Checking
from orchestrator.plan.datasets import Dataset
from orchestrator.plan.feed import Feed, top_up
from orchestrator.plan.plan import Plan
from orchestrator.plan.size import Size
from orchestrator.prompts.tokenizer import Tokenizer
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.shards import ShardWriter, Written, can_write_shards
from workers.checks.examine import Rules
from workers.client.counters import Counters
from workers.client.recorder import Batch
from workers.model.assignment import Assignment
from workers.model.record import decode, encode, with_columns
from workers.transport.fetch import in_thread

ROUND_S, LOST_S, PREPARE_S = 0.75, 10, 120
_FIRST_PLANNING_S = 3
_LEAST_PLANNING_S = 0.003  # for each client, even if that makes the round longer
_REACH_S = 5


class Inputs(NamedTuple):
    """What is large, and the same for every run of a sweep."""

    datasets: list[Dataset]
    counter: Tokenizer | None  # for answers that come without usage


@dataclass(frozen=True)
class Briefing:
    scenario: Scenario
    size: Size | None
    clients: list[tuple[Callee, Assignment]]
    rules: list[Rules]  # for each dataset's answers


@dataclass
class Round:
    """What a collector tells the driver. Clients go by their numbers."""

    counters: dict[int, Counters] = field(default_factory=dict)  # of those that answered
    lost: dict[int, str] = field(default_factory=dict)  # how each was lost
    batches: list[Batch] = field(default_factory=list)  # only if it cannot reach the run folder
    problem: str | None = None  # why its records cannot be written
    bad_answers: int = 0  # so far


@dataclass
class _Member:
    actor: Callee
    feed: Feed
    taken: int = 0  # the sessions that its client has begun
    pending: Future[Any] | None = None
    asked_s: float = 0


class Collector:
    def __init__(self, *, hurried: bool = True) -> None:
        """If it is `hurried`, it plans and checks only as much as it has time for."""
        self._spare_s, self._hurried = 0 if hurried else math.inf, hurried
        self._checking: Checking | None = None

    def ready(self) -> None:
        """Answers if it is alive."""

    def prepare(self, inputs: Inputs, briefing: Briefing) -> None:
        """Give each client its assignment and its first sessions."""
        self._counter = inputs.counter
        plan = Plan(briefing.scenario, inputs.datasets, briefing.clients[0][1].start)
        self._writer: ShardWriter | None = None
        if self._checking is not None:  # of a run that never began
            self._checking.close(0)
        self._checking = Checking(briefing.rules, inputs.datasets, sampling=self._hurried)
        self._members = {
            own.client: _Member(actor, Feed(plan, briefing.size, own.client, own.clients))
            for actor, own in briefing.clients
        }
        blocks = top_up(
            {m.feed: 0 for m in self._members.values()}, 0, _FIRST_PLANNING_S + self._spare_s
        )
        first = zip(briefing.clients, blocks.values(), strict=True)
        for pending in [actor.call("prepare", own, more) for (actor, own), more in first]:
            answer(pending, PREPARE_S)

    def open(self, folder: Folder, run_id: str) -> None:
        """Write the shards from here, if this node shares the run folder with the driver."""
        name = f"node-{min(self._members):04}"
        with suppress(TimeoutError, StorageError):  # a store that is out of reach is slow to say so
            if in_thread(can_write_shards, folder, run_id, name).result(_REACH_S):
                self._writer = ShardWriter(folder, name, partial(with_counts, self._counter))

    def prime(self, offset_ns: int) -> None:
        for pending in [m.actor.call("prime", offset_ns) for m in self._members.values()]:
            answer(pending, LOST_S)

    def start(self, start_ns: int, offset_ns: int) -> None:
        for pending in [m.actor.call("start", start_ns, offset_ns) for m in self._members.values()]:
            answer(pending, LOST_S)

    def exchange(self, elapsed_s: float, offset_ns: int, halt: bool, keys: dict[str, str]) -> Round:
        free = [member for member in self._members.values() if member.pending is None]
        budget_s = max(0.7 * ROUND_S, _LEAST_PLANNING_S * len(free)) + self._spare_s
        blocks = {} if halt else top_up({m.feed: m.taken for m in free}, elapsed_s, budget_s)
        for member in free:
            more = blocks.get(member.feed, [])
            member.pending = member.actor.call("exchange", more, offset_ns, halt, keys)
            member.asked_s = monotonic()
        wait([member.pending for member in self._members.values() if member.pending], ROUND_S)

        told = Round()
        for number, member in list(self._members.items()):
            self._receive(number, member, told)
        assert self._checking is not None
        told.batches, told.bad_answers = self._checking.passed_on(told.batches), self._checking.bad
        if self._writer is not None:
            self._writer.add(told.batches)
            told.batches, told.problem = [], self._writer.problem()
        return told

    def finish(self, checking_s: float | None) -> tuple[Written, list[Batch]]:
        """Also gives the last records, if it cannot write them itself."""
        assert self._checking is not None
        batches, self._checking = self._checking.close(checking_s), None
        if self._writer is None:
            return Written(), batches
        self._writer.add(batches)
        return self._writer.close(), []

    def _receive(self, number: int, member: _Member, told: Round) -> None:
        pending = member.pending
        try:
            if pending is not None and pending.done():
                counters, batches = answer(pending, 0)
                member.pending, member.taken = None, counters.taken
                told.counters[number] = counters
                told.batches += batches
                if counters.done and counters.lease_expired:
                    raise Lost("stopped, having not heard from the driver")
                if counters.done:
                    del self._members[number]
            elif monotonic() - member.asked_s > LOST_S:
                raise Lost(f"did not answer for {LOST_S} s")
        except Lost as how:
            told.lost[number] = f"it {how}"
            del self._members[number]


def with_counts(tokenizer: Tokenizer | None, batch: Batch) -> bytes:
    """The batch's message, with the tokenizer's counts in place of the client's estimates."""
    if not batch.uncounted or tokenizer is None or not tokenizer.exact:
        return batch.message
    table = decode([batch.message])
    names = ("input_tokens", "output_tokens", "choice_tokens", "token_count_source")
    columns = table.select(names).to_pydict()
    try:
        for row, (prompt, outputs) in batch.uncounted.items():
            each = tokenizer.count_each(outputs)
            if prompt is not None:
                columns["input_tokens"][row] = tokenizer.count(prompt)
            columns["output_tokens"][row] = sum(each)
            columns["choice_tokens"][row] = each if len(each) > 1 else None
            columns["token_count_source"][row] = "tokenizer"
    except TargetError:  # the server's own tokenizer has gone, so the estimates stand
        return batch.message
    return encode(with_columns(table, columns))
