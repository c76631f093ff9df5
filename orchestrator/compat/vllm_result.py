"""A run's records as vLLM's result file and printed summary, under vLLM's definitions."""

import json
import math
from argparse import Namespace
from datetime import datetime
from itertools import compress
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.compat.vllm_flags import APIS, pairs
from orchestrator.errors import InputError, StorageError
from orchestrator.store.summary import Speculation, Summary
from workers.model.target import Json

_TITLES = {
    "ttft": ("Time to First Token", "TTFT"),
    "tpot": ("Time per Output Token (excl. 1st token)", "TPOT"),
    "itl": ("Inter-token Latency", "ITL"),
    "e2el": ("End-to-end Latency", "E2EL"),
    "client_queue_time": ("Client Queue Time", "Client Queue Time"),
    "e2el_including_client_queue": ("End-to-end Latency with Client Queue", "Queued E2EL"),
}
_TOTALS = {
    "completed": "Successful requests:",
    "failed": "Failed requests:",
    "max_concurrency": "Maximum request concurrency:",
    "request_rate": "Request rate configured (RPS):",
    "duration": "Benchmark duration (s):",
    "total_input_tokens": "Total input tokens:",
    "total_output_tokens": "Total generated tokens:",
    "request_throughput": "Request throughput (req/s):",
    "input_sequence_throughput": "Input throughput (inputs/s):",
    "request_goodput": "Request goodput (req/s):",
    "output_throughput": "Output token throughput (tok/s):",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s):",
    "max_concurrent_requests": "Peak concurrent requests:",
    "total_token_throughput": "Total token throughput (tok/s):",
}
_SPECULATION = {
    "spec_decode_acceptance_rate": "Acceptance rate (%):",
    "spec_decode_acceptance_length": "Acceptance length:",
}


class Wanted:
    """What the flags ask of the result, checked before any load is sent."""

    def __init__(self, flags: Namespace) -> None:
        default = (
            "e2el" if flags.backend in ("openai-embeddings", "vllm-rerank") else "ttft,tpot,itl"
        )
        self.metrics = (flags.percentile_metrics or default).split(",")
        for metric in set(self.metrics) - _TITLES.keys():
            raise InputError(f"--percentile-metrics takes {', '.join(_TITLES)}, not {metric}.")
        try:
            self.percents = [float(percent) for percent in flags.metric_percentiles.split(",")]
            limits = pairs(flags.goodput, "--goodput", ":")
            self.limits_ms = {name: float(ms) for name, ms in limits.items()}
        except ValueError:
            raise InputError("--metric-percentiles and --goodput take numbers.") from None
        if not all(0 <= percent <= 100 for percent in self.percents):
            raise InputError("--metric-percentiles go from 0 to 100.")
        if self.limits_ms.keys() - {"ttft", "tpot", "e2el"}:
            raise InputError("--goodput takes ttft, tpot and e2el.")


