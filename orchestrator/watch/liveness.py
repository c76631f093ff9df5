"""Tells a target that has died from one that is only overloaded.

An overloaded server still says something to somebody, if only a 503. So only when no client
has heard a byte for a while do we ask the server ourselves. Any HTTP answer
means that it lives. A refused connection soon means that it does not. Silence takes longer to
judge, since a simple server cannot answer while it works on a long request.
"""

from collections import deque
from concurrent.futures import Future
from typing import NamedTuple

from orchestrator.clock import Clock
from orchestrator.console import counted
from orchestrator.scenario.endpoints import route_url
from workers.client.counters import Counters
from workers.model.target import Target
from workers.transport.fetch import Fetch, HttpRequest, HttpResponse

_ASK_AFTER_S = 2
_REFUSED_S = 8
_SILENT_S = 60
_SILENT_WITH_FAILURES_S = 15  # less, since requests are already timing out
_BEFORE_S = 5


class _Moment(NamedTuple):
    elapsed_s: float
    started: int
    in_flight: int
    cancelled: int


class Liveness:
    def __init__(self, target: Target, start_ns: int, clock: Clock, fetch: Fetch) -> None:
        self._clock, self._fetch = clock, fetch
        self._target, self._start_ns = target, start_ns
        self._alive_s = 0.0  # when we last knew it alive, or had no reason to ask
        self._heard_s: float | None = None
        self._failed_when_alive = self._our_errors = 0
        self._before = deque([_Moment(0, 0, 0, 0)])
        self._asking: Future[list[HttpResponse]] | None = None

    def death(self, elapsed_s: float, counters: Counters) -> str | None:
        failed, in_flight = counters.failed, counters.started - counters.ended
        heard_s = (counters.heard_ns - self._start_ns) / 1e9
        if heard_s > (self._heard_s or 0):
            self._heard_s, self._alive_s = heard_s, max(heard_s, self._alive_s)
            self._failed_when_alive = failed
            self._before.append(_Moment(elapsed_s, counters.started, in_flight, counters.cancelled))
            while len(self._before) > 2 and self._before[1].elapsed_s < elapsed_s - _BEFORE_S:
                self._before.popleft()
        failing = failed > self._failed_when_alive
        # When our own machine is out of ports or files, silence says nothing of the server.
        ours, self._our_errors = self._our_errors, counters.our_errors
        if (not in_flight and not failing) or self._our_errors > ours:
            self._alive_s = elapsed_s

        silent_s = elapsed_s - self._alive_s
        if self._asking is None:
            if silent_s > (_ASK_AFTER_S if failing else _SILENT_S / 2):
                self._asking = self._clock.in_background(self._ask)
        elif self._asking.done():
            answers, self._asking = self._asking.result(), None
            if any(answer.status for answer in answers):
                self._alive_s, self._failed_when_alive = elapsed_s, failed
            elif silent_s > _silence_allowed_s(answers, failing):
                return self._death_message()
        return None

    def death_at_end(self, counters: Counters) -> str | None:
        if not counters.last_unanswered:
            return None
        answers = self._ask()
        return None if any(a.status or a.timed_out for a in answers) else self._death_message()

    def lately(self) -> str:
        """What the load was doing when the server was last heard."""
        first, last = self._before[0], self._before[-1]
        span_s = max(last.elapsed_s - first.elapsed_s, 1e-3)
        return (
            f"In the {span_s:.0f} s before, "
            f"it was sent {(last.started - first.started) / span_s:,.1f} requests/s "
            f"with up to {max(moment.in_flight for moment in self._before):,} in flight, and "
            f"we cancelled {counted(last.cancelled - first.cancelled, 'request')}."
        )

    def _ask(self) -> list[HttpResponse]:
        calls = [
            HttpRequest(each, route_url(each, "/v1/models")) for each in self._target.endpoints
        ]
        return self._fetch(self._target, calls, 3)

    def _death_message(self) -> str:
        if self._heard_s is None:
            return "The target never answered."
        when = f"{self._heard_s:.1f} s into the run"
        return f"The target died: it last answered {when}. {self.lately()}"


def _silence_allowed_s(answers: list[HttpResponse], failing: bool) -> float:
    if not failing:
        return _SILENT_S
    return _SILENT_WITH_FAILURES_S if any(answer.timed_out for answer in answers) else _REFUSED_S
