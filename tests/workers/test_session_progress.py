"""Which steps of a session fall due, given how the earlier ones ended."""

import pytest

from workers.client.session_progress import Due, SessionProgress
from workers.model.record import Record
from workers.model.session import Session, Step, chained


@pytest.mark.parametrize(
    ("status", "due", "failed"),
    [
        ("ok", [Due(1, 10**9 + 500)], False),
        ("cancelled", [Due(1, 10**9 + 500)], False),
        ("timeout", [], True),
        ("unfinished", [], False),
    ],
)
def test_a_conversation_goes_on_after_a_cancelled_turn(status, due, failed):
    steps = chained([Step(["first"]), Step(["second"], pause_s=1)])
    progress = SessionProgress(Session(0, 0, 0, steps, length=2), measured=True)
    record = Record("r-0", 0, 0, False, 0, 0)
    record.status, record.end_ns = status, 500
    assert (progress.ended(0, record), progress.failed) == (due, failed)
