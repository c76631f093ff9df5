"""Finds out whether the server remembers a file's prompts from an earlier run, and then salts them.

Asking with a whole row would put that row in the cache. So we send only the start of a row, twice.
If the second request gets more from the cache than the first, the server did not have the row. That
shows in its count of cached tokens, or else in the time to the first token.

Where a row's start shows nothing, we send a whole row twice, salted. A server that gains nothing
from that has no cache to speak of. One that does may have the file, and salting is then the safe side.
"""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.console import say, waiting
from orchestrator.plan.plan import Plan
from orchestrator.readers.recorded import Recorded
from orchestrator.readers.sharing.opening import (
    Opening,
    insert,
    opens_with_text,
    plain_text,
    with_text,
)
from orchestrator.run.world import Facts, World
from workers.dialects.query import Query
from workers.model.session import Session, Step

_SESSIONS, _SESSIONS_A_TRY = 100, 34  # we try one of every so many of the first sessions
_SHORTEST_CHARS = 300  # of a row's own text; caching less than this saves no time
_START_SHARE, _LEAST_START_CHARS, _MOST_START_CHARS = 0.25, 600, 6000
_MOST_CHARS_A_TOKEN = 16  # generous, since a cache counts in whole blocks
_LEAST_GAIN_S, _LEAST_GAIN_SHARE = 0.01, 0.2
_TOKENS = 16


class _Answer(NamedTuple):
    cached_tokens: int | None
    wait_s: float  # NaN if it failed


@waiting("Asking whether the server has the prompts cached")
def salted_if_cached(world: World, facts: Facts) -> Facts:
    keys, datasets = facts.scenario.target, list(facts.plan.datasets)
    if not keys.check or keys.reset_cache:
        return facts
    for which, dataset in enumerate(datasets):
        if not isinstance(dataset.sessions, Recorded) or dataset.source.cache_bust is not None:
            continue
        if how := _Probe(world, facts, which, dataset.sessions.opening).finding():
            datasets[which] = replace(dataset, source=replace(dataset.source, cache_bust=True))
            whose = f"the prompts of {dataset.name}" if dataset.name else "these prompts"
            say(
                f"The server {how} {whose} cached, so this run puts a salt before each. "
                "dataset.cache_bust=false sends them as written."
            )
    if datasets == facts.plan.datasets:
        return facts
    return replace(facts, plan=Plan(facts.scenario, datasets))


@dataclass
class _Probe:
    world: World
    facts: Facts
    which: int  # of the datasets
    opening: Opening
    sent: int = 0

    def finding(self) -> str | None:
        """If the file must be salted, whether the server "has" or "may have" it cached."""
        unclear: list[tuple[Session, float, float]] = []  # with the share sent, and the time gained
        for session in self._sessions():
            start, chars, share = self._start_of(session.steps[0])
            if not chars:
                unclear.append((session, 0, 0))
                continue
            # The second ends differently, since a cache of whole requests says nothing of the row.
            first, again = (self._send(session, start, ending) for ending in ("", " ..."))
            if not again.cached_tokens:
                unclear.append((session, share, first.wait_s - again.wait_s))
            elif again.cached_tokens - (first.cached_tokens or 0) < chars / _MOST_CHARS_A_TOKEN:
                return "has"
        if not unclear or not (gain_s := self._gain_s(unclear[0][0])):
            return None
        was_cold = all(gained_s > share * gain_s / 2 for _, share, gained_s in unclear)
        return None if was_cold else "may have"

    def _sessions(self) -> Iterator[Session]:
        """A few whose rows are worth caching. They begin differently, or we would find our own."""
        plan, size, beginnings, due = self.facts.plan, self.facts.size, set[str](), 0
        most = _SESSIONS * math.ceil(plan.load.scale or 1)
        for number in range(min(most, sum(size.positions) if size else most)):
            # A copy is new to a server that has seen the trace only at a lower scale.
            is_copy = plan.replay and plan.replay.is_copy(number)
            if is_copy or number < due:
                continue
            session = plan.session(number)
            session.steps = [
                each for each in session.steps if session.dataset_of(each) == self.which
            ]
            if not session.steps:
                continue
            if opens_with_text(step := session.steps[0]):
                place, at = self.opening.end_in(step)
                own = "".join(plain_text(p) or str(p) for p in step.parts[place:])[at:]
                if len(own) >= _SHORTEST_CHARS and own[:32] not in beginnings:
                    beginnings.add(own[:32])
                    due = number + _SESSIONS_A_TRY * most // _SESSIONS
                    yield session

    def _start_of(self, step: Step) -> tuple[Step, int, float]:
        """The opening and the start of the row's own text, with that start's length and share.

        Both are 0 if the row cannot be cut, as one with images.
        """
        start, (place, at) = deepcopy(step), self.opening.end_in(step)
        texts = list(map(plain_text, step.parts[place:]))
        if not all(texts):
            return start, 0, 0
        own = sum(map(len, texts)) - at
        kept = min(own, _MOST_START_CHARS, max(_LEAST_START_CHARS, int(_START_SHARE * own)))
        left, start.parts = at + kept, start.parts[:place]
        for part, text in zip(step.parts[place:], texts, strict=True):
            if left > 0:
                start.parts.append(with_text(part, text[:left]))
                left -= len(text)
        return start, kept, kept / own

    def _gain_s(self, session: Session) -> float:
        """What the cache saves on a whole row: 0 if nothing, and infinite if time cannot tell."""
        cold_s = warm_s = math.inf
        for _ in range(2):  # noise only adds time, so the quicker of two counts
            salted = deepcopy(session.steps[0])
            insert(salted, *self.opening.end_in(salted), f"{self.facts.run_id}-{self.sent} ")
            cold, warm = self._send(session, salted), self._send(session, salted)
            if warm.cached_tokens is not None:
                return math.inf if warm.cached_tokens > (cold.cached_tokens or 0) else 0
            if math.isnan(cold.wait_s + warm.wait_s):
                return 0
            cold_s, warm_s = min(cold_s, cold.wait_s), min(warm_s, warm.wait_s)
            if cold_s - warm_s < max(_LEAST_GAIN_S, _LEAST_GAIN_SHARE * cold_s):
                return 0
        return cold_s - warm_s

    def _send(self, session: Session, step: Step, ending: str = "") -> _Answer:
        facts, messages, target = self.facts, list(step.messages()), self.facts.targets[self.which]
        if ending:
            messages[-1] = messages[-1] | {"content": messages[-1]["content"] + ending}
        self.sent += 1
        request = self.world.send_one(
            target,
            target.endpoints[session.endpoint % len(target.endpoints)],
            Query(facts.models[self.which], messages, _TOKENS),
            f"{facts.run_id}-probe-cache-{self.which}-{self.sent}",
            step.body,
        )
        reply = request.decoder.reply
        if request.sent_ns is None or not (request.status in ("ok", "timeout") or reply.chunk_ns):
            return _Answer(None, math.nan)
        answered_ns = reply.chunk_ns[0] if reply.chunk_ns else request.end_ns
        return _Answer(reply.cached_tokens, (answered_ns - request.sent_ns) / 1e9)
