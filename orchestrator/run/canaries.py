"""Canaries sent one at a time with no load, which show how often the model errs by itself.

A few go before the load. Telling a rise of a per cent or two from chance takes hundreds, so those are
sent afterwards, and only if the load's own canaries call for them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from orchestrator.console import waiting
from orchestrator.deployment.probe import await_idle, send_one
from orchestrator.reducer.canaries import CHANCE, is_able, rose
from orchestrator.run.prepare import Prepared
from orchestrator.store.manifest import CanaryCounts
from workers.client.client import canary_query, judge_answer
from workers.client.counters import Counters
from workers.dialects.query import Query
from workers.model import canary
from workers.transport.fetch import run_async

_BEFORE, _FEWEST_BEFORE, _BEFORE_S = 30, 8, 15
_MOST_AFTER, _AFTER_S = 5000, 90
_FAR = 1 << 20  # a position in the dataset whose text the load will not have


@dataclass
class IdleCanaries:
    prepared: Prepared
    sent: int = 0

    @waiting("Sending canaries at idle")
    def before(self) -> CanaryCounts:
        began = monotonic()
        return CanaryCounts(
            *self._send(
                _BEFORE, lambda: self.sent >= _FEWEST_BEFORE and monotonic() > began + _BEFORE_S
            )
        )

    def after(self, idle: CanaryCounts, load: Counters, interrupted: Callable[[], bool]) -> None:
        sent, wrong = load.canaries, load.wrong_canaries
        higher = wrong * idle.before > idle.wrong_before * sent
        if wrong < 3 or not higher or not is_able(idle) or rose(sent, wrong, idle):
            return
        # If none of these is wrong, this many put the load's beyond chance, with half as many to spare.
        wanted = math.ceil(1.5 * sent * (CHANCE ** (-1 / wrong) - 1))
        with waiting(f"{wrong:,} canaries were wrong; sending more at idle, to compare"):
            assignment = self.prepared.assignments[0]
            await_idle(
                assignment.target, assignment.senders[0].model, self.prepared.scenario.load.drain
            )
            deadline = monotonic() + _AFTER_S
            idle.after, idle.wrong_after = self._send(
                min(wanted, _MOST_AFTER), lambda: interrupted() or monotonic() > deadline
            )

    def _send(self, count: int, enough: Callable[[], bool]) -> tuple[int, int]:
        """How many were answered, and how many of those wrongly."""
        verdicts: list[str | None] = []
        while len(verdicts) < count and not enough():
            verdicts.append(self._one())
        answered = [verdict for verdict in verdicts if verdict != "unanswered"]
        return len(answered), len(answered) - answered.count("right")

    def _one(self) -> str | None:
        assignment, plan, number = self.prepared.assignments[0], self.prepared.plan, self.sent
        self.sent += 1
        which = plan.session(number).dataset
        step = plan.datasets[which].sessions.session(_FAR + number, f"idle-{number}")[0]
        sender, name = assignment.senders[which], f"{assignment.run_id}-probe-canary-{number}"
        code, target = (
            canary.code_of(assignment.run_id, name),
            replace(assignment.target, ignore_eos=False),
        )
        query = canary_query(
            Query(sender.model, list(step.messages(sender)), step.output_tokens), code
        )
        endpoint = target.endpoints[number % len(target.endpoints)]
        return judge_answer(
            assignment.run_id, code, run_async(send_one(target, endpoint, query, name, step.body))
        )
