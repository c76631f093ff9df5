"""A timed run starts as if it had been running, and waits for what makes progress. In virtual time."""

import numpy as np
import pytest

from tests.support.results import times_ms
from tests.support.virtual import engine, even
from tests.support.virtual_server import SILENCE, Scripted

AGENTS = (
    "dataset={kind: agent, prefix_tokens: 200, input_tokens: 60, output_tokens: 8, "
    "agent: {tool_time: 3s, subagents: 0.8}}"
)


def paced(first_ms, gap_ms):
    return Scripted(lambda request: request.stream(first_ms=first_ms, gap_ms=gap_ms))


def codes(result):
    return {finding["code"] for finding in result.summary["findings"]}


def sent_per_s(result, parts=1):
    since_s, window_s = result.summary["warmup_s"], result.summary["window_s"]
    edges_s = np.linspace(since_s, since_s + window_s, parts + 1)
    return np.histogram(np.divide(times_ms(result, "sent_ns"), 1000), edges_s)[0] * parts / window_s


@pytest.mark.parametrize(
    "traffic",
    [
        ("dataset.turns=8", "load.think_time=15"),
        ("dataset.turns=6", "dataset.output_tokens=40"),  # no pauses, but answers of 2 s
        (AGENTS,),
    ],
)
def test_sessions_send_the_rate_that_was_asked_for_from_the_start(traffic, run_virtual):
    server = even(50, max_batch=500)
    result = run_virtual(None, server, *traffic, "load.rate=40", "load.duration=25")
    assert sent_per_s(result, parts=2) == pytest.approx([40, 40], rel=0.2)
    assert result.summary["throughput"]["offered_per_s"] == pytest.approx(
        sent_per_s(result)[0], rel=0.01
    )
    assert (result.exit_code, codes(result) & {"rate_not_reached", "overloaded"}) == (0, set())


def test_a_cold_start_is_as_written_and_gives_the_rate_that_it_sent(run_virtual):
    keys = "dataset.turns=8", "load={think_time: 15, rate: 40, duration: 25, start: cold}"
    result = run_virtual(None, even(10), *keys)
    assert result.summary["throughput"]["offered_per_s"] == pytest.approx(7, rel=0.2)
    assert not result.records["warmup"].any()


def test_more_sessions_join_when_answers_are_slower_than_the_probes(run_virtual):
    server = Scripted(lambda r: r.stream(first_ms=20, gap_ms=25 if "probe" in r.id else 60))
    keys = "dataset.turns=10", "dataset.output_tokens=20", "load={rate: 40, duration: 10}"
    assert sent_per_s(run_virtual(server, *keys))[0] == pytest.approx(40, rel=0.2)


def limit_on_page(result):
    return next(each.text for each in result._page().answers if each.question == "What limited it?")


def test_a_rate_that_was_not_reached_is_no_pass(run_virtual):
    server = Scripted(lambda r: r.stream(first_ms=20, gap_ms=10 if "probe" in r.id else 200))
    keys = "dataset={turns: 20, input_tokens: 8, output_tokens: 20}", "load.rate=20"
    result = run_virtual(server, *keys, "slo={ttft_ms: 500, attainment: 0.9}")
    assert (result.summary["slo"]["attainment"], "rate_not_reached" in codes(result)) == (1, True)
    assert result.summary["verdict"]["slo"] == {"result": "inconclusive", "reason": "not_steady"}
    assert limit_on_page(result) == "Unknown: the load had not built up to what was asked for."


@pytest.mark.parametrize("load", ["load.concurrency=64", "load.rate=20"])
def test_sessions_under_way_find_their_contexts_cached(load, run_virtual):
    result = run_virtual(None, engine(prefill_ms=0.5), AGENTS, load, "load.duration=6")
    sessions, records = result.summary["sessions"], result.records
    assert sessions["cache_hit_share"] == pytest.approx(sessions["ideal_cache_hit_share"], abs=0.03)
    assert sessions["cache_hit_share"] > 0.8
    before = records[np.less(times_ms(result, "due_ns"), 0)]
    assert (len(before) > 30, before["warmup"].all()) == (True, True)
    assert records["request_index"].is_unique
    assert (result.exit_code, records["turn"][~records["warmup"]].median() > 3) == (0, True)


