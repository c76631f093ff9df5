"""The highest load that a twin meets.

A twin's time is cheap, and its own error is what limits the answer. So it takes a few predicted
runs, which show what the traffic asks of the engines and what the caches save at about that load,
and finds the limit from long replays of those (twin/limit.py). Hits can fall as the load rises, so
that is repeated until a run is at the load that it leads to.
"""

import math
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.console import say, shown, waiting
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.findings import caveats
from orchestrator.reducer.prediction import beyond_findings, missed_hits, traffic_in
from orchestrator.reducer.reduce import analysis_of
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.scenario.schema import Load, Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES
from orchestrator.store.summary import Summary
from orchestrator.study import search as measuring
from orchestrator.study.capacity import ALLOWED_FOR, CAPACITY, Capacity, with_demand
from orchestrator.study.evidence import seeks_plateau
from orchestrator.study.series import (
    Point,
    Runner,
    Series,
    finished,
    opened,
    read_series,
    run_point,
)
from orchestrator.study.steps import within
from orchestrator.study.trials import trial_of
from orchestrator.twin.gains import Asking
from orchestrator.twin.limit import Limit, Question, limit_of

SAMPLE, CONFIRMING = "sample", "to-confirm"
_SAMPLE_REQUESTS, _REQUESTS, _FEWER_REQUESTS = 300, 2500, 1000
_LENGTHS = 2  # a point lasts at least so many times as long as an answer
_FILLING = 2.5  # and its warm-up, since a server near its limit fills slowly
_MOST_POINTS, _SETTLED = 6, 1.06
_ABOVE = 1.2  # times the limit, to see what breaks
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
    """A predicted run, and the limit that its traffic leads to."""

    load: float
    summary: Summary
    question: Question
    limit: Limit

    @property
    def fresh_share(self) -> float:
        traffic = self.question.asking.traffic
        return float(1 - traffic.cached.sum() / traffic.prompt.sum())


