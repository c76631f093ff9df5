"""Each rule of the scheduler with exact times, then what must hold of any engine and any traffic."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from workers.engine import scheduler
from workers.engine.kv_cache import block_hashes
from workers.engine.scheduler import NEVER, Costs, Engine, Job, Limits

ROOMY = Limits(max_batch=8, batch_tokens=1000, kv_tokens=4000, block_tokens=4, late_steps=0)
STEP = Costs(100)
PROMPTS = Costs(100, prefill_ns=1)


def job(prompt, output, text=None, **more):
    """`text` has a letter for each token of the prompt and the answer."""
    return Job(prompt, output, block_hashes(list(text or ""), 4), **more)


def played(costs, *arrivals, **limits):
    """The times of each job's tokens, and the engine. An arrival is a time and a job."""
    engine = Engine(costs, replace(ROOMY, **limits))
    for at_ns, each in arrivals:
        engine.advance(at_ns)
        engine.add(each, at_ns)
    engine.advance(NEVER - 1)
    return [list(each.times_ns) for _, each in arrivals], engine


def test_each_cost_is_paid_for_what_it_names():
    costs = Costs(1_000_000, decode_ns=100_000, context_ns=1000, prefill_ns=100, attention_ns=1)
    (times,), _ = played(costs, (5, job(4, 3)))
    first = 5 + 1_100_000 + 4 * 100 + (1 + 2 + 3 + 4)
    assert times == [first, first + 1_105_000, first + 1_105_000 + 1_106_000]


def test_costs_below_a_nanosecond_add_up():
    (times,), _ = played(Costs(0.25), (0, job(1, 400)))
    assert times[-1] == 100


def test_a_long_prompt_is_read_in_chunks_of_what_the_decodes_leave_of_the_budget():
    (stream, long), _ = played(PROMPTS, (0, job(1, 6)), (50, job(25, 2)), batch_tokens=11)
    assert stream == [101, 211, 321, 426, 526, 626]  # beside chunks of 10, 10 and 5
    assert long == [426, 526]


