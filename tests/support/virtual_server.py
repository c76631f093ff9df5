"""A scripted server for runs in virtual time. It keeps every request that it is sent.

A script is a function from a `Request` to an `Answer`, whose writes have times in milliseconds from
the request's arrival. `server.py` is the same on a real socket.

Records keep a chunk's time to 256 ns, so a latency comes out exact if it is a multiple of 4 ms.
"""

import json
from array import array
from collections import deque
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from tests.support.server import DONE, Received, token, usage
from workers.engine.response import Response, Taken
from workers.engine.scheduler import NEVER

MS = 1_000_000


@dataclass
class Answer:
    writes: list  # of (ms, text or bytes)
    status: int = 200
    headers: dict = field(default_factory=dict)
    then: str = "end"  # after the last write: "end" the body, "drop" the connection, or "hang"


@dataclass
class Request(Received):
    headers: dict
    body: dict
    replica: int
    arrived_ns: int
    hung_up_ns: int | None = None

    @property
    def id(self):
        return self.headers["x-request-id"]

    def stream(self, tokens=None, first_ms=20, gap_ms=5):
        """A good answer, by default of the length that was asked for."""
        tokens = tokens or self.body.get("max_tokens") or 4
        writes = [
            (first_ms + n * gap_ms, token(f" w{n}", "length" if n == tokens - 1 else None))
            for n in range(tokens)
        ]
        return Answer(
            [*writes, (writes[-1][0], usage(len(str(self.prompt).split()), tokens) + DONE)]
        )


def error(status, message, after_ms=1, **headers):
    body = json.dumps({"error": {"message": message}})
    return Answer([(after_ms, body)], status, {"Content-Type": "application/json"} | headers)


SILENCE = Answer([], then="hang")


class Scripted:
    def __init__(self, script=Request.stream):
        self.script, self.seen, self._replicas = script, [], count()

    @property
    def load(self):
        """The requests of the load, without the idle canaries, in plan order."""
        return sorted((r for r in self.seen if "probe" not in r.id), key=lambda r: r.index)

    def arrivals_ms(self):
        """When each request of the load came, counted from the first."""
        return [(each.arrived_ns - self.load[0].arrived_ns) / MS for each in self.load]

    def new_service(self, _settings):
        return _Service(self, next(self._replicas))


class _Response(Response):
    streamed = True

    def __init__(self, request, answer, on_news):
        super().__init__(answer.status, 0, kind="text/event-stream")
        self.headers |= answer.headers
        self.request, self.on_news, self.end_ns, self._then = request, on_news, None, answer.then
        self.unsent = deque(
            (request.arrived_ns + round(ms * MS), data.encode() if isinstance(data, str) else data)
            for ms, data in answer.writes or [(0, b"")]
        )
        self._sent = []

    def send_until(self, now_ns):
        while self.unsent and self.unsent[0][0] <= now_ns:
            self._sent.append(self.unsent.popleft())
            if not self.unsent and self._then != "hang":
                self.end_ns, self.dropped = self._sent[-1][0], self._then == "drop"

    def take(self):
        sent, self._sent = [(at_ns, data) for at_ns, data in self._sent if data], []
        ended = self.end_ns is not None and not self.dropped
        times_ns = array("q", [at_ns for at_ns, _ in sent])
        return Taken([data for _, data in sent], times_ns, ended, self.dropped)


class _Service:
    """The part of the engine's `Service` that a virtual run calls."""

    alive = True
    next_step_ns = NEVER  # every write is news, so nobody need poll for one

    def __init__(self, server, replica):
        self._server, self._replica = server, replica
        self._due, self._order = [], count()  # a heap of responses, by their next writes

    @property
    def next_news_ns(self):
        return self._due[0][0] if self._due else None

    def submit(self, path, headers, body, now_ns, on_news):
        if "x-request-id" not in headers:
            return Response(404, now_ns, b"no such route")
        self._server.seen.append(
            request := Request(headers, json.loads(body), self._replica, now_ns)
        )
        self._schedule(response := _Response(request, self._server.script(request), on_news))
        return response

    def advance(self, now_ns):
        while self._due and self._due[0][0] <= now_ns:
            response = heappop(self._due)[2]
            response.send_until(now_ns)
            self._schedule(response)
            response.on_news(response)

    def abort(self, response, now_ns):
        self.advance(now_ns)
        if response.end_ns is None:
            response.request.hung_up_ns = now_ns
            response.unsent.clear()

    def metrics(self, replica=None):
        return ""

    def _schedule(self, response):
        if response.unsent:
            heappush(self._due, (response.unsent[0][0], next(self._order), response))
