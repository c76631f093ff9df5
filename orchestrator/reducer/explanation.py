"""Hands a judged run to the diagnosis."""

import numpy as np

from orchestrator.columns.goodness import judged, worst_ratio_to_limit
from orchestrator.columns.percentiles import Mask
from orchestrator.columns.rows import Rows
from orchestrator.diagnosis.diagnose import Explanation, Question, diagnose
from orchestrator.diagnosis.excerpt import Server
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.excerpts import excerpts_of
from orchestrator.reducer.slo import without_our_delay
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.summary import Summary


def explanation_of(run: Analysis, summary: Summary) -> Explanation:
    if not len(run.requests):
        return Explanation(Diagnosis(), [], list)
    manifest, slo, verdict = run.manifest, summary.slo, summary.verdict
    limits = slo.limits if slo else {}
    shares = [
        each.attainment
        for each in (slo, *summary.tenants.values())
        if each and each.attainment is not None
    ]
    missed = slo is not None and min(shares, default=1) < slo.target
    question = Question(
        "misses" if missed else "slow_requests" if slo is None or verdict.overloaded else None,
        limits,
        without_our_delay(run) if missed else Rows.or_waited,
        verdict.overloaded,
    )
    slow_ms = summary.latency_ms.ttft_from_due.p99 or 0

    def wanted(rows: Rows) -> Mask:
        if missed:
            return np.asarray(judged(rows) & (worst_ratio_to_limit(rows, limits) > 1))
        if question.about is None:
            return rows.measured
        return np.asarray(rows.measured & (rows.failed | (rows.ttft_from_due >= slow_ms)))

    engine = "simulator" if manifest.simulated else manifest.engine or run.scenario.serve.engine
    twin = manifest.twin if manifest.predicted else None
    limit = twin.model.settings(run.scenario.twin).max_batch if twin else None
    server = Server(engine, summary.server, summary.errors, run.asked, summary.streams, limit)
    excerpts = excerpts_of(run, wanted, summary.streams.open.max)
    return diagnose(excerpts, server, question, len(run.requests))
