"""Made-up records: servers that are no batching engine, a server's own figures, and anything at all."""

import warnings
from array import array
from functools import cache

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.gate.outcomes import Sample
from orchestrator.gate.work import work_changes
from orchestrator.reducer.summarise import summarise
from orchestrator.reports.why import why_section, worst_moment_section
from tests.support.cases.case import single_requests
from tests.support.cases.deployment import Deployment, records_of
from tests.support.cases.long_run import Traffic
from tests.support.folders import START_NS, analysis_of, judged, ns, record
from tests.support.queues import slotted


def independent(seed, slots=10**3, first_ms=lambda prompt: 20 + prompt / 10, pace_ms=lambda _: 10):
    """200 requests at 10 a second, each of which sleeps by itself once it has a slot."""
    dice = np.random.default_rng(seed)
    due_s, prompts = dice.exponential(0.1, 200).cumsum(), dice.integers(50, 1000, 200)
    streams_ms = [
        first_ms(prompt)
        + np.append(0, dice.normal(pace_ms(dice), 0.3, dice.integers(20, 80)).cumsum())
        for prompt in prompts
    ]
    waits_ms = 1000 * (
        slotted(due_s, slots, np.array([each[-1] / 1000 for each in streams_ms])) - due_s
    )
    return [
        record(stream_ms + wait_ms, 1000 * at_s, input_tokens=int(prompt))
        for stream_ms, wait_ms, at_s, prompt in zip(
            streams_ms, waits_ms, due_s, prompts, strict=True
        )
    ]


def codes(records, *keys):
    return [cause.code for cause in judged(records, *keys).diagnosis.causes]


@pytest.mark.parametrize("seed", range(2))
def test_a_server_with_no_steps(seed):
    assert codes(independent(seed)) == []
    assert codes(independent(seed, slots=5), "slo.ttft_ms=300")[0] == "batch_full"
    assert codes(independent(seed, first_ms=lambda prompt: prompt), "slo.ttft_ms=700") == [
        "long_prompts"
    ]
    assert codes(independent(seed, first_ms=lambda _: 900), "slo.ttft_ms=700") == ["frontend"]
    assert codes(independent(seed, pace_ms=lambda _: 30), "slo.tpot_ms=20") == ["slow_decode"]
    uneven = independent(seed, pace_ms=lambda dice: dice.choice([10, 10, 30]))
    assert codes(uneven, "slo.tpot_ms=20") == ["slow_backend"]


def test_a_wait_that_the_engine_does_not_count_is_outside_it():
    records = independent(0, slots=5)
    for each in records:
        each.server_prefill_ns = ns(20 + each.input_tokens / 10)
        each.server_queue_ns = each.first_token_ns - each.sent_ns - each.server_prefill_ns
    assert codes(records, "slo.ttft_ms=300")[0] == "batch_full"
    for each in records:
        each.server_queue_ns = 0
    assert codes(records, "slo.ttft_ms=300")[0] == "frontend"


def delayed(records, by_ms):
    """As if each had been sent earlier, and held before it reached the engine."""
    for each in records:
        by_ns = ns(by_ms(each))
        each.due_ns = each.ready_ns = each.started_ns = each.sent_ns = each.sent_ns - by_ns
        each.first_byte_ns = each.first_token_ns
        each.chunk_offset_ns = array("q", (offset + by_ns for offset in each.chunk_offset_ns))
    return [each for each in records if each.due_ns >= START_NS]


def batched(**settings):
    """The records of a healthy engine at 6 requests a second."""
    flags = {"replicas": 1, "cache_tokens": 0} | settings.pop("flags", {})
    it = Deployment(flags=flags, duration_s=25, rate=6, **{"seed": 0} | settings)
    return records_of(_CASE, _traffic(), it)


_CASE = single_requests((100, 900), (20, 80))
_traffic = cache(lambda: Traffic(_CASE, 500))


def test_requests_that_later_ones_overtake_were_held_before_the_engine():
    records = delayed(batched(), lambda each: 800 * (each.conversation % 3 == 0))
    (cause,) = judged(records, "slo.ttft_ms=300").diagnosis.causes
    assert (cause.code, "served later requests at once" in cause.evidence) == ("frontend", True)


def test_a_limiter_lets_a_lone_request_pass_and_a_busy_frontend_does_not():
    assert codes(batched(paced_per_s=4.7), "slo.ttft_ms=500") == ["rate_limit"]
    assert codes(batched(frontend_ms=200), "slo.ttft_ms=500") == ["frontend", "rate_limit"]


def at(url, records):
    for each in records:
        each.url = url
    return records


