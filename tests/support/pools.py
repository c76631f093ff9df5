"""Pools whose workers are in this process, but share nothing with it except by pickle.

Also a run that is small, but has many tasks and sections.
"""

import pickle
from collections import Counter
from concurrent.futures import Future
from weakref import WeakValueDictionary

import numpy as np
from ray.exceptions import RayError

from orchestrator.cluster.actors import packed
from orchestrator.columns import pieces
from orchestrator.reducer.pool import Member, Pool
from orchestrator.reducer.worker import Worker
from orchestrator.store import tasks
from tests.support.folders import record, write_run

_ALL = WeakValueDictionary()


class Elsewhere:
    """A worker that dies at its `dies_at`, which is a method and the number of a call to it."""

    def __init__(self, dies_at=None):
        self.worker, self.calls, self._dies_at = Worker(), Counter(), dies_at
        _ALL[id(self)] = self

    def __reduce__(self):
        return _known, (id(self),)

    def call(self, method, *arguments):
        pending = Future()
        self.calls[method] += 1
        if (method, self.calls[method]) == self._dies_at:
            self.kill()
        try:
            if self.worker is None:
                raise RayError
            result = getattr(self.worker, method)(*_sent(arguments))
            pending.set_result(_sent(result))
        except Exception as error:
            pending.set_exception(error)
        return pending

    def kill(self):
        self.worker = None


def _known(key):
    return _ALL[key]


def _sent(value):
    """Arrays arrive read-only, as they do from Ray."""
    buffers = []
    data = packed(value, protocol=5, buffer_callback=buffers.append)
    return pickle.loads(data, buffers=[bytes(each) for each in buffers])


def pool_of(*workers, blind=0):
    """The first `blind` of them cannot read the run folder."""
    return Pool([Member(each, f"node-{n}", n >= blind) for n, each in enumerate(workers)])


def divide_finely(patch, section_rows=32):
    """A task for each shard, and many sections."""
    patch.setattr(tasks, "PIECE_BYTES", 1)
    patch.setattr(pieces, "SECTION_ROWS", section_rows)


def varied_run(path, seed=0, per_shard=20, requests=160):
    """With failures, late sends, ties, and long streams that reach far into later sections."""
    rng, records = np.random.default_rng(seed), []
    for due_ms in rng.exponential(25, requests).cumsum().round(-1):
        own = {"client": int(rng.integers(3)), "url": f"u{rng.integers(2)}"}
        own |= {"warmup": bool(due_ms < 300), "lag_ms": 200 * (rng.random() < 0.02)}
        chunks_ms = 100 + rng.gamma(1, rng.choice([9, 400], p=[0.9, 0.1]), 5).cumsum()
        if rng.random() < 0.05:
            chunks_ms = []
            own |= {"end_ms": 5, "status": "http_error", "http_status": 500, "error": "no"}
        records.append(record(chunks_ms, due_ms, **own))
    keys = "slo={ttft_ms: 130, attainment: 0.7}", "load.warmup=0.3"
    return write_run(path, records, *keys, per_shard=per_shard, records=requests)
