"""A run's records as its folder has them: in shards, and merged in requests.parquet.

A folder gets copied, synced, cut off and tidied up. So a record is known by its request index, and
taken from the first place where it is undamaged. requests.parquet replaces a lost shard.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.console import first_of, one_line, progress, waiting
from orchestrator.errors import StorageError
from orchestrator.findings import Finding
from orchestrator.store.folder import Folder
from orchestrator.store.indices import Indices, Seen
from orchestrator.store.manifest import REQUESTS, Manifest
from orchestrator.store.shards import read_columns
from orchestrator.store.tasks import (
    Found,
    Shard,
    Shards,
    Task,
    examined,
    of_run,
    task_of,
    without,
)
from orchestrator.store.upgrade import upgraded_records
from workers.model.record import SCHEMA

# The tasks follow from the folder alone, so that the figures do not depend on who reads it.
_USUAL_TASKS, _MOST_TASK_BYTES = 64, 32 << 20
_UNREADABLE = (OSError, KeyError, ValueError, pa.ArrowException)
_OF_CHUNKS = ["request_id", "request_index", "chunk_choice", "chunk_offset_ns"]
_PROBLEMS = {
    "shard_missing": "Missing from shards/",
    "shard_damaged": "Damaged or cut off, in shards/",
    "shard_copied": "Ignored, as copies of records that other shards hold",
    "shard_foreign": "Ignored, as they belong to another run",
}

T = TypeVar("T")
U = TypeVar("U")


def ahead(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Like `map`, on threads, and never more than a few items ahead."""
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class Sources:
    """Read it once: by `tables`, or by `shard_tasks` with `accept`, and then `other_tasks`."""

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.rows = 0
        self.merged_is_damaged = False
        self._folder, self._manifest = folder, manifest
        self._taken, self._in_shards = Seen(), Seen()
        self._rows_in_shards = 0
        self._spans: dict[str, tuple[int, int]] = {}  # the least and greatest index in each shard
        files = [e for e in (folder / "shards").entries() if e.is_file and e.extension == "arrow"]
        # macOS leaves a ._NAME beside each file that it copies.
        sizes = {e.base_name: e.size for e in files if not e.base_name.startswith("._")}
        listed = manifest.shards
        # A copy has a longer name than its original, and must be the one that is named.
        names = sorted(sizes, key=lambda name: (name not in listed, len(name), name))
        each = [Shard(name, sizes[name], listed.get(name)) for name in names]
        self._shards = Shards(folder / "shards", manifest.run_id, manifest.batch_checksums, each)
        self._problems = defaultdict(list, shard_missing=sorted(listed.keys() - sizes.keys()))

    @property
    def size(self) -> int:
        """About how many bytes there are to read."""
        with self._folder.errors("read"):
            merged = self._folder.filesystem.get_file_info(self._folder.file(REQUESTS))
        return max(self._shards.size, int(merged.size or 0))

    def tables(self) -> Iterator[pa.Table]:
        """The records, a piece at a time."""
        if self._shards.checked:
            yield from (table for table, _ in self._new_in_shards())
        yield from (table for table, _ in self._others())

    def shard_tasks(self) -> list[Task]:
        """Each takes its shards to hold no copies. `accept` must see what each found, in this order."""
        most_bytes = min(self._shards.size // _USUAL_TASKS, _MOST_TASK_BYTES)
        return list(map(task_of, self._shards.split(most_bytes))) if self._shards.checked else []

    def accept(self, task: Task, found: list[Found]) -> Task | None:
        """If the task read any record that was taken before, the task that replaces it."""
        assert task.shards is not None
        shards = self._noted(task.shards, found)
        return task_of(shards) if any(len(shard.skip.places) for shard in shards.each) else None

    def other_tasks(self) -> Iterator[Task]:
        """The driver reads these itself, since most of what they hold may have been taken already."""
        for table, reread in self._others():
            yield Task(table.nbytes, partial(_first_or_again, [table], reread))

    def again(self, first: int, last: int) -> Iterator[pa.Table]:
        """Once the tables have been read: the chunks' columns of the requests from `first` to `last`.

        Others may come with them, and a record may come twice.
        """
        checked, listed = self._shards.checked, self._manifest.shards
        for name, (least, greatest) in self._spans.items():
            if least <= last and greatest >= first:
                data = (self._folder / "shards").read(name)
                table = read_columns(data, _OF_CHUNKS, listed.get(name), checked=checked)
                yield of_run(table, self._manifest.run_id)
        if self.rows > self._rows_in_shards or not checked:
            yield from (table for table, _ in self._row_groups())

    def findings(self) -> list[Finding]:
        """Once the tables have been read."""
        found, absent = [], (self._manifest.records or 0) - self._rows_in_shards
        for code, title in _PROBLEMS.items():
            if names := self._problems[code]:
                found.append(Finding(code, f"{title}: {one_line(first_of(names, 5), 400)}."))
        if absent > 0 and not (self._problems["shard_missing"] or self._problems["shard_damaged"]):
            found.append(Finding("shard_missing", f"Missing from shards/: {absent:,} records."))
        if recovered := self.rows - self._rows_in_shards:
            message = f"{recovered:,} records that shards/ lacks were taken from {REQUESTS}."
            found.append(Finding("records_recovered", message))
        return found

    def _others(self) -> Iterator[tuple[pa.Table, Callable[[], pa.Table]]]:
        """Each with a way to read it again. Shards with no checksums give way to the merged file."""
        if self.rows != self._manifest.records:
            for group, (table, found) in enumerate(self._row_groups()):
                skip = self._take(found)
                if len(table := without(table, skip)):
                    yield table, partial(self._row_group_again, group, skip)
        if not self._shards.checked:
            for table, shards in self._new_in_shards():
                yield table, partial(_shards_again, shards)

    def _new_in_shards(self) -> Iterator[tuple[pa.Table, Shards]]:
        pieces = list(self._shards.split())
        for piece, read in zip(pieces, ahead(Shards.read, pieces, 1), strict=True):
            shards = self._noted(piece, [found for _, found in read])
            both = zip(read, shards.each, strict=True)
            table = pa.concat_tables(without(table, shard.skip) for (table, _), shard in both)
            if len(table):
                yield table, shards

    def _noted(self, shards: Shards, each: list[Found]) -> Shards:
        """The same shards, each with the records to skip in it."""
        noted = []
        for shard, found in zip(shards.each, each, strict=True):
            copies = self._in_shards.add(found.indices).size
            self._rows_in_shards += found.rows - copies
            if found.rows > copies:
                self._spans[shard.name] = found.span
            if found.has_foreign:
                self._problems["shard_foreign"].append(shard.name)
            elif not found.is_whole:
                self._problems["shard_damaged"].append(shard.name)
            elif copies or found.has_repeats:
                self._problems["shard_copied"].append(shard.name)
            noted.append(shard._replace(skip=self._take(found)))
        return replace(shards, each=noted)

    def _take(self, found: Found) -> Indices:
        """Returns those that were taken before."""
        skip = self._taken.add(found.indices)
        self.rows += found.rows - skip.size
        return skip

    @contextmanager
    def _merged(self) -> Iterator[pq.ParquetFile]:
        with self._folder.filesystem.open_input_file(self._folder.file(REQUESTS)) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)

    def _row_groups(self) -> Iterator[tuple[pa.Table, Found]]:
        if not self._folder.has(REQUESTS):
            return
        try:
            with self._merged() as merged:
                for group in range(merged.num_row_groups):
                    table, found = self._row_group(merged, group)
                    self.merged_is_damaged |= found.has_foreign
                    yield table, found
        except _UNREADABLE:
            self.merged_is_damaged = True

    def _row_group(self, merged: pq.ParquetFile, group: int) -> tuple[pa.Table, Found]:
        table = upgraded_records(merged.read_row_group(group))
        table.validate(full=True)
        return examined(table, self._manifest.run_id)

    def _row_group_again(self, group: int, skip: Indices) -> pa.Table:
        try:
            with self._merged() as merged:
                return without(self._row_group(merged, group)[0], skip)
        except _UNREADABLE:
            raise StorageError(f"{REQUESTS} in {self._folder} changed while it was read.") from None


