"""What each point of a search over the scale replays: the whole trace, or its busiest stretches.

Points must replay the same to measure one limit. A search needs about a dozen, so a trace is replayed
whole only if that many fit in its time. Otherwise the SLO must hold within the busiest stretch, and
within each rival: a stretch with more requests, uncached prompt tokens or output tokens. That asks more
than that it hold over the whole trace, with its quiet times.
"""

import math
from dataclasses import replace
from typing import Literal

from msgspec import Struct, structs

from orchestrator.console import duration, number, shown
from orchestrator.errors import InputError
from orchestrator.plan.busiest import KINDS, Profile, profile_of
from orchestrator.plan.datasets import load_datasets
from orchestrator.plan.plan import Plan
from orchestrator.plan.replay import recorded_times
from orchestrator.prompts.tokenizer import NONE
from orchestrator.rounding import significant
from orchestrator.scenario.schema import Load, Scenario

_WHOLE_S, _STRETCH_S = 90, 60  # with no search.budget: the longest whole trace, and a stretch
_FEWEST_WHOLE, _STRETCHES = 8, 15  # that a budget must hold; the second leaves room for warm-ups
_LEAST_S, _BETWEEN_S = 3, 2
_ANSWERS = 2  # a warm-up lasts as long as this many, within the shares below of a stretch
_LEAST_WARMUP, _MOST_WARMUP = 1 / 6, 1
_FEWEST_REQUESTS = 10
_BUSIER = 1.1


class Rival(Struct, frozen=True, kw_only=True):
    """Another stretch of the same length, which may be the harder one for a server."""

    most: str | None  # what it has the most of; None if it is the busiest by all kinds together
    since_s: float
    requests: float
    answer_s: float


class Replayed(Struct, frozen=True, kw_only=True):
    """Times are those of the replay, after any load.speedup. Amounts are at a scale of 1."""

    part: Literal["whole", "busiest", "given"]
    since_s: float
    seconds: float
    trace_s: float
    requests: float
    peak_requests_per_s: float  # of the whole trace
    users: int
    answer_s: float  # as it was expected
    doubt: str | None = None  # if a stretch that is not searched may be the harder one
    most: str | None = None  # as a rival's
    rivals: tuple[Rival, ...] = ()

    @property
    def stretches(self) -> list["Replayed"]:
        """This one and its rivals, each with the others as its own rivals."""
        every = (
            Rival(**{name: getattr(self, name) for name in Rival.__struct_fields__}),
            *self.rivals,
        )
        return [
            structs.replace(self, **structs.asdict(own), rivals=every[:place] + every[place + 1 :])
            for place, own in enumerate(every)
        ]

    @property
    def least_scale(self) -> float:
        """With less, a point might have no request. A stretch of a sparse trace needs more than 1."""
        least = max(1 / self.users, _FEWEST_REQUESTS / self.requests)
        return min(1, least) if self.part == "whole" else least

    def load(self, load: Load, answer_s: float | None) -> Load:
        """A point's. A stretch follows as much of the trace as it takes for the server to fill."""
        if self.part == "whole":
            return replace(load, duration=None)
        if self.part == "given":
            return replace(load, duration=self.seconds)
        share = _ANSWERS * (answer_s or self.answer_s) / self.seconds
        chosen_s = self.seconds * min(max(share, _LEAST_WARMUP), _MOST_WARMUP)
        warmup_s = min(self.since_s, load.warmup or round(chosen_s, 1))
        skip_s = round(self.since_s - warmup_s, 3)
        return replace(load, skip=skip_s, warmup=warmup_s, duration=self.seconds)

    @property
    def in_words(self) -> str:
        if self.part == "whole":
            return f"the whole trace, of {duration(self.trace_s)}"
        which = "the busiest" if self.part == "busiest" else "the given"
        where = f"{shown(self.since_s)} s into its {duration(self.trace_s)}"
        if self.most:
            return f"the {duration(self.seconds)} with the most {self.most}, from {where}"
        return f"{which} {duration(self.seconds)} of the trace, from {where}"

    @property
    def plan_words(self) -> str:
        if not self.rivals:
            return f"Each point replays {self.in_words}."
        every = "; ".join(each.in_words for each in self.stretches)
        return f"The capacity must hold in each of these, and a point replays one: {every}."

    @property
    def meaning(self) -> str:
        """What the answer is worth, since the points replayed this."""
        told = f"Each point replayed {self.in_words}."
        if self.rivals:
            others = "; and in ".join(each.in_words for each in self.stretches[1:])
            told = (
                f"Of the stretches that were replayed, the hardest was {self.in_words}. "
                f"A capacity must also hold in {others}."
            )
        if self.part == "busiest":
            budget_m = math.ceil(_FEWEST_WHOLE * (self.trace_s + _BETWEEN_S) / 60)
            told += (
                " Over the whole trace the SLO may allow more; a new search with "
                f"search.budget={budget_m}m and no load.duration would replay it all."
            )
        return " ".join(filter(None, [told, self.doubt]))


