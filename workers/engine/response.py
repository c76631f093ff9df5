"""The answer to one request. Its bytes are made only when they are taken."""

from array import array
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from workers.engine import wording
from workers.engine.scheduler import Engine, Job
from workers.engine.wording import Ask
from workers.model.target import SIMULATOR

JSON = "application/json"


class Taken(NamedTuple):
    events: list[bytes]  # a stream's events, or the one body of any other response
    times_ns: "array[int]"  # when each was sent
    ended: bool  # these are the last, and the response is whole
    dropped: bool  # these are the last, and then the connection broke


class Response:
    """One whose body is known at once, such as an error; or one that was dropped before it began.

    The head of a stream is sent at once, and any other head with its body.
    """

    streamed = False

    def __init__(self, status: int, now_ns: int, body: bytes = b"", kind: str = JSON) -> None:
        self.status, self.headers = status, {"Server": SIMULATOR, "Content-Type": kind}
        self.end_ns: int | None = now_ns  # when it ended or was dropped
        self.dropped = False
        self._body = body

    def take(self) -> Taken:
        """What has been sent since the last call."""
        if self.end_ns is None or self.dropped:
            return Taken([], array("q"), False, self.dropped)
        events, self._body = [self._body] if self._body else [], b""
        return Taken(events, array("q", [self.end_ns] * len(events)), True, False)


OnNews = Callable[[Response], None]


class Generation(Response):
    """One that an engine writes, with a job for each choice."""

    def __init__(
        self, ask: Ask, opening: str, jobs: list[Job], engine: Engine, now_ns: int, on_news: OnNews
    ) -> None:
        super().__init__(200, now_ns, kind="text/event-stream" if ask.stream else JSON)
        self.end_ns, self.streamed = None, ask.stream
        self.ask, self.jobs, self.arrived_ns, self.on_news = ask, jobs, now_ns, on_news
        self.begun = False  # it has its first token
        self._opening, self._engine = opening, engine
        self._taken = [0] * len(jobs)  # tokens of each
        self._closed = False

    def take(self) -> Taken:
        ended = self.end_ns is not None and not self.dropped
        events, times_ns = self._new_tokens() if self.streamed else ([], array("q"))
        if self.end_ns is not None and ended and not self._closed:
            self._closed, cached = True, self.jobs[0].cached_tokens
            if self.streamed:
                events += wording.closing_events(self.ask, cached)
            else:
                events.append(wording.whole_answer(self.ask, self._opening, cached))
            times_ns.fromlist([self.end_ns] * (len(events) - len(times_ns)))
        return Taken(events, times_ns, ended, self.dropped)

    def _new_tokens(self) -> "tuple[list[bytes], array[int]]":
        events, times_ns = list[bytes](), array("q")
        for choice, job in enumerate(self.jobs):
            start, all_ns = self._taken[choice], self._engine.times_ns(job)
            if start < len(all_ns):
                events += wording.token_events(self.ask, self._opening, choice, start, len(all_ns))
                times_ns += all_ns[start:]
                self._taken[choice] = len(all_ns)
        if len(self.jobs) > 1:
            in_order = sorted(zip(times_ns, events, strict=True), key=itemgetter(0))
            return [event for _, event in in_order], array("q", sorted(times_ns))
        return events, times_ns
