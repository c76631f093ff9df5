"""The times that scripted streams give, in virtual time. test_streams.py has them on sockets."""

import json

import pytest

from tests.support.folders import warned
from tests.support.programs import FIXTURES
from tests.support.results import times_ms
from tests.support.server import DONE, token, usage
from tests.support.virtual_server import MS, Answer, Scripted

CASES = json.loads((FIXTURES / "stream_cases.json").read_text("utf-8"))
TIMED = [case for case in CASES if "ttft_ms" in case["expect"]]


def test_every_scripted_case(run_virtual):
    def play(request):
        writes = TIMED[request.index]["writes"]
        return Answer([(ms, text.encode()[slice(*span or [None])]) for ms, text, *span in writes])

    result = run_virtual(Scripted(play), "load.rate=50", f"load.requests={len(TIMED)}")
    for case, record in zip(TIMED, result.records.itertuples(), strict=True):
        expect, name = case["expect"], case["name"]
        assert record.first_token_ns - record.sent_ns == expect["ttft_ms"] * MS, name
        if expect.get("tpot_ms"):
            took_ns = record.last_token_ns - record.first_token_ns
            assert took_ns == expect["tpot_ms"] * MS * (record.output_tokens - 1), name
    assert (result.summary["requests"]["ok"], result.exit_code) == (len(TIMED), 0)


def test_choices_are_timed_apart(run_virtual):
    chunks = [(30 * (n + 1), token("a", "length" if n >= 6 else None, n % 2)) for n in range(8)]
    server = Scripted(lambda _: Answer([*chunks, (240, usage(16, 8) + DONE)]))
    result = run_virtual(server, "target.n=2", "load.requests=2")
    itl, tpot = (result.summary["latency_ms"][name] for name in ("itl", "tpot"))
    assert (itl["count"], tpot["count"]) == (12, 4)
    assert (itl["mean"], itl["max"], tpot["mean"], tpot["max"]) == (60, 60, 60, 60)
    assert list(result.records["chunk_choice"][0]) == [0, 1] * 4
    assert (server.load[0].body["n"], result.exit_code) == (2, 0)


@pytest.mark.parametrize(("gap_ms", "noticed"), [(0, True), (10, False)])
def test_tokens_that_arrive_together_are_noticed(gap_ms, noticed, run_virtual):
    server = Scripted(lambda request: request.stream(20, 50, gap_ms))
    assert warned(run_virtual(server, "load.requests=5").summary, "buffers the stream") == noticed


def test_the_wait_for_a_body_that_stays_open_after_the_end_marker_is_not_our_lag(run_virtual):
    server = Scripted(lambda _: Answer([(20, token("a", "stop") + DONE)], then="hang"))
    result = run_virtual(server, "load.requests=6")
    assert list(result.records["status"]) == ["ok"] * 6
    assert times_ms(result, "started_ns") == times_ms(result, "ready_ns")
    assert (result.summary["latency_ms"]["e2e"]["max"], result.exit_code) == (20, 0)


def test_empty_chunks_during_prefill_do_not_stop_the_clock(run_virtual):
    writes = [(ms, token("")) for ms in (0, 100, 200)]
    writes += [(ms, token("a")) for ms in (300, 320, 340, 360)]
    writes += [(380, token(None, "length") + usage(16, 4) + DONE)]
    keys = "load={requests: 4, concurrency: 4}", "slo.ttft_ms=250"
    summary = run_virtual(Scripted(lambda _: Answer(writes)), *keys).summary
    latency = summary["latency_ms"]
    assert (latency["ttft"]["p50"], summary["slo"]["attainment"]) == (300, 0)
    assert (latency["itl"]["count"], latency["itl"]["max"]) == (4 * 3, 20)
