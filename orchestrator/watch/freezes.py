"""Says so while a run goes, if a server that was answering stops doing so altogether."""

from orchestrator.console import counted
from workers.client.counters import Counters

_SHORTEST_S, _TIMES_USUAL = 2, 2
_FEWEST_OPEN = 4  # fewer may all be slow by chance
_MOST_FREEZES = 3  # after which such silences count as this server's way of working


class Freezes:
    def __init__(self) -> None:
        self.frozen = False
        self.suspected = False  # the server has been silent for longer than ever before
        self.last_ended_s = 0.0
        self._progress, self._heard_s, self._usual_s, self._count = 0, 0.0, 0.0, 0

    def news(self, elapsed_s: float, counters: Counters) -> str | None:
        """A line to say when a freeze begins, and when it ends."""
        progress, open_ = counters.chunks + counters.ok, counters.started - counters.ended
        silent_s, was_frozen = elapsed_s - self._heard_s, self.frozen
        if progress == self._progress and open_:
            self.suspected = progress > 0 and open_ >= _FEWEST_OPEN and silent_s > self._usual_s
            self.frozen |= self.suspected and silent_s > max(
                _SHORTEST_S, _TIMES_USUAL * self._usual_s
            )
            if self.frozen == was_frozen:
                return None
            silence = f"no output for {silent_s:.0f} s, with {counted(open_, 'request')} open"
            return f"The server seems frozen: it has sent {silence}."
        self._count += was_frozen
        if not was_frozen or self._count >= _MOST_FREEZES:
            self._usual_s = max(self._usual_s, silent_s)
        answered, self._progress, self._heard_s = progress != self._progress, progress, elapsed_s
        self.frozen = self.suspected = False
        if not (was_frozen and answered):
            return None
        self.last_ended_s = elapsed_s
        return f"The server answers again, after a freeze of about {silent_s:.0f} s."
