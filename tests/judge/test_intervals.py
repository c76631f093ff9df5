"""Coverage and width, on windows cut from long runs whose own percentiles are the truth."""

import numpy as np
import pytest

from orchestrator.columns.percentiles import Samples
from orchestrator.judge import intervals
from tests.support.queues import interval_of, long_runs

# Its p99 lies in bursts so rare that most windows hold none, which no method could know of.
UNSEEN = ("batching, busy: TTFT", 99)


@pytest.fixture(scope="module")
def runs():
    return long_runs(180_000)


def windows(latencies, count):
    return latencies[: min(100, len(latencies) // count) * count].reshape(-1, count)


@pytest.mark.parametrize("count", [1000, 3000])
def test_percentile_intervals_hold_the_truth_and_are_not_much_wider_than_they_must_be(runs, count):
    coverage, widths = {}, {}
    for name, latencies in runs.items():
        for percent in (50, 90, 99):
            truth, cut = np.percentile(latencies, percent), windows(latencies, count)
            found = np.array(list(filter(None, (interval_of(each, percent) for each in cut))))
            if len(found) >= len(cut) / 2 and (name, percent) != UNSEEN:
                coverage[name, percent] = np.mean((found[:, 0] <= truth) & (truth <= found[:, 1]))
                needed = np.ptp(np.percentile(np.percentile(cut, percent, axis=1), [2.5, 97.5]))
                widths[name, percent] = np.median(found[:, 1] - found[:, 0]) / max(
                    needed, truth / 20
                )
    assert {name for name, percent in coverage if percent == 50} == set(runs)
    assert sum(percent == 99 for _, percent in coverage) >= 5
    assert np.mean(list(coverage.values())) >= 0.94
    assert {case: share for case, share in coverage.items() if share < 0.8} == {}
    assert np.median(list(widths.values())) < 1.3
    assert np.percentile(list(widths.values()), 90) < 2.5


def test_attainment_intervals_hold_the_truth(runs):
    coverage = {}
    for name, latencies in runs.items():
        for percent in (90, 99) if "drift" not in name else ():
            limit = np.percentile(latencies, percent)
            found = np.array(
                [
                    intervals.attainment_interval(Samples([w / limit]))
                    for w in windows(latencies, 3000)
                ]
            )
            coverage[name, percent] = np.mean(
                (found[:, 0] <= percent / 100) & (percent / 100 <= found[:, 1])
            )
    del coverage[UNSEEN]
    assert np.mean(list(coverage.values())) >= 0.94
    assert {case: share for case, share in coverage.items() if share < 0.85} == {}


def test_both_errors_of_the_verdict(runs):
    """The target is 99%, and the limit is set so that each server truly attains `percent`."""

    def shares(percent, margin=1):
        passed, failed = [], []
        for latencies in runs.values():
            strains = windows(latencies, 3000)[:20] / np.percentile(latencies, percent) / margin
            passed.append(
                np.mean([intervals.attainment_interval(Samples([s]))[0] >= 0.99 for s in strains])
            )
            failed.append(
                np.mean([intervals.plainly_below((s <= 1).mean(), len(s), 0.99) for s in strains])
            )
        return np.array(passed), np.array(failed)

    passed, failed = shares(98)
    assert (passed.mean() <= 0.02, passed.max() <= 0.1) == (True, True)
    passed, failed = shares(95)
    assert (passed.max() <= 0.02, failed.mean() >= 0.95) == (True, True)
    passed, failed = shares(99.9)
    assert (passed.mean() >= 0.5, failed.mean() <= 0.02) == (True, True)
    passed, failed = shares(99.9, margin=2)
    assert (passed.mean() >= 0.95, failed.mean() <= 0.01) == (True, True)
