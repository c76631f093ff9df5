"""Overload, at the end of a run and while it goes, on simulated servers whose capacity is known."""

import re
from functools import cache

import numpy as np
import pytest

from orchestrator.judge.keeping_up import overload_of
from orchestrator.reducer.trends import trends_of
from orchestrator.reports.terminal import run_text
from orchestrator.watch.falling_behind import FallingBehind
from tests.support.folders import START_NS, analysis_of, codes, judged, record
from tests.support.plans import plan_of
from tests.support.queues import arrivals_s, batching, heavy_tailed, slotted
from workers.client.counters import Counters
from workers.model.assignment import Stage

SECONDS, DRAIN_S = 60, 10


def slots(due_s, seed):
    began_s = slotted(due_s, 10, 0.5)
    return began_s + 0.4, began_s + 0.5


def varied_slots(due_s, seed):
    service_s = 0.2 + heavy_tailed(seed, 1.4, len(due_s))
    began_s = slotted(due_s, 32, service_s)
    return began_s + 0.2, began_s + service_s


def batches(due_s, seed):
    return batching(heavy_tailed(seed, 100, len(due_s)), due_s)[1:]


def unlimited(due_s, seed):
    """Never overloaded, though its answers are so long that open streams grow all through the run."""
    return due_s + heavy_tailed(seed, 5, len(due_s)), due_s + heavy_tailed(seed, 40, len(due_s))


CAPACITIES = {slots: 20, varied_slots: 20, batches: 21.7, unlimited: 20}


def timeline(server, factor, seed, burstiness=1.0):
    rate = factor * CAPACITIES[server]
    due_s = arrivals_s(seed, rate, int(2 * rate * SECONDS), burstiness)
    due_s = due_s[due_s < (SECONDS if factor < 10 else SECONDS / 10)]
    return due_s, *server(due_s, seed), burstiness


def as_records(due_s, first_s, end_s, over_s=SECONDS + DRAIN_S):
    records = []
    for due, first, end in np.column_stack([due_s, first_s, end_s]) * 1000:
        seen = [at - due for at in (first, end) if at <= over_s * 1000]
        status = "ok" if len(seen) == 2 else "unfinished"
        records.append(record(seen, due, end_ms=min(end, over_s * 1000) - due, status=status))
    return records


def overload_in(records, *overrides, **manifest):
    return overload_of(trends_of(analysis_of(records, *overrides, **manifest)))


def at_the_end(due_s, first_s, end_s, burstiness):
    records = as_records(due_s, first_s, end_s)
    return overload_in(records, f"load.burstiness={burstiness}")


def while_it_goes(*run):
    """The first thing said, and when."""
    return next(all_news(*run), None)


def all_news(due_s, first_s, end_s, burstiness):
    watch = FallingBehind(plan_for(burstiness), START_NS, due_s[-1])
    for now_s in np.arange(0.75, SECONDS, 0.75):
        sent, answered, ended = due_s <= now_s, first_s <= now_s, end_s <= now_s
        counters = Counters(started=sent.sum(), ended=ended.sum(), ok=ended.sum())
        counters.waiting = sent.sum() - answered.sum()
        counters.chunks = int(50 * (np.minimum(end_s, now_s) - first_s).clip(0).sum())
        counters.newest_answered_ns, counters.newest_finished_ns = (
            START_NS + int(due_s[rows].max() * 1e9) if rows.any() else 0
            for rows in (answered, ended)
        )
        if news := watch.news(now_s, counters):
            yield now_s, news


@cache
def plan_for(burstiness):
    return plan_of("load.rate=1", f"load.duration={SECONDS}", f"load.burstiness={burstiness}")


@pytest.mark.parametrize("server", [slots, varied_slots, batches])
@pytest.mark.parametrize(
    ("factor", "seeds", "least", "least_live"),
    [(1.1, 20, 0.85, 0.6), (1.3, 8, 1, 1), (3, 2, 1, 1), (100, 1, 1, 1)],
)
def test_overload_is_named_with_the_rate_that_was_sustained(
    server, factor, seeds, least, least_live
):
    runs = [timeline(server, factor, seed) for seed in range(seeds)]
    found = list(filter(None, (at_the_end(*run) for run in runs)))
    assert len(found) >= least * seeds
    assert np.median([each.sustained_per_s for each in found]) == pytest.approx(
        CAPACITIES[server], rel=0.06
    )
    live = list(filter(None, (while_it_goes(*run) for run in runs)))
    assert len(live) >= least_live * seeds
    assert factor < 3 or max(at_s for at_s, _ in live) < 8


