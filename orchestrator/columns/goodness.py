"""Whether each request was good: it ended well, gave a right answer, and was within every limit.

workers/model/goodness.py is the same rule for one record, which clients apply during the run.
"""

from collections.abc import Callable, Mapping

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.columns.rows import Metric, Rows

FROM_DUE: tuple[Metric, ...] = ("ttft_from_due", "e2e_from_due")
_METRICS: dict[str, Metric] = {"ttft_ms": "ttft_from_due", "e2e_ms": "e2e_from_due"}
_METRICS |= {"tpot_ms": "tpot", "max_itl_ms": "max_itl"}

Limits = Mapping[str, float | Floats]  # for all rows or for each, where infinity is no limit
Latency = Callable[[Rows, Metric], Floats]


def judged(rows: Rows) -> Mask:
    """The requests that count toward the SLO."""
    return rows.measured & ~rows.excused & ~rows.is_canary


def _as_measured(rows: Rows, metric: Metric) -> Floats:
    return rows.or_waited(metric) if metric in FROM_DUE else rows[metric]


def worst_ratio_to_limit(rows: Rows, limits: Limits, latency: Latency = _as_measured) -> Floats:
    """Each request's worst latency as a share of its limit. Above 1 is a miss.

    It is infinite for a request that failed, or whose answer was empty, filtered or bad.
    """
    each = [latency(rows, _METRICS[name]) / limit for name, limit in limits.items()]
    worst = np.fmax.reduce([np.zeros(len(rows.warmup)), *each])
    return np.where(rows.right, worst, np.inf)
