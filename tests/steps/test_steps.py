"""The steps that are read from token times, against those that an engine really took."""

import numpy as np
import pytest

from orchestrator.steps.costs import Rounds, decode_cost, fit
from orchestrator.steps.replicas import replicas_of
from orchestrator.steps.table import pauses_of, steps_of
from orchestrator.steps.timings import Spans, Timings, sum_at
from workers.engine.scheduler import NEVER, Engine, Job
from workers.engine.settings import Settings


def served(seed, replicas=1, jitter_ms=0, every=1, **flags):
    """Timings of 150 requests on each replica, the replica of each, and the engines."""
    dice, settings = np.random.default_rng(seed), Settings(context_ns=200, **flags)
    engines = [Engine(settings.costs(), settings.limits()) for _ in range(replicas)]
    sent_s = dice.exponential(0.15 / replicas, 150 * replicas).cumsum()
    own = dice.integers(replicas, size=len(sent_s))
    jobs = [Job(int(dice.integers(100, 1500)), int(dice.integers(40, 200))) for _ in sent_s]
    for job, at_s, replica in zip(jobs, sent_s, own, strict=True):
        engines[replica].advance(round(at_s * 1e9))
        engines[replica].add(job, round(at_s * 1e9))
    for engine in engines:
        engine.advance(NEVER - 1)
    times_s = [np.union1d(job.times_ns[::every], job.times_ns[-1:]) / 1e9 for job in jobs]
    times_s = [np.sort(each + dice.exponential(jitter_ms / 1000, len(each))) for each in times_s]
    edges_s = (np.array([each[place] for each in times_s]) for place in (0, -1))
    prompt, output = np.array([(job.prompt_tokens, job.output_tokens) for job in jobs], float).T
    chunks = np.array(list(map(len, times_s))), np.concatenate(times_s)
    return Timings(sent_s, *edges_s, prompt, 0 * prompt, output, 0 * own, *chunks), own, engines


def table(timings):
    return steps_of(timings, pauses_of(timings, may_be_mixed=False))


@pytest.mark.parametrize("flags", [{}, {"batch_tokens": 512}, {"kv_tokens": 8000}], ids=str)
def test_every_step_that_gave_a_token_is_a_row_with_its_streams(flags):
    timings, _, _ = served(0, **flags)
    steps, (ends_s, tokens) = table(timings), np.unique(timings.chunks_s, return_counts=True)
    assert np.array_equal(steps.until_s, ends_s)
    assert np.array_equal(steps.until_s[steps.first_step], timings.first_s)
    decoded = tokens - np.bincount(steps.first_step, minlength=len(steps))
    assert np.mean(steps.streams == decoded) > (0.97 if "kv_tokens" in flags else 0.9999)


def test_a_pause_is_a_preemption():
    roomy, _, _ = served(1, batch_tokens=256)
    assert len(table(roomy).pauses.chunk) == 0
    tight, _, (engine,) = served(1, kv_tokens=8000)
    # One that is over within a few steps cannot be told from a slow step.
    assert (
        engine.totals.preemptions / 2 < len(table(tight).pauses.chunk) <= engine.totals.preemptions
    )


@pytest.mark.parametrize("jitter_ms", [0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_the_costs_are_the_engines(seed, jitter_ms):
    timings, _, _ = served(seed, jitter_ms=jitter_ms)
    steps = table(timings)
    cost = decode_cost(steps, every := np.ones(len(steps), bool))
    assert cost.step_s + 10 * cost.stream_s + 9000 * cost.context_s == pytest.approx(
        0.0133, rel=0.02
    )
    extra_s = (steps.took_s - cost.of(steps)) * (steps.waiting > 0)
    prefill = Rounds(timings, steps, every).cost(extra_s)
    assert prefill.of(*np.full((2, 1), 1000.0)) == pytest.approx(0.03015, rel=0.04)


@pytest.mark.parametrize("blur", [{}, {"jitter_ms": 0.3}, {"every": 3}], ids=str)
@pytest.mark.parametrize("replicas", [1, 2, 5])
def test_requests_are_put_with_their_replica(replicas, blur):
    timings, own, _ = served(replicas, replicas, **blur)
    found = replicas_of(timings)
    majorities = (np.bincount(own[found.group == each]).max() for each in set(found.group))
    assert (found.is_sharp, sum(majorities) / len(own) > 0.95) == (True, True)
    assert replicas <= found.count <= replicas + 2 * ("every" in blur) * (replicas > 1)


def test_streams_that_keep_no_step_show_no_replicas():
    timings, _, _ = served(0, jitter_ms=20)
    assert not replicas_of(timings).is_sharp


def test_outliers_above_do_not_move_a_fit():
    dice = np.random.default_rng(0)
    tokens = dice.uniform(0, 1000, 400)
    values = 5 + 0.1 * tokens + dice.exponential(500, 400) * (dice.random(400) < 0.4)
    weights = fit([np.ones(400), tokens, 2 * tokens], values, 0.2)
    assert weights == pytest.approx([5, 0.1, 0], rel=0.03)


def test_sums_over_spans_are_those_of_a_loop():
    dice = np.random.default_rng(0)
    since_s, at_s = dice.uniform(0, 100, (2, 60))
    until_s, amounts, per_s = since_s + dice.uniform(0, 5, 60), *dice.uniform(1, 9, (2, 60))
    holds = (since_s <= at_s[:, None]) & (at_s[:, None] < until_s)
    grown = (holds * (amounts + per_s * (at_s[:, None] - since_s))).sum(axis=1)
    assert sum_at(since_s, until_s, amounts, at_s, per_s) == pytest.approx(grown, abs=1e-9)
    ticks_s = np.arange(0, 110, 0.001)
    covered = ((since_s <= ticks_s[:, None]) & (ticks_s[:, None] < until_s)).any(axis=1)
    within_s = Spans.covering(since_s, until_s).between(np.array([20.0]), np.array([70.0]))
    assert within_s == pytest.approx(covered[20_000:70_000].sum() / 1000, abs=0.02)
