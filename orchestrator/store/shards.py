"""Writes the clients' records to `shards/` as they come, and reads back whatever got there.

A shard is an Arrow IPC stream, and each writer has its own series of them. On a disk the latest one
grows. An object store cannot append, so there each write is a new shard.
"""

import os
import threading
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, sleep

import pyarrow as pa

from orchestrator.errors import StorageError
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST
from orchestrator.store.upgrade import upgraded_records
from workers.client.recorder import Batch
from workers.model.record import SCHEMA, SHARD_HEADER, is_intact

_SHARD_BYTES = 8 << 20
_MOST_WAITING_BYTES = 256 << 20
_DISK_ERRORS_S, _OUTAGE_S = 3, 60  # how long a local disk may refuse writes, and anything else fail


@dataclass(frozen=True)
class Written:
    rows: int = 0  # those that are `left` included
    checksums: dict[str, int] = field(default_factory=dict)  # the CRC-32 of each shard
    left: dict[str, list[bytes]] = field(default_factory=dict)  # unwritten messages, by shard
    problem: str | None = None

    def plus(self, other: "Written") -> "Written":
        both = self.rows + other.rows, self.checksums | other.checksums, self.left | other.left
        return Written(*both, self.problem or other.problem)


def can_write_shards(folder: Folder, run_id: str, name: str) -> bool:
    """Whether this machine sees the driver's own folder, and not another at the same path."""
    if not folder.has(MANIFEST) or run_id.encode() not in folder.read(MANIFEST):
        return False
    folder.write(f".{name}", b"")
    with suppress(StorageError):  # a role may be allowed to write, but not to delete
        folder.remove(f".{name}")
    return True


class ShardWriter:
    """Writes on a thread of its own, and rides out an outage within a bound on time and memory."""

    def __init__(self, folder: Folder, name: str, finish: Callable[[Batch], bytes]) -> None:
        self._shards, self._name, self._finish = folder / "shards", name, finish
        self._incoming: deque[Batch] = deque()
        self._unwritten: list[bytes] = []  # whole messages, for the current shard
        self._checksums: dict[str, int] = {}  # as far as each shard is written
        self._rows = self._serial = self._shard_bytes = self._added_bytes = self._written_bytes = 0
        self._progress_s = monotonic()
        self._error: BaseException | None = None
        self._wake, self._closing, self._abandoned = threading.Event(), False, False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, batches: list[Batch]) -> None:
        if not self._incoming and not self._unwritten:
            self._progress_s = monotonic()
        self._rows += sum(batch.rows for batch in batches)
        self._added_bytes += sum(map(_size, batches))
        self._incoming += batches
        if batches:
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

    def close(self) -> Written:
        self._closing = True
        self._wake.set()
        while self._thread.is_alive() and self.problem() is None:
            self._thread.join(0.05)
        self._abandoned = True
        self._thread.join(0.5)
        late = [batch.message for batch in list(self._incoming)]
        left = {self._shard: list(self._unwritten), f"{self._name}-late.arrow": late}
        left = {name: messages for name, messages in left.items() if messages}
        return Written(self._rows, dict(self._checksums), left, self.problem() if left else None)

    @property
    def _shard(self) -> str:
        return f"{self._name}-{self._serial:06}.arrow"

    def _work(self) -> None:
        while not self._abandoned:
            self._wake.wait()
            self._wake.clear()
            closing = self._closing
            try:
                while (self._unwritten or self._take_incoming()) and not self._abandoned:
                    self._write()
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

    def _take_incoming(self) -> bool:
        size = self._shard_bytes
        while self._incoming and size <= _SHARD_BYTES:
            self._unwritten.append(self._finish(self._incoming[0]))
            size += len(self._unwritten[-1])
            self._written_bytes += _size(self._incoming.popleft())
            self._progress_s = monotonic()
        return bool(self._unwritten)

    def _write(self) -> None:
        data = b"".join([b"" if self._shard_bytes else SHARD_HEADER, *self._unwritten])
        if self._shards.local:
            self._append(data)
        else:
            self._shards.write(self._shard, data)
        self._checksums[self._shard] = zlib.crc32(data, self._checksums.get(self._shard, 0))
        self._unwritten, self._progress_s, self._error = [], monotonic(), None
        self._shard_bytes += len(data)
        if self._shard_bytes > _SHARD_BYTES or not self._shards.local:
            self._serial, self._shard_bytes = self._serial + 1, 0

    def _append(self, data: bytes) -> None:
        with self._shards.errors("write to"):
            os.makedirs(self._shards.path, exist_ok=True)
            with open(self._shards.file(self._shard), "ab", buffering=0) as file:
                try:
                    rest = memoryview(data)
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    file.truncate(self._shard_bytes)  # so that a second try repeats no record
                    raise


def _size(batch: Batch) -> int:
    texts = ([prompt or "", *outputs] for prompt, outputs in batch.uncounted.values())
    return len(batch.message) + sum(len(text) for each in texts for text in each)


def read_shard(data: bytes, checksum: int | None = None, *, checked: bool) -> tuple[pa.Table, bool]:
    """The undamaged records in a shard, and whether those are all of it.

    `checksum` is that of the whole file. If it is `checked`, each batch has its own too.
    """
    source, batches, whole = pa.BufferReader(data), [], checksum is None
    try:
        if checksum == zlib.crc32(data):
            reader = pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False))
            return upgraded_records(reader.read_all()).combine_chunks(), True
        schema = pa.ipc.read_schema(pa.ipc.read_message(source))
        if checked and not _could_be_ours(schema):
            return SCHEMA.empty_table(), False
        while (start := source.tell()) < len(data):
            message = pa.ipc.read_message(source)
            if checked and not is_intact(data[start : source.tell()]):
                whole = False
                continue
            batch = pa.ipc.read_record_batch(message, schema)
            table = upgraded_records(pa.Table.from_batches([batch]))
            table.validate(full=True)
            batches += table.to_batches()
    except EOFError:  # Arrow's own mark for the end of a stream
        whole &= 0 < source.tell() == len(data)
    except (OSError, KeyError, ValueError, pa.ArrowException):
        whole = False
    return pa.Table.from_batches(batches, SCHEMA).combine_chunks(), whole


def read_columns(data: bytes, names: list[str], checksum: int | None, *, checked: bool) -> pa.Table:
    """Some columns of the undamaged records. It is far quicker for a whole shard of today's format."""
    if not (data.startswith(SHARD_HEADER) and checksum == zlib.crc32(data)):
        return read_shard(data, checksum, checked=checked)[0].select(names)
    fields = list(map(SCHEMA.get_field_index, names))
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
    return pa.ipc.open_stream(data, options=options).read_all().combine_chunks()


def _could_be_ours(schema: pa.Schema) -> bool:
    """No batch's checksum covers the header. Ours has today's columns, less any added since."""
    fields = list(schema)
    return fields == [each for each in SCHEMA if each in fields] and SCHEMA[-1] in fields
