"""How far our own delay could have moved each latency figure.

The records say how late we sent each request, and how much earlier each late-read chunk may have
come. So every figure is worked out twice, as measured and with our delay taken out, and its doubt
is the difference. From times to a first or last token we subtract all our delay, which gives a
bound. Gaps and TPOT could have moved either way, so for them the late-read chunks are spaced out
again at their stream's own pace (see chunks.py).
"""

from collections.abc import Callable
from operator import itemgetter

import numpy as np

from orchestrator.columns.percentiles import Floats, Histogram, Mask, Samples, distribution
from orchestrator.columns.rows import Grouping, Metric, Rows, only, or_zero
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import COLUMNS, Figures

_OUR_DELAYS: dict[Metric, Callable[[Rows], list[Floats]]] = {
    "ttft": lambda r: [r.ttft_slack],
    "first_answer": lambda r: [r.first_answer_slack],
    "e2e": lambda r: [r.e2e_slack],
    "ttft_from_due": lambda r: [r.ttft_slack, r.charged_lag],
    "e2e_from_due": lambda r: [r.e2e_slack, r.charged_lag],
    "connect": lambda r: [r.connect_lag],
    "send_lag": lambda r: [],  # it measures our delay, so it has no doubt
}


def without_our_delay(rows: Rows, metric: Metric) -> Floats:
    if metric == "tpot":
        return rows.respaced_tpot
    delay_ms = sum(map(or_zero, _OUR_DELAYS[metric](rows)))
    return np.asarray(np.maximum(0, rows[metric] - delay_ms))


def figures_and_doubt(run: Analysis, metric: Metric) -> tuple[Figures, Figures]:
    """A metric's figures, and the doubt of each. The doubt's `count` is of the samples that moved."""
    if metric == "itl":
        return _compared(run.digest.itl, run.digest.respaced_itl, run.digest.respaced_gaps)
    measured, sections = run.latencies(metric), run.rows_of(metric)
    touched = sections.count(lambda r: _touched(r, metric))
    ideal = sections.samples(lambda r: _ideal(r, metric)) if touched else measured
    return _compared(measured, ideal, touched)


def figures_and_doubt_by(
    run: Analysis, metric: Metric, column: Grouping, keys: list[int]
) -> dict[int, tuple[Figures, Figures]]:
    sections, key_of = run.rows_of(metric), itemgetter(column)
    measured = sections.samples_by(key_of, keys, lambda r: r.latency(metric))
    touched = sections.totals_by(key_of, lambda r: _touched(r, metric))
    ideal = sections.samples_by(key_of, keys, lambda r: _ideal(r, metric)) if touched else measured
    return {key: _compared(measured[key], ideal[key], int(touched[key])) for key in keys}


def _ideal(rows: Rows, metric: Metric) -> Floats:
    return only(~np.isnan(rows.latency(metric)), without_our_delay(rows, metric))


def _touched(rows: Rows, metric: Metric) -> Mask:
    return np.asarray(abs(rows.latency(metric) - without_our_delay(rows, metric)) > 0)


def _compared(
    measured: Samples | Histogram, ideal: Samples | Histogram, touched: int
) -> tuple[Figures, Figures]:
    if not (figures := distribution(measured)).count:
        return figures, figures
    others = distribution(ideal) if touched else figures
    doubts = (abs(getattr(figures, column) - getattr(others, column)) for column in COLUMNS)
    return figures, Figures(touched, *(round(doubt, 6) for doubt in doubts))
