"""The highest load at which a twin meets an SLO, from long replays of a short run's sessions.

Every load gets the same sessions and the same dice, so the latency at the SLO's percentile is a
smooth function of the load. Making every cost k times as long is the same as making the load k times
as high and the limits k times as short. So that one function also gives the ends of the interval.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.prompts.draws import unit_gaps
from orchestrator.scenario.schema import Load, Slo
from orchestrator.twin.gains import Asking
from orchestrator.twin.intervals import served_per_s
from orchestrator.twin.margin import Margin, margin_of, straight_costs, work_of
from orchestrator.twin.replay import Times, replay
from orchestrator.twin.traffic import Traffic
from workers.engine.settings import Settings

_BUSIEST = 0.99  # of the greatest throughput, which no open loop can keep up
_LIGHTEST = 0.01
_LIVES = 12  # a replay holds at least so many times the requests that are under way at once
_MISSES = 200  # and so many allowed misses
_FEWEST, _MOST, _ROUGH = 12_000, 60_000, 5
_MOST_SLOTS = 8  # times the streams that the replicas can run


@dataclass(frozen=True)
class Question:
    asking: Asking
    load: Load
    slo: Slo
    closed_loop: bool
    failing: float = 0  # the share of requests that fail at any load
    rest_s: float = 0  # of a closed loop's slot, between sessions
    missed_hits: float = 0  # as for `margin_of`


@dataclass(frozen=True)
class Limit:
    load: float  # 0 if none is met
    low: float
    high: float
    streams: float  # that are open at once on a replica, there
    rate_per_s: float
    answer_s: float
    margin: Margin


def limit_of(question: Question, *, rough: bool = False) -> Limit:
    asking = question.asking
    settings = asking.twin.model.settings(asking.keys)
    if not question.closed_loop and (cap := question.load.concurrency):
        most = min(settings.max_batch, max(1, cap // settings.replicas))
        settings = structs.replace(settings, max_batch=most)
    coarse = _Curve(question, settings, _ROUGH)
    first = coarse.root(coarse.usual, 2, 0.08)
    traffic, times, counted = coarse.played(max(first, coarse.least))
    margin = margin_of(asking.twin, asking.keys, traffic, times, question.missed_hits)
    answer_s = float(times.ms["e2e_ms"][counted].mean()) / 1000
    rate_per_s = served_per_s(times, counted)
    streams = answer_s * rate_per_s / settings.replicas
    there = streams, rate_per_s, answer_s, margin
    if rough:
        return Limit(first, first, first, *there)

    load = _Curve(question, settings, 1).root(first, 1.04, 0.045) if first else 0
    hopeful = coarse if margin.hopeful == settings else _Curve(question, margin.hopeful, _ROUGH)
    paused_s = traffic.after_s[traffic.parent >= 0].sum() / len(traffic)
    # Where a closed loop's slots mostly rest, slower answers hardly lower the rate that they send.
    follows = paused_s / (paused_s + answer_s) if question.closed_loop else 1
    low, high = (
        curve.root(first, 1.2, 0.1, sign * (margin.speed + np.array([margin.ttft, margin.tpot])))
        * math.exp(-sign * follows * margin.speed)
        for sign, curve in ((1, coarse), (-1, hopeful))
    )
    if not load:
        return Limit(0, 0, high, *there)
    chance = _chance(asking, streams)
    down = math.hypot(math.log(first / low), chance) if low else math.inf
    up = math.hypot(math.log(max(high, first) / first), chance)
    return Limit(load, load * math.exp(-down), load * math.exp(up), *there)


def _chance(asking: Asking, streams: float) -> float:
    """Two standard errors of the limit: of the sessions' mean work, and of the replay's arrivals."""
    traffic, costs = asking.traffic, straight_costs(asking.twin.model.costs)
    sessions = np.unique(traffic.session, return_inverse=True)[1]
    parts = [np.flatnonzero(sessions % 10 == part) for part in range(min(10, sessions.max() + 1))]
    work = [work_of(traffic.taken(own), max(1, streams)) @ costs / len(own) for own in parts]
    return 2 * math.hypot(float(np.std(work) / np.mean(work)) / math.sqrt(len(work)), 0.012)


class _Curve:
    """The replays of one stream of sessions at any load. `fewer` divides its usual length."""

    def __init__(self, question: Question, settings: Settings, fewer: int) -> None:
        self._question, self._settings, self._fewer = question, settings, fewer
        self._played = dict[float, tuple[Traffic, Times, Mask]]()
        traffic, self._rng = question.asking.traffic, np.random.default_rng(0)
        each = (traffic.prompt - traffic.prefix + traffic.output / 2).mean()
        self._streams = settings.replicas * min(
            settings.max_batch, max(1, settings.kv_tokens / each)
        )
        self._allowed = 1 - question.slo.attainment if question.slo.limits else 0.01
        self._allowed = max(self._allowed, 1e-4) - question.failing
        wanted = np.clip(_MISSES / max(self._allowed, 1e-4), _FEWEST, _MOST)
        self._requests = int(wanted / fewer)

        # All at once, the engines are as busy as they can be.
        flat = traffic.repeated(max(self._requests // 3, int(5 * self._streams)), self._rng)
        flat = replace(flat, after_s=0 * flat.after_s, parent=0 * flat.parent - 1)
        began_s = np.sort(replay(flat, settings).first_s)
        early = len(began_s) // 3
        self._most_per_s = (len(began_s) - 1 - early) / max(began_s[-1] - began_s[early], 1e-9)
        own = (traffic.parent >= 0) & (traffic.session[traffic.parent] == traffic.session)
        sessions = len(np.unique(traffic.session))
        self._steps = len(traffic) / sessions
        self._paused_s = (traffic.after_s[own].sum() + sessions * question.rest_s) / len(traffic)
        if question.closed_loop:
            self.usual = self._streams / 2 + self._most_per_s * self._paused_s / 2
            self.least, self.most = 1.0, 2 * _MOST_SLOTS * self.usual
        else:
            self.least, self.most = _LIGHTEST * self._most_per_s, _BUSIEST * self._most_per_s
            self.usual = 0.7 * self._most_per_s

    def played(self, load: float) -> tuple[Traffic, Times, Mask]:
        """With the requests that met a full server, which are neither the first nor the last."""
        if load not in self._played:
            question, rng = self._question, np.random.default_rng(1)
            under_way = load if question.closed_loop else self._streams + load * self._paused_s
            lives = _LIVES * self._steps * under_way / math.sqrt(self._fewer)
            requests = max(
                self._requests, int(min(lives, 2 * _MOST / self._fewer)), int(4 * under_way)
            )
            traffic = question.asking.traffic.repeated(requests, rng)
            sessions = int(traffic.session[-1]) + 1
            if question.closed_loop:
                cycle_s = self._steps * max(load / self._most_per_s, self._paused_s)
                traffic = traffic.in_slots(round(load), question.rest_s, cycle_s)
            else:
                gaps = unit_gaps(question.load, np.random.default_rng(2), sessions)
                traffic = traffic.begun_at(gaps.cumsum() / gaps.sum() * len(traffic) / load)
            times = replay(traffic, self._settings, gaps="max_itl_ms" in question.slo.limits)
            opens = np.flatnonzero(np.diff(traffic.session, prepend=-1))
            last_s = times.sent_s[
                opens[-min(sessions, round(load) if question.closed_loop else 1) :]
            ].min()
            counted = (times.sent_s >= 0.15 * last_s) & (times.sent_s <= last_s)
            self._played[load] = traffic, times, counted
        return self._played[load]

    def root(
        self, start: float, stride: float, width: float, slower: Floats | None = None
    ) -> float:
        """The load at which the SLO is just met, or 0. `slower` is of TTFT and TPOT, as logarithms."""
        if self._allowed <= 0:
            return 0
        limits, stretch = (
            self._question.slo.limits,
            np.exp(slower if slower is not None else [0, 0]),
        )
        if not limits:
            return self.most

        def excess(load: float) -> float:
            _, times, counted = self.played(load)
            ratios = times.stretched(*stretch).ratios(limits)[counted]
            return math.log(max(1e-9, float(np.quantile(ratios, 1 - self._allowed))))

        def tidy(load: float) -> float:
            load = min(max(load, self.least), self.most)
            return round(load) if self._question.closed_loop else load

        known = {load: excess(load) for load in self._played or [tidy(start)]}
        while True:
            above = min((load for load in known if known[load] > 0), default=math.inf)
            below = max((load for load in known if load < above), default=0)
            if above == math.inf:
                load = tidy(max(below * stride, below + self._question.closed_loop))
            elif not below:
                load = tidy(min(above / stride, above - self._question.closed_loop))
            else:
                load = tidy(math.sqrt(below * above)) if above > (1 + width) * below else below
            if load in known:
                break
            known[load], stride = excess(load), stride**1.5
        if above == math.inf or not below:
            return below
        share = known[below] / (known[below] - known[above])
        return float(below * (above / below) ** share)
