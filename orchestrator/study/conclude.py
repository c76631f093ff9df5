"""From a search's points to its `Capacity`, and from that to the replicas and the cost of a demand."""

import dataclasses
import math

from msgspec.structs import replace

from orchestrator.errors import Exit
from orchestrator.findings import Finding, caveats
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.rounding import significant
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import common_slo, goals_of, strictest_target
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.summary import Summary
from orchestrator.study.answer import with_answer
from orchestrator.study.capacity import Capacity, Demand, TenantSlo
from orchestrator.study.ceilings import by_rate_limit
from orchestrator.study.evidence import Evidence, lowest_with_wrong_answers
from orchestrator.study.raised import fixed_rates, raised_tenant, tokens_per_s_at
from orchestrator.study.series import Series
from orchestrator.study.steps import within
from orchestrator.study.stretches import Stretch, confirmed, hardest_first
from orchestrator.study.trials import NOT_LOAD, Trial, allowed_share

_FEWEST_MISSES = 5
_EXITS = {"clients": Exit.INVALID, "invalid": Exit.INVALID, "target_died": Exit.TARGET_FAILED}
_EXITS |= dict.fromkeys(NOT_LOAD, Exit.TARGET_FAILED)
# A search allows for these, which are about how long a point was or how near the limit.
ALLOWED_FOR = {"short_window", "still_filling", "rate_not_reached", "rate_limit_falling"}
ALLOWED_FOR |= {"turns_abandoned", "streams_queued", "cold_start", "latency_drifted"}


def conclude(
    scenario: Scenario,
    series: Series,
    trials: list[Trial],
    summaries: dict[Trial, Summary],
    budget_needed_s: float | None,
) -> Capacity:
    stretches = hardest_first(scenario, series.replayed, trials)
    seen, unconfirmed_s = _on_every_stretch(stretches)
    limited_by = _limited_by(scenario, series, trials, seen)
    code = _EXITS.get(limited_by, Exit.OK) if series.finished else Exit.INTERRUPTED
    if {summary.exit_code for summary in summaries.values()} == {Exit.TARGET_FAILED}:
        code = Exit.TARGET_FAILED
    capacity, low, high = (t.load if t else None for t in (seen.passed, seen.met, seen.missed))
    best = summaries[seen.passed] if seen.passed else None
    above = summaries.get(seen.missed) if seen.missed else None
    gpus, price = best.gpus if best else None, scenario.telemetry.price_per_gpu_hour
    tokens_per_s = best.throughput.output_tokens_per_s if best else None
    slo, tenant, fixed = common_slo(scenario), raised_tenant(scenario), fixed_rates(scenario)
    if capacity and scenario.search.over == "rate":
        met = [summaries[t] for t in seen.trials if not t.limit]
        tokens_per_s = tokens_per_s_at(scenario, capacity, met)
    cost = cost_per_million(price, gpus.count, tokens_per_s) if gpus else None
    replayed = stretches[0].replayed
    peak = (
        significant(capacity * replayed.peak_requests_per_s, 4) if capacity and replayed else None
    )
    found = Capacity(
        over=scenario.search.over,
        capacity=capacity,
        estimate=seen.estimate,
        interval=seen.interval,
        low=low,
        high=high,
        limited_by=limited_by,
        cause=above.verdict.limited_by if above else None,
        diagnosis=_diagnosis(seen, summaries),
        wrong_answers_at=lowest_with_wrong_answers(trials),
        refused_share=best.refused_share if best else None,
        limits=slo.limits if slo else {},
        attainment=slo.attainment if slo and slo.limits else None,
        tenants={}
        if slo
        else {goal.name: TenantSlo(goal.limits, goal.attainment) for goal in goals_of(scenario)},
        tenant=tenant,
        counts_sessions=tenant in scenario.dataset.chains,
        fixed_rates=fixed,
        limited_tenant=above.verdict.limited_tenant if above else None,
        output_tokens_per_s=tokens_per_s,
        gpus=gpus.count if gpus else None,
        capacity_per_gpu=capacity / gpus.count if gpus and capacity else None,
        cost_per_million_output_tokens=cost,
        rate_limit_per_s=_rate_limit_per_s(scenario, seen),
        replayed=replayed,
        unconfirmed_s=unconfirmed_s,
        peak_requests_per_s=peak,
        budget_needed_s=None if code else budget_needed_s,
        findings=_findings(trials, seen, summaries),
        simulated=any(summary.simulated for summary in summaries.values()),
        predicted=scenario.predicts,
        points=len(series.points),
        exit_code=code,
    )
    return with_demand(scenario, found, best.throughput.requests_per_s if best else None)


