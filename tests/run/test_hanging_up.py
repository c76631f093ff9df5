"""Requests that we end ourselves: by the drain, a time limit or a cancellation. In virtual time."""

import pytest

from tests.support.results import adds_up, times_ms
from tests.support.server import token
from tests.support.virtual_server import MS, Answer, Scripted


def open_ms(request):
    return request.hung_up_ns and (request.hung_up_ns - request.arrived_ns) / MS


def test_streams_open_after_the_drain_are_unfinished(run_virtual):
    server = Scripted(lambda request: request.stream(4 if request.index else 1000, 25, 50))
    result = run_virtual(server, "load={concurrency: 2, duration: 1, drain: 1, start: cold}")
    assert list(result.records["status"]) == ["unfinished"] + ["ok"] * 6
    # The drain is timed by asyncio, in seconds as floats.
    assert open_ms(server.load[0]) == pytest.approx(2000, abs=1e-5)
    assert len(result.records["chunk_offset_ns"][0]) == 40
    assert result.summary["lower_bounds"]
    assert (adds_up(result.summary), result.exit_code) == (True, 0)


def test_time_limits_are_separate_and_a_keep_alive_extends_none(run_virtual):
    keep_alives = [(ms, ": keep-alive\n\n") for ms in range(200, 9000, 200)]

    def script(request):
        return [
            request.stream(7, gap_ms=500),
            Answer([(100, token("a")), *keep_alives], then="hang"),
            Answer(keep_alives, then="hang"),
            request.stream(100, gap_ms=500),
        ][request.index]

    limits = "target.timeouts={idle: 1, first_token: 2, total: 4}"
    result = run_virtual(Scripted(script), limits, "load={concurrency: 4, requests: 4}")
    assert list(result.records["status"]) == ["ok", "timeout", "timeout", "timeout"]
    named = [error.rpartition(".")[2] for error in result.records["error"][1:]]
    assert named == ["idle)", "first_token)", "total)"]
    assert (times_ms(result, "end_ns"), result.exit_code) == ([3020, 1100, 2000, 4000], 0)


@pytest.mark.parametrize(
    ("when", "after_ms", "chunks"),
    [("after=0", 0.5, 0), ("after=0.25", 250, 2), ("after_chunks=3", 300, 3)],
)
def test_cancelling(when, after_ms, chunks, run_virtual):
    """A client looks at a request half a millisecond after it is sent, at the soonest."""
    server = Scripted(lambda request: request.stream(8, first_ms=100, gap_ms=100))
    keys = "load={rate: 20, requests: 100, cancel: {fraction: 0.5}}", "slo.e2e_ms=60000"
    result = run_virtual(server, *keys, f"load.cancel.{when}")
    statuses = list(result.records["status"])
    assert [open_ms(request) for request in server.load] == [
        {"cancelled": after_ms, "ok": None}[status] for status in statuses
    ]
    assert statuses.count("cancelled") == pytest.approx(50, abs=15)  # 3 sigma of the draw
    cancelled = result.records[result.records["status"] == "cancelled"]
    assert set(cancelled["chunk_offset_ns"].map(len)) == {chunks}
    if not chunks:
        assert cancelled[["first_token_ns", "last_token_ns", "output_tokens"]].isna().all().all()
    assert (result.summary["slo"]["attainment"], result.summary["failure_share"]) == (1, 0)
    assert result.exit_code == 0
