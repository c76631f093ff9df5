"""All that stands behind one URL: a quota, a router, and replicas that may fail.

Every call says what time it is, and first brings the service up to that time. So the results depend
only on when things happened, and not on how often `advance` was called in between.
"""

from collections.abc import Mapping
from heapq import heappop, heappush
from itertools import count
from random import Random

from msgspec.structs import replace

from workers.engine import faults, pooling, wording
from workers.engine.kv_cache import block_hashes
from workers.engine.metrics import prometheus_text
from workers.engine.quota import Quota
from workers.engine.replica import Replica
from workers.engine.response import Generation, OnNews, Response
from workers.engine.routing import BLIND_ROUTINGS, ROUTINGS
from workers.engine.scheduler import NEVER, Job
from workers.engine.settings import Settings

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}


class Service:
    """Where a method takes a replica's number, None means all of them."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._limits = settings, settings.limits()
        self.context_tokens = min(self._limits.longest, settings.context_tokens)
        self.replicas: list[Replica] = []
        for _ in range(settings.replicas):
            self.add_replica()
        self._quota = Quota(settings.quota_requests, settings.quota_tokens, settings.quota_burst_s)
        self._wrong_answers = faults.WrongAnswers(settings)
        self._faults: list[tuple[int, int, faults.Fault]] = []  # a heap, by when each goes on
        self._tie_breakers, self._turns = count(), count()
        self._news: list[Generation] = []
        self._dice = Random(settings.seed)

    @property
    def alive(self) -> bool:
        return any(replica.alive for replica in self.replicas)

    @property
    def next_news_ns(self) -> int | None:
        """No `on_news` is due before this. None if none will be, until some other call is made."""
        return self._soonest([each.engine.news_ns for each in self.replicas if not each.pauses])

    @property
    def next_step_ns(self) -> int | None:
        """The same for any token, for a caller that passes each on as it comes."""
        engines = (replica.engine for replica in self.replicas if not replica.pauses)
        return self._soonest([engine.step_ends_ns for engine in engines])

    def submit(
        self, path: str, headers: Mapping[str, str], body: bytes, now_ns: int, on_news: OnNews
    ) -> Response:
        """`headers` have lower-case names.

        `on_news` is called at a stream's first token, and when a response ends or is dropped. For
        one that is over at once, such as an error, that is before this returns.
        """
        self.advance(now_ns)
        path = path.partition("?")[0]
        if not self.alive:
            response = Response(0, now_ns)
            response.dropped = True
        elif path in _IS_CHAT or path in pooling.ROUTES:
            response = self._generate(path, headers, body, now_ns, on_news)
            response.headers |= self._quota.headers(now_ns)
        else:
            response = self._answer_at_once(path, now_ns)
        if response.end_ns is not None:
            on_news(response)
        return response

    def abort(self, response: Response, now_ns: int) -> None:
        """The client has gone away."""
        self.advance(now_ns)
        if isinstance(response, Generation) and response.end_ns is None:
            for replica in self.replicas:
                replica.abort(response, now_ns)

    def advance(self, now_ns: int) -> None:
        """Run every step that ends by then."""
        while self._faults and self._faults[0][0] <= now_ns:
            at_ns, _, fault = heappop(self._faults)
            self._run_steps(at_ns)
            self._go_on(fault)
        self._run_steps(now_ns)
        self._tell_news()

    def pause(self, now_ns: int, replica: int | None = None) -> None:
        """Its streams stand still, and new requests wait."""
        for each in self._chosen(replica, now_ns):
            each.pause(now_ns)

    def resume(self, now_ns: int, replica: int | None = None) -> None:
        for each in self._chosen(replica, now_ns):
            each.resume(now_ns)

    def kill(self, now_ns: int, replica: int | None = None) -> None:
        """Its responses are dropped, and the router sends it no more."""
        for each in self._chosen(replica, now_ns):
            self._news += each.kill(now_ns)
        self._tell_news()

    def start(self, now_ns: int, replica: int | None = None) -> None:
        """Start it again, if it is dead."""
        for each in self._chosen(replica, now_ns):
            each.start()

    def add_replica(self) -> int:
        """Returns its number."""
        self.replicas.append(Replica(len(self.replicas), self.settings.costs(), self._limits))
        return len(self.replicas) - 1

    def metrics(self, replica: int | None = None) -> str:
        """As of the last call that gave a time. A dead replica has none."""
        chosen = self.replicas if replica is None else [self.replicas[replica]]
        return prometheus_text({r.number: (r.engine, r.outcomes) for r in chosen if r.alive})

    def reset_cache(self) -> bool:
        """Declines while requests are running, as vLLM does."""
        if any(replica.engine.running for replica in self.replicas):
            return False
        for replica in self.replicas:
            replica.engine.kv.cached.clear()
        return True

    def _generate(
        self, path: str, headers: Mapping[str, str], body: bytes, now_ns: int, on_news: OnNews
    ) -> Response:
        try:
            ask, prompts, hashes = self._asked(path, body)
        except ValueError as error:
            return _error(400, str(error), now_ns)
        prompt, output = max(prompts), ask.output_tokens
        if prompt + output > self.context_tokens:
            message = (
                f"This model's maximum context length is {self.context_tokens} tokens. The prompt "
                f"has {prompt}, and {output} more were requested."
            )
            return _error(400, message, now_ns)
        if wait_ns := self._quota.charge(ask.prompt_tokens + output * ask.choices, now_ns):
            response = _error(429, "the rate limit is reached", now_ns)
            response.headers["Retry-After"] = str(-(-wait_ns // 10**9))
            return response

        block = self._limits.block_tokens
        replica = self._route(headers.get("x-session-id"), hashes[: prompt // block])
        if replica.queued >= self.settings.max_queue:
            return _error(503, "the queue is full", now_ns)
        if not replica.used:
            self._begin_faults(replica, now_ns)
        opening = self._wrong_answers.opening(ask.code, alone=not replica.load)
        spoiled = self._wrong_answers.spoiled(ask, others=replica.load)
        jobs = [Job(each, output, hashes, each * ask.prefilled) for each in prompts]
        generation = Generation(spoiled or ask, opening, jobs, replica.engine, now_ns, on_news)
        if ask.form and self.settings.spoil:
            generation.headers["X-Spoiled"] = str(spoiled is not None).lower()
        replica.accept(generation)
        if entry_ns := self.settings.entry_ns(prompt):
            self._go_on(faults.entering(replica, generation, now_ns + entry_ns))
        else:
            replica.enter(generation, now_ns)
        return generation

    def _asked(self, path: str, body: bytes) -> tuple[wording.Ask, list[int], list[int]]:
        """Also the prompt's tokens for each of its jobs, and its blocks."""
        if path in pooling.ROUTES:
            tokens, answer = pooling.read_request(body)
            return wording.for_inputs(tokens, answer), tokens, []
        ask, text = wording.read_request(
            body, chat=_IS_CHAT[path], tools=bool(self.settings.counting)
        )
        prompt, hashes = self._read(ask, text)
        return replace(ask, prompt_tokens=prompt), [prompt] * ask.choices, hashes

    def _read(self, ask: wording.Ask, text: str) -> tuple[int, list[int]]:
        """The prompt's tokens, and its blocks with those of the answer, which a chat sends back."""
        settings, salt, caching = self.settings, ask.cache_salt, self._limits.caching
        if settings.routing in BLIND_ROUTINGS and settings.stands_for > 1:
            # In the larger fleet, it would as seldom meet the replica that has its context.
            salt += int(self._dice.random() * settings.stands_for)
        most = min(ask.output_tokens, self.context_tokens)
        answer = wording.answer_words(ask.code, most) if caching and not ask.form else []
        if settings.counting:
            return settings.counting.read(text, " ".join(answer), settings.block_tokens, salt)
        words = text.split() or [""]
        hashes = block_hashes(words + answer, settings.block_tokens, salt) if caching else []
        return len(words), hashes

    def _answer_at_once(self, path: str, now_ns: int) -> Response:
        if path in ("/v1/models", "/health"):
            return Response(200, now_ns, wording.models(self.settings.model, self.context_tokens))
        if path == "/metrics":
            return Response(200, now_ns, self.metrics().encode(), "text/plain; version=0.0.4")
        if path == "/reset_prefix_cache":
            success = b"true" if self.reset_cache() else b"false"
            return Response(200, now_ns, b'{"success":%b}' % success)
        return _error(404, f"the simulator has no {path}", now_ns)

    def _route(self, session: str | None, hashes: list[int]) -> Replica:
        alive = [replica for replica in self.replicas if replica.alive]
        turn = next(self._turns) % len(alive)
        return ROUTINGS[self.settings.routing](alive[turn:] + alive[:turn], session, hashes)

    def _begin_faults(self, replica: Replica, now_ns: int) -> None:
        """They count from a replica's first request, so it does not matter how long it sat idle."""
        settings = self.settings
        if settings.cold_s:
            self._go_on(faults.cold_start(replica, settings, now_ns))
        if settings.stall_ms and not replica.ever_used:
            self._go_on(faults.stalls(replica, settings, now_ns))
        if settings.die_after_s and not replica.ever_used and replica.number == 0:
            self._go_on(faults.death(replica, settings, now_ns, self._news.extend))

    def _go_on(self, fault: faults.Fault) -> None:
        if (at_ns := next(fault, None)) is not None:
            heappush(self._faults, (at_ns, next(self._tie_breakers), fault))

    def _run_steps(self, now_ns: int) -> None:
        for replica in self.replicas:
            if replica.engine.step_ends_ns <= now_ns and not replica.pauses:
                self._news += replica.advance(now_ns)

    def _tell_news(self) -> None:
        """Only once the state is whole, since a listener may call back."""
        if self._news:
            news = dict.fromkeys(self._news)
            self._news.clear()
            for response in news:
                response.on_news(response)

    def _soonest(self, times_ns: list[int]) -> int | None:
        if self._faults and any(replica.load for replica in self.replicas):
            times_ns.append(self._faults[0][0])
        soonest_ns = min(times_ns, default=NEVER)
        return None if soonest_ns == NEVER else soonest_ns

    def _chosen(self, replica: int | None, now_ns: int) -> list[Replica]:
        self.advance(now_ns)
        return self.replicas if replica is None else [self.replicas[replica]]


def _error(status: int, message: str, now_ns: int) -> Response:
    return Response(status, now_ns, wording.error(status, message))
