"""Puts a run's figures and findings together."""

import numpy as np

from orchestrator.findings import Finding
from orchestrator.reducer import slo
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.canaries import canaries_of, canary_findings
from orchestrator.reducer.doubt import figures_and_doubt
from orchestrator.reducer.events import events_of
from orchestrator.reducer.groups import groups_of, streams_of, throughput_of
from orchestrator.reducer.keeping_up import judge_overload, overload_finding
from orchestrator.reducer.server_side import gpu_figures, server_figures
from orchestrator.reducer.sessions import cache_findings, sessions_of
from orchestrator.reducer.validity import CLIENT_LIMITS, judge_validity
from orchestrator.reducer.warnings import empty_answers, warnings
from orchestrator.store.summary import Latencies, Requests, Slow, Summary, Tokens, Validity
from orchestrator.store.upgrade import FORMAT_VERSION


def summarise(run: Analysis) -> Summary:
    manifest, failed = run.manifest, run.digest.failures.total()
    both = [figures_and_doubt(run, metric) for metric in Latencies.__struct_fields__]
    latency, doubts = (Latencies(*each) for each in zip(*both, strict=True))
    overload, growth = judge_overload(run)
    growing = overload is not None and overload.shown_by != "refusals"
    intervals, needed = slo.latency_intervals(run, growing)
    judged, slo_in_doubt = slo.judge_slo(run, growing)
    server, disagreements = server_figures(run)
    throughput, streams, sessions = throughput_of(run), streams_of(run), sessions_of(run)
    findings = [
        *manifest.findings,
        *run.findings,
        *warnings(run, latency, streams, overloaded=overload is not None),
        *disagreements,
        *cache_findings(run, sessions),
        *canary_findings(run, canaries := canaries_of(run)),
        *([overload_finding(run, overload)] if overload else []),
        *judge_validity(run, latency, doubts, slo_in_doubt),
    ]
    counts = [*run.statuses.values(), *run.missing]
    return Summary(
        format_version=FORMAT_VERSION,
        run_id=manifest.run_id,
        state="incomplete" if manifest.state == "running" else manifest.state,
        state_detail=manifest.state_detail,
        stop_reason=manifest.stop_reason,
        simulated=manifest.simulated,
        start_ns=manifest.start_ns,
        labels=run.scenario.output.labels,
        validity=_validity(findings),
        requests=Requests(sum(counts), *counts),
        failure_share=failed / (failed + run.ok) if failed + run.ok else None,
        held_back=run.held_back,
        empty_answers=run.requests.count(lambda r: empty_answers(run, r)),
        retries=int(run.requests.total(lambda r: r.retries[r.measured])),
        refusals=int(run.requests.total(lambda r: r["refusals"][r.measured].clip(0))),
        errors=run.digest.errors(),
        latency_ms=latency,
        doubt_ms=doubts,
        lower_bounds=run.statuses["unfinished"] > 0,
        intervals_ms=intervals,
        requests_needed=needed,
        queue_growth_ms_per_s=growth,
        overload=overload,
        window_s=round(run.window_s[1] - run.window_s[0], 6),
        throughput=throughput,
        tokens=_tokens(run),
        streams=streams,
        slo=judged,
        sessions=sessions,
        canaries=canaries,
        events=events_of(run),
        groups=groups_of(run),
        server=server,
        gpus=gpu_figures(run, throughput),
        slowest=[Slow(s.request_id, s.trace_id, s.e2e_from_due_ms) for s in run.digest.slowest],
    ).concluded(findings)


def _validity(findings: list[Finding]) -> Validity:
    reasons = [finding for finding in findings if finding.severity == "invalid"]
    return Validity(
        valid=not reasons,
        reasons=list(map(str, reasons)),
        warnings=[str(finding) for finding in findings if finding.severity == "warning"],
        client_limited=any(finding.code in CLIENT_LIMITS for finding in reasons),
    )


def _tokens(run: Analysis) -> Tokens:
    """Totals over the successful requests."""

    def total(kind: str) -> int | None:
        column = f"{kind}_tokens"
        known = any((r.ok & ~np.isnan(r[column])).any() for r in run.requests)
        return int(run.requests.total(lambda r: r[column][r.ok])) if known else None

    by_code = run.requests.totals_by(lambda r: r["token_count_source"], lambda r: r.ok)
    names = list(run.requests.labels.codes["token_count_source"])
    sources = {names[code]: int(count) for code, count in by_code.most_common()}
    return Tokens(total("input"), total("output"), total("cached"), total("reasoning"), sources)
