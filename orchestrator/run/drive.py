"""The driver's side of a run: start the clients together, then keep up a round of exchanges.

In each exchange a client gets more of the plan and a new lease, and hands over its records. Nothing
else joins them, so they need no shared disk, and either side notices within seconds when the other
is gone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from orchestrator.clock import now_ns
from orchestrator.cluster.clients import Clients, RemoteClient
from orchestrator.console import say
from orchestrator.errors import TokenstormError
from orchestrator.run.manifest import ClientEntry, ClockReading, State
from orchestrator.workload.feed import Feed
from workers.load.recorder import Batch
from workers.load.tally import Tally
from workers.orders import Orders

_ROUND_S = 0.75
_LEAST_PLANNING_S = 0.003  # for each client, so that in a huge run the round stretches instead
_LOST_S = 10
_PREPARE_S = 120
_CLOCK_EVERY_S = 10
_MOST_CLOCK_READINGS = 32
_HEALTH = ("starved_ns", "stalls", "stalled_ns", "longest_gap_ns", "clock_steps", "cpu_ns")


@dataclass(frozen=True)
class Ending:
    state: State
    detail: str | None = None


# Called every round with the time since the start and each live client's counts. It may end the run.
Watch = Callable[[float, list[Tally]], Ending | None]


@dataclass
class _Member:
    client: RemoteClient
    feed: Feed
    entry: ClientEntry
    tally: Tally = field(default_factory=Tally)
    offset_ns: int = 0
    pending: Any = None
    asked_s: float = 0
    timed_s: float = field(default_factory=monotonic)

    @property
    def active(self) -> bool:
        return not self.tally.done and self.entry.lost is None

    def note_clock(self, reading: ClockReading | None) -> None:
        """Keep to the offset in use until a reading proves it wrong."""
        self.timed_s, entry = monotonic(), self.entry
        if reading is None:
            return
        drift_ns = abs(reading.offset_ns - self.offset_ns)
        if not entry.clock_readings:
            self.offset_ns, entry.clock_offset_ns = reading.offset_ns, reading.wall_ahead_ns
            entry.clock_uncertainty_ns = reading.uncertainty_ns
        elif drift_ns > reading.uncertainty_ns + entry.clock_readings[0].uncertainty_ns:
            self.offset_ns = reading.offset_ns
            entry.clock_uncertainty_ns = max(
                entry.clock_uncertainty_ns, drift_ns + reading.uncertainty_ns
            )
        if len(entry.clock_readings) >= _MOST_CLOCK_READINGS:
            del entry.clock_readings[1::2]
        entry.clock_readings.append(reading)


class Drive:
    def __init__(self, clients: Clients, feeds: list[Feed], entries: list[ClientEntry]) -> None:
        self.halted_ns: int | None = None
        self._clients = clients
        self._members = [
            _Member(*parts) for parts in zip(clients.members, feeds, entries, strict=True)
        ]
        self._start_ns = 0

    @property
    def tallies(self) -> list[Tally]:
        return [member.tally for member in self._members]

    def prepare(self, orders: Sequence[Orders]) -> None:
        """Give each client its orders and first requests, and learn its clock."""
        budget_s = max(0.05, 3 / len(orders))
        self._all(
            member.client.actor.prepare.remote(own, member.feed.top_up(0, 0, budget_s))
            for member, own in zip(self._members, orders, strict=True)
        )
        for member, reading in zip(self._members, self._clients.read_clocks(20, 10), strict=True):
            if reading is None:
                raise TokenstormError(
                    f"the client on {member.client.node} was lost before the start."
                )
            member.note_clock(reading)

    def start(self, start_ns: int) -> None:
        self._start_ns = start_ns
        self._all(m.client.actor.start.remote(start_ns, m.offset_ns) for m in self._members)

    def run(
        self,
        keep: Callable[[int, list[Batch]], None],
        watch: Watch,
        interrupted: Callable[[], bool],
    ) -> Ending:
        ending: Ending | None = None
        while any(member.active for member in self._members):
            began_s = monotonic()
            if ending is None and interrupted():
                ending = Ending("interrupted")
            if ending is not None:
                self.halted_ns = self.halted_ns or now_ns()
            self._exchange(keep, halt=ending is not None)

            elapsed_s = (now_ns() - self._start_ns) / 1e9
            live = [member.tally for member in self._members if member.entry.lost is None]
            wanted = watch(elapsed_s, live)
            if ending is None and any(member.active for member in self._members):
                ending = wanted
                self._read_clocks(began_s + _ROUND_S)
                # Early rounds are shorter, so that a short run ends promptly.
                next_s = began_s + min(_ROUND_S, max(0.1, elapsed_s / 8))
                while ending is None and monotonic() < next_s and not interrupted():
                    sleep(min(0.1, max(0, next_s - monotonic())))
        if ending is None:
            for member in self._members:
                if member.entry.lost is None:
                    member.note_clock(member.client.read_clock(5, 1))
        return ending or Ending("complete")

    def _all(self, calls: Any) -> None:
        try:
            ray.get(list(calls), timeout=_PREPARE_S)
        except RayTaskError:
            raise
        except RayError:
            raise TokenstormError("a client was lost before the start; try again.") from None

    def _exchange(self, keep: Callable[[int, list[Batch]], None], *, halt: bool) -> None:
        elapsed_s = (now_ns() - self._start_ns) / 1e9
        active = [member for member in self._members if member.active]
        budget_s = max(0.7 * _ROUND_S / len(active), _LEAST_PLANNING_S)
        for member in active:
            if member.pending is None:
                blocks = [] if halt else member.feed.top_up(member.tally.taken, elapsed_s, budget_s)
                member.pending = member.client.actor.exchange.remote(blocks, member.offset_ns, halt)
                member.asked_s = monotonic()
        calls = [member.pending for member in active]
        ready = set(ray.wait(calls, num_returns=len(calls), timeout=_ROUND_S)[0])
        for member in active:
            if member.pending in ready:
                self._receive(member, keep)
            elif monotonic() - member.asked_s > _LOST_S:
                self._lose(member, f"it did not answer for {_LOST_S} s")

    def _receive(self, member: _Member, keep: Callable[[int, list[Batch]], None]) -> None:
        pending, member.pending, entry = member.pending, None, member.entry
        try:
            member.tally, batches = ray.get(pending, timeout=_LOST_S)
        except RayTaskError:
            raise
        except RayError:
            self._lose(member, "it or its node died")
            return
        keep(entry.client, batches)
        for name in _HEALTH:
            setattr(entry, name, getattr(member.tally, name))
        if member.tally.lease_expired and member.tally.done:
            self._lose(member, "it stopped, having not heard from the driver")

    def _lose(self, member: _Member, why: str) -> None:
        elapsed_s = (now_ns() - self._start_ns) / 1e9
        member.entry.lost = f"{why} ({elapsed_s:.0f} s into the run)"
        say(f"Lost client {member.entry.client} on {member.client.node}: {member.entry.lost}.")
        ray.kill(member.client.actor)

    def _read_clocks(self, until_s: float) -> None:
        for member in sorted(self._members, key=lambda member: member.timed_s):
            if monotonic() > until_s or monotonic() - member.timed_s < _CLOCK_EVERY_S:
                return
            if member.active and member.pending is None:
                member.note_clock(member.client.read_clock(3, 0.1))
