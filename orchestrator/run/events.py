"""Carries out the scenario's events at their times, and runs the engines' profiler over the window."""

import threading
from collections.abc import Callable
from functools import partial

from orchestrator.clock import now_ns
from orchestrator.console import one_line, waiting
from orchestrator.deployment.controls import profile
from orchestrator.deployment.servers import Servers
from orchestrator.errors import TokenstormError
from orchestrator.findings import Finding
from orchestrator.run.prepare import Prepared
from orchestrator.scenario.endpoints import parse_url, plain_endpoint
from orchestrator.scenario.schema import Event
from orchestrator.scenario.shapes import replicas_of_events
from orchestrator.store.manifest import EventEntry
from workers.transport.fetch import HttpRequest, fetch

_HTTP_S = 30


def check_urls(events: list[Event]) -> None:
    for place, event in enumerate(events):
        if event.url is not None:
            parse_url(event.url, f"events[{place}].url")


class Events:
    """Each has a thread, so that a slow one delays no other. They are entered in the manifest."""

    def __init__(
        self, prepared: Prepared, servers: Servers | None, announce: Callable[[str], None]
    ) -> None:
        self._prepared, self._manifest, self._servers = prepared, prepared.manifest, servers
        self._announce, self._over = announce, threading.Event()
        scenario = prepared.scenario
        pairs = zip(scenario.events, replicas_of_events(scenario), strict=True)
        jobs: list[Callable[[], None]] = [partial(self._carry_out, *pair) for pair in pairs]
        jobs += [self._profile] * scenario.telemetry.profile
        self._threads = [threading.Thread(target=job, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    @property
    def begun(self) -> bool:
        return bool(self._manifest.events)

    def close(self) -> None:
        """A paused replica goes on. One that is still starting is not waited for."""
        self._over.set()
        for thread in self._threads:
            thread.join(0.2)
        if missed := len(self._prepared.scenario.events) - len(self._manifest.events):
            message = f"The run ended before {missed} of its events."
            self._manifest.findings.append(Finding("events", message, "Raise load.duration."))

    @waiting("Waiting for the profile to be written")
    def await_profile(self) -> None:
        self._threads[-1].join()

    def _reached(self, at_s: float) -> bool:
        return not self._over.wait(at_s - (now_ns() - self._manifest.start_ns) / 1e9)

    def _carry_out(self, event: Event, replica: int | None) -> None:
        if not self._reached(at_s := event.at or 0):
            return
        self._manifest.events.append(entry := EventEntry(event.action or "", now_ns(), replica))
        self._announce(
            f"Event at {at_s:g} s: {event.action}"
            + ("" if event.url else f" replica {replica}")
            + "."
        )
        try:
            if self._servers is None or replica is None or event.url:
                entry.error = self._call(event)
            elif event.action == "add":
                self._servers.add(replica)
                entry.until_ns = None if self._over.is_set() else now_ns()
            else:
                self._servers.signal(replica, "SIGSTOP" if event.duration else "SIGKILL")
                if event.duration:
                    self._reached(at_s + event.duration)
                    self._servers.signal(replica, "SIGCONT")
                    entry.until_ns = now_ns()
        except TokenstormError as error:
            entry.error = one_line(str(error))
        if entry.error and not self._over.is_set():
            message = f"The event at {at_s:g} s did not work: {entry.error}."
            self._manifest.findings.append(Finding("events", message, figures=("events",)))

    def _call(self, event: Event) -> str | None:
        endpoint = plain_endpoint(parse_url(event.url or "", "events"))
        call = HttpRequest(endpoint, endpoint.url, event.body or None, event.method.upper())
        status = fetch(self._prepared.replicas, [call], _HTTP_S)[0].status
        return (
            None if status and status < 400 else f"{endpoint.label} answered {status or 'nothing'}"
        )

    def _profile(self) -> None:
        replicas, stop_s = self._prepared.replicas, self._prepared.plan.stop_s
        if not self._reached(self._prepared.scenario.load.warmup):
            return
        if not (problem := profile(replicas, "/start_profile")):
            self._reached(stop_s or threading.TIMEOUT_MAX / 2)
            problem = profile(replicas, "/stop_profile")
        message = problem or "The engines' profiler ran during the window, which slows them."
        self._manifest.findings.append(Finding("profiled", message, figures=("latency_ms",)))
