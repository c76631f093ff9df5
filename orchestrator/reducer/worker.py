"""One process's share of a reduction: an actor on a cluster, and a plain object on a laptop.

It digests tasks into pieces, joins sections from its own pieces and its peers', and then works on
those sections as the driver asks. All that it holds can be made again from the run folder.
"""

import pickle
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.cluster.actors import Callee, Lost, answer
from orchestrator.columns.chunks import ChunkTimes
from orchestrator.columns.digest import Digest, Setting, digest
from orchestrator.columns.held import Given, Held
from orchestrator.columns.percentiles import Floats
from orchestrator.columns.pieces import Blocks, Section, Span, SpooledPiece, joined, marks_of
from orchestrator.columns.rows import Labels
from orchestrator.columns.spool import Spool
from orchestrator.errors import StorageError
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST
from orchestrator.store.tasks import Found, Shards, tables_in
from workers.transport.fetch import in_thread

PATIENCE_S = 300  # for any one call. Ray itself gives up on a silent node after about a minute
SECTIONS = 0  # the key under which the sections are held
_PIECE_CHUNKS, _PIECE_ROWS = 1 << 20, 1 << 15  # a row takes as much memory as 32 chunks
_REACH_S = 5


class Digested(NamedTuple):
    """What the driver learns of a task. Its rows stay with the worker."""

    found: list[Found]
    records: int
    digest: Digest
    labels: Labels
    marks_ns: Floats
    first_ns: float  # the span of time that its rows reach into
    last_ns: float
    chunks: int
    chunk_times: list[ChunkTimes]  # all of them, if they are few enough, or none


class Worker:
    def __init__(self) -> None:
        self.held: dict[int, Held[Any]] = {SECTIONS: Held({})}
        self._section_spool = Spool()
        self.drop_pieces()

    def sees(self, folder: Folder, manifest_checksum: int) -> bool:
        """Whether this node has the driver's own folder, and not another at the same path."""
        with suppress(TimeoutError, StorageError):  # a store that is out of reach is slow to say so
            return (
                zlib.crc32(in_thread(folder.read, MANIFEST).result(_REACH_S)) == manifest_checksum
            )
        return False

    def digest(
        self, task: int, contents: Shards | pa.Table, setting: Setting, most_chunks: int
    ) -> Digested:
        found, pieces, marks_ns = list[Found](), list[SpooledPiece](), [np.zeros(0)]
        records, merged, labels, chunks, kept = 0, Digest(), Labels(), 0, list[ChunkTimes]()
        for table in chain.from_iterable(map(_slices, tables_in(contents, found))):
            own = Labels(_PIECE_ROWS)  # room for all, so that only the run's own limit applies
            piece = digest(table, setting._replace(labels=own))
            records, merged = records + piece.records, merged.plus(piece.digest)
            chunks += len(piece.chunk_times.offsets_ns)
            kept = [*kept, piece.chunk_times] if chunks < most_chunks else []
            for name, texts in own.codes.items():
                labels.add(name, texts)
            if len(piece.requests["due_ns"]):
                pieces.append(SpooledPiece(piece, own, self._piece_spool))
                marks_ns.append(marks_of(piece))
        self._pieces[task] = pieces
        first_ns = min((piece.first_ns for piece in pieces), default=np.inf)
        last_ns = max((piece.last_ns for piece in pieces), default=-np.inf)
        times_ns = np.concatenate(marks_ns), first_ns, last_ns
        return Digested(found, records, merged, labels, *times_ns, chunks, kept)

    def meet(self, setting: Setting, peers: dict[int, Callee]) -> None:
        """Once all tasks are digested, and so the run's labels are known."""
        self._setting, self._peers = setting, peers

    def during(self, span: Span, tasks: list[int]) -> Blocks:
        """Those tasks' rows for one section."""
        pieces = chain.from_iterable(self._pieces[task] for task in tasks)
        inside = (each for each in pieces if each.first_ns < span[1] and each.last_ns >= span[0])
        return joined([piece.during(span, self._setting.labels) for piece in inside])

    def join(
        self, section: int, span: Span, own: list[int], theirs: dict[int, list[int]]
    ) -> int | None:
        """From these tasks, here and at each peer. It fails by returning a peer that is lost."""
        asked = {peer: self._peers[peer].call("during", span, theirs[peer]) for peer in theirs}
        each = [self.during(span, own)]
        for peer, pending in asked.items():
            try:
                each.append(answer(pending, PATIENCE_S / 2))
            except Lost:
                return peer
        made = Section(joined(each), span, self._setting, self._section_spool)
        self.held[SECTIONS].here[section] = made
        return None

    def drop_pieces(self) -> None:
        self._pieces, self._piece_spool = dict[int, list[SpooledPiece]](), Spool()

    def apply(
        self, key: int, work: bytes, given: Given, into: int | None, unused: list[int]
    ) -> Any:
        """One of `Held`'s methods, on what is held under `key`. What it derives goes `into` another."""
        for each in unused:
            self.held.pop(each, None)
        method, function, *more = pickle.loads(work)
        result = getattr(self.held[key], method)(function, given, *more)
        if into is None:
            return result
        self.held.setdefault(into, Held({})).here.update(result[0].here)
        return result[1]


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    chunks = pc.list_value_length(table["chunk_offset_ns"]).fill_null(0).to_numpy()
    weights = (chunks / _PIECE_CHUNKS + 1 / _PIECE_ROWS).cumsum()
    firsts = np.flatnonzero(np.diff(weights.astype(np.int64), prepend=-1))
    return (table.slice(start, stop - start) for start, stop in pairwise([*firsts, len(table)]))
