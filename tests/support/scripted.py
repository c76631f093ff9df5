"""One request through the real client, against a script of timed reads. It needs no socket."""

import asyncio

from tests.support.folders import START_NS, ns
from tests.workers.test_decoder import HEAD, chunked
from workers.client.recorder import Recorder
from workers.client.request import Request
from workers.client.timers import Timers
from workers.dialects.query import Query
from workers.model.assignment import Assignment
from workers.model.record import Record
from workers.model.target import Endpoint, Target
from workers.transport import repeats
from workers.transport.connection import Connection, Reads
from workers.transport.pool import Pool


class _Script(Connection):
    """A transport, its connector and its only connection, which has all its reads at once."""

    closed, skim = False, staticmethod(repeats.skim)

    def __init__(self, reads):
        super().__init__("script")
        self._reads = [reads]

    def now_ns(self):
        return START_NS

    def connector(self, endpoint, target):
        return self

    async def connect(self):
        return self, 0

    def keep_ticket(self, connection):
        pass

    drop = keep_ticket

    def send(self, data):
        asyncio.get_running_loop().call_soon(self.on_urgent)
        return START_NS

    def take_reads(self):
        return self._reads.pop()


class _StoppedTimers(Timers):
    reads_at_once = least_pause_ns = 1

    async def until(self, when_ns):
        pass

    def call_at(self, when_ns, work):
        pass

    def stop(self):
        pass


def recorded(writes, asked=None, unread_ms=0, **target):
    """The record of a request whose body came as `writes`, which are pairs of a time in ms and text.

    We read each write up to `unread_ms` late.
    """
    writes = sorted(writes, key=lambda write: write[0])
    data = [HEAD, *(chunked(text, head=b"", end=b"") for _, text in writes), b"0\r\n\r\n"]
    times_ns = [START_NS + ns(at_ms) for at_ms, _ in [(0, ""), *writes, writes[-1]]]
    script = _Script(Reads.of(data, times_ns, [at - ns(unread_ms) for at in times_ns]))
    target, timers = Target([Endpoint("http://127.0.0.1/", "it")], **target), _StoppedTimers(script)
    request = Request(target, timers)
    asyncio.run(request.run(Pool(target.endpoints[0], target, script), b""))
    record = Record("r", 0, 0, False, START_NS, START_NS, planned_output_tokens=asked)
    Recorder(Assignment("r", target, []), timers).complete(
        record, request, Query("m", [], asked), 0
    )
    return record
