"""The gate over histories. `scripts/benchmark gate` measures the same with many more seeds."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.gate.compare import baselines_for, compare, compare_each
from orchestrator.gate.levels import Rules
from orchestrator.gate.noise import learn
from orchestrator.gate.outcomes import Outcome, Sample
from orchestrator.reports.comparison import conclusion
from tests.support.nights import KINDS, PASTS, creep_caught, false_alarms, history, step_caught


def codes(nights, last=7):
    return [night.exit_code for night in compare_each(nights, Rules(last=last))[1:]]


def exact(slowdowns, kind="run"):
    return history(kind, slowdowns, 0, noise=0)


@pytest.mark.parametrize(("kind", "seeds"), [("run", 20), ("sweep", 10), ("search", 60)])
def test_false_alarms_are_rare(kind, seeds):
    assert false_alarms(kind, range(seeds)).mean() <= 0.02


def test_a_step_is_caught_on_its_first_night_whatever_came_before():
    """Forty histories show each share only to about 8 points, and all together to 2."""
    caught = [step_caught("search", past, range(40)) for past in PASTS.values()]
    assert (np.mean(caught) >= 0.95, min(caught) >= 0.87) == (True, True)
    assert step_caught("run", [1], range(200)) >= 0.95


@pytest.mark.parametrize("kind", ["run", "search"])
def test_creep_is_caught_before_25_percent(kind):
    assert creep_caught(kind, 1, range(40)) >= 0.95


@pytest.mark.parametrize("bad", [1.3, 3.25, 20])
def test_a_bad_night_is_no_part_of_the_noise(bad):
    assert codes(exact([1, 1.01, 1, 0.99, 1, bad, 1, 1.2])) == [0, 0, 0, 0, 3, 0, 3]


def test_a_lucky_night_is_no_level_but_a_gain_that_lasts_is():
    assert codes(exact([1, 1, 1, 0.7, 1, 0.7, 0.7, 1])) == [0] * 6 + [3]
    assert codes(exact([3, 1, 1.2])) == [0, 3]


@pytest.mark.parametrize("last", [1, 2, 7])
@pytest.mark.parametrize("good_nights", [1, 2, 3, 9])
def test_a_step_is_flagged_for_three_results(good_nights, last):
    nights = exact([1] * good_nights + [1.2] * 5 + [1.44])
    assert codes(nights, last)[good_nights - 1 :] == [3, 3, 3, 0, 0, 3]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pace", [1.02, 1.04, 1.1])
def test_creep_stays_flagged_until_it_is_accepted(kind, pace):
    nights = exact([pace**night for night in range(12)] + [pace**11], kind)
    assert codes(nights)[7:11] == [3] * 4
    nights[11] = replace(nights[11], accepted=True)
    assert codes(nights)[10:] == [3, 0]


def test_slow_creep_shows_against_the_reference():
    nights = exact([1.003**night for night in range(60)])
    assert "by creep" in conclusion(
        next(c for c in compare_each(nights, Rules())[1:] if c.exit_code)
    )


def test_a_calm_history_shows_a_small_step():
    calm = history("search", [1] * 12 + [1.07], 0, 0.003)
    usual = exact([0.98, 1.02] * 6, "search")
    assert (codes(calm)[-1], codes([*usual, calm[-1]])[-1]) == (3, 0)


@pytest.mark.parametrize(("kind", "shape"), [("run", "normal"), ("search", "shared")])
def test_wide_noise_is_learnt_in_ten_nights(kind, shape):
    """These histories show the share only to about 2 points."""
    assert false_alarms(kind, range(20), 20, 0.06, shape)[9:].mean() <= 0.05


def test_wide_noise_is_named_and_hides_no_great_step():
    histories = [history("run", [1] * 12 + [1.5], seed, 0.06) for seed in range(10)]
    judged = [compare_each(nights, Rules()) for nights in histories]
    assert [each[-1].exit_code for each in judged] == [3] * 10
    passed = [conclusion(each[-2]) for each in judged if not each[-2].exit_code]
    assert len(passed) >= 9
    assert all("a step of 20% could go unseen" in told for told in passed)
    *nights, new = history("run", [1] * 13, 0)
    assert "unseen" not in conclusion(compare(nights, new))


@pytest.mark.parametrize("noise", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("change", ["bad nights", "a step", "a creep"])
def test_changes_do_not_inflate_the_noise(change, noise):
    night = np.arange(25)
    changes = {"bad nights": night % 8 == 4, "a step": night > 12, "a creep": night / 10}
    logs = noise * (np.random.default_rng(0).normal(size=(9, 25)) + 10 * changes[change])
    variances = [each.variance for each in learn(np.diff(logs).T / (0.03 * np.sqrt(2)))]
    assert 0.03 * np.sqrt(np.mean(variances)) == pytest.approx(noise, rel=0.2)


def test_a_calm_measure_is_not_given_the_noise_of_the_others():
    logs = np.random.default_rng(0).normal(size=(15, 9)) * [0.3, *[3] * 8]
    noises = learn(np.diff(logs, axis=0) / np.sqrt(2))
    assert [each.is_wide for each in noises] == [False] + [True] * 8


def test_wide_noise_can_be_given():
    wild = [history("search", [1] * 50, seed, 0.1) for seed in range(10)]
    told = [night for nights in wild for night in compare_each(nights, Rules(noise=0.1))[1:]]
    assert np.mean([night.exit_code == 3 for night in told]) <= 0.02
    assert "however long the runs" in conclusion(next(night for night in told if night.undecided))


def test_compare_and_history_agree_and_pass_over_invalid_results():
    nights = history("run", [1, 1, 1.3, 1, 1, 1.2, 1.2, 1.2, 1.2, 1], 0)
    nights[3] = Outcome(None, "run", 3, {}, {"": [Sample(problem="invalid")]})
    assert codes(nights) == [compare(baselines_for(n, nights), n).exit_code for n in nights[1:]]
    assert baselines_for(nights[5], nights) == [*nights[:3], nights[4]]
