"""Canaries sent one at a time with no load, which show how often the model errs by itself.

A few go before the load. Telling a rise of a per cent or two from chance takes hundreds, so those are
sent afterwards, and only if the load's own canaries call for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from orchestrator.console import waiting
from orchestrator.judge.answers import CHANCE, is_able, rose
from orchestrator.run.prepare import Prepared
from orchestrator.run.world import World, idle_wait_s
from orchestrator.store.manifest import CanaryCounts
from workers.client.canaries import canary_query, judge_answer
from workers.client.counters import Counters
from workers.dialects.query import Query
from workers.model import canary

_BEFORE, _FEWEST_BEFORE, _BEFORE_S = 30, 8, 15
_MOST_AFTER, _AFTER_S = 5000, 90
_FAR = 1 << 20  # a position in the dataset whose text the load will not have


@dataclass
class IdleCanaries:
    world: World
    prepared: Prepared
    sent: int = 0

    @waiting("Sending canaries at idle")
    def before(self) -> CanaryCounts:
        late = self._after(_BEFORE_S)
        return CanaryCounts(*self._send(_BEFORE, lambda: self.sent >= _FEWEST_BEFORE and late()))

    def after(
        self, idle: CanaryCounts, load: Counters, interrupted: Callable[[], bool]
    ) -> CanaryCounts:
        sent, wrong = load.canaries, load.wrong_canaries
        higher = wrong * idle.before > idle.wrong_before * sent
        if wrong < 3 or not higher or not is_able(idle) or rose(sent, wrong, idle):
            return idle
        # If none is wrong, two thirds of this many show that the load's errors were no accident.
        wanted = math.ceil(1.5 * sent * (CHANCE ** (-1 / wrong) - 1))
        with waiting(f"{wrong:,} canaries were wrong; sending more at idle, to compare"):
            facts = self.prepared.facts
            self.world.await_idle(facts.target, facts.models[0], idle_wait_s(facts.scenario.load))
            late = self._after(_AFTER_S)
            answered, wrong = self._send(min(wanted, _MOST_AFTER), lambda: interrupted() or late())
        return replace(idle, after=answered, wrong_after=wrong)

    def _after(self, seconds: int) -> Callable[[], bool]:
        """Says whether so many seconds have passed."""
        deadline_ns = self.world.clock.now_ns() + seconds * 10**9
        return lambda: self.world.clock.now_ns() > deadline_ns

    def _send(self, count: int, enough: Callable[[], bool]) -> tuple[int, int]:
        """How many were answered, and how many of those wrongly."""
        verdicts: list[str | None] = []
        while len(verdicts) < count and not enough():
            verdicts.append(self._one())
        answered = [verdict for verdict in verdicts if verdict != "unanswered"]
        return len(answered), len(answered) - answered.count("right")

    def _one(self) -> str | None:
        assignment, plan, number = self.prepared.assignments[0], self.prepared.facts.plan, self.sent
        self.sent += 1
        if not (drawn := plan.datasets[which := plan.session(number).dataset]).talks or drawn.chain:
            which = max(range(len(plan.datasets)), key=lambda each: plan.datasets[each].talks)
        step = plan.datasets[which].sessions.session(_FAR + number, f"idle-{number}")[0]
        sender, name = assignment.senders[which], f"{assignment.run_id}-probe-canary-{number}"
        code = canary.code_of(assignment.run_id, name)
        target = replace(sender.target or assignment.target, ignore_eos=False)
        query = canary_query(
            Query(sender.model, list(step.messages(sender)), step.output_tokens), code, step.cap
        )
        endpoint = target.endpoints[number % len(target.endpoints)]
        return judge_answer(
            assignment.run_id, code, self.world.send_one(target, endpoint, query, name, step.body)
        )
