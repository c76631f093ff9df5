"""Ends a run once the server has stopped taking our key."""

from collections.abc import Callable

from orchestrator.judge.refusals import is_lasting
from orchestrator.store.summary import KeyRefusals
from workers.client.counters import Counters

_LASTING_S, _FEWEST = 3, 5  # a gateway's check of keys may fail for a moment


class RefusedKey:
    def __init__(self, start_ns: int, patience_s: Callable[[], float] = float) -> None:
        """`patience_s` is how long a new key may take to come."""
        self._start_ns, self._patience_s = start_ns, patience_s
        # The last round after which no request that was sent got an answer.
        self._since_s, self._started, self._refusals = 0.0, 0, 0

    def has_lasted(self, elapsed_s: float, counters: Counters) -> bool:
        count, sent = counters.key_refusals - self._refusals, counters.started - self._started
        answered_s = (counters.newest_answered_ns - self._start_ns) / 1e9
        if not count or answered_s >= self._since_s:
            self._since_s = max(0, elapsed_s)
            self._started, self._refusals = counters.started, counters.key_refusals
            return False
        found = KeyRefusals(self._since_s, count, sent, self._refusals, self._started)
        return (
            elapsed_s - self._since_s > _LASTING_S + self._patience_s()
            and count >= _FEWEST
            and is_lasting(found)
        )
