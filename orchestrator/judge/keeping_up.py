"""Whether the server kept up with a finished run, given how its queue and refusals went."""

from collections.abc import Iterator, Sequence
from typing import Literal

from orchestrator.console import number, percent
from orchestrator.findings import Finding
from orchestrator.judge import remedies
from orchestrator.judge.slo import has_too_many_misses
from orchestrator.store.summary import (
    METRIC_NAMES,
    Observations,
    Overload,
    RateLimit,
    Summary,
    Trend,
)
from orchestrator.store.verdict import ServerResult


def overload_of(trends: Sequence[Trend], limit: RateLimit | None = None) -> Overload | None:
    """The first stage whose queue grew, or else the first that kept refusing requests."""
    grew = [trend for trend in trends if trend.queue_growth_ms_per_s]
    for trend in grew or [trend for trend in trends if trend.keeps_refusing]:
        queue: Literal["cap", "queue"] = "cap" if trend.waited_for_cap else "queue"
        sustained = trend.sustained_per_s
        if limit and sustained and not grew:  # what finished includes any burst allowance
            sustained = min(sustained, limit.requests_per_s)
        return Overload(queue if grew else "refusals", trend.offered_per_s, sustained, trend.stage)
    return None


def server_result(summary: Summary) -> ServerResult:
    """A server may refuse as many requests as the SLO allows to miss. A growing queue never lasts."""
    if summary.overload is None:
        return "kept_up"
    if summary.overload.queued:
        return "queue_grew"
    allowed = summary.slo and not has_too_many_misses(summary)
    return "refused_within_slo" if allowed else "refused"


def drift_findings(trends: Sequence[Trend]) -> Iterator[Finding]:
    for drift, stage in ((trend.drift, trend.stage) for trend in trends if trend.drift):
        span = f"stage {stage}" if stage else "the run"
        yield Finding(
            "latency_drifted",
            f"Latency drifted: {METRIC_NAMES[drift.metric]} p{drift.percent} rose from "
            f"{number(drift.first_ms)} to {number(drift.last_ms)} ms during {span}, with no sign of "
            "a queue. It was still rising at the end, so a longer run may show worse latencies.",
            figures=("latency_ms",),
        )


def overload_findings(summary: Summary, seen: Observations) -> Iterator[Finding]:
    if (found := summary.overload) is None:
        return
    where = f" in stage {found.stage}" if found.stage else ""
    offered, rate = number(found.offered_per_s), found.sustained_per_s
    did = f"finishes about {number(rate)} requests/s of the {offered} offered"
    if rate is None:
        did = f"finished no request in {seen.length_s:,.0f} s, of the {offered} offered a second"
    if server_result(summary) == "refused_within_slo":
        message = (
            f"The server kept refusing requests{where}, or let them time out: it {did}. "
            f"In all {percent(summary.failure_share)} failed, which the SLO allows."
        )
        yield Finding("refusals_within_slo", message, figures=("overload",))
        return
    asked = seen.asked
    remedy = f"Try {remedies.one_at_a_time(asked)}, or shorter prompts and answers, to see what it can do."
    if rate:
        search = "" if asked.trace_speedup else ", or let `tokenstorm search` find the limit"
        if asked.trace_scale:
            search = ", or let `tokenstorm search` find the limit with search.over=scale"
        search += " with load.stages=null" * bool(asked.stages_s)
        remedy = f"Try {remedies.lower_load(asked, rate, found.offered_per_s)}{search}."
    ending = ". The queue was still growing, so a longer run would show worse latencies."
    if found.shown_by == "refusals":
        ending = ", and refuses the rest or lets them time out."
    elif found.shown_by == "cap":
        remedy = f"Raise the cap, or lower the rate. {remedy}"
    within = "within the cap (load.concurrency), " if found.shown_by == "cap" else ""
    message = f"Overloaded{where}: {within}the server {did}{ending}"
    yield Finding("overloaded", message, remedy, figures=("overload", "latency_ms"))
