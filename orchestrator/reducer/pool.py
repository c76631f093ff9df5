"""The workers of one reduction: which to start, how to call them, and what to do when one is lost.

A lost worker's task goes to another. If none is left, the driver is the worker, as on a laptop.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, cast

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
_TASKS_A_WORKER = 2  # at once, so that one is read while the other is digested
_THREADS = min(4, cores())  # of the worker in the driver's own process


@dataclass(eq=False)
class Member:
    """A worker, as the driver knows it."""

    callee: Callee
    node: str = ""  # empty for the driver itself
    sees_folder: bool = True


class Attempt(NamedTuple):
    """One worker's try at digesting a task."""

    number: int
    task: Task
    member: Member
    from_driver: bool  # the worker was given the driver's copy of the records
    pending: Future[Any]


class Pool:
    def __init__(
        self, members: Sequence[Member] = (), store: Callable[[bytes], Any] = bytes
    ) -> None:
        self.members, self._store = list(members), store
        self.local: Worker | None = None  # if there is one, it is the only member
        self._ensure_a_member()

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
        how = (
            why
            if isinstance(why, Lost)
            else f"failed ({one_line(str(getattr(why, 'cause', why)))})"
        )
        then = f"the other {len(self.members):,}" if self.members else "this machine"
        say(f"A reducer on {member.node} {how}; its work goes to {then}.")
        self._ensure_a_member()

    def digested(
        self, tasks: Iterable[tuple[int, Task]], setting: Setting, most_chunks: int = 0
    ) -> Iterator[tuple[Attempt, Digested]]:
        """Each numbered task's result, in their order. The members take turns at them."""

        def start(number: int, task: Task, from_driver: bool = False) -> Attempt:
            member = self.members[number % len(self.members)]
            from_driver |= task.shards is None or not member.sees_folder
            contents = task.fetch() if from_driver else task.shards
            kept = 0 if member.node else most_chunks  # chunk times are too large to send back
            pending = member.callee.call("digest", number, contents, setting, kept)
            return Attempt(number, task, member, from_driver, pending)

        def finish(attempt: Attempt) -> tuple[Attempt, Digested]:
            while (result := self._result(attempt)) is None:
                attempt = start(attempt.number, attempt.task, attempt.member in self.members)
            return attempt, result

        running = deque[Attempt]()
        for number, task in tasks:
            running.append(start(number, task))
            while self._is_full(running):
                yield finish(running.popleft())
        yield from map(finish, running)

    def _is_full(self, running: deque[Attempt]) -> bool:
        if self.local:
            return len(running) > _THREADS
        sent_bytes = sum(each.task.size for each in running if each.from_driver)
        return len(running) >= _TASKS_A_WORKER * len(self.members) or sent_bytes > _MOST_SENT_BYTES

    def _result(self, attempt: Attempt) -> Digested | None:
        """None if the task must run again: on another worker, or else from the driver's copy.

        Another node's view of the folder may be stale, so only the driver's copy can show damage.
        """
        member = attempt.member
        if not member.node:
            return cast(Digested, attempt.pending.result())
        try:
            result: Digested = answer(attempt.pending, PATIENCE_S)
        except (Lost, StorageError) as error:
            if attempt.from_driver or isinstance(error, Lost):
                self.drop(member, error)
            member.sees_folder = False
            return None
        return result if attempt.from_driver or all(f.is_whole for f in result.found) else None

    def _ensure_a_member(self) -> None:
        if not self.members:
            self.local = Worker()
            self.members = [Member(InProcess(self.local, _THREADS))]


@contextmanager
def pool_for(folder: Folder) -> Iterator[Pool]:
    """Workers on the cluster that we are on, if the run is large. This never starts a Ray."""
    size = Sources(folder, manifest := read_manifest(folder)).size
    if size < LEAST_BYTES or not (has_cluster() or in_job()):
        yield Pool()
        return
    most = max(WORKERS_A_NODE, size // _BYTES_A_WORKER)
    with connected(), ExitStack() as stack:
        yield Pool(_started(folder, most, manifest.scenario.cluster.labels, stack), stored)


def _started(folder: Folder, most: int, labels: dict[str, str], stack: ExitStack) -> list[Member]:
    """Those that answer in time. Closing the stack ends them all."""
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
    nodes, blind = {m.node for m in members}, {m.node for m in members if not m.sees_folder}
    told = f"Reducing on {counted(len(nodes), 'node')}, with {counted(len(members), 'worker')}."
    if blind:
        told += f" The driver sends the shards to {len(blind)}, which cannot read the run folder."
    return told
