"""A batching scheduler that follows vLLM's rules. It has no clock: the caller says what time it is.

An engine works in steps. A step is planned when it begins, and its tokens come when it ends:

1. Each decoding job gets one token. If the KV cache lacks the blocks for that, the newest jobs are
   preempted: they go to the front of the queue, and later compute again what is no longer cached.
2. The rest of the token budget goes to prompts: first to one that is partly read, then to waiting
   jobs in order, while the batch has room and the whole prompt fits. A step that preempted admits
   none. The step that ends a prompt gives its first token.

With `prefill_first`, a step reads prompts if it can, and decodes only otherwise. With `reserves`, a
job is admitted only if its whole answer fits too.

Most steps only decode, and those cost no work for each job. Decoding jobs move together, so one
count of decode steps tells how long each job is, when it needs a block and when it ends; and one
list of step times holds the times of all their tokens. Until a job ends, one can be admitted or the
KV cache is full, the steps are *quiet*: each takes a fixed time longer than the one before, so
`advance` runs them all at once. Times are kept in whole picoseconds, which makes that sum exact
although a token of context costs only some nanoseconds.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import accumulate, count, islice

from msgspec import Struct

from workers.engine.kv_cache import KvCache

NEVER = 2**63 - 1
_PS_PER_NS = 1000
_MOST_STEP_TIMES = 1 << 16


class Costs(Struct, frozen=True):
    """A step takes the sum of these, each multiplied by how many the step has."""

    step_ns: float
    decode_ns: float = 0  # a sequence in the step
    context_ns: float = 0  # a token that a decoding sequence attends to
    prefill_ns: float = 0  # a prompt token
    attention_ns: float = 0  # a pair of a prompt token and a token that it attends to
    chunk_ns: float = 0  # a prompt of which the step reads any part, beyond `decode_ns`
    # What a step of so many tokens takes besides. It is straight between these, and level beyond.
    bends: tuple[tuple[int, float], ...] = ()

    def bend_ns(self, tokens: float) -> float:
        if not self.bends:
            return 0
        place = bisect_left(self.bends, (tokens,))
        (low, low_ns), (high, high_ns) = self.bends[max(0, place - 1)], self.bends[: place + 1][-1]
        return low_ns + (high_ns - low_ns) * (tokens - low) / max(1, high - low)

    def decoding_ns(self, streams: float, context: float) -> float:
        """Of a step that reads no prompt."""
        straight_ns = self.step_ns + self.decode_ns * streams + self.context_ns * context
        return straight_ns + self.bend_ns(streams)


class Limits(Struct, frozen=True):
    max_batch: int
    batch_tokens: int
    kv_tokens: int
    cache_tokens: int = 0  # the most that is kept of ended requests. 0 turns prefix caching off.
    block_tokens: int = 16
    late_steps: int = 1  # steps that are already planned when a request comes, and go without it
    prefill_first: bool = False
    reserves: bool = False

    @property
    def caching(self) -> bool:
        return self.cache_tokens >= self.block_tokens

    @property
    def longest(self) -> int:
        """The most tokens of prompt and answer that one job may have."""
        return self.kv_tokens - self.kv_tokens % self.block_tokens


@dataclass(eq=False, slots=True)
class Job:
    """One sequence to generate. The engine fills in all but the first four fields."""

    prompt_tokens: int
    output_tokens: int
    hashes: Sequence[int] = ()  # of the blocks of its prompt and answer
    prefilled: int = 0  # tokens of its prompt that were computed elsewhere
    admitted_ns: int | None = None  # the first time
    cached_tokens: int = 0
    ended: bool = False  # with all its tokens
    times_ns: "array[int]" = field(default_factory=lambda: array("q"))  # read by `Engine.times_ns`
    joins_at: int = 0  # the first step that may admit it
    computed: int = 0  # its tokens in the KV cache, not counting those of its present decoding
    named: int = 0  # its blocks that others can share
    reserved: int = 0  # blocks that it may come to hold alone
    # While it decodes:
    ending: "tuple[int, int, Job] | None" = None  # its last decode step, and a tie-breaker
    origin: int = 0  # the count of decode steps, less its tokens in the KV cache
    copied: int = 0  # how much of the engine's list of step times it has seen


@dataclass(slots=True)
class Totals:
    prompt_tokens: int = 0
    output_tokens: int = 0
    queried_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


@lru_cache(maxsize=64)
def _fixed_costs_ps(step_ns: float, bends: tuple[tuple[int, float], ...]) -> Callable[[int], int]:
    """By the tokens in a step."""
    costs = Costs(step_ns, bends=bends)
    return cache(lambda tokens: round(costs.decoding_ns(tokens, 0) * _PS_PER_NS))


class Engine:
    """Call `advance` up to the present before `add`, `abort` or any other change."""

    def __init__(self, costs: Costs, limits: Limits) -> None:
        self.limits, self.totals = limits, Totals()
        self._block = block = limits.block_tokens
        self.kv = KvCache(limits.kv_tokens // block, limits.cache_tokens // block)
        self.waiting = OrderedDict[Job, None]()
        self.running: dict[Job, None] = {}  # in order of admission
        self.step_ends_ns = NEVER  # when the step under way ends
        self.news_ns = NEVER  # no job gets its first token or ends before this

        self._steps = self._decode_steps = 0  # that have begun
        self._busy, self._end_ps = False, 0  # whether a step is under way, and when it ends
        self._decodes = False  # whether the step under way does
        self._prompts: list[Job] = []  # that it reads. Only the last can be left partly read.
        self._head_fits = True  # False once the first waiting job is known not to
        self._quiet = 0  # steps that can follow this one without being planned
        self._read = 0  # prompt tokens in the step that is being planned
        self._reserved = 0  # blocks, by the running jobs

        self._step_times_ns = array("q")  # of decode steps
        self._endings: list[tuple[int, int, Job]] = []  # of the decoding jobs, soonest first
        self._tie_breakers = count()
        self._context = 0  # their tokens in the KV cache
        self._growing = [0] * block  # how many need a block, by decode step modulo the block size
        self.set_costs(costs)

    def add(self, job: Job, now_ns: int) -> None:
        if min(job.prompt_tokens, job.output_tokens) < 1:
            raise ValueError("a job needs at least one token of prompt and one of output")
        if job.prompt_tokens + job.output_tokens > self.limits.longest:
            raise ValueError("the job can never fit in the KV cache")
        if not self.limits.caching:
            job.hashes = ()
        self.waiting[job] = None
        if not self._busy:
            self._end_ps = now_ns * _PS_PER_NS
            self._begin_step()
        else:
            job.joins_at = self._steps + self.limits.late_steps
        self._look_ahead()

    def abort(self, job: Job) -> None:
        """The job gets no more tokens. The step under way still takes as long."""
        if job in self.running:
            self._remove(job)
        self.waiting.pop(job, None)
        self._head_fits = True
        self._look_ahead()

    def step(self) -> list[Job]:
        """End the step under way, and begin the next. Returns the jobs that began or ended."""
        now_ns, endings, news = self.step_ends_ns, self._endings, list[Job]()
        if self._decodes:
            self._step_times_ns.append(now_ns)
            self.totals.output_tokens += len(endings)
            while endings and endings[0][0] == self._decode_steps:
                news.append(job := endings[0][2])
                job.ended = True
                self._remove(job)
            if len(self._step_times_ns) > _MOST_STEP_TIMES:
                self._forget_step_times()
        prompts, self._prompts = self._prompts, []
        for job in prompts:
            if job.computed < job.prompt_tokens + len(job.times_ns):
                self._prompts.append(job)
            elif self._end_prompt(job, now_ns):
                news.append(job)
        self._begin_step()
        self._look_ahead()
        return news

    def advance(self, now_ns: int) -> list[Job]:
        """Run every step that ends by then, with the same result as calling `step` for each."""
        news = list[Job]()
        while self.step_ends_ns <= now_ns:
            if self._quiet:
                self._run_quiet_steps(now_ns)
            else:
                news += self.step()
        return news

    def times_ns(self, job: Job) -> "array[int]":
        """When each of the job's tokens so far came."""
        if job.ending:
            job.times_ns += self._step_times_ns[job.copied :]
            job.copied = len(self._step_times_ns)
        return job.times_ns

    def delay(self, by_ns: int) -> None:
        """Make the step under way, if there is one, take longer."""
        self._end_ps += by_ns * _PS_PER_NS
        self._look_ahead()

    def set_costs(self, costs: Costs) -> None:
        """They hold from the next step on."""
        self._step_ps = _fixed_costs_ps(costs.step_ns, costs.bends)
        self._decode_ps = round(costs.decode_ns * _PS_PER_NS)
        self._chunk_ps = self._decode_ps + round(costs.chunk_ns * _PS_PER_NS)
        self._context_ps = round(costs.context_ns * _PS_PER_NS)
        self._prefill_ps = round(costs.prefill_ns * _PS_PER_NS)
        self._attention_ps = round(costs.attention_ns * _PS_PER_NS)
        self._look_ahead()

    # Planning a step

    def _begin_step(self) -> None:
        limits, preemptions = self.limits, self.totals.preemptions
        self._head_fits, self._read = True, 0
        if limits.prefill_first:
            cost_ps = self._plan_prompts(limits.batch_tokens, admit=True)
            cost_ps += 0 if self._prompts else self._plan_decodes()
            self._decodes = bool(self._endings) and not self._prompts
        else:
            cost_ps = self._plan_decodes()
            budget = limits.batch_tokens - len(self._endings)
            cost_ps += self._plan_prompts(budget, admit=preemptions == self.totals.preemptions)
            self._decodes = bool(self._endings)
        self._busy = bool(self.running)
        self._steps += 1
        self._end_ps += self._step_ps(self._read + self._decodes * len(self._endings)) + cost_ps

    def _plan_decodes(self) -> int:
        """Returns what they cost, as the next two methods do."""
        if not self._endings:
            return 0
        place = self._decode_steps % self._block
        while self._growing[place] > self.kv.free:
            self._preempt(next(reversed(self.running)))
        self.kv.take(self._growing[place])
        self._decode_steps += 1
        self._context += len(self._endings)
        return self._decode_ps * len(self._endings) + self._context_ps * self._context

    def _plan_prompts(self, budget: int, *, admit: bool) -> int:
        cost_ps, alone = 0, not self.running  # with nothing to run, nothing was planned ahead
        if self._prompts:
            job = self._prompts[0]
            tokens = min(budget, job.prompt_tokens + len(job.times_ns) - job.computed)
            if self._blocks(job.computed + tokens) - self._blocks(job.computed) > self.kv.free:
                self._preempt(job)
                return 0
            cost_ps, budget = self._plan_chunk(job, job.computed, tokens), budget - tokens
        while admit and budget and self.waiting and len(self.running) < self.limits.max_batch:
            job = next(iter(self.waiting))
            if (job.joins_at > self._steps and not alone) or (known := self._admit(job)) is None:
                break
            tokens = min(budget, job.prompt_tokens + len(job.times_ns) - known)
            cost_ps, budget = cost_ps + self._plan_chunk(job, known, tokens), budget - tokens
        return cost_ps

    def _plan_chunk(self, job: Job, known: int, tokens: int) -> int:
        """Compute `tokens` of a prompt, after `known` that need no computing."""
        filled = job.hashes[job.named : (known + tokens) // self._block]
        self.kv.take(self._blocks(known + tokens) - self._blocks(job.computed), filled)
        job.computed, job.named = known + tokens, job.named + len(filled)
        self._read += tokens
        pairs = tokens * known + tokens * (tokens + 1) // 2
        return self._chunk_ps + self._prefill_ps * tokens + self._attention_ps * pairs

    def _admit(self, job: Job) -> int | None:
        """Returns how many of its tokens need no computing, or None if it does not fit."""
        tokens = job.prompt_tokens + len(job.times_ns)
        # The last token is always computed, since the next token comes from it.
        hits = self.kv.hits(job.hashes[: (tokens - 1) // self._block])
        shared = self.kv.held(job.hashes[:hits])
        whole = self._blocks(job.prompt_tokens + job.output_tokens) - shared
        promised = self.limits.reserves and self._reserved + whole > self.kv.blocks
        if promised or self._blocks(tokens) - shared > self.kv.free:
            self._head_fits = False
            return None
        job.reserved = whole
        self._reserved += whole
        del self.waiting[job]
        self.running[job] = None
        self._prompts.append(job)
        if job.admitted_ns is None:
            job.admitted_ns, job.cached_tokens = self._end_ps // _PS_PER_NS, hits * self._block
            self.totals.queried_tokens += tokens * self.limits.caching
            self.totals.cached_tokens += job.cached_tokens
            return max(job.cached_tokens, min(job.prefilled, tokens - 1))
        return hits * self._block

    def _preempt(self, job: Job) -> None:
        self._remove(job)
        self.waiting[job] = None
        self.waiting.move_to_end(job, last=False)
        self._head_fits = True
        job.joins_at = 0
        self.totals.preemptions += 1

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self._block)

    # Jobs that start and stop decoding

    def _end_prompt(self, job: Job, now_ns: int) -> bool:
        """Give the job a token. Returns whether that was its first or its last."""
        job.times_ns.append(now_ns)
        made = len(job.times_ns)
        self.totals.output_tokens += 1
        self.totals.prompt_tokens += job.prompt_tokens * (made == 1)
        if made == job.output_tokens:
            job.ended = True
            self._remove(job)
            return True
        job.ending = self._decode_steps + job.output_tokens - made, next(self._tie_breakers), job
        job.origin, job.copied = self._decode_steps - job.computed, len(self._step_times_ns)
        insort(self._endings, job.ending)
        self._context += job.computed
        self._growing[job.origin % self._block] += 1
        return made == 1

    def _remove(self, job: Job) -> None:
        del self.running[job]
        self._reserved -= job.reserved
        if job.ending:
            self.times_ns(job)
            del self._endings[bisect_left(self._endings, job.ending)]
            job.ending, job.computed = None, self._decode_steps - job.origin
            self._context -= job.computed
            self._growing[job.origin % self._block] -= 1
        elif job in self._prompts:
            self._prompts.remove(job)
        full = job.hashes[: job.computed // self._block]
        self.kv.take(0, full[job.named :])  # the blocks of its answer are named only now
        self.kv.release(self._blocks(job.computed), full)
        job.computed = job.named = 0

    def _forget_step_times(self) -> None:
        """So that a server that runs for days does not grow."""
        for _, _, job in self._endings:
            self.times_ns(job)
            job.copied = 0
        del self._step_times_ns[:]

    # Quiet steps

    def _look_ahead(self) -> None:
        self._quiet = quiet = self._count_quiet_steps()
        if not self._busy:
            self.step_ends_ns = self.news_ns = NEVER
            return
        first_ps, growth_ps = self._quiet_costs_ps()
        quiet_ps = quiet * first_ps + growth_ps * quiet * (quiet - 1) // 2
        self.step_ends_ns = self._end_ps // _PS_PER_NS
        self.news_ns = (self._end_ps + quiet_ps) // _PS_PER_NS

    def _count_quiet_steps(self) -> int:
        if self._prompts or not (self._decodes and self._endings):
            return 0
        steps = self._endings[0][0] - self._decode_steps
        if self.waiting and self._head_fits and len(self.running) < self.limits.max_batch:
            steps = min(steps, max(0, next(iter(self.waiting)).joins_at - self._steps))
        if (steps // self._block + 1) * len(self._endings) > self.kv.free:
            steps = bisect_right(range(steps + 1), self.kv.free, key=self._blocks_needed) - 1
        return steps

    def _blocks_needed(self, steps: int) -> int:
        """By that many more decode steps. Each job needs one in every round of a block's size."""
        (rounds, rest), place = divmod(steps, self._block), self._decode_steps % self._block
        return rounds * len(self._endings) + sum((self._growing * 2)[place : place + rest])

    def _quiet_costs_ps(self) -> tuple[int, int]:
        """What the first quiet step takes, and how much more each takes than the one before."""
        batch = len(self._endings)
        context_ps = self._context_ps * (self._context + batch)
        return self._step_ps(batch) + self._decode_ps * batch + context_ps, self._context_ps * batch

    def _run_quiet_steps(self, now_ns: int) -> None:
        first_ps, growth_ps = self._quiet_costs_ps()
        until_ps = (now_ns + 1) * _PS_PER_NS - 1
        most = min(self._quiet, (until_ps - self._end_ps) // max(first_ps, 1) + 1)
        ends_ps = list(accumulate(islice(count(first_ps, growth_ps), most), initial=self._end_ps))
        steps = bisect_right(ends_ps, until_ps, hi=most)
        self._step_times_ns.fromlist([end_ps // _PS_PER_NS for end_ps in ends_ps[:steps]])
        self.kv.take(self._blocks_needed(steps))
        tokens = steps * len(self._endings)
        self._context += tokens
        self.totals.output_tokens += tokens
        self._steps += steps
        self._decode_steps += steps
        self._quiet -= steps
        self._end_ps = ends_ps[steps]
        self.step_ends_ns = self._end_ps // _PS_PER_NS
