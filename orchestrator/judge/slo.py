"""Whether an SLO was met, by all of a run's requests or by one tenant's.

A pass is a promise about more requests than these, so it needs the whole interval for attainment.
A fail is a fact about this run, so it needs only more misses than chance would explain.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from orchestrator.console import percent
from orchestrator.findings import Finding
from orchestrator.judge import intervals
from orchestrator.judge.checks import is_check_broken
from orchestrator.judge.refusals import is_key_refused
from orchestrator.judge.steady import is_overdrawn, is_unsteady
from orchestrator.store.summary import SLO_REASONS, Interval, SloFigures, Summary
from orchestrator.store.verdict import SloVerdict

_FAILURES_ALLOWED = 0.01  # with no SLO
_FEW_IN_ONE_PIECE = 0.1  # a server that streams may still send a short answer whole now and then


def allowed_share(target: float | None) -> float:
    """The share of requests that may miss. `target` is the SLO's attainment, if there is an SLO."""
    return _FAILURES_ALLOWED if target is None else 1 - target


def miss_share(summary: Summary) -> float:
    """The share of requests that the server missed. Misses that our own delay caused are left out.

    With no SLO, a request that was cut off at the end of the run misses only if it was overdue.
    """
    if slo := summary.slo:
        return slo.miss_share
    on_time = summary.answered - summary.answers.bad + summary.requests.unfinished - summary.overdue
    return 1 - on_time / summary.demanded if summary.demanded else 0


def allows(target: float | None, share: float) -> bool:
    return share <= allowed_share(target) + 1e-12


def is_within_allowance(summary: Summary, share: float) -> bool:
    return allows(summary.slo.target if summary.slo else None, share)


def worst_tenant(summary: Summary) -> str | None:
    """Of several, the one whose misses are furthest past its allowance, if any's are."""
    past = {
        name: own.miss_share / max(allowed_share(own.target), 1e-9)
        for name, own in summary.tenants.items()
        if own.judged and not allows(own.target, own.miss_share)
    }
    return max(past, key=past.__getitem__) if past and len(summary.tenants) > 1 else None


def has_too_many_misses(summary: Summary) -> bool:
    return worst_tenant(summary) is not None or not is_within_allowance(
        summary, miss_share(summary)
    )


def with_results(summary: Summary) -> Summary:
    """The run fails if any tenant does, and passes only if all do."""
    if summary.slo is None:
        return summary
    tenants = {name: with_result(own, summary, name) for name, own in summary.tenants.items()}
    slo = with_result(summary.slo, summary)
    if len(tenants) > 1 and slo.result != "fail":
        order = "fail", "inconclusive", "pass"
        worst = min(
            tenants.values(), key=lambda own: (order.index(own.result), own.reason == "too_short")
        )
        # As many of all requests as give each tenant what it needs.
        needs = [
            own.requests_needed / own.judged for own in tenants.values() if own.requests_needed
        ]
        needed = (
            math.ceil(max(needs) * slo.judged) if needs and worst.reason == "too_short" else None
        )
        slo = replace(
            slo, result=worst.result, reason=worst.reason, why=worst.why, requests_needed=needed
        )
    return replace(summary, slo=slo, tenants=tenants)


def with_result(slo: SloFigures, summary: Summary, tenant: str = "") -> SloFigures:
    """It is judged with and without our own delay, and has a result only if the two agree."""
    found = _result(slo, summary, slo.attainment, slo.interval, slo.judged)
    undelayed = (
        slo.attainment_without_our_delay,
        slo.interval_without_our_delay,
        slo.judged_without_our_delay,
    )
    if _result(slo, summary, *undelayed).result != found.result:
        found = SloVerdict("inconclusive", "our_delay")
    ends = summary.prediction and summary.prediction.attainment.get(tenant)
    if ends and ends[0] < slo.target <= ends[1] and found.reason in (None, "too_short"):
        found = SloVerdict("inconclusive", "twin_error")
    needed = math.inf
    if found.reason == "too_short" and slo.attainment and slo.interval:
        needed = intervals.requests_to_settle(
            slo.attainment, slo.judged, slo.interval[0], slo.target
        )
    return replace(
        slo,
        result=found.result,
        reason=found.reason,
        why=found.reason and SLO_REASONS[found.reason],
        requests_needed=math.ceil(needed) if needed < math.inf else None,
    )


def _result(
    slo: SloFigures, summary: Summary, share: float | None, interval: Interval | None, count: int
) -> SloVerdict:
    target, growing = slo.target, summary.overload is not None and summary.overload.queued
    growing &= not slo.is_steady
    if is_key_refused(summary):
        return SloVerdict("inconclusive", "key_refused")
    if share is None or interval is None:
        return SloVerdict("inconclusive", "no_requests")
    if (
        summary.state in ("interrupted", "incomplete", "aborted")
        or summary.stop_reason == "outdone"
    ):
        return SloVerdict("inconclusive", "unfinished_run")
    if is_check_broken(summary.answers) and slo.misses.keys() & {"wrong", "spoiled"}:
        return SloVerdict("inconclusive", "unchecked_answers")
    plainly = intervals.plainly_below(share, slo.sample_worth or count, target)
    if share < target and (growing or target == 1 or plainly):
        return SloVerdict("fail")
    if share - slo.no_schema_share < target <= share or (target == 1 and slo.sample_worth):
        return SloVerdict("inconclusive", "unchecked_answers")
    unseen = slo.one_piece_share or 0
    decides = unseen > 0.5 or (unseen > _FEW_IN_ONE_PIECE and share - unseen < target)
    if slo.limits.keys() & {"tpot_ms", "max_itl_ms"} and decides:
        return SloVerdict("inconclusive", "in_one_piece")
    if growing:
        return SloVerdict("inconclusive", "queue_grew")
    if summary.state != "complete":
        return SloVerdict("inconclusive", "unfinished_run")
    if is_overdrawn(summary):
        return SloVerdict("inconclusive", "rate_limit")
    if is_unsteady(summary) and not slo.is_steady:
        return SloVerdict("inconclusive", "not_steady")
    # A tenant with no limits is promised nothing, so it passes as measured.
    unlimited = share >= target and not (slo.limits or slo.sample_worth)
    if interval[0] >= target or target == 1 or unlimited:
        return SloVerdict("pass")
    return SloVerdict("inconclusive", "too_short")


def slo_findings(summary: Summary) -> Iterator[Finding]:
    def shares(slo: SloFigures) -> str:
        unit = "sessions" if slo.by_session else "requests"
        return f"{percent(slo.attainment)} of {unit} met the SLO, and {percent(slo.target)} must."

    several = summary.tenants if len(summary.tenants) > 1 else {}
    missed = {name: own for name, own in several.items() if own.result == "fail"}
    if summary.slo and summary.slo.result == "fail":
        message = (
            f"The SLO was missed by {' and '.join(map(tenant_name, missed))}."
            if missed
            else shares(summary.slo)
        )
        yield Finding("slo_missed", message, None, "missed", ("slo",))
    for name, slo in missed.items():
        message = f"{tenant_name(name)} missed its SLO: {shares(slo)}"
        yield Finding("tenant_missed_slo", message, None, "missed", ("tenants",))


def tenant_name(name: str) -> str:
    """A run with no mix has two, if it limits both its requests and its sessions."""
    return name or "requests"
