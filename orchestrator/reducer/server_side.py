"""What the servers' metrics and GPUs say of the run, compared with our own figures."""

import re

import numpy as np
import pandas as pd
from msgspec.structs import astuple

from orchestrator.columns.percentiles import Floats
from orchestrator.console import one_line
from orchestrator.findings import Finding
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.counters import (
    increase,
    mixed_sources,
    role_of,
    with_added_replicas_from_0,
    with_new_counters_from_0,
)
from orchestrator.reducer.deployed import deployment_findings
from orchestrator.scenario.tenants import have_one_engine
from orchestrator.store.summary import (
    GpuFigures,
    Level,
    ReplicaFigures,
    ServerFigures,
    Speculation,
    Throughput,
)

# How these gauges combine over servers or GPUs. The others are summed.
_AVERAGED = ("kv_cache_use", "gpu_utilization", "acceptance_rate", "acceptance_length")
_AGREEMENT = 0.02


def gauge(run: Analysis, metric: str, source: str | None = None) -> tuple[Floats, Floats]:
    """Seconds from the start, and the metric over all sources, bridging any missed scrape."""
    if run.telemetry is None or (rows := run.telemetry[run.telemetry["metric"] == metric]).empty:
        return np.zeros(0), np.zeros(0)
    by_source = rows.pivot_table(values="value", index="time_ns", columns="source")
    # A replica that an event took away, or had yet to add, is not bridged.
    by_source = (
        by_source.ffill(limit_area="inside") if run.manifest.events else by_source.ffill().bfill()
    )
    if source is not None:
        by_source = by_source.filter([source]).dropna(how="all")
    combined = by_source.mean(axis=1) if metric in _AVERAGED else by_source.sum(axis=1)
    return (combined.index.to_numpy() - run.manifest.start_ns) / 1e9, combined.to_numpy(float)


def server_figures(run: Analysis) -> tuple[ServerFigures | None, list[Finding]]:
    if (telemetry := run.telemetry) is None:
        return None, []
    telemetry, findings = with_new_counters_from_0(with_added_replicas_from_0(run, telemetry)), []
    if mixed := mixed_sources(run, telemetry):
        telemetry = telemetry.assign(value=np.nan)  # the gauges are read from `run`
        findings.append(
            Finding(
                "counters_fell",
                f"The counters at {one_line(', '.join(mixed))} fell as no restart would, as when "
                "replicas behind a load balancer answer in turn. So the servers' token counts are "
                "left out, and each reading of a gauge may be of one replica only.",
                "Give each replica's own URL in telemetry.metrics_urls.",
                figures=("server",),
            )
        )
    findings += deployment_findings(run, telemetry)
    # With prefill and decode apart, both count each prompt, and prefill counts a token of output.
    roles = {source: role_of(run, source) for source in telemetry["source"].unique()}
    reading, writing = (
        telemetry[telemetry["source"].map(roles) != other] for other in ("decode", "prefill")
    )
    prompts, replicas = increase(reading, "prompt_tokens"), _replicas(run, telemetry, roles)
    figures = ServerFigures(
        running=_level(run, "running"),
        waiting=_level(run, "waiting"),
        kv_cache_use=_level(run, "kv_cache_use"),
        prompt_tokens=prompts,
        uncached_prompt_tokens=increase(reading, "uncached_prompt_tokens"),
        output_tokens=increase(writing, "output_tokens"),
        preemptions=increase(telemetry, "preemptions"),
        prefix_cache_hit_share=_hit_share(reading),
        speculation=_speculation(run, writing),
        replicas=replicas,
        imbalance=_imbalance(list(replicas.values())),
        # The counters cover the whole run, so the warm-up is in our totals here.
        our_prompt_tokens=run.requests.total(lambda r: r.input_tokens),
        our_output_tokens=run.requests.total(lambda r: r.output_tokens),
    )
    if all(theirs is None for theirs in (*astuple(figures)[:8], figures.speculation)):
        return None, findings
    pairs = {"output": (figures.output_tokens, figures.our_output_tokens)}
    if run.scenario.target.n == 1:  # engines differ on a prompt with several choices
        pairs["prompt"] = prompts, figures.our_prompt_tokens
        uncached = figures.our_prompt_tokens - run.requests.total(lambda r: r.cached_tokens)
        pairs["uncached prompt"] = figures.uncached_prompt_tokens, uncached
    all_ok = not run.requests.count(lambda r: ~r.where("status", "ok"))
    comparable = run.manifest.state == "complete" and all_ok and not run.manifest.events
    comparable &= have_one_engine(run.scenario)  # the metrics may be of only some tenants' servers
    return figures, findings + [
        Finding(
            "server_counts_differ",
            f"The server counted {theirs:,.0f} {kind} tokens, and we counted {ours:,.0f}.",
            "It may have other traffic, or replicas that telemetry.metrics_urls does not name.",
            figures=("server",),
        )
        for kind, (theirs, ours) in pairs.items()
        if comparable and theirs is not None and abs(theirs - ours) > _AGREEMENT * max(theirs, ours)
    ]