def result_of(
    flags: Namespace, wanted: Wanted, records: pd.DataFrame, summary: Summary, model: str | None
) -> Json:
    records = records[~records["warmup"]]
    ok = (records["status"] == "ok").to_numpy()

    def span_s(since: str, until: str) -> Any:
        span_ns = records[f"{until}_ns"] - records[f"{since}_ns"]
        return span_ns.to_numpy(float, na_value=np.nan) / 1e9

    inputs = records["input_tokens"].to_numpy(int, na_value=0)
    outputs = records["output_tokens"].to_numpy(int, na_value=0)
    ttfts, latencies = span_s("sent", "first_token"), span_s("sent", "last_token")
    itls = list(map(_gaps_s, records["chunk_offset_ns"], records["chunk_choice"]))
    choices = [1 if each is None else len(set(each)) for each in records["chunk_choice"]]
    later_tokens = outputs - np.array(choices, int)
    tpots = [gaps.sum() for gaps in itls] / np.where(later_tokens > 0, later_tokens, np.nan)
    samples = {"ttft": ttfts[ok], "tpot": tpots[ok], "e2el": latencies[ok]}
    samples["client_queue_time"] = span_s("due", "ready")[ok]
    samples["e2el_including_client_queue"] = samples["e2el"] + samples["client_queue_time"]
    samples["itl"] = np.concatenate([[], *compress(itls, ok)])
    duration = math.inf
    if len(records):
        duration = (records["end_ns"].max() - records["due_ns"].min()) / 1e9
    limits = wanted.limits_ms.items()
    good = np.all([np.nan_to_num(samples[name]) * 1000 <= ms for name, ms in limits], axis=0)

    result = {
        "date": f"{datetime.now():%Y%m%d-%H%M%S}",
        "endpoint_type": flags.backend,
        "backend": flags.backend,
        "label": flags.label,
        "model_id": flags.model or model,
        "tokenizer_id": flags.tokenizer or flags.model or model,
        "num_prompts": flags.num_prompts,
        **pairs(flags.metadata, "--metadata"),
        "request_rate": flags.request_rate if flags.request_rate < math.inf else "inf",
        "burstiness": flags.burstiness if flags.burstiness < math.inf else "inf",
        "max_concurrency": flags.max_concurrency,
        "duration": duration if len(records) else 0.0,
        "completed": int(ok.sum()),
        "failed": int((~ok & (records["status"] != "cancelled")).sum()),
        "total_input_tokens": int(inputs[ok].sum()),
        "total_output_tokens": int(outputs[ok].sum()),
        "request_throughput": ok.sum() / duration,
        "request_goodput": good.sum() / duration if wanted.limits_ms else None,
        "output_throughput": outputs[ok].sum() / duration,
        "total_token_throughput": (inputs + outputs)[ok].sum() / duration,
        "latencies": np.nan_to_num(latencies).tolist(),
        "queue_times": span_s("due", "ready").tolist(),
        "max_output_tokens_per_s": _peak_tokens_per_s(records[ok], summary.start_ns),
        "max_concurrent_requests": _peak_requests(records[ok]),
        # Records do not hold the length of a sound.
        "rtfx": None if APIS[flags.backend] == "transcription" else 0.0,
        "tokenstorm_valid": summary.validity.valid,
    }
    ramp = ("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")
    result |= {name: getattr(flags, name) for name in ramp} if flags.ramp_up_strategy else {}
    if records["inputs"].notna().any():
        result["total_input_sequences"] = sequences = int(records["inputs"][ok].sum())
        result["input_sequence_throughput"] = sequences / duration
    if summary.server and summary.server.speculation:
        result |= _speculation(summary.server.speculation)
    for metric in wanted.metrics:
        result |= _figures(metric, samples[metric], wanted.percents)
    if flags.save_detailed:
        result |= {
            "input_lens": inputs.tolist(),
            "output_lens": (outputs * ok).tolist(),
            "ttfts": np.nan_to_num(ttfts).tolist(),
            "itls": [gaps.tolist() for gaps in itls],
            "start_times": (records["started_ns"].to_numpy(float) / 1e9).tolist(),
            "generated_texts": records["output_text"].fillna("").tolist(),
            "errors": records["error"].fillna("").tolist(),
            **_server_times_s(records),
        }
    return result


def _speculation(found: Speculation) -> Json:
    rate = found.acceptance_rate
    return {
        "spec_decode_acceptance_rate": None if rate is None else 100 * rate,
        "spec_decode_acceptance_length": found.acceptance_length,
    }


def _server_times_s(records: pd.DataFrame) -> Json:
    """Both lists, if the server told either time for any request."""
    columns = {"server_queue_times": "server_queue_ns", "server_ttfts": "server_prefill_ns"}
    if records[list(columns.values())].isna().all(axis=None):
        return {}
    return {
        key: [None if pd.isna(ns) else ns / 1e9 for ns in records[column]]
        for key, column in columns.items()
    }


