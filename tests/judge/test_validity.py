"""Doubt, and what our own delay does to a verdict, on records whose truth is known."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.reports.terminal import run_text
from orchestrator.store.manifest import ClientEntry
from tests.support.folders import START_NS, as_json, codes, judged, ns, record, warned
from tests.support.programs import ROOT
from tests.support.queues import slotted


def steady(count=400, **fields):
    return [record([100, 120, 140], due_ms=10 * n, **fields) for n in range(count)]


def stalled(due_ms, chunks_ms, since_ms, until_ms):
    """The record of a stream, read by a client that was stopped for a while."""
    if since_ms <= due_ms < until_ms:
        return record(chunks_ms, due_ms=due_ms, lag_ms=until_ms - due_ms)
    at_ms = np.array(chunks_ms, float)
    late = np.flatnonzero((due_ms + at_ms >= since_ms) & (due_ms + at_ms < until_ms))
    if len(late) < 2:
        return record(chunks_ms, due_ms=due_ms)
    at_ms[late] = at_ms[late[-1]]
    slack = [ns(due_ms + at_ms[late[-1]] - since_ms)] * (len(late) - 1)
    return record(at_ms, due_ms=due_ms, merged_chunk=late[:-1].tolist(), merged_slack_ns=slack)


def test_doubt_is_shaped_like_the_figures_and_covers_the_far_tail():
    records = [record([50], due_ms=10 * n, lag_ms=400 * (n % 125 == 0)) for n in range(10_000)]
    summary = judged(records)
    written = as_json(summary)
    assert {m: list(d) for m, d in written["doubt_ms"].items()} == {
        m: list(f) for m, f in written["latency_ms"].items()
    }
    doubt = summary.doubt_ms.ttft_from_due
    assert [doubt.count, doubt.p99, doubt.p99_9, doubt.max] == [80, 0, 400, 400]
    assert summary.doubt_ms.ttft.max == 0
    assert (summary.exit_code, codes(summary)) == (0, {"figures_in_doubt"})
    assert "450 ±400" in run_text(summary)

    summary = judged(records, "slo.ttft_ms=200", "slo.attainment=0.999")
    slo = summary.slo
    assert (slo.attainment, slo.attainment_without_our_delay) == (0.992, 1)
    assert (slo.result, summary.exit_code) == ("inconclusive", 4)
    assert judged(records, "slo.ttft_ms=200", "slo.attainment=0.9").exit_code == 0
    assert judged(records, "slo.ttft_ms=40").exit_code == 3


def test_one_stall_of_ours_is_not_the_servers_longest_gap():
    records = [stalled(50 * n, range(100, 2000, 20), 50_003, 50_303) for n in range(2000)]
    summary = judged(records, "slo.max_itl_ms=100")
    assert summary.latency_ms.itl.max - summary.doubt_ms.itl.max == pytest.approx(20)
    assert summary.slo.attainment < summary.slo.attainment_without_our_delay == 1
    assert (summary.slo.result, summary.exit_code) == ("inconclusive", 4)
    assert judged(records).exit_code == 0


def test_a_pause_of_the_servers_own_is_still_its_own():
    burst = {"merged_chunk": [2], "merged_slack_ns": [ns(3)]}
    records = [record([100, 120, 620, 620, 640], due_ms=50 * n, **burst) for n in range(100)]
    summary = judged(records, "slo.max_itl_ms=100")
    assert (summary.doubt_ms.itl.max, summary.exit_code) == (3, 3)


def test_the_queue_that_our_own_burst_leaves_behind_does_not_fail_the_server():
    due_s = np.arange(3000) / 40
    sent_s = np.where((due_s >= 30) & (due_s < 30.5), 30.5, due_s)
    waits_ms = (slotted(sent_s, 5, 0.1) - sent_s) * 1000
    records = [
        record([100 + wait], due_ms=1000 * due, lag_ms=1000 * (sent - due))
        for due, sent, wait in zip(due_s, sent_s, waits_ms, strict=True)
    ]
    slo = judged(records, "slo.ttft_ms=150").slo
    assert (slo.attainment < 0.98, slo.result) == (True, "inconclusive")


@settings(max_examples=25)
@given(
    st.integers(0, 3000), st.integers(10, 1500), st.integers(2, 30), st.sampled_from([5, 20, 50])
)
def test_no_figure_is_further_from_the_truth_than_its_doubt(since_ms, stall_ms, tokens, gap_ms):
    chunks_ms = 100 + gap_ms * np.arange(tokens)
    truth = judged([record(chunks_ms, due_ms=37 * n) for n in range(80)]).latency_ms
    summary = judged([stalled(37 * n, chunks_ms, since_ms, since_ms + stall_ms) for n in range(80)])
    wrong = False
    for metric in ("ttft", "tpot", "itl", "e2e", "ttft_from_due", "e2e_from_due"):
        for name in ("p50", "p90", "p99", "p99_9", "max"):
            error = abs(summary.latency_ms.figure(metric, name) - truth.figure(metric, name))
            if metric not in ("tpot", "itl") or stall_ms < gap_ms * (tokens - 2):
                assert error <= summary.doubt_ms.figure(metric, name) + 0.01, (metric, name)
            if name in ("p50", "p90", "p99") and "due" not in metric:
                wrong |= error > max(2, 0.05 * truth.figure(metric, name))
    assert not (wrong and summary.validity.valid)


def test_a_hiccup_is_a_warning_and_steady_lateness_is_invalid():
    hiccup = steady(lag_ms=0.5)
    hiccup[7:13] = [record([100, 120], lag_ms=40) for _ in range(6)]
    summary = judged(hiccup)
    assert (summary.validity.valid, warned(summary, "hiccup")) == (True, True)
    late = judged(steady(lag_ms=8))
    assert (late.exit_code, late.validity.reasons[0][:8]) == (4, "Send lag")


def test_merged_reads_matter_only_if_they_could_move_a_figure():
    def merged():
        return record([120, 120, 140], merged_chunk=[0], merged_slack_ns=[30_000_000])

    assert judged([merged(), *steady()]).validity.valid
    (reason,) = judged([merged() for _ in range(40)] + steady()).validity.reasons
    assert reason.startswith("Merged reads")


def with_doubtful_gaps(ttft_ms, due_ms):
    """Our pause of 12 ms has merged two of its chunks."""
    chunks_ms = ttft_ms + np.array([0, 5, 15, 15, 20])
    return record(chunks_ms, due_ms, merged_chunk=[2], merged_slack_ns=[ns(12)])


@pytest.mark.parametrize(
    ("ttft_ms", "failing", "keys", "exit_code", "limited_by"),
    [
        (lambda _: 6000, 0, ["slo.ttft_ms=1000"], 3, "ttft_ms"),
        (lambda _: 400, 72, ["slo.ttft_ms=1000"], 3, "errors"),
        (lambda _: 400, 72, [], 0, "errors"),
        (lambda n: 400 + 25 * n, 0, [], 0, "throughput"),
        (lambda _: 400, 0, ["slo.ttft_ms=1000"], 4, "offered_load"),
    ],
)
def test_a_small_doubt_does_not_void_the_servers_failure(
    ttft_ms, failing, keys, exit_code, limited_by
):
    broken = {"end_ms": 1, "status": "http_error", "http_status": 500}
    records = [
        record([], 25 * n, **broken)
        if n * 37 % 100 < failing
        else with_doubtful_gaps(ttft_ms(n), 25 * n)
        for n in range(400)
    ]
    verdict, text = (summary := judged(records, *keys)).verdict, run_text(summary)
    assert (verdict.exit_code, verdict.limited_by) == (exit_code, limited_by)
    assert {path.split(".")[1] for path in verdict.in_doubt} == {"itl"}
    assert ("INVALID" in text, "those marked ±" in text or "figures marked ±" in text) == (
        exit_code == 4,
        True,
    )


def test_refusals_of_the_burst_after_our_own_stall_are_not_the_servers_failure():
    busy = {"end_ms": 1, "status": "http_error", "http_status": 429}
    records = steady(1000)
    for n in range(500, 540):
        stall = {"due_ms": 10 * n, "lag_ms": 5400 - 10 * n}
        records[n] = record([100, 120], **stall) if n < 515 else record([], **stall, **busy)
    assert judged(records, "slo.ttft_ms=2000").exit_code == 4


def test_the_pause_after_a_failure_is_part_of_a_slots_time():
    """Every other request fails at once and its slot pauses for a second. We lag by 10 ms."""
    failed = [record([], 1050 * n, 10, end_ms=1, status="http_error") for n in range(100)]
    answered = [record([20, 25], 1050 * n + 1010, 10) for n in range(100)]
    slots = judged(failed + answered, "load.concurrency=1", closed_loop=True).observed.slots
    assert slots.idle_ms / slots.total_ms == pytest.approx(20 / 1050, rel=0.01)


@pytest.mark.parametrize(("lag_ms", "code"), [(11, 0), (40, 0), (100, 4)])
def test_in_a_closed_loop_our_lag_is_think_time_until_it_idles_the_slots(lag_ms, code):
    waves = [wave * (1360 + lag_ms) for wave in range(30) for _ in range(16)]
    records = [record([100, 1360], due_ms=due, lag_ms=lag_ms) for due in waves]
    summary = judged(records, "slo.ttft_ms=105", closed_loop=True)
    assert (summary.exit_code, summary.slo.result) == (code, "pass")
    assert summary.latency_ms.ttft_from_due.max == 100
    assert summary.latency_ms.send_lag.p50 == lag_ms


@pytest.mark.parametrize(("each_ms", "code"), [(0.1, 0), (1, 4)])
def test_slots_that_open_slowly_are_idle_slots(each_ms, code):
    records = [record([100, 1360], lag_ms=slot * each_ms) for slot in range(500)]
    summary = judged(records, closed_loop=True)
    assert summary.exit_code == code
    assert ["load.warmup" in reason for reason in summary.validity.reasons] == [True] * bool(code)


def test_requests_that_we_never_got_to_are_not_the_servers_misses():
    records = [record([60_000], due_ms=10 * n, lag_ms=10 * n) for n in range(100)]
    planned = {"planned_conversations": 200, "clients": [ClientEntry(0, "n", 1, 200)]}
    summary = judged(records, "slo.ttft_ms=90000", stop_ns=START_NS + 2 * 10**9, **planned)
    assert (summary.held_back, summary.slo.misses, summary.exit_code) == (0, {}, 4)


@pytest.mark.parametrize(
    ("clients", "cpu_ns", "code", "remedy"),
    [
        (1, 950, "client_saturated", "More clients are needed"),
        (1, 100, "client_starved", "quieter machine"),
        (48, 950, "client_starved", "Use fewer, like cluster.clients=7"),
    ],
)
def test_the_remedy_fits_the_cause(clients, cpu_ns, code, remedy):
    health = {"behind_ns": 1000, "behind_cpu_ns": cpu_ns, "cores": 8}
    entries = [ClientEntry(number, "n", 1, **health) for number in range(clients)]
    (finding,) = judged(steady(lag_ms=30), clients=entries).findings
    assert (finding.code, finding.severity) == (code, "invalid")
    assert remedy in finding.remedy
    assert "latency_ms.ttft_from_due.p50" in finding.figures


def test_our_own_failures_are_not_blamed_on_the_server():
    ours = [record([], end_ms=1, status="client_error", error="no source port") for _ in range(9)]
    summary = judged(ours, "slo.ttft_ms=100")
    assert (summary.exit_code, summary.slo.result) == (4, "inconclusive")
    assert "no source port" in str(summary.validity.reasons)
    unsupplied = judged(steady(), clients=[ClientEntry(0, "n", 1, waited_for_plan_ns=10**9)])
    assert codes(unsupplied) == {"driver_too_slow"}


def test_every_code_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "orchestrator").rglob("*.py"))
    used = set(re.findall(r'Finding\(\s*"(\w+)"', source))
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/findings.md").read_text()))
    assert (len(used) > 25, used - documented) == (True, set())
