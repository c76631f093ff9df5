"""One load from one tool against the referee, and the tool's errors against the truth."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scripts.benchmarks.meter import CLIENT_CORE, SERVER_CORE, TOKENSTORM, Usage, measure
from scripts.benchmarks.referee import referee

Figures = dict[str, float]


@dataclass(frozen=True)
class Load:
    rate: float
    tokens: int = 256
    seconds: float = 15
    itl_ms: float = 20
    tls: bool = False
    env: dict[str, str] = field(default_factory=dict)  # the referee's
    keys: tuple[str, ...] = ()  # tokenstorm's

    @property
    def requests(self) -> int:
        return round(self.rate * self.seconds)

    def tiny(self) -> "Load":
        return replace(self, rate=40, tokens=min(self.tokens, 4), seconds=0.5, itl_ms=5)


@dataclass(frozen=True)
class Tool:
    command: Callable[[Load, str, Path], list[Any]]  # given the URL and a folder for results
    reported: Callable[[Path, pd.DataFrame], Figures]  # at least ttft_p99 and gap_p99


def trial(tool: Tool, load: Load) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        most_s = int(load.seconds + load.tokens * load.itl_ms / 1000 + 240)
        with referee(
            folder, 100, load.itl_ms, env=load.env, pin=SERVER_CORE, most_s=most_s, tls=load.tls
        ) as server:
            command = [*CLIENT_CORE, *tool.command(load, server.url, folder)]
            usage = measure(command, folder / "log", most_s)
        # Whatever a tool sends first to try the server is not part of the load.
        truth = server.truth.sort_values("arrived_ns").tail(load.requests)
        try:
            reported = tool.reported(folder, truth)
        except (OSError, StopIteration):
            raise RuntimeError((folder / "log").read_text()[-3000:]) from None

    first_ns, last_ns = truth["arrived_ns"].min(), truth["last_ns"].max()
    true_ttft = truth["ttft_ms"][truth["tokens"] > 0].quantile(0.99)
    return reported | {
        "cpu_us": usage.cpu_s(first_ns, last_ns) / truth["tokens"].sum() * 1e6,
        "client_cpu_us": usage.cpu_s(first_ns, last_ns, "client") / truth["tokens"].sum() * 1e6,
        "settled_cpu_us": _settled_cpu_us(usage, truth),
        "chunks_per_s": _peak_chunks_per_s(truth),
        "ttft_error": abs(reported["ttft_p99"] - true_ttft),
        "ttft_error_from_start": abs(reported.get("ttft_p99_from_start", np.nan) - true_ttft),
        "gap_error": abs(reported["gap_p99"] - server.gaps_ms["itl_p99_ms"]),
        "true_ttft": true_ttft,
        "true_gap": server.gaps_ms["itl_p99_ms"],
        "rate": (len(truth) - 1) / (truth["arrived_ns"].max() - first_ns) * 1e9,
        "start_s": (first_ns - usage.began_ns) / 1e9,
        "client_mb": usage.megabytes("client"),
    }


def _settled_cpu_us(usage: Usage, truth: pd.DataFrame) -> float:
    """For a chunk in the second half of the arrivals, when hardly a connection is opened."""
    since_ns, until_ns = truth["arrived_ns"].quantile([0.5, 0.95])
    chunks = _peak_chunks_per_s(truth) * (until_ns - since_ns) / 1e9
    return usage.cpu_s(since_ns, until_ns) / chunks * 1e6 if chunks else np.nan


def _peak_chunks_per_s(truth: pd.DataFrame) -> float:
    """What the referee sent in the middle of the load, each request's tokens being evenly spread."""
    at_ns = np.linspace(*truth["arrived_ns"].quantile([0.5, 0.95]))
    sending = truth[truth["tokens"] > 1]
    paces = (sending["tokens"] - 1) / (sending["last_ns"] - sending["first_ns"]) * 1e9
    return np.mean(
        [paces[(sending["first_ns"] <= at) & (at < sending["last_ns"])].sum() for at in at_ns]
    )


def _our_command(load: Load, url: str, folder: Path) -> list[Any]:
    return [
        *TOKENSTORM,
        "run",
        f"target.url={url}",
        *([f"target.ca_file={folder}/ca.pem"] if load.tls else []),
        "dataset.input_tokens=256",
        f"dataset.output_tokens={load.tokens}",
        f"load.rate={load.rate}",
        f"load.requests={load.requests}",
        f"output.dir={folder}/run",
        *load.keys,
    ]


def _our_figures(folder: Path, truth: pd.DataFrame) -> Figures:
    summary = json.loads((folder / "run/summary.json").read_text())
    records = pd.read_parquet(folder / "run/requests.parquet", dtype_backend="pyarrow")
    both = records[records["status"] == "ok"].merge(truth, on="request_id")
    ttft_ms = (both["first_token_ns"] - both["sent_ns"]).astype(float) / 1e6
    latency = summary["latency_ms"]
    return {
        "ttft_p99": latency["ttft"]["p99"],
        "gap_p99": latency["itl"]["p99"] or np.nan,
        "ttft_p99_from_start": (both["first_token_ns"] - both["started_ns"]).quantile(0.99) / 1e6,
        "each_ttft_error": (ttft_ms - both["ttft_ms"]).abs().quantile(0.99),
        "send_lag": latency["send_lag"]["p99"],
        "planned_rate": summary["throughput"]["offered_per_s"],
        "valid": summary["validity"]["valid"],
        "ok_share": summary["requests"]["ok"] / summary["requests"]["planned"],
        "kernel_share": (both["clock"] == "kernel").mean(),
        "passed_share": (both["check"] == "passed").fillna(False).mean(),
        "streams": summary["streams"]["open"]["max"],
    }


OURS = Tool(_our_command, _our_figures)