def _figures(metric: str, samples_s: Any, percents: list[float]) -> Json:
    names = [f"{name}_{metric}_ms" for name in ("mean", "median", "std")]
    names += [f"p{percent:g}_{metric}_ms" for percent in percents]
    if not len(known_ms := samples_s[~np.isnan(samples_s)] * 1000):
        return dict.fromkeys(names)
    figures = [known_ms.mean(), np.median(known_ms), known_ms.std()]
    return dict(zip(names, [*figures, *np.percentile(known_ms, percents)], strict=True))


def _peak_requests(records: pd.DataFrame) -> int:
    """The most requests active within any one second, as in vLLM. It can exceed the concurrency."""
    if records.empty:
        return 0
    zero_ns = records["sent_ns"].min()
    first, last = (
        ((records[f"{at}_ns"] - zero_ns) // 10**9).to_numpy(int) for at in ("sent", "end")
    )
    changes = np.bincount(first, minlength=last.max() + 2) - np.bincount(last + 1)
    return int(changes.cumsum().max())


def _peak_tokens_per_s(records: pd.DataFrame, start_ns: int) -> float:
    """As in vLLM, each chunk counts for its request's mean number of tokens a chunk."""
    chunks = np.array([len(offsets) for offsets in records["chunk_offset_ns"]], int)
    tokens = records["output_tokens"].to_numpy(float, na_value=np.nan)
    weights = np.repeat(np.nan_to_num(tokens / chunks.clip(1), nan=1), chunks)
    arrivals_ns = map(np.add, records["sent_ns"], records["chunk_offset_ns"])
    seconds = (np.concatenate([np.zeros(0, np.int64), *arrivals_ns]) - start_ns).clip(0) // 10**9
    return float(np.bincount(seconds, weights, minlength=1).max())


def _gaps_s(offsets_ns: Any, choices: Any) -> Any:
    if choices is None:
        return np.diff(offsets_ns) / 1e9
    return np.concatenate([np.diff(offsets_ns[choices == choice]) for choice in set(choices)]) / 1e9


def result_text(result: Json, wanted: Wanted) -> str:
    def line(label: str, value: Any) -> str:
        text = f"{value:.2f}" if isinstance(value, float) else value
        return f"{label:<40} {'n/a' if value is None else text}"

    totals = {label: result.get(key) for key, label in _TOTALS.items()}
    lines = [" Serving Benchmark Result ".center(50, "=")]
    lines += [line(label, value) for label, value in totals.items() if value not in (None, "inf")]
    for metric, (title, short) in _TITLES.items():
        if metric in wanted.metrics:
            lines.append(title.center(50, "-"))
            for name in ("mean", "median", *(f"p{percent:g}" for percent in wanted.percents)):
                label = f"{name.capitalize()} {short} (ms):"
                lines.append(line(label, result[f"{name}_{metric}_ms"]))
    if result.keys() & _SPECULATION:
        lines.append("Speculative Decoding".center(50, "-"))
        lines += [line(label, result[key]) for key, label in _SPECULATION.items()]
    return "\n".join([*lines, "=" * 50])


def save(flags: Namespace, result: Json) -> Path:
    cap = f"-concurrency{flags.max_concurrency}" if flags.max_concurrency else ""
    model = PurePath(result["model_id"] or "model").name
    rate = f"{flags.request_rate}qps"
    if flags.ramp_up_strategy:
        rate = f"ramp-up-{flags.ramp_up_strategy}-{flags.ramp_up_start_rps}qps-{flags.ramp_up_end_rps}qps"
    usual = f"{flags.label or flags.backend}-{rate}{cap}-{model}-{result['date']}"
    path = Path(flags.result_dir or "", flags.result_filename or f"{usual}.json")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if flags.append_result else "w", encoding="utf-8") as file:
            file.write(("\n" if file.tell() else "") + json.dumps(result))
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}. The run folder has all the results."
        raise StorageError(message) from None
    return path
