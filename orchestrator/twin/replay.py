"""Plays traffic on bare engines, with no client and no text."""

from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heapify, heappop, heappush
from random import Random

import numpy as np
from msgspec import structs

from orchestrator.columns.percentiles import Floats, Ints
from orchestrator.twin.traffic import FREE_SLOT, START, Traffic
from workers.engine.scheduler import NEVER, Engine, Job
from workers.engine.settings import Settings


@dataclass(frozen=True)
class Times:
    """Of each request, in seconds."""

    sent_s: Floats
    first_s: Floats
    last_s: Floats
    longest_gap_s: Floats
    output: Ints
    replica: Ints

    @cached_property
    def ms(self) -> dict[str, Floats]:
        """Under the names of an SLO's limits. An answer of one token has no TPOT."""
        gaps = np.where(self.output > 1, self.output - 1, np.nan)
        return {
            "ttft_ms": 1000 * (self.first_s - self.sent_s),
            "tpot_ms": 1000 * (self.last_s - self.first_s) / gaps,
            "max_itl_ms": 1000 * self.longest_gap_s,
            "e2e_ms": 1000 * (self.last_s - self.sent_s),
        }

    def ratios(self, limits: dict[str, float]) -> Floats:
        """Each request's worst latency, as a share of its limit."""
        each = [self.ms[name] / limit for name, limit in limits.items()]
        return np.asarray(np.fmax.reduce([np.zeros(len(self.sent_s)), *each]))

    def stretched(self, ttft: float, tpot: float) -> "Times":
        """With each wait for a first token, and each answer, so many times as long."""
        first_s = self.sent_s + ttft * (self.first_s - self.sent_s)
        last_s = first_s + tpot * (self.last_s - self.first_s)
        return replace(
            self, first_s=first_s, last_s=last_s, longest_gap_s=tpot * self.longest_gap_s
        )


def replay(traffic: Traffic, settings: Settings, slower: float = 1, *, gaps: bool = False) -> Times:
    """`slower` multiplies every cost. The longest gaps are left at 0 unless they are asked for.

    Which tokens are cached is the traffic's to say, so a router that looks at caches sends a
    request that hits to where its session last was.
    """
    count, limits = len(traffic), settings.limits()
    prompt = traffic.prompt.clip(max=limits.longest - 1)
    output = np.minimum(traffic.output, limits.longest - prompt)
    # Naming blocks is slow, and matters only if sharing them saves room that is needed.
    shares = limits.max_batch * int((prompt + output).max()) > limits.kv_tokens
    blocks = (np.minimum(traffic.prefix, prompt) // limits.block_tokens * shares).tolist()
    names = (traffic.session % traffic.prefixes << 32).tolist()
    limits = structs.replace(limits, cache_tokens=limits.block_tokens * shares)
    engines = [Engine(settings.costs(slower), limits) for _ in range(settings.replicas)]
    route = _Router(settings, traffic)

    entry_ns = (slower * (1e6 * settings.entry_ms + settings.entry_token_ns * prompt)).astype(int)
    waits_ns = ((1e9 * traffic.after_s).astype(np.int64) + entry_ns).tolist()
    arrivals = _Arrivals(traffic, waits_ns)
    due = arrivals.due
    prompts, outputs, cached = prompt.tolist(), output.tolist(), traffic.cached.tolist()
    came_ns, first_ns, last_ns, gap_ns, replica = ([0] * count for _ in range(5))
    places, news = dict[Job, int](), list[tuple[int, int]]()
    while due or news:
        if news and (not due or news[0][0] <= due[0][0]):
            now_ns, number = heappop(news)
            if (engine := engines[number]).news_ns != now_ns:
                continue
            for job in engine.advance(now_ns):
                if job.ended and (place := places.pop(job, -1)) >= 0:
                    first_ns[place], last_ns[place] = job.times_ns[0], job.times_ns[-1]
                    if gaps:
                        gap_ns[place] = np.diff(np.frombuffer(job.times_ns, np.int64)).max(
                            initial=0
                        )
                    route.loads[number] -= 1
                    arrivals.ended(place, last_ns[place])
        else:
            now_ns, place = heappop(due)
            engine = engines[number := route(place)]
            engine.advance(now_ns)
            hashes = range(names[place], names[place] + blocks[place])
            places[job := Job(prompts[place], outputs[place], hashes, cached[place])] = place
            engine.add(job, now_ns)
            came_ns[place], replica[place] = now_ns, number
        if engine.news_ns != NEVER:
            heappush(news, (engine.news_ns, number))
    seconds = np.array([came_ns - entry_ns, first_ns, last_ns, gap_ns]) / 1e9
    return Times(seconds[0], seconds[1], seconds[2], seconds[3], output, np.array(replica))


class _Arrivals:
    """`due` is a heap of when requests reach an engine. Others join it as those end."""

    def __init__(self, traffic: Traffic, waits_ns: list[int]) -> None:
        self.due, self._waits_ns = list[tuple[int, int]](), waits_ns
        self._sessions, self._children = traffic.session.tolist(), dict[int, list[int]]()
        waiting = dict[int, list[int]]()
        for place, parent in enumerate(traffic.parent.tolist()):
            if parent == START:
                self.due.append((waits_ns[place], place))
            elif parent == FREE_SLOT:
                waiting.setdefault(self._sessions[place], []).append(place)
            else:
                self._children.setdefault(parent, []).append(place)
        heapify(self.due)
        self._waiting, self._left = (
            deque(waiting.values()),
            Counter(self._sessions if waiting else ()),
        )

    def ended(self, place: int, now_ns: int) -> None:
        following = self._children.get(place, [])
        if self._waiting:
            self._left[session := self._sessions[place]] -= 1
            following = following if self._left[session] else self._waiting.popleft()
        for each in following:
            heappush(self.due, (now_ns + self._waits_ns[each], each))


class _Router:
    def __init__(self, settings: Settings, traffic: Traffic) -> None:
        self.loads, self._routing, self._turn = [0] * settings.replicas, settings.routing, 0
        self._sessions = traffic.session.tolist()
        self._homes = dict[int, int]()
        self._dice = Random(0)

        self._hits = (traffic.cached > traffic.prefix).tolist()

    def __call__(self, place: int) -> int:
        loads, session = self.loads, self._sessions[place]
        self._turn = number = (self._turn + 1) % len(loads)
        if self._routing in ("least_busy", "prefix"):
            in_turn = loads[number:] + loads[:number]
            number = (number + in_turn.index(min(in_turn))) % len(loads)
        elif self._routing == "session":
            number = self._dice.randrange(len(loads))
        if self._routing == "session" or (self._routing == "prefix" and self._hits[place]):
            number = self._homes.get(session, number)
        self._homes[session] = number
        loads[number] += 1
        return number
