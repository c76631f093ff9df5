"""A long run of a case on its engines alone, with no client, no text and none of our judging."""

from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import NamedTuple

import numpy as np

from orchestrator.plan.datasets import with_shares
from orchestrator.prompts.generated import PREFIX, family
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from workers.engine.quota import Quota
from workers.engine.routing import ROUTINGS
from workers.engine.scheduler import NEVER, Job
from workers.engine.settings import Settings
from workers.model.corpus import Passage

_SHARED = PREFIX, family("subagent")
_QUEUE_GREW_MS = 60_000  # past the TTFT limit. A request that waits so long misses any SLO.


class _Step(NamedTuple):
    prompt: int
    output: int
    pause_ns: int
    after: tuple
    before: list  # the steps that wait for it
    prefix: tuple  # a name for its shared opening, and the tokens in it
    history: int  # the first step of those whose context it continues


class Traffic:
    """A large pool of a case's sessions, and the means of their requests."""

    def __init__(self, case, pool_requests=150_000):
        scenario, dice = case.scenario(), Random(0)
        datasets = with_shares(scenario, Setup(scenario, Resources(), offline=True).datasets)
        weights, self.sessions, requests = [each.weight for each in datasets], [], 0
        while requests < pool_requests:
            source = dice.choices(datasets, weights)[0].sessions
            self.sessions.append(_steps(source.session(len(self.sessions), None), scenario.load))
            requests += len(self.sessions[-1])
        steps = [step for session in self.sessions for step in session]
        self.mean_steps = requests / len(self.sessions)
        self.prompt, self.output, pause_ns = np.mean([step[:3] for step in steps], axis=0)
        self.pause_s, self.longest = pause_ns / 1e9, max(s.prompt + s.output for s in steps)
        self.context = sum(s.output * (s.prompt + s.output / 2) for s in steps) / requests
        self.context /= self.output  # of a request that is decoding
        contexts = (
            {s.history: s.prompt + s.output - s.prefix[1] for s in each} for each in self.sessions
        )
        self.fresh = sum(sum(each.values()) for each in contexts) / requests - self.output


def _steps(planned, load):
    steps = []
    for place, step in enumerate(planned):
        prompt, history = step.input_tokens, place
        shared = (p for p in step.parts if isinstance(p, Passage) and p.family in _SHARED)
        prefix = next(((1 + _SHARED.index(p.family), p.tokens) for p in shared), (0, 0))
        if step.continues is not None:
            last = steps[step.continues]
            prompt, prefix, history = prompt + last.prompt + last.output, last.prefix, last.history
        pause_s = step.pause_s or (load.think_time if step.after else 0)
        own = round(pause_s * 1e9), step.after, [], prefix, history
        steps.append(_Step(prompt, step.output_tokens, *own))
        for earlier in step.after:
            steps[earlier].before.append(place)
    return steps


class LongRun(NamedTuple):
    taken_ms: dict  # by limit; NaN for a request that was refused
    missed: float
    requests_per_s: float  # that were sent


class _Replica:
    def __init__(self, number, engine):
        self.number, self.engine, self.load = number, engine, 0


def long_run(case, traffic, load, requests, *, seed, names=(), warm_s=None):
    """It measures `requests` after a long warm-up, and gives up if a queue grows without end."""
    limits = {name: limit for name, limit in case.slo.items() if name != "attainment"}
    names = ["ttft_ms", *{*limits, *names, "e2e_ms"} - {"ttft_ms"}]
    run = _Run(case, traffic, load, seed, names)
    answer_s = 4 * traffic.output * case.flags["step_ms"] / 1000
    warm_s = warm_s or 200 + 4 * traffic.mean_steps * (answer_s + traffic.pause_s)
    most_wait_ms = _QUEUE_GREW_MS + limits.get("ttft_ms", 0)
    rows = np.array(run.rows(warm_s * 1e9, requests, most_wait_ms)).reshape(-1, 1 + len(names))
    taken_ms = dict(zip(names, rows.T[1:], strict=True))
    if len(rows) < requests:
        return LongRun(taken_ms, 1.0, 0)
    good = [taken_ms[name] <= ms for name, ms in ({"ttft_ms": most_wait_ms} | limits).items()]
    return LongRun(taken_ms, 1 - np.all(good, axis=0).mean(), len(rows) / np.ptp(rows[:, 0]) * 1e9)


