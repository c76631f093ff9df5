import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from tests.support.plans import fed, plan_of
from workers.load.slots import share


def due_s(plan):
    return np.array([talk.due_ns for talk in fed(plan)]) / 1e9


@settings(max_examples=15)
@given(
    st.sampled_from(
        [
            ["load.rate=900"],
            ["load.rate=900", "load.warmup=1", "load.concurrency=7"],
            ["load.concurrency=7"],
        ]
    ),
    st.integers(1, 9000),
    st.integers(1, 3),
    st.integers(2, 7),
    st.integers(0, 5),
)
def test_the_shards_add_up_to_the_whole(load, requests, turns, clients, seed):
    keys = [
        *load,
        f"load.requests={requests}",
        f"dataset.turns={turns}",
        f"seed={seed}",
        "load.cancel.fraction=0.3",
    ]
    keys += [
        "dataset.mix={a: {weight: 2}, b: {turns: 1}}",
        "dataset.input_tokens={min: 1, max: 99}",
    ]
    whole, plan = fed(plan_of(*keys)), plan_of(*keys)
    shards = [fed(plan, client, clients) for client in reversed(range(clients))][::-1]
    assert (
        sorted((talk for shard in shards for talk in shard), key=lambda talk: talk.number) == whole
    )
    indices = [talk.first_index + turn for talk in whole for turn in range(len(talk.turns))]
    assert indices == list(range(len(indices)))
    measured = [
        sum(len(t.turns) for t in shard if (t.due_ns or 0) >= plan.load.warmup * 1e9)
        for shard in shards
    ]
    assert (measured, sum(measured)) == (plan.size(clients).requests_by_client, requests)


@given(st.integers(0, 5000), st.integers(1, 50))
def test_shares_add_up(total, clients):
    shares = [share(total, client, clients) for client in range(clients)]
    assert (sum(shares), max(shares) - min(shares) <= 1) == (total, True)


@pytest.mark.parametrize(
    ("arrivals", "variation"),
    [("arrivals=poisson", 1), ("burstiness=0.25", 2), ("arrivals=constant", 0)],
)
def test_arrivals(arrivals, variation):
    gaps = np.diff(due_s(plan_of("load.rate=500", "load.duration=40", f"load.{arrivals}")))
    assert gaps.mean() == pytest.approx(1 / 500, rel=0.04)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.08)


def test_a_ramp_a_pause_and_a_spike():
    stages = (
        "[{rate: 100, duration: 10, ramp: true}, {rate: 0, duration: 5}, "
        "{rate: 1000, duration: 1}, {rate: 200, duration: 4, ramp: 2}]"
    )
    due = due_s(plan_of("load.arrivals=constant", f"load.stages={stages}"))
    counts, _ = np.histogram(due, [0, 5, 10, 15, 16, 18, 20])
    assert list(counts) == pytest.approx([125, 375, 0, 1000, 1200, 400], abs=1)


def test_the_rate_counts_requests_and_not_conversations():
    talks = fed(
        plan_of("load.rate=30", "load.duration=10", "load.arrivals=constant", "dataset.turns=3")
    )
    assert (len(talks), talks[1].due_ns) == (100, 100_000_000)


@pytest.mark.parametrize(
    ("length", "mean", "std"),
    [
        ("{min: 100, max: 300}", 200, 58),
        ("{mean: 200, std: 20}", 200, 20),
        ("{mean: 200, std: 150, distribution: lognormal}", 200, 150),
    ],
)
def test_lengths(length, mean, std):
    drawn = [
        talk.turns[0].input_tokens
        for talk in fed(plan_of("load.requests=9000", f"dataset.input_tokens={length}"))
    ]
    assert (np.mean(drawn), np.std(drawn)) == pytest.approx((mean, std), rel=0.06)
    assert min(drawn) >= 1


def test_the_seed_fixes_arrivals_and_the_salt_does_not():
    first, salted, seeded = (
        list(due_s(plan_of("load.rate=5", key))) for key in ("seed=0", "dataset.salt=t", "seed=1")
    )
    assert first == salted != seeded


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["load.rate=1e9", "load.duration=1h"], "billion"),
        (["load.speedup=2"], "trace"),
        (["load.rate=0.001", "load.warmup=1", "load.duration=1"], "no request"),
    ],
)
def test_plans_that_make_no_sense(keys, words):
    with pytest.raises(InputError, match=words):
        plan_of(*keys).size(1)