class _Search:
    def __init__(self, runner: Runner, scenario: Scenario, folder: Folder, series: Series) -> None:
        self._runner, self._scenario, self._folder, self._series = runner, scenario, folder, series
        self._keys, self._by_streams = scenario.search, scenario.search.over == "concurrency"
        self._steps = 1.0  # of a whole session

    def run(self, *, confirm: bool) -> Capacity:
        sample = self._sample()
        seen, bounds = self._settled(sample) if sample.limit.load else (sample, (0, math.inf))
        with waiting("Replaying its requests at loads near the limit"):
            limit = limit_of(seen.question)
        if limit.load and (scale := min(max(limit.load, bounds[0]), bounds[1]) / limit.load) != 1:
            limit = replace(
                limit,
                load=scale * limit.load,
                low=min(scale * limit.low, bounds[0]),
                high=scale * limit.high,
            )
        most = self._keys.max or math.inf
        load, above = self._tidy(min(limit.load, most)), None
        if load < (self._keys.min or 0):
            load = 0
        if limit.load < most:
            high = max(_ABOVE * limit.load, limit.load + self._by_streams) or self._least(sample)
            high = self._tidy(high)
            above = (
                within(self._keys, high),
                self._point(within(self._keys, high), seen, _FEWER_REQUESTS),
            )
        confirming = self._confirming(limit, seen) if load and confirm else None
        found = _concluded(self._scenario, load, limit, seen, above, confirming)
        if load:
            ends = self._tidy(min(limit.low, most)), self._tidy(max(limit.high, load))
            found = structs.replace(found, interval=ends)
        found = structs.replace(found, points=len(self._series.points))
        return with_demand(self._scenario, found, _per_s(load, limit, seen))

    def _sample(self) -> _Seen:
        """Whole sessions, under a light load."""
        scenario, given = deepcopy(self._scenario), self._scenario.load
        scenario.load = Load(
            concurrency=2 * scenario.twin.replicas, requests=_SAMPLE_REQUESTS, cancel=given.cancel
        )
        scenario.load.think_time, scenario.load.max_pause = given.think_time, given.max_pause
        say("\nA sample of the traffic")
        summary = self._ran(scenario, Point(SAMPLE), shown=False)
        if not summary.answered:
            why = summary.errors[0].message if summary.errors else "none was answered"
            raise InputError(f"the twin takes none of these requests: {why}")
        return self._seen(0, summary, SAMPLE)

    def _settled(self, sample: _Seen) -> tuple[_Seen, tuple[float, float]]:
        """A run near the limit. Where hits fall too steeply for that, also the loads around it."""
        seen, under, over = sample, None, None
        load = within(self._keys, self._tidy(0.97 * sample.limit.load))
        for _ in range(_MOST_POINTS):
            before, summary = seen, self._point(load, seen, _REQUESTS)
            seen = self._seen(load, summary, self._series.points[-1].dir or "")
            same_hits = abs(math.log(seen.fresh_share / before.fresh_share)) < 0.04
            near = load / _SETTLED <= seen.limit.load <= load * _SETTLED
            if near or (same_hits and (before is sample or not (under or over))):
                return seen, (0, math.inf)
            under, over = (seen, over) if seen.limit.load > load else (under, seen)
            wanted = seen.limit.load or load / 2
            if under and over:
                least, most = max(under.load, over.limit.load), min(over.load, under.limit.load)
                if (wanted := math.sqrt(least * most)) * _SETTLED**0.5 > most:
                    break
            if (load := within(self._keys, self._tidy(wanted))) == seen.load:
                break
        if under and over:
            least, most = max(under.load, over.limit.load), min(over.load, under.limit.load)
            return under, (least, math.sqrt(least * most))
        return seen, (0, math.inf)

    def _seen(self, load: float, summary: Summary, name: str) -> _Seen:
        question = _question(
            self._scenario, self._folder / name, summary, closed_loop=self._by_streams
        )
        traffic = question.asking.traffic
        steps = len(traffic) / len(np.unique(traffic.session))
        self._steps = steps if name == SAMPLE else self._steps
        # A timed run has only parts of sessions. Between two of those, a slot mostly pauses.
        whole, pauses_s = min(1, steps / self._steps), traffic.after_s[traffic.parent >= 0]
        rest_s = whole * self._scenario.load.think_time + (1 - whole) * pauses_s.sum() / max(
            1, len(pauses_s)
        )
        question = replace(question, rest_s=rest_s)
        return _Seen(load, summary, question, limit_of(question, rough=True))

    def _point(self, load: float, near: _Seen, requests: int) -> Summary:
        points, over = self._series.points, self._keys.over
        seconds = max(requests / _per_s(load, near.limit, near), _LENGTHS * near.limit.answer_s)
        seconds = float(f"{seconds:.3g}")
        points.append(
            point := Point(
                f"{len(points) + 1:02}-{over}-{shown(load)}",
                {f"load.{over}": load},
                seconds=seconds,
            )
        )
        say(f"\nPoint {len(points)}: {over} {shown(load)}")
        scenario = self._at(load, seconds, near.limit)
        scenario.load.answer_time = float(f"{near.limit.answer_s:.3g}")
        return self._ran(scenario, point)

    def _confirming(self, limit: Limit, near: _Seen) -> Summary:
        """At the low end of the interval, where a real server should meet the SLO."""
        load = within(self._keys, self._tidy(limit.low or limit.load / 2))
        seconds = confirming_s(self._scenario, _per_s(load, limit, near))
        self._series.points.append(
            point := Point(CONFIRMING, {f"load.{self._keys.over}": load}, seconds=seconds)
        )
        say(f"\nThe run that would confirm it: {self._keys.over} {shown(load)}")
        return self._ran(self._at(load, seconds, limit), point)

    def _at(self, load: float, seconds: float, limit: Limit) -> Scenario:
        scenario = deepcopy(self._scenario)
        setattr(scenario.load, self._keys.over, load)
        scenario.load.duration, scenario.load.requests = seconds, None
        scenario.load.warmup = scenario.load.warmup or math.ceil(_FILLING * limit.answer_s)
        return scenario

    def _ran(self, scenario: Scenario, point: Point, *, shown: bool = True) -> Summary:
        runner = self._runner if shown else replace(self._runner, show=lambda _: None)
        summary = predicted_point(runner, scenario, self._folder, point)
        self._folder.write_json(SERIES, self._series)
        return summary

    def _least(self, sample: _Seen) -> float:
        return 1 if self._by_streams else 0.1 * self._scenario.twin.replicas / sample.limit.answer_s

    def _tidy(self, load: float) -> float:
        return math.floor(load + 1e-9) if self._by_streams else float(f"{load:.3g}")


