"""Hands a judged run to the diagnosis: as a whole, and each tenant that has misses of its own."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from msgspec import structs

from orchestrator.columns.goodness import Latency, judged, worst_ratio_to_limit
from orchestrator.columns.percentiles import Mask
from orchestrator.columns.rows import Rows
from orchestrator.diagnosis.diagnose import Explanation, Question, diagnose
from orchestrator.diagnosis.excerpt import Server
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.excerpts import excerpts_of
from orchestrator.reducer.slo import without_our_delay
from orchestrator.scenario.tenants import sessions_name, shares_a_server, targets_of
from orchestrator.store.diagnosis import Cause, Code, Diagnosis
from orchestrator.store.summary import SloFigures, Summary

_MOST_TENANTS = 8  # that are explained apart, since each takes as long as the whole


def explanation_of(run: Analysis, summary: Summary) -> Explanation:
    if not len(run.requests):
        return Explanation(Diagnosis(), [], list)
    # Each tenant is explained with the same server, and the same delays of ours.
    undelayed = cache(partial(without_our_delay, run))
    explained = partial(_explained, run, summary, _server_of(run, summary), undelayed)
    groups = summary.groups.get("dataset", {})
    names = sorted(
        groups,
        key=lambda name: (
            not _needs_a_cause(summary, name),
            not groups[name].latency_ms.ttft.count,
        ),
    )
    if len(names) < 2:
        return explained("")
    wanting = [name for name in names if _needs_a_cause(summary, name)][:_MOST_TENANTS]
    if summary.slo is None:  # any of them may have slow requests
        wanting = names[:_MOST_TENANTS] * summary.tenants_differ
    # The times of one that is not streamed show no cause, so it is explained only if it missed.
    streamed = [name for name in wanting if groups[name].latency_ms.ttft.count]
    wanting = [
        name
        for name in wanting
        if name in streamed or not streamed or groups[name].failed or _missed_a_limit(summary, name)
    ]
    each = {name: explained(name) for name in wanting}
    tenants = {name: own.diagnosis.causes for name, own in each.items() if own.diagnosis.causes}
    whole = (
        _joined(list(each.values()) or [explained(names[0])])
        if summary.tenants_differ
        else explained("")
    )
    return replace(whole, diagnosis=structs.replace(whole.diagnosis, tenants=tenants))


def _is_missed(slo: SloFigures | None) -> bool:
    return slo is not None and slo.attainment is not None and slo.attainment < slo.target


def _needs_a_cause(summary: Summary, name: str) -> bool:
    own = summary.tenants.get(name)
    queued = summary.verdict.overloaded and not (own and own.is_steady)
    return queued or _missed_a_limit(summary, name)


def _missed_a_limit(summary: Summary, name: str) -> bool:
    return _is_missed(summary.tenants.get(name)) or _makes_sessions_late(summary, name)


def _makes_sessions_late(summary: Summary, name: str) -> bool:
    own = summary.tenants.get(sessions_name(name))
    return _is_missed(own) or _left_for_step_ms(summary, name) is not None


def _left_for_step_ms(summary: Summary, name: str) -> float | None:
    """Its part of the chain's limit, if it is the step that takes most of a late chain's time."""
    for chain_name, chain in summary.chains.items():
        slo, shares = (
            summary.tenants.get(chain_name),
            {step: figures.share_of_late or 0 for step, figures in chain.steps.items()},
        )
        if slo and _is_missed(slo) and 0 < shares.get(name, 0) == max(shares.values()):
            others = (
                each.duration_ms.mean or 0 for step, each in chain.steps.items() if step != name
            )
            limit_ms = slo.limits["session_ms"]
            return round(max(limit_ms - sum(others), limit_ms * shares[name]), 1)
    return None


def _joined(each: list[Explanation]) -> Explanation:
    """The figures of the tenant with most to explain, and the causes of all."""
    each = sorted(each, key=lambda own: (-own.diagnosis.requests, not own.spent))
    total, counts, causes = (
        sum(own.diagnosis.requests for own in each),
        Counter[Code](),
        dict[Code, Cause](),
    )
    for diagnosis in (own.diagnosis for own in each):
        for cause in diagnosis.causes:
            counts[cause.code] += round(cause.share * diagnosis.requests)
            causes.setdefault(cause.code, cause)
    joined = [
        structs.replace(causes[code], share=round(n / max(1, total), 3))
        for code, n in counts.most_common()
    ]
    return replace(
        each[0], diagnosis=structs.replace(each[0].diagnosis, causes=joined, requests=total)
    )


def _explained(
    run: Analysis, summary: Summary, server: Server, undelayed: Callable[[], Latency], tenant: str
) -> Explanation:
    """All requests, if `tenant` is empty."""
    slo = summary.tenants.get(tenant) if tenant else summary.slo
    limits = slo.limits if slo else {}
    judged_ones = [slo] if tenant else [slo, *summary.tenants.values()]
    missed = any(_is_missed(each) for each in judged_ones if each and not each.by_session)
    if not missed and (left_ms := _left_for_step_ms(summary, tenant)):
        missed, limits = True, {"e2e_ms": left_ms}
    overloaded = summary.verdict.overloaded and not (slo and slo.is_steady)
    slow = slo is None or overloaded or _makes_sessions_late(summary, tenant)
    question = Question(
        "misses" if missed else "slow_requests" if slow else None,
        limits,
        undelayed() if missed else Rows.or_waited,
        overloaded,
    )
    slow_ms = summary.latency_ms.ttft_from_due.p99 or 0

    def wanted(rows: Rows) -> Mask:
        own = rows.measured & rows.of_tenant(tenant)
        if missed:
            return np.asarray(own & judged(rows) & (worst_ratio_to_limit(rows, limits) > 1))
        if question.about is None:
            return own
        return np.asarray(own & (rows.failed | rows.bad | (rows.ttft_from_due >= slow_ms)))

    excerpts = excerpts_of(run, wanted, summary.streams.open.max, tenant)
    return diagnose(excerpts, server, question, run.requests.count(lambda r: r.of_tenant(tenant)))


def _server_of(run: Analysis, summary: Summary) -> Server:
    manifest = run.manifest
    engine = "simulator" if manifest.simulated else manifest.engine or run.scenario.serve.engine
    twin = manifest.twin if manifest.predicted else None
    limit = twin.model.settings(run.scenario.twin).max_batch if twin else None
    server = Server(engine, summary.server, summary.errors, run.asked, summary.streams, limit)
    first, *others = targets_of(run.scenario).values()
    if not all(shares_a_server(first, each) and first.urls == each.urls for each in others):
        server = replace(server, metrics=None)  # they may be of another tenant's server
    if any(
        (each.api, each.stream, each.urls) != (first.api, first.stream, first.urls)
        for each in others
    ):
        server = replace(server, streams=None)
    return server
