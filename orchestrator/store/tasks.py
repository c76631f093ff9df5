"""A task is a part of a run's records that any node can read, as often as need be, with the same result."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.store.folder import Folder
from orchestrator.store.indices import NO_INDICES, Indices
from orchestrator.store.shards import read_shard

PIECE_BYTES = 8 << 20  # about 2 million token times, which are read at once


class Shard(NamedTuple):
    name: str
    size: int  # when it was listed; a run that is still going adds to it
    checksum: int | None
    skip: Indices = NO_INDICES  # its records that were taken from elsewhere
    data: bytes | None = None  # for a node that cannot read it from the folder


class Found(NamedTuple):
    """What one shard, or one row group of requests.parquet, holds of this run."""

    indices: Indices
    rows: int
    span: tuple[int, int]  # the least and the greatest index
    has_repeats: bool
    has_foreign: bool
    is_whole: bool


@dataclass(frozen=True)
class Shards:
    folder: Folder | None  # None once each has its data
    run_id: str
    checked: bool  # each batch has a checksum
    each: list[Shard]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.each)

    def split(self, most_bytes: int = 0) -> Iterator["Shards"]:
        """Into groups of at most that size or a piece's, whichever is larger."""
        own, size = list[Shard](), 0
        for shard in self.each:
            if size and size + shard.size > max(most_bytes, PIECE_BYTES):
                yield replace(self, each=own)
                own, size = [], 0
            own.append(shard)
            size += shard.size
        if own:
            yield replace(self, each=own)

    def fetched(self) -> "Shards":
        if self.folder is None:
            return self
        with ThreadPoolExecutor(16) as threads:  # a store has many small shards
            contents = threads.map(self.folder.read, [shard.name for shard in self.each])
            both = zip(self.each, contents, strict=True)
            each = [shard._replace(data=data[: shard.size]) for shard, data in both]
        return replace(self, folder=None, each=each)

    def read(self) -> list[tuple[pa.Table, Found]]:
        read = []
        for shard in self.fetched().each:
            assert shard.data is not None
            table, whole = read_shard(shard.data, shard.checksum, checked=self.checked)
            table, found = examined(
                table, self.run_id, whole=whole and len(shard.data) == shard.size
            )
            read.append((without(table, shard.skip), found))
        return read


class Task(NamedTuple):
    size: int  # in bytes, as it travels
    fetch: Callable[[], Shards | pa.Table]  # its contents, as the driver has them
    shards: Shards | None = None  # for a node that can read them from the folder


def task_of(shards: Shards) -> Task:
    return Task(shards.size, shards.fetched, shards)


def tables_in(contents: Shards | pa.Table, found: list[Found]) -> Iterator[pa.Table]:
    """As it goes, it adds to `found` what each shard held."""
    if not isinstance(contents, Shards):
        yield contents
        return
    for piece in contents.split():
        tables, more = zip(*piece.read(), strict=True)
        found += more
        yield pa.concat_tables(tables)


def examined(table: pa.Table, run_id: str, *, whole: bool = True) -> tuple[pa.Table, Found]:
    """This run's records, each only once."""
    ours = of_run(table, run_id)
    indices, firsts = np.unique(ours["request_index"].to_numpy(), return_index=True)
    span = (int(indices[0]), int(indices[-1])) if len(indices) else (0, -1)
    repeats, foreign = len(indices) < len(ours), len(ours) < len(table)
    found = Found(Indices.of(indices), len(indices), span, repeats, foreign, whole)
    return ours.take(np.sort(firsts)) if repeats else ours, found


def of_run(table: pa.Table, run_id: str) -> pa.Table:
    ids = pc.binary_join_element_wise(run_id, table["request_index"].cast(pa.string()), "-")
    return _only(table, pc.equal(table["request_id"], ids).fill_null(False).to_numpy())


def without(table: pa.Table, indices: Indices) -> pa.Table:
    return _only(table, ~indices.holds(table["request_index"].to_numpy()))


def _only(table: pa.Table, rows: NDArray[np.bool_]) -> pa.Table:
    return table if rows.all() else table.filter(rows)
