"""Reads a run folder's shards piece by piece, writes requests.parquet, and merges the digests."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from copy import deepcopy

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.cluster.connect import connected, cores
from orchestrator.reducer.digest import Digest, digest, digest_shards, merge, table_of
from orchestrator.run.manifest import Manifest
from orchestrator.storage import Folder
from workers.records import SCHEMA

REQUESTS = "requests.parquet"
_PIECE_BYTES = 16 << 20  # about 4 million token times
_PIECES_WORTH_RAY = 4
_TASK_S = 600


def reduce_shards(folder: Folder, manifest: Manifest) -> Digest:
    pieces = _pieces(folder)
    window_s = manifest.window_s
    digests: list[Digest] = []
    with ExitStack() as stack:
        write = stack.enter_context(_parquet(folder))
        readers = stack.enter_context(ThreadPoolExecutor(16))  # a store has many small shards
        tasks = _Tasks(stack, digests) if len(pieces) >= _PIECES_WORTH_RAY else None
        for names in pieces:
            shards = list(readers.map((folder / "shards").read, names))
            if tasks is not None:
                tasks.submit(shards, manifest.start_ns, window_s)
            write(table := table_of(shards))
            if tasks is None:
                digests.append(digest(table, manifest.start_ns, window_s))
        if tasks is not None:
            tasks.collect(0)
    return merge(digests)


def read_requests(folder: Folder, columns: list[str] | None = None) -> pa.Table:
    with folder.errors("read"), folder.filesystem.open_input_file(folder.file(REQUESTS)) as file:
        return pq.read_table(file, columns=columns).sort_by("request_index")


def _pieces(folder: Folder) -> list[list[str]]:
    pieces: list[list[str]] = [[]]
    size = 0
    for shard in (folder / "shards").entries():
        if shard.base_name.endswith(".arrow"):
            if size and size + shard.size > _PIECE_BYTES:
                pieces.append([])
                size = 0
            pieces[-1].append(shard.base_name)
            size += shard.size
    return pieces


@contextmanager
def _parquet(folder: Folder) -> Iterator[Callable[[pa.Table], None]]:
    with (
        folder.writer(REQUESTS) as file,
        pq.ParquetWriter(
            file,
            SCHEMA,
            compression="zstd",
            use_dictionary=[field.name for field in SCHEMA if pa.types.is_string(field.type)],
        ) as writer,
    ):
        yield writer.write_table


class _Tasks:
    """Digests pieces as Ray tasks, a bounded number at a time, while the driver writes Parquet."""

    def __init__(self, stack: ExitStack, digests: list[Digest]) -> None:
        stack.enter_context(connected())
        import ray

        # They ask for no CPU, since a sweep's idle clients may hold every one.
        self._task = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(digest_shards)
        self._most = max(1, min(8, cores() - 1))
        self._pending: deque[ray.ObjectRef[Digest]] = deque()
        self._digests = digests

    def submit(self, shards: list[bytes], start_ns: int, window_s: tuple[float, float]) -> None:
        self.collect(self._most - 1)
        self._pending.append(self._task.remote(shards, start_ns, window_s))

    def collect(self, leave: int) -> None:
        import ray

        while len(self._pending) > leave:
            found = ray.get(self._pending.popleft(), timeout=_TASK_S)
            self._digests.append(deepcopy(found))  # out of Ray's object store
