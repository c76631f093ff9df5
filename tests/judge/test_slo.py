import re

import numpy as np
import pytest

from orchestrator.columns.percentiles import Samples
from orchestrator.judge import intervals
from orchestrator.reports.terminal import run_text
from tests.support.folders import judged, record, summary_of
from tests.support.queues import mm1


def quick(count):
    return [record([10, 20, 30], due_ms=50 * n) for n in range(count)]


def test_a_request_is_good_only_if_it_meets_every_limit_from_its_due_time(tmp_path):
    records = [
        *quick(4),
        record([10, 20], wait_ms=95),
        record([10, 60, 110]),
        record([10, 11, 12, 13, 80]),
        record([10], status="truncated"),
        record([10], status="unfinished"),
        record([900], status="cancelled"),
        record([10]),
    ]
    summary = summary_of(tmp_path, records, "slo={ttft_ms: 100, tpot_ms: 40, max_itl_ms: 60}")
    assert summary.slo.misses == dict.fromkeys(
        ("ttft_ms", "tpot_ms", "max_itl_ms", "failed", "unfinished"), 1
    )
    assert (summary.slo.attainment, summary.slo.result, summary.exit_code) == (
        0.5,
        "fail",
        3,
    )
    assert summary.slo.goodput_per_s == pytest.approx(5 / 0.9)


@pytest.mark.parametrize(("count", "result"), [(50, "inconclusive"), (400, "pass")])
def test_a_pass_needs_enough_requests(count, result, tmp_path):
    summary = summary_of(tmp_path, quick(count), "slo.ttft_ms=100")
    assert (summary.slo.attainment, summary.slo.result, summary.exit_code) == (
        1,
        result,
        0,
    )


def test_a_growing_queue_cannot_pass(tmp_path):
    records = [record([10 + n, 20 + n], due_ms=20 * n) for n in range(500)]
    summary = summary_of(tmp_path, records, "slo.ttft_ms=100000")
    assert summary.queue_growth_ms_per_s == pytest.approx(50)
    assert (summary.slo.attainment, summary.slo.result) == (1, "inconclusive")
    assert summary.intervals_ms.ttft.p50 is None


@pytest.mark.parametrize("share", [0.015, 0.05, 0.23])
@pytest.mark.parametrize("miss", [{"status": "connect_error"}, {"wait_ms": 2000}])
@pytest.mark.parametrize("in_one_block", [True, False])
def test_a_run_that_plainly_missed_fails_in_whatever_order(share, miss, in_one_block):
    records, misses = quick(3000), round(3000 * share)
    for n in range(900, 900 + misses) if in_one_block else np.linspace(0, 2999, misses).astype(int):
        records[n] = record([10, 20, 30], due_ms=50 * n, **miss)
    summary = judged(records, "slo.ttft_ms=1000")
    assert (summary.slo.result, summary.exit_code) == ("fail", 3)
    assert summary.slo.interval[1] < 1


def test_one_stray_miss_is_no_verdict_on_a_short_run():
    records = [*quick(60), record([2000], due_ms=1000)]
    assert judged(records, "slo.ttft_ms=1000").slo.result == "inconclusive"


def from_latencies(latencies_ms, *settings):
    records = [record([ms], due_ms=1000 * n) for n, ms in enumerate(latencies_ms)]
    return judged(records, *settings)


@pytest.mark.parametrize("load", [0.5, 0.9])
def test_no_miss_and_a_wide_margin_pass_however_correlated(load):
    for seed in range(5):
        waits_ms = mm1(seed, load, 400)[1]
        ratios = waits_ms / (2 * waits_ms.max())
        assert intervals.attainment_interval(Samples([ratios]))[0] >= 0.99


def test_a_server_of_constant_latency_needs_few_requests():
    """Its microseconds drift, which is no sign of a queue."""
    summary = from_latencies(200 + 0.02 * np.sin(np.arange(600) / 100), "slo.ttft_ms=220")
    assert (summary.slo.result, summary.requests_needed) == ("pass", {})
    assert summary.intervals_ms.ttft.p99 == pytest.approx([200, 200], abs=1.1)


def test_an_inconclusive_run_says_how_long_to_run():
    summary = from_latencies([10] * 100, "slo.ttft_ms=100")
    assert summary.slo.requests_needed == pytest.approx(300, rel=0.05)
    assert re.search(r"To show that it is met: .*load.duration=\dm", run_text(summary))
    needed = summary.slo.requests_needed
    assert from_latencies([10] * needed, "slo.ttft_ms=100").slo.result == "pass"


def test_a_limit_that_could_not_be_measured_does_not_pass(tmp_path):
    whole = [record([10], due_ms=n, output_tokens=50) for n in range(500)]
    assert summary_of(tmp_path, whole, "slo.tpot_ms=1").slo.result == "inconclusive"
