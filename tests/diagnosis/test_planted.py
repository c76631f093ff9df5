"""Causes that are planted in drawn deployments. `scripts/benchmark diagnosis` is the long form."""

import pytest

from scripts.benchmarks.diagnosis import diagnosed
from tests.support.cases.planted import FAULTS


@pytest.mark.slow
def test_planted_causes_come_first_and_healthy_runs_get_none():
    faulty = [diagnosed(code, seed) for code in FAULTS for seed in (5, 6, 7)]
    assert sum(each.right for each in faulty) >= 0.9 * len(faulty)
    assert sum(each.wrong for each in faulty) <= 0.05 * len(faulty)
    assert {each.kind for each in faulty if each.right} == set(FAULTS)
    healthy = [diagnosed("healthy", seed) for seed in range(15)]
    assert [each for each in healthy if each.named or each.named_with_no_slo] == []
