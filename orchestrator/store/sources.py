"""A run's records as its folder has them: in shards, and merged in requests.parquet.

A folder gets copied, synced, cut off and tidied up. So a record is known by its request index, and
taken from the first place where it is undamaged. requests.parquet replaces a lost shard.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from orchestrator.console import first_of, one_line, waiting
from orchestrator.errors import StorageError
from orchestrator.findings import Finding
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import REQUESTS, Manifest
from orchestrator.store.shards import read_columns, read_shard
from orchestrator.store.upgrade import upgraded_records
from workers.client.tuning import cores
from workers.model.record import SCHEMA

PIECE_BYTES = 8 << 20  # about 2 million token times
THREADS = min(4, cores())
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


class _Seen:
    """A set of request indices, at a bit each."""

    def __init__(self) -> None:
        self._bits = np.zeros(0, np.uint8)

    def add(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Returns which of them are new."""
        places, bits = indices >> 3, (1 << (indices & 7)).astype(np.uint8)
        if (size := int(places.max(initial=0)) + 1) > len(self._bits):
            self._bits = np.append(self._bits, np.zeros(size, np.uint8))
        new = np.zeros(len(indices), bool)
        new[np.unique(indices, return_index=True)[1]] = True
        new &= self._bits[places] & bits == 0
        np.bitwise_or.at(self._bits, places, bits)
        return new


class Sources:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self.rows = 0
        self.merged_is_damaged = False
        self._folder, self._manifest = folder, manifest
        self._taken, self._in_shards = _Seen(), _Seen()
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._rows_in_shards = 0
        self._indices: dict[str, tuple[int, int]] = {}  # the least and greatest in each shard
        shards = [e for e in (folder / "shards").entries() if e.is_file and e.extension == "arrow"]
        # macOS leaves a ._NAME beside each file that it copies.
        self._sizes = {e.base_name: e.size for e in shards if not e.base_name.startswith("._")}

    def tables(self) -> Iterator[pa.Table]:
        """The records, a piece at a time. Shards with no checksums give way to the merged file."""
        checked = self._manifest.batch_checksums
        for source in (self._shards, self._merged) if checked else (self._merged, self._shards):
            for table in source():
                table = _only(table, self._taken.add(table["request_index"].to_numpy()))
                self.rows += len(table)
                if len(table):
                    yield table

    def again(self, first: int, last: int) -> Iterator[pa.Table]:
        """Once the tables have been read: the chunks' columns of the requests from `first` to `last`.

        Others may come with them, and a record may come twice.
        """
        checked, listed = self._manifest.batch_checksums, self._manifest.shards
        for name, (least, greatest) in self._indices.items():
            if least <= last and greatest >= first:
                data = (self._folder / "shards").read(name)
                yield self._of_this_run(
                    read_columns(data, _OF_CHUNKS, listed.get(name), checked=checked)
                )
        if self.rows > self._rows_in_shards or not checked:
            yield from self._read_merged()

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

    def _shards(self) -> Iterator[pa.Table]:
        listed = self._manifest.shards
        self._problems["shard_missing"] = sorted(listed.keys() - self._sizes.keys())
        pieces: list[list[str]] = [[]]
        size = 0
        # A copy has a longer name than its original, and must be the one that is named.
        for name in sorted(self._sizes, key=lambda name: (name not in listed, len(name), name)):
            if size and size + self._sizes[name] > PIECE_BYTES:
                pieces.append([])
                size = 0
            pieces[-1].append(name)
            size += self._sizes[name]
        for read in ahead(self._read, filter(None, pieces), 1):
            yield pa.concat_tables(self._new_in(*shard) for shard in read)

    def _read(self, names: list[str]) -> list[tuple[str, pa.Table, bool]]:
        checked, listed = self._manifest.batch_checksums, self._manifest.shards
        with ThreadPoolExecutor(16) as threads:  # a store has many small shards
            contents = zip(names, threads.map((self._folder / "shards").read, names), strict=True)
            return [(n, *read_shard(data, listed.get(n), checked=checked)) for n, data in contents]

    def _new_in(self, name: str, table: pa.Table, whole: bool) -> pa.Table:
        ours = self._of_this_run(table)
        new = _only(ours, self._in_shards.add(ours["request_index"].to_numpy()))
        self._rows_in_shards += len(new)
        if len(indices := new["request_index"].to_numpy()):
            self._indices[name] = int(indices.min()), int(indices.max())
        if len(ours) < len(table):
            self._problems["shard_foreign"].append(name)
        elif not whole:
            self._problems["shard_damaged"].append(name)
        elif len(new) < len(ours):
            self._problems["shard_copied"].append(name)
        return new

    def _merged(self) -> Iterator[pa.Table]:
        if self.rows != self._manifest.records:
            yield from self._read_merged()

    def _read_merged(self) -> Iterator[pa.Table]:
        if not (folder := self._folder).has(REQUESTS):
            return
        try:
            with folder.filesystem.open_input_file(folder.file(REQUESTS)) as file:
                merged = pq.ParquetFile(file, page_checksum_verification=True)
                for group in range(merged.num_row_groups):
                    table = upgraded_records(merged.read_row_group(group))
                    table.validate(full=True)
                    ours = self._of_this_run(table)
                    self.merged_is_damaged |= len(ours) < len(table)
                    yield ours
        except (OSError, KeyError, ValueError, pa.ArrowException):
            self.merged_is_damaged = True

    def _of_this_run(self, table: pa.Table) -> pa.Table:
        indices = table["request_index"].cast(pa.string())
        ids = pc.binary_join_element_wise(self._manifest.run_id, indices, "-")
        return _only(table, pc.equal(table["request_id"], ids).fill_null(False).to_numpy())


def _only(table: pa.Table, rows: NDArray[np.bool_]) -> pa.Table:
    return table if rows.all() else table.filter(rows)


@waiting(f"Writing {REQUESTS}")
def write_requests(folder: Folder, manifest: Manifest) -> None:
    texts = [field.name for field in SCHEMA if pa.types.is_string(field.type)]
    options = {"compression": "zstd", "use_dictionary": texts, "write_page_checksum": True}
    schema = SCHEMA.with_metadata({"predicted": "true"}) if manifest.predicted else SCHEMA
    with folder.writer(REQUESTS) as file, pq.ParquetWriter(file, schema, **options) as writer:
        for table in Sources(folder, manifest).tables():
            writer.write_table(table.sort_by("request_index"))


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
