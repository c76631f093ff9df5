"""What a point teaches the proposals: its rate, and its margin to the SLO."""

import math

from scipy import special

from orchestrator.store.summary import PERCENTILES, Summary
from orchestrator.study.point import PointResult
from orchestrator.tuning.proposals import Observation

_LEAST_MARGIN, _LATENCY_WEIGHT = 0.05, 3
_LATENCIES = {"ttft_ms": "ttft_from_due", "tpot_ms": "tpot", "e2e_ms": "e2e_from_due"}


def result_of(row: PointResult, *, per_gpu: bool) -> Observation | None:
    """None for a setting that served nothing, or not what was asked."""
    rate = row.summary.throughput.requests_per_s if row.summary else row.goodput_per_s
    if not rate or row.wrong_answers or row.unfair:
        return None
    margin = _margin(row.summary) if row.summary else 1
    margin = min(margin, -_LEAST_MARGIN) if row.load == "missed" and row.summary else margin
    margin = max(margin, _LEAST_MARGIN) if row.holds else margin
    return Observation(rate / ((row.gpus or 1) if per_gpu else 1), margin)


def _margin(summary: Summary) -> float:
    """Attainment shows it near the limit, and the latencies where all requests pass or none does."""
    if (slo := summary.slo) is None:
        return 1
    margins = []
    for own in summary.tenants.values():
        target = min(own.target, 0.999)
        attained = min(max(own.attainment or 0, 0.05), 1 - (1 - target) / 20)
        margins.append(float(special.ndtri(attained) - special.ndtri(target)))
    percentile = min(PERCENTILES, key=lambda name: abs(PERCENTILES[name] / 100 - slo.target))
    headroom = [
        math.log(limit / seen)
        for name, limit in slo.limits.items()
        if name in _LATENCIES and (seen := summary.latency_ms.figure(_LATENCIES[name], percentile))
    ]
    return min(margins, default=0) + _LATENCY_WEIGHT * min(max(min(headroom, default=0), -1), 1)
