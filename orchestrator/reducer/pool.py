"""The workers of one reduction: which to start, how to call them, and what to do when one is lost.

A lost worker's task goes to another. If none is left, the driver is the worker, as on a laptop.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from orchestrator.cluster.actors import Callee, InProcess, Lost, answer, stored
from orchestrator.cluster.connect import connected, has_cluster, in_job
from orchestrator.cluster.placement import start_on_spare_cpus
from orchestrator.columns.digest import Setting
from orchestrator.console import counted, one_line, say, waiting
from orchestrator.errors import StorageError
from orchestrator.reducer.worker import PATIENCE_S, Digested, Worker
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, read_manifest
from orchestrator.store.sources import Sources
from orchestrator.store.tasks import Task
from workers.client.tuning import cores

LEAST_BYTES = 256 << 20  # a smaller run is done before workers would have started
WORKERS_A_NODE = 8
_BYTES_A_WORKER = 32 << 20
_MOST_SENT_BYTES = 1 << 30  # that are on their way to nodes that cannot read the folder
_LARGE_BYTES = 64 << 10
_START_S = 60


@dataclass(eq=False)
class Member:
    callee: Callee
    node: str = ""  # empty for the driver itself
    sees_folder: bool = True


@dataclass(eq=False)
class _Attempt:
    number: int
    task: Task
    by_driver: bool = False  # it must be given the driver's copy
    member: Member | None = None
    pending: Future[Any] = field(default_factory=Future)
    deadline_s: float = math.inf
    result: Digested | None = None


class Pool:
    def __init__(
        self, members: Sequence[Member] = (), store: Callable[[bytes], Any] = bytes
    ) -> None:
        self.members, self._store = list(members), store
        self.local: Worker | None = None  # if there is one, it is the only member
        self._stand_in()

    def shared(self, argument: bytes) -> Any:
        """A large argument of several calls is copied to each node only once."""
        return argument if self.local or len(argument) < _LARGE_BYTES else self._store(argument)

    def each(self, method: str, arguments: dict[Member, tuple[Any, ...]]) -> list[Any]:
        """Call those members at once. Raises `Lost`, when all have answered or been dropped."""
        if self.local is not None:
            return [getattr(self.local, method)(*own) for own in arguments.values()]
        calls = {member: member.callee.call(method, *own) for member, own in arguments.items()}
        deadline_s, results = monotonic() + PATIENCE_S, []
        for member, pending in calls.items():
            try:
                results.append(answer(pending, max(1, math.ceil(deadline_s - monotonic()))))
            except (Lost, StorageError) as error:
                self.drop(member, error)
        if len(results) < len(calls):
            raise Lost
        return results

    def drop(self, member: Member, why: Exception) -> None:
        if member not in self.members:
            return
        self.members.remove(member)
        member.callee.kill()
        how = f"failed ({one_line(str(getattr(why, 'cause', why)))})"
        then = f"the other {len(self.members):,}" if self.members else "this machine"
        say(
            f"A reducer on {member.node} {why if isinstance(why, Lost) else how}; "
            f"its work goes to {then}."
        )
        self._stand_in()

    def digested(
        self, tasks: Iterable[tuple[int, Task]], setting: Setting, most_chunks: int = 0
    ) -> Iterator[tuple[int, Task, Member, Digested]]:
        """Each task's result, in their order. Chunk times are returned only within this process."""
        waiting_tasks, attempts = iter(tasks), deque[_Attempt]()
        while True:
            slots = self.members * (
                1 if self.local is None else 2
            )  # here, one reads while one digests
            while _has_room(attempts, len(slots)) and (task := next(waiting_tasks, None)):
                attempts.append(_Attempt(*task))
            if not attempts:
                return
            self._hand_out(attempts, slots, setting, most_chunks)
            running = [each for each in attempts if each.member and each.result is None]
            wait([each.pending for each in running], 1, FIRST_COMPLETED)
            for each in running:
                if each.pending.done() or monotonic() > each.deadline_s:
                    self._settle(each)
            while attempts and (first := attempts[0]).member and first.result is not None:
                attempts.popleft()
                yield first.number, first.task, first.member, first.result

    def _hand_out(
        self, attempts: deque[_Attempt], free: list[Member], setting: Setting, most_chunks: int
    ) -> None:
        running = [each for each in attempts if each.member and each.result is None]
        for each in running:
            if each.member in free:
                free.remove(each.member)
        sent_bytes = sum(each.task.size for each in running if each.by_driver)
        for each, member in zip([a for a in attempts if a.member is None], free, strict=False):
            each.by_driver |= each.task.shards is None or not member.sees_folder
            if each.by_driver and sent_bytes > _MOST_SENT_BYTES:
                return
            sent_bytes += each.task.size * each.by_driver
            contents = each.task.fetch() if each.by_driver else each.task.shards
            kept = 0 if member.node else most_chunks
            each.pending = member.callee.call("digest", each.number, contents, setting, kept)
            each.member, each.deadline_s = (
                member,
                monotonic() + PATIENCE_S if member.node else math.inf,
            )

    def _settle(self, attempt: _Attempt) -> None:
        """Another node's view of the folder may be stale, so only the driver's can show damage."""
        member, attempt.member = attempt.member, None
        assert member is not None
        try:
            if not attempt.pending.done():
                raise Lost(f"did not answer for {PATIENCE_S} s")
            result: Digested = answer(attempt.pending, 0)
        except Lost as error:
            self.drop(member, error)
        except StorageError as error:
            if not member.node:
                raise
            if attempt.by_driver:
                self.drop(member, error)
            attempt.by_driver, member.sees_folder = True, False
        else:
            if attempt.by_driver or not member.node or all(each.is_whole for each in result.found):
                attempt.member, attempt.result = member, result
            else:
                attempt.by_driver = True

    def _stand_in(self) -> None:
        if not self.members:
            self.local = Worker(min(4, cores()))
            self.members = [Member(InProcess(self.local, threads=2))]


