"""Reads a run folder's shards piece by piece, writes requests.parquet, and merges the digests."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.cluster.connect import connected, cores
from orchestrator.reducer.digest import Digest, digest, merge, table_of
from orchestrator.run.manifest import Manifest
from orchestrator.storage import Folder
from workers.records import SCHEMA

REQUESTS = "requests.parquet"
_PIECE_BYTES = 16 << 20  # about 4 million token times
_PIECES_WORTH_RAY = 16  # fewer are done sooner than Ray starts
_MOST_AT_ONCE = 8
_TASK_S = 600


def reduce_shards(folder: Folder, manifest: Manifest) -> Digest:
    """Pieces are digested on a thread, or as Ray tasks, while this one writes their Parquet."""
    pieces, digests = _pieces(folder), []
    pending: deque[Future[Any]] = deque()
    with ExitStack() as stack:
        write = stack.enter_context(_parquet(folder))
        threads = stack.enter_context(ThreadPoolExecutor(16))  # a store has many small shards
        task = stack.enter_context(_ray_task()) if len(pieces) >= _PIECES_WORTH_RAY else None
        at_once = max(1, min(_MOST_AT_ONCE, cores() - 1)) if task else 1
        for names in pieces:
            shards = list(threads.map((folder / "shards").read, names))
            table = table_of(shards)
            if len(pending) == at_once:
                digests.append(_result(pending.popleft()))
            if task is None:
                pending.append(threads.submit(digest, table, manifest.start_ns, manifest.window_s))
            else:
                pending.append(task.remote(shards, manifest.start_ns, manifest.window_s).future())
            write(table)
        digests += map(_result, pending)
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


@contextmanager
def _ray_task() -> Iterator[Any]:
    with connected():
        import ray

        # It asks for no CPU, since a sweep's idle clients may hold every one.
        yield ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(_digest_shards)


def _digest_shards(shards: list[bytes], start_ns: int, window_s: tuple[float, float]) -> bytes:
    """Pickled, since arrays that Ray delivers would each pin a piece of its object store."""
    return pickle.dumps(digest(table_of(shards), start_ns, window_s))


def _result(future: Future[Any]) -> Digest:
    result = future.result(_TASK_S)
    found: Digest = pickle.loads(result) if isinstance(result, bytes) else result
    return found
