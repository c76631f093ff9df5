"""Writes the clients' records to `shards/` as they come, and reads back whatever got there.

A shard is an Arrow IPC stream. On a local disk each client has its own, which grows. An object
store cannot append, so there each write is a new shard, shared by all clients.
"""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic, sleep

import pyarrow as pa

from orchestrator.errors import StorageError
from orchestrator.storage import Folder
from workers.load.recorder import Batch
from workers.records import SCHEMA, SHARD_HEADER

_SHARD_BYTES = 16 << 20
_MOST_WAITING_BYTES = 256 << 20
_DISK_ERRORS_S, _OUTAGE_S = 3, 60  # how long a local disk may refuse writes, and anything else fail


class ShardWriter:
    """Writes on a thread of its own, and rides out an outage within a bound on time and memory."""

    def __init__(self, folder: Folder, finish: Callable[[Batch], bytes]) -> None:
        self.rows = 0
        self._shards, self._finish = folder / "shards", finish
        self._incoming: deque[tuple[int, Batch]] = deque()
        self._unwritten: dict[str, list[bytes]] = {}  # whole messages, by the shard they go to
        self._sizes: dict[str, int] = defaultdict(int)  # of each local shard, in whole messages
        self._serials: dict[str, int] = defaultdict(int)
        self._added_bytes = self._written_bytes = 0
        self._progress_s = monotonic()
        self._error: BaseException | None = None
        self._wake, self._closing, self._abandoned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, client: int, batches: list[Batch]) -> None:
        if not self._incoming and not self._unwritten:
            self._progress_s = monotonic()
        self.rows += sum(batch.rows for batch in batches)
        self._added_bytes += sum(map(_size, batches))
        self._incoming += [(client, batch) for batch in batches]

    def flush(self) -> None:
        self._wake.set()

    def problem(self) -> str | None:
        """Why the run cannot go on, if it cannot."""
        if self._error is not None and not isinstance(self._error, StorageError):
            raise self._error
        patience_s = _DISK_ERRORS_S if self._shards.local and self._error else _OUTAGE_S
        stuck = (self._incoming or self._unwritten) and monotonic() - self._progress_s > patience_s
        if stuck or self._added_bytes - self._written_bytes > _MOST_WAITING_BYTES:
            return str(self._error or f"writing to {self._shards} does not keep up with the run")
        return None

    def close(self) -> dict[str, list[bytes]]:
        """Write what is left. Returns any messages that could not be, by shard."""
        self._closing = True
        self._wake.set()
        while self._thread.is_alive() and self.problem() is None:
            self._thread.join(0.05)
        self._abandoned = True
        self._thread.join(0.5)
        left = {name: list(messages) for name, messages in self._unwritten.items()}
        if self._incoming:
            left["late.arrow"] = [batch.message for _, batch in list(self._incoming)]
        return left

    def _work(self) -> None:
        while not self._abandoned:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            try:
                self._write_unwritten()
                while self._incoming and not self._abandoned:
                    self._write_incoming()
            except StorageError as error:
                self._error = error
                sleep(0.25)
                self._wake.set()
                continue
            except BaseException as error:
                self._error = error
                return
            if closing:
                return

    def _write_incoming(self) -> None:
        taken, local = 0, self._shards.local
        for _ in range(len(self._incoming)):
            client, batch = self._incoming[0]
            stem = f"client-{client:04}" if local else "clients"
            if self._sizes[f"{stem}-{self._serials[stem]:06}.arrow"] > _SHARD_BYTES:
                self._serials[stem] += 1
            name = f"{stem}-{self._serials[stem]:06}.arrow"
            self._unwritten.setdefault(name, []).append(self._finish(batch))
            self._incoming.popleft()
            self._progress_s = monotonic()
            self._written_bytes += _size(batch)
            if (taken := taken + len(batch.message)) > _SHARD_BYTES:
                break
        if not local:
            self._serials["clients"] += 1
        self._write_unwritten()

    def _write_unwritten(self) -> None:
        for name, messages in list(self._unwritten.items()):
            if self._shards.local:
                self._append(name, b"".join(messages))
            else:
                self._shards.write(name, b"".join([SHARD_HEADER, *messages]))
                self._sizes.pop(name, None)
            del self._unwritten[name]
            self._progress_s, self._error = monotonic(), None

    def _append(self, name: str, messages: bytes) -> None:
        size = self._sizes[name]
        data = messages if size else SHARD_HEADER + messages
        with self._shards.errors("write to"):
            os.makedirs(self._shards.path, exist_ok=True)
            with open(self._shards.file(name), "ab", buffering=0) as file:
                try:
                    rest = memoryview(data)
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    file.truncate(size)  # all or nothing, so that a second try repeats no record
                    raise
        self._sizes[name] = size + len(data)


def _size(batch: Batch) -> int:
    texts = [
        text for prompt, outputs in batch.uncounted.values() for text in (prompt or "", *outputs)
    ]
    return len(batch.message) + sum(map(len, texts))


def read_shard(data: bytes) -> Iterator[pa.RecordBatch]:
    """The batches in a shard, up to where it is torn. The manifest tells whether any are missing."""
    with suppress(OSError, pa.ArrowException):
        reader = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        for batch in reader if reader.schema == SCHEMA else ():
            batch.validate(full=True)
            yield batch
