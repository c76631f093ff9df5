"""With steps of one length and free prompts, an engine is a queue with `max_batch` slots."""

from math import factorial

import numpy as np
import pytest

from tests.support.queues import arrivals_s, heavy_tailed, slotted
from workers.engine.scheduler import NEVER, Costs, Engine, Job, Limits


def waits_ns(due_ns, tokens, slots, step_ns):
    engine = Engine(Costs(step_ns), Limits(slots, 10**6, 10**9, late_steps=0))
    jobs = [Job(1, count) for count in tokens.tolist()]
    for at_ns, job in zip(due_ns.tolist(), jobs, strict=True):
        engine.advance(at_ns)
        engine.add(job, at_ns)
    engine.advance(NEVER - 1)
    assert [job.times_ns[-1] - job.admitted_ns for job in jobs] == (tokens * step_ns).tolist()
    return np.array([job.admitted_ns for job in jobs]) - due_ns


@pytest.mark.parametrize(("slots", "load"), [(1, 0.7), (8, 0.9), (32, 1.1)])
def test_each_request_waits_as_in_a_plain_queue_to_within_a_step(slots, load):
    """A request can begin only when a step does, which makes it at most one step later."""
    step_ns = 10**7
    for seed in range(5):
        tokens = np.ceil(heavy_tailed(seed, 50, 1000)).astype(int)
        due_ns = (arrivals_s(seed, load * slots / 0.5, 1000) * 1e9).astype(int)
        plain_ns = slotted(due_ns, slots, tokens * step_ns) - due_ns
        later_ns = waits_ns(due_ns, tokens, slots, step_ns) - plain_ns
        assert 0 <= later_ns.min() <= later_ns.max() <= step_ns
        assert plain_ns.mean() > 5 * step_ns


def test_waiting_agrees_with_erlang_c_within_sampling_error():
    slots, offered, step_ns, mean_tokens = 4, 2.8, 10**6, 200
    service_ns, shares, means = step_ns * mean_tokens, [], []
    for seed in range(20):
        tokens = np.random.default_rng([seed, 1]).geometric(1 / mean_tokens, 1500)
        due_ns = arrivals_s(seed, offered / service_ns, 1500).astype(int)
        waits = waits_ns(due_ns, tokens, slots, step_ns)[100:]
        shares.append(np.mean(waits > step_ns))
        means.append(np.mean(waits))
    full = offered**slots / factorial(slots) * slots / (slots - offered)
    waiting = full / (full + sum(offered**busy / factorial(busy) for busy in range(slots)))
    for found, true in ((shares, waiting), (means, waiting * service_ns / (slots - offered))):
        error = np.std(found, ddof=1) / len(found) ** 0.5
        assert abs(np.mean(found) - true) < 3 * error < 0.2 * true
