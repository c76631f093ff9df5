"""`with_verdict`: the one function that decides what a run shows.

It works in two steps. The checks hold the summary's measurements against thresholds, which gives
the SLO's results, the overload and the findings. The verdict then follows from their codes. A summary
with no `observed` cannot be checked again, so it keeps the results that it has.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, cast

from msgspec.structs import replace

from orchestrator.findings import Finding, exit_code_of
from orchestrator.judge.answers import canary_findings
from orchestrator.judge.checks import check_findings, is_check_broken, is_mostly_unseen
from orchestrator.judge.keeping_up import (
    drift_findings,
    overload_findings,
    overload_of,
    server_result,
)
from orchestrator.judge.refusals import are_mostly_rejections, refusal_findings
from orchestrator.judge.slo import (
    has_too_many_misses,
    is_within_allowance,
    slo_findings,
    with_results,
    worst_tenant,
)
from orchestrator.judge.steady import is_overdrawn, is_unsteady, steady_findings
from orchestrator.judge.validity import validity_findings
from orchestrator.store.summary import SloFigures, Summary, Validity
from orchestrator.store.verdict import (
    CLIENT_LIMITS,
    AnswersResult,
    Ending,
    Limit,
    LoadResult,
    Recovery,
    SloVerdict,
    Verdict,
)
from workers.model.said import BAD_OUTCOMES

_OUR_DELAY = ("client_saturated", "client_starved", "figures_in_doubt")
# The codes of the findings that the checks give. Checking a summary again replaces these.
_CHECKED = {*_OUR_DELAY, "client_errors", "client_lost", "incomplete", "driver_too_slow"}
_CHECKED |= {"answers_crossed", "answers_wrong", "canaries_unjudged", "slo_missed"}
_CHECKED |= {"rate_limit_falling", "rate_not_reached", "still_filling", "cold_start"}
_CHECKED |= {"tenant_missed_slo", "overloaded", "refusals_within_slo", "latency_drifted"}
_CHECKED |= {"target_died", "nothing_succeeded", "interrupted", "key_refused", "rejected_requests"}
_CHECKED |= {"answers_bad", "answers_sampled", "answers_cut_off", "schema_unusable", "check_broken"}
_CHECKED |= {"key_renewed_late"}


def with_verdict(summary: Summary) -> Summary:
    """The summary with its verdict, and with the fields that give the verdict in words."""
    summary = _checked(summary)
    slo, findings = summary.slo, summary.findings
    verdict = Verdict(
        exit_code=exit_code_of(findings),
        ending=_ending(summary),
        valid=not any(finding.severity == "invalid" for finding in findings),
        usable=_usable(summary),
        in_doubt=tuple(path for finding in summary.found(*_OUR_DELAY) for path in finding.figures),
        slo=SloVerdict(slo.result, slo.reason) if slo else None,
        tenants={name: SloVerdict(own.result, own.reason) for name, own in summary.tenants.items()},
        answers=_answers(summary),
        server=server_result(summary),
        recovery=_recovery(summary),
    )
    load, limited_by = _load(summary, verdict)
    tenant = worst_tenant(summary) if load == "missed" else None
    verdict = replace(verdict, load=load, limited_by=limited_by, limited_tenant=tenant)
    return replace(summary, verdict=verdict)


def _checked(summary: Summary) -> Summary:
    if (seen := summary.observed) is None:
        return summary
    summary = replace(summary, overload=overload_of(seen.trends, summary.rate_limit))
    summary = with_results(summary)
    findings = [
        *(finding for finding in summary.findings if finding.code not in _CHECKED),
        *canary_findings(summary.canaries, seen.idle_canaries),
        *check_findings(summary.answers),
        *overload_findings(summary, seen),
        *drift_findings(seen.trends),
        *steady_findings(summary),
        *validity_findings(summary, seen),
        *slo_findings(summary),
        *refusal_findings(summary),
        *_ending_findings(summary),
    ]
    reasons = [finding for finding in findings if finding.severity == "invalid"]
    validity = Validity(
        valid=not reasons,
        reasons=list(map(str, reasons)),
        warnings=[str(finding) for finding in findings if finding.severity == "warning"],
        client_limited=any(finding.code in CLIENT_LIMITS for finding in reasons),
    )
    return replace(summary, findings=findings, validity=validity)


def _ending_findings(summary: Summary) -> Iterator[Finding]:
    requests = summary.requests
    if summary.state == "target_died":
        yield Finding("target_died", summary.state_detail or "", None, "failed")
    not_the_servers = requests.cancelled + requests.client_error + requests.lost
    ended = requests.planned - requests.unsent - not_the_servers
    # If the warm-up's requests hold every slot, a run can complete without sending one of its own.
    if not summary.answered and (ended or (summary.state == "complete" and not not_the_servers)):
        why = ": every answer was empty or filtered" if requests.ok else ""
        yield Finding("nothing_succeeded", f"No request succeeded{why}.", None, "failed")
    if summary.state == "interrupted":
        yield Finding("interrupted", "The run was interrupted.", None, "interrupted")


def _ending(summary: Summary) -> Ending:
    if summary.state == "cut_short":
        return summary.stop_reason or "clearly_failed"
    return summary.state


def _fault_of_ours(summary: Summary, *paths: str) -> bool:
    """Whether any of these figures is invalid. Our delay affects only the figures that it names."""
    return any(
        finding.code not in _OUR_DELAY or set(paths) & set(finding.figures)
        for finding in summary.findings
        if finding.severity == "invalid"
    )


def _usable(summary: Summary) -> Literal["all", "some", "none"]:
    """If the server got another load than was asked for, no figure describes the load asked for."""
    failed = any(finding.severity == "failed" for finding in summary.findings)
    if failed or _fault_of_ours(summary, "throughput"):
        return "none"
    return "some" if summary.found(*_OUR_DELAY) else "all"


def _answers(summary: Summary) -> AnswersResult:
    if summary.found("answers_wrong", "answers_crossed"):
        return "wrong"
    if summary.found("answers_bad"):
        return "bad"
    if summary.canaries is None and not summary.answers.checked:
        return "unchecked"
    unseen = is_check_broken(summary.answers) or is_mostly_unseen(summary.answers)
    return "unjudged" if unseen or summary.found("canaries_unjudged") else "right"


def _recovery(summary: Summary) -> Recovery | None:
    if not (events := summary.events):
        return None
    if any(event.recovered_after_s is None for event in events):
        return "not_recovered"
    return "recovered" if any(event.failed or event.missed for event in events) else "unharmed"


def _load(summary: Summary, verdict: Verdict) -> tuple[LoadResult, Limit]:
    """Whether the server met this load, and what limited it. The first case that applies decides.

    A load is met as measured, without a confidence interval: a search pools its points for that.
    """
    if summary.found("key_refused"):
        return "unknown", "key_refused"
    if verdict.ending == "target_died":
        return "missed", "target_died"
    if verdict.answers == "wrong":  # no delay of ours can cause that
        return "missed", "wrong_answers"
    if verdict.ending in ("interrupted", "out_of_time", "outdone"):
        return "unknown", "ended_early"
    if _fault_of_ours(summary, "throughput", "slo"):
        if not summary.validity.client_limited:
            return "unknown", "invalid"
        causes = [finding.code for finding in summary.found(*CLIENT_LIMITS)]
        return "unknown", cast(Limit, causes[0] if causes else "client_saturated")
    gave_up = verdict.ending == "clearly_failed"
    blocked = summary.found("nothing_succeeded") and summary.streams.open.max
    if not (summary.demanded or gave_up or blocked):
        return "unknown", "no_requests"
    too_many = has_too_many_misses(summary)
    if too_many or gave_up or verdict.overloaded or not summary.answered:
        return "missed", _why_missed(summary, verdict, too_many_misses=too_many)
    if is_overdrawn(summary):
        return "missed", "rate_limit"
    if is_unsteady(summary):
        return "unknown", "not_steady"
    at_cap = summary.streams.open.max >= (summary.streams.asked or float("inf"))
    return "met", "concurrency" if at_cap else "offered_load"


def _why_missed(summary: Summary, verdict: Verdict, *, too_many_misses: bool) -> Limit:
    """Requests with no answer come first, then latency limits, and then a queue on its own."""
    failure: Limit = "rejected_requests" if are_mostly_rejections(summary) else "errors"
    if (tenant := worst_tenant(summary)) is not None:
        return _why_tenant_missed(summary, summary.tenants[tenant], failure)
    unanswered: dict[Limit, int] = {
        failure: summary.requests.failed - summary.stale_key,
        "bad_answers": summary.answers.bad,
        "empty_answers": summary.answers.empty or 0,
        "filtered_answers": summary.answers.filtered or 0,
    }
    requests, count = summary.requests, sum(unanswered.values())
    commonest = max(unanswered, key=unanswered.__getitem__)
    if not is_within_allowance(summary, count / max(1, requests.failed + requests.ok)):
        return commonest
    slo = summary.slo
    if slo and too_many_misses and (late := [name for name in slo.limits if name in slo.misses]):
        return cast(Limit, max(late, key=slo.misses.__getitem__))
    if too_many_misses and count > requests.unfinished + summary.held_back:
        return commonest
    return "errors" if verdict.server == "refused" else "throughput"


def _why_tenant_missed(summary: Summary, slo: SloFigures, failure: Limit) -> Limit:
    """By its commonest kind of miss."""
    kinds: dict[str, Limit] = {
        "failed": failure,
        "empty": "empty_answers",
        "filtered": "filtered_answers",
    }
    kinds |= dict.fromkeys((*BAD_OUTCOMES, "presumed_bad"), "bad_answers")
    kinds["spoiled"] = "bad_answers" if summary.answers.bad > summary.requests.failed else failure
    counts = Counter[Limit]()
    for kind, count in slo.misses.items():
        counts[cast(Limit, kind) if kind in slo.limits else kinds.get(kind, "throughput")] += count
    return counts.most_common(1)[0][0]