def replayed_by(scenario: Scenario) -> Replayed | None:
    if scenario.search.over != "scale":
        return None
    load, budget_s, profile = scenario.load, scenario.search.budget, _profile(scenario)
    length_s = max(profile.length_s, profile.tick_s)
    whole_s = budget_s / _FEWEST_WHOLE - _BETWEEN_S if budget_s else _WHOLE_S
    seconds = load.duration or (
        max(_LEAST_S, round(budget_s / _STRETCHES - _BETWEEN_S)) if budget_s else _STRETCH_S
    )
    part: Literal["whole", "busiest", "given"]
    if load.skip is not None:
        part, since_s = "given", load.skip + load.warmup
    elif length_s <= (load.duration or max(seconds, whole_s)):
        part, since_s, seconds = "whole", load.warmup, length_s - load.warmup
    else:
        part, since_s = "busiest", round(profile.busiest_s(seconds), 3)
    if seconds <= 0 or (requests := float(profile.within(since_s, seconds)[0])) < 1e-3:
        raise InputError(
            f"the trace lasts {length_s:,.1f} s, and has no requests just after {since_s:g} s; "
            "lower load.skip or load.warmup."
        )
    return Replayed(
        part=part,
        since_s=since_s,
        seconds=round(seconds, 3),
        trace_s=round(length_s, 3),
        requests=round(requests, 3),
        peak_requests_per_s=significant(profile.peak_per_s(), 4),
        users=profile.users,
        answer_s=round(profile.answer_s, 3),
        doubt=_doubt(profile, since_s, seconds) if part == "given" else None,
        rivals=_rivals(profile, since_s, seconds) if part == "busiest" else (),
    )


def _profile(scenario: Scenario) -> Profile:
    datasets = load_datasets(scenario, lambda: NONE, [scenario.target.max_context])
    as_recorded = replace(scenario.load, scale=None, skip=None, concurrency=None)
    times_s = Plan(replace(scenario, load=as_recorded), datasets).trace_s
    sessions = recorded_times(datasets, "search.over=scale")
    assert times_s is not None
    return profile_of(sessions, times_s, scenario.load)


def _rivals(profile: Profile, since_s: float, seconds: float) -> tuple[Rival, ...]:
    """The busiest stretch by each kind, unless one that is searched has nearly as much of that."""
    rivals, searched = list[Rival](), [profile.heights(since_s, seconds)]
    whole = profile.amounts.sum(axis=1)
    for kind, name in enumerate(KINDS):
        heights = profile.heights(start_s := round(profile.busiest_s(seconds, kind), 3), seconds)
        if any((heights[kind] <= _BUSIER * each[kind]).all() for each in searched):
            continue
        searched.append(heights)
        requests, _, output = heights[:, 0].clip(1e-3).tolist()
        longer = float(output / requests / max(whole[2] / whole[0], 1e-3))
        answer_s = round(profile.answer_s * longer, 3)
        rivals.append(
            Rival(most=name, since_s=start_s, requests=round(requests, 3), answer_s=answer_s)
        )
    return tuple(rivals)


def _doubt(profile: Profile, since_s: float, seconds: float) -> str | None:
    most, starts_s = profile.most(seconds)
    ratios = most / profile.within(since_s, seconds).clip(1e-3)
    if ratios[kind := int(ratios.argmax())] < _BUSIER:
        return None
    return (
        f"Another stretch has {number(ratios[kind])} times the {KINDS[kind]}, and may allow less: "
        f"search it too, with load.skip={starts_s[kind]:.0f}."
    )
