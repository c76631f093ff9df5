"""Whether a run shows a load that could be kept up, or only its first moments."""

import math
from collections.abc import Iterator

from orchestrator.console import number, percent
from orchestrator.findings import Finding
from orchestrator.store.summary import Steadiness, Summary

_LEAST_FILLED, _SHORT_S = 0.85, 2  # answers that are shorter fill a server at once
_LEAST_SENT, _LEAST_SESSIONS = 0.9, 0.85
_LEAST_OVERDRAFT, _COLD = 1.01, 1.8


def is_overdrawn(summary: Summary) -> bool:
    """Whether the rate limit's headers show that too many requests would soon be refused."""
    limit, may_miss = summary.rate_limit, 1 - summary.slo.target if summary.slo else 0
    shown = limit is not None and limit.shown_by != "refusals"
    return bool(limit and shown and limit.demand * (1 - may_miss) > _LEAST_OVERDRAFT)


def is_unsteady(summary: Summary) -> bool:
    seen = summary.observed and summary.observed.steadiness
    return bool(seen and (_fell_short(summary, seen) or _was_filling(seen)))


def _was_filling(seen: Steadiness) -> bool:
    return seen.filled_share < _LEAST_FILLED and seen.answer_s > _SHORT_S


def _fell_short(summary: Summary, seen: Steadiness) -> bool:
    """Sessions pace themselves. Chance moves their rate too, so there must also be a cause."""
    sent = (summary.throughput.offered_per_s or 0) / (seen.asked_per_s or math.nan)
    ended = (
        summary.sessions and summary.sessions.failed > (1 - _LEAST_SENT) * summary.sessions.started
    )
    return sent < _LEAST_SENT and (seen.sessions_share < _LEAST_SESSIONS or bool(ended))


def steady_findings(summary: Summary) -> Iterator[Finding]:
    if is_overdrawn(summary) and (limit := summary.rate_limit):
        yield Finding(
            "rate_limit_falling",
            f"The run lived on a burst allowance: by its headers, the server's limit on "
            f"{limit.shown_by} refills at about {number(limit.requests_per_s)} of these requests/s, "
            f"and {number(limit.demand * limit.requests_per_s)} were let through.",
            "Use a lower load, or let `tokenstorm search` find the limit.",
            figures=("rate_limit", "throughput", "slo"),
        )
    seen = summary.observed and summary.observed.steadiness
    if seen and seen.speedup > _COLD:
        yield Finding(
            "cold_start",
            f"Tokens came {number(seen.speedup)} times as fast at the end of the window as at its "
            "start, so the figures are partly those of a server that was still warming up.",
            f"Use load.warmup={math.ceil(summary.warmup_s + summary.window_s)}.",
            figures=("latency_ms", "throughput", "slo"),
        )
    elif seen and seen.cold_s:
        yield Finding(
            "cold_start",
            f"For the first {number(seen.cold_s)} s, every first token took over twice as long as "
            "nearly all later ones, so the figures are partly those of a server that was still "
            "warming up.",
            f"Use load.warmup={math.ceil(1.2 * seen.cold_s)}.",
            figures=("latency_ms", "slo"),
        )
    if not seen or summary.overload or summary.state != "complete":
        return
    remedy = f"Use load.answer_time={seen.answer_s:.3g}"
    if _fell_short(summary, seen):
        slow = seen.sessions_share < _LEAST_SESSIONS
        cause = "failed turns ended their sessions"
        if slow:
            cause = f"answers took {number(seen.answer_s)} s, which held their sessions back"
        yield Finding(
            "rate_not_reached",
            f"The figures are those of {number(summary.throughput.offered_per_s)} requests/s, not "
            f"the {number(seen.asked_per_s)} asked for: {cause}.",
            f"{remedy}. If they then take longer still, the server cannot keep up."
            if slow
            else None,
            figures=("throughput", "slo"),
        )
    elif _was_filling(seen):
        yield Finding(
            "still_filling",
            f"Answers took {number(seen.answer_s)} s, so the server held only about "
            f"{percent(round(seen.filled_share, 2))} of the requests that this load keeps open.",
            f"{remedy} load.warmup={math.ceil(min(4 * seen.answer_s, 1.2 * seen.longest_s))}.",
            figures=("latency_ms", "throughput", "slo"),
        )
