"""The plan: conversation c as a function of the scenario and c, whatever the number of clients.

It is laid out in frames of `BLOCK` conversations. A frame follows from the seed, its number and a
few running totals, and only those totals are kept, so a plan of any length takes the same memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
from numpy.typing import NDArray

from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Scenario
from orchestrator.workload import schedule
from orchestrator.workload.datasets import Dataset
from orchestrator.workload.draws import BLOCK, by_position, generator
from workers.orders import Conversation

Ints = NDArray[np.int64]
DEFAULT_DURATION_S = 30.0
_MOST_REQUESTS = 10**9
_NEVER_NS = 2**62


@dataclass(frozen=True)
class _Totals:
    """What the frames before this one have used."""

    arrival: float
    requests: int
    positions: tuple[int, ...]  # in each dataset


@dataclass(frozen=True)
class _Frame:
    due_ns: Ints  # all 0 in a closed loop
    dataset: Ints
    position: Ints
    first_index: Ints
    turns: Ints


@dataclass(frozen=True)
class Size:
    """The measured part of a plan, which leaves out the warm-up."""

    requests_by_client: list[int]
    conversations: int
    last_due_s: float
    end_index: int  # one past the last request, the warm-up's included
    positions: list[int]  # how far into each dataset it reaches


class Plan:
    def __init__(self, scenario: Scenario, datasets: list[Dataset]) -> None:
        load = self.load = scenario.load
        self.datasets = datasets
        self._seed, self._salt = scenario.seed, scenario.dataset.salt
        paced = load.rate is not None or any(stage.rate is not None for stage in load.stages)
        driven = paced or load.stages or (load.concurrency is not None and load.speedup is None)
        replayed = not driven and len(datasets) == 1
        self._trace_s = datasets[0].conversations.timestamps_s if replayed else None
        if load.speedup is not None and self._trace_s is None:
            raise InputError(
                "load.speedup is for replaying one trace on its own timestamps, with no load.rate, "
                "load.stages or dataset.mix."
            )
        self.closed_loop = not paced and self._trace_s is None
        self.cap = None if self.closed_loop else load.concurrency
        level = load.rate or load.concurrency or 1
        self.stages = [] if self._trace_s is not None else schedule.stages_of(load, level)

        self.duration_s = sum(stage.duration or 0 for stage in load.stages) or load.duration
        self.requests = load.requests
        rows = datasets[0].conversations.rows
        if self.duration_s is None and self.requests is None and self._trace_s is None:
            if rows is not None and len(datasets) == 1:
                self.requests = round(rows * datasets[0].conversations.mean_turns)
            else:
                self.duration_s = DEFAULT_DURATION_S
        self.stop_s = None if self.duration_s is None else load.warmup + self.duration_s
        uncounted = not self.closed_loop and not self.requests
        if uncounted and self.peak * (self.duration_s or 0) > _MOST_REQUESTS:
            raise InputError(
                "the plan has over a billion requests; lower load.rate or load.duration."
            )

        self._weights = np.array([d.weight for d in datasets]) / sum(d.weight for d in datasets)
        self._mean_turns = float(self._weights @ [d.conversations.mean_turns for d in datasets])
        self._totals = [_Totals(0.0, 0, (0,) * len(datasets))]
        self._frame = lru_cache(maxsize=32)(self._lay_out)
        share = load.cancel.fraction
        self._cancelled = by_position(self._seed, "cancel", lambda rng: rng.random(BLOCK) < share)

    @property
    def peak(self) -> float:
        """The highest concurrency of a closed loop, or rate of an open one."""
        if self._trace_s is not None:
            length_s = max(1.0, float(self._trace_s[-1]))
            return len(self._trace_s) * (self.load.speedup or 1) / length_s
        return max(max(stage.first, stage.last) for stage in self.stages)

    @property
    def slots(self) -> int | None:
        """The fixed number of slots, if there is one."""
        return self.cap or (int(self.peak) if self.closed_loop and not self.load.stages else None)

    def numbers(self, client: int, clients: int) -> Iterator[int]:
        """The conversations of one client: every Nth.

        Where the slots do not divide evenly, they go by slot instead, so that a client with more
        slots gets more of the work, and the load stays whole to the end.
        """
        slots = self.slots or clients
        if slots % clients == 0:
            return count(client, clients)
        return (base + slot for base in count(0, slots) for slot in range(client, slots, clients))

    def conversation(self, number: int) -> Conversation:
        frame, at = self._frame(number // BLOCK), number % BLOCK
        which, first_index = int(frame.dataset[at]), int(frame.first_index[at])
        dataset = self.datasets[which]
        salt = self._salt if dataset.source.cache_bust else None
        turns = dataset.conversations.conversation(int(frame.position[at]), salt)
        if self.load.cancel.fraction:
            for index, turn in enumerate(turns, first_index):
                turn.cancel = bool(self._cancelled(index))
        due_ns = None if self.closed_loop else int(frame.due_ns[at])
        return Conversation(number, first_index, due_ns, which, turns)

    def size(self, clients: int) -> Size | None:
        """None for a closed loop that only time ends."""
        if self.closed_loop and self.requests is None:
            return None
        warmup_ns = 0 if self.closed_loop else int(self.load.warmup * 1e9)
        stop_ns = _NEVER_NS if self.stop_s is None else int(self.stop_s * 1e9)
        by_client, positions = np.zeros(clients, np.int64), np.zeros(len(self.datasets), np.int64)
        conversations = last_due_ns = end_index = 0
        for block in count():
            frame = self._frame(block)
            measured = np.where(frame.due_ns >= warmup_ns, frame.turns, 0)
            room = (self.requests or math.inf) - by_client.sum() - (measured.cumsum() - measured)
            sent = int(((frame.due_ns < stop_ns) & (room > 0)).sum())
            allowed = np.where(measured, room, np.inf)  # the last conversation may be cut short
            turns = np.minimum(frame.turns, allowed)[:sent].astype(np.int64)
            measured = np.minimum(measured[:sent], turns)
            owners = (block * BLOCK + np.arange(sent)) % (self.slots or clients) % clients
            by_client += np.bincount(owners, measured, clients).astype(np.int64)
            positions += np.bincount(frame.dataset[:sent], minlength=len(positions))
            conversations += int(np.count_nonzero(measured))
            if sent:
                last_due_ns = int(frame.due_ns[sent - 1])
                end_index = int(frame.first_index[sent - 1] + turns[-1])
            if sent < BLOCK:
                break
        if not conversations:
            raise InputError(
                "no request falls due after the warm-up; raise load.rate or load.duration."
            )
        return Size(
            by_client.tolist(), conversations, last_due_ns / 1e9, end_index, positions.tolist()
        )

    def offered_per_s(self, size: Size | None) -> float | None:
        """The rate that an open loop really plans, which chance makes differ from `load.rate`."""
        if size is None or self.closed_loop:
            return None
        requests = sum(size.requests_by_client)
        if self.duration_s is not None and self.is_timed(size):
            return requests / self.duration_s
        span_s = size.last_due_s - self.load.warmup
        gaps = size.conversations - (self.load.warmup == 0)
        return requests / size.conversations * gaps / span_s if span_s > 0 else self.load.rate

    def is_timed(self, size: Size | None) -> bool:
        """Whether the clock ends the sending, before the count or the trace runs out."""
        if size is None or self.closed_loop or self.stop_s is None:
            return self.stop_s is not None
        trace_ends = self._trace_s is not None and size.positions[0] >= len(self._trace_s)
        return not trace_ends and sum(size.requests_by_client) != self.requests

    def describe(self, size: Size | None) -> str:
        load = self.load
        if self._trace_s is not None:
            shape = f"a trace of {self._trace_s[-1]:,.1f} s"
            shape += f" at {load.speedup:g} times its speed" if load.speedup else ""
        else:
            rate, streams = f"{self.peak:,.4g} requests/s", counted(self.peak, "stream")
            shape = f"{counted(len(load.stages), 'stage')} of up to " if load.stages else ""
            shape += streams if self.closed_loop else rate
        shape += f" (at most {self.cap:,} at once)" if self.cap else ""
        timed = self.duration_s is not None and self.is_timed(size)
        requests = sum(size.requests_by_client) if size else 0
        shape += f" for {self.duration_s:g} s" if timed else f" for {counted(requests, 'request')}"
        return shape + (f" after {load.warmup:g} s of warm-up" if load.warmup else "")

    def reuse_notes(self, positions: list[int]) -> list[str]:
        notes = [d.reuse_note(used) for d, used in zip(self.datasets, positions, strict=True)]
        return [note for note in notes if note]

    def expected_positions(self, conversations: int) -> list[int]:
        return [round(conversations * weight) for weight in self._weights]

    def _lay_out(self, block: int) -> _Frame:
        while len(self._totals) <= block:
            self._frame(len(self._totals) - 1)
        before = self._totals[block]
        dataset = np.zeros(BLOCK, np.int64)
        if len(self.datasets) > 1:
            dataset = generator(self._seed, "mix", block).choice(
                len(self.datasets), BLOCK, p=self._weights
            )
        position, turns, positions = np.empty_like(dataset), np.empty_like(dataset), []
        for which, start in enumerate(before.positions):
            chosen = np.flatnonzero(dataset == which)
            position[chosen] = start + np.arange(len(chosen))
            turns[chosen] = self.datasets[which].conversations.turn_counts(position[chosen])
            positions.append(start + len(chosen))

        arrival, due_s = before.arrival, np.zeros(BLOCK)
        if self._trace_s is not None:
            times_s = self._trace_s[block * BLOCK :][:BLOCK] / (self.load.speedup or 1)
            due_s = np.pad(times_s, (0, BLOCK - len(times_s)), constant_values=np.inf)
        elif not self.closed_loop:
            # The rate counts requests, so conversations start that many times less often.
            gaps = schedule.unit_gaps(self.load, generator(self._seed, "arrivals", block), BLOCK)
            ends = before.arrival + gaps.cumsum() * self._mean_turns
            due_s = schedule.due_s(self.stages, np.concatenate([[before.arrival], ends[:-1]]))
            arrival = float(ends[-1])
        if len(self._totals) == block + 1:
            self._totals.append(
                _Totals(arrival, before.requests + int(turns.sum()), tuple(positions))
            )
        due_ns = np.minimum(due_s * 1e9, _NEVER_NS).round().astype(np.int64)
        return _Frame(due_ns, dataset, position, before.requests + turns.cumsum() - turns, turns)