@pytest.mark.slow
def test_a_server_that_keeps_up_is_seldom_called_overloaded():
    cases = [(server, 0.8, 1) for server in CAPACITIES] + [(slots, 0.9, 1), (slots, 0.5, 0.1)]
    runs = [
        timeline(server, load, seed, shape) for server, load, shape in cases for seed in range(15)
    ]
    assert sum(at_the_end(*run) is not None for run in runs) <= 0.03 * len(runs)
    assert sum(while_it_goes(*run) is not None for run in runs) <= 0.03 * len(runs)


def test_a_start_up_rise_is_no_overload():
    due_s = np.arange(1000) / 10
    first_s = due_s + 0.1 + 0.03 * due_s.clip(0, 40)
    assert overload_in(as_records(due_s, first_s, first_s + 1, 200)) is None


def drifting(seed, rate, last_s, even=False):
    """A server with no queue, whose TTFT goes from 0.2 s to `last_s` in 40 s."""
    due_s = np.arange(40 * rate) / rate if even else arrivals_s(seed, rate, 40 * rate)
    noise = np.random.default_rng([seed, 2]).lognormal(0, 0.05, len(due_s))
    first_s = due_s + (0.2 + (last_s - 0.2) * due_s / due_s[-1]) * noise
    return as_records(due_s, first_s, first_s + 0.1)


@pytest.mark.parametrize(
    ("rate", "last_s", "even"), [(10, 0.36, False), (10, 0.36, True), (20, 1.5, False)]
)
def test_a_drift_is_named_and_the_slo_is_judged(rate, last_s, even):
    for seed in range(6):
        summary = judged(drifting(seed, rate, last_s, even), "slo.ttft_ms=4000")
        assert (codes(summary), summary.slo.result) == ({"latency_drifted"}, "pass")
    assert "Latency drifted: TTFT from due p50 rose from 2" in run_text(summary)


def unbounded_batch(due_s, seed):
    """Nothing ever waits for a slot; every stream slows down. It finishes 16.7 requests/s."""
    return batching(np.full(len(due_s), 300), due_s, most=10**6)[1:]


@pytest.mark.parametrize(
    ("server", "rate"), [(slots, 20.2), (slots, 21), (unbounded_batch, 18), (batches, 26)]
)
def test_a_slight_overload_is_no_drift_and_finishes_less_than_is_offered(server, rate):
    runs = [np.arange(40 * rate) / rate, *(arrivals_s(seed, rate, 800) for seed in range(8))]
    trends = [trends_of(analysis_of(as_records(due, *server(due, 0), 400)))[0] for due in runs]
    assert trends[0].queue_growth_ms_per_s
    assert not any(trend.drift for trend in trends)
    grew = [trend for trend in trends if trend.queue_growth_ms_per_s]
    assert all(trend.sustained_per_s < trend.offered_per_s for trend in grew)


def test_a_live_rate_is_given_only_once_it_has_settled():
    """The first of these heavy-tailed answers to end give from a fifth to twice the true rate."""
    for seed in range(8):
        due_s = arrivals_s(seed, 25, 25 * SECONDS)
        service_s = 0.2 + heavy_tailed(seed, 6, len(due_s))
        began_s = slotted(due_s, 32, service_s)
        said = " ".join(news for _, news in all_news(due_s, began_s + 0.2, began_s + service_s, 1))
        (rate,) = re.findall(r"finishes about (\S+)", said)
        assert float(rate) == pytest.approx(32 / 6.2, rel=0.3)


def test_a_server_that_finishes_next_to_nothing():
    due_s = np.arange(200) / 10
    began_s = slotted(due_s, 4, 35)
    summary = judged(as_records(due_s, began_s + 12, began_s + 35, 80))
    assert summary.overload.sustained_per_s == pytest.approx(4 / 35, rel=0.05)
    assert "Overloaded: the server finishes about 0.11 requests/s" in run_text(summary)
    assert "load.drain" not in run_text(summary)
    nothing = judged(as_records(due_s, began_s + 12, began_s + 35, 30))
    assert codes(nothing) >= {"overloaded", "nothing_succeeded"}
    assert nothing.latency_ms.ttft.count == 4