def _on_every_stretch(stretches: list[Stretch]) -> tuple[Evidence, list[float]]:
    """The hardest stretch's evidence as far as all confirm it, and the starts of any that do not."""
    hardest, *rivals = stretches
    seen, passed, unconfirmed_s = hardest.seen, confirmed(stretches), []
    in_doubt = seen.passed or not all(each.seen.met for each in rivals)
    if in_doubt and not passed and (shown := seen.passed or seen.met):
        # The limit may be anywhere under this stretch's.
        unsure = (each.replayed for each in rivals if not each.holds(shown.load))
        unconfirmed_s = [each.since_s for each in unsure if each]
        seen = dataclasses.replace(seen, estimate=None, interval=None)
    return dataclasses.replace(seen, passed=passed), unconfirmed_s


def _diagnosis(seen: Evidence, summaries: dict[Trial, Summary]) -> Diagnosis | None:
    """A point just over the limit may have had too few misses to show their cause."""
    least = seen.missed.load if seen.missed else math.inf
    above = [
        each for each in seen.trials if each.limit and each.load >= least and each in summaries
    ]
    found = [summaries[each].diagnosis for each in sorted(above, key=lambda each: each.load)]
    named = [each for each in found if each and each.causes]
    clear = [
        each
        for each in named
        if each.requests >= _FEWEST_MISSES and each.causes[0].code != "unknown"
    ]
    return next(iter(clear or named), None)


def _findings(
    trials: list[Trial], seen: Evidence, summaries: dict[Trial, Summary]
) -> list[Finding]:
    """Each code once, in the words of the point nearest the capacity. Overload brings its own."""
    points = [trial for trial in seen.trials if trial.limit is None] or seen.trials
    points = sorted(points, key=lambda trial: trial is seen.passed)
    points += [trial for trial in trials if trial.limit in NOT_LOAD]
    found = [finding for t in points if t in summaries for finding in summaries[t].findings]
    stops = {finding.code: finding for finding in found if finding.code in NOT_LOAD}
    return [each for code, each in (stops | caveats(found)).items() if code not in ALLOWED_FOR]


def _rate_limit_per_s(scenario: Scenario, seen: Evidence) -> float | None:
    """Only where it is what limits the capacity."""
    ceiling = by_rate_limit(seen.trials, allowed_share(strictest_target(scenario)))
    binds = ceiling and seen.interval and ceiling.load < 1.05 * seen.interval[1]
    limit = by_rate_limit(seen.trials, 0) if binds and scenario.search.over == "rate" else None
    return limit and significant(limit.load, 4)


def _limited_by(scenario: Scenario, series: Series, trials: list[Trial], seen: Evidence) -> str:
    if trials[-1].limit in ("target_died", *NOT_LOAD):
        return trials[-1].limit or ""
    if seen.missed:
        return seen.missed.limit or ""
    reached = seen.met.load if seen.met else 0
    if ours := [t.limit for t in trials if t.limit in ("clients", "invalid") and t.load > reached]:
        return ours[-1] or ""
    if scenario.search.max and reached >= within(scenario.search, scenario.search.max):
        return "search.max"
    return "search.budget" if series.finished else "interrupted"


def with_demand(scenario: Scenario, found: Capacity, served_per_s: float | None) -> Capacity:
    """Assumes that load spreads evenly over replicas, and that each takes what one took here."""
    if found.over == "replicas":
        return with_answer(found)
    demand = scenario.search.demand
    served = found.capacity if found.over == "rate" else found.peak_requests_per_s or served_per_s
    found = replace(found, demand=None)
    if demand and served and found.capacity:
        tested = (
            scenario.serve.replicas if scenario.serve.engine else len(scenario.target.urls) or 1
        )
        tested = 1 if scenario.serve.split else tested  # both pools together are one replica
        tested = scenario.twin.replicas if found.predicted else tested
        needed, spare = round(demand / served * tested, 9), scenario.search.spare
        replicas = math.ceil(needed) + spare
        gpus = found.gpus and math.ceil(replicas * found.gpus / tested)
        price = scenario.telemetry.price_per_gpu_hour
        hoped = found.over != "concurrency" and found.estimate
        by_estimate = math.ceil(needed * found.capacity / hoped) + spare if hoped else None
        least = found.predicted and found.interval and found.interval[0]
        at_most = math.ceil(needed * found.capacity / least) + spare if least else None
        cost = gpus * price if gpus and price else None
        found = replace(
            found, demand=Demand(demand, replicas, gpus, cost, by_estimate, spare, at_most)
        )
    return with_answer(found)


def priced_sizing(found: Capacity, gpus_each: int | None, price: float | None) -> Capacity:
    """A number of replicas, with their GPUs and their cost."""
    assert found.sizing is not None
    price_each = gpus_each * price if gpus_each and price else None
    sizing = replace(found.sizing, gpus_each=gpus_each, price_each=price_each)
    replicas, at_most = sizing.replicas, int(found.interval[1]) if found.interval else None
    gpus, cost = gpus_each and gpus_each * replicas, price_each and price_each * replicas
    demand = Demand(sizing.load, replicas, gpus, cost, replicas, sizing.spare, at_most)
    return replace(
        found, sizing=sizing, gpus=gpus, demand=demand if sizing.over == "rate" else None
    )
