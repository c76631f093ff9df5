"""What a search keeps of each point."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.judge import slo
from orchestrator.judge.overload import planned_dispersion
from orchestrator.scenario.schema import Scenario
from orchestrator.store.summary import Overload, RateLimit, SloFigures, Summary
from orchestrator.store.verdict import CLIENT_LIMITS
from orchestrator.study.raised import Part, part_of

_FOR_NO_MISS = 1e-4  # for slo.attainment=1, since the fit needs a share above 0
_USUAL_BURST = 3  # where the summary gives none
# capacity.json's `limited_by` for a verdict's, where the two differ.
_LIMITED_BY = dict.fromkeys(CLIENT_LIMITS, "clients")
_LIMITED_BY |= dict.fromkeys(
    ("wrong_answers", "bad_answers", "empty_answers", "filtered_answers"), "errors"
)
_LIMITED_BY |= {"ended_early": "search.budget", "no_requests": "invalid"}
# These end a search: no other load would go differently.
NOT_LOAD = ("key_refused", "rejected_requests")
_LASTING = 1.3  # the bursts of sessions are so much longer than one point can show
_NEARLY_ALL = 0.9
_LEAST_FAILED = 20  # requests that a point stands for, if it was stopped for its misses


class Misses(NamedTuple):
    """One tenant's, as `Trial` has them for all."""

    name: str
    requests: float
    misses: float
    burst: float


@dataclass(frozen=True)
class Trial:
    load: float
    seconds: float = 0  # for which it was to send
    limit: str | None = None  # as capacity.json's `limited_by`; None if the load was met
    unusable: bool = False  # it says nothing about the server
    transient: bool = False  # what made it unusable may pass, so it is worth more tries
    clearly_failed: bool = False  # so badly that it was stopped, or nothing was good
    wrong_answers: bool = (
        False  # which chance cannot explain, so no higher load can be the capacity
    )
    passed: bool = False  # its own run passed the SLO, if there is one
    requests: float = 0
    misses: float = 0
    burst: float = 1  # how many neighbouring requests are worth one independent one
    # This is log(actual rate / requested rate). Random arrivals never give the exact rate.
    log_rate_error: float = 0
    log_rate_variance: float = 0
    finished_per_s: float | None = None  # if its queue grew; over the scale, as a scale
    typical_s: float = 0  # the median end-to-end time
    long_s: float = 0  # and its p90
    tokens_per_s: float = 0
    no_overlap: bool = False  # its requests hardly overlapped, so less load would not help
    answer_s: float = 0  # the mean end-to-end time, from due
    tpot_ms: float = 0  # the median
    tokens_each: float = 0  # of prompt and answer
    per_stream: float = 0  # requests/s, in a closed loop
    rate_limit: RateLimit | None = None
    throttled: bool = False  # by a rate limit that it was too short to measure
    early: bool = False  # it began so soon after the first point that the server may have been cold
    since_s: float | None = None  # where the stretch of a trace that it replayed begins
    tenants: tuple[Misses, ...] = ()  # if there are several

    def of(self, tenant: str) -> "Trial":
        """As if that tenant's requests were all that it had."""
        own = next((each for each in self.tenants if each.name == tenant), None)
        return (
            replace(self, requests=own.requests, misses=own.misses, burst=own.burst)
            if own
            else self
        )

    @property
    def counts(self) -> bool:
        """Whether its share of misses says more than that it failed."""
        return not self.clearly_failed or _LEAST_FAILED < self.requests > self.misses / _NEARLY_ALL

    @property
    def sent(self) -> float:
        return self.load * math.exp(self.log_rate_error)

    @property
    def rate(self) -> float:
        return self.load * self.per_stream or self.sent


def allowed_share(target: float | None) -> float:
    """The share of requests that may miss, and never quite 0."""
    return slo.allowed_share(target) or _FOR_NO_MISS


