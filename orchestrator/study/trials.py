"""What a search keeps of each point."""

import math
from dataclasses import dataclass

from orchestrator.judge.overload import planned_dispersion
from orchestrator.reducer.slo import FAILURES_ALLOWED
from orchestrator.scenario.schema import Scenario, Slo
from orchestrator.store.summary import Summary

_FOR_NO_MISS = 1e-4  # stands in for an allowance of none, which no finite run can show
_USUAL_BURST = 3  # where the summary gives none


@dataclass(frozen=True)
class Trial:
    load: float
    seconds: float = 0  # for which it was to send
    limit: str | None = None  # what it ran into; None if it met the SLO as measured
    unusable: bool = False  # the limit was ours, so it says nothing of the server
    starved: bool = False  # and it was for want of a core, which may pass
    clearly_failed: bool = False  # it was ended early, or the server died
    passed: bool = False  # by its own verdict
    requests: float = 0
    misses: float = 0
    burst: float = 1  # how many neighbouring requests are worth one independent one
    log_rate_error: float = (
        0  # the logarithm of the rate that its random arrivals came to, over `load`
    )
    log_rate_variance: float = 0
    finished_per_s: float | None = None  # if its queue grew
    typical_s: float = 0  # a request's length
    long_s: float = 0  # that of one in ten
    tokens_per_s: float = 0
    no_overlap: bool = False  # its requests hardly overlapped, so less load would not help


def allowed_share(slo: Slo) -> float:
    """Of requests that may miss."""
    return (1 - slo.attainment or _FOR_NO_MISS) if slo.limits else FAILURES_ALLOWED


def trial_of(scenario: Scenario, load: float, seconds: float, summary: Summary) -> Trial:
    if summary.state == "target_died":  # a server of ours is restarted, and the search goes on
        limit = "errors" if scenario.serve.engine else "target_died"
        return Trial(load, seconds, limit, clearly_failed=True)
    if summary.stop_reason == "out_of_time":
        return Trial(load, seconds, "search.budget", unusable=True)
    if summary.found("answers_wrong", "answers_crossed"):
        return Trial(load, seconds, "errors", clearly_failed=True)
    if summary.invalid_for("slo"):
        limit = "clients" if summary.validity.client_limited else "invalid"
        starved = bool(summary.found("client_starved"))
        return Trial(load, seconds, limit, unusable=True, starved=starved)

    slo, counts, throughput = summary.slo, summary.requests, summary.throughput
    requests = counts.recorded - counts.cancelled + summary.held_back
    misses: float = requests - counts.ok
    if slo:
        misses = requests * (1 - (slo.attainment_without_our_delay or slo.attainment or 0))
    long_s = (summary.latency_ms.e2e.p90 or 0) / 1000
    # The first requests meet an empty server, which flatters it.
    filling = min(0.5, max(0, long_s - scenario.load.warmup) / (summary.window_s or 1))
    queued = summary.overload if summary.overload and summary.queue_growth_ms_per_s else None
    found = _limit(scenario, summary, misses / max(1, requests))
    log_rate_error = log_rate_variance = 0.0
    by_chance = scenario.search.over == "rate" and "turn" not in summary.groups
    if by_chance and summary.state == "complete" and throughput.offered_per_s and requests:
        log_rate_error = math.log(throughput.offered_per_s / load)
        log_rate_variance = planned_dispersion(scenario.load) / requests
    return Trial(
        load,
        seconds,
        found,
        clearly_failed=summary.state == "cut_short" or misses == requests > 0,
        passed=found is None and (slo is None or slo.result == "pass"),
        requests=max(misses, requests * (1 - filling)),
        misses=misses,
        burst=(slo and slo.burst) or _USUAL_BURST,
        log_rate_error=log_rate_error if log_rate_variance else 0,
        log_rate_variance=log_rate_variance,
        finished_per_s=queued.sustained_per_s if queued else None,
        typical_s=(summary.latency_ms.e2e.p50 or 0) / 1000,
        long_s=long_s,
        tokens_per_s=throughput.output_tokens_per_s or throughput.requests_per_s or 0,
        no_overlap=(summary.streams.open.mean or 1) < 0.5,
    )


def _limit(scenario: Scenario, summary: Summary, missed: float) -> str | None:
    slo, allowed = summary.slo, allowed_share(scenario.slo) + 1e-9
    if (summary.failure_share or 0) > allowed:
        return "errors"
    if missed > allowed:
        misses = {name: n for name, n in slo.misses.items() if name in slo.limits} if slo else {}
        return max(misses, key=misses.__getitem__, default="throughput")
    return "throughput" if summary.queue_growth_ms_per_s or summary.state == "cut_short" else None
