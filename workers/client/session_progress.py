"""How far one session has got, and which of its steps fall due next. No I/O and no clock."""

from msgspec import Struct

from workers.client.answers import ChainTexts
from workers.model.record import FAILURES, Record
from workers.model.session import Session, Step
from workers.model.target import Json

History = tuple[list[Json], int]  # messages, and how many tokens of them the server has had


class Due(Struct, frozen=True, gc=False):
    place: int
    due_ns: int


class SessionProgress:
    def __init__(self, session: Session, *, measured: bool) -> None:
        self.session = session
        self.measured = measured  # it is past the warm-up
        self.begun = 0
        self.texts = ChainTexts() if session.is_chain else None
        self.cut_off = False  # whether a step fell due after the end of the run
        self.failed = False  # whether a measured step has failed
        self._spans_ns: dict[int, tuple[int, int]] = {}  # of each step that ended well: due, end
        # Of each step that a later one has yet to continue.
        self._histories: dict[int, History] = {}
        self._to_continue = [step.continues for step in session.steps]

    def first_steps(self, due_ns: int) -> list[Due]:
        steps = enumerate(self.session.steps)
        return [Due(at, due_ns + int(step.pause_s * 1e9)) for at, step in steps if not step.after]

    def begin(self, step: Step) -> History:
        """Returns the history that it continues."""
        self.begun += 1
        if step.continues is None:
            return [], 0
        self._to_continue.remove(step.continues)
        if step.continues in self._to_continue:
            return self._histories[step.continues]
        return self._histories.pop(step.continues)

    def is_continued(self, place: int) -> bool:
        return place in self._to_continue

    def keep_history(self, place: int, messages: list[Json], tokens: int) -> None:
        self._histories[place] = messages, tokens

    def ended(self, place: int, record: Record) -> list[Due]:
        """Note that a step ended, and return the steps that now fall due.

        If the session has finished or failed, that is written to `record`.
        """
        session, spans_ns = self.session, self._spans_ns
        if record.status not in ("ok", "cancelled"):  # a person who hangs up asks again
            if record.status in FAILURES and not record.warmup and not self.failed:
                self.failed, record.session_status = True, "failed" if session.length > 1 else None
            return []
        if len(session.steps) == 1 and session.length <= 1:  # a single request
            return []
        spans_ns[place] = record.due_ns, record.end_ns
        if len(spans_ns) == session.length > 1:
            record.session_status = "finished"
            record.session_ns, record.session_wait_ns = _lengths_ns(sorted(spans_ns.values()))
        return [
            Due(later, self._due_ns(step))
            for later, step in enumerate(session.steps[place + 1 :], place + 1)
            if place in step.after and spans_ns.keys() >= set(step.after)
        ]

    def _due_ns(self, step: Step) -> int:
        due_ns, end_ns = map(max, zip(*map(self._spans_ns.__getitem__, step.after), strict=True))
        return int(max(end_ns, (due_ns if step.from_start else end_ns) + int(step.pause_s * 1e9)))


def _lengths_ns(spans_ns: list[tuple[int, int]]) -> tuple[int, int]:
    """From the first start to the last end, and how much of that any span covers."""
    covered_ns, until_ns = 0, spans_ns[0][0]
    for start_ns, end_ns in spans_ns:
        covered_ns += max(0, end_ns - max(start_ns, until_ns))
        until_ns = max(until_ns, end_ns)
    return until_ns - spans_ns[0][0], covered_ns
