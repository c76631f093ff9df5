"""Which of a client's requests are measured, and how long it goes on sending and waiting for them."""

import math

from workers.client.counters import Counters
from workers.client.request import Request
from workers.model.assignment import USUAL_DRAIN_S, Assignment

_NEVER_NS = 2**63


class Window:
    """Times are on the driver's clock."""

    def __init__(self, assignment: Assignment, start_ns: int) -> None:
        self._assignment, self._start = assignment, assignment.start
        self.start_ns, self.since_ns = start_ns, start_ns + int(assignment.warmup_s * 1e9)
        self.stop_ns = self.last_ns = _NEVER_NS  # of measured requests, and of any
        if assignment.stop_s is not None:
            self.stop_ns = start_ns + int(assignment.stop_s * 1e9)
            self.last_ns = self.stop_ns + int(self._start.cooldown_s * 1e9)
        self.open: dict[Request, int] = {}  # the measured requests, and when each was due
        self._quickest_ns = math.inf  # until any output

    def in_warmup(self, due_ns: int) -> bool:
        return self._assignment.warmup_s > 0 and due_ns < self.since_ns

    def holds(self, due_ns: int) -> bool:
        """A counted run measures every request that it has counted."""
        counted = self._assignment.quota is not None
        return due_ns < self.stop_ns and (counted or not self.in_warmup(due_ns))

    def holds_back(self, due_ns: int, counters: Counters) -> bool:
        """Whether this load is of our own choosing, and would only lengthen a queue.

        The measured requests might otherwise never be reached.
        """
        ours = due_ns >= self.stop_ns or (self._start.warmup_s and due_ns < self.since_ns)
        served, most = (
            counters.started - counters.ended - counters.waiting,
            self._start.most_waiting,
        )
        return bool(ours) and most is not None and counters.waiting > served + most

    def closed(self, request: Request) -> None:
        self.open.pop(request, None)
        if request.status == "ok":
            first_ns = next(iter(request.decoder.reply.chunk_ns), request.end_ns)
            self._quickest_ns = min(self._quickest_ns, first_ns - request.started_ns)

    @property
    def drained_ns(self) -> int:
        """Until when we wait for any request. One that is within its limits has not missed yet."""
        every = self._assignment.limits_ms, *(each.limits_ms for each in self._assignment.senders)
        limits_ms = [limit_ms for each in every for limit_ms in (each or {}).values()]
        usual_s = max([USUAL_DRAIN_S, *(limit_ms / 1000 for limit_ms in limits_ms)])
        drain_s = self._assignment.drain_s
        return self.stop_ns + int((usual_s if drain_s is None else drain_s) * 1e9)

    def is_worth_waiting(self, now_ns: int) -> bool:
        """Past that, we wait while no measured request is queued, unless `load.drain` is set.

        One with no output yet counts as queued if another's came in under half the time.
        """
        if not self.open or now_ns < self.drained_ns:
            return bool(self.open)
        silent = [due_ns for each, due_ns in self.open.items() if not each.decoder.reply.chunk_ns]
        unknown = self._assignment.target.stream and math.isinf(self._quickest_ns)
        queued = silent and (unknown or now_ns - min(silent) > 2 * self._quickest_ns)
        return self._assignment.drain_s is None and not queued