def _shards_again(shards: Shards) -> pa.Table:
    return pa.concat_tables(table for table, _ in shards.read())


def _first_or_again(first: list[pa.Table], reread: Callable[[], pa.Table]) -> pa.Table:
    return first.pop() if first else reread()


@waiting(f"Writing {REQUESTS}")
def write_requests(folder: Folder, manifest: Manifest) -> None:
    texts = [field.name for field in SCHEMA if pa.types.is_string(field.type)]
    options = {"compression": "zstd", "use_dictionary": texts, "write_page_checksum": True}
    schema = SCHEMA.with_metadata({"predicted": "true"}) if manifest.predicted else SCHEMA
    with folder.writer(REQUESTS) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for table in (sources := Sources(folder, manifest)).tables():
            writer.write_table(table.sort_by("request_index"))
            progress(records_so_far(sources.rows, manifest.records))


def records_so_far(done: int, total: int | None) -> str:
    return f"{done:,} of {total:,} records" if total and done <= total else f"{done:,} records"


def read_requests(
    folder: Folder, columns: list[str] | None = None, name: str = REQUESTS
) -> pa.Table:
    with folder.errors("read"), folder.filesystem.open_input_file(folder.file(name)) as file:
        try:
            table = pq.read_table(file, columns=columns, page_checksum_verification=True)
        except (OSError, pa.ArrowException):
            raise StorageError(
                f"{REQUESTS} in {folder} is damaged; `tokenstorm report` rebuilds it from the shards."
            ) from None
    return table.sort_by("request_index")
