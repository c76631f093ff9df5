"""A run's charts. Each draws a bounded number of points, whatever the size of the run."""

import math
from itertools import cycle

import numpy as np

from orchestrator.columns.chunks import BIN_S
from orchestrator.columns.digest import SLOWEST
from orchestrator.columns.percentiles import Floats, Ints, percentiles
from orchestrator.columns.rows import Metric, Rows, only
from orchestrator.columns.sections import Values
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.groups import spans_s
from orchestrator.reducer.server_side import gauge
from orchestrator.reports import charts
from orchestrator.reports.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, figure, trace
from orchestrator.reports.sentences import event_name
from orchestrator.store.summary import Summary
from workers.model.record import FAILURES
from workers.model.target import Json

_MOST_BINS, _MOST_DOTS, _MOST_TICKS = 240, 3000, 600
_NINES = {0.301: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
_TAILS: dict[str, list[tuple[str, Metric, str]]] = {
    "ttft_ms": [("TTFT", "ttft", BLUE), ("from due", "ttft_from_due", ORANGE)],
    "tpot_ms": [("TPOT", "tpot", GREEN), ("ITL", "itl", PURPLE)],
    "e2e_ms": [("End to end", "e2e", BLUE), ("from due", "e2e_from_due", ORANGE)],
}
_TICK: Json = {"symbol": "line-ns", "size": 12, "line": {"width": 1, "color": BLUE}}


def chain_parts(summary: Summary) -> Json | None:
    """Each chain's mean session as one bar, with a part for each step."""
    steps = [
        (row, *step)
        for row, chain in enumerate(summary.chains.values())
        for step in chain.steps.items()
    ]
    traces = [
        charts.bars(name, [step.duration_ms.mean or 0], [row], colour)
        | {"orientation": "h", "width": 0.6}
        for (row, name, step), colour in zip(steps, cycle(charts.PALETTE), strict=False)
    ]
    down = charts.row_axis("", list(summary.chains)) | {"range": [len(summary.chains) - 0.5, -0.5]}
    chart = figure(traces, "mean session, ms", down, 130 + 40 * len(summary.chains))
    return chart and charts.with_bar_mode(chart, "stack")


def tails(run: Analysis) -> list[Json | None]:
    """Latency against percentile, on an axis that gives each further nine the same room."""
    drawn: list[Json | None] = []
    axis = {"title": "percentile", "tickangle": 0}
    ticks = {"tickvals": list(_NINES), "ticktext": list(_NINES.values())}
    for limit, lines in _TAILS.items():
        curves = [_tail(run, *line) for line in lines]
        if limit in run.common_limits and (nines := curves[0]["x"]):
            name = f"{curves[0]['name']} SLO"
            curves.append(charts.limit_line(name, nines, run.common_limits[limit]))
        drawn.append(figure(curves, axis | ticks, "ms", 290))
    return drawn


def _tail(run: Analysis, name: str, metric: Metric, colour: str) -> Json:
    samples = run.digest.itl if metric == "itl" else run.latencies(metric)
    if not len(samples):
        return trace(name, [], [], colour)
    nines = np.linspace(0, min(5, math.log10(max(2, len(samples)))), 80)
    percents = 100 - 100 / 10**nines
    labels = [f"p{percent:.4g}" for percent in percents]
    dash = "dot" if metric.endswith("_from_due") else "solid"
    return trace(name, nines, percentiles(samples, percents), colour, dash=dash, labels=labels)


def over_time(run: Analysis, summary: Summary) -> Json | None:
    if not (end_s := run.end_s):
        return None
    bins_wanted = min(_MOST_BINS, max(12, len(run.requests) // 15))
    merged = math.ceil(end_s / bins_wanted / BIN_S)
    width_s = merged * BIN_S
    edges = np.arange(max(2, math.ceil(end_s / width_s)) + 1) * width_s
    at_s = edges[:-1] + width_s / 2

    def rate(name: str, times_s: Values, colour: str, dash: str = "solid") -> Json:
        counts = sum(run.requests.map(lambda rows: np.histogram(times_s(rows), edges)[0]))
        return trace(name, at_s, np.asarray(counts) / width_s, colour, dash=dash)

    def bin_of(rows: Rows) -> Ints:
        return (rows.due_s // width_s).astype(np.int64)

    def latency(name: str, column: Metric, colour: str) -> list[Json]:
        def values(rows: Rows) -> Floats:
            unfinished = rows.where("status", "unfinished") & column.startswith("ttft")
            return only(rows.answered | unfinished, rows[column])

        bins = run.requests.samples_by(bin_of, range(len(at_s)), values)
        each = map(bins.pop, range(len(at_s)))
        p50, p99 = np.transpose([percentiles(s, [50, 99]) if s else [np.nan] * 2 for s in each])
        return [
            trace(f"{name} p50", at_s, p50, colour) | {"connectgaps": True},
            trace(f"{name} p99", at_s, p99, colour, dash="dot") | {"connectgaps": True},
        ]

    def streams(phase: str, colour: str) -> Json:
        means = sum(run.requests.map(lambda rows: _mean_open(*spans_s(rows, phase), edges)))
        return trace(phase, at_s, np.abs(means).round(3), colour)

    def server(name: str, metric: str, colour: str, scale: float = 1, dash: str = "solid") -> Json:
        times_s, values = gauge(run, metric)
        every = 1 + len(values) // (4 * _MOST_BINS)
        return trace(name, times_s[::every].clip(0), values[::every] * scale, colour, dash=dash)

    fine, streamed = run.digest.token_bins, run.requests.total(lambda r: r.chunks) > 0
    failed = rate("failed", lambda r: r.end_s[r.where("status", *FAILURES)], RED)
    tokens = np.bincount(np.arange(len(fine)) // merged, fine, len(at_s))[: len(at_s)]
    stack = {
        "requests/s": [
            rate("offered", lambda r: r.due_s, GREY, "dot"),
            rate("succeeded", lambda r: r.end_s[r.where("status", "ok")], BLUE),
            *([failed] if any(failed["y"]) else []),
        ],
        "tokens/s": [trace("output", at_s, tokens / width_s, GREEN)],
        "streams": [
            streams("waiting", ORANGE),
            streams("decoding", BLUE),
            server("server's queue", "waiting", ORANGE, dash="dot"),
            server("server's batch", "running", BLUE, dash="dot"),
        ],
        "TTFT, ms": latency("from due,", "ttft_from_due", BLUE),
        "TPOT, ms": latency("TPOT", "tpot", GREEN),
        "end to end, ms": [] if streamed else latency("from due,", "e2e_from_due", PURPLE),
        "%": [
            server("KV cache in use", "kv_cache_use", PURPLE, 100),
            server("GPUs busy", "gpu_utilization", GREEN, 100),
        ],
        "W": [server("GPU power", "gpu_power_w", ORANGE)],
    }
    outside = [(0, run.window_s[0]), (run.window_s[1], end_s)]
    marks = [(event.at_s, event_name(event)) for event in summary.events]
    return charts.panels(stack, "seconds from the start", outside, marks)


def _mean_open(since_s: Floats, until_s: Floats, edges: Floats) -> Floats:
    def passed(times_s: Floats) -> Floats:
        """The seconds that have gone by since each of the times, summed, at each edge."""
        ordered = np.sort(times_s)
        before = np.searchsorted(ordered, edges)
        return np.asarray(before * edges - np.append(0, ordered.cumsum())[before])

    return np.asarray(np.diff(passed(since_s) - passed(until_s)) / np.diff(edges))


def ttft_by_length(run: Analysis) -> Json | None:
    every = 1 + run.measured // _MOST_DOTS
    some = run.requests.map(
        lambda r: np.stack([r.input_tokens[::every], r.latency("ttft")[::every]])
    )
    pairs = np.hstack(some)
    tokens, ttfts_ms = pairs[:, ~np.isnan(pairs[1])]
    dots = trace("TTFT", tokens, ttfts_ms, BLUE, "markers", size=5, opacity=0.5)
    return figure([dots], "prompt tokens", "TTFT, ms")


def slowest(run: Analysis) -> Json | None:
    traces, requests = [], run.digest.slowest[:SLOWEST][::-1]
    for row, request in enumerate(requests):
        ticks_ms = np.array(request.chunks_ms.tolist() or [request.e2e_from_due_ms])
        ticks_ms = ticks_ms[np.unique(np.linspace(0, len(ticks_ms) - 1, _MOST_TICKS).astype(int))]
        for each in (
            trace("waiting", [0, ticks_ms[0]], [row, row], ORANGE),
            trace("tokens", ticks_ms, [row] * len(ticks_ms), BLUE, "markers", **_TICK),
        ):
            traces.append(each | {"showlegend": row == 0, "legendgroup": each["name"]})
    names = [f"#{request.request_id.rpartition('-')[2]}" for request in requests]
    bare = {"showgrid": False, "range": [-0.7, len(names) - 0.3]}
    return figure(traces, "ms from the due time", charts.row_axis("request", names) | bare)