def _has_room(attempts: deque[_Attempt], slots: int) -> bool:
    """A task with no shards is a table in the driver's memory."""
    if not attempts or attempts[-1].task.shards is not None:
        return len(attempts) < 2 * slots
    return len(attempts) <= slots and sum(each.task.size for each in attempts) < _MOST_SENT_BYTES


@contextmanager
def pool_for(folder: Folder) -> Iterator[Pool]:
    """Workers on the cluster that we are on, if the run is large. This never starts a Ray."""
    with ExitStack() as stack:
        members = _started(folder, stack) if has_cluster() or in_job() else []
        yield Pool(members, stored)


def _started(folder: Folder, stack: ExitStack) -> list[Member]:
    size = Sources(folder, manifest := read_manifest(folder)).size
    if size < LEAST_BYTES or (manifest.predicted and not has_cluster()):
        return []
    stack.enter_context(connected())
    most, labels = max(WORKERS_A_NODE, size // _BYTES_A_WORKER), manifest.scenario.cluster.labels
    # A worker that joins a section must still answer its peers, so it has several threads.
    started = start_on_spare_cpus(Worker, most, WORKERS_A_NODE, labels, max_concurrency=4)
    for _, actor in started:
        stack.callback(actor.kill)
    checksum, members = zlib.crc32(folder.read(MANIFEST)), []
    with waiting(f"Starting {counted(len(started), 'reducer')}"):
        asked = [actor.call("sees", folder, checksum) for _, actor in started]
        wait(asked, _START_S)
    for (node, actor), pending in zip(started, asked, strict=True):
        with suppress(Lost):
            members.append(Member(actor, node, answer(pending, 0)))
    say(_described(members, len(started)))
    return members


def _described(members: list[Member], wanted: int) -> str:
    if not members:
        why = "No reducer started on the cluster" if wanted else "The cluster has no spare CPU"
        return f"{why}, so this machine works out the results."
    nodes, blind = ({m.node for m in members if every or not m.sees_folder} for every in (1, 0))
    told = f"Reducing on {counted(len(nodes), 'node')}, with {counted(len(members), 'worker')}."
    if blind:
        told += f" The driver sends the shards to {len(blind)}, which cannot read the run folder."
    return told
