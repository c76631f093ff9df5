"""How a timed run starts as if it had been running, and how it ends as if it went on."""

import math

from msgspec import Struct

# The sessions that are under way at the start are numbered from here, past any that a plan can hold.
JOINED = 10**9


class Pace(Struct, frozen=True):
    """Of one request to an idle server."""

    first_s: float
    token_s: float
    streamed: bool = True


class Start(Struct, frozen=True, kw_only=True):
    """The defaults are those of a run that starts as it is written."""

    answer_s: float = 0  # how long a request is expected to take, on average
    unit_s: float = 0  # the same for each unit of `Step.work`
    warmup_s: float = 0  # that we chose, for the server to fill
    ramp_s: float = 0  # over which a closed loop's slots open
    cooldown_s: float = 0  # the longest that load goes on for the sake of measured requests
    # We add no load of our own choosing while this many more requests wait than get tokens.
    most_waiting: float | None = None
    sessions: int = 0  # that are under way
    reserve: int = 0  # more of them, which join if answers turn out slower than expected
    busy_share: float = 0  # of a session's length, spent waiting for answers
    longest_s: float = 0  # of a session
    indices: int = 0  # of requests, kept for each of them ahead of the plan's own
    priming_s: float = 0  # the longest that sending their contexts may take

    def sessions_for(self, slowdown: float) -> int:
        """How many would be under way, if answers took that many times as long as expected."""
        return math.floor(self.sessions * (1 + self.busy_share * (slowdown - 1)) + 0.5)
