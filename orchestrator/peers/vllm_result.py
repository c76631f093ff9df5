"""A run's records as vLLM's result file and printed summary, under vLLM's definitions."""

import json
import math
from argparse import Namespace
from datetime import datetime
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from orchestrator.errors import InputError, StorageError
from orchestrator.peers.vllm_flags import pairs
from workers.orders import Json

_TITLES = {
    "ttft": ("Time to First Token", "TTFT"),
    "tpot": ("Time per Output Token (excl. 1st token)", "TPOT"),
    "itl": ("Inter-token Latency", "ITL"),
    "e2el": ("End-to-end Latency", "E2EL"),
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
    "request_goodput": "Request goodput (req/s):",
    "output_throughput": "Output token throughput (tok/s):",
    "max_output_tokens_per_s": "Peak output token throughput (tok/s):",
    "max_concurrent_requests": "Peak concurrent requests:",
    "total_token_throughput": "Total token throughput (tok/s):",
}


class Wanted:
    """What the flags ask of the result, checked before any load is sent."""

    def __init__(self, flags: Namespace) -> None:
        default = "e2el" if flags.backend == "openai-embeddings" else "ttft,tpot,itl"
        self.metrics = (flags.percentile_metrics or default).split(",")
        for metric in set(self.metrics) - _TITLES.keys():
            raise InputError(
                f"we cannot honour --percentile-metrics {metric}; choose from {', '.join(_TITLES)}."
            )
        try:
            self.percents = [float(percent) for percent in flags.metric_percentiles.split(",")]
            self.limits_ms = {
                name: float(ms) for name, ms in pairs(flags.goodput, "--goodput", ":").items()
            }
        except ValueError:
            raise InputError("--metric-percentiles and --goodput take numbers.") from None
        if not all(0 <= p <= 100 for p in self.percents) or self.limits_ms.keys() - {
            "ttft",
            "tpot",
            "e2el",
        }:
            raise InputError(
                "--metric-percentiles go from 0 to 100, and --goodput takes ttft, tpot and e2el."
            )


def result_of(
    flags: Namespace, wanted: Wanted, records: pd.DataFrame, summary: Json, model: str | None
) -> Json:
    records = records[~records["warmup"]]
    ok = (records["status"] == "ok").to_numpy()

    def span_s(since: str, until: str) -> Any:
        return (records[f"{until}_ns"] - records[f"{since}_ns"]).to_numpy(
            float, na_value=np.nan
        ) / 1e9

    inputs, outputs = (
        records[f"{kind}_tokens"].to_numpy(int, na_value=0) for kind in ("input", "output")
    )
    ttfts, latencies = span_s("sent", "first_token"), span_s("sent", "last_token")
    itls = [
        _gaps_s(*row)
        for row in zip(records["chunk_offset_ns"], records["chunk_choice"], strict=True)
    ]
    choices = np.array(
        [1 if each is None else len(set(each)) for each in records["chunk_choice"]], int
    )
    tpots = np.array([gaps.sum() for gaps in itls]) / np.where(
        outputs > choices, outputs - choices, np.nan
    )
    samples = {"ttft": ttfts[ok], "tpot": tpots[ok], "e2el": latencies[ok]}
    samples["itl"] = np.concatenate(
        [[], *(gaps for gaps, good in zip(itls, ok, strict=True) if good)]
    )
    duration = (
        (records["end_ns"].max() - records["due_ns"].min()) / 1e9 if len(records) else math.inf
    )
    good = np.all(
        [np.nan_to_num(samples[name]) * 1000 <= limit for name, limit in wanted.limits_ms.items()],
        axis=0,
    )
    ticks = [
        sent + offsets
        for sent, offsets in zip(
            records["sent_ns"][ok], records["chunk_offset_ns"][ok], strict=True
        )
    ]
    seconds = (np.concatenate([np.zeros(0, np.int64), *ticks]) - summary["start_ns"]).clip(
        0
    ) // 10**9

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
        "max_output_tokens_per_s": float(np.bincount(seconds, minlength=1).max()),
        "max_concurrent_requests": summary["streams"]["open"]["max"],
        "rtfx": 0.0,
        "tokenstorm_valid": summary["validity"]["valid"],
    }
    for metric in wanted.metrics:
        values = samples[metric][~np.isnan(samples[metric])] * 1000
        figures = (
            [
                values.mean(),
                np.median(values),
                values.std(),
                *np.percentile(values, wanted.percents),
            ]
            if len(values)
            else []
        )
        names = [
            f"{name}_{metric}_ms"
            for name in ("mean", "median", "std", *(f"p{p:g}" for p in wanted.percents))
        ]
        result |= dict.fromkeys(names) | dict(zip(names, figures, strict=False))
    if flags.save_detailed:
        result |= {
            "input_lens": inputs.tolist(),
            "output_lens": (outputs * ok).tolist(),
            "ttfts": np.nan_to_num(ttfts).tolist(),
            "itls": [gaps.tolist() for gaps in itls],
            "start_times": (records["started_ns"].to_numpy(float) / 1e9).tolist(),
            "generated_texts": records["output_text"].fillna("").tolist(),
            "errors": records["error"].fillna("").tolist(),
        }
    return result


def _gaps_s(offsets_ns: Any, choices: Any) -> Any:
    each = (
        [offsets_ns]
        if choices is None
        else [offsets_ns[choices == choice] for choice in set(choices)]
    )
    return np.concatenate([np.diff(offsets) for offsets in each]) / 1e9


def result_text(result: Json, wanted: Wanted) -> str:
    def line(label: str, value: Any) -> str:
        return (
            f"{label:<40} "
            f"{'n/a' if value is None else f'{value:.2f}' if isinstance(value, float) else value}"
        )

    lines = [" Serving Benchmark Result ".center(50, "=")]
    lines += [
        line(label, result[key])
        for key, label in _TOTALS.items()
        if result[key] not in (None, "inf")
    ]
    for metric, (title, short) in _TITLES.items():
        if metric in wanted.metrics:
            names = ("mean", "median", *(f"p{p:g}" for p in wanted.percents))
            lines += [
                title.center(50, "-"),
                *(
                    line(f"{n.capitalize()} {short} (ms):", result[f"{n}_{metric}_ms"])
                    for n in names
                ),
            ]
    return "\n".join([*lines, "=" * 50])


def save(flags: Namespace, result: Json) -> Path:
    cap = f"-concurrency{flags.max_concurrency}" if flags.max_concurrency else ""
    model = PurePath(result["model_id"] or "model").name
    name = (
        flags.result_filename
        or f"{flags.label or flags.backend}-{flags.request_rate}qps{cap}-{model}-{result['date']}.json"
    )
    path = Path(flags.result_dir or "", name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a" if flags.append_result else "w", encoding="utf-8") as file:
            file.write("\n" * bool(file.tell()) + json.dumps(result))
    except OSError as error:
        raise StorageError(
            f"cannot write {path}: {error.strerror}. The run folder has all the results."
        ) from None
    return path
