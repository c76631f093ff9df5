import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.plan.size import size_of
from orchestrator.run.prepare import load_warnings, wanted_clients
from orchestrator.scenario.read import build, read_settings
from tests.support.plans import fed, plan_of
from workers.client.slots import share


def due_s(plan):
    return np.array([session.due_ns for session in fed(plan)]) / 1e9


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
def test_the_shards_add_up_to_the_whole(load, requests, steps, clients, seed):
    keys = [
        *load,
        f"load.requests={requests}",
        f"dataset.turns={steps}",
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
        sorted(
            (session for shard in shards for session in shard), key=lambda session: session.number
        )
        == whole
    )
    indices = [
        session.first_index + step for session in whole for step in range(len(session.steps))
    ]
    assert indices == list(range(len(indices)))
    measured = [
        sum(len(t.steps) for t in shard if (t.due_ns or 0) >= plan.load.warmup * 1e9)
        for shard in shards
    ]
    assert (measured, sum(measured)) == (size_of(plan, clients).requests_by_client, requests)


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
    sessions = fed(
        plan_of("load.rate=30", "load.duration=10", "load.arrivals=constant", "dataset.turns=3")
    )
    assert (len(sessions), sessions[1].due_ns) == (100, 100_000_000)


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
        session.steps[0].input_tokens
        for session in fed(plan_of("load.requests=9000", f"dataset.input_tokens={length}"))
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
        (["load.rate=1e6", "load.duration=1h"], "limit of 1,000,000,000 requests"),
        (["load.speedup=2"], "trace"),
        (["load.rate=0.001", "load.warmup=1", "load.duration=1"], "no request"),
    ],
)
def test_plans_that_make_no_sense(keys, words):
    with pytest.raises(InputError, match=words):
        size_of(plan_of(*keys), 1)


def rows_file(tmp_path, rows):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"dataset.path={tmp_path}/rows.jsonl"


@pytest.mark.parametrize("load", ["load.rate=100", "load.concurrency=12", "load.concurrency=7"])
@pytest.mark.parametrize(("clients", "urls", "rows"), [(2, 2, 2), (4, 2, 8), (3, 6, 3), (1, 2, 4)])
def test_no_client_url_or_row_is_tied_to_another(load, clients, urls, rows, tmp_path):
    plan = plan_of(
        rows_file(tmp_path, [{"prompt": f"row {n}"} for n in range(rows)]),
        "dataset.shuffle=false",
        f"target.url=[{','.join(f'host{n}' for n in range(urls))}]",
        load,
        "load.requests=2400",
        "dataset.cache_bust=false",
    )
    shards = [fed(plan, client, clients) for client in range(clients)]
    assert [len(shard) for shard in shards] == size_of(plan, clients).requests_by_client
    sent = pd.DataFrame(
        (session.number, client, session.endpoint, session.steps[0].parts[0])
        for client, shard in enumerate(shards)
        for session in shard
    ).set_index(0)
    assert sorted(sent.index) == list(range(2400))
    assert list(sent.sort_index()[2]) == [session.endpoint for session in fed(plan)]
    assert set(sent[2].value_counts()) == {2400 // urls}
    for first, second in combinations(sent, 2):
        shares = pd.crosstab(sent[first], sent[second], normalize="index")
        assert (shares / shares.mean() - 1).abs().max().max() < 0.3


@pytest.mark.parametrize(("url", "clients"), [("http://a", 11), ("https://a", 21)])
def test_a_traces_peak_is_its_busiest_few_seconds(url, clients, tmp_path):
    times = [*np.arange(5000) / 1000, 600]
    rows = [{"timestamp": at, "input_length": 5, "output_length": 300} for at in times]
    plan = plan_of(rows_file(tmp_path, rows))
    wanted = wanted_clients(build(read_settings(None, [f"target.url={url}"])), plan)
    assert (plan.peak, wanted) == (pytest.approx(1000.3, abs=0.1), clients)


@pytest.mark.parametrize(
    ("api", "lengths", "told"),
    [
        ("sglang", [None, None], ["2 rows, and by default the sglang API stops an answer at 128"]),
        (
            "completions",
            [5, None],
            ["1 row, and by default the completions API stops an answer at 16"],
        ),
        ("messages", [5, 5], ["only limits"]),
        ("sglang", [5, 5], []),
        ("chat", [None, 5], []),
    ],
)
def test_lengths_that_the_api_will_not_keep_are_warned_of_beforehand(api, lengths, told, tmp_path):
    keys = [
        rows_file(tmp_path, [{"prompt": "p", "output_tokens": n} for n in lengths]),
        f"target.api={api}",
    ]
    found = list(load_warnings(build(read_settings(None, keys)), plan_of(*keys), None))
    assert all(words in str(finding) for words, finding in zip(told, found, strict=True))
