"""What the driver and a collector spend, on a small real cluster and among stand-ins for a huge one."""

import os
import tempfile
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import Any

import msgspec
import psutil

from orchestrator.clock import now_ns
from orchestrator.cluster.actors import Actor, answer
from orchestrator.cluster.connect import connected
from orchestrator.fleet.clients import Clients, RemoteClient
from orchestrator.fleet.collector import Briefing, Collector, Round
from orchestrator.run.execute import execute
from orchestrator.run.resources import Resources
from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.store.shards import Written
from orchestrator.store.summary import read_summary
from scripts.benchmarks.options import Options
from scripts.benchmarks.reducing import message
from scripts.benchmarks.referee import referee
from tests.support.cluster import three_nodes
from tests.support.programs import command_of, wait_for
from workers.client.counters import BUCKETS_AN_OCTAVE, Counters
from workers.client.recorder import Batch
from workers.model.assignment import Assignment

_CLIENTS, _TOKENS, _TOKENS_PER_S = 1000, 256, 50e6
_EACH_PER_S = _TOKENS_PER_S / _TOKENS / _CLIENTS
_BATCH_ROWS = round(0.4 * _EACH_PER_S)  # a client seals a batch that often


def _cpu_shares(pids: list[int], seconds: float) -> list[float]:
    def spent_s() -> list[float]:
        return [time.clock_gettime((~pid << 3) | 2) for pid in pids]  # their CPU clocks

    before = spent_s()
    time.sleep(seconds)
    return [(after - then) / seconds for then, after in zip(before, spent_s(), strict=True)]


def driver(options: Options) -> None:
    """The driver's CPU on three nodes with shared storage, at 100 and 2,000 requests/s. Needs root."""
    rates, seconds, watched_s = options.size(([100, 2000], 35, 20), quick=([5], 12, 0.1))
    with three_nodes() as cluster:
        there = cluster.command("exec", "switch", "env", "REFEREE_HOST=10.77.0.254")
        os.environ |= cluster.env
        cluster.do("shift", "w2", 0)  # under a clock that is faked to be behind, a raylet spins
        with referee(cluster.work, pin=tuple(there), most_s=3000) as server:
            url = server.url.replace("127.0.0.1", "10.77.0.254")
            for number, rate in enumerate(rates * options.repeats):
                load = [f"load.rate={rate}", f"load.duration={seconds}", "cluster.clients=2"]
                lengths = ["dataset.input_tokens=16", "dataset.output_tokens=4"]
                name = f"shared-{number}"
                with cluster.driver(name, f"target.url={url}", *load, *lengths) as outer:
                    inner = outer.children(recursive=True)
                    watched = [p for p in inner if command_of(p).startswith("python ")]
                    watched += cluster.processes("w1", "ray::Collector")
                    own, collector = _cpu_shares([process.pid for process in watched], watched_s)
                    outer.wait(200)
                counts = read_summary(Folder.at(str(cluster.folder(name)))).requests
                served = f"{counts.ok:,} of {counts.planned:,} ok"
                print(f"{rate}/s, {served}: driver {own:.2%}, a collector {collector:.2%}")
            for process in psutil.Process().children(recursive=True):
                if process.name() == "referee":  # nsenter does not pass a signal on
                    process.terminate()


