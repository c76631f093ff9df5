"""Carries out the scenario's events at their times, and runs the engines' profiler over the window."""

from collections.abc import Callable

from msgspec.structs import replace

from orchestrator.clock import SideTask
from orchestrator.console import one_line, waiting
from orchestrator.deployment.controls import profile
from orchestrator.errors import TargetError, TokenstormError
from orchestrator.findings import Finding
from orchestrator.judge import remedies
from orchestrator.run.world import Facts, World
from orchestrator.scenario.endpoints import parse_url, plain_endpoint
from orchestrator.scenario.schema import Event
from orchestrator.scenario.shapes import replicas_of_events
from orchestrator.store.manifest import EventEntry
from orchestrator.store.summary import asked_of
from workers.transport.fetch import HttpRequest

_HTTP_S = 30
_YEAR_S = 365 * 86_400

_AFTER_LAST_S = 10  # of load, to see what the last event did


def check_urls(events: list[Event]) -> None:
    for place, event in enumerate(events):
        if event.url is not None:
            parse_url(event.url, f"events[{place}].url")


class Events:
    def __init__(
        self, world: World, facts: Facts, start_ns: int, announce: Callable[[str], None]
    ) -> None:
        self.findings: list[Finding] = []
        self._world, self._facts, self._start_ns, self._announce = world, facts, start_ns, announce
        self._entries: dict[int, EventEntry] = {}  # by their places in the scenario
        self._of_profile: list[Finding] = []
        self._closed, scenario = False, facts.scenario
        pairs = zip(scenario.events, replicas_of_events(scenario), strict=True)
        tasks = [self._carry_out(place, *pair) for place, pair in enumerate(pairs)]
        tasks += [self._profile()] if scenario.telemetry.profile else []
        self._stops = list(map(world.clock.start, tasks))

    @property
    def entries(self) -> list[EventEntry]:
        """Of those that have begun."""
        return list(self._entries.values())

    def close(self) -> None:
        """A paused replica goes on. One that is still starting is not waited for."""
        self._closed = True
        for stop in self._stops:
            stop(0.2)
        scenario = self._facts.scenario
        if missed := len(scenario.events) - len(self._entries):
            message = f"The run ended before {missed} of its events."
            last_s = max(event.at or 0 for event in scenario.events)
            asked = asked_of(scenario, steady=bool(self._facts.plan.stages))
            remedy = "Move them earlier."
            if asked.counted and (longer := remedies.longer(asked, round(last_s) + _AFTER_LAST_S)):
                remedy = f"Move them earlier, or use {longer}."
            self.findings.append(Finding("events", message, remedy))

    @waiting("Waiting for the profile to be written")
    def profiled(self) -> list[Finding]:
        self._stops[-1](None)
        return self._of_profile

    def _at_ns(self, at_s: float) -> int:
        return self._start_ns + round(at_s * 1e9)

    def _carry_out(self, place: int, event: Event, replica: int | None) -> SideTask:
        yield self._at_ns(at_s := event.at or 0)
        servers, now_ns = self._world.servers, self._world.clock.now_ns
        entry = self._entries[place] = EventEntry(event.action or "", now_ns(), replica)
        which = "" if event.url else f" replica {replica}"
        self._announce(f"Event at {at_s:g} s: {event.action}{which}.")
        try:
            if servers is None or replica is None or event.url:
                self._call(event)
            elif event.action == "add":
                servers.add(replica)
                self._entries[place] = entry if self._closed else replace(entry, until_ns=now_ns())
            elif event.duration:
                servers.signal(replica, "SIGSTOP")
                try:
                    yield self._at_ns(at_s + event.duration)
                finally:
                    servers.signal(replica, "SIGCONT")
                    self._entries[place] = replace(entry, until_ns=now_ns())
            else:
                servers.signal(replica, "SIGKILL")
        except TokenstormError as error:
            self._entries[place] = entry = replace(entry, error=one_line(str(error)))
            if not self._closed:
                message = f"The event at {at_s:g} s did not work: {entry.error}."
                self.findings.append(Finding("events", message, figures=("events",)))

    def _call(self, event: Event) -> None:
        endpoint = plain_endpoint(parse_url(event.url or "", "events"))
        call = HttpRequest(endpoint, endpoint.url, event.body or None, event.method.upper())
        status = self._world.fetch(self._facts.replicas, [call], _HTTP_S)[0].status
        if not status or status >= 400:
            raise TargetError(f"{endpoint.label} answered {status or 'nothing'}")

    def _profile(self) -> SideTask:
        facts = self._facts
        replicas = facts.admin or facts.replicas
        yield self._at_ns(facts.plan.load.warmup)
        problem = profile(replicas, "/start_profile")
        try:
            if not problem:
                yield self._at_ns(facts.plan.stop_s or _YEAR_S)
        finally:
            problem = problem or profile(replicas, "/stop_profile")
            message = problem or "The engines' profiler ran during the window, which slows them."
            self._of_profile.append(Finding("profiled", message, figures=("latency_ms",)))
