"""The gate over histories. `scripts/benchmark gate` measures the same with many more seeds."""

from dataclasses import replace

import numpy as np
import pytest

from orchestrator.reports.comparison import conclusion, notes
from orchestrator.study.compare import baselines_for, compare, compare_each
from orchestrator.study.levels import Rules
from orchestrator.study.outcomes import Outcome, Sample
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


def test_wide_noise_is_learnt_or_can_be_given():
    wild = [history("search", [1] * 50, seed, 0.1) for seed in range(10)]
    assert np.mean([np.equal(codes(nights)[-10:], 3) for nights in wild]) <= 0.15
    told = [night for nights in wild for night in compare_each(nights, Rules(noise=0.1))[1:]]
    assert np.mean([night.exit_code == 3 for night in told]) <= 0.02
    assert "however long the runs" in conclusion(next(night for night in told if night.undecided))


def test_a_regression_names_a_spread_that_is_far_above_the_noise():
    def noted(past):
        *nights, new = exact([*past, 1.5])
        return "--noise" in str(notes(compare(nights, new)))

    assert (noted([1, 1.2] * 4), noted([1, 1, 1, 3, 1, 1, 1, 1])) == (True, False)


def test_compare_and_history_agree_and_pass_over_invalid_results():
    nights = history("run", [1, 1, 1.3, 1, 1, 1.2, 1.2, 1.2, 1.2, 1], 0)
    nights[3] = Outcome(None, "run", 3, {}, {"": [Sample(problem="invalid")]})
    assert codes(nights) == [compare(baselines_for(n, nights), n).exit_code for n in nights[1:]]
    assert baselines_for(nights[5], nights) == [*nights[:3], nights[4]]
