"""Puts a run's measurements and warnings together, has them judged, and adds the diagnosis."""

import numpy as np
from msgspec.structs import replace

from orchestrator.columns.rows import metrics_of
from orchestrator.columns.sections import Values
from orchestrator.judge.keeping_up import overload_of
from orchestrator.judge.verdict import with_verdict
from orchestrator.reducer import slo
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.answers import answers_of
from orchestrator.reducer.canaries import canaries_of
from orchestrator.reducer.chains import WholeSessions, chains_of
from orchestrator.reducer.doubt import figures_and_doubt
from orchestrator.reducer.events import events_of
from orchestrator.reducer.explanation import explanation_of
from orchestrator.reducer.groups import groups_of, streams_of, throughput_of
from orchestrator.reducer.observations import observations_of
from orchestrator.reducer.prediction import Replayed
from orchestrator.reducer.rate_limit import rate_limit_of
from orchestrator.reducer.server_side import gpu_figures, server_figures
from orchestrator.reducer.sessions import cache_findings, sessions_of
from orchestrator.reducer.warnings import warnings
from orchestrator.scenario.tenants import tenants_differ
from orchestrator.store.summary import Latencies, Requests, Slow, Summary, Tokens
from orchestrator.store.upgrade import FORMAT_VERSION


def summarise(run: Analysis) -> Summary:
    manifest, failed = run.manifest, run.digest.failures.total()
    both = [figures_and_doubt(run, metric) for metric in metrics_of(Latencies)]
    latency, doubts = (Latencies(*each) for each in zip(*both, strict=True))
    observed = observations_of(run)
    rate_limit = rate_limit_of(run)
    overload = overload_of(observed.trends, rate_limit)
    growing = overload is not None and overload.queued
    intervals, needed = slo.latency_intervals(run, growing)
    growths = (trend.queue_growth_ms_per_s for trend in observed.trends if manifest.steady)
    by_session = run.scenario.dataset.chains or any(goal.by_session for goal in run.goals)
    whole = WholeSessions(run) if by_session else None
    (attainment, tenants), answers = slo.attainments_of(run, whole, overload), answers_of(run)
    server, disagreements = server_figures(run)
    throughput, streams, sessions = throughput_of(run), streams_of(run), sessions_of(run)
    findings = [
        *manifest.findings,
        *run.findings,
        *warnings(run, latency, streams, answers, overloaded=overload is not None),
        *disagreements,
        *cache_findings(run, sessions),
    ]
    counts = [*run.statuses.values(), *run.missing]
    measured = Summary(
        format_version=FORMAT_VERSION,
        run_id=manifest.run_id,
        state="incomplete" if manifest.state == "running" else manifest.state,
        state_detail=manifest.state_detail,
        stop_reason=manifest.stop_reason,
        simulated=manifest.simulated,
        predicted=manifest.predicted,
        start_ns=manifest.start_ns,
        labels=run.scenario.output.labels,
        requests=Requests(sum(counts), *counts),
        failure_share=failed / (failed + run.ok) if failed + run.ok else None,
        held_back=run.held_back,
        overdue=_overdue(run),
        empty_answers=answers.empty,
        answers=answers,
        retries=int(run.requests.total(lambda r: r.retries[r.measured])),
        refusals=int(run.requests.total(lambda r: r.refusals[r.measured].clip(0))),
        stale_key=run.requests.count(lambda r: r.measured & r.stale_key),
        errors=run.digest.errors(),
        latency_ms=latency,
        doubt_ms=doubts,
        lower_bounds=run.statuses["unfinished"] > 0,
        intervals_ms=intervals,
        requests_needed=needed,
        queue_growth_ms_per_s=next(filter(None, growths), None),
        rate_limit=rate_limit,
        warmup_s=run.window_s[0],
        window_s=round(run.window_s[1] - run.window_s[0], 6),
        throughput=throughput,
        tokens=_tokens(run),
        streams=streams,
        slo=attainment,
        tenants=tenants,
        tenants_differ=tenants_differ(run.scenario),
        chains=chains_of(run, whole),
        sessions=sessions,
        canaries=canaries_of(run),
        events=events_of(run),
        groups=groups_of(run, growing=growing),
        server=server,
        gpus=gpu_figures(run, throughput),
        slowest=[Slow(s.request_id, s.trace_id, s.e2e_from_due_ms) for s in run.digest.slowest],
        findings=findings,
        observed=observed,
    )
    twin = manifest.twin if manifest.twin and run.ok else None
    if twin and manifest.predicted:
        measured = Replayed(run, twin, measured).with_intervals(measured)
    summary = with_verdict(measured)
    run.explanation = explanation_of(run, summary)
    summary = replace(summary, diagnosis=(diagnosis := run.explanation.diagnosis))
    if twin and (diagnosis.causes or not manifest.predicted):
        return Replayed(run, twin, summary).with_gains(summary, diagnosis)
    return summary


def _overdue(run: Analysis) -> int:
    if not run.statuses["unfinished"]:
        return 0
    longest_ms = run.requests.most(lambda r: r.waited[r.ok])
    return run.requests.count(
        lambda r: r.measured & r.where("status", "unfinished") & (r.waited > longest_ms)
    )


def _tokens(run: Analysis) -> Tokens:
    """Totals over the successful requests."""

    def total(column: Values) -> int | None:
        known = run.requests.count(lambda r: r.ok & ~np.isnan(column(r)))
        return int(run.requests.total(lambda r: column(r)[r.ok])) if known else None

    by_code = run.requests.totals_by(lambda r: r.token_count_source, lambda r: r.ok)
    names = list(run.requests.labels.codes["token_count_source"])
    sources = {names[code]: int(count) for code, count in by_code.most_common()}
    without_answer = int(run.requests.total(lambda r: r.output_tokens[r.ok & ~r.answered]))
    totals = (
        total(lambda r: r.input_tokens),
        total(lambda r: r.output_tokens),
        total(lambda r: r.cached_tokens),
        total(lambda r: r.reasoning_tokens),
    )
    return Tokens(*totals, sources, without_answer)
