"""A search's result in words."""

from collections.abc import Iterator

from msgspec.structs import replace

from orchestrator.console import counted, duration, number, percent
from orchestrator.judge.intervals import requests_to_show
from orchestrator.judge.slo import tenant_name
from orchestrator.scenario.schema import LIMIT_NAMES, Scenario, limits_text
from orchestrator.study.capacity import Capacity
from orchestrator.study.evidence import Evidence
from orchestrator.study.raised import fixed_words
from orchestrator.study.trials import NOT_LOAD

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
    if found.low is None:
        none = "Predicted: no load is" if found.predicted else "No load was"
        return f"{none} met{goal_words(found)}. {_ending_words(found)}"
    first = [_headline(found, found.low), *_figures_at_capacity(found)]
    return f"{' '.join(first)}\n{' '.join([*_limit_words(found), _ending_words(found)])}"


def _load_words(found: Capacity, load: float) -> str:
    return counted(load, "stream") if found.over == "concurrency" else f"{load:,g} {found.unit}"


def _headline(found: Capacity, highest_met: float) -> str:
    goal, met = goal_words(found), _load_words(found, highest_met)
    if found.unconfirmed_s and found.replayed:
        unsure = (each for each in found.replayed.stretches if each.since_s in found.unconfirmed_s)
        return (
            f"No capacity was confirmed{goal}. One stretch of the trace met {met}, but far "
            f"less may be too much in {'; or in '.join(each.in_words for each in unsure)}. "
            "Run the search again with a larger search.budget."
        )
    if found.capacity is None:
        target = max((each.attainment for each in found.tenants.values()), default=found.attainment)
        whose = " of each tenant" if found.tenants else ""
        advice = "" if found.budget_needed_s else "Raise search.budget, or lower slo.attainment."
        return (
            f"{met} was met{goal}, but there were too few requests for it to pass: that takes "
            f"{requests_to_show(target or 1):,.0f}{whose}, and more near the limit. {advice}"
        )
    peak = found.peak_requests_per_s
    at_peak = f", {number(peak)} requests/s at its peak{',' if goal else ''}" if peak else ""
    alone = " of one stretch alone" if found.replayed and found.replayed.doubt else ""
    title = "Predicted capacity" if found.predicted else "Capacity"
    is_bound = not found.high and (not found.predicted or found.limited_by in _STOPS)
    bound = "at least " if is_bound else ""
    return f"{title}{alone}: {bound}{_load_words(found, found.capacity)}{at_peak}{goal}."


def _figures_at_capacity(found: Capacity) -> Iterator[str]:
    if found.output_tokens_per_s:
        mean = ", on average over what was replayed" if found.replayed else ""
        mean += " in all" if found.fixed_rates else ""
        yield f"That is {number(found.output_tokens_per_s)} output tokens/s{mean}."
    if found.refused_share:
        yield f"The server refused {percent(found.refused_share)} of the requests there."
    if found.capacity_per_gpu:
        yield f"Per GPU, of {found.gpus}: {_load_words(found, round(found.capacity_per_gpu, 3))}."


def _limit_words(found: Capacity) -> Iterator[str]:
    """The estimate of the limit, which lies above the capacity, and its interval."""
    if not found.interval:
        return
    (least, most), by_streams = found.interval, found.over == "concurrency"
    between = f"{_amount(least)} to {_amount(most)}"
    if found.predicted:
        yield f"With the twin's own error it is {between} (95% interval); plan with the low end."
    elif found.estimate:
        is_plateau = by_streams and not (found.limits or found.tenants)
        kind = "the points allow" if is_plateau else "95% interval"
        if least < most:
            yield f"The limit itself is about {_amount(found.estimate)} ({kind} {between})."
        if found.capacity and most > _WIDE * least + by_streams and not found.budget_needed_s:
            yield "A longer search.budget would narrow that."


def _ending_words(found: Capacity) -> str:
    """What went wrong above the limit, or why the search stopped short of it."""
    cause = found.limited_by
    ending = _STOPS.get(cause, "")
    if found.high is not None and cause not in NOT_LOAD:
        whose = "" if found.limited_tenant is None else f" for {tenant_name(found.limited_tenant)}"
        ending = f"At {_load_words(found, found.high)}, {_MISSES[found.cause or cause]}{whose}."
    if found.rate_limit_per_s:
        rate = _load_words(found, found.rate_limit_per_s)
        ending += f" Once any burst allowance is spent, the server lets about {rate} through."
    if cause == "target_died":
        ending = "The server died, which ended the search."
    if found.wrong_answers_at:
        ending += (
            f"\nWRONG ANSWERS at {_load_words(found, found.wrong_answers_at)}. Lower loads may have "
            "had too few canaries to show them, so fix the server before you rely on this search."
        )
    return ending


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
