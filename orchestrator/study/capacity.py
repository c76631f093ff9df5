"""A search's result, as capacity.json has it. docs/capacity.md describes each field."""

import dataclasses
import math

from msgspec import Struct
from msgspec.structs import replace

from orchestrator.console import counted, duration, number, percent
from orchestrator.errors import Exit
from orchestrator.findings import Finding, caveats
from orchestrator.judge.intervals import requests_to_show
from orchestrator.judge.slo import tenant_name
from orchestrator.reducer.server_side import cost_per_million
from orchestrator.scenario.schema import LIMIT_NAMES, Scenario, limits_text
from orchestrator.scenario.tenants import common_slo, goals_of
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.folder import Folder
from orchestrator.store.summary import Summary
from orchestrator.store.twin import Confirmation
from orchestrator.store.upgrade import FORMAT_VERSION, read_upgraded
from orchestrator.store.verdict import Limit, LoadResult
from orchestrator.study.ceilings import by_rate_limit
from orchestrator.study.evidence import Evidence, lowest_with_wrong_answers
from orchestrator.study.raised import fixed_rates, fixed_words, raised_tenant, tokens_per_s_at
from orchestrator.study.replayed import Replayed
from orchestrator.study.series import Series
from orchestrator.study.sizing import UNITS, Sizing
from orchestrator.study.steps import within
from orchestrator.study.stretches import confirmed, hardest_first
from orchestrator.study.trials import NOT_LOAD, Trial, allowed_share, strictest_target

CAPACITY = "capacity.json"
_FEWEST_MISSES = 5
_WIDE = 1.25  # an interval's high end over its low one
_MISSES = {name: f"the {text} limit was missed" for name, text in LIMIT_NAMES.items()} | {
    "throughput": "throughput stopped following the load",
    "errors": "requests failed",
    "rate_limit": "the server's rate limit was being used up",
    "target_died": "the server died",
    "wrong_answers": "answers were wrong",
    "bad_answers": "too many answers were malformed, wrong or cut off",
    "empty_answers": "too many answers were empty",
    "filtered_answers": "too many answers were filtered",
}
_STOPS = {
    "search.max": "The search stopped at search.max.",
    "search.budget": "The time ran out before the limit was found; raise search.budget.",
    "interrupted": "The limit had not been found yet.",
    "key_refused": "The server refused our key, which ended the search and says nothing of its "
    "capacity. Renew the key, and run the search again with the same output.dir.",
    "rejected_requests": "The server rejected the requests themselves, which ended the search and "
    "says nothing of its capacity.",
    "invalid": "A measurement then failed twice.",
    "clients": "Our own clients were the limit, with no room for more, so the server's capacity is "
    "unknown; add machines, or use a quieter one.",
}
_EXITS = {"clients": Exit.INVALID, "invalid": Exit.INVALID, "target_died": Exit.TARGET_FAILED}
_EXITS |= dict.fromkeys(NOT_LOAD, Exit.TARGET_FAILED)
# A search allows for these, which are about how long a point was or how near the limit.
ALLOWED_FOR = {"short_window", "still_filling", "rate_not_reached", "rate_limit_falling"}
ALLOWED_FOR |= {"turns_abandoned", "streams_queued", "cold_start", "latency_drifted"}


class Demand(Struct, frozen=True):
    requests_per_s: float
    replicas: int
    gpus: int | None
    cost_per_hour: float | None
    replicas_by_estimate: int | None
    spare: int = 0  # of those replicas
    replicas_at_most: int | None = None  # within a twin's error


class TenantSlo(Struct, frozen=True):
    limits: dict[str, float]
    attainment: float