def predicted_point(runner: Runner, scenario: Scenario, folder: Folder, point: Point) -> Summary:
    if (summary := run_point(runner, scenario, folder, point)) is None:
        error = TokenstormError(f"the search cannot go on: {point.error}")
        error.exit_code = Exit(point.exit_code or Exit.INVALID)
        raise error
    return summary


def confirming_s(scenario: Scenario, rate_per_s: float) -> float:
    return scenario.load.duration or float(
        np.clip(10 * round(_FEWER_REQUESTS / rate_per_s / 10), *_CONFIRMING_S)
    )


def _question(
    scenario: Scenario, folder: Folder, summary: Summary, *, closed_loop: bool
) -> Question:
    run = analysis_of(folder)
    rows, traffic = traffic_in(run, only_measured=True)
    assert run.manifest.twin is not None
    return Question(
        Asking(run.manifest.twin, scenario.twin, traffic),
        scenario.load,
        scenario.slo,
        closed_loop,
        failing=summary.requests.http_error / max(1, summary.demanded),
        missed_hits=missed_hits(rows, traffic),
    )


def _per_s(load: float, limit: Limit, near: _Seen) -> float:
    """The requests a second at a load."""
    if not near.question.closed_loop:
        return load
    return limit.rate_per_s * min(1, load / max(1, limit.load))


def _concluded(
    scenario: Scenario,
    load: float,
    limit: Limit,
    seen: _Seen,
    above: tuple[float, Summary] | None,
    confirming: Summary | None,
) -> Capacity:
    gpus, traffic = seen.summary.gpus, seen.question.asking.traffic
    tokens_per_s = round(_per_s(load, limit, seen) * float(traffic.output.mean()), 3) or None
    broke = above and trial_of(scenario, above[0], 0, above[1]).limit
    diagnosis = above[1].diagnosis if above and broke else None
    own = {
        code: each
        for code, each in caveats(seen.summary.findings).items()
        if code not in ALLOWED_FOR
    }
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
        gpus=gpus.count if gpus else None,
        capacity_per_gpu=load / gpus.count if gpus and load else None,
        cost_per_million_output_tokens=gpus
        and cost_per_million(scenario.telemetry.price_per_gpu_hour, gpus.count, tokens_per_s),
        findings=[*beyond_findings(limit.margin.beyond), *own.values()],
        simulated=seen.summary.simulated,
        predicted=True,
        confirm=confirming.prediction.confirm if confirming and confirming.prediction else None,
        confirm_dir=confirming and CONFIRMING,
        streams=round(limit.streams, 1),
        points=0,
        exit_code=Exit.OK,
    )


def _widened(scenario: Scenario, folder: Folder, found: Capacity) -> Capacity:
    """A search that went by its points alone knows only chance. This adds the twin's own error."""
    at_capacity = [
        p.dir for p in read_series(folder).points if p.dir and found.capacity in p.settings.values()
    ]
    if found.confirm or not (found.capacity and at_capacity):
        return found
    summary, middle = finished(folder / at_capacity[-1]), found.estimate or found.capacity
    assert summary is not None and summary.prediction is not None
    limit = limit_of(_question(scenario, folder / at_capacity[-1], summary, closed_loop=False))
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
    low, high = (round(end) if found.over == "concurrency" else float(f"{end:.3g}") for end in ends)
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
