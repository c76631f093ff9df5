"""The servers under test, as the driver holds them: placed, started, watched and removed."""

import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group
from yarl import URL

from orchestrator.cluster import engines
from orchestrator.cluster.connect import is_embedded
from orchestrator.cluster.placement import nodes, reserve, start_actor
from orchestrator.console import counted, one_line, say
from orchestrator.errors import InputError, TargetError
from orchestrator.run.manifest import ServerEntry
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting, secrets_of
from orchestrator.storage import Folder
from orchestrator.target.side import Call, fetch
from workers.orders import Endpoint, Target
from workers.secrets import redact
from workers.serving.actor import Poll, ServerActor
from workers.serving.gpus import GpuSample

_POLL_S = 0.5
_SILENT_S = 20
_MOST_LOG_LINES = 100_000
_LOG_LINES_SHOWN = 15


@dataclass
class _Replica:
    actor: Any
    node_id: str
    entry: ServerEntry
    log: deque[str] = field(default_factory=lambda: deque(maxlen=_MOST_LOG_LINES))
    gpus: list[GpuSample] = field(default_factory=list)
    ending: str | None = None


class Servers:
    def __init__(self, scenario: Scenario) -> None:
        self.keys = scenario.serve
        self.warnings: list[str] = []
        self._wait_s = scenario.cluster.wait
        self._secrets = secrets_of(scenario)
        self._replicas: list[_Replica] = []
        self._group: PlacementGroup | None = None
        self._stopping, self._one_ended = threading.Event(), threading.Event()
        self._watchers: list[threading.Thread] = []

    @property
    def entries(self) -> list[ServerEntry]:
        return [replica.entry for replica in self._replicas]

    @property
    def healthy(self) -> bool:
        return len(self._replicas) == self.keys.replicas and self.death() is None

    @property
    def node_ids(self) -> set[str]:
        return {replica.node_id for replica in self._replicas}

    def gpu_samples(self) -> list[GpuSample]:
        return [sample for replica in self._replicas for sample in replica.gpus]

    def death(self, wait_s: float = 0) -> str | None:
        """How a server ended, with the end of its log, if one has."""
        self._one_ended.wait(wait_s)
        for number, replica in enumerate(self._replicas):
            if replica.ending is not None:
                tail = [
                    f"  | {one_line(line, 300)}" for line in list(replica.log)[-_LOG_LINES_SHOWN:]
                ]
                told = f"server {number} on {replica.entry.node} {replica.ending}."
                return "\n".join([f"{told} Its log ends:", *tail]) if tail else told
        return None

    def start(self) -> None:
        serve, gpus = self.keys, engines.gpus_per_replica(self.keys)
        command = engines.command(serve)
        bundle: dict[str, float] = {"GPU": gpus} if gpus else {"memory": 1}
        if serve.accelerator:
            bundle[f"accelerator_type:{serve.accelerator}"] = 0.001
        each = counted(gpus, f"{serve.accelerator} GPU" if serve.accelerator else "GPU")
        needed = f"{counted(serve.replicas, 'replica')} of {each} on one node each"
        remedy = "Change serve.gpus, serve.replicas or serve.accelerator, add nodes"
        self._group = reserve([bundle] * serve.replicas, {}, "PACK", self._wait_s, needed, remedy)
        placed = placement_group_table(self._group)["bundles_to_node_id"]
        by_id = {node.id: node for node in nodes()}

        # An embedded Ray's workers have a stand-in for the home folder, where models are cached.
        env = ({"HOME": str(Path.home())} if is_embedded() else {}) | serve.env
        starting = []
        for number in range(serve.replicas):
            node = by_id[placed[number]]
            host = "127.0.0.1" if is_embedded() else node.address
            actor = start_actor(ServerActor, self._group, number, num_cpus=0, num_gpus=gpus)
            starting.append(
                (actor, node, host, actor.start.remote(command, host, serve.venv, env, gpus))
            )
        for actor, node, host, pending in starting:
            try:
                started = ray.get(pending, timeout=serve.start_timeout)
            except RayError as error:
                reason = one_line(redact(str(error), self._secrets)[-400:], 400)
                raise InputError(
                    f"the serving actor on {node.name} did not start: {reason}"
                ) from None
            url = str(URL.build(scheme="http", host=host, port=started.port))
            entry = ServerEntry(
                started.node, url, started.devices, masked_setting("command", command)
            )
            self._replicas.append(replica := _Replica(actor, node.id, entry))
            self._watchers.append(threading.Thread(target=self._watch, args=[replica], daemon=True))
            self._watchers[-1].start()
            if started.gpu_problem:
                self.warnings.append(f"No GPU readings from {started.node}: {started.gpu_problem}.")
        self._await_health()

    def save_logs(self, folder: Folder) -> None:
        for number, replica in enumerate(self._replicas):
            folder.write(f"logs/server-{number}.log", "".join(list(replica.log)).encode())

    def stop(self) -> None:
        self._stopping.set()
        for pending in [replica.actor.stop.remote() for replica in self._replicas]:
            with suppress(RayError):  # then the actor is gone, and its watchdog does the rest
                ray.get(pending, timeout=10)
        for watcher in self._watchers:
            watcher.join(2)
        if self._group is not None:
            remove_placement_group(self._group)  # which also ends the actors in it
            self._group = None

    def _await_health(self) -> None:
        serve, began = self.keys, monotonic()
        say(f"Starting {counted(serve.replicas, f'{serve.engine} server')}.")
        waiting, tell_at = list(self._replicas), began + 10
        key = engines.api_key(serve)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        while True:
            urls = [replica.entry.url + "/" + serve.health_path.lstrip("/") for replica in waiting]
            answers = fetch(Target([]), [Call(Endpoint(u, u, headers), u) for u in urls], 10)
            # A server with no such route is up once it says so.
            waiting = [
                r for r, a in zip(waiting, answers, strict=True) if a.status not in (200, 404)
            ]
            if waiting and monotonic() - began > serve.start_timeout:
                limit = f"{serve.start_timeout:g} s (serve.start_timeout)"
                waiting[0].ending = f"was not healthy within {limit}"
            if (death := self.death()) is not None:
                raise TargetError(death)
            if not waiting:
                return
            if monotonic() > tell_at:
                last = one_line(waiting[0].log[-1], 120) if waiting[0].log else "no output yet"
                say(f"  {monotonic() - began:4.0f} s, {len(waiting)} still starting: {last}")
                tell_at += 10
            sleep(0.2)

    def _watch(self, replica: _Replica) -> None:
        while replica.ending is None and not self._stopping.is_set():
            try:
                poll: Poll = ray.get(replica.actor.poll.remote(_POLL_S), timeout=_SILENT_S)
            except RayError as error:
                cut_off = isinstance(error, GetTimeoutError)
                replica.ending = "was cut off" if cut_off else "was lost with its actor or node"
                break
            replica.log += [
                redact(line.decode(errors="replace"), self._secrets) for line in poll.log
            ]
            replica.gpus = poll.gpus
            if poll.exit_status is not None:
                replica.ending = _ending(poll.exit_status)
        self._one_ended.set()


def _ending(status: int) -> str:
    if status < 0:
        return f"was killed by signal {-status}"
    advice = " (is it installed? see serve.venv)" if status == 127 else ""
    return f"exited with status {status}{advice}"
