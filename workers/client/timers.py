"""A client's clock and timers. Every time that a client reads or waits for comes from here.

In a real run they are a `Ticker`, which also accounts for how late we are. In virtual time nothing
is ever late, which is what the defaults here say. Times are whole nanoseconds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from workers.client.counters import Counters
from workers.transport.interface import Transport


class Timers(ABC):
    # A stream is decoded in batches of about `reads_at_once`, with a pause between these bounds.
    reads_at_once: int
    least_pause_ns: int
    most_pause_ns = 2_000_000_000
    hand_over_ns = 400_000_000  # the longest that a record waits for others to share its batch

    def __init__(self, transport: Transport) -> None:
        self.transport, self.now_ns = transport, transport.now_ns
        self.counters = Counters()
        self.requests = 0  # that are open

    @abstractmethod
    async def until(self, when_ns: int) -> None:
        """Wait for a time at which something must be sent."""

    @abstractmethod
    def call_at(self, when_ns: int, work: Callable[[], None]) -> None:
        """For work that may be put off a little, so as not to delay a send."""

    @abstractmethod
    def stop(self) -> None:
        """Decode what has come, and call nothing more."""

    def call_in_a_lull(self, when_ns: int, work: Callable[[], None]) -> None:
        """For longer work, which waits a little for a moment with no send near."""
        self.call_at(when_ns, work)

    def soon_after(self, when_ns: int) -> int:
        """A good time for work that can wait."""
        return when_ns

    def ahead_of(self, due_ns: int) -> int:
        """When to hand over a request, which is early if the transport can send it by itself."""
        return due_ns

    def set_connecting(self, change: int) -> None:  # noqa: B027
        """Told +1 when a connection begins to open, and -1 when it has."""

    def lag_so_far_ns(self) -> int:
        """The sum of all the lateness of the event loop."""
        return 0

    def busy_for_ns(self) -> int:
        """How long it is since there was last nothing to do."""
        return 0

    def cpu_ns(self) -> int:
        """The CPU time that the process has used."""
        return 0
