"""The driver's side of the clients: it starts them together, and calls each collector once a round."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from orchestrator.clock import Clock
from orchestrator.cluster.actors import Actor, Callee, Lost, answer
from orchestrator.console import first_of, one_line, say
from orchestrator.errors import TokenstormError
from orchestrator.fleet.checking import CheckError
from orchestrator.fleet.clients import START_S, Clients
from orchestrator.fleet.collector import (
    LOST_S,
    PREPARE_S,
    ROUND_S,
    Briefing,
    Inputs,
    Round,
    with_counts,
)
from orchestrator.fleet.node_clock import NodeClock
from orchestrator.plan.size import Size
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import Ending
from orchestrator.store.shards import ShardWriter, Written
from workers.checks.examine import Rules
from workers.client.counters import Counters
from workers.model.assignment import Assignment

_LOST_EARLY = "a client or its node was lost before the start; try again."
_CLOCK_EVERY_S = 10
_LAST_CHECKS_S, _HURRIED_CHECKS_S = 45, 0.3
_CLOCK_SHARE = 0.25  # a round that overruns is lengthened by this share, to read clocks


@dataclass
class _Node:
    collector: Callee
    clients: list[int]
    clock: NodeClock
    pending: Future[Round] | None = None
    asked_s: float = 0
    lost: bool = False
    bad_answers: int = 0


class RenewedKeys(Protocol):
    def current(self) -> dict[str, str]: ...

    def renew(self, *, refused: bool = False) -> bool: ...


@dataclass(frozen=True)
class ClientEnd:
    counters: Counters
    lost: str | None  # how, if it did not report to the end
    clock: NodeClock


@dataclass(frozen=True)
class Collected:
    written: Written
    all_nodes: bool  # whether every node reported what it had written
    clients: list[ClientEnd]
    halted_ns: int | None  # when the run was ended early


class Fleet:
    def __init__(self, clients: Clients, clock: Clock, inputs: Inputs, keys: RenewedKeys) -> None:
        self._keys, self._key_refusals = keys, 0
        self.counters = [Counters() for _ in clients.members]  # the latest of each client
        self._clients, self._clock, self._inputs = clients, clock, inputs
        self._nodes: list[_Node] = []
        self._lost: dict[int, str] = {}
        self._problem: str | None = None
        self._halted_ns: int | None = None
        self._start_ns: int | None = None

    def prepare(
        self,
        scenario: Scenario,
        size: Size | None,
        assignments: list[Assignment],
        rules: list[Rules],
        stored_inputs: Callable[[], Any],
    ) -> None:
        """Brief the collectors, and learn each node's clock."""
        clients = [
            (m.actor, own) for m, own in zip(self._clients.members, assignments, strict=True)
        ]
        brief = partial(self._brief, Briefing(scenario, size, clients, rules), stored_inputs)
        try:
            brief()
        except Exception as error:  # as when a tokenizer's or a check's code is on the driver alone
            on_nodes = any(isinstance(each, Actor) for each in self._clients.collectors.values())
            if not on_nodes or (
                isinstance(error, TokenstormError) and not isinstance(error, CheckError)
            ):
                raise
            reason = one_line(str(error).strip().rpartition("\n")[2])
            say(f"The driver will serve every client itself, as the nodes cannot: {reason}")
            self._clients.collect_in_driver()
            brief()
        for node in self._nodes:
            self._read_clock(node, 20, LOST_S)
            if not node.clock.readings:
                raise TokenstormError(_LOST_EARLY)

    def open(self, folder: Folder, run_id: str) -> None:
        """The driver writes the records of any node that cannot reach the folder."""
        self._writer = ShardWriter(folder, "driver", partial(with_counts, self._inputs.counter))
        _await(node.collector.call("open", folder, run_id) for node in self._nodes)

    def prime(self, give_up: Callable[[], bool]) -> bool:
        """Have the contexts of the sessions that are under way sent. Returns whether all were."""
        now_ns = self._clock.now_ns
        self.counters = [Counters(priming=True) for _ in self.counters]
        _await(node.collector.call("prime", node.clock.offset_ns) for node in self._nodes)
        while not (give_up() or self._problem):
            self._exchange(halt=False)
            if self._lost:
                raise TokenstormError(_LOST_EARLY)
            if not any(own.priming for own in self.counters):
                return True
            self._clock.sleep_until(now_ns() + int(ROUND_S / 4 * 1e9), give_up)
        return False

    def run(
        self,
        start_ns: int,
        watch: Callable[[float, Counters], Ending | None],
        interrupted: Callable[[], bool],
    ) -> Ending:
        """`watch` is given the seconds since the start and the counts, once a round."""
        self._start_ns, ending, now_ns = start_ns, None, self._clock.now_ns
        _await(n.collector.call("start", start_ns, n.clock.offset_ns) for n in self._nodes)
        while self._active():
            began_ns = now_ns()
            if ending is None and interrupted():
                ending = Ending("interrupted")
            if ending is not None:
                self._halted_ns = self._halted_ns or began_ns
            self._exchange(halt=ending is not None)
            live = [each for n, each in enumerate(self.counters) if n not in self._lost]
            total = Counters.total(live)
            # Which bad answers were also late is not known yet, so this is the least that missed.
            total.missed = min(
                total.judged, max(total.missed, sum(n.bad_answers for n in self._nodes))
            )
            wanted = watch(self._elapsed_s(), total)
            if problem := self._problem or self._writer.problem():
                wanted = Ending("aborted", problem)
            if ending is None and self._active():
                ending = wanted
                spare_ns = _CLOCK_SHARE * (now_ns() - began_ns)
                self._read_stale_clocks(max(began_ns + ROUND_S * 1e9, now_ns() + spare_ns))
            if ending is None and self._active():
                # Early rounds are shorter, so that a short run ends promptly.
                round_s = min(ROUND_S, max(0.1, self._elapsed_s() / 8))
                self._clock.sleep_until(
                    began_ns + int(round_s * 1e9), lambda: interrupted() or self._keys.renew()
                )
        for node in self._nodes if ending is None else ():
            self._read_clock(node, 5, 1)
        return ending or Ending("complete")

    def finish(self, *, hurried: bool) -> Collected:
        """Close the shards. If it is `hurried`, it does not wait for answers to be checked."""
        most_s, written = _HURRIED_CHECKS_S if hurried else _LAST_CHECKS_S, Written()
        asked = [(n, n.collector.call("finish", most_s)) for n in self._nodes if not n.lost]
        for node, pending in asked:
            try:
                own, batches = answer(pending, PREPARE_S)
                written = written.plus(own)
                self._writer.add(batches)
            except Lost as how:
                self._lose_node(node, how, node.clients)
        written = self._writer.close().plus(written)
        clocks = {number: node.clock for node in self._nodes for number in node.clients}
        ends = [ClientEnd(own, self._lost.get(n), clocks[n]) for n, own in enumerate(self.counters)]
        return Collected(written, not any(node.lost for node in self._nodes), ends, self._halted_ns)

    def _brief(self, whole: Briefing, stored_inputs: Callable[[], Any]) -> None:
        members, calls, self._nodes = self._clients.members, [], []
        for node_id, collector in self._clients.collectors.items():
            numbers = [n for n, client in enumerate(members) if client.node_id == node_id]
            self._nodes.append(_Node(collector, numbers, NodeClock(self._clock.now_ns)))
            briefing = replace(whole, clients=[whole.clients[n] for n in numbers])
            inputs = stored_inputs() if isinstance(collector, Actor) else self._inputs
            calls.append(collector.call("prepare", inputs, briefing))
        _await(calls)

    def _elapsed_s(self) -> float:
        return 0 if self._start_ns is None else (self._clock.now_ns() - self._start_ns) / 1e9

    def _sending(self, node: _Node) -> list[int]:
        return [n for n in node.clients if not self.counters[n].done and n not in self._lost]

    def _active(self) -> list[_Node]:
        return [node for node in self._nodes if self._sending(node)]

    def _exchange(self, *, halt: bool) -> None:
        self._keys.renew()
        active, elapsed_s, keys = self._active(), self._elapsed_s(), self._keys.current()
        for node in [node for node in active if node.pending is None]:
            node.pending = node.collector.call(
                "exchange", elapsed_s, node.clock.offset_ns, halt, keys
            )
            node.asked_s = monotonic()
        wait([node.pending for node in active if node.pending], ROUND_S + 0.1)
        for node in active:
            try:
                if node.pending is not None and node.pending.done():
                    pending, node.pending = node.pending, None
                    self._receive(node, answer(pending, 0))
                elif monotonic() - node.asked_s > LOST_S and isinstance(node.collector, Actor):
                    raise Lost(f"did not answer for {LOST_S} s")
            except Lost as how:
                self._lose_node(node, how, self._sending(node))
        before, self._key_refusals = self._key_refusals, sum(c.key_refusals for c in self.counters)
        if self._key_refusals > before:
            self._keys.renew(refused=True)

    def _receive(self, node: _Node, told: Round) -> None:
        node.bad_answers = told.bad_answers
        self._writer.add(told.batches)
        self._problem = self._problem or told.problem
        for number, counters in told.counters.items():
            self.counters[number] = counters
        for number, how in told.lost.items():
            self._lose([number], how)

    def _lose_node(self, node: _Node, how: Lost, clients: list[int]) -> None:
        node.lost = True
        node.collector.kill()
        self._lose(clients, f"the node's collector {how}")

    def _lose(self, clients: list[int], how: str) -> None:
        how += f" ({self._elapsed_s():.0f} s into the run)"
        for number in clients:
            self._lost[number] = how
            self._clients.members[number].actor.kill()
        node = self._clients.members[clients[0]].node
        say(f"Lost client {first_of(clients, 8)} on {node}: {how}.")

    def _read_stale_clocks(self, until_ns: float) -> None:
        for node in sorted(self._active(), key=lambda node: node.clock.read_ns):
            stale = (now_ns := self._clock.now_ns()) - node.clock.read_ns > _CLOCK_EVERY_S * 1e9
            if stale and node.pending is None and now_ns < until_ns:
                self._read_clock(node, 3, 0.1)

    def _read_clock(self, node: _Node, probes: int, timeout_s: float) -> None:
        if living := [n for n in node.clients if n not in self._lost]:
            node.clock.read(self._clients.members[living[0]].actor, probes, timeout_s)


def _await(calls: Iterable[Future[Any]]) -> None:
    try:
        for pending in list(calls):
            answer(pending, START_S)
    except Lost:
        raise TokenstormError(_LOST_EARLY) from None
