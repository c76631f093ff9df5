"""What a search keeps of each point."""

import math
from dataclasses import dataclass

from orchestrator.judge import slo
from orchestrator.judge.overload import planned_dispersion
from orchestrator.scenario.schema import Scenario, Slo
from orchestrator.store.summary import Summary
from orchestrator.store.verdict import CLIENT_LIMITS

_FOR_NO_MISS = 1e-4  # for slo.attainment=1, since the fit needs a share above 0
_USUAL_BURST = 3  # where the summary gives none
# capacity.json's `limited_by` for a verdict's, where the two differ.
_LIMITED_BY = dict.fromkeys(CLIENT_LIMITS, "clients")
_LIMITED_BY |= dict.fromkeys(("wrong_answers", "empty_answers", "filtered_answers"), "errors")
_LIMITED_BY |= {"ended_early": "search.budget", "no_requests": "invalid"}


@dataclass(frozen=True)
class Trial:
    load: float
    seconds: float = 0  # for which it was to send
    limit: str | None = None  # as capacity.json's `limited_by`; None if the load was met
    unusable: bool = False  # it says nothing about the server
    transient: bool = False  # what made it unusable may pass, so it is worth more tries
    clearly_failed: bool = False  # so badly that its count of misses says little
    wrong_answers: bool = False  # which no luck explains, so no higher load can be the capacity
    passed: bool = False  # its own run passed the SLO, if there is one
    requests: float = 0
    misses: float = 0
    burst: float = 1  # how many neighbouring requests are worth one independent one
    # This is log(actual rate / requested rate). Random arrivals never give the exact rate.
    log_rate_error: float = 0
    log_rate_variance: float = 0
    finished_per_s: float | None = None  # if its queue grew
    typical_s: float = 0  # the median end-to-end time
    long_s: float = 0  # and its p90
    tokens_per_s: float = 0
    no_overlap: bool = False  # its requests hardly overlapped, so less load would not help


def allowed_share(keys: Slo) -> float:
    """The share of requests that may miss, and never quite 0."""
    return slo.allowed_share(keys.attainment if keys.limits else None) or _FOR_NO_MISS


def trial_of(scenario: Scenario, load: float, seconds: float, summary: Summary) -> Trial:
    verdict, throughput = summary.verdict, summary.throughput
    cause = verdict.limited_by
    limit = None if verdict.load == "met" else _LIMITED_BY.get(cause, cause)
    if verdict.load == "unknown":
        transient = cause in ("client_starved", "no_requests")
        return Trial(load, seconds, limit, unusable=True, transient=transient)
    if cause in ("target_died", "wrong_answers"):
        if scenario.serve.engine:  # we restart a server that died, and the search goes on
            limit = "errors"
        wrong = verdict.answers == "wrong"
        return Trial(load, seconds, limit, clearly_failed=True, wrong_answers=wrong)

    requests, miss_share = summary.demanded, slo.miss_share(summary)
    long_s = (summary.latency_ms.e2e.p90 or 0) / 1000
    # The first requests meet an empty server and do too well, so they are not counted.
    filling = min(0.5, max(0, long_s - scenario.load.warmup) / (summary.window_s or 1))
    queued = summary.overload if verdict.server == "queue_grew" else None
    log_rate_error = log_rate_variance = 0.0
    by_chance = scenario.search.over == "rate" and "turn" not in summary.groups
    if by_chance and verdict.ending == "complete" and throughput.offered_per_s and requests:
        log_rate_error = math.log(throughput.offered_per_s / load)
        log_rate_variance = planned_dispersion(scenario.load) / requests
    return Trial(
        load,
        seconds,
        limit,
        clearly_failed=verdict.ending == "clearly_failed"
        or not summary.answered
        or miss_share == 1,
        passed=verdict.load == "met" and (verdict.slo is None or verdict.slo.result == "pass"),
        requests=requests * max(miss_share, 1 - filling),
        misses=requests * miss_share,
        burst=(summary.slo and summary.slo.burst) or _USUAL_BURST,
        log_rate_error=log_rate_error if log_rate_variance else 0,
        log_rate_variance=log_rate_variance,
        finished_per_s=queued.sustained_per_s if queued else None,
        typical_s=(summary.latency_ms.e2e.p50 or 0) / 1000,
        long_s=long_s,
        tokens_per_s=throughput.output_tokens_per_s or throughput.requests_per_s or 0,
        no_overlap=(summary.streams.open.mean or 1) < 0.5,
    )
