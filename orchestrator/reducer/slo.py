"""Judges a run against its SLO, and says how sure its figures are."""

import numpy as np
import pandas as pd

from orchestrator.reducer import intervals
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.percentiles import PERCENTILES, Floats, Mask
from workers.orders import Json
from workers.records import FAILURES

HEADLINE_METRICS = ("ttft", "tpot", "e2e", "ttft_from_due", "e2e_from_due")
HEADLINE_PERCENTILES = ("p50", "p90", "p99")
FAILURES_ALLOWED = 0.01  # the share that counts as coping, where no SLO says


def strains(requests: pd.DataFrame, limits: dict[str, float]) -> dict[str, Floats]:
    """Each request's latency as a share of each limit. Above 1 is a miss; NaN has nothing to judge."""
    waited_ms = (requests["end_s"] - requests["due_s"]) * 1000  # for an answer with no output
    latencies = {
        "ttft_ms": requests["ttft_from_due"].fillna(waited_ms),
        "tpot_ms": requests["worst_tpot"],
        "max_itl_ms": requests["max_itl"],
        "e2e_ms": requests["e2e_from_due"].fillna(waited_ms),
    }
    return {name: latencies[name].to_numpy(float) / limit for name, limit in limits.items()}


def worst_strain(requests: pd.DataFrame, limits: dict[str, float]) -> Floats:
    """Infinite for a request that did not succeed."""
    worst = np.fmax.reduce([np.zeros(len(requests)), *strains(requests, limits).values()])
    return np.where(requests["status"] == "ok", worst, np.inf)


def attainment(run: Analysis, rows: Mask) -> float | None:
    judged = rows & run.measured & ~run.where("status", "cancelled")
    if not run.slo.limits or not judged.any():
        return None
    return float((worst_strain(run.digest.requests[judged], run.slo.limits) <= 1).mean())


def judge_slo(run: Analysis, growing: bool) -> Json | None:
    slo, requests = run.slo, run.digest.requests
    if not slo.limits:
        return None
    judged = run.measured & ~run.where("status", "cancelled")
    strain = worst_strain(requests, slo.limits)
    ordered = intervals.in_order(run["due_s"][judged], strain[judged])
    ordered = np.append(ordered, [np.inf] * run.held_back)
    good = ordered <= 1
    misses = {
        name: int((run.ok & (each > 1)).sum())
        for name, each in strains(requests, slo.limits).items()
    }
    misses["failed"] = int((run.measured & run.where("status", *FAILURES)).sum())
    misses["unfinished"] = int((run.measured & run.where("status", "unfinished")).sum())
    misses["held_back"] = run.held_back

    share = float(good.mean()) if len(good) else None
    interval = intervals.attainment_interval(good, ordered) if len(good) else None
    result, why = _verdict(run, share, interval, growing)
    return {
        "attainment": share,
        "goodput_per_s": run.per_s(((strain <= 1) & run.inside("end_s")).sum()),
        "result": result,
        "why": why,
        "interval": interval and list(interval),
        "target": slo.attainment,
        "limits": slo.limits,
        "judged": len(good),
        "misses": {name: count for name, count in misses.items() if count},
    }


def _verdict(
    run: Analysis, share: float | None, interval: intervals.Interval | None, growing: bool
) -> tuple[str, str | None]:
    """The result, and why if it is inconclusive."""
    target, limits = run.slo.attainment, run.slo.limits
    if share is None or interval is None:
        return "inconclusive", "no request was judged"
    if run.manifest.state in ("interrupted", "running", "aborted"):
        return "inconclusive", "the run did not finish"
    if interval[1] < target or (share < target and (growing or target == 1)):
        return "fail", None
    in_one_piece = run.ok & (run["chunks"] < 2) & (run["output_tokens"] >= 8)
    if limits.keys() & {"tpot_ms", "max_itl_ms"} and in_one_piece.sum() > run.ok.sum() / 2:
        why = "most answers came in one piece, with no time between tokens to judge"
        return "inconclusive", why
    if growing:
        return "inconclusive", "the queue was still growing"
    if interval[0] >= target or target == 1:
        return "pass", None
    return "inconclusive", "the run is too short to tell"


def queue_growth(run: Analysis) -> float | None:
    """The milliseconds that waiting gained each second, if a steady open loop never settled."""
    if run.manifest.closed_loop or not run.manifest.steady:
        return None
    rows = run.measured & run.where("status", "ok", "unfinished", "timeout")
    waited_ms = (run["end_s"] - run["due_s"])[rows] * 1000
    delays = [
        np.where(np.isnan(run[m][rows]), waited_ms, run[m][rows])
        for m in ("ttft_from_due", "e2e_from_due")
    ]
    slopes = [intervals.growth_ms_per_s(run["due_s"][rows], delay) for delay in delays]
    return max(filter(None, slopes), default=None)


def latency_intervals(run: Analysis, growing: bool) -> tuple[Json, Json]:
    """95% intervals for the headline percentiles, and how many requests each missing one needs."""
    found: Json = {metric: dict.fromkeys(HEADLINE_PERCENTILES) for metric in HEADLINE_METRICS}
    needed: dict[str, int] = {}
    if growing or not run.manifest.steady:  # there is no one true percentile to bound
        return found, needed
    for metric in HEADLINE_METRICS:
        ordered = intervals.in_order(*run.samples(metric))
        correlated = intervals.correlation_time(ordered)
        for name in HEADLINE_PERCENTILES if len(ordered) else ():
            if interval := intervals.percentile_interval(ordered, PERCENTILES[name], correlated):
                found[metric][name] = [round(end, 6) for end in interval]
            else:
                wanted = intervals.samples_needed(PERCENTILES[name], correlated)
                needed[name] = min(needed.get(name, wanted), wanted)
    return found, needed
