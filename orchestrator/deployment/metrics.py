"""Reads Prometheus text, and gives every engine's metrics the same names."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_SPECULATORS = ("vllm:", "llamacpp:", "trtllm_")
_SHARES = ("kv_cache_use", "acceptance_rate", "acceptance_length")
# Our name for each series that we keep, then each exporter's.
_SERIES = {
    "running": "vllm:num_requests_running sglang:num_running_reqs tgi_batch_current_size "
    "llamacpp:requests_processing trtllm_num_requests_running",
    "waiting": "vllm:num_requests_waiting sglang:num_queue_reqs tgi_queue_size "
    "llamacpp:requests_deferred trtllm_num_requests_waiting "
    "sglang:num_prefill_bootstrap_queue_reqs sglang:num_decode_prealloc_queue_reqs "
    "sglang:num_decode_transfer_queue_reqs",
    "kv_cache_use": "vllm:kv_cache_usage_perc vllm:gpu_cache_usage_perc sglang:token_usage "
    "llamacpp:kv_cache_usage_ratio trtllm_kv_cache_utilization",
    "prompt_tokens": "vllm:prompt_tokens_total sglang:prompt_tokens_total "
    "tgi_request_input_length_sum trtllm_prompt_tokens_total",
    "uncached_prompt_tokens": "llamacpp:prompt_tokens_total",
    "prompt_tokens_from": "vllm:prompt_tokens_by_source_total",  # see _SOURCES
    "output_tokens": "vllm:generation_tokens_total sglang:generation_tokens_total "
    "tgi_request_generated_tokens_sum llamacpp:tokens_predicted_total "
    "trtllm_generation_tokens_total",
    "cache_hit_tokens": "vllm:prefix_cache_hits_total sglang:cached_tokens_total "
    "trtllm_prompt_cached_tokens_total",
    "cache_query_tokens": "vllm:prefix_cache_queries_total",
    "preemptions": "vllm:num_preemptions_total sglang:num_retracted_requests_total",
    "drafted_tokens": " ".join(f"{e}spec_decode_num_draft_tokens_total" for e in _SPECULATORS),
    "accepted_tokens": " ".join(f"{e}spec_decode_num_accepted_tokens_total" for e in _SPECULATORS),
    "drafts": "vllm:spec_decode_num_drafts_total llamacpp:spec_decode_num_drafts_total",
    "verifications": "sglang:spec_verify_calls_total",
    "acceptance_rate": "sglang:spec_accept_rate",
    "acceptance_length": "sglang:spec_accept_length trtllm_spec_decode_acceptance_length",
    "gpu_utilization": "DCGM_FI_DEV_GPU_UTIL",
    "gpu_memory_bytes": "DCGM_FI_DEV_FB_USED",
    "gpu_power_w": "DCGM_FI_DEV_POWER_USAGE",
}
_OURS = {theirs: ours for ours, names in _SERIES.items() for theirs in names.split()}
_OURS |= {name.replace("sglang:", "sglang_"): ours for name, ours in _OURS.items()}
_SCALES = {"DCGM_FI_DEV_GPU_UTIL": 0.01, "DCGM_FI_DEV_FB_USED": 2**20}
_SOURCES = {"local_compute": "computed_prompt_tokens", "external_kv_transfer": "received_tokens"}
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank")  # each rank of an SGLang engine reports the same
_PREFIXES = tuple(_OURS)
_SAMPLE = re.compile(r"([\w:]+(?:\s*\{.*\})?)\s+(\S+)")  # a name with its labels, and a value


class _Series(NamedTuple):
    name: str  # ours
    gpu: str | None
    engine: frozenset[tuple[str, str]]
    scale: float


def read_metrics(text: str) -> list[tuple[str | None, str, float]]:
    """(GPU or None, our name, value) for each series that we know. Other lines are passed over."""
    values: dict[tuple[str | None, str], dict[object, float]] = defaultdict(dict)
    for line in text.splitlines():
        if line.startswith(_PREFIXES) and (split := _SAMPLE.match(line)):
            with suppress(ValueError, IndexError):
                if (series := _series(split[1])) and math.isfinite(value := float(split[2])):
                    engines, scaled = values[series.gpu, series.name], value * series.scale
                    engines[series.engine] = max(scaled, engines.get(series.engine, scaled))
    # A server's engines add up. Shares do not, nor does a GPU that DCGM lists once for each pod.
    return [
        (gpu, name, (math.fsum if gpu is None and name not in _SHARES else fmean)(each.values()))
        for (gpu, name), each in values.items()
    ]


@lru_cache(maxsize=4096)
def _series(name_and_labels: str) -> _Series | None:
    """Labels are slow to parse, and the same in every scrape."""
    (family,) = text_string_to_metric_families(f"{name_and_labels} 0")
    (sample,) = family.samples
    name, labels = _OURS.get(sample.name), sample.labels
    name = _SOURCES.get(labels.get("source", "")) if name == "prompt_tokens_from" else name
    if name is None or (name in ("running", "waiting") and labels.get("priority")):
        return None  # the series with an empty priority has the total
    gpu = labels.get("UUID") or labels.get("gpu", "") if name.startswith("gpu_") else None
    engine = frozenset(pair for pair in labels.items() if pair[0] not in _RANKS)
    engine |= {("queue", sample.name)} if name == "waiting" else set()  # SGLang's several add up
    return _Series(name, gpu, engine, _SCALES.get(sample.name, 1))
