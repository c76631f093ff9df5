"""Checks a node's answers on their way to the shards, or a fair sample of them if it cannot keep up.

While more waits than can be checked in a few seconds, each tenant's answers are taken in groups, and
the first of a group stands for the rest. A group's size follows from the backlog and from chance, and
never from what is in an answer. So the sample has no bias, and covers a peak as it does a lull.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from random import Random
from time import monotonic
from typing import Any

from msgspec import Struct, msgpack

from orchestrator.errors import InputError
from orchestrator.plan.datasets import Dataset
from workers.checks.examine import Checked, Examiner, Rules
from workers.checks.process import CannotCheck, ExaminerProcess
from workers.client.recorder import Batch
from workers.model.record import decode, encode, with_columns
from workers.model.said import BAD_OUTCOMES, Said

_BACKLOG_S, _BACKLOG_BYTES = 5, 32 << 20
_MEMORY = 50  # checks, over which their time is averaged
_COLUMNS = ("check", "check_reason", "sample_check", "sample_weight")
_decode = msgpack.Decoder(Said).decode


class CheckError(InputError):
    """A node cannot load the user's function."""


class _Group(Struct):
    left: int = 0
    outcome: str | None = None


class Checking:
    """With `sampling`, it has a thread and a process. Without, it checks at once and all."""

    def __init__(self, rules: list[Rules], datasets: list[Dataset], *, sampling: bool) -> None:
        self.bad = 0  # measured answers, with those that a sampled one stands for
        self._datasets, self._groups, self._dice = (
            datasets,
            defaultdict[int, _Group](_Group),
            Random(0),
        )
        self._process = ExaminerProcess(rules) if sampling else None
        self._examine: Callable[[int, bytes, bytes | None], Checked | None] = (
            self._process or Examiner(rules)
        )
        self._waiting, self._done = deque[Batch](), deque[Batch]()
        self._added = self._taken = self._added_bytes = self._taken_bytes = 0  # of answers
        self._each_s, self._timed, self._least_size = 0.0, 0, 1.0
        self._closing = self._given_up = False
        self._error: BaseException | None = None
        self._wake, self._thread = (
            threading.Event(),
            threading.Thread(target=self._work, daemon=True),
        )
        if self._process and any(each.function for each in rules):
            try:
                self._process.start()  # so that this shows before the load
            except CannotCheck as error:
                raise CheckError(
                    f"dataset.check cannot be loaded in a process of its own: {error}"
                ) from None

    def passed_on(self, batches: list[Batch]) -> list[Batch]:
        """Takes these, and returns those that are ready to be written."""
        ready = [batch for batch in batches if not batch.unchecked]
        for batch in (batch for batch in batches if batch.unchecked):
            self._added += len(batch.unchecked)
            self._added_bytes += sum(len(said) for _, said in batch.unchecked.values())
            self._waiting.append(batch)
        if self._process is None:
            self._check_all()
        elif self._waiting:
            if self._thread.ident is None:
                self._thread.start()
            self._wake.set()
        if self._error is not None:
            raise self._error
        return ready + [self._done.popleft() for _ in range(len(self._done))]

    def close(self, most_s: float | None = None) -> list[Batch]:
        """The last batches. After `most_s`, the rest go as the latest checked ones went."""
        self._closing = True
        self._wake.set()
        if self._process is not None:
            if self._thread.ident is not None:
                self._thread.join(most_s)
                self._given_up = True
                self._process.kill()
                self._thread.join()
            self._process.close()
        return self.passed_on([])

    def _work(self) -> None:
        try:
            while self._wake.wait():
                self._wake.clear()
                closing = self._closing
                self._check_all()
                if closing:
                    return
        except BaseException as error:
            self._error = error

    def _check_all(self) -> None:
        while self._waiting:
            batch = self._waiting.popleft()
            table = decode([batch.message])
            columns: dict[str, list[Any]] = table.select(_COLUMNS).to_pydict()
            warmups = table["warmup"].to_pylist()
            for row, (dataset, said) in batch.unchecked.items():
                cells = self._cells(dataset, said)
                self._taken, self._taken_bytes = self._taken + 1, self._taken_bytes + len(said)
                for name, cell in zip(_COLUMNS, cells, strict=True):
                    columns[name][row] = cell
                self.bad += (cells[2] or cells[0]) in BAD_OUTCOMES and not warmups[row]
            self._done.append(
                Batch(encode(with_columns(table, columns)), batch.rows, batch.uncounted)
            )

    def _cells(
        self, dataset: int, said: bytes
    ) -> tuple[str | None, str | None, str | None, int | None]:
        group = self._groups[dataset]
        if not (group.left or self._given_up):
            size, found = self._group_size(), self._timed_check(dataset, said)
            if found is None:  # it asks for nothing that can be checked, so it stands for no other
                return None, None, None, None
            if not self._given_up:  # or else its check was ended, which says nothing of it
                group.left, group.outcome = size - 1, found.outcome
                return found.outcome, found.reason, None, size if size > 1 else None
        group.left = max(0, group.left - 1)
        return "unchecked", None, group.outcome, None

    def _group_size(self) -> int:
        if self._process is None:
            return 1
        late = (self._added - self._taken) * self._each_s / _BACKLOG_S
        full = 4 ** ((self._added_bytes - self._taken_bytes) / _BACKLOG_BYTES - 1)
        size = max(self._least_size, late, min(full, 1e6))
        if self._closing:  # the backlog only shrinks now, and would take ever longer to end
            self._least_size = size
        # Groups of one size could fall in step with a pattern in the rows.
        return 1 if size <= 1 else math.ceil(size * self._dice.uniform(0.6, 1.4))

    def _timed_check(self, dataset: int, said: bytes) -> Checked | None:
        row = None
        if self._datasets[dataset].source.check and (source := _decode(said).source):
            originals = self._datasets[source[0]].sessions.originals
            row = originals.pickled(source[1]) if originals else None
        if self._process is not None:
            self._process.start()
        began_s = monotonic()
        found = self._examine(dataset, said, row)
        self._timed += 1
        # It starts from 0, so that one slow first check does not begin a sample.
        self._each_s += (monotonic() - began_s - self._each_s) / min(self._timed + 3, _MEMORY)
        return found