def _hit_share(telemetry: pd.DataFrame) -> float | None:
    hits = increase(telemetry, "cache_hit_tokens")
    queries = increase(telemetry, "cache_query_tokens") or increase(telemetry, "prompt_tokens")
    return hits / queries if hits is not None and queries else None


def _speculation(run: Analysis, telemetry: pd.DataFrame) -> Speculation | None:
    """The length includes the token that the model adds itself. Gauges replace missing counters."""
    names = "drafted_tokens", "accepted_tokens", "drafts", "verifications", "output_tokens"
    drafted, accepted, drafts, verifications, output = (increase(telemetry, name) for name in names)
    rate, length = (
        level.mean if (level := _level(run, f"acceptance_{n}")) else None
        for n in ("rate", "length")
    )
    if drafted and accepted is not None:
        rate, length = accepted / drafted, 1 + accepted / drafts if drafts else length
    elif verifications and output:
        length = output / verifications
    return Speculation(rate, length) if drafted or length else None


def _replicas(
    run: Analysis, telemetry: pd.DataFrame, roles: dict[str, str | None]
) -> dict[str, ReplicaFigures]:
    engines = dict(
        list(telemetry[~telemetry["metric"].str.startswith("gpu_")].groupby("source", sort=False))
    )
    return {
        re.sub("/metrics$", "", source := str(name)): ReplicaFigures(
            roles[source],
            _level(run, "running", source),
            _level(run, "waiting", source),
            _level(run, "kv_cache_use", source),
            increase(own, "prompt_tokens"),
            increase(own, "output_tokens"),
            _hit_share(own),
        )
        for name, own in (engines.items() if len(engines) > 1 else ())
    }


def _imbalance(replicas: list[ReplicaFigures]) -> float | None:
    pools: dict[str | None, list[float]] = {}
    for each in replicas:
        if (
            tokens := each.prompt_tokens if each.role == "prefill" else each.output_tokens
        ) is not None:
            pools.setdefault(each.role, []).append(tokens)
    busy = [tokens for tokens in pools.values() if len(tokens) > 1 and any(tokens)]
    return max((max(tokens) * len(tokens) / sum(tokens) for tokens in busy), default=None)


def gpu_figures(run: Analysis, throughput: Throughput) -> GpuFigures | None:
    sampled = 0
    if run.telemetry is not None:
        sampled = run.telemetry["source"][run.telemetry["metric"].str.startswith("gpu_")].nunique()
    if not (count := run.manifest.gpus or sampled):
        return None
    price = run.scenario.telemetry.price_per_gpu_hour
    # An exporter may cover more GPUs than the servers use, and we cannot tell which are theirs.
    use, memory, power = (
        _level(run, name) if sampled == count else None
        for name in ("gpu_utilization", "gpu_memory_bytes", "gpu_power_w")
    )
    rate, inputs = throughput.output_tokens_per_s, throughput.input_tokens_per_s
    first = run.manifest.servers[: len(run.scenario.serve.roles)]
    prefill, decode = (
        sum(s.gpus or 0 for s in first if s.role == role) for role in ("prefill", "decode")
    )
    cost = cost_per_million(price, count, rate)
    return GpuFigures(
        count=count,
        sampled=sampled,
        output_tokens_per_s_per_gpu=rate and rate / count,
        utilization=use,
        memory_bytes=memory,
        power_w=power,
        joules_per_output_token=power.mean / rate if power and power.mean and rate else None,
        cost_per_million_output_tokens=cost,
        input_tokens_per_s_per_prefill_gpu=inputs / prefill if inputs and prefill else None,
        output_tokens_per_s_per_decode_gpu=rate / decode if rate and decode else None,
    )


def cost_per_million(price: float | None, gpus: int, tokens_per_s: float | None) -> float | None:
    """`price` is for an hour of one GPU."""
    return price * gpus / 3600 / tokens_per_s * 1e6 if price and tokens_per_s else None


def _level(run: Analysis, metric: str, source: str | None = None) -> Level[float] | None:
    at_s, values = gauge(run, metric, source)
    inside = values[run.inside(at_s)]
    return Level(float(inside.mean()), float(inside.max())) if len(inside) else None
