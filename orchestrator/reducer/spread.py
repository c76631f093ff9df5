"""A run's records, spread over a pool's workers, and the driver's note of what is where.

Tasks are digested wherever there is room. Their pieces are then joined into sections, and from then
on the driver only sends functions and merges their results, always in the order of the sections.
Tasks and sections follow from the folder alone, so no figure depends on the workers.

What a lost worker held is made again on the others: the tasks that reach into its sections are
digested once more, the sections are joined, and whatever was derived from them is derived again.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import Any

import numpy as np

from orchestrator.cluster.actors import Lost, packed
from orchestrator.columns.chunks import ChunkTimes
from orchestrator.columns.digest import Digest, Setting
from orchestrator.columns.held import Given, Held, T, U, V
from orchestrator.columns.pieces import Section, section_edges_ns
from orchestrator.columns.rows import Labels
from orchestrator.columns.sections import Sections
from orchestrator.columns.spool import Spool
from orchestrator.console import progress
from orchestrator.errors import StorageError
from orchestrator.reducer.pool import Member, Pool
from orchestrator.reducer.worker import SECTIONS
from orchestrator.store.sources import records_so_far
from orchestrator.store.tasks import Found, Task

MOST_KEPT_CHUNKS = 1 << 22
# Of sections. Each further one costs the driver a call in each of hundreds of passes.
MOST_HOLDERS = 32


@dataclass
class _Done:
    """A task that has been digested."""

    task: Task
    records: int
    member: Member | None  # that has its pieces
    first_ns: float
    last_ns: float


class Spread:
    def __init__(self, pool: Pool, setting: Setting, expected: int | None = None) -> None:
        self.records, self.digest = 0, Digest()
        self.chunk_times: list[ChunkTimes] = []  # of all the records, or of none
        self._pool, self._setting, self._expected = pool, setting, expected
        self._done: dict[int, _Done] = {}
        self._numbers, self._chunks, self._marks_ns = count(1), 0, [np.zeros(0)]
        self._edges_ns: list[float] = []
        self._holders: list[Member | None] = []
        self._derived = weakref.WeakValueDictionary[int, _Remote[Any]]()
        self._unused: list[int] = []  # keys that the holders can forget

    def read(
        self,
        tasks: Iterable[Task],
        accept: Callable[[Task, list[Found]], Task | None] | None = None,
    ) -> None:
        """`accept` may replace a task, once it has seen what that found."""
        numbered, replacements = zip(self._numbers, tasks, strict=False), []
        blank = self._setting._replace(labels=Labels())  # ours grow meanwhile, and may be many
        for attempt, own in self._pool.digested(numbered, blank, MOST_KEPT_CHUNKS):
            number, task, member = attempt.number, attempt.task, attempt.member
            if accept and (other := accept(task, own.found)):
                replacements.append(other)
                continue
            self._done[number] = _Done(task, own.records, member, own.first_ns, own.last_ns)
            self.records, self.digest = self.records + own.records, self.digest.plus(own.digest)
            self._marks_ns.append(own.marks_ns.copy())
            for name, texts in own.labels.codes.items():
                self._setting.labels.add(name, texts)
            self._chunks += MOST_KEPT_CHUNKS if member.node else own.chunks
            self.chunk_times += own.chunk_times
            if self._chunks >= MOST_KEPT_CHUNKS:
                self.chunk_times = []
            progress(f"read {records_so_far(self.records, self._expected)}")
        if replacements:
            self.read(replacements)

    def sections(self) -> tuple[Sections, Sections, Sections]:
        """Of the requests, the choices and the changes, once all tasks are read."""
        self._edges_ns = section_edges_ns(np.concatenate(self._marks_ns)).tolist()
        self._holders = [None] * (len(self._edges_ns) - 1)
        self._restore()
        local = self._pool.local
        held: Held[Section] = local.held[SECTIONS] if local else _Remote(self, SECTIONS)
        progress("computing the figures")

        def of(table: str) -> Sections:
            return Sections(held, len(self._holders), table, self._setting)

        return of("requests"), of("choices"), of("changes")

    def apply(self, key: int, work: bytes, given: Given, into: int | None = None) -> list[Any]:
        """`Worker.apply`, at each holder of those sections. Returns their sections and results."""
        while True:
            with suppress(Lost):
                return self._apply(self._holders, key, work, given, into)
            self._restore()
            progress("computing the figures")

    def derive(self, source: "_Remote[Any]", work: bytes, given: Given) -> tuple[Any, list[Any]]:
        results = self.apply(source.key, work, given, key := next(self._numbers))
        made = self._derived[key] = _Remote(self, key, (source, work, given))
        weakref.finalize(made, self._unused.append, key)
        return made, results

    def _apply(
        self, holders: list[Member | None], key: int, work: bytes, given: Given, into: int | None
    ) -> list[Any]:
        shares = defaultdict[Any, dict[int, Any]](dict)
        for section, own in given.items():
            shares[holders[section]][section] = own
        shares.pop(None, None)
        if not shares.keys() <= set(self._pool.members):
            raise Lost
        # Keys are forgotten only in a call that every holder gets.
        unused = self._unused[:] if shares.keys() == set(self._holders) else []
        shared = self._pool.shared(work)
        calls = {member: (key, shared, own, into, unused) for member, own in shares.items()}
        results = self._pool.each("apply", calls)
        del self._unused[: len(unused)]
        return list(zip(shares.values(), results, strict=True))

    def _restore(self) -> None:
        """Until every section has a living holder. Each failure leaves one worker fewer."""
        pool = self._pool
        while missing := [n for n, each in enumerate(self._holders) if each not in pool.members]:
            with suppress(Lost):
                self._join(missing)
                for done in self._done.values():
                    done.member = None
                pool.each("drop_pieces", dict.fromkeys(pool.members, ()))

    def _join(self, missing: list[int]) -> None:
        """Make those sections, and again whatever was derived from them."""
        sources = self._sources(missing)
        members = list(self._pool.members)
        holders = members[: min(MOST_HOLDERS, len(missing))]
        peers = {number: each.callee for number, each in enumerate(members) if each.node}
        greetings = {each: (self._setting, peers if each in holders else {}) for each in members}
        self._pool.each("meet", greetings)

        # Neighbouring sections go together, so that few tasks and passes concern any one holder.
        shares = [share.tolist() for share in np.array_split(missing, len(holders))]
        placed: list[Member | None] = [None] * len(self._holders)
        numbers = {member: number for number, member in enumerate(members)}
        for turn, sections in enumerate(zip_longest(*shares)):
            progress(f"sorted {turn * len(holders):,} of {len(missing):,} sections")
            calls = {}
            for holder, section in zip(holders, sections, strict=True):
                if section is not None:
                    tasks = defaultdict[int, list[int]](list)
                    for task in sources[section]:
                        tasks[numbers[self._done[task].member]].append(task)  # type: ignore[index]
                    span = tuple(self._edges_ns[section : section + 2])
                    calls[holder] = section, span, tasks.pop(numbers[holder], []), dict(tasks)
                    placed[section] = holder
            if lost := set(self._pool.each("join", calls)) - {None}:
                for peer in lost:
                    self._pool.drop(members[peer], Lost("did not answer another"))
                raise Lost
        for key, each in sorted(self._derived.items()):
            source, work, given = each.recipe
            self._apply(placed, source.key, work, given, key)
        for section in missing:
            self._holders[section] = placed[section]

    def _sources(self, sections: list[int]) -> dict[int, list[int]]:
        """The tasks that reach into each section. Any whose pieces are gone are digested again."""
        done, edges_ns = self._done, self._edges_ns
        numbers = np.array(list(done), np.int64)
        first_ns = np.array([each.first_ns for each in done.values()])
        last_ns = np.array([each.last_ns for each in done.values()])
        sources = {
            n: numbers[(first_ns < edges_ns[n + 1]) & (last_ns >= edges_ns[n])].tolist()
            for n in sections
        }
        needed = sorted(set().union(*sources.values()))
        pool = self._pool
        while gone := [(n, done[n].task) for n in needed if done[n].member not in pool.members]:
            progress(f"reading {len(gone):,} of {len(done):,} parts again")
            for attempt, own in pool.digested(gone, self._setting):
                if own.records != done[attempt.number].records:
                    raise StorageError("the records changed while they were read. Try again.")
                done[attempt.number].member = attempt.member
        return sources


class _Remote(Held[T]):
    """Values that the workers hold under one key."""

    def __init__(self, spread: Spread, key: int, recipe: Any = None) -> None:
        super().__init__({})
        self._spread, self.key = spread, key
        self.recipe: tuple[_Remote[Any], bytes, Given] = recipe  # by which it was derived

    def map(self, work: Callable[[T, Any], U], given: Given) -> list[U]:
        return _in_order(self._spread.apply(self.key, packed(("map", work)), given), given)

    def combined(
        self, work: Callable[[T, Any], U], given: Given, combine: Callable[[Iterable[U]], U]
    ) -> U:
        results = self._spread.apply(self.key, packed(("combined", work, combine)), given)
        return combine(result for _, result in results)

    def derived(
        self, work: Callable[[T, Any, Spool], tuple[V, U]], given: Given
    ) -> tuple[Held[V], list[U]]:
        made, results = self._spread.derive(self, packed(("derived", work)), given)
        return made, _in_order(results, given)


def _in_order(results: list[tuple[Given, list[U]]], given: Given) -> list[U]:
    found = {n: each for share, own in results for n, each in zip(share, own, strict=True)}
    return [found[section] for section in given]