class Capacity(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    over: str
    capacity: float | int | None
    estimate: float | int | None = None
    interval: tuple[float | int, float | int] | None = None
    low: float | int | None
    high: float | int | None
    limited_by: str
    cause: Limit | None = None  # the `limited_by` of the verdict at `high`, which can say more
    diagnosis: Diagnosis | None = None  # of the lowest load that was missed and shows a cause
    wrong_answers_at: float | int | None = None  # the lowest load at which they were seen
    limits: dict[str, float]
    attainment: float | None
    tenants: dict[str, TenantSlo] = {}  # in place of those two, if they differ between tenants
    tenant: str | None = None  # whose rate was raised
    counts_sessions: bool = False  # that one is a chain
    fixed_rates: dict[str, float] = {}  # of the tenants that stayed as they were
    limited_tenant: str | None = None  # that missed its SLO above the limit
    refused_share: float | None = None  # of the requests at `capacity`
    output_tokens_per_s: float | None
    gpus: int | None
    capacity_per_gpu: float | None
    cost_per_million_output_tokens: float | None = None
    demand: Demand | None = None
    rate_limit_per_s: float | None = None  # the most that the server lets through
    replayed: Replayed | None = None  # by a search over the scale; of several, the hardest stretch
    unconfirmed_s: list[float] = []  # the starts of the rivals for whose sake there is no capacity
    peak_requests_per_s: float | None = None  # of the trace, at the scale that is the capacity
    budget_needed_s: float | None = None  # if the search was too short to rely on
    outdone: bool = False  # a tuning ended it early, since another setting surely takes more
    findings: list[Finding] = []  # of its points, where they change what the answer means
    simulated: bool
    predicted: bool = False
    confirm: Confirmation | None = None  # these four are a twin's
    confirm_dir: str | None = None  # the predicted run to compare that with, within its folder
    streams: float | None = None  # open on a replica at the capacity
    sizing: Sizing | None = None
    points: int
    exit_code: Exit
    answer: str = ""

    @property
    def load(self) -> LoadResult:
        """It met a load if it found a capacity, and no answers were wrong."""
        if self.exit_code:
            return "unknown"
        if self.wrong_answers_at or self.low is None:
            return "missed"
        return "met" if self.capacity else "unknown"

    @property
    def unit(self) -> str:
        unit = "sessions/s" if self.counts_sessions else UNITS.get(self.over, self.over)
        return f"{unit} of {self.tenant}" if self.tenant else unit


def read_capacity(folder: Folder) -> Capacity | None:
    return read_upgraded(folder, CAPACITY, Capacity) if folder.has(CAPACITY) else None


def conclude(
    scenario: Scenario,
    series: Series,
    trials: list[Trial],
    summaries: dict[Trial, Summary],
    budget_needed_s: float | None,
) -> Capacity:
    hardest, *rivals = stretches = hardest_first(scenario, series.replayed, trials)
    seen, passed, unconfirmed_s = hardest.seen, confirmed(stretches), []
    in_doubt = seen.passed or not all(each.seen.met for each in rivals)
    if in_doubt and not passed and (shown := seen.passed or seen.met):
        # The limit may be anywhere under this stretch's.
        unsure = (each.replayed for each in rivals if not each.holds(shown.load))
        unconfirmed_s = [each.since_s for each in unsure if each]
        seen = dataclasses.replace(seen, estimate=None, interval=None)
    seen = dataclasses.replace(seen, passed=passed)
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
        is_part = tenant or fixed
        tokens_per_s = (
            tokens_per_s_at(scenario, capacity, met) if is_part else _tokens_per_s(capacity, met)
        )
    cost = cost_per_million(price, gpus.count, tokens_per_s) if gpus else None
    replayed = hardest.replayed
    peak = (
        float(f"{capacity * replayed.peak_requests_per_s:.4g}") if capacity and replayed else None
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
    return limit and float(f"{limit.load:.4g}")


def _tokens_per_s(rate: float, met: list[Summary]) -> float | None:
    """The rate times the mean answer, since one short point's own tokens/s are too noisy."""
    tokens = sum(summary.tokens.output or 0 for summary in met)
    return round(rate * tokens / sum(s.requests.recorded for s in met), 3) if tokens else None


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
    demand, served = (
        scenario.search.demand,
        found.capacity if found.over == "rate" else found.peak_requests_per_s or served_per_s,
    )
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


def with_answer(found: Capacity) -> Capacity:
    warnings = [f"warning: {finding}" for finding in found.findings]
    replayed = found.replayed.meaning if found.replayed else None
    lines = (
        _sizing_words(found) if found.over == "replicas" else in_words(found),
        _cause_words(found),
        replayed,
        None if found.sizing else demand_words(found),
        _budget_words(found),
        *warnings,
    )
    return replace(found, answer="\n".join(filter(None, lines)))


def _sizing_words(found: Capacity) -> str:
    if (sizing := found.sizing) is None:
        return f"Predicted: no number of replicas serves this traffic{goal_words(found)}."
    spare = f", and keep that with {sizing.spare:,} of them lost" * bool(sizing.spare)
    lines = [
        f"Predicted: {sizing.order_words(sizing.replicas)}. They take "
        f"{sizing.load_words}{goal_words(found)}{spare}.",
        sureness_words(found),
        sizing.day_words,
        sizing.scaling_words,
    ]
    return "\n".join(filter(None, lines))


def sureness_words(found: Capacity) -> str:
    """Of a number of replicas."""
    if found.interval is None:
        return "The SLO is so near an idle server's latency that, within the twin's error, no number may do."
    fewest, most = found.interval
    if fewest == most:
        return "The count is the same over the whole of the twin's error."
    safe = f"; {most:,} is the safe order" * (most != found.capacity)
    return f"Within the twin's error it is {fewest:,} to {most:,} (95% interval){safe}."


def goal_words(found: Capacity) -> str:
    beside = f" beside {fixed_words(found.fixed_rates)}" if found.fixed_rates else ""
    if not found.limits:
        return beside + " with every SLO met" * bool(found.tenants)
    return f"{beside} with {limits_text(found.limits)} for {percent(found.attainment)} of requests"


def _cause_words(found: Capacity) -> str | None:
    if not found.diagnosis or found.limited_by in NOT_LOAD:
        return None
    first, *others = found.diagnosis.causes
    rival = [f"{each.code}: {each}" for each in others if each.code == first.rival]
    return "\n".join([f"What limits it is {first.code}. Above the limit, {first}", *rival])


def _budget_words(found: Capacity) -> str | None:
    if not (needed_s := found.budget_needed_s):
        return None
    return (
        "The points held too few requests, or too few answers' lengths, for these figures to be "
        f"relied on. Run the search again with search.budget={needed_s / 60:.0f}m."
    )


def progress(scenario: Scenario, seen: Evidence, spent_s: float, budget_s: float) -> str:
    low, high = seen.interval or (0, 0)
    so_far = f"{_amount(seen.estimate or 0)} ({_amount(low)} to {_amount(high)})"
    spent = f"{duration(spent_s)} of {duration(budget_s)}"
    return f"Estimate so far: {scenario.search.over} {so_far}, after {spent}."


def _amount(load: float) -> str:
    return f"{load:,}" if isinstance(load, int) else number(load)


def in_words(found: Capacity) -> str:
    capacity, low, high, cause = found.capacity, found.low, found.high, found.limited_by
    by_streams = found.over == "concurrency"

    def load(amount: float) -> str:
        return counted(amount, "stream") if by_streams else f"{amount:,g} {found.unit}"

    goal, ending = goal_words(found), _STOPS.get(cause, "")
    if high is not None and cause not in NOT_LOAD:
        whose = "" if found.limited_tenant is None else f" for {tenant_name(found.limited_tenant)}"
        ending = f"At {load(high)}, {_MISSES[found.cause or cause]}{whose}."
    if rate := found.rate_limit_per_s:
        ending += f" Once any burst allowance is spent, the server lets about {load(rate)} through."
    if cause == "target_died":
        ending = "The server died, which ended the search."
    if found.wrong_answers_at:
        ending += (
            f"\nWRONG ANSWERS at {load(found.wrong_answers_at)}. Lower loads may have had too few "
            "canaries to show them, so fix the server before you rely on this search."
        )
    if low is None:
        return (
            f"{'Predicted: no load is' if found.predicted else 'No load was'} met{goal}. {ending}"
        )
    if found.unconfirmed_s and found.replayed:
        unsure = (each for each in found.replayed.stretches if each.since_s in found.unconfirmed_s)
        parts = [
            f"No capacity was confirmed{goal}. One stretch of the trace met {load(low)}, but far "
            f"less may be too much in {'; or in '.join(each.in_words for each in unsure)}. "
            "Run the search again with a larger search.budget."
        ]
    elif capacity is None:
        target = max((each.attainment for each in found.tenants.values()), default=found.attainment)
        parts = [
            f"{load(low)} was met{goal}, but there were too few requests for it to pass: that takes "
            f"{requests_to_show(target or 1):,.0f}{' of each tenant' * bool(found.tenants)}, "
            "and more near the limit. "
            + "Raise search.budget, or lower slo.attainment."
            * (not found.budget_needed_s)
        ]
    else:
        peak = found.peak_requests_per_s
        at_peak = f", {number(peak)} requests/s at its peak{',' * bool(goal)}" if peak else ""
        alone = " of one stretch alone" * bool(found.replayed and found.replayed.doubt)
        title = "Predicted capacity" if found.predicted else "Capacity"
        bound = "at least " * (not high and (not found.predicted or cause in _STOPS))
        parts = [f"{title}{alone}: {bound}{load(capacity)}{at_peak}{goal}."]
    if found.output_tokens_per_s:
        mean = ", on average over what was replayed" * bool(found.replayed)
        mean += " in all" * bool(found.fixed_rates)
        parts.append(f"That is {number(found.output_tokens_per_s)} output tokens/s{mean}.")
    if found.refused_share:
        parts.append(f"The server refused {percent(found.refused_share)} of the requests there.")
    if found.capacity_per_gpu:
        parts.append(f"Per GPU, of {found.gpus}: {load(round(found.capacity_per_gpu, 3))}.")
    limit = []
    if found.predicted and found.interval:
        between = " to ".join(map(_amount, found.interval))
        limit = [
            f"With the twin's own error it is {between} (95% interval); plan with the low end."
        ]
    elif found.estimate and found.interval:
        least, most = found.interval
        between = f"{_amount(least)} to {_amount(most)}"
        kind = (
            "95% interval"
            if found.limits or found.tenants or not by_streams
            else "the points allow"
        )
        exact = f"The limit itself is about {_amount(found.estimate)} ({kind} {between})."
        limit += [exact] if least < most else []
        if capacity and most > _WIDE * least + by_streams and not found.budget_needed_s:
            limit.append("A longer search.budget would narrow that.")
    return f"{' '.join(parts)}\n{' '.join([*limit, ending])}"


def demand_words(found: Capacity) -> str | None:
    if (demand := found.demand) is None:
        return None
    when = " at the peak" * bool(found.replayed)
    text = f"{demand.requests_per_s:,g} requests/s{when} take {counted(demand.replicas, 'replica')}"
    if demand.spare:
        text += f" with {demand.spare:,} to spare"
    if demand.gpus:
        text += f", or {counted(demand.gpus, 'GPU')}"
    if demand.cost_per_hour:
        text += f", at {demand.cost_per_hour:,.2f} an hour"
    if (hoped := demand.replicas_by_estimate) and hoped < demand.replicas:
        text += f"; by the estimate, {counted(hoped, 'replica')} might be enough"
    hint = "" if demand.gpus else " Set telemetry.gpus to count GPUs."
    if found.predicted:
        at_most = demand.replicas_at_most or 0
        text += f"; up to {at_most:,} within the twin's error" * (at_most > demand.replicas)
        hint += " That is by division; search.over=replicas also counts what the router does."
    return f"{text}.{hint}"
