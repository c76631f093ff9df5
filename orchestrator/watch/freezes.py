"""Says so while a run goes, if a server that was answering stops doing so altogether."""

from orchestrator.console import counted
from orchestrator.judge.overload import FEWEST_FROZEN, MOST_FREEZES, is_freeze
from workers.client.counters import Counters


class Freezes:
    def __init__(self) -> None:
        self.frozen = False
        self.suspected = False  # the server has been silent for longer than ever before
        self.last_ended_s = 0.0
        self._progress, self._heard_s, self._usual_s, self._count = 0, 0.0, 0.0, 0

    def news(self, elapsed_s: float, counters: Counters) -> str | None:
        """A line to say when a freeze begins, and when it ends."""
        errors = sum(count for kind, count in counters.errors.items() if kind.startswith("http_"))
        progress, open_ = counters.chunks + counters.ok + errors, counters.started - counters.ended
        silent_s, was_frozen = elapsed_s - self._heard_s, self.frozen
        if progress == self._progress and open_:
            self.suspected = progress > 0 and open_ >= FEWEST_FROZEN and silent_s > self._usual_s
            self.frozen |= self.suspected and is_freeze(silent_s, self._usual_s)
            if self.frozen == was_frozen:
                return None
            silence = f"no output for {silent_s:.0f} s, with {counted(open_, 'request')} open"
            return f"The server seems frozen: it has sent {silence}."
        self._count += was_frozen
        if not was_frozen or self._count >= MOST_FREEZES:
            self._usual_s = max(self._usual_s, silent_s)
        answered, self._progress, self._heard_s = progress != self._progress, progress, elapsed_s
        self.frozen = self.suspected = False
        if not (was_frozen and answered):
            return None
        self.last_ended_s = elapsed_s
        return f"The server answers again, after a freeze of about {silent_s:.0f} s."