class _Run:
    def __init__(self, case, traffic, load, seed, names):
        self._case, self._traffic, self._load, self._names = case, traffic, load, names
        self._settings = settings = Settings(**case.flags)
        self._replicas = [
            _Replica(number, case.new_engine(settings)) for number in range(settings.replicas)
        ]
        self._quota = Quota(settings.quota_requests, settings.quota_tokens, settings.quota_burst_s)
        self._dice, self._serials, self._turns = Random(seed), count(1), count()
        self._due, self._jobs, self._rows, self._backoff_ns = [], {}, [], 0
        self._think_ns = round(case.load.get("think_time", 0) * 1e9)

    def rows(self, warm_ns, requests, most_wait_ms):
        """A row has the time at which a request ended, and its latencies."""
        due, rows, replicas, late = self._due, self._rows, self._replicas, 0
        for _ in range(1 if self._case.over == "rate" else self._load):
            self._begin_at(round(self._dice.uniform(0, warm_ns / 4)))
        while len(rows) < requests and late < 200:
            replica = min(replicas, key=lambda each: each.engine.news_ns)
            if (now_ns := replica.engine.news_ns) <= (due[0][0] if due else NEVER):
                for job in dict.fromkeys(replica.engine.advance(now_ns)):
                    if job.ended:
                        replica.load -= 1
                        late += self._end(job) > most_wait_ms
            else:
                now_ns, _, session, place = heappop(due)
                self._send(now_ns, session, place)
            if now_ns < warm_ns:
                rows.clear()
        return rows

    def _begin_at(self, at_ns):
        steps = self._dice.choice(self._traffic.sessions)
        session = {"number": next(self._serials), "steps": steps, "ended": set(), "open": 1}
        heappush(self._due, (at_ns, session["number"], session, 0))

    def _send(self, now_ns, session, place):
        step, settings = session["steps"][place], self._settings
        if place == 0 and self._case.over == "rate":
            shape = self._case.load.get("burstiness", 1)
            gap_s = self._dice.gammavariate(shape, self._traffic.mean_steps / self._load / shape)
            self._begin_at(now_ns + round(gap_s * 1e9))
        if wait_ns := self._quota.charge(step.prompt + step.output, now_ns):
            return self._refuse(now_ns, session, -(-wait_ns // 10**9) * 10**9)
        hashes, block = [], settings.block_tokens
        if settings.cache_tokens:
            shared, own = step.prefix[0] << 16, session["number"] << 32 | step.history << 16
            hashes += range(shared, shared + step.prefix[1] // block)
            hashes += range(own + len(hashes), own + (step.prompt + step.output) // block)
        turn = next(self._turns) % len(self._replicas)
        in_turn = self._replicas[turn:] + self._replicas[:turn]
        replica = ROUTINGS[settings.routing](
            in_turn, session["number"], hashes[: step.prompt // block]
        )
        replica.engine.advance(now_ns)
        self._case.collapse(replica, settings)
        if len(replica.engine.waiting) >= settings.max_queue:
            return self._refuse(now_ns, session, 0)
        self._jobs[job := Job(step.prompt, step.output, hashes)] = now_ns, session, place
        replica.load += 1
        return replica.engine.add(job, now_ns)

    def _refuse(self, now_ns, session, retry_after_ns):
        self._rows.append([now_ns, *[np.nan] * len(self._names)])
        self._close(now_ns, session, retry_after_ns)

    def _end(self, job):
        """Returns its TTFT."""
        (sent_ns, session, place), times_ns = self._jobs.pop(job), job.times_ns
        first_ns, end_ns = times_ns[0], times_ns[-1]
        taken_ns = {"ttft_ms": first_ns - sent_ns, "e2e_ms": end_ns - sent_ns}
        taken_ns["tpot_ms"] = (end_ns - first_ns) / max(1, len(times_ns) - 1)
        if "max_itl_ms" in self._names:
            all_ns = np.frombuffer(times_ns, np.int64)
            taken_ns["max_itl_ms"] = (all_ns[1:] - all_ns[:-1]).max(initial=0)
        self._rows.append([end_ns, *(taken_ns[name] / 1e6 for name in self._names)])
        session["ended"].add(place)
        for later in session["steps"][place].before:
            if session["ended"].issuperset((step := session["steps"][later]).after):
                session["open"] += 1
                heappush(self._due, (end_ns + step.pause_ns, next(self._serials), session, later))
        self._close(end_ns, session, None)
        return taken_ns["ttft_ms"] / 1e6

    def _close(self, now_ns, session, retry_after_ns):
        """A closed loop's slot rests as a client's does: to think, and after a refusal."""
        session["open"] -= 1
        if self._case.over == "concurrency" and not session["open"]:
            longer_ns = min(500_000_000, 2 * self._backoff_ns or 20_000_000)
            self._backoff_ns = 0 if retry_after_ns is None else longer_ns
            self._begin_at(now_ns + max(self._backoff_ns, self._think_ns, retry_after_ns or 0))
