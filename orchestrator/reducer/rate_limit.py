"""Measures what a server's rate limit lets through in the long run, whatever it has saved up.

A limit is a bucket that refills at a steady rate. Between two refusals it stays about empty, so
what got through is what it gained. Its headers show the same before any refusal: it gained what we
used, less the fall in what is left. Other limits count by the minute, and give nothing back until
it is over. Their gains are uneven, so we go by the limit's own header, or by whole minutes of refusals.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Literal

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import Rows, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import MINUTE_S, RateLimit

_REFUSALS = (429, 503, 529)
_FEWEST = 10  # requests that got through
_LEAST_REFUSED_SHARE = 0.15  # with fewer, a small bucket may have been full in between
_NO_REFILL, _SLOWED, _PARTS = 0.1, 1.5, 5
_MISCOUNT = 0.3  # of a request's tokens, since a limiter only estimates them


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


def _refusing_s(run: Analysis) -> tuple[float, float]:
    """From the first refusal to the last."""
    rows = run.requests
    return rows.least(lambda r: r.sent_s[_refused(r)]), rows.most(lambda r: r.sent_s[_refused(r)])


def is_throttled(run: Analysis) -> bool:
    """Whether it refused requests that it had shown it could serve. A full server does not."""
    rows, (since_s, until_s) = run.requests, _refusing_s(run)
    if until_s <= since_s or rows.count(_refused) < _FEWEST:
        return False
    taken = rows.count(_taken(since_s, until_s))
    before = rows.count(lambda r: r.answered & (r.end_s > 0) & (r.end_s <= since_s))
    during = rows.count(lambda r: r.answered & (r.end_s > since_s) & (r.end_s <= until_s))
    slowed = before >= _FEWEST and before * (until_s - since_s) > _SLOWED * taken * since_s
    return slowed or during >= max(_FEWEST, 2 * taken)


def _by_refusals(run: Analysis) -> RateLimit | None:
    rows, (since_s, until_s) = run.requests, _refusing_s(run)
    count, refused = rows.count(_taken(since_s, until_s)), rows.count(_refused)
    if count < _FEWEST or (share := refused / (count + refused)) < _LEAST_REFUSED_SHARE:
        return None
    if not _refills_evenly(run, since_s, until_s):
        if minutes := (until_s - since_s) // MINUTE_S:
            since_s = until_s - minutes * MINUTE_S
        elif is_throttled(run):
            return None
    count, span_s = rows.count(taken := _taken(since_s, until_s)), until_s - since_s
    tokens = rows.total(lambda r: _tokens(r)[taken(r)])
    return RateLimit("refusals", count / span_s, tokens / span_s, count, 1 / (1 - share))


def _refills_evenly(run: Analysis, since_s: float, until_s: float) -> bool:
    """In requests or in tokens. At a refusal a bucket holds less than one request's worth."""
    rows = run.requests

    def refusal_by(at_s: float) -> float:
        return rows.most(lambda r: r.sent_s[_refused(r) & (r.sent_s <= at_s)], since_s)

    def taken_in(span: tuple[float, float]) -> tuple[float, float]:
        taken = _taken(*span)
        return rows.count(taken), rows.total(lambda r: _tokens(r)[taken(r)])

    edges_s = list(map(refusal_by, np.linspace(since_s, until_s, _PARTS + 1)))
    gains, spans_s = np.array(list(map(taken_in, pairwise(edges_s)))), np.diff(edges_s)
    strays = abs(gains - np.outer(spans_s / spans_s.sum(), gains.sum(axis=0))).max(axis=0)
    even = strays < 1.5 * np.array([1, rows.most(_tokens)])
    return bool(even.any() and spans_s.max() < spans_s.sum() / 2)


def _by_headers(run: Analysis, unit: Literal["requests", "tokens"]) -> RateLimit | None:
    """None unless what is left fell, by more than chance, through most of the run."""

    def left(rows: Rows) -> Floats:
        return rows.requests_left if unit == "requests" else rows.tokens_left

    def cost(rows: Rows) -> Floats:
        return np.ones(len(rows.warmup)) if unit == "requests" else _tokens(rows)

    def shown_at(at_s: float) -> tuple[float, float]:
        """The time of the last header until then, and what it showed."""
        sent_s = rows.most(lambda r: r.sent_s[(left(r) >= 0) & (r.sent_s <= at_s)], -math.inf)
        return sent_s, rows.least(lambda r: left(r)[r.sent_s == sent_s])

    def used(since_s: float, until_s: float, power: int = 1) -> float:
        return rows.total(lambda r: cost(r)[_taken(since_s, until_s)(r)] ** power)

    rows = run.requests
    if not rows.most(left):
        return None
    # A full bucket gains nothing, so we start where it was last as full as it ever was.
    top = rows.most(lambda r: left(r) + (1 - _MISCOUNT) * cost(r))
    since_s = rows.most(lambda r: r.sent_s[left(r) + (1 + _MISCOUNT) * cost(r) >= top], -math.inf)
    until_s = shown_at(math.inf)[0]
    count, span_s = rows.count(taken := _taken(since_s, until_s)), until_s - since_s
    if count < _FEWEST or since_s > until_s / 2:
        return None
    edges_s, lefts = np.array(list(map(shown_at, np.linspace(since_s, until_s, _PARTS + 1)))).T
    chance, spent = math.sqrt(used(since_s, until_s, 2)), used(since_s, until_s)
    if lefts[0] - lefts[-1] <= chance:
        return None
    gains = np.diff(lefts) + [used(*span) for span in pairwise(edges_s)]
    per_s = float(gains.sum()) / span_s
    leeway = 2 * spent / count + _MISCOUNT * chance * (unit == "tokens") / 2
    steady = (abs(gains - per_s * np.diff(edges_s)) < leeway).all()
    if (idle := gains.sum() < _NO_REFILL * spent) or not steady:  # so it counts by the minute
        limit = rows.most(lambda r: r.requests_limit if unit == "requests" else r.tokens_limit)
        per_s = max(per_s, (limit or top * idle) / MINUTE_S)
    tokens, kept = rows.total(lambda r: _tokens(r)[taken(r)]), float(per_s * span_s / spent)
    return RateLimit(unit, kept * count / span_s, kept * tokens / span_s, count, 1 / kept)