def test_chunks_pay_for_the_same_attention_as_the_whole_prompt():
    costs = Costs(0, attention_ns=1)
    whole, chunked = (played(costs, (0, job(100, 1)), batch_tokens=n)[0] for n in (100, 7))
    assert whole == chunked == [[100 * 101 // 2]]


def test_with_prefill_first_streams_stand_still_through_every_chunk():
    arrivals = (0, job(1, 3)), (50, job(25, 2))
    (stream, long), _ = played(PROMPTS, *arrivals, batch_tokens=10, prefill_first=True)
    assert (stream, long) == ([101, 526, 626], [426, 526])


def test_a_full_batch_makes_the_next_wait_for_an_end():
    times, _ = played(STEP, (0, job(1, 3)), (1, job(1, 9)), (2, job(1, 1)), max_batch=2)
    assert (times[0][-1], times[2]) == (300, [400])


@pytest.mark.parametrize(("late_steps", "first"), [(0, 300), (1, 400), (2, 500)])
def test_a_new_request_misses_the_steps_that_are_already_planned(late_steps, first):
    times, _ = played(STEP, (0, job(1, 9)), (150, job(1, 1)), late_steps=late_steps)
    assert times[1] == [first]


def test_nothing_is_planned_ahead_of_an_engine_that_is_about_to_be_empty():
    times, _ = played(STEP, (0, job(1, 2)), (150, job(1, 1)), (1000, job(1, 1)), late_steps=1)
    assert times[1:] == [[300], [1100]]


def test_a_head_whose_whole_prompt_does_not_fit_blocks_those_behind_it():
    arrivals = (0, job(8, 4)), (1, job(12, 1)), (2, job(1, 1))
    times, engine = played(STEP, *arrivals, kv_tokens=20)
    assert times == [[100, 200, 300, 400], [500], [500]]
    assert engine.totals.preemptions == 0


def test_the_newest_is_preempted_to_the_front_and_computes_prompt_and_answer_again():
    """Four blocks. The first job needs its third for its sixth token, when each holds two."""
    arrivals = (0, job(4, 7)), (1, job(4, 6)), (2, job(1, 1))
    (old, new, last), engine = played(PROMPTS, *arrivals, kv_tokens=16, max_batch=2)
    assert old == [104, 208, 308, 408, 508, 608, 708]
    assert new == [208, 308, 408, 508, 708 + 100 + (4 + 4) + 1, 917]
    assert (last, engine.totals.preemptions) == ([817], 1)
    assert engine.totals.prompt_tokens == 9


def test_a_step_that_preempted_admits_none():
    """The first job's prompt holds the second's answer, so the second would fit again at once."""
    arrivals = (0, job(12, 8, "aaaabbbbcccc")), (1, job(4, 6, "aaaabbbbcc"))
    (_, new), engine = played(STEP, *arrivals, kv_tokens=24, cache_tokens=24)
    assert (new, engine.totals.preemptions) == ([200, 300, 400, 500, 600, 800], 1)


def test_a_preempted_job_does_not_compute_what_is_still_cached():
    arrivals = (0, job(4, 7, "a" * 11)), (1, job(4, 6, "b" * 10))
    (_, new), _ = played(PROMPTS, *arrivals, kv_tokens=16, cache_tokens=16)
    assert new[4] == 708 + 100 + 4  # the first job took only the later of its two blocks


@pytest.mark.parametrize(
    ("text", "cached"),
    [
        ("aaaabbbbccx", 8),  # whole blocks
        ("aaaabbbb", 4),  # the last token is computed
        ("aaaabbbbccccx", 12),  # the answer too
        ("aaaabbbbccccddddx", 12),  # but for its last token, which was never computed
        ("xaaabbbbc", 0),
    ],
)
def test_what_hits_the_prefix_cache(text, cached):
    first, second = job(10, 6, "aaaabbbbccccdddd"), job(len(text), 1, text)
    (_, times), engine = played(PROMPTS, (0, first), (1000, second), cache_tokens=100)
    assert (second.cached_tokens, times) == (cached, [1100 + len(text) - cached])
    assert (engine.totals.cached_tokens, engine.totals.queried_tokens) == (cached, 10 + len(text))


@pytest.mark.parametrize(
    ("limits", "cached"),
    [
        ({"cache_tokens": 100}, 12),
        ({"cache_tokens": 100, "kv_tokens": 20}, 8),  # another request's three blocks leave two
        ({"cache_tokens": 12}, 4),
        ({"cache_tokens": 0}, 0),
    ],
)
def test_the_cache_is_what_is_free_of_the_kv_cache_and_tails_go_first(limits, cached):
    first, again = (job(13, 1, "aaaabbbbccccd") for _ in range(2))
    played(STEP, (0, first), (1000, job(9, 1, "x" * 9)), (2000, again), **limits)
    assert again.cached_tokens == cached


def test_running_jobs_share_the_blocks_of_a_prefix():
    arrivals = [(0, job(13, 3, "aaaabbbbcccc" + own)) for own in "xyz"]
    times, _ = played(STEP, *arrivals, kv_tokens=24, cache_tokens=24)
    assert [each[0] for each in times] == [100, 200, 200]


def test_a_prompt_that_another_server_computed_costs_one_token():
    assert played(PROMPTS, (0, job(500, 1, prefilled=500)))[0] == [[101]]


def test_an_abort_frees_the_place_but_does_not_shorten_the_step():
    engine, first, second = Engine(STEP, replace(ROOMY, max_batch=1)), job(1, 50), job(1, 1)
    engine.add(first, 0)
    engine.add(second, 0)
    engine.advance(250)
    engine.abort(first)
    assert engine.advance(10_000) == [second]
    assert (list(first.times_ns), list(second.times_ns)) == ([100, 200], [400])


def test_a_job_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="never fit"):
        played(STEP, (0, job(10, 7)), kv_tokens=19)


def test_a_lone_stream_is_looked_at_only_for_its_first_token_and_its_end():
    engine, woken = Engine(Costs(100, context_ns=0.3), ROOMY), []
    engine.add(lone := job(10, 500), 0)
    while engine.news_ns != NEVER:
        woken.append(engine.news_ns)
        engine.advance(engine.news_ns)
    assert woken == [lone.times_ns[0], lone.times_ns[-1]]


def random_case(seed):
    """Costs, limits that often bind, and times at which a job is added or aborted."""
    random = Random(seed)
    block = random.choice([1, 4, 16])
    costs = Costs(*(random.choice([0, random.uniform(0, most)]) for most in (900, 50, 2, 9, 0.1)))
    limits = Limits(
        max_batch=random.choice([1, 3, 20]),
        batch_tokens=random.choice([2, 30, 1000]),
        kv_tokens=random.choice([176, 400, 10_000]),
        cache_tokens=random.choice([0, 64, 10_000]),
        block_tokens=block,
        late_steps=random.randrange(3),
        prefill_first=random.random() < 0.3,
    )
    calls, at_ns, gap_ns = [], 0, random.choice([300, 3000, 30_000])
    for number in range(40):
        at_ns += random.randrange(gap_ns)
        prompt, output = random.randint(1, 90), random.choice([1, 2, random.randint(1, 80)])
        words = [random.choice("ab")] * random.randrange(170) + [str(number)] * 170
        hashes = block_hashes(words[: prompt + output], block)
        calls.append((at_ns, number, (prompt, output, hashes, random.random() < 0.1)))
        if random.random() < 0.2:
            calls.append((at_ns + 1 + random.randrange(20_000), number, None))
    return costs, limits, [*sorted(calls, key=lambda call: call[0]), (NEVER - 1, None, None)]


def drive(seed, advance):
    """All that can be seen of the engine at each call, and its jobs."""
    costs, limits, calls = random_case(seed)
    engine, jobs, seen = Engine(costs, limits), [], []
    for at_ns, number, shape in calls:
        news = [jobs.index(each) for each in advance(engine, at_ns)]
        times = [list(engine.times_ns(each)) for each in engine.running]
        seen.append((news, times, engine.kv.free, list(engine.kv.cached), str(engine.totals)))
        if shape:
            jobs.append(Job(*shape))
            engine.add(jobs[-1], at_ns)
        elif number is not None:
            engine.abort(jobs[number])
    return seen, [(list(j.times_ns), j.cached_tokens, j.admitted_ns, j.ended) for j in jobs]


def one_step_at_a_time(engine, now_ns, check=lambda engine: None):
    news, promised_ns = [], engine.news_ns
    while (at_ns := engine.step_ends_ns) <= now_ns:
        check(engine)
        news += (new := engine.step())
        assert not new or at_ns >= promised_ns
        promised_ns = engine.news_ns if new else max(promised_ns, engine.news_ns)
    return news


def test_many_steps_at_once_equal_one_at_a_time(monkeypatch):
    for seed in range(150):
        monkeypatch.setattr(scheduler, "_MOST_STEP_TIMES", 10 if seed % 2 else 10**6)
        at_once = drive(seed, Engine.advance)
        monkeypatch.undo()
        assert at_once == drive(seed, one_step_at_a_time), seed


class Checker:
    """Runs an engine one step at a time, and looks at it during each."""

    def __init__(self):
        self.before, self.admitted = {}, set()

    def advance(self, engine, now_ns):
        self.engine = engine
        return one_step_at_a_time(engine, now_ns, self.check)

    def known(self, each, tokens):
        """Its tokens that this step did not compute. Of some we know only that it computed one."""
        first_time = each not in self.admitted and not each.prefilled
        return self.before.get(each, each.cached_tokens if first_time else tokens - 1)

    def check(self, engine):
        limits, kv, steps = engine.limits, engine.kv, engine._decode_steps
        now = {j: steps - j.origin if j.ending else j.computed for j in engine.running}
        budgeted = [each for each in now if not (limits.prefill_first and each.ending)]
        assert sum(now[j] - self.known(j, now[j]) for j in budgeted) <= limits.batch_tokens
        assert len(now) <= limits.max_batch
        named = Counter(block for each in now for block in each.hashes[: each.named])
        own = sum(-(-tokens // limits.block_tokens) - each.named for each, tokens in now.items())
        assert (kv.holders, kv.free) == (named, kv.blocks - len(named) - own)
        assert len(kv.cached) <= min(kv.free, limits.cache_tokens // limits.block_tokens)
        assert not kv.cached.keys() & named
        self.before = now
        self.admitted |= now.keys()


def test_no_limit_is_ever_passed_blocks_are_conserved_and_every_job_ends_once():
    preemptions = hits = 0
    for seed in range(150):
        seen, jobs = drive(seed, (checker := Checker()).advance)
        engine, calls = checker.engine, random_case(seed)[2]
        news = Counter(number for each in seen for number in each[0])
        outputs = {number: shape[1] for _, number, shape in calls if shape}
        aborted = {number for _, number, shape in calls if not shape}
        for number, (times, _, _, ended) in enumerate(jobs):
            assert times == sorted(times)
            assert ended == (len(times) == outputs[number])
            assert ended or number in aborted
            assert news[number] == bool(times) + (ended and len(times) > 1)
        assert (engine.kv.free, engine.running, engine.news_ns) == (engine.kv.blocks, {}, NEVER)
        assert engine.totals.output_tokens == sum(len(times) for times, *_ in jobs)
        preemptions += engine.totals.preemptions
        hits += engine.totals.cached_tokens
    assert min(preemptions, hits) > 100  # the cases do reach these paths
