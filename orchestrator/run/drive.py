"""The driver's side of a run: start every node together, then call each one's collector once a round."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from time import monotonic, sleep
from typing import Any

from orchestrator.clock import now_ns
from orchestrator.cluster.actors import Actor, Lost, answer
from orchestrator.console import first_of, one_line, say
from orchestrator.errors import TokenstormError
from orchestrator.fleet.clients import START_S, Clients, InDriver
from orchestrator.fleet.collector import LOST_S, PREPARE_S, ROUND_S, Briefing, Round, with_counts
from orchestrator.fleet.node_clock import NodeClock
from orchestrator.run.prepare import Prepared
from orchestrator.run.watch import Watch
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import ClientEntry, Ending
from orchestrator.store.shards import ShardWriter, Written
from workers.client.counters import Counters

_LOST_EARLY = "a client or its node was lost before the start; try again."
_CLOCK_EVERY_S = 10
_CLOCK_SHARE = 0.25  # of a round's length, kept for clocks however long the round has been
_FOR_THE_MANIFEST = {*Counters.__struct_fields__} & {*ClientEntry.__struct_fields__} - {"planned"}


@dataclass
class _Node:
    collector: Actor | InDriver
    clients: list[int]
    clock: NodeClock = field(default_factory=NodeClock)
    pending: Future[Round] | None = None
    asked_s: float = 0
    lost: bool = False


class Drive:
    def __init__(self, clients: Clients, prepared: Prepared) -> None:
        self.counters = [Counters() for _ in clients.members]  # the latest of each client
        self._clients, self._prepared, self._manifest = clients, prepared, prepared.manifest
        self._nodes: list[_Node] = []
        self._problem: str | None = None

    def prepare(self, stored_inputs: Callable[[], Any]) -> None:
        """Brief the collectors, and learn each node's clock."""
        try:
            self._brief(stored_inputs)
        except TokenstormError:
            raise
        except Exception as error:  # as when a tokenizer's own code is on the driver's node alone
            if all(isinstance(each, InDriver) for each in self._clients.collectors.values()):
                raise
            reason = one_line(str(error).strip().rpartition("\n")[2])
            say(f"The driver will serve every client itself, as the nodes cannot: {reason}")
            self._clients.collect_in_driver()
            self._brief(stored_inputs)
        for node in self._nodes:
            self._read_clock(node, 20, LOST_S)
            if not node.clock.readings:
                raise TokenstormError(_LOST_EARLY)

    def open(self, folder: Folder) -> None:
        """The driver writes the records of any node that cannot reach the folder."""
        counted = partial(with_counts, self._prepared.inputs.counter)
        self._writer = ShardWriter(folder, "driver", counted)
        _await(node.collector.call("open", folder, self._manifest.run_id) for node in self._nodes)

    def run(self, watch: Watch, interrupted: Callable[[], bool]) -> Ending:
        manifest, ending = self._manifest, None
        _await(n.collector.call("start", manifest.start_ns, n.clock.offset_ns) for n in self._nodes)
        while self._active():
            began_s = monotonic()
            if ending is None and interrupted():
                ending = Ending("interrupted")
            if ending is not None:
                manifest.halted_ns = manifest.halted_ns or now_ns()
            self._exchange(halt=ending is not None)

            live = [self.counters[entry.client] for entry in manifest.clients if not entry.lost]
            wanted = watch(self._elapsed_s(), Counters.total(live))
            if problem := self._problem or self._writer.problem():
                wanted = Ending("aborted", problem)
            if ending is None and self._active():
                ending = wanted
                spare_s = _CLOCK_SHARE * (monotonic() - began_s)
                self._read_stale_clocks(max(began_s + ROUND_S, monotonic() + spare_s))
                # Early rounds are shorter, so that a short run ends promptly.
                next_s = began_s + min(ROUND_S, max(0.1, self._elapsed_s() / 8))
                while ending is None and monotonic() < next_s and not interrupted():
                    sleep(min(0.1, max(0, next_s - monotonic())))
        for node in self._nodes if ending is None else ():
            self._read_clock(node, 5, 1)
        return ending or Ending("complete")

    def finish(self) -> Written:
        """Close the shards, and enter them and the clients' health in the manifest."""
        manifest = self._manifest
        asked = [(node, node.collector.call("finish")) for node in self._nodes if not node.lost]
        written = self._writer.close()
        for node, pending in asked:
            try:
                written = written.plus(answer(pending, PREPARE_S))
            except Lost as how:
                self._lose_node(node, how, node.clients)
        manifest.shards = written.checksums
        manifest.records = None if any(node.lost for node in self._nodes) else written.rows
        for node in self._nodes:
            for entry in (manifest.clients[number] for number in node.clients):
                entry.clock_readings = node.clock.readings
                entry.clock_uncertainty_ns = node.clock.uncertainty_ns
                entry.clock_offset_ns = node.clock.readings[0].wall_ahead_ns
                for name in _FOR_THE_MANIFEST:
                    setattr(entry, name, getattr(self.counters[entry.client], name))
        return written

    def _brief(self, stored_inputs: Callable[[], Any]) -> None:
        members, prepared, calls = self._clients.members, self._prepared, []
        self._nodes = [
            _Node(collector, [n for n, client in enumerate(members) if client.node_id == node_id])
            for node_id, collector in self._clients.collectors.items()
        ]
        for node in self._nodes:
            clients = [(members[n].actor, prepared.assignments[n]) for n in node.clients]
            briefing = Briefing(prepared.scenario, prepared.size, clients)
            inputs = prepared.inputs if isinstance(node.collector, InDriver) else stored_inputs()
            calls.append(node.collector.call("prepare", inputs, briefing))
        _await(calls)

    def _elapsed_s(self) -> float:
        return (now_ns() - self._manifest.start_ns) / 1e9

    def _sending(self, node: _Node) -> list[int]:
        entries = self._manifest.clients
        return [n for n in node.clients if not self.counters[n].done and not entries[n].lost]

    def _active(self) -> list[_Node]:
        return [node for node in self._nodes if self._sending(node)]

    def _exchange(self, *, halt: bool) -> None:
        active, elapsed_s = self._active(), self._elapsed_s()
        for node in [node for node in active if node.pending is None]:
            node.pending = node.collector.call("exchange", elapsed_s, node.clock.offset_ns, halt)
            node.asked_s = monotonic()
        wait([node.pending for node in active if node.pending], ROUND_S + 0.1)
        for node in active:
            try:
                if node.pending is not None and node.pending.done():
                    pending, node.pending = node.pending, None
                    self._receive(answer(pending, 0))
                elif monotonic() - node.asked_s > LOST_S and isinstance(node.collector, Actor):
                    raise Lost(f"did not answer for {LOST_S} s")
            except Lost as how:
                self._lose_node(node, how, self._sending(node))

    def _receive(self, told: Round) -> None:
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
            self._manifest.clients[number].lost = how
            self._clients.members[number].actor.kill()
        node = self._manifest.clients[clients[0]].node
        say(f"Lost client {first_of(clients, 8)} on {node}: {how}.")

    def _read_stale_clocks(self, until_s: float) -> None:
        for node in sorted(self._active(), key=lambda node: node.clock.read_s):
            stale = monotonic() - node.clock.read_s > _CLOCK_EVERY_S
            if stale and node.pending is None and monotonic() < until_s:
                self._read_clock(node, 3, 0.1)

    def _read_clock(self, node: _Node, probes: int, timeout_s: float) -> None:
        if living := [n for n in node.clients if not self._manifest.clients[n].lost]:
            node.clock.read(self._clients.members[living[0]].actor, probes, timeout_s)


def _await(calls: Iterable[Future[Any]]) -> None:
    try:
        for pending in list(calls):
            answer(pending, START_S)
    except Lost:
        raise TokenstormError(_LOST_EARLY) from None
