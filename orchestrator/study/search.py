"""`search`: the highest rate or concurrency that meets the SLO."""

import math
from copy import deepcopy
from dataclasses import replace
from zlib import crc32

from msgspec import structs

from orchestrator.console import say, shown
from orchestrator.errors import Exit, InputError
from orchestrator.plan.plan import DEFAULT_DURATION_S
from orchestrator.rounding import significant
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import goals_of, loosest_target, strictest_target
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES, read_manifest
from orchestrator.store.summary import MINUTE_S, Summary
from orchestrator.study.answer import progress
from orchestrator.study.capacity import CAPACITY, Capacity, read_capacity
from orchestrator.study.conclude import conclude, with_demand
from orchestrator.study.evidence import weigh
from orchestrator.study.raised import check_raised, load_key, raised_tenant, set_load
from orchestrator.study.replayed import Replayed, replayed_by
from orchestrator.study.series import (
    Point,
    Runner,
    Series,
    cannot_go_on,
    finished,
    opened,
    run_point,
)
from orchestrator.study.steps import NextPoint, TimeBudget, unmeasured_limit
from orchestrator.study.stretches import hardest_first, next_point
from orchestrator.study.trials import Trial, allowed_share, trial_of
from orchestrator.watch.early_stop import EarlyStop

_POINTS = 20  # a budget holds this many points of the usual length
_RIVAL_POINTS = 4  # and this many more for each rival stretch of a trace
_LEAST_S, _SHORT_S = 3, 10
_BETWEEN_S = 2  # the least time that we allow between two points
# With no search.budget, warm-ups and waits may stretch its load to this many times as long.
IN_ALL = 3
_COLD_S, _COLD_SHARE = 60, 0.1  # of the budget
_MISSES_NEEDED, _LENGTHS_NEEDED = 10, 20  # allowed misses, and answers' lengths
_MISSES_TO_PASS = 3
_REFILL_REQUESTS, _LONGEST_REST_S = 30, 15


def check_searchable(scenario: Scenario) -> None:
    load = scenario.load
    check_raised(scenario)
    has_own = any(each.slo or each.rate for each in scenario.dataset.mix.values())
    if scenario.predicts and (has_own or scenario.search.tenant):
        raise InputError(
            "a twin's search takes one load and one SLO for all tenants. For their own, run or sweep "
            "on the twin, as with sweep.grid.dataset.mix.NAME.rate=[5,10,20], or search on a server."
        )
    if scenario.search.over == "replicas":
        if scenario.predicts:
            return  # the search of each fleet is checked
        raise InputError(
            "search.over=replicas asks a twin, and no server. Make one with `tokenstorm calibrate`, "
            "and give twin.path in place of target.url or serve."
        )
    if scenario.search.over == "scale":
        if load.requests:
            raise InputError(
                "search.over=scale replays the same time at each scale; remove load.requests, or "
                "give load.duration."
            )
    elif load.replay_key:
        raise InputError(
            f"search.over={scenario.search.over} does not replay a trace on its own times; remove "
            f"{load.replay_key}, or set search.over=scale."
        )
    elif load.stages or load.speedup:
        raise InputError("a search sets the load itself; remove load.stages and load.speedup.")
    if scenario.search.over == "concurrency" and scenario.load.rate:
        raise InputError("search.over=concurrency is a closed loop; remove load.rate.")
    least_s = 3 * (scenario.load.warmup + (scenario.load.duration or _LEAST_S))
    if (budget_s := scenario.search.budget) and budget_s < least_s:
        raise InputError(
            f"search.budget={shown(budget_s)}s is too short for three points; give it at least "
            f"{shown(least_s)}s, or lower load.duration and load.warmup."
        )


