"""A run's charts. Each draws a bounded number of points, whatever the size of the run."""

import math

import numpy as np
import pandas as pd

from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.chunks import BIN_S
from orchestrator.reducer.percentiles import Floats, Mask, percentiles
from orchestrator.reducer.server_side import gauge
from orchestrator.reducer.summary import phases
from orchestrator.reports.charts import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    figure,
    limit_line,
    panels,
    row_axis,
    trace,
)
from workers.orders import Json
from workers.records import FAILURES

_MOST_BINS, _MOST_DOTS, _MOST_TICKS = 240, 3000, 600
_NINES = {0.301: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
_TAILS = {
    "ttft_ms": [("TTFT", "ttft", BLUE), ("from due", "ttft_from_due", ORANGE)],
    "tpot_ms": [("TPOT", "tpot", GREEN), ("ITL", "itl", PURPLE)],
    "e2e_ms": [("End to end", "e2e", BLUE), ("from due", "e2e_from_due", ORANGE)],
}
_TICK: Json = {"symbol": "line-ns", "size": 12, "line": {"width": 1, "color": BLUE}}


def tails(run: Analysis) -> list[Json | None]:
    """Latency against percentile, on an axis that gives each further nine the same room."""
    charts: list[Json | None] = []
    axis = {"title": "percentile", "tickangle": 0}
    ticks = {"tickvals": list(_NINES), "ticktext": list(_NINES.values())}
    for limit, lines in _TAILS.items():
        curves = [_tail(run, *line) for line in lines]
        if limit in run.slo.limits and (nines := curves[0]["x"]):
            curves.append(limit_line(f"{curves[0]['name']} SLO", nines, run.slo.limits[limit]))
        charts.append(figure(curves, axis | ticks, "ms", 290))
    return charts


def _tail(run: Analysis, name: str, metric: str, colour: str) -> Json:
    samples = run.digest.itl if metric == "itl" else run.samples(metric)[1]
    if not len(samples):
        return trace(name, [], [], colour)
    nines = np.linspace(0, min(5, math.log10(max(2, len(samples)))), 80)
    percents = 100 - 100 / 10**nines
    labels = [f"p{percent:.4g}" for percent in percents]
    dash = "dot" if metric.endswith("_from_due") else "solid"
    return trace(name, nines, percentiles(samples, percents), colour, dash=dash, labels=labels)


def over_time(run: Analysis) -> Json | None:
    if not (end_s := float(run["end_s"].max(initial=0))):
        return None
    bins_wanted = min(_MOST_BINS, max(12, len(run.ok) // 15))
    merged = math.ceil(end_s / bins_wanted / BIN_S)
    width_s = merged * BIN_S
    edges = np.arange(max(2, math.ceil(end_s / width_s)) + 1) * width_s
    at_s = edges[:-1] + width_s / 2
    ok, failed = run.where("status", "ok"), run.where("status", *FAILURES)

    def rate(name: str, column: str, rows: Mask | slice, colour: str, dash: str = "solid") -> Json:
        counts = np.histogram(run[column][rows], edges)[0]
        return trace(name, at_s, counts / width_s, colour, dash=dash)

    def latency(name: str, column: str, colour: str) -> list[Json]:
        by_bin = pd.Series(run[column][ok]).groupby((run["due_s"][ok] // width_s).astype(int))
        p50, p99 = (by_bin.quantile(share).reindex(range(len(at_s))) for share in (0.5, 0.99))
        return [
            trace(f"{name} p50", at_s, p50, colour) | {"connectgaps": True},
            trace(f"{name} p99", at_s, p99, colour, dash="dot") | {"connectgaps": True},
        ]

    def server(name: str, metric: str, colour: str, scale: float = 1, dash: str = "solid") -> Json:
        times_s, values = gauge(run, metric)
        every = 1 + len(values) // (4 * _MOST_BINS)
        return trace(name, times_s[::every].clip(0), values[::every] * scale, colour, dash=dash)

    spans, fine, streamed = phases(run), run.digest.token_bins, run["chunks"].any()
    tokens = np.bincount(np.arange(len(fine)) // merged, fine, len(at_s))[: len(at_s)]
    stack = {
        "requests/s": [
            rate("offered", "due_s", slice(None), GREY, "dot"),
            rate("succeeded", "end_s", ok, BLUE),
            *([rate("failed", "end_s", failed, RED)] if failed.any() else []),
        ],
        "tokens/s": [trace("output", at_s, tokens / width_s, GREEN)],
        "streams": [
            trace("waiting", at_s, _mean_open(*spans["waiting"], edges), ORANGE),
            trace("decoding", at_s, _mean_open(*spans["decoding"], edges), BLUE),
            server("server's queue", "waiting", ORANGE, dash="dot"),
            server("server's batch", "running", BLUE, dash="dot"),
        ],
        "TTFT, ms": latency("from due,", "ttft_from_due", BLUE),
        "TPOT, ms": latency("TPOT", "worst_tpot", GREEN),
        "end to end, ms": [] if streamed else latency("from due,", "e2e_from_due", PURPLE),
        "%": [
            server("KV cache in use", "kv_cache_use", PURPLE, 100),
            server("GPUs busy", "gpu_utilization", GREEN, 100),
        ],
        "W": [server("GPU power", "gpu_power_w", ORANGE)],
    }
    return panels(stack, "seconds from the start", [(0, run.window_s[0]), (run.window_s[1], end_s)])


def _mean_open(since_s: Floats, until_s: Floats, edges: Floats) -> Floats:
    def passed(times_s: Floats) -> Floats:
        """The seconds that have gone by since each of the times, summed, at each edge."""
        ordered = np.sort(times_s)
        before = np.searchsorted(ordered, edges)
        return np.asarray(before * edges - np.append(0, ordered.cumsum())[before])

    return np.asarray((np.diff(passed(since_s) - passed(until_s)) / np.diff(edges)).round(3))


def ttft_by_length(run: Analysis) -> Json | None:
    rows = np.flatnonzero(run.ok & ~np.isnan(run["ttft"]))
    rows = rows[:: 1 + len(rows) // _MOST_DOTS]
    dots = trace(
        "TTFT", run["input_tokens"][rows], run["ttft"][rows], BLUE, "markers", size=5, opacity=0.5
    )
    return figure([dots], "prompt tokens", "TTFT, ms")


def slowest(run: Analysis) -> Json | None:
    traces, requests = [], run.digest.slowest[:10][::-1]
    for row, request in enumerate(requests):
        ticks_ns = np.array(request["chunk_offset_ns"]) + (request["sent_ns"] - request["due_ns"])
        ticks_ms = ticks_ns / 1e6 if len(ticks_ns) else np.array([request["e2e_from_due_ms"]])
        ticks_ms = ticks_ms[np.unique(np.linspace(0, len(ticks_ms) - 1, _MOST_TICKS).astype(int))]
        for each in (
            trace("waiting", [0, ticks_ms[0]], [row, row], ORANGE),
            trace("tokens", ticks_ms, [row] * len(ticks_ms), BLUE, "markers", **_TICK),
        ):
            traces.append(each | {"showlegend": row == 0, "legendgroup": each["name"]})
    names = [f"#{request['request_id'].rpartition('-')[2]}" for request in requests]
    rows = row_axis("request", names) | {"showgrid": False, "range": [-0.7, len(names) - 0.3]}
    return figure(traces, "ms from the due time", rows)
