import numpy as np
import pytest

from orchestrator.reducer import intervals
from orchestrator.reducer.summary import exit_code
from tests.support.folders import record, summary_of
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
    assert summary["slo"]["misses"] == dict.fromkeys(
        ("ttft_ms", "tpot_ms", "max_itl_ms", "failed", "unfinished"), 1
    )
    assert (summary["slo"]["attainment"], summary["slo"]["result"], exit_code(summary)) == (
        0.5,
        "fail",
        3,
    )
    assert summary["slo"]["goodput_per_s"] == pytest.approx(5 / 0.9)


@pytest.mark.parametrize(("count", "result"), [(50, "inconclusive"), (400, "pass")])
def test_a_pass_needs_enough_requests(count, result, tmp_path):
    summary = summary_of(tmp_path, quick(count), "slo.ttft_ms=100")
    assert (summary["slo"]["attainment"], summary["slo"]["result"], exit_code(summary)) == (
        1,
        result,
        0,
    )


def test_a_growing_queue_cannot_pass(tmp_path):
    records = [record([10 + n, 20 + n], due_ms=20 * n) for n in range(500)]
    summary = summary_of(tmp_path, records, "slo.ttft_ms=100000")
    assert summary["queue_growth_ms_per_s"] == pytest.approx(50)
    assert (summary["slo"]["attainment"], summary["slo"]["result"]) == (1, "inconclusive")
    assert summary["intervals_ms"]["ttft"]["p50"] is None


def test_growth_is_told_from_a_busy_queue_and_from_a_start_up_rise():
    def growing(load):
        return np.mean(
            [bool(intervals.growth_ms_per_s(*mm1(seed, load, 2000))) for seed in range(100)]
        )

    assert (growing(0.8) <= 0.02, growing(1.2) >= 0.95) == (True, True)
    at_s = np.arange(1000) / 10
    assert intervals.growth_ms_per_s(at_s, 100 + 30 * at_s.clip(0, 40)) is None


@pytest.mark.parametrize("load", [0.5, 0.8])
@pytest.mark.parametrize("count", [500, 2000, 10_000, 100_000])
def test_the_intervals_that_we_print_hold_the_truth(load, count):
    """In an M/M/1 queue the time in the system is exponential, so every percentile is known."""
    held = {}
    for seed in range(300 if count < 100_000 else 50):
        _, waits_ms = mm1(seed, load, count)
        correlated = intervals.correlation_time(waits_ms)
        for percent in (50, 90, 99):
            true_ms = -np.log(1 - percent / 100) * 10 / (1 - load)
            if found := intervals.percentile_interval(waits_ms, percent, correlated):
                held.setdefault(percent, []).append(found[0] <= true_ms <= found[1])
            low, high = intervals.attainment_interval(waits_ms <= true_ms, waits_ms / true_ms)
            held.setdefault(f"attainment {percent}", []).append(low <= percent / 100 <= high)
    assert {
        name: np.mean(each)
        for name, each in held.items()
        if len(each) >= 30 and np.mean(each) < 0.9
    } == {}
    assert 50 in held or count < 10_000
    assert 99 not in held or count > 2000


def test_a_limit_that_could_not_be_measured_does_not_pass(tmp_path):
    whole = [record([10], due_ms=n, output_tokens=50) for n in range(500)]
    assert summary_of(tmp_path, whole, "slo.tpot_ms=1")["slo"]["result"] == "inconclusive"