def _counters(start_ns: int, seconds: float) -> Counters:
    """Those of a client that keeps up."""
    elapsed_s = max(0, now_ns() - start_ns) / 1e9
    sent = int(min(elapsed_s, seconds) * _EACH_PER_S)
    counters = Counters(sent, sent, started=sent, ended=sent, ok=sent, chunks=sent * _TOKENS)
    counters.heard_ns = counters.newest_answered_ns = counters.newest_finished_ns = now_ns()
    counters.ttfts = counters.tpots = dict.fromkeys(range(2 * BUCKETS_AN_OCTAVE), 1 + sent // 32)
    counters.done = elapsed_s > seconds
    return counters


class StandInClients:
    """One process that answers for many clients. Each takes its plan, and gives full batches."""

    def __init__(self) -> None:
        self._batch = Batch(message(0, _BATCH_ROWS, _TOKENS), _BATCH_ROWS, {})
        self._given, self._rows, self._start_ns = Counter[int](), Counter[int](), 0

    def clocks_ns(self, _: int) -> tuple[int, int]:
        return time.monotonic_ns(), time.time_ns()

    def prepare(self, client: int, assignment: Assignment, blocks: list[bytes | None]) -> None:
        self._seconds = assignment.stop_s
        self._take(client, blocks)

    def _take(self, client: int, blocks: list[bytes | None]) -> None:
        for block in filter(None, blocks):
            self._given[client] += len(msgspec.msgpack.decode(block, type=list[msgspec.Raw]))

    def start(self, _: int, start_ns: int, __: int) -> None:
        self._start_ns = start_ns

    def exchange(self, client: int, blocks: list[bytes | None], *_: Any) -> tuple[Counters, Any]:
        counters = _counters(self._start_ns, self._seconds)
        assert self._given[client] >= 0.95 * counters.taken, "the plan came too late"
        self._take(client, blocks)
        batches = (counters.ended - self._rows[client]) // _BATCH_ROWS
        self._rows[client] += batches * _BATCH_ROWS
        # Copies, since one object would be sent only once.
        fresh = (bytes(bytearray(self._batch.message)) for _ in range(batches))
        return counters, [Batch(each, _BATCH_ROWS, {}) for each in fresh]


class StandInCollector:
    def prepare(self, _: object, briefing: Briefing) -> None:
        self._clients = [own for _, own in briefing.clients]

    def open(self, *_: Any) -> None: ...

    def start(self, start_ns: int, _: int) -> None:
        self._start_ns = start_ns

    def exchange(self, *_: Any) -> Round:
        return Round({own.client: _counters(self._start_ns, own.stop_s) for own in self._clients})

    def finish(self, _: float | None) -> tuple[Written, list[Batch]]:
        return Written(), []


class _OneOfMany:
    def __init__(self, actor: Actor, client: int) -> None:
        self._actor, self._client = actor, client

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._actor.call(method, self._client, *arguments)


class _Fleet(Resources):
    def __init__(self, nodes: int, hosts: int) -> None:
        super().__init__()
        self._nodes, self._hosts = nodes, hosts

    def start_clients(self, _: object, count: int) -> Clients:
        clients, hosts = Clients(), [Actor(StandInClients, num_cpus=0) for _ in range(self._hosts)]
        kinds = [Collector] + [StandInCollector] * (self._nodes - 1)
        clients.collectors = {str(n): Actor(kind, num_cpus=0) for n, kind in enumerate(kinds)}
        for number in range(count):
            node = str(number % self._nodes)
            actor = _OneOfMany(hosts[number // self._nodes % len(hosts)], number)
            clients.members.append(RemoteClient(actor, node, node, 0, 1 << 20, _CLIENTS, None))
        for host in hosts:
            answer(host.call("clocks_ns", 0), 300)
        return clients


def fleet(options: Options) -> None:
    """The real driver and one real collector, as if among 1,000 clients at 50 million tokens/s."""
    clients, nodes, hosts, seconds = options.size((_CLIENTS, 16, 4, 45), quick=(2, 2, 1, 2))
    settle_s, watched_s = options.size((5, 25), quick=(0, 0.1))
    settings = {
        "target": {"url": "127.0.0.1:9", "model": "m", "check": False},
        "tokenizer": {"mode": "none"},
        "dataset": {"input_tokens": 1024, "output_tokens": _TOKENS},
        "load": {"rate": _EACH_PER_S * clients, "duration": seconds},
        "cluster": {"clients": clients},
    }

    def watch(shards: Path) -> None:
        wait_for(lambda: ended.is_set() or list(shards.glob("*")), 600)
        time.sleep(settle_s)
        family = psutil.Process().children(recursive=True)
        (collector,) = (p for p in family if command_of(p).startswith("ray::Collector"))
        # While the plan is still being supplied, which ends 10 s before the run does.
        own, its = _cpu_shares([os.getpid(), collector.pid], watched_s)
        print(f"the driver {own:.1%} of a core, and the collector {its:.1%}")

    with (
        tempfile.TemporaryDirectory() as scratch,
        connected(),
        _Fleet(nodes, hosts) as resources,
        ThreadPoolExecutor(1) as pool,
    ):
        folder, ended = Folder.at(f"{scratch}/run"), Event()
        watching = pool.submit(watch, Path(folder.path, "shards"))
        try:
            manifest = execute(resources, build(read_settings(settings)), folder, read_manifest)
        finally:
            ended.set()
        watching.result()
        assert manifest.state == "complete" and not any(each.lost for each in manifest.clients)
        size = sum(file.stat().st_size for file in Path(folder.path).glob("shards/*"))
        print(
            f"the collector wrote {manifest.records * _TOKENS / seconds:,.0f} tokens/s, "
            f"or {size / seconds / 1e6:.1f} MB/s"
        )
