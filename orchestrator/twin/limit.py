"""The highest load at which a twin meets an SLO, from long replays of a sample of sessions.

Every load gets the same sessions and random numbers, so the latency at the SLO's percentile is a
smooth function of the load. Making every cost k times as long is the same as making the load k times
as high and the limits k times as short. So that one function also gives the ends of the interval.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.judge.slo import allowed_share
from orchestrator.prompts.draws import unit_gaps
from orchestrator.scenario.schema import Load, Slo
from orchestrator.twin.gains import Asking
from orchestrator.twin.intervals import served_per_s
from orchestrator.twin.margin import Margin, margin_of
from orchestrator.twin.replay import Times, replay
from orchestrator.twin.traffic import START, Traffic
from workers.engine.settings import Settings

_BUSIEST = 0.99  # of the greatest throughput, which no open loop can keep up
_LIGHTEST = 0.01
_LIVES = 12  # a replay holds at least so many times the requests that are under way at once
_MISSES = 300  # and so many allowed misses
_FEWEST, _MOST, _ROUGH = 16_000, 60_000, 6
_PARTS, _LEAST_CHANCE, _MOST_CHANCE = 8, 0.025, 0.4
_STEPS_A_PROMPT = 5
_MOST_SLOTS = 8  # times the streams that the replicas can run


@dataclass(frozen=True)
class LoadQuestion:
    asking: Asking
    load: Load
    slo: Slo
    closed_loop: bool
    seed: int = 0
    failing: float = 0  # the share of requests that fail at any load
    every_hit: Traffic | None = None  # as for `margin_of`


@dataclass(frozen=True)
class LoadLimit:
    load: float  # 0 if none is met
    low: float
    high: float
    streams: float  # that are open at once on a replica, there
    rate_per_s: float
    answer_s: float
    margin: Margin


def limit_of(question: LoadQuestion, *, rough: bool = False) -> LoadLimit:
    asking = question.asking
    settings = asking.twin.model.settings(asking.keys)
    if not question.closed_loop and (cap := question.load.concurrency):
        most = min(settings.max_batch, max(1, cap // settings.replicas))
        settings = structs.replace(settings, max_batch=most)
    coarse = _Curve(question, asking.traffic, settings, _ROUGH)
    first = coarse.root(coarse.usual, 1.3, 0.08)
    traffic, times, counted = coarse.played(coarse.nearest(first))
    margin = margin_of(asking.twin, asking.keys, traffic, times, question.every_hit)
    answer_s = float(times.ms["e2e_ms"][counted].mean()) / 1000
    rate_per_s = served_per_s(times, counted)
    there = answer_s * rate_per_s / settings.replicas, rate_per_s, answer_s, margin
    if rough:
        return LoadLimit(first, first, first, *there)

    fine = _Curve(question, asking.traffic, settings, 1)
    load, hopeful = fine.root(first or fine.least, 1.04, 0.045), coarse
    if margin.hopeful != settings or margin.hoped is not traffic:
        hoped = asking.traffic if margin.hoped is traffic else margin.hoped
        hopeful = _Curve(question, hoped, margin.hopeful, _ROUGH)
    wary = coarse
    if margin.wary.kv_tokens < settings.kv_tokens:
        smaller = structs.replace(settings, kv_tokens=margin.wary.kv_tokens)
        wary = _Curve(question, asking.traffic, smaller, _ROUGH)
    # Where a closed loop's slots mostly rest, slower answers hardly lower the rate that they send.
    follows = coarse.paused_s / (coarse.paused_s + answer_s) if question.closed_loop else 1
    errors = margin.speed + np.array([margin.ttft, margin.tpot])
    low, high = (
        curve.root(first or curve.least, 1.2, 0.1, sign * errors)
        * math.exp(-sign * follows * margin.speed)
        for sign, curve in ((1, wary), (-1, hopeful))
    )
    if not load:
        return LoadLimit(0, 0, high, *there)
    first, chance = first or load, fine.chance(load)
    down = math.hypot(math.log(max(first / low, 1)), chance) if low else math.inf
    up = math.hypot(math.log(max(high / first, 1)), chance)
    return LoadLimit(load, load * math.exp(-down), load * math.exp(up), *there)


class _Curve:
    """The replays of one stream of sessions at any load. `fewer` divides its usual length."""

    def __init__(
        self, question: LoadQuestion, traffic: Traffic, settings: Settings, fewer: int
    ) -> None:
        self._question = question
        self._traffic = traffic
        self._settings = settings
        self._fewer = fewer
        self._played = dict[float, tuple[Traffic, Times, Mask]]()
        each = (traffic.prompt - traffic.prefix + traffic.output / 2).mean()
        self._streams = settings.replicas * min(
            settings.max_batch, max(1, settings.kv_tokens / each)
        )
        self._allowed = max(
            allowed_share(question.slo.attainment if question.slo.limits else None), 1e-4
        )
        self._requests = int(np.clip(_MISSES / self._allowed, _FEWEST, _MOST) / fewer)
        # A small token budget makes a prompt many steps, each as slow to replay as a whole request.
        steps = float((traffic.prompt - traffic.cached).mean() / settings.batch_tokens)
        self._requests = int(self._requests / np.clip(steps / _STEPS_A_PROMPT, 1, 4))
        self._allowed -= question.failing
        self._steps = len(traffic) / (traffic.session[-1] + 1)
        rests_s = question.load.think_time / self._steps * question.closed_loop
        self.paused_s = float(traffic.after_s[traffic.parent >= 0].sum() / len(traffic) + rests_s)

        # With no limit on the batch, a flood can fill the KV cache and get less done than a steady load.
        fitting = min(settings.max_batch, max(1, int(0.7 * settings.kv_tokens / each)))
        self._most_per_s = max(map(self._flooded_per_s, {settings.max_batch, fitting}))
        if question.closed_loop:
            self.usual = self._streams / 2 + self._most_per_s * self.paused_s / 2
            self.least, self.most = 1.0, 2 * _MOST_SLOTS * self.usual
        else:
            self.least, self.most = _LIGHTEST * self._most_per_s, _BUSIEST * self._most_per_s
            self.usual = 0.7 * self._most_per_s

    def _flooded_per_s(self, max_batch: int) -> float:
        """The throughput when all requests come at once."""
        flood = self._traffic.repeated(max(self._requests // 2, int(6 * self._streams)))
        single = np.arange(len(flood))
        flood = replace(flood, after_s=0.0 * single, parent=0 * single + START, session=single)
        began_s = np.sort(
            replay(flood, structs.replace(self._settings, max_batch=max_batch)).first_s
        )
        early, late = max(len(flood) // 10, int(1.5 * self._streams)), int(0.9 * len(flood))
        return float((late - early) / max(began_s[late] - began_s[early], 1e-9))

    def nearest(self, load: float) -> float:
        """Of the loads that have been played, if any has."""
        return min(self._played or [load or self.least], key=lambda each: abs(each - load))

    def played(self, load: float) -> tuple[Traffic, Times, Mask]:
        """With the requests that met a full server, which are neither the first nor the last."""
        if load not in self._played:
            question = self._question
            under_way = load if question.closed_loop else self._streams + load * self.paused_s
            lives = min(
                _LIVES * self._steps * under_way / math.sqrt(self._fewer), 2 * _MOST / self._fewer
            )
            traffic = self._traffic.repeated(int(max(self._requests, lives, 4 * under_way)))
            opens = np.flatnonzero(np.diff(traffic.session, prepend=-1))
            if question.closed_loop:
                cycle_s = self._steps * max(load / self._most_per_s, self.paused_s)
                traffic = traffic.in_slots(round(load), question.load.think_time, cycle_s)
            else:
                gaps = unit_gaps(question.load, np.random.default_rng(question.seed), len(opens))
                traffic = traffic.begun_at(gaps.cumsum() / gaps.sum() * len(traffic) / load)
            times = replay(traffic, self._settings, gaps="max_itl_ms" in question.slo.limits)
            last_s = times.sent_s[opens[-1]]
            counted = (times.sent_s >= 0.1 * last_s) & (times.sent_s <= last_s)
            self._played[load] = traffic, times, counted if counted.any() else ~counted
        return self._played[load]

    def root(
        self, start: float, stride: float, width: float, slower: Floats | None = None
    ) -> float:
        """The load at which the SLO is just met, or 0. `slower` is of TTFT and TPOT, as logarithms."""
        if self._allowed <= 0 or not self._question.slo.limits:
            return self.most * (self._allowed > 0)
        step = self._question.closed_loop

        def tidy(load: float) -> float:
            load = min(max(load, self.least), self.most)
            return round(load) if step else load

        known = {load: self._excess(load, slower) for load in [*self._played] or [tidy(start)]}
        while True:
            above = min((load for load in known if known[load] > 0), default=math.inf)
            below = max((load for load in known if load < above), default=0)
            if above == math.inf:
                load = tidy(max(below * stride, below + step))
            elif not below:
                load = tidy(min(above / stride, above - step))
            else:
                load = tidy(math.sqrt(below * above)) if above > (1 + width) * below else below
            if load in known:
                break
            known[load], stride = self._excess(load, slower), stride**1.5
        if above == math.inf or not below:
            return below
        return float(below * (above / below) ** (known[below] / (known[below] - known[above])))

    def chance(self, load: float) -> float:
        """Two standard errors of that root, by how much the parts of a replay differ."""
        loads = sorted(self._played, key=lambda each: abs(each - load))
        if len(loads) < 2:
            return _LEAST_CHANCE
        parts = [self._excess(loads[0], None, part) for part in range(_PARTS)]
        ends = min(loads), max(loads)
        rise = (self._excess(ends[1], None) - self._excess(ends[0], None)) / math.log(
            ends[1] / ends[0]
        )
        error = float(np.std(parts, ddof=1)) / math.sqrt(_PARTS) / max(rise, 0.05)
        return min(_MOST_CHANCE, math.hypot(2 * error, _LEAST_CHANCE))

    def _excess(self, load: float, slower: Floats | None, part: int | None = None) -> float:
        """The logarithm of the latency at the SLO's percentile, over its limit."""
        _, times, counted = self.played(load)
        times = times if slower is None else times.stretched(*np.exp(slower))
        ratios = times.ratios(self._question.slo.limits)[counted]
        ratios = ratios if part is None else np.array_split(ratios, _PARTS)[part]
        return math.log(max(1e-9, float(np.quantile(ratios, 1 - self._allowed))))
