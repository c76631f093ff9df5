"""A deployment's processes, as the driver sees them: the ranks of a replica, and the router."""

import os
import re
import threading
from collections import deque
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from yarl import URL

from orchestrator.cluster.actors import Actor, Lost, answer
from orchestrator.cluster.connect import in_job, is_embedded
from orchestrator.cluster.placement import Node
from orchestrator.console import one_line
from orchestrator.deployment.engines import Launch, Layout
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Serve
from orchestrator.scenario.secrets import masked_setting
from orchestrator.store.manifest import ServerEntry
from workers.model.target import redact
from workers.serving.actor import Place, Poll, Setting
from workers.serving.gpus import GpuSample, Memory
from workers.serving.network import Address
from workers.serving.survey import Asked, Survey

_POLL_S, _SILENT_S = 0.5, 20
_MOST_LOG_LINES, _LINES_SHOWN = 100_000, 15
_SURVEY_S = 150
# The last line of a Python traceback, and what other programs and CUDA say as they fail.
_EXCEPTION = re.compile(r"(^|[\s\]])[\w.]*(Error|Exception): \S")
_FAILURE = re.compile(r"(?i)out of memory|\b(error|fatal|panicked)\b.*\w{3}|failed to ")
_HARMLESS = re.compile(r"(?i)warn|\binfo\b|\bdebug\b")


def filled(launch: Launch, names: dict[str, str]) -> Launch:
    def fill(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: names.get(match[1], match[0]), text)

    env, defaults = ({k: fill(v) for k, v in own.items()} for own in (launch.env, launch.defaults))
    return Launch(list(map(fill, launch.arguments)), env, {k: v for k, v in defaults.items() if v})


def first_error(log: list[str]) -> int | None:
    """The number of that line. An engine's last lines often only say to look further up."""
    lines, is_ignored = list[tuple[int, str]](), False
    for number, line in enumerate(log):
        is_ignored |= "Exception ignored" in line  # by Python, up to the end of that traceback
        lines += [(number, line)] * (not (is_ignored or _HARMLESS.search(line[:80])))
        is_ignored &= not _EXCEPTION.search(line)
    # An engine also logs errors that it gets over, but with no traceback.
    traceback = next((n for n, line in lines if "Traceback (most recent call" in line), 0)
    raised = (n for n, line in lines if n >= traceback and _EXCEPTION.search(line))
    return next(chain(raised, (n for n, line in lines if _FAILURE.search(line))), None)


class Process:
    def __init__(
        self, name: str, actor: Actor, node: Node, serve: Serve, secrets: list[str]
    ) -> None:
        self.name, self.node = name, node
        self.is_local = is_embedded()
        self.host = "127.0.0.1" if self.is_local else node.address
        self.direct: list[str] = []  # the hosts of its deployment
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
            raise self._refusal(f"no serving actor started on {self.node.name}", error) from None
        return found

    @property
    def url(self) -> str:
        return str(URL.build(scheme="http", host=self.host, port=self.place.port))

    @property
    def entry(self) -> ServerEntry:
        shown = masked_setting("command", self._command)
        return ServerEntry(self.place.node, self.url, self.place.devices, shown)

    def filled(self, launch: Launch, names: dict[str, str]) -> Launch:
        """With `serve.env`, and with these names and its own address filled in."""
        place, env = self.place, launch.env | self._serve.env
        own = {"host": self.host, "port": str(place.port), "side_port": str(place.side_port)}
        own["interface"] = place.interface or ""
        return filled(Launch(launch.arguments, env, launch.defaults), names | own)

    def survey(self, asked: Asked, launch: Launch) -> Survey:
        found: Survey = self._ask("survey", asked, self._setting(launch))
        return found

    def gpu_memory(self) -> list[Memory]:
        return list(self._ask("gpu_memory")) if self.place.devices else []

    def stand_in(self, *, listening: bool) -> None:
        """Hold its ports open in the server's place, or let them go."""
        ports = {self.place.port, self.place.head_port, self.place.side_port}
        self._ask("stand_in", [(self.host, port) for port in ports if listening])

    def unreachable(self, addresses: list[Address]) -> dict[Address, str]:
        return dict(self._ask("unreachable", addresses))

    def start(self, launch: Launch) -> None:
        """`launch` is filled in."""
        self._command, self.ending, self.running = launch.arguments, None, True
        try:
            answer(self._actor.call("start", launch.arguments, self._setting(launch)), _SILENT_S)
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
        log = list(self.log)
        tail = [f"  | {one_line(line, 300)}" for line in log[-_LINES_SHOWN:]]
        told = f"{self.name} on {self.node.name} {self.ending}."
        if (first := first_error(log)) is not None:  # on the first line, which tables show
            told += f" Its first error, on line {first + 1:,}: {one_line(log[first], 500)}\n"
        return "\n".join([f"{told} Its log ends:", *tail]) if tail else told

    def _setting(self, launch: Launch) -> Setting:
        # An embedded Ray's workers have a temporary $HOME, but models are cached in the real one.
        env = ({"HOME": str(Path.home())} if self.is_local else {}) | launch.env
        folder = "." if in_job() else os.getcwd()  # a job's folder is on each node already
        return Setting(folder, self._serve.venv, env, launch.defaults, self.direct)

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            return answer(self._actor.call(method, *arguments), _SURVEY_S)
        except (Lost, OSError) as error:
            raise self._refusal(f"cannot check {self.node.name} before the start", error) from None

    def _refusal(self, what: str, error: Exception) -> InputError:
        reason = one_line(redact(str(error.__cause__ or error), self._secrets)[-400:], 400)
        return InputError(f"{what}: {reason}")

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


@dataclass
class Replica:
    layout: Layout
    ranks: list[Process]
    names: dict[str, str]  # to fill in, besides those of its own

    def launch(self, rank: int) -> Launch:
        head = self.ranks[0]
        names = {"head": head.host, "head_port": str(head.place.head_port)}
        names |= {"head_side_port": str(head.place.side_port), "rank": str(rank)}
        names |= {"nodes": str(len(self.ranks)), "role": self.layout.role or "both"}
        return self.ranks[rank].filled(self.layout.ranks[rank], self.names | names)

    def start(self) -> None:
        for rank, process in enumerate(self.ranks):
            process.start(self.launch(rank))

    @property
    def entry(self) -> ServerEntry:
        first, *others = [process.entry for process in self.ranks]
        return replace(first, role=self.layout.role, gpus=self.layout.gpus, ranks=others)


def _ending(status: int | None) -> str:
    if status is None:
        return "was stopped by tokenstorm, because its watchdog process was killed"
    if status < 0:
        return f"was killed by signal {-status}"
    advice = " (is it installed? see serve.venv)" if status == 127 else ""
    return f"exited with status {status}{advice}"
