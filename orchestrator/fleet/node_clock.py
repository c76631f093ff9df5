"""A node's monotonic clock, which its clients share, measured against the driver's."""

from collections.abc import Callable
from contextlib import suppress

from orchestrator.cluster.actors import Callee, Lost, answer
from orchestrator.store.manifest import ClockReading

_MOST_READINGS = 32


class NodeClock:
    def __init__(self, now_ns: Callable[[], int]) -> None:
        self._now_ns = now_ns
        self.offset_ns = 0  # added to it, this gives the driver's clock
        self.uncertainty_ns = 0
        self.readings: list[ClockReading] = []
        self.read_ns = 0

    def read(self, client: Callee, probes: int, timeout_s: float) -> None:
        """Take the quickest of several round trips. The client read its clock somewhere within it."""
        trips = []
        with suppress(Lost):
            for _ in range(probes):
                asked_ns = self._now_ns()
                steady_ns, wall_ns = answer(client.call("clocks_ns"), timeout_s)
                half_ns = (self._now_ns() - asked_ns) // 2
                at_ns = asked_ns + half_ns
                trips.append(ClockReading(at_ns, at_ns - steady_ns, wall_ns - at_ns, half_ns))
        self.read_ns = self._now_ns()
        if trips:
            self._note(min(trips, key=lambda trip: trip.uncertainty_ns))

    def _note(self, reading: ClockReading) -> None:
        """The offset changes only when a reading differs from it by more than the uncertainty."""
        drift_ns = abs(reading.offset_ns - self.offset_ns)
        if not self.readings:
            self.offset_ns, self.uncertainty_ns = reading.offset_ns, reading.uncertainty_ns
        elif drift_ns > reading.uncertainty_ns + self.readings[0].uncertainty_ns:
            self.offset_ns = reading.offset_ns
            self.uncertainty_ns = max(self.uncertainty_ns, drift_ns + reading.uncertainty_ns)
        if len(self.readings) >= _MOST_READINGS:
            del self.readings[1::2]
        self.readings.append(reading)