def whole_time(scenario: Scenario, replayed: Replayed | None = None) -> TimeBudget:
    """With load.requests and no load.duration, a point's seconds only scale that count."""
    load, budget_s = scenario.load, scenario.search.budget
    if replayed:
        usual_s, points = replayed.seconds, _POINTS + _RIVAL_POINTS * len(replayed.rivals)
        return TimeBudget(usual_s, usual_s, budget_s or points * (load.warmup + usual_s))
    usual_s = load.duration or (
        max(_LEAST_S, budget_s / _POINTS) if budget_s else DEFAULT_DURATION_S
    )
    short_s = usual_s if load.duration or load.requests else min(_SHORT_S, usual_s)
    return TimeBudget(short_s, usual_s, budget_s or _POINTS * (load.warmup + usual_s))


def search(
    runner: Runner, scenario: Scenario, folder: Folder, outdone_below: float = 0
) -> Capacity:
    """Run or resume the search in `folder`. Interrupted, it still writes its capacity.json.

    It ends early once the limit is surely under `outdone_below`.
    """
    # Before the folder is made, since a dataset with no times is refused.
    replayed = replayed_by(scenario)
    with opened(runner, folder, "search", scenario) as series:
        series.replayed = series.replayed or replayed  # a larger budget must not change it
        earlier = read_capacity(folder) if series.finished else None
        if earlier and not earlier.exit_code:  # it stays as it was found, but for search.demand
            best = series.points_at(earlier.capacity)
            summary = finished(folder / (best[-1].dir or "")) if best else None
            served_per_s = summary.throughput.requests_per_s if summary else None
            folder.write_json(CAPACITY, capacity := with_demand(scenario, earlier, served_per_s))
            return capacity
        if series.replayed:
            say(series.replayed.plan_words)
        searching, series.finished = _Search(runner, scenario, folder, series), False
        outdone = False
        try:
            outdone = searching.run(outdone_below)
            series.finished = True
        finally:
            if searching.trials:
                capacity = conclude(
                    scenario,
                    series,
                    searching.trials,
                    searching.summaries,
                    searching.budget_needed_s(),
                )
                folder.write_json(CAPACITY, capacity := structs.replace(capacity, outdone=outdone))
            folder.write_json(SERIES, series)
    return capacity


