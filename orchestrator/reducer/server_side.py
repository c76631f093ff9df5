"""What the servers' metrics and GPUs say of the run, held against our own figures."""

import numpy as np
import pandas as pd

from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.percentiles import Floats
from workers.orders import Json

_AVERAGED = ("kv_cache_use", "gpu_utilization")  # over servers or GPUs; the other gauges add up
_AGREEMENT = 0.02


def gauge(run: Analysis, metric: str) -> tuple[Floats, Floats]:
    """Seconds from the start, and the metric over all sources, bridging any missed scrape."""
    if run.telemetry is None or (rows := run.telemetry[run.telemetry["metric"] == metric]).empty:
        return np.zeros(0), np.zeros(0)
    by_source = rows.pivot_table(values="value", index="time_ns", columns="source").ffill().bfill()
    combined = by_source.mean(axis=1) if metric in _AVERAGED else by_source.sum(axis=1)
    return (combined.index.to_numpy() - run.manifest.start_ns) / 1e9, combined.to_numpy(float)


def server_figures(run: Analysis) -> tuple[Json | None, list[str]]:
    if run.telemetry is None:
        return None, []
    figures: Json = {name: _level(run, name) for name in ("running", "waiting", "kv_cache_use")}
    counters = ("prompt_tokens", "uncached_prompt_tokens", "output_tokens", "preemptions")
    figures |= {name: _increase(run.telemetry, name) for name in counters}
    hits = _increase(run.telemetry, "cache_hit_tokens")
    queries = _increase(run.telemetry, "cache_query_tokens") or figures["prompt_tokens"]
    figures["prefix_cache_hit_share"] = hits / queries if hits is not None and queries else None
    if not any(value is not None for value in figures.values()):
        return None, []

    # The counters cover the whole run, so the warm-up is in our totals here.
    prompts, outputs = float(np.nansum(run["input_tokens"])), float(np.nansum(run["output_tokens"]))
    figures |= {"our_prompt_tokens": prompts, "our_output_tokens": outputs}
    pairs = {"output": (figures["output_tokens"], outputs)}
    if run.manifest.scenario["target"]["n"] == 1:  # engines differ on a prompt with several choices
        pairs["prompt"] = figures["prompt_tokens"], prompts
        uncached = prompts - np.nansum(run["cached_tokens"])
        pairs["uncached prompt"] = figures["uncached_prompt_tokens"], uncached
    comparable = run.manifest.state == "complete" and run.where("status", "ok").all()
    return figures, [
        f"The server counted {theirs:,.0f} {kind} tokens, and we {ours:,.0f}. It may have other "
        "traffic, or replicas that telemetry.metrics_urls does not name."
        for kind, (theirs, ours) in pairs.items()
        if comparable and theirs is not None and abs(theirs - ours) > _AGREEMENT * max(theirs, ours)
    ]


def gpu_figures(run: Analysis, output_tokens_per_s: float | None) -> Json | None:
    sampled = 0
    if run.telemetry is not None:
        sampled = run.telemetry["source"][run.telemetry["metric"].str.startswith("gpu_")].nunique()
    if not (count := run.manifest.gpus or sampled):
        return None
    price = run.manifest.scenario["telemetry"]["price_per_gpu_hour"]
    # An exporter may cover more GPUs than the servers use, and we cannot tell which are theirs.
    use, memory, power = (
        _level(run, name) if sampled == count else None
        for name in ("gpu_utilization", "gpu_memory_bytes", "gpu_power_w")
    )
    rate = output_tokens_per_s
    cost = price * count / 3600 / rate * 1e6 if price and rate else None
    return {
        "count": count,
        "sampled": sampled,
        "output_tokens_per_s_per_gpu": rate and rate / count,
        "utilization": use,
        "memory_bytes": memory,
        "power_w": power,
        "joules_per_output_token": power["mean"] / rate if power and rate else None,
        "cost_per_million_output_tokens": cost,
    }


def _level(run: Analysis, metric: str) -> Json | None:
    at_s, values = gauge(run, metric)
    inside = values[(at_s >= run.window_s[0]) & (at_s <= run.window_s[1])]
    return {"mean": float(inside.mean()), "max": float(inside.max())} if len(inside) else None


def _increase(telemetry: pd.DataFrame, metric: str) -> float | None:
    rows = telemetry[telemetry["metric"] == metric].sort_values("time_ns")
    steps = rows.groupby("source")["value"].diff()
    if steps.isna().all():
        return None
    return float(steps.mask(steps < 0, rows["value"]).sum())  # a restart begins again from 0
