"""Canaries: requests whose right answer is known."""

import numpy as np
import pytest

from orchestrator.judge.answers import rose
from orchestrator.store.manifest import CanaryCounts
from tests.support.folders import codes
from tests.support.virtual import even
from workers.model import canary

LOAD = "load={canaries: 0.5, concurrency: 16}"


def test_a_code_of_this_run_is_told_from_any_other():
    own, other = canary.code_of("run", 1), canary.code_of("run", 2)
    answers = f"It is {own.lower()}.", own[:-1], other, canary.code_of("earlier", 2)
    assert [canary.judge("run", own, a) for a in answers] == ["right", "wrong", "crossed", "wrong"]
    assert [canary.judge("run", None, a) for a in (other, "ABCDEFGHJK")] == ["leaked", None]


@pytest.mark.parametrize(
    ("idle", "loaded", "least", "most"), [(0.1, 0.1, 0, 3), (0, 0.02, 380, 400)]
)
def test_a_rise_is_told_from_chance_over_many_seeds(idle, loaded, least, most):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        at_idle = CanaryCounts(30, rng.binomial(30, idle), 2000, rng.binomial(2000, idle))
        alarms += rose(600, rng.binomial(600, loaded), at_idle)
    assert least <= alarms <= most


@pytest.mark.parametrize(
    ("fault", "code"), [("corrupt", "answers_wrong"), ("swap", "answers_crossed")]
)
def test_two_per_cent_of_answers_going_wrong_is_caught(fault, code, run_virtual):
    result = run_virtual(None, even(4, **{fault: 0.02}), LOAD, "load.requests=2000")
    assert (code in codes(result.summary), result.exit_code) == (True, 3)
    assert result.summary["canaries"]["idle_wrong"] == 0


@pytest.mark.slow
def test_a_sound_server_raises_no_alarm_in_20_runs_and_canaries_are_not_timed(run_virtual):
    for seed in range(20):
        result = run_virtual(None, even(4), LOAD, "load.requests=60", f"seed={seed}")
        summary = result.summary
        assert not codes(summary) & {"answers_wrong", "answers_crossed", "canaries_unjudged"}
        assert 0 < summary["canaries"]["answered"] == 60 - summary["latency_ms"]["e2e"]["count"]
        assert result.exit_code == 0


def test_a_real_server_that_cannot_answer_them_at_idle_is_not_judged(serve, run):
    server = serve(lambda exchange: exchange.stream(1, 0))
    summary = run(server, LOAD, "load.requests=20").summary
    idle = [exchange for exchange in server.seen if "canary" in exchange.id]
    assert summary["canaries"]["idle_wrong"] == len(idle) > 0
    assert codes(summary) & {"answers_wrong", "canaries_unjudged"} == {"canaries_unjudged"}