class _Search:
    def __init__(self, runner: Runner, scenario: Scenario, folder: Folder, series: Series) -> None:
        self.trials: list[Trial] = []
        self.summaries: dict[Trial, Summary] = {}
        self._runner, self._scenario, self._folder, self._series = runner, scenario, folder, series
        self._replayed, self._whole = series.replayed, whole_time(scenario, series.replayed)
        self._spent_s, self._between_s = 0.0, [0.0]
        self._fewest_clients: int | None = None
        self._measured_s = 0.0
        for point in series.points:  # of a search that is resumed
            if point.dir and (summary := finished(folder / point.dir)):
                load = point.settings[load_key(scenario)]
                trial = trial_of(scenario, load, point.seconds or summary.window_s, summary)
                if not trial.unusable:
                    self._note(point, trial, summary)

    def run(self, outdone_below: float) -> bool:
        while True:
            stretches = hardest_first(self._scenario, self._replayed, self.trials)
            if (seen := stretches[0].seen).estimate:
                say(f"  {progress(self._scenario, seen, self._counted_s, self._whole.left_s)}")
            if seen.interval and seen.interval[1] < outdone_below:
                return True
            time = replace(
                self._whole, left_s=self._sending_left_s(), between_s=self._usual_between_s
            )
            if (found := next_point(self._scenario, stretches, time)) is None:
                return False
            self._try(*found)

    def budget_needed_s(self) -> float | None:
        """A budget that would do, if the points held too few requests or answers' lengths."""
        hardest = hardest_first(self._scenario, self._replayed, self.trials)[0]
        seen, share = hardest.seen, len(hardest.trials) / len(self.trials)
        if unmeasured_limit(hardest.trials):
            return MINUTE_S * (math.ceil(self._spent_s / MINUTE_S) + 5)
        if not (near := seen.met or (seen.trials and seen.trials[0])) or not near.rate:
            return None
        needed_s = _LENGTHS_NEEDED * near.answer_s
        for goal in (goal for goal in goals_of(self._scenario) if goal.limits):
            per_s = (
                max(1, near.of(goal.name).requests) / near.seconds if near.tenants else near.rate
            )
            # A tenant that has never missed need only pass, and gives no limit to narrow.
            has_missed = not near.tenants or any(
                t.of(goal.name).misses for t in seen.trials if t.counts
            )
            misses = _MISSES_NEEDED if has_missed else _MISSES_TO_PASS
            needed_s = max(needed_s, misses / allowed_share(goal.attainment) / per_s)
        if (
            seen.met is None
            or (strictest_target(self._scenario) or self._scenario.slo.attainment) == 1
            or needed_s <= 1.05 * share * self._measured_s
        ):
            return None
        if self._sending_left_s() > self._whole.usual_s and seen.passed:  # it had time to spare
            return None
        return 60 * math.ceil((2 * needed_s + _POINTS / 2 * self._usual_between_s) / 60)

    @property
    def _usual_between_s(self) -> float:
        return max(self._between_s[-3:])

    @property
    def _counted_s(self) -> float:
        """search.budget covers all the time that passes. The default covers only the load asked for."""
        if self._scenario.search.budget:
            return self._spent_s
        return self._measured_s + len(self.trials) * self._scenario.load.warmup

    def _sending_left_s(self) -> float:
        whole_s, warmup_s = self._whole.left_s, self._scenario.load.warmup
        left_s = whole_s - self._counted_s - warmup_s
        if self._scenario.search.budget:
            return left_s - max(min(left_s / 3, _BETWEEN_S), self._usual_between_s)
        if self._scenario.load.requests:  # whose points' seconds are no times
            return left_s
        return min(left_s, IN_ALL * whole_s - self._spent_s - self._usual_between_s)

    def _try(self, step: NextPoint, replayed: Replayed | None) -> None:
        scenario = self._at(step, replayed)
        points = self._series.points
        keys = self._scenario.search
        name = f"{len(points) + 1:02}-{keys.over}-{shown(step.load)}"
        points.append(
            point := Point(name, {load_key(self._scenario): step.load}, seconds=step.seconds)
        )
        where = ""
        if replayed and replayed.rivals:
            point.since_s, where = replayed.since_s, f", in {replayed.in_words}"
        whose = f"{tenant} " if (tenant := raised_tenant(scenario)) else ""
        say(f"\nPoint {len(points)}: {whose}{keys.over} {shown(step.load)}{where}")
        most_s = keys.budget - self._spent_s if keys.budget else float("inf")
        stop_rule = EarlyStop(
            scenario,
            allowed_share(loosest_target(scenario)),
            self._longest_wait_s(replayed),
            most_s,
            MINUTE_S * step.whole_minute,
            replayed.requests * step.load if replayed else None,
        )
        began_ns = self._runner.clock.now_ns()
        summary = run_point(self._runner, scenario, self._folder, point, stop_rule)
        if summary and (limit := summary.rate_limit):
            # The next point would otherwise start with nothing saved up, and be refused for that.
            rest_s = min(_REFILL_REQUESTS / limit.requests_per_s, _LONGEST_REST_S, step.seconds / 2)
            rest_s = min(MINUTE_S, (most_s - summary.window_s) / 2) if step.whole_minute else rest_s
            self._runner.clock.sleep_until(self._runner.clock.now_ns() + int(rest_s * 1e9))
        point.took_s = round((self._runner.clock.now_ns() - began_ns) / 1e9, 1)
        if summary is not None:
            trial = trial_of(scenario, step.load, step.seconds, summary)
            if self._add_clients(scenario, point, summary):
                # With a load of 0 it is no failed try of its load, which is then tried again.
                trial = Trial(0, step.seconds, "clients", unusable=True)
            if not self.trials:  # Ray and the servers started, which is no part of the budget
                point.took_s = round(summary.observed.length_s, 1) if summary.observed else None
        elif not self.trials or point.exit_code == Exit.BAD_INPUT:
            raise cannot_go_on("search", point)
        elif point.exit_code == Exit.TARGET_FAILED:
            cause = "key_refused" if point.key_refused else "target_died"
            trial = Trial(step.load, 0, cause, unusable=True)  # it never got this load
        else:
            trial = Trial(step.load, 0, "invalid", unusable=True)
        self._note(point, trial, summary)
        self._folder.write_json(SERIES, self._series)

    def _note(self, point: Point, trial: Trial, summary: Summary | None) -> None:
        cold_s = min(_COLD_S, _COLD_SHARE * self._whole.left_s)
        since_s = (
            self._replayed.since_s if self._replayed and point.since_s is None else point.since_s
        )
        self.trials.append(trial := replace(trial, early=self._spent_s < cold_s, since_s=since_s))
        load, sent_s = self._scenario.load, trial.seconds
        if summary is not None:
            self.summaries[trial] = summary
            if self._scenario.search.budget or (summary.state == "cut_short" and not load.requests):
                sent_s = summary.window_s
        between_s = max(0, (point.took_s or 0) - sent_s - load.warmup)
        if self._replayed and summary and summary.state == "complete":
            # Sessions and answers make a replay last longer than its trace.
            usual_s = max(self._replayed.seconds, sent_s)
            self._whole = replace(self._whole, short_s=usual_s, usual_s=usual_s)
        if not trial.clearly_failed:  # the next points will be nearer the limit, and start sooner
            self._between_s.append(between_s)
        self._measured_s += sent_s
        self._spent_s += sent_s + load.warmup + between_s

    def _at(self, step: NextPoint, replayed: Replayed | None) -> Scenario:
        scenario = deepcopy(self._scenario)
        set_load(scenario, step.load)
        keys = scenario.load
        # With one seed, every point would meet the same bursts, and be no new evidence.
        scenario.seed = crc32(f"{scenario.seed} {len(self._series.points)}".encode())
        scenario.cluster.clients = self._fewest_clients or scenario.cluster.clients
        keys.answer_time = self._answer_s(step.load, replayed) or keys.answer_time
        if replayed:
            scenario.load = replayed.load(keys, keys.answer_time)
        elif keys.duration or not keys.requests:
            keys.duration = step.seconds
        if keys.requests:
            keys.requests = max(1, round(keys.requests * step.seconds / self._whole.usual_s))
        return scenario

    def _trials_of(self, replayed: Replayed | None) -> list[Trial]:
        return [t for t in self.trials if not replayed or t.since_s == replayed.since_s]

    def _answer_s(self, load: float, replayed: Replayed | None) -> float | None:
        """How long answers took at the nearest loads that the server kept up with."""
        known = [t for t in weigh(self._scenario, self._trials_of(replayed)).trials if t.answer_s]
        known = [trial for trial in known if not trial.early] or known
        weights = [t.requests / (1 + (math.log(t.sent / load) / 0.1) ** 2) ** 2 for t in known]
        if not sum(weights):
            return None
        mean_s = sum(w * t.answer_s for w, t in zip(weights, known, strict=True)) / sum(weights)
        return significant(mean_s, 3)

    def _longest_wait_s(self, replayed: Replayed | None) -> float:
        """With no TTFT limit, a wait of ten times the first point's is taken as a growing queue."""
        for summary in filter(None, map(self.summaries.get, self._trials_of(replayed))):
            if wait_ms := summary.latency_ms.ttft.p50 or summary.latency_ms.e2e.p50:
                return max(2.0, 10 * wait_ms / 1000)
        return 30.0

    def _add_clients(self, scenario: Scenario, point: Point, summary: Summary) -> bool:
        """Doubles the clients, if they had too much work and there is room. Returns whether it did."""
        if summary.verdict.limited_by not in ("client_saturated", "client_errors"):
            return False
        clients = len(read_manifest(self._folder / (point.dir or "")).clients)
        clients = max(clients, self._fewest_clients or 0)
        if (room := self._runner.room_for_clients(scenario.cluster)) <= clients:
            return False
        self._fewest_clients = min(room, 2 * clients)
        say(f"Our clients limited that point; trying it with {self._fewest_clients}.")
        return True
