"""Figures by session, and the server's cache hits beside those that the plan allows."""

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask, distribution
from orchestrator.columns.rows import Rows, only, or_zero
from orchestrator.columns.sections import Values
from orchestrator.console import percent
from orchestrator.findings import Finding
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import Sessions

# A warning needs hits to be this far below the ideal, both as a share and in tokens.
_WORTH_TUNING, _LEAST_TOKENS = 0.15, 10_000


def _planned_tokens(rows: Rows) -> Floats:
    return np.where(
        np.isnan(rows.planned_input_tokens), rows.input_tokens, rows.planned_input_tokens
    )


# The tokens that hit, and all tokens: by the server's counts, and then by the plan's.
CACHE_COUNTS: list[Values] = [
    lambda r: only(r.ok, r.cached_tokens),
    lambda r: only(r.ok, r.input_tokens),
    lambda r: only(r.ok, r.ideal_cached_tokens),
    lambda r: only(r.ok, _planned_tokens(r)),
]


def cache_is_known(run: Analysis) -> tuple[bool, bool]:
    """Whether the server reported its cache hits, and whether the plan knows the ideal ones."""
    told = run.requests.count(lambda r: r.ok & ~np.isnan(r.cached_tokens))
    return told > 0, run.requests.count(lambda r: r.ok & ~np.isnan(r.ideal_cached_tokens)) > 0


def hit_shares(totals: list[float], known: tuple[bool, bool]) -> tuple[float | None, float | None]:
    hits, tokens, ideal, planned = totals
    got = hits / tokens if known[0] and tokens else None
    return got, ideal / planned if known[1] and planned else None


def sessions_of(run: Analysis) -> Sessions | None:
    """None where each request stands alone and shares nothing. Chains have their own figures."""
    requests, known = run.requests, cache_is_known(run)

    def own(rows: Rows) -> Mask:
        return rows.measured & ~rows.in_chain

    finished = requests.count(lambda r: own(r) & r.where("session_status", "finished"))
    failed = requests.count(lambda r: own(r) & r.where("session_status", "failed"))
    if not (known[1] or failed or requests.most(lambda r: r.chat_turn) > 1):
        return None
    took = requests.samples(lambda r: only(own(r), r.session))
    waited = requests.samples(lambda r: only(own(r), r.session_wait))
    started = requests.count(lambda r: own(r) & (r.turn == 1))
    shares = hit_shares(list(map(requests.total, CACHE_COUNTS)), known)
    return Sessions(started, finished, failed, distribution(took), distribution(waited), *shares)


def cache_findings(run: Analysis, sessions: Sessions | None) -> list[Finding]:
    if not sessions or sessions.cache_hit_share is None or sessions.ideal_cache_hit_share is None:
        return []
    got, ideal = sessions.cache_hit_share, sessions.ideal_cache_hit_share
    tokens = run.requests.total(lambda r: or_zero(CACHE_COUNTS[1](r)))
    if ideal - got < _WORTH_TUNING or (ideal - got) * tokens < _LEAST_TOKENS:
        return []
    return [
        Finding(
            "cache_below_ideal",
            f"The server had {percent(round(got, 3))} of the prompt tokens cached, where this plan allows "
            f"{percent(round(ideal, 3))}, so it prefilled "
            f"{(1 - got) / max(1 - ideal, 0.001):.1f} times as many as it had to.",
            "Is its prefix cache large enough, and does a router keep each session on one replica?",
            figures=("sessions",),
        )
    ]
