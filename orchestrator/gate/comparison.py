"""What the gate found: each measure's change, and any problem that no measure shows."""

import math
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.errors import Exit
from orchestrator.gate.levels import Change, Rules
from orchestrator.gate.outcomes import Outcome
from orchestrator.gate.work import WorkChange
from orchestrator.judge.slo import tenant_name
from orchestrator.store.verdict import SloResult

Doubt = Literal["many_times", "our_delay", "too_short", "unsteady"]


@dataclass(frozen=True)
class Difference:
    point: str
    measure: str  # its key
    title: str
    base: float
    new: float
    interval: tuple[float, float] | None  # of new / base; None if the noise is unknown
    verdict: Change
    is_share: bool = False
    unjudged: Literal["our_delay", "too_short"] | None = None
    creep: bool = False  # `base` is the reference, since the recent results hide the change
    doubt: Doubt | None = None  # why it keeps the gate from passing, though it is not flagged
    longer: float = 1  # by what factor runs must grow to settle it
    spread: float = 0  # between results
    may_hide_step: bool = False  # that spread is so wide that a step could pass

    @property
    def name(self) -> str:
        return _name_at(self.point, self.title)

    @property
    def ratio(self) -> float:
        return _ratio(self.new, self.base)


@dataclass(frozen=True)
class Miss:
    """By how much a prediction missed a measurement."""

    point: str
    measure: str
    title: str
    predicted: float
    interval: tuple[float, float]
    measured: float
    chief: bool

    @property
    def name(self) -> str:
        return _name_at(self.point, self.title)

    @property
    def error(self) -> float:
        return _ratio(self.predicted, self.measured) - 1

    @property
    def held(self) -> bool:
        return self.interval[0] <= self.measured <= self.interval[1]


@dataclass(frozen=True)
class TenantResult:
    point: str
    tenant: str
    before: SloResult | None  # in the latest baseline, if that had the same SLO
    result: SloResult
    is_new_miss: bool

    @property
    def title(self) -> str:
        return _name_at(self.point, f"The SLO of {tenant_name(self.tenant)}")

    @property
    def told(self) -> str:
        words = {"pass": "met", "fail": "MISSED", "inconclusive": "inconclusive"}
        if self.before == self.result:
            return f"{words[self.result]}, as in the baseline"
        before = f"; in the baseline it was {words[self.before].lower()}" if self.before else ""
        return words[self.result] + before


@dataclass
class Comparison:
    baselines: list[Outcome]
    new: Outcome
    rules: Rules
    differences: list[Difference] = field(default_factory=list)
    problems: list[tuple[Exit, str]] = field(default_factory=list)
    slos: list[TenantResult] = field(default_factory=list)  # if there are several tenants
    changes: list[str] = field(default_factory=list)
    work: list[WorkChange] = field(default_factory=list)  # behind the measures that changed
    unlike: bool = False  # it did other work or lost something, so it cannot join the baseline
    of_prediction: bool = False  # with a measurement, so it has `misses` and no `differences`
    misses: list[Miss] = field(default_factory=list)

    @property
    def undecided(self) -> list[Difference]:
        """The measures that keep it from passing, if nothing else does."""
        decided = self.problems or any(d.verdict == "worse" for d in self.differences)
        return [] if decided else [d for d in self.differences if d.doubt]

    @property
    def exit_code(self) -> Exit:
        if self.undecided or any(miss.chief and not miss.held for miss in self.misses):
            return Exit.INVALID
        worse = any(difference.verdict == "worse" for difference in self.differences)
        return max([Exit.MISSED if worse else Exit.OK, *(code for code, _ in self.problems)])


def _name_at(point: str, title: str) -> str:
    return f"{point}: {title}" if point else title


def _ratio(value: float, base: float) -> float:
    """Infinite from a share of 0 to any other."""
    return value / base if base else math.inf if value else 1
