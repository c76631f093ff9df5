"""One rule says whether a request was good: for one record live, and for columns afterwards."""

import numpy as np
import pytest

from orchestrator.columns import goodness
from orchestrator.reducer.doubt import without_our_delay
from tests.support.folders import START_NS, judged, ns, record
from tests.support.rows import rows_of
from workers.client.counters import Counters
from workers.model import pace
from workers.model.record import STATUSES

LIMITS = {"ttft_ms": 300, "e2e_ms": 1200, "tpot_ms": 15, "max_itl_ms": 70}


def generated(rng, due_ms, delayed):
    def chance(share):
        return bool(rng.random() < share)

    def pick(*options):
        return options[rng.integers(len(options))]

    chunks, tokens_a_chunk = int(pick(0, 1, 2, rng.integers(3, 80))), pick(1, 1, 2, 5)
    times_ms = rng.uniform(1, 350) + rng.exponential(pick(3, 20), chunks).cumsum()
    end_ms = times_ms.max(initial=rng.uniform(1, 1500)) + 1
    lag_ms = rng.uniform(0, 200) * delayed * chance(0.5)
    one = record(times_ms, due_ms, lag_ms, rng.uniform(0, 100) * chance(0.3), end_ms)
    one.connect_lag_ns = ns(rng.uniform(0, times_ms.min(initial=1))) * delayed * chance(0.3)
    one.status, one.warmup = pick(*STATUSES) if chance(0.2) else "ok", chance(0.1)
    one.canary = pick("right", "wrong", "crossed", "unanswered", "leaked") if chance(0.2) else None
    one.answer = pick("empty", "filtered", *["real"] * 10) if one.status == "ok" else None
    one.output_tokens = (chunks or 9) * tokens_a_chunk + chance(0.3) if chance(0.95) else None
    if not chunks:
        one.last_token_ns = one.end_ns if chance(0.8) else None
        return one
    thought_chunks = pick(0, 0, min(3, chunks), int(rng.integers(chunks + 1)), chunks)
    if thought_chunks < chunks:
        one.first_answer_ns = one.sent_ns + one.chunk_offset_ns[thought_chunks]
    if one.output_tokens and chance(0.6):
        unstreamed = pick(0, 0, 5, 400)
        one.reasoning_tokens = thought_chunks * tokens_a_chunk + unstreamed
        one.output_tokens += unstreamed
    if chance(0.3):
        one.chunk_choice = rng.integers(0, 3, chunks).tolist()
        if chance(0.5):
            one.choice_tokens = (np.bincount(one.chunk_choice) * tokens_a_chunk + 1).tolist()
    if one.output_tokens and chance(0.3):
        one.silent_tokens = (rng.integers(0, 40, chunks) * (rng.random(chunks) < 0.2)).tolist()
        one.output_tokens += sum(one.silent_tokens)
    one.last_token_ns += ns(rng.uniform(0, 100)) * chance(0.2)  # a late finish, with no usage
    if delayed and chance(0.5) and len(late := np.flatnonzero(rng.random(chunks) < rng.random())):
        one.merged_chunk = late.tolist()
        one.merged_slack_ns = [ns(rng.uniform(0, min(150, at))) for at in times_ms[late]]
    return one


def undelayed(rows, metric):
    if metric not in goodness.FROM_DUE:
        return rows[f"respaced_{metric}"]
    ideal_ms = without_our_delay(rows, metric)
    return np.where(np.isnan(ideal_ms), rows.waited - rows.charged_lag, ideal_ms)


@pytest.mark.parametrize("closed_loop", [False, True])
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_live_count_is_the_reducers_without_our_own_delay(seed, delayed, closed_loop):
    rng = np.random.default_rng([seed, closed_loop])
    records = [generated(rng, 10 * n, delayed) for n in range(600)]
    rows, choices = rows_of(records, closed_loop)

    live_tpots = [(n, tpot) for n, each in enumerate(records) for tpot in pace.tpots_ms(each)]
    reduced = zip(choices.request_index, choices.tpot, strict=True)
    assert np.array(sorted(live_tpots)) == pytest.approx(np.array(sorted(reduced)))

    for limits in [{}, *({name: limit} for name, limit in LIMITS.items()), LIMITS]:
        ratios = goodness.worst_ratio_to_limit(rows, limits, *[undelayed] * delayed)
        counts = [Counters() for _ in records]
        for counters, each in zip(counts, records, strict=True):
            counters.judge(each, limits)
        assert [c.judged for c in counts] == list(goodness.judged(rows))
        assert [c.missed for c in counts] == list(goodness.judged(rows) & (ratios > 1))
        assert not limits or 0 < (ratios[rows.answered] > 1).mean() < 1


def test_streamed_reasoning_counts_toward_tpot_live_too():
    counts = {"output_tokens": 500, "reasoning_tokens": 400}
    one = record(100 + 50 * np.arange(100), first_answer_ns=START_NS + ns(4100), **counts)
    counters = Counters()
    counters.judge(one, {"tpot_ms": 20})
    assert (counters.judged, counters.missed) == (1, 0)
    assert pace.tpots_ms(one) == [pytest.approx(4950 / 499)]
    assert judged([one]).latency_ms.tpot.p50 == pytest.approx(4950 / 499)
