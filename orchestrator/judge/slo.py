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
        return 1 - (slo.attainment_without_our_delay or slo.attainment or 0)
    on_time = summary.answered + summary.requests.unfinished - summary.overdue
    return 1 - on_time / summary.demanded if summary.demanded else 0


def allows(target: float | None, share: float) -> bool:
    return share <= allowed_share(target) + 1e-12


def is_within_allowance(summary: Summary, share: float) -> bool:
    return allows(summary.slo.target if summary.slo else None, share)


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
    if is_key_refused(summary):
        return SloVerdict("inconclusive", "key_refused")
    if share is None or interval is None:
        return SloVerdict("inconclusive", "no_requests")
    if summary.state in ("interrupted", "incomplete", "aborted"):
        return SloVerdict("inconclusive", "unfinished_run")
    if share < target and (growing or target == 1 or intervals.plainly_below(share, count, target)):
        return SloVerdict("fail")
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
    if is_unsteady(summary):
        return SloVerdict("inconclusive", "not_steady")
    if interval[0] >= target or target == 1:
        return SloVerdict("pass")
    return SloVerdict("inconclusive", "too_short")


def slo_findings(summary: Summary) -> Iterator[Finding]:
    def shares(slo: SloFigures) -> str:
        return f"{percent(slo.attainment)} of requests met the SLO, and {percent(slo.target)} must."

    if summary.slo and summary.slo.result == "fail":
        yield Finding("slo_missed", shares(summary.slo), None, "missed", ("slo",))
    for name, slo in summary.tenants.items():
        if slo.result == "fail" and len(summary.tenants) > 1:
            message = f"The dataset {name} missed the SLO: {shares(slo)}"
            yield Finding("tenant_missed_slo", message, figures=("tenants",))