def test_a_closed_loop_never_has_more_sessions_than_slots(run_virtual):
    keys = "dataset.turns=4", "load={think_time: 2, concurrency: 10, duration: 20}"
    result = run_virtual(paced(100, 10), *keys)
    assert sent_per_s(result, parts=5) == pytest.approx([10 / 2.13] * 5, rel=0.2)


def test_a_closed_loops_streams_do_not_start_in_step(run_virtual):
    keys = "dataset={input_tokens: 500, output_tokens: 50}", "load={concurrency: 16, duration: 10}"
    steady, cold = (
        run_virtual(None, *keys, f"load.start={start}").summary["latency_ms"]["ttft"]
        for start in ("steady", "cold")
    )
    assert 2 * steady["p90"] < cold["p50"]


def test_long_answers_meet_a_full_server_from_their_start_to_their_end(run_virtual):
    """A step takes 20 ms and 1 ms for each stream, so at 4 requests/s of 125 tokens it takes 40 ms."""
    server = engine(step_ms=20, decode_ms=1, prefill_ms=0)
    keys = "dataset.output_tokens=125", "load={rate: 4, arrivals: constant, duration: 5}"
    tpot = run_virtual(None, server, *keys, "load.warmup=40").summary["latency_ms"]["tpot"]
    assert (tpot["p50"], tpot["mean"]) == pytest.approx((40, 40), rel=0.01)
    tpot = run_virtual(None, server, *keys).summary["latency_ms"]["tpot"]
    assert tpot["p50"] == pytest.approx(40, rel=0.12)
    assert (
        run_virtual(None, server, *keys, "load.start=cold").summary["latency_ms"]["tpot"]["p50"]
        < 33
    )


@pytest.mark.parametrize("load", ["load.rate=10", "load.concurrency=200"])
def test_our_own_warm_up_does_not_bury_the_measured_requests(load, run_virtual):
    server = even(100, max_batch=4)
    result = run_virtual(None, server, "dataset.output_tokens=100", load, "load.duration=10")
    assert (result.summary["requests"]["ok"] > 4, result.exit_code) == (True, 0)
    assert codes(result) & {"overloaded", "streams_queued"}


@pytest.mark.parametrize("start", ["steady", "cold"])
def test_answers_that_outlast_the_usual_drain_are_waited_for(start, run_virtual):
    keys = "dataset.output_tokens=85", "load={rate: 2, duration: 20}", f"load.start={start}"
    result = run_virtual(paced(100, 1000), *keys, "slo={ttft_ms: 2000, attainment: 0.8}")
    slo = result.summary["slo"]
    assert (slo["attainment"], slo["result"], result.exit_code) == (1, "pass", 0)


def test_long_answers_that_are_not_streamed_are_waited_for(run_virtual):
    keys = "dataset.output_tokens=85", "load={rate: 1, duration: 10}", "target.stream=false"
    requests = run_virtual(None, even(1000, max_batch=500), *keys).summary["requests"]
    assert (requests["ok"] > 0, requests["unfinished"]) == (True, 0)


@pytest.mark.parametrize(
    ("script", "keys", "most_s"),
    [
        (lambda r: SILENCE if r.id.endswith("-3") else r.stream(), (), 66),
        (lambda r: r.stream(gap_ms=1 if "probe" in r.id else 60_000), ("load.drain=10",), 16),
    ],
)
def test_the_wait_ends_at_a_queue_or_at_load_drain(script, keys, most_s, run_virtual):
    result = run_virtual(Scripted(script), "load={rate: 2, duration: 5}", *keys)
    assert result.summary["requests"]["unfinished"] > 0
    assert most_s - 2 < max(times_ms(result, "end_ns")) / 1000 < most_s


@pytest.mark.parametrize("unit", [{"quota_requests": 10}, {"quota_tokens": 200}])
def test_a_run_that_lives_on_a_burst_allowance_does_not_pass(unit, run_virtual):
    keys = even(10, quota_burst_s=60, **unit), "slo={ttft_ms: 500, attainment: 0.95}"
    runs = [run_virtual(None, *keys, f"load.rate={rate}") for rate in (8, 13)]
    under, over = (each.summary for each in runs)
    assert limit_on_page(runs[1]).startswith("The server's rate limit")
    assert (under["slo"]["result"], under["verdict"]["load"]) == ("pass", "met")
    assert (over["slo"]["attainment"], over["slo"]["reason"]) == (1, "rate_limit")
    assert over["rate_limit"]["requests_per_s"] == pytest.approx(10, rel=0.02)
    assert (over["verdict"]["load"], over["verdict"]["limited_by"]) == ("missed", "rate_limit")


