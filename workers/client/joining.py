"""A client's share of the sessions that are under way when a run starts."""

from workers.model.session import Session, Step
from workers.model.start import JOINED, Start

_FEWEST_ANSWERS = 5  # to take a pace from


class Joining:
    def __init__(self, start: Start, sessions: list[Session]) -> None:
        self._start, self._all = start, sessions
        self._released = 0
        self._answers, self._took_s, self._work = 0, 0.0, 0.0

    def primers(self) -> list[Session]:
        """A request for each context, in the order of their last use, as a cache would hold them.

        The reserve's come first, so that a small cache loses those.
        """
        found = []
        for session in self._all:
            held = session.number >= JOINED + self._start.sessions
            for index, step in enumerate(session.primers, session.first_index + len(session.steps)):
                own = Session(session.number, index, 0, [step], session.dataset, session.endpoint)
                found.append((not held, step.pause_s, index, own))
        return [own for *_, own in sorted(found)]

    def note(self, step: Step, took_s: float) -> None:
        self._answers += 1
        self._took_s += took_s
        self._work += step.work

    def release(self) -> list[Session]:
        """The sessions that should join now, by the pace of the answers since the last time."""
        slowdown, start = 1.0, self._start
        if self._answers >= _FEWEST_ANSWERS and start.unit_s:
            slowdown = self._took_s / (self._work * start.unit_s)
            self._answers, self._took_s, self._work = 0, 0, 0
        end = JOINED + start.sessions_for(slowdown)
        due = [session for session in self._all[self._released :] if session.number < end]
        self._released += len(due)
        return due
