"""Measures what a server's rate limit lets through in the long run, whatever it has saved up.

A limit is a bucket that refills at a steady rate. Between two refusals it stays about empty, so
what got through is what it gained. Its headers show the same before any refusal: it gained what we
used, less the fall in what is left.
"""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import RateLimit

_REFUSALS = (429, 503, 529)
_FEWEST = 10  # requests that got through
_LEAST_REFUSED_SHARE = 0.15  # with fewer, a small bucket may have been full in between
_NO_REFILL, _USUAL_WINDOW_S = 0.1, 60


def rate_limit_of(run: Analysis) -> RateLimit | None:
    by_headers = [_by_headers(run, "requests"), _by_headers(run, "tokens")]
    found = min(filter(None, by_headers), key=lambda each: each.requests_per_s, default=None)
    return found or _by_refusals(run)


def _refused(rows: Rows) -> Mask:
    return np.isin(rows.http_status, _REFUSALS)


def _tokens(rows: Rows) -> Floats:
    """A request that we hung up on was charged for all that it asked."""
    inputs = np.fmax(rows.input_tokens, rows.planned_input_tokens)
    outputs = np.where(rows.answered, rows.output_tokens, rows.planned_output_tokens)
    return or_zero(inputs) + or_zero(outputs)


def _taken(since_s: float, until_s: float) -> Callable[[Rows], Mask]:
    return lambda r: (r.sent_s > since_s) & (r.sent_s <= until_s) & ~_refused(r)


def _by_refusals(run: Analysis) -> RateLimit | None:
    rows = run.requests
    since_s, until_s = (at(lambda r: r.sent_s[_refused(r)]) for at in (rows.least, rows.most))
    count, refused = rows.count(taken := _taken(since_s, until_s)), rows.count(_refused)
    if count < _FEWEST or (share := refused / (count + refused)) < _LEAST_REFUSED_SHARE:
        return None
    tokens, span_s = rows.total(lambda r: _tokens(r)[taken(r)]), until_s - since_s
    return RateLimit("refusals", count / span_s, tokens / span_s, count, 1 / (1 - share))


def _by_headers(run: Analysis, unit: Literal["requests", "tokens"]) -> RateLimit | None:
    """None unless what is left fell, by more than chance, through most of the run."""

    def left(rows: Rows) -> Floats:
        return rows.requests_left if unit == "requests" else rows.tokens_left

    def cost(rows: Rows) -> Floats:
        return np.ones(len(rows.warmup)) if unit == "requests" else _tokens(rows)

    rows = run.requests
    if not (top := rows.most(left)):
        return None
    since_s = rows.most(lambda r: r.sent_s[left(r) == top])
    until_s = rows.most(lambda r: r.sent_s[left(r) >= 0])
    count = rows.count(taken := _taken(since_s, until_s))
    fall = top - rows.least(lambda r: left(r)[r.sent_s == until_s])
    chance = math.sqrt(rows.total(lambda r: cost(r)[taken(r)] ** 2))
    if count < _FEWEST or since_s > until_s / 2 or fall <= chance:
        return None
    used, span_s = rows.total(lambda r: cost(r)[taken(r)]), until_s - since_s
    if (gained := used - fall) < _NO_REFILL * used:  # it is refilled all at once, not bit by bit
        gained = top * span_s / _USUAL_WINDOW_S
    tokens, kept = rows.total(lambda r: _tokens(r)[taken(r)]), gained / used
    return RateLimit(unit, kept * count / span_s, kept * tokens / span_s, count, 1 / kept)