@pytest.mark.parametrize(("window_s", "limit"), [(60, 600), (1, 30)])
def test_a_limit_that_is_refilled_all_at_once_is_no_overdraft(window_s, limit, run_virtual):
    def script(request):
        own, answer = request.arrived_ns // (window_s * 10**9), request.stream()
        used = sum(each.arrived_ns // (window_s * 10**9) == own for each in server.seen)
        answer.headers = {"X-RateLimit-Remaining": str(limit - used)}
        return answer

    server = Scripted(script)
    result = run_virtual(server, "load.rate=7", "slo={ttft_ms: 500, attainment: 0.95}")
    assert (result.records["requests_left"].notna().all(), result.summary["slo"]["result"]) == (
        True,
        "pass",
    )


@pytest.mark.parametrize("seed", range(6))
def test_long_prompts_under_a_quota_on_tokens_are_no_overdraft(seed, run_virtual):
    lengths = "dataset.input_tokens={mean: 200, std: 600, distribution: lognormal, max: 8000}"
    keys = even(10, quota_tokens=1200, quota_burst_s=60), lengths, "load.rate=4", f"seed={seed}"
    limit = run_virtual(None, *keys).summary["rate_limit"]
    assert limit is None or limit["tokens_per_s"] == pytest.approx(1200, rel=0.03)


def test_the_rate_that_a_server_sustains_leaves_out_its_burst_allowance(run_virtual):
    result = run_virtual(None, even(10, quota_requests=5, quota_burst_s=20), "load.rate=10")
    assert result.summary["overload"]["sustained_per_s"] == pytest.approx(5, rel=0.02)


def test_slow_first_tokens_at_the_start_are_named_and_the_remedy_works(run_virtual):
    def cold():
        def script(request):
            early = request.arrived_ns - server.seen[0].arrived_ns < 12e9
            return request.stream(first_ms=1000 if early else 50)

        return (server := Scripted(script))

    keys = "load.rate=8", "slo={ttft_ms: 500, attainment: 0.95}"
    found = run_virtual(cold(), *keys).summary["findings"]
    (remedy,) = (each["remedy"] for each in found if each["code"] == "cold_start")
    again = run_virtual(cold(), *keys, remedy.removeprefix("Use ").rstrip("."))
    assert (again.summary["slo"]["result"], "cold_start" in codes(again)) == ("pass", False)


@pytest.mark.parametrize("seed", range(8))
def test_a_queue_that_comes_and_goes_is_no_cold_start(seed, run_virtual):
    keys = even(100, max_batch=4), "load={rate: 9, duration: 20}", f"seed={seed}"
    assert "cold_start" not in codes(run_virtual(None, *keys))


def test_goodput_does_not_count_a_warm_up_that_met_an_empty_server(run_virtual):
    keys = even(500, max_batch=100), "dataset.output_tokens=128", "load.rate=2.4"
    slo = run_virtual(None, *keys, "slo.ttft_ms=2000").summary["slo"]
    assert (slo["attainment"], slo["goodput_per_s"]) == (0, 0)


def test_long_answers_that_are_not_streamed_get_a_warm_up(run_virtual):
    keys = even(500, max_batch=500), "dataset.output_tokens=128", "target.stream=false"
    result = run_virtual(None, *keys, "load={rate: 2, arrivals: constant}")
    assert result.summary["throughput"]["requests_per_s"] == pytest.approx(2, rel=0.25)
    assert "still_filling" not in codes(result)


def test_goodput_is_the_throughput_when_all_is_good_after_a_warm_up_of_ours(run_virtual):
    keys = "load={concurrency: 16, duration: 8}", "dataset.output_tokens=200", "slo.e2e_ms=60000"
    summary = run_virtual(None, *keys).summary
    assert (summary["warmup_s"] > 0, summary["slo"]["attainment"]) == (True, 1)
    assert summary["slo"]["goodput_per_s"] == summary["throughput"]["requests_per_s"]
