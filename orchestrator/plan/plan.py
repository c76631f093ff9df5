"""The plan: each session depends only on the scenario and its number, not on the client count.

It is laid out in frames of `BLOCK` sessions. A frame follows from the seed, its number and a
few running totals, and only those totals are kept, so a plan of any length takes the same memory.

Sessions go to the URLs round-robin, and each round starts at a random URL. So all URLs get equal
shares, and none always gets the same client or the same rows. A file's rows may follow a pattern,
so with a file each round over the clients starts at a random client too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import count
from random import Random

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from orchestrator.columns.percentiles import Floats
from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.plan import schedule
from orchestrator.plan.arrivals import Reached, Stream, next_frame, own_stream
from orchestrator.plan.datasets import Dataset, with_shares
from orchestrator.plan.replay import Replay, recorded_times
from orchestrator.prompts.draws import BLOCK, any_numbers, by_position
from orchestrator.prompts.graphs import primer_of, resumed, timeline_s
from orchestrator.readers.files.origins import shown_name
from orchestrator.scenario.schema import MOST_REQUESTS, Load, Scenario
from orchestrator.scenario.tenants import flows_of, own_rates, targets_of
from workers.model.assignment import Stage
from workers.model.canary import LEAST_TOKENS
from workers.model.session import Session, Step
from workers.model.start import JOINED, Start

Ints = NDArray[np.int64]
DEFAULT_DURATION_S = 30.0
_PEAK_S = 3
_LONGEST_GAP_S = 3600
_FRAMES_KEPT = 128  # the clients of a closed loop drift apart, and each needs its own
_MOST_TRIES = 64  # for a session that is under way
_AS_WRITTEN = Start()
NEVER_NS = 2**62


@dataclass(frozen=True)
class _Totals:
    """What the frames before this one have used."""

    arrivals: tuple[Reached, ...]  # in each stream
    requests: int
    positions: tuple[int, ...]  # in each dataset


@dataclass(frozen=True)
class Frame:
    due_ns: Ints  # all 0 in a closed loop
    dataset: Ints
    position: Ints
    first_index: Ints
    steps: Ints


class Plan:
    def __init__(
        self, scenario: Scenario, datasets: list[Dataset], start: Start = _AS_WRITTEN
    ) -> None:
        load = self.load = replace(scenario.load, warmup=scenario.load.warmup + start.warmup_s)
        self.start = start
        self.datasets = datasets = with_shares(scenario, datasets)
        self._seed, self._salt = scenario.seed, scenario.dataset.salt
        paced = load.rate is not None or any(stage.rate is not None for stage in load.stages)
        paced = _check_rates(scenario, paced=paced) or paced
        self.has_pauses = any(dataset.sessions.has_pauses for dataset in datasets)
        self.notes: list[str] = []
        self.trace_s = self._trace_times(paced=paced)
        self.closed_loop = not paced and self.trace_s is None
        self.cap = None if self.closed_loop else load.concurrency
        self._lengths = np.array([d.sessions.mean_steps + len(d.following) for d in datasets])
        level = load.rate or (0 if paced else load.concurrency or 1)
        shared = [] if self.trace_s is not None else schedule.stages_of(load, level, start.ramp_s)
        own = float(self._lengths @ [d.rate or 0 for d in datasets])
        # In requests, of all tenants.
        self.stages = (
            [structs.replace(s, first=s.first + own, last=s.last + own) for s in shared]
            if own
            else shared
        )

        self.duration_s, self.requests = self._length()
        self.stop_s = None if self.duration_s is None else load.warmup + self.duration_s
        self.replay: Replay | None = None
        if load.replay_key and self.trace_s is not None:
            until_s = (self.stop_s or math.inf) + start.cooldown_s
            self.replay = Replay(datasets[0], self.trace_s, load, self._seed, until_s)
            self.trace_s = self.replay.times_s
        uncounted = not self.closed_loop and not self.requests
        if uncounted and self.stages and self.peak * (self.duration_s or 0) > MOST_REQUESTS:
            limit = f"the limit of {MOST_REQUESTS:,} requests"
            raise InputError(f"the plan is past {limit}; lower load.rate or load.duration.")

        self._streams, self._weights = self._streams_of(shared)
        self.mean_steps = float(self._weights @ self._lengths)
        first = tuple((0, stream.first) for stream in self._streams)
        self._totals = [
            _Totals(first, (start.sessions + start.reserve) * start.indices, (0,) * len(datasets))
        ]
        self.frame = lru_cache(maxsize=_FRAMES_KEPT)(self._lay_out)
        share = load.cancel.fraction
        self._cancelled = by_position(self._seed, "cancel", lambda rng: rng.random(BLOCK) < share)
        self._canary = by_position(
            self._seed, "canary", lambda rng: rng.random(BLOCK) < load.canaries
        )
        served = 1 if scenario.serve.routed else scenario.serve.replicas
        # A client divides a session's endpoint by its own tenant's count, and takes the remainder.
        self._urls = math.lcm(*(len(keys.urls) or served for keys in targets_of(scenario).values()))
        self._first_url = by_position(self._seed, "url", any_numbers)
        from_files = any(dataset.sessions.rows for dataset in datasets)
        self._first_client = by_position(self._seed, "client", any_numbers) if from_files else None

    def _trace_times(self, *, paced: bool) -> Floats | None:
        """When each session begins, if the load is one trace on its own times."""
        load, first, times_s = self.load, self.datasets[0], None
        is_cap = load.speedup or load.replay_key  # with these, load.concurrency is no closed loop
        driven = paced or load.stages or (load.concurrency is not None and not is_cap)
        if not driven and len(self.datasets) == 1:
            if first.account and first.account.about_times:
                raise InputError(f"{shown_name(first.source)}: {first.account.about_times}")
            times_s = first.sessions.timestamps_s
        if load.replay_key:
            recorded_times(self.datasets, load.replay_key)
        if times_s is not None:
            return _shortened(times_s, load, self.has_pauses, self.notes)
        if load.speedup is not None and not self.has_pauses:
            raise InputError(
                "load.speedup is for replaying one trace on its own timestamps, with no load.rate, "
                "load.stages or dataset.mix."
            )
        return None

    def _length(self) -> tuple[float | None, int | None]:
        """In seconds and in requests. With neither given, a file is sent once."""
        load, sessions = self.load, self.datasets[0].sessions
        if load.length_s is not None or load.requests is not None or self.trace_s is not None:
            return load.length_s, load.requests
        if sessions.rows is not None and len(self.datasets) == 1:
            return None, round(sessions.rows * sessions.mean_steps)
        return DEFAULT_DURATION_S, None

    def _streams_of(self, shared: list[Stage]) -> tuple[list[Stream], Floats]:
        """Also each dataset's share of all sessions."""
        datasets, seed = self.datasets, self._seed
        streams = [
            own_stream(seed, each.name or "", which, len(datasets), each.rate)
            for which, each in enumerate(datasets)
            if each.rate
        ]
        rates, weights = np.array([(each.rate or 0, each.weight) for each in datasets], float).T
        if not weights.any():
            return streams, rates / rates.sum()
        weights = weights / weights.sum()
        gap = float(weights @ self._lengths)  # the load's rate counts requests
        first = gap * bool(self.start.sessions)  # a run that is under way opens with no arrival
        rest = Stream("", [] if self.closed_loop else shared, weights, gap, first)
        if streams:
            rates = rates + weights * max(stage.last for stage in shared) / gap
        return [rest, *streams], rates / rates.sum() if streams else weights

    @cached_property
    def peak(self) -> float:
        """The highest concurrency of a closed loop, or rate of an open one over a few seconds."""
        if self.trace_s is not None:
            times_s = self.trace_s / (self.load.speedup or 1)
            times_s = times_s[times_s < (self.stop_s or math.inf)]
            if not len(times_s):  # only sessions that are under way
                return 1 / _PEAK_S
            span_s = min(_PEAK_S, max(1.0, float(times_s[-1])))
            within = np.searchsorted(times_s, times_s + span_s) - np.arange(len(times_s))
            return float(within.max()) / span_s
        return max(max(stage.first, stage.last) for stage in self.stages)

    @property
    def slots(self) -> int | None:
        """The fixed number of slots, if there is one."""
        return self.cap or (int(self.peak) if self.closed_loop and not self.load.stages else None)

    def numbers(self, client: int, clients: int) -> Iterator[int]:
        """The sessions of one client: one of every N.

        If the slots do not divide evenly among the clients, sessions are dealt by slot. A client
        with more slots then gets more sessions, and the concurrency holds until the end.
        """
        width = self._round_size(clients)
        for round_ in count():
            first = self._first_client(round_) if self._first_client else 0
            places = sorted((first + slot) % width for slot in range(client, width, clients))
            yield from (round_ * width + place for place in places)

    def _round_size(self, clients: int) -> int:
        return self.slots if self.slots and self.slots % clients else clients

    def owners(self, numbers: Ints, clients: int) -> Ints:
        width = self._round_size(clients)
        if self._first_client and width > 1:
            numbers = numbers - np.fromiter(map(self._first_client, numbers // width), int)
        return numbers % width % clients

    def due_by(self, elapsed_s: float, block: int) -> tuple[int, int]:
        """How many sessions of an open loop are due by then, and the `block` for the next call."""
        while (due := int(np.searchsorted(self.frame(block).due_ns, elapsed_s * 1e9))) == BLOCK:
            block += 1
        return block * BLOCK + due, block

    def session(self, number: int) -> Session:
        frame, at = self.frame(number // BLOCK), number % BLOCK
        steps = self._steps(which := int(frame.dataset[at]), int(frame.position[at]))
        due_ns = None if self.closed_loop else int(frame.due_ns[at])
        first_index = int(frame.first_index[at])
        return self._finished(Session(number, first_index, due_ns, steps, which, length=len(steps)))

    def joined(self, place: int) -> Session:
        """One of the sessions that are under way at the start. It may have no step left.

        A session is as likely to be under way as it is long, and is at any age within its length.
        """
        if self.replay:
            return self._joined_from(self.replay, place)
        number, dice, start = JOINED + place, Random(f"{self._seed}/joined/{place}"), self.start
        rest_s, weights = self.load.think_time * self.closed_loop, self._weights.tolist()
        for position in range(JOINED + place * _MOST_TRIES, JOINED + (place + 1) * _MOST_TRIES):
            (which,) = dice.choices(range(len(weights)), weights)
            spans = timeline_s(steps := self._steps(which, position), start.unit_s)
            if (
                length_s := max(end_s for _, end_s in spans) + rest_s
            ) > dice.random() * start.longest_s:
                break
        age_s = length_s * dice.random()  # evenly spread ages would arrive evenly, and never queue
        # A chain has no context to rebuild, and the warm-up brings as many as would be under way.
        left, primers = (
            ([], []) if self.datasets[which].chain else resumed(steps, spans, age_s, number)
        )
        if self.closed_loop and not left:  # its slot begins another session when this one ends
            steps = left = self._steps(which, position)
            steps[0].pause_s += length_s - age_s
        first_index, due_ns = place * start.indices, None if self.closed_loop else 0
        shape = len(steps) - len(left), len(steps), primers
        del left[start.indices // 2 :], primers[start.indices // 2 :]
        return self._finished(Session(number, first_index, due_ns, left, which, 0, *shape))

    @cached_property
    def _under_way(self) -> list[int]:
        return self.replay.under_way(self.start.unit_s).tolist() if self.replay else []

    def _joined_from(self, replay: Replay, place: int) -> Session:
        """A trace's session that began before `load.skip`, at the age that it then had."""
        number, position = JOINED + place, self._under_way[place]
        steps, age_s = self._steps(0, position), replay.age_s(position)
        if len(steps) == 1 and steps[0].pause_s < age_s:  # a later row will send its context again
            left, primers = list[Step](), [primer_of(steps[0], age_s)]
        else:
            left, primers = resumed(steps, timeline_s(steps, self.start.unit_s), age_s, number)
        shape = len(steps) - len(left), len(steps), primers
        return self._finished(Session(number, place * self.start.indices, 0, left, 0, 0, *shape))

    def _steps(self, which: int, position: int) -> list[Step]:
        dataset, load = self.datasets[which], self.load
        steps = (self.replay.steps if self.replay else dataset.session)(position, self._salt)
        steps[0].parts += dataset.attachments.at(position)
        if dataset.chain:
            return self._chained(which, steps, position)
        for step in steps if len(steps) > 1 or steps[0].pause_s else ():
            recorded_s = min(
                step.pause_s / (load.speedup or 1),
                math.inf if load.max_pause is None else load.max_pause,
            )
            step.pause_s = recorded_s if step.pause_s or not step.after else load.think_time
        return steps

    def _chained(self, which: int, steps: list[Step], position: int) -> list[Step]:
        steps[0].dataset, steps[0].pause_s = which, 0
        for before, later in enumerate(self.datasets[which].following):
            (step,) = self.datasets[later].session(position, self._salt)
            step.parts += self.datasets[later].attachments.at(position)
            step.dataset, step.after, step.pause_s = later, (before,), 0
            steps.append(step)
        return steps

    def _finished(self, session: Session) -> Session:
        """With its canaries, its cancellations and its URL."""
        marked = self.load.cancel.fraction or self.load.canaries
        for index, step in enumerate(session.steps, session.first_index) if marked else ():
            may_ask = self.datasets[session.dataset].talks and not session.is_chain
            step.canary = may_ask and bool(self._canary(index))
            if step.canary and step.cap and step.cap < LEAST_TOKENS:  # too short for the code
                step.output_tokens = step.output_tokens or LEAST_TOKENS
            step.cancel = bool(self._cancelled(index)) and not step.canary
        if self._urls > 1:
            number = session.number
            session.endpoint = (number + self._first_url(number // self._urls)) % self._urls
        return session

    def reuse_notes(self, positions: list[int]) -> list[str]:
        if self.replay:  # its copies are new users
            return []
        positions = [*positions]
        for first, dataset in enumerate(self.datasets):
            for later in dataset.following:
                positions[later] = positions[first]
        notes = [d.reuse_note(used) for d, used in zip(self.datasets, positions, strict=True)]
        return [note for note in notes if note]

    def expected_positions(self, sessions: int) -> list[int]:
        return [round(sessions * weight) for weight in self._weights]

    def _lay_out(self, block: int) -> Frame:
        while len(self._totals) <= block:
            self.frame(len(self._totals) - 1)
        before = self._totals[block]
        due_s, dataset, arrivals = next_frame(self._streams, before.arrivals, self.load, self._seed)
        position, steps, positions = np.empty_like(dataset), np.empty_like(dataset), []
        for which, start in enumerate(before.positions):
            chosen = np.flatnonzero(dataset == which)
            position[chosen] = start + np.arange(len(chosen))
            steps[chosen] = (self.replay or self.datasets[which].sessions).step_counts(
                position[chosen]
            ) + len(self.datasets[which].following)
            positions.append(start + len(chosen))

        if self.trace_s is not None:
            times_s = self.trace_s[block * BLOCK :][:BLOCK] / (self.load.speedup or 1)
            due_s = np.pad(times_s, (0, BLOCK - len(times_s)), constant_values=np.inf)
        if len(self._totals) == block + 1:
            requests = before.requests + int(steps.sum())
            self._totals.append(_Totals(arrivals, requests, tuple(positions)))
        due_ns = np.minimum(due_s * 1e9, NEVER_NS).round().astype(np.int64)
        return Frame(due_ns, dataset, position, before.requests + steps.cumsum() - steps, steps)


def _check_rates(scenario: Scenario, *, paced: bool) -> bool:
    """Returns whether any tenant has a rate of its own."""
    rates, flows = own_rates(scenario), flows_of(scenario)
    for key in (key for key, each in flows.items() if rates and not (each.rate or paced)):
        raise InputError(
            f"{key} has no rate, though {next(iter(rates))} is set. Give it one, or set load.rate, "
            "which the tenants with none share."
        )
    return bool(rates)


def _shortened(
    times_s: NDArray[np.float64], load: Load, has_pauses: bool, notes: list[str]
) -> NDArray[np.float64]:
    """A trace's times, without its long gaps."""
    gaps_s = np.diff(times_s, prepend=0)
    if load.max_pause is not None:
        return np.minimum(gaps_s, load.max_pause * (load.speedup or 1)).cumsum()
    if not (has_pauses and (long := gaps_s > _LONGEST_GAP_S).any()):
        return times_s
    told = f"Left out {counted(long.sum(), 'gap')} of over an hour between the starts of sessions"
    notes.append(f"{told}; load.max_pause sets another limit.")
    return np.where(long, 0, gaps_s).cumsum()