def test_replicas_may_have_different_limits():
    records = at("a", batched(flags={"max_batch": 3})) + at("b", batched(seed=1))
    cause = judged(records, "slo.ttft_ms=300").diagnosis.causes[0]
    assert (cause.code, "Never more than 3 streams" in cause.evidence) == ("batch_full", True)


def slowed(records, factors):
    """As if the machine had been so many times slower in each equal part of the run."""
    edges_ns = np.linspace(0, max(each.end_ns for each in records) - START_NS, len(factors) + 1)
    slowed_ns = np.append(0, (np.diff(edges_ns) * factors).cumsum())

    def moved(times_ns):
        return START_NS + np.interp(times_ns - START_NS, edges_ns, slowed_ns).astype(np.int64)

    times = "due ready started sent first_byte first_token last_token end"
    for each in records:
        chunks_ns = moved(np.array(each.chunk_offset_ns) + each.sent_ns)
        for name in (f"{time}_ns" for time in times.split()):
            setattr(each, name, int(moved(getattr(each, name))))
        each.chunk_offset_ns = array("q", (chunks_ns - each.sent_ns).tolist())
    return records


@pytest.mark.parametrize("seed", range(6))
def test_a_full_batch_is_named_on_a_machine_whose_speed_changes(seed):
    dice, flags = np.random.default_rng(seed), {"replicas": 1, "cache_tokens": 0, "max_batch": 4}
    it = Deployment(flags=flags, duration_s=4, rate=0, streams=16, seed=seed, early_headers=False)
    for levels in ([3] * 8 + [1] * 2, dice.choice([1, 2, 3], 10)):
        factors = np.repeat(levels, 50) * dice.lognormal(0, 0.2, 500)
        records = slowed(records_of(_CASE, _traffic(), it), factors)
        causes = judged(records, "slo.ttft_ms=100", closed_loop=True).diagnosis.causes
        assert causes[0].code == "batch_full"


def equal_lengths(prompt, output, seed, **flags):
    """Of a closed loop with 24 streams."""
    case, flags = single_requests((prompt,) * 2, (output,) * 2), {"cache_tokens": 0} | flags
    it = Deployment(flags=flags | {"replicas": 1}, duration_s=10, rate=0, streams=24, seed=seed)
    return records_of(case, Traffic(case, 600), it)


def closed_codes(records):
    causes = judged(records, "slo.ttft_ms=150", closed_loop=True).diagnosis.causes
    return [cause.code for cause in causes]


def staggered(apart_ms):
    """Sixteen streams that begin in turn, on eight slots. Each answer has 40 steps of 20 ms."""
    sent_ms, firsts_ms = list(apart_ms * np.arange(16)), []
    for n in range(100):
        firsts_ms.append(firsts_ms[n - 8] + 800 if n >= 8 else sent_ms[n] + 20)
        sent_ms.append(firsts_ms[n] + 781)
    records = [
        record(first_ms - at_ms + 20 * np.arange(40), at_ms, input_tokens=64)
        for at_ms, first_ms in zip(sent_ms, firsts_ms, strict=False)
    ]
    for each in records:
        each.first_byte_ns = each.sent_ns
    return records


@pytest.mark.parametrize("apart_ms", [80, 100, 120])
def test_a_full_batch_of_equal_answers_is_named_on_a_machine_that_slows(apart_ms):
    for factors in ([1], np.linspace(1, 1.6, 200), [1, 1, *[1.4] * 6, 1, 1]):
        found = closed_codes(slowed(staggered(apart_ms), np.array(factors)))
        assert (found[0], "prefill_backlog" in found) == ("batch_full", False)


@pytest.mark.parametrize("seed", range(3))
def test_equal_answers_behind_a_small_token_budget_are_not_simply_a_full_batch(seed):
    assert "prefill_backlog" in closed_codes(equal_lengths(64, 40, seed, batch_tokens=16))
    assert "prefill_backlog" in closed_codes(equal_lengths(900, 20, seed, batch_tokens=150))
    assert "prefill_backlog" not in closed_codes(equal_lengths(64, 40, seed, max_batch=4))


def test_a_slow_replica_is_not_excused_by_the_streams_that_it_gathers():
    records = at("slow", batched(streams=6, slow_factor=3)) + at("quick", batched(streams=2))
    cause = judged(records, "slo.tpot_ms=20", closed_loop=True).diagnosis.causes[0]
    assert (cause.code, "On slow, the steps took" in cause.evidence) == ("slow_backend", True)


