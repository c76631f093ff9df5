"""The highest load that a twin meets.

A twin's time is cheap, so the limit is found from long replays of the plan's sessions (twin/limit.py).
A predicted run at about that load shows how much of their prompts the caches really have. Hits can
fall as the load rises, so the two steps are repeated until they agree.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.console import say, shown, waiting
from orchestrator.errors import Exit
from orchestrator.findings import caveats
from orchestrator.judge.slo import miss_share
from orchestrator.reducer.prediction import beyond_findings
from orchestrator.reducer.reduce import analysis_of
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.rounding import significant
from orchestrator.run.output import twin_of
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import strictest_target
from orchestrator.sizing.sample import sample_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.store.summary import Summary
from orchestrator.study import search as measuring
from orchestrator.study.capacity import CAPACITY, Capacity
from orchestrator.study.conclude import ALLOWED_FOR, with_demand
from orchestrator.study.evidence import seeks_plateau
from orchestrator.study.series import (
    Point,
    Runner,
    Series,
    cannot_go_on,
    finished,
    opened,
    read_series,
    run_point,
)
from orchestrator.study.steps import within
from orchestrator.study.trials import allowed_share, trial_of
from orchestrator.twin.gains import Asking
from orchestrator.twin.limit import LoadLimit, LoadQuestion, limit_of
from orchestrator.twin.margin import scatters

CONFIRMING = "to-confirm"
_REQUESTS, _FEWER_REQUESTS = 2000, 1000
_LENGTHS = 2  # a point lasts at least so many times as long as an answer
_FILLING = 2.5  # and its warm-up, since a server near its limit fills slowly
_MOST_POINTS, _SETTLED = 6, 1.06
_FAR_OVER = 0.45  # a share of misses
_LONGEST_S = 1200  # of a point, unless its answers are long
_ABOVE = 1.2  # times the limit, to see what breaks
# A cache that drops prompts does so most when the server is busy, which a replay does not know.
_EVICTING, _FOR_EVICTIONS = 1.15, 1.22  # times the least that could be read; and on each end
_CONFIRMING_S = 30, 300


def search(runner: Runner, scenario: Scenario, folder: Folder, *, confirm: bool = True) -> Capacity:
    if scenario.search.over == "scale" or seeks_plateau(scenario):
        return _widened(scenario, folder, measuring.search(runner, scenario, folder))
    with opened(runner, folder, "search", scenario) as series:
        series.points, series.finished = [], False  # those that were finished are found again
        found = _Search(runner, scenario, folder, series).run(confirm=confirm)
        series.finished = True
        folder.write_json(CAPACITY, found)
        folder.write_json(SERIES, series)
    return found


@dataclass(frozen=True)
class _Seen:
    """The limit that the hits of a predicted run lead to."""

    load: float  # of that run
    question: LoadQuestion
    limit: LoadLimit

    @property
    def fresh_tokens(self) -> float:
        traffic = self.question.asking.traffic
        return float((traffic.prompt - traffic.cached).clip(1).mean())


class _Search:
    def __init__(self, runner: Runner, scenario: Scenario, folder: Folder, series: Series) -> None:
        self._runner, self._scenario, self._folder, self._series = runner, scenario, folder, series
        self._keys, self._by_streams = scenario.search, scenario.search.over == "concurrency"
        self._questions = _Questions(scenario, closed_loop=self._by_streams)
        self._summaries = list[Summary]()
        self._sound_s = math.inf  # what an answer took in the last run under the limit

    def run(self, *, confirm: bool) -> Capacity:
        ideal = self._seen(0, None)
        seen, bounds = ideal, None
        if seen.limit.load:
            seen, bounds = self._settled(seen)
        with waiting("Replaying its requests at loads near the limit"):
            limit = limit_of(seen.question)
        if limit.load and bounds:
            load = min(max(limit.load, bounds[0]), math.sqrt(bounds[0] * bounds[1]))
            low, high = (end * load / limit.load for end in (limit.low, limit.high))
            limit = replace(limit, load=load, low=min(low, bounds[0]), high=max(high, bounds[1]))
        loses_hits = bounds or seen.fresh_tokens > _EVICTING * ideal.fresh_tokens
        if loses_hits and not scatters(self._scenario.twin):
            limit = replace(limit, low=limit.low / _FOR_EVICTIONS, high=limit.high * _FOR_EVICTIONS)
        most, above = self._keys.max or math.inf, None
        load = self._tidy(min(limit.load, most)) * (limit.load >= (self._keys.min or 0))
        if limit.load < most:
            high = max(_ABOVE * limit.load, limit.load + self._by_streams) or limit.rate_per_s
            high = within(self._keys, self._tidy(high))
            above = high, self._point(high, limit, _FEWER_REQUESTS)
        confirming = self._confirming(limit) if load and confirm else None
        found = _concluded(self._scenario, load, limit, seen.question, self._summaries[0], above)
        found = structs.replace(found, points=len(self._series.points))
        if load:
            ends = self._tidy(min(limit.low, most)), self._tidy(max(limit.high, load))
            found = structs.replace(found, interval=ends)
        if confirming:
            found = structs.replace(
                found, confirm=confirming.confirm, confirm_dir=self._series.points[-1].dir
            )
        return with_demand(self._scenario, found, _per_s(load, limit, self._keys.over))

    def _settled(self, seen: _Seen) -> tuple[_Seen, tuple[float, float] | None]:
        """The hits near the limit. Where they fall too steeply for that, also the loads around it."""
        under, over, wanted = None, None, 0.97 * seen.limit.load
        for _ in range(_MOST_POINTS):
            if (load := within(self._keys, self._tidy(wanted))) == seen.load:
                break
            before = seen
            summary = self._point(load, seen.limit, _REQUESTS)
            seen = self._seen(load, self._series.points[-1].dir)
            # The run is the twin itself, so it overrules a replay that it plainly contradicts.
            if (
                overruled := _is_far_over(self._scenario, summary)
                and seen.limit.load > load / _SETTLED
            ):
                seen = replace(seen, limit=replace(seen.limit, load=load / _ABOVE**2))
            same_hits = abs(math.log(seen.fresh_tokens / before.fresh_tokens)) < 0.04
            near = load / _SETTLED <= seen.limit.load <= load * _SETTLED
            if not overruled and (near or (same_hits and not over)):
                return seen, None
            under, over = (seen, over) if seen.limit.load > load else (under, seen)
            if under is seen and summary.latency_ms.e2e.mean:
                self._sound_s = summary.latency_ms.e2e.mean / 1000
            wanted = seen.limit.load or load / 2
            if under and over:
                least, most = _between(under, over)
                if (wanted := math.sqrt(least * most)) * _SETTLED**0.5 > most:
                    break
        if over and not under and over.limit.load:
            return over, (over.limit.load, over.load)
        return (under, _between(under, over)) if under and over else (seen, None)

    @waiting("Replaying its requests")
    def _seen(self, load: float, name: str | None) -> _Seen:
        question = self._questions.with_hits_of(self._folder / name if name else None)
        return _Seen(load, question, limit_of(question, rough=True))

    def _point(self, load: float, near: LoadLimit, requests: int) -> Summary:
        over, number = self._keys.over, len(self._series.points) + 1
        seconds = max(
            min(requests / _per_s(load, near, over), _LONGEST_S), _LENGTHS * near.answer_s
        )
        say(f"\nPoint {number}: {over} {shown(load)}")
        return self._ran(f"{number:02}-{over}-{shown(load)}", load, significant(seconds, 3), near)

    def _confirming(self, limit: LoadLimit) -> Summary:
        """At the low end of the interval, where a real server should meet the SLO."""
        load, over = within(self._keys, self._tidy(limit.low or limit.load / 2)), self._keys.over
        say(f"\nThe run that would confirm it: {over} {shown(load)}")
        return self._ran(
            CONFIRMING, load, confirming_s(self._scenario, _per_s(load, limit, over)), limit
        )

    def _ran(self, name: str, load: float, seconds: float, near: LoadLimit) -> Summary:
        scenario, over = deepcopy(self._scenario), self._keys.over
        setattr(keys := scenario.load, over, load)
        keys.duration, keys.requests = seconds, None
        # Slower answers would open the run with more sessions, whose cold misses can swamp it.
        answer_s = min(near.answer_s, _ABOVE * self._sound_s)
        keys.answer_time = keys.answer_time or significant(answer_s, 2)
        keys.warmup = keys.warmup or math.ceil(_FILLING * near.answer_s)
        self._series.points.append(point := Point(name, {f"load.{over}": load}, seconds=seconds))
        self._summaries.append(predicted_point(self._runner, scenario, self._folder, point))
        self._folder.write_json(SERIES, self._series)
        return self._summaries[-1]

    def _tidy(self, load: float) -> float:
        return math.floor(load + 1e-9) if self._by_streams else significant(load, 3)


class _Questions:
    @waiting("Drawing a sample of the traffic")
    def __init__(self, scenario: Scenario, *, closed_loop: bool) -> None:
        twin = twin_of(scenario)
        assert twin is not None
        self._sample = sample = sample_of(scenario, twin)
        traffic = sample.traffic
        if not twin.model.settings(scenario.twin).cache_tokens:
            traffic = replace(traffic, cached=0 * traffic.cached, prefix=0 * traffic.prefix)
        asking = Asking(twin, scenario.twin, traffic)
        about = closed_loop, scenario.seed, sample.failing, sample.traffic
        self._ideal = LoadQuestion(asking, scenario.load, scenario.slo, *about)

    def with_hits_of(self, run: Folder | None) -> LoadQuestion:
        """With no run, or one that finished nothing, any cache has every hit that the plan allows."""
        rows = analysis_of(run).requests.taken(lambda r: r.due_s >= 0) if run else None
        if rows is None or not rows.ok.any():
            return self._ideal
        return replace(
            self._ideal, asking=replace(self._ideal.asking, traffic=self._sample.as_in(rows))
        )


def _is_far_over(scenario: Scenario, summary: Summary) -> bool:
    """By more than the chance of one short run at the limit."""
    return miss_share(summary) > _FAR_OVER + 3 * allowed_share(strictest_target(scenario))


def _between(under: _Seen, over: _Seen) -> tuple[float, float]:
    """Where the limit must lie, given a run under it and one over it."""
    least, most = max(under.load, over.limit.load), min(over.load, under.limit.load)
    return min(least, most), most


def predicted_point(runner: Runner, scenario: Scenario, folder: Folder, point: Point) -> Summary:
    if (summary := run_point(runner, scenario, folder, point)) is None:
        raise cannot_go_on("search", point)
    return summary


def confirming_s(scenario: Scenario, rate_per_s: float) -> float:
    return scenario.load.duration or float(
        np.clip(10 * round(_FEWER_REQUESTS / rate_per_s / 10), *_CONFIRMING_S)
    )


def _per_s(load: float, limit: LoadLimit, over: str) -> float:
    """The requests a second at a load."""
    return limit.rate_per_s * min(1, load / max(1, limit.load)) if over == "concurrency" else load


def _concluded(
    scenario: Scenario,
    load: float,
    limit: LoadLimit,
    question: LoadQuestion,
    near: Summary,
    above: tuple[float, Summary] | None,
) -> Capacity:
    gpus = near.gpus.count if near.gpus else None
    output = float(question.asking.traffic.output.mean())
    tokens_per_s = round(_per_s(load, limit, scenario.search.over) * output, 3) or None
    cost = cost_per_million(scenario.telemetry.price_per_gpu_hour, gpus or 0, tokens_per_s) or None
    broke = above and trial_of(scenario, above[0], 0, above[1]).limit
    diagnosis = above[1].diagnosis if above and broke else None
    own = {code: each for code, each in caveats(near.findings).items() if code not in ALLOWED_FOR}
    own.pop("beyond_probes", None)
    return Capacity(
        over=scenario.search.over,
        capacity=load or None,
        estimate=load or None,
        low=load or None,
        high=above[0] if above and broke else None,
        limited_by=broke
        or (next(iter(scenario.slo.limits), "throughput") if above else "search.max"),
        cause=above[1].verdict.limited_by if above and broke else None,
        diagnosis=diagnosis if diagnosis and diagnosis.causes else None,
        limits=scenario.slo.limits,
        attainment=scenario.slo.attainment if scenario.slo.limits else None,
        output_tokens_per_s=tokens_per_s,
        gpus=gpus,
        capacity_per_gpu=load / gpus if gpus and load else None,
        cost_per_million_output_tokens=cost,
        findings=[*beyond_findings(limit.margin.beyond), *own.values()],
        simulated=near.simulated,
        predicted=True,
        streams=round(limit.streams, 1),
        points=0,
        exit_code=Exit.OK,
    )


def _widened(scenario: Scenario, folder: Folder, found: Capacity) -> Capacity:
    """A search that went by its points alone knows only chance. This adds the twin's own error."""
    at_capacity = [p.dir for p in read_series(folder).points_at(found.capacity) if p.dir]
    if found.confirm or not (found.capacity and at_capacity):
        return found
    summary, middle = finished(folder / at_capacity[-1]), found.estimate or found.capacity
    assert summary is not None and summary.prediction is not None
    limit = limit_of(_Questions(scenario, closed_loop=False).with_hits_of(folder / at_capacity[-1]))
    least = math.exp(limit.margin.speed)
    down, up = (
        (limit.load / limit.low, limit.high / limit.load) if limit.low else (least**3, least**3)
    )
    low, high = found.interval or (found.capacity, found.high or found.capacity)
    ends = (
        middle
        * math.exp(
            sign * math.hypot(math.log(max(least, ratio)), math.log(max(end, 1e-9) / middle))
        )
        for sign, ratio, end in ((-1, down, low), (1, up, high))
    )
    low, high = (round(end) if found.over == "concurrency" else significant(end, 3) for end in ends)
    found = structs.replace(
        found,
        estimate=middle,
        interval=(low, high),
        confirm=summary.prediction.confirm,
        confirm_dir=at_capacity[-1],
        streams=summary.streams.open.mean and summary.streams.open.mean / scenario.twin.replicas,
    )
    folder.write_json(
        CAPACITY, found := with_demand(scenario, found, summary.throughput.requests_per_s)
    )
    return found
