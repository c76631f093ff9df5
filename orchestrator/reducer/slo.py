"""Judges a run against its SLO, and says how sure its figures are."""

import numpy as np
import pandas as pd

from orchestrator.reducer import intervals
from orchestrator.reducer.analysis import Analysis, Mask
from orchestrator.reducer.percentiles import PERCENTILES, Floats
from workers.orders import Json
from workers.records import FAILURES

HEADLINE_METRICS = ("ttft", "tpot", "e2e", "ttft_from_due", "e2e_from_due")
HEADLINE_PERCENTILES = ("p50", "p90", "p99")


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
    ordered = np.append(
        intervals.in_order(run["due_s"][judged], strain[judged]), [np.inf] * run.held_back
    )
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
    result, why = "inconclusive", None
    if interval is None:
        why = "no request was judged"
    elif run.manifest.state in ("interrupted", "running", "aborted"):
        why = "the run did not finish"
    elif interval[1] < slo.attainment or (
        good.mean() < slo.attainment and (growing or slo.attainment == 1)
    ):
        result = "fail"
    elif (
        slo.limits.keys() & {"tpot_ms", "max_itl_ms"}
        and (run.ok & (run["chunks"] < 2) & (run["output_tokens"] >= 8)).sum() > run.ok.sum() / 2
    ):
        why = "most answers came in one piece, with no time between tokens to judge"
    elif growing:
        why = "the queue was still growing"
    elif interval[0] >= slo.attainment or slo.attainment == 1:
        result = "pass"
    else:
        why = "the run is too short to tell"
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
    return max(
        filter(None, [intervals.growth_ms_per_s(run["due_s"][rows], d) for d in delays]),
        default=None,
    )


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