def held(records, until_ms):
    """Each chunk comes no sooner than `until_ms` of its record and its offset in ms."""
    for each in records:
        offsets_ms = np.array(each.chunk_offset_ns) / 1e6
        each.chunk_offset_ns = array(
            "q", map(ns, np.maximum(offsets_ms, until_ms(each, offsets_ms)))
        )
        each.first_token_ns = each.sent_ns + each.chunk_offset_ns[0]
        each.last_token_ns = each.end_ns = each.sent_ns + each.chunk_offset_ns[-1]
    return records


def test_a_pause_after_which_every_stream_catches_up_is_a_stall():
    def resumed_ms(each, offsets_ms):
        sent_ms = (each.sent_ns - START_NS) / 1e6
        return (15_000 - sent_ms) * (sent_ms + offsets_ms > 10_000)

    assert codes(held(batched(), resumed_ms), "slo.e2e_ms=1500")[0] == "stalls"


def test_an_opening_that_is_held_back_is_the_frontends():
    records = held(batched(), lambda _, offsets_ms: offsets_ms[15])
    assert codes(records, "slo.ttft_ms=150") == ["frontend"]


def test_the_gate_tells_a_delay_and_a_buffer_from_prefill():
    def sample(records):
        summary = judged(records)
        return [
            Sample(diagnosis=summary.diagnosis, buffered=bool(summary.found("stream_buffered")))
        ]

    base = sample(batched())
    for records in (delayed(batched(), lambda _: 100), batched(flush_ms=150)):
        assert [each.part for each in work_changes(base, sample(records), "", 0.05)] == [
            "the frontend"
        ]
    assert work_changes(base, sample(batched(jitter_ms=0.3, network_ms=1)), "", 0.05) == []


def test_streams_that_llamacpp_ends_for_want_of_room_have_a_full_kv_cache():
    error = {
        "status": "stream_error",
        "http_status": 200,
        "error": "Context size has been exceeded.",
    }
    records = [record([10, 20, 30], 100 * n, **error if n % 2 else {}) for n in range(20)]
    assert codes(records) == ["kv_full"]


def test_a_server_that_stops_for_good_has_stalled():
    hung = {"status": "timeout", "end_ms": 30_000}
    records = [record(range(20, 300, 10), 100 * n) for n in range(30)]
    records += [record([], 4000 + 100 * n, **hung) for n in range(10)]
    assert codes(records, "slo.ttft_ms=500") == codes(records) == ["stalls"]


times_ms = st.one_of(st.sampled_from([0, 1, 10, 10, 10, 500]), st.floats(0, 20_000))
requests = st.fixed_dictionaries(
    {
        "due_ms": times_ms,
        "gaps_ms": st.lists(times_ms, max_size=8),
        "status": st.sampled_from(
            ["ok"] * 5 + ["unfinished", "timeout", "http_error", "cancelled"]
        ),
        "input_tokens": st.sampled_from([None, 0, 10, 5000]),
        "cached_tokens": st.sampled_from([None, 0, 4000]),
        "ideal_cached_tokens": st.sampled_from([None, 3000]),
        "http_status": st.sampled_from([None, 200, 429, 503]),
        "warmup": st.sampled_from([False] * 5 + [True]),
        "url": st.sampled_from(["a", "a", "b"]),
    }
)
limits = st.sampled_from(
    [[], ["slo.ttft_ms=5"], ["slo.tpot_ms=5", "slo.e2e_ms=50"], ["slo.max_itl_ms=5"]]
)


@settings(max_examples=60)
@given(st.lists(requests, max_size=14), limits)
def test_any_records_give_a_diagnosis_that_adds_up(given, keys):
    def made(gaps_ms, **fields):
        return record(np.cumsum(gaps_ms), end_ms=sum(gaps_ms) + 1, **fields)

    run = analysis_of([made(**each) for each in given], *keys, stop_ns=START_NS + ns(30_000))
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        summary = summarise(run)
        sections = why_section(run, run.explanation), worst_moment_section(run.explanation)
    assert msgspec.json.decode(msgspec.json.encode([summary, *sections]))[0]["diagnosis"]
    causes = summary.diagnosis.causes
    assert sum(each.share for each in causes if not each.evidence.startswith("Or else")) <= 1.01
    assert not any("nan" in str(each).split() for each in causes)
    if summary.slo and summary.slo.attainment is not None and summary.slo.attainment < 0.99:
        assert causes


@pytest.mark.parametrize("idle_ms", [600, 5000])
def test_streams_that_hang_were_not_slow_to_decode(idle_ms):
    chunks_ms = 50 + 11 * np.arange(20)
    records = [
        record(chunks_ms, 60 * n)
        if n % 4
        else record(chunks_ms[:16], 60 * n, end_ms=chunks_ms[15] + idle_ms, status="timeout")
        for n in range(200)
    ]
    assert codes(records) == ["stalls"]