@pytest.mark.parametrize(
    ("refused", "overloaded"),
    [(lambda n: n % 11 == 0, True), (lambda n: n % 100, True), (lambda n: 700 < n < 850, False)],
)
def test_steady_refusals_are_overload_and_an_outage_is_not(refused, overloaded):
    busy = {"end_ms": 1, "status": "http_error", "http_status": 503}
    records = [
        record([], 25 * n, **busy) if refused(n) else record([90], 25 * n) for n in range(1200)
    ]
    found = overload_in(records)
    assert (found is not None) == overloaded
    if overloaded:
        served = sum(not refused(n) for n in range(1200)) / 30
        assert (found.shown_by, found.sustained_per_s) == (
            "refusals",
            pytest.approx(served, rel=0.02),
        )


def test_the_stage_that_overloads_is_named_though_the_run_recovers():
    due_s = np.concatenate(
        [np.arange(0, 10, 0.1), np.arange(10, 20, 0.025), np.arange(20, 60, 0.2)]
    )
    stages = [Stage(0, 10, 10, 10, 1), Stage(10, 20, 40, 40, 2), Stage(20, 60, 5, 5, 3)]
    found = overload_in(as_records(due_s, *slots(due_s, 0)), stages=stages, steady=False)
    assert (found.stage, found.offered_per_s, found.sustained_per_s) == pytest.approx(
        (2, 40, 20), rel=0.03
    )


def test_one_replica_that_falls_behind_among_several():
    due_s = arrivals_s(0, 100, 3000)
    first_s, end_s = due_s + 0.4, due_s + 0.5
    first_s[::4], end_s[::4] = slots(due_s[::4], 0)
    assert at_the_end(due_s, first_s, end_s, 1) is not None


def test_no_live_rate_comes_from_the_first_request_of_a_batch():
    due_s = np.arange(200) / 10
    end_s = slotted(due_s, 4, 45) + 45 + np.arange(200) % 4
    watch, said = FallingBehind(plan_for(1.0), START_NS, due_s[-1]), []
    for now_s in np.arange(0.75, SECONDS, 0.75):
        sent, ended = (due_s <= now_s).sum(), (end_s <= now_s).sum()
        counters = Counters(started=sent, ended=ended, ok=ended, waiting=max(0, sent - ended - 4))
        counters.newest_answered_ns = START_NS + int(due_s[ended] * 1e9) + 1
        said += filter(None, [watch.news(now_s, counters)])
    assert "has finished 0 requests" in said[0]
    assert "finishes about 0.08" in said[1]


@pytest.mark.parametrize(("unrested_s", "named"), [(0.01, True), (2, False)])
def test_a_client_that_is_behind_with_its_reading_does_not_blame_the_server(unrested_s, named):
    watch, said = FallingBehind(plan_for(1.0), START_NS, 20), []
    for now_s in np.arange(0.75, 20, 0.75):
        sent = int(100 * now_s)
        counters = Counters(started=sent, waiting=sent - 4, busy_for_ns=int(unrested_s * 1e9))
        counters.newest_answered_ns = START_NS + 1
        said += filter(None, [watch.news(now_s, counters)])
    assert bool(said) == watch.overloaded == named


def test_the_offered_rate_is_the_one_that_was_sent_when_we_fell_behind():
    sent_s = np.arange(1200) / 40
    records = [
        record([(first - sent) * 1000, (end - sent) * 1000], sent * 400, lag_ms=sent * 600)
        for sent, first, end in zip(sent_s, *slots(sent_s, 0), strict=True)
    ]
    found = judged(records, "load.rate=100", offered_per_s=100).overload
    assert (found.offered_per_s, found.sustained_per_s) == pytest.approx((40, 20), rel=0.05)


@pytest.mark.parametrize(("batch", "queued"), [(4, True), (16, False)])
def test_a_closed_loop_past_the_servers_batch_is_told_so(batch, queued):
    starts_ms = np.arange(160) // batch * 1000
    due_ms = np.append(np.zeros(16), starts_ms + 1000)[:160]
    records = [
        record(start - due + np.linspace(100, 1000, 10), due)
        for start, due in zip(starts_ms, due_ms, strict=True)
    ]
    summary = judged(records, "load.concurrency=16", closed_loop=True)
    assert ("streams_queued" in codes(summary)) == queued
    assert ("load.concurrency=4" in run_text(summary)) == queued
