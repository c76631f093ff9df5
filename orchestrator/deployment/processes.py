"""One process of a deployment, as the driver sees it: a rank of a replica, or the router."""

import os
import re
import threading
from collections import deque
from pathlib import Path

from yarl import URL

from orchestrator.cluster.actors import Actor, Lost, answer
from orchestrator.cluster.connect import in_job, is_embedded
from orchestrator.cluster.placement import Node
from orchestrator.console import one_line
from orchestrator.deployment.engines import Launch
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve
from orchestrator.scenario.secrets import masked_setting
from orchestrator.store.manifest import ServerEntry
from workers.model.target import redact
from workers.serving.actor import Place, Poll
from workers.serving.gpus import GpuSample

_POLL_S, _SILENT_S = 0.5, 20
_MOST_LOG_LINES, _LINES_SHOWN = 100_000, 15


def filled(launch: Launch, names: dict[str, str]) -> Launch:
    def fill(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: names.get(match[1], match[0]), text)

    return Launch(list(map(fill, launch.arguments)), {k: fill(v) for k, v in launch.env.items()})


class Process:
    def __init__(
        self, name: str, actor: Actor, node: Node, serve: Serve, secrets: list[str]
    ) -> None:
        self.name, self.node = name, node
        self.host = "127.0.0.1" if is_embedded() else node.address
        self.log = deque[str](maxlen=_MOST_LOG_LINES)
        self.gpus: list[GpuSample] = []
        self.ending: str | None = None  # how it ended, if we did not end it
        self.running = False  # whether it should be running; `ending` says if it has died
        self._actor, self._serve, self._secrets = actor, serve, secrets
        self._finding_place = actor.call("place", self.host)
        self._watcher: threading.Thread | None = None
        self._command: list[str] = []

    @property
    def place(self) -> Place:
        try:
            found: Place = answer(self._finding_place, self._serve.start_timeout)
        except (Lost, OSError) as error:
            reason = one_line(redact(str(error.__cause__ or error), self._secrets)[-400:], 400)
            raise InputError(f"no serving actor started on {self.node.name}: {reason}") from None
        return found

    @property
    def url(self) -> str:
        return str(URL.build(scheme="http", host=self.host, port=self.place.port))

    @property
    def entry(self) -> ServerEntry:
        shown = masked_setting("command", self._command)
        return ServerEntry(self.place.node, self.url, self.place.devices, shown)

    def start(self, launch: Launch, names: dict[str, str]) -> None:
        place, serve = self.place, self._serve
        own = {"host": self.host, "port": str(place.port), "side_port": str(place.side_port)}
        launch = filled(Launch(launch.arguments, launch.env | serve.env), names | own)
        # An embedded Ray's workers have a temporary $HOME, but models are cached in the real one.
        env = ({"HOME": str(Path.home())} if is_embedded() else {}) | launch.env
        folder = "." if in_job() else os.getcwd()  # a job's folder is on each node already
        self._command, self.ending, self.running = launch.arguments, None, True
        try:
            answer(self._actor.call("start", launch.arguments, serve.venv, env, folder), _SILENT_S)
        except Lost as how:
            self.ending = f"was lost: its actor {how}"
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def signal(self, name: str) -> None:
        """Send a signal to the process and all its descendants."""
        self.running &= name != "SIGKILL"
        self._actor.call("signal", name)

    def ask_to_stop(self) -> None:
        self.running = False
        self._actor.call("stop")

    def wait(self) -> None:
        """Wait for the process to end. If its actor is lost, its watchdog ends it."""
        if self._watcher is not None:
            self._watcher.join(40)

    def death_message(self) -> str:
        tail = [f"  | {one_line(line, 300)}" for line in list(self.log)[-_LINES_SHOWN:]]
        told = f"{self.name} on {self.node.name} {self.ending}."
        return "\n".join([f"{told} Its log ends:", *tail]) if tail else told

    def _watch(self) -> None:
        ending = self.ending
        while ending is None:
            try:
                poll: Poll = answer(self._actor.call("poll", _POLL_S), _SILENT_S)
            except Lost as how:
                ending = f"was lost: its actor {how}"
                break
            self.log += [redact(line.decode(errors="replace"), self._secrets) for line in poll.log]
            self.gpus = poll.gpus
            ending = _ending(poll.exit_status) if poll.ended else None
        if self.running:
            self.ending = self.ending or ending


def _ending(status: int | None) -> str:
    if status is None:
        return "was stopped by tokenstorm, because its watchdog process was killed"
    if status < 0:
        return f"was killed by signal {-status}"
    advice = " (is it installed? see serve.venv)" if status == 127 else ""
    return f"exited with status {status}{advice}"