def trial_of(scenario: Scenario, load: float, seconds: float, summary: Summary) -> Trial:
    verdict, throughput = summary.verdict, summary.throughput
    cause = verdict.limited_by
    # A load that had not built up was still met at the rate that was sent.
    met = verdict.load == "met" or cause == "not_steady"
    limit = None if met else _LIMITED_BY.get(cause, cause)
    if cause in NOT_LOAD or (verdict.load == "unknown" and not met):
        transient = cause in ("client_starved", "no_requests")
        return Trial(load, seconds, limit, unusable=True, transient=transient)
    if cause in ("target_died", "wrong_answers"):
        if scenario.serve.engine:  # we restart a server that died, and the search goes on
            limit = "errors"
        wrong = verdict.answers == "wrong"
        return Trial(load, seconds, limit, clearly_failed=True, wrong_answers=wrong)

    requests, miss_share = summary.demanded, slo.miss_share(summary)
    latency, tokens, by_rate = summary.latency_ms, summary.tokens, scenario.search.over == "rate"
    long_s = (latency.e2e.p90 or 0) / 1000
    # The first requests meet an empty server and do too well, so they are not counted.
    filling = min(0.5, max(0, long_s - summary.warmup_s) / (summary.window_s or 1))
    queued = summary.overload if verdict.server == "queue_grew" else None
    sessions = summary.sessions if "turn" in summary.groups else None
    part, gave_up = part_of(scenario, summary), verdict.ending == "clearly_failed"
    log_rate_error, log_rate_variance = _rate_error(scenario, load, summary, part)

    def misses_of(name: str, own: SloFigures | None, count: float, share: float) -> Misses:
        burst = (own.burst if own else None) or _USUAL_BURST
        worth = own.sample_worth if own else summary.answers.unchecked and summary.answers.checked
        burst = max(burst * (_LASTING if sessions else 1), count / worth if worth else 0)
        return Misses(
            name,
            max(count * max(share, 1 - filling), _LEAST_FAILED * gave_up),
            count * share,
            burst,
        )

    whole = misses_of("", summary.slo, requests, miss_share)
    tenants = [
        misses_of(name, own, own.judged, own.miss_share) for name, own in summary.tenants.items()
    ]
    return Trial(
        load,
        seconds,
        limit,
        clearly_failed=gave_up or not summary.answered or miss_share == 1,
        passed=verdict.load == "met" and (verdict.slo is None or verdict.slo.result == "pass"),
        requests=whole.requests,
        misses=whole.misses,
        burst=whole.burst,
        tenants=tuple(tenants) if len(tenants) > 1 else (),
        log_rate_error=log_rate_error,
        log_rate_variance=log_rate_variance,
        finished_per_s=_finished_per_s(scenario, load, queued, part) if queued else None,
        typical_s=(latency.e2e.p50 or 0) / 1000,
        long_s=long_s,
        tokens_per_s=throughput.output_tokens_per_s or throughput.requests_per_s or 0,
        no_overlap=(summary.streams.open.mean or 1) < 0.5,
        answer_s=0 if gave_up or queued else (latency.e2e_from_due.mean or 0) / 1000,
        tpot_ms=latency.tpot.p50 or 0,
        tokens_each=((tokens.input or 0) + (tokens.output or 0)) / max(1, summary.requests.ok),
        per_stream=0 if by_rate else (throughput.offered_per_s or 0) / load,
        rate_limit=None if part else summary.rate_limit,  # which is on all requests
        throttled=bool(
            summary.observed and summary.observed.throttled and not (summary.rate_limit or part)
        ),
    )


def _rate_error(
    scenario: Scenario, load: float, summary: Summary, part: Part | None
) -> tuple[float, float]:
    """log(actual rate / requested rate), and its variance. Both are 0 where chance has no part."""
    offered = part.offered_per_s if part else summary.throughput.offered_per_s
    arrivals = part.count if part else summary.demanded
    is_whole = summary.verdict.ending == "complete"
    if not (scenario.search.over == "rate" and is_whole and offered and arrivals):
        return 0, 0
    error, variance = math.log(offered / load), planned_dispersion(scenario.load) / arrivals
    if summary.sessions and "turn" in summary.groups:
        # Sessions send more while the server is quick, so a high rate is no sign of a hard point.
        error = min(0, error)
        # A session's requests come together, though only some of them within one point.
        variance += (1 / max(1, summary.sessions.started) - 1 / summary.demanded) / 2
    return error if variance else 0, variance


def _finished_per_s(
    scenario: Scenario, load: float, queued: Overload, part: Part | None
) -> float | None:
    """What an overloaded server sustained, in the unit of the search's load."""
    finished = queued.sustained_per_s
    if scenario.search.over == "scale" and finished:
        finished = load * finished / queued.offered_per_s if queued.offered_per_s else None
    return part.finished_per_s() if part and finished else finished
