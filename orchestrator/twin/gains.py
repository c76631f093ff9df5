"""What each remedy would gain: the run's own requests are played again on a twin that has it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from orchestrator.columns.percentiles import Mask
from orchestrator.console import counted
from orchestrator.rounding import significant
from orchestrator.scenario.schema import TwinKeys
from orchestrator.store.diagnosis import Changed, Code, Gain
from orchestrator.store.summary import Summary
from orchestrator.store.twin import Twin
from orchestrator.twin.intervals import figure_of, served_per_s
from orchestrator.twin.margin import margin_of
from orchestrator.twin.replay import Times, replay
from orchestrator.twin.traffic import Traffic

_LEAST_BUDGET = 64


@dataclass(frozen=True)
class Asking:
    """A twin, as it is set up, and the traffic that it is asked about."""

    twin: Twin
    keys: TwinKeys
    traffic: Traffic

    def with_keys(self, **changes: int) -> "Asking":
        return replace(self, keys=replace(self.keys, **changes))  # type: ignore[arg-type]

    def with_model(self, **changes: object) -> "Asking":
        model = structs.replace(self.twin.model, **changes)
        return replace(self, twin=structs.replace(self.twin, model=model))

    def ends(self, *, gaps: bool) -> tuple[Times, Times, Times]:
        own = replay(self.traffic, self.twin.model.settings(self.keys), gaps=gaps)
        margin = margin_of(self.twin, self.keys, self.traffic, own)
        return own, *margin.ends(self.traffic, gaps=gaps)


def remedies_for(code: Code, now: Asking, every_hit: Traffic) -> Iterator[tuple[str, Asking]]:
    model, settings = now.twin.model, now.twin.model.settings(now.keys)
    if code == "batch_full":
        streams = 2 * settings.max_batch
        yield f"a batch limit of {streams:,}", now.with_keys(max_streams=streams)
    if code == "kv_full":
        yield "a KV cache twice as large", now.with_keys(kv_tokens=2 * settings.kv_tokens)
    if code == "slow_decode" and (streams := settings.max_batch // 2):
        yield f"a batch limit of {streams:,}", now.with_keys(max_streams=streams)
    if code == "prefill_interference":
        most = min(settings.batch_tokens, int(np.quantile(now.traffic.prompt, 0.99)))
        tokens = max(_LEAST_BUDGET, 1 << max(0, most.bit_length() - 3))
        mixed = now.with_model(scheduling="mixed").with_keys(batch_tokens=tokens)
        yield f"{tokens:,} tokens a step, prompts and decoding together", mixed
    if code in ("long_prompts", "prefill_backlog"):
        halved = {name: getattr(model.costs, name) / 2 for name in ("prefill_ns", "attention_ns")}
        yield (
            "prompts read twice as fast",
            now.with_model(costs=structs.replace(model.costs, **halved)),
        )
    if code == "cache_misses":
        yield "every cache hit that the traffic allows", replace(now, traffic=every_hit)
    if code in ("batch_full", "kv_full", "prefill_backlog", "prefill_interference", "slow_decode"):
        replicas = settings.replicas + max(1, settings.replicas // 4)
        yield counted(replicas, "replica"), now.with_keys(replicas=replicas)


def gain_of(
    change: str, changed: Asking, summary: Summary, measured: Mask, *, closed_loop: bool
) -> Gain:
    limits = summary.slo.limits if summary.slo else {}
    ends, p99 = changed.ends(gaps="max_itl_ms" in limits), figure_of("p99")
    each = {
        "attainment": (
            summary.slo.attainment if summary.slo and limits else None,
            [(times.ratios(limits)[measured] <= 1).mean() for times in ends],
        ),
        "ttft_p99_ms": (
            summary.latency_ms.ttft.p99,
            [p99(times.ms["ttft_ms"][measured]) for times in ends],
        ),
        "tpot_p99_ms": (
            summary.latency_ms.tpot.p99,
            [p99(times.ms["tpot_ms"][measured]) for times in ends],
        ),
        "requests_per_s": (
            summary.throughput.requests_per_s if closed_loop else None,
            [served_per_s(times, measured) for times in ends],
        ),
    }
    figures = {}
    for name, (now, values) in each.items():
        if now is not None and not np.isnan(values).any():
            then, low, high = (significant(v, 4) for v in (values[0], min(values), max(values)))
            figures[name] = Changed(now, then, (low, high))
    return Gain(change, figures)
