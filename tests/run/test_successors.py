"""A closed loop prepares its next requests ahead, which must change nothing but their speed."""

import numpy as np
import pandas as pd
import pytest

from tests.support.server import event, token
from tests.support.virtual_server import Answer, Scripted, error
from workers.client import successors
from workers.client.successors import Successors

LOADS = {
    "counted": ["load={concurrency: 5, requests: 43}"],
    "timed, with a warm-up": ["load={concurrency: 5, warmup: 0.3, duration: 1}"],
    "thinking": ["load={concurrency: 3, requests: 20, think_time: 0.02}"],
    "stages": [
        "load.stages=[{concurrency: 6, duration: 0.4}, {concurrency: 2, duration: 0.4},"
        " {concurrency: 9, duration: 0.4}]"
    ],
    "among chats": [
        "load={concurrency: 4, requests: 60}",
        "dataset.mix={single: {weight: 4}, chat: {turns: 2}}",
    ],
    "two clients": ["load={concurrency: 5, requests: 43}", "cluster.clients=2"],
}


def script(request):
    if request.index % 11 == 7:
        return error(500, "no")
    return request.stream(first_ms=40 + 4 * (request.index % 3), gap_ms=4)


@pytest.mark.parametrize("load", LOADS)
def test_the_same_requests_leave_at_the_same_times(run_virtual, monkeypatch, load):
    taken, take = [], Successors.take
    monkeypatch.setattr(Successors, "take", lambda *given: taken.append(take(*given)) or taken[-1])

    def seen():
        taken.clear()
        server = Scripted(script)
        result = run_virtual(server, *LOADS[load], "dataset.salt=s")
        columns = ["request_index", "warmup", "stage", "status", "due_ns", "sent_ns", "end_ns"]
        records = result.records[columns]
        records = records.assign(**{c: records[c] - records["due_ns"].min() for c in columns[4:]})
        return records, [each.body for each in server.load], result.summary["requests"]

    ahead, prepared = seen(), sum(map(bool, taken))
    monkeypatch.setattr(successors, "_MOST_BYTES", 0)
    when_due = seen()
    assert prepared >= 3
    assert not any(taken)
    pd.testing.assert_frame_equal(ahead[0], when_due[0])
    assert ahead[1:] == when_due[1:]


def test_a_slot_rests_after_an_error_that_comes_with_the_end_of_its_stream(run_virtual):
    failing = Answer([(20, token("a")), (40, event({"error": {"message": "lost"}}))])
    server = Scripted(lambda r: failing if 1 <= r.index <= 3 else r.stream(2, 20, 20))
    run_virtual(server, "load={concurrency: 1, requests: 6}")
    assert list(np.diff(server.arrivals_ms()) - 40) == [0, 20, 40, 80, 0]
