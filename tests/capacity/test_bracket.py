"""The search's steps against servers whose capacity is known, with no load sent."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.capacity.bracket import Bracket, Trial, find_limit, find_plateau
from orchestrator.scenario.schema import Search


def found(find, trial, **keys):
    bracket = Bracket()
    steps = find(Search(**keys), keys.get("min") or 1, bracket)
    with suppress(StopIteration):
        wanted = next(steps)
        while True:
            wanted = steps.send(trial(*wanted))
    return bracket


def server(capacity, finishes=None):
    def trial(load, confirming):
        if load <= capacity:
            return Trial(load, True, passed=confirming, typical_ms=100)
        return Trial(
            load,
            False,
            limit="ttft_ms",
            finished_per_s=finishes if load > (finishes or 0) else None,
        )

    return trial


@given(st.floats(0.1, 4000), st.floats(0.98, 1.02))
def test_a_hard_limit_is_found_in_at_most_12_points(capacity, error):
    bracket = found(find_limit, server(capacity, capacity * error))
    assert capacity / 1.03 <= bracket.capacity <= capacity < bracket.high
    assert len(bracket.trials) <= 12


@given(st.floats(0.1, 4000), st.sampled_from([None, 1.2, 3]))
def test_an_slo_that_binds_before_the_throughput_does(capacity, headroom):
    bracket = found(find_limit, server(capacity, headroom and capacity * headroom))
    assert capacity / 1.03 <= bracket.capacity <= capacity < bracket.high
    assert len(bracket.trials) <= 18


@given(st.integers(1, 30))
def test_concurrency_is_found_exactly(capacity):
    bracket = found(find_limit, server(capacity), over="concurrency")
    assert (bracket.capacity, bracket.high) == (capacity, capacity + 1)


@given(st.integers(1, 18))
def test_with_no_slo_a_closed_loop_finds_its_plateau(slots):
    bracket = found(
        find_plateau,
        lambda n, _: Trial(n, True, True, tokens_per_s=min(n, slots)),
        over="concurrency",
    )
    assert (bracket.capacity, bracket.limited_by) == (slots, "throughput")


def test_bounds_are_kept():
    capped = found(find_limit, server(100), min=3, max=20)
    assert (capped.capacity, capped.high, max(trial.load for trial in capped.trials)) == (
        20,
        None,
        20,
    )
    hopeless = found(find_limit, server(1), min=3)
    assert (hopeless.capacity, [trial.load for trial in hopeless.trials]) == (None, [3])


def test_a_load_that_fails_its_confirmation_is_not_the_capacity():
    def trial(load, confirming):
        return server(48 if confirming else 50)(load, confirming)

    assert found(find_limit, trial).capacity == pytest.approx(47, abs=1)


def test_a_load_that_only_held_is_not_the_capacity():
    bracket = found(find_limit, lambda load, _: Trial(load, load <= 10, too_short=True))
    assert (bracket.capacity, round(bracket.low)) == (None, 10)
