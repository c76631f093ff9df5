"""A summary in plain words and tables, for the terminal and the HTML report alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.console import counted, one_line
from workers.orders import Json

METRIC_NAMES = {
    "ttft": "TTFT",
    "first_answer": "First answer token",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2e": "End to end",
    "ttft_from_due": "TTFT from due",
    "e2e_from_due": "End to end from due",
    "send_lag": "Send lag (ours)",
    "connect": "Connect",
}
LIMIT_NAMES = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "max_itl_ms": "longest ITL",
    "e2e_ms": "end to end",
}
_OTHER_MISSES = {"failed": "failed", "unfinished": "unfinished", "held_back": "never got a slot"}
SIMULATED = "SIMULATED: these figures come from the built-in simulator, not from a real model."


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    links: list[str | None] | None = None  # for each row, within the folder of the page
    prose: bool = False  # the last column is text


def number(value: float | None) -> str:
    """About three significant digits, and every whole one."""
    if value is None:
        return "-"
    size = abs(value)
    return (
        f"{value:,.0f}"
        if size >= 100 or not size
        else f"{value:.1f}"
        if size >= 10
        else f"{value:.2f}"
        if size >= 0.1
        else f"{value:.2g}"
    )


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100% unless it is."""
    if share is None:
        return "-"
    places = next(
        (p for p in (1, 2, 3) if 0 < round(share * 100, p) < 100), 4 if 0 < share < 1 else 0
    )
    return f"{share * 100:.{places}f}".removesuffix(".0") + "%"


def requests_line(summary: Json) -> str:
    counts = {
        name: count for name, count in summary["requests"].items() if count and name != "planned"
    }
    parts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
    failed = (
        f" ({percent(summary['failure_share'])} failed)"
        if summary["failure_share"] is not None
        else ""
    )
    retries = (
        f"; {summary['retries']:,} retried on a fresh connection" if summary["retries"] else ""
    )
    whole = f"{summary['requests']['planned']:,} in {number(summary['window_s'])} s"
    return f"{whole}: {parts or 'none'}{failed}{retries}"


def facts(summary: Json) -> Iterator[tuple[str, str]]:
    rates, streams, tokens = summary["throughput"], summary["streams"], summary["tokens"]
    yield "Requests", requests_line(summary)
    yield (
        "Throughput",
        (
            f"{number(rates['requests_per_s'])} requests/s "
            f"of {number(rates['offered_per_s'])} offered; "
            f"{number(rates['input_tokens_per_s'])} tokens/s in, "
            f"{number(rates['output_tokens_per_s'])} out"
        ),
    )
    asked = f" of {streams['asked']:,} allowed" if streams["asked"] else ""
    yield (
        "Streams",
        (
            f"{number(streams['waiting']['mean'])} waiting and "
            f"{number(streams['decoding']['mean'])} decoding "
            f"on average; at most {streams['open']['max']:,} open{asked}"
        ),
    )
    if ok := summary["requests"]["ok"]:
        names = {"input": "in", "output": "out", "cached": "cached", "reasoning": "reasoning"}
        each = [
            f"{number(tokens[kind] / ok)} {name}" for kind, name in names.items() if tokens[kind]
        ]
        yield (
            "Tokens",
            f"{', '.join(each) or 'none'} per request (counts: {', '.join(tokens['sources'])})",
        )
    if server := summary["server"]:
        yield "Server", _server_line(server)
    if gpus := summary["gpus"]:
        yield "GPUs", _gpu_line(gpus)


def _server_line(server: Json) -> str:
    parts = [
        f"{number(server[name]['mean'])} {name}" for name in ("running", "waiting") if server[name]
    ]
    parts = [" and ".join(parts) + " on average"] if parts else []
    if server["kv_cache_use"]:
        parts.append(f"KV cache up to {percent(server['kv_cache_use']['max'])}")
    if server["prefix_cache_hit_share"] is not None:
        parts.append(f"{percent(server['prefix_cache_hit_share'])} prefix-cache hits")
    if server["preemptions"]:
        parts.append(counted(server["preemptions"], "preemption"))
    if server["output_tokens"] is not None:
        parts.append(
            f"counted {server['output_tokens']:,.0f} output "
            f"tokens to our {server['our_output_tokens']:,.0f}"
        )
    return "; ".join(parts)


def _gpu_line(gpus: Json) -> str:
    parts = [
        f"{number(gpus['output_tokens_per_s_per_gpu'])} output tokens/s on each of {gpus['count']}"
    ]
    if gpus["utilization"]:
        parts.append(f"{percent(gpus['utilization']['mean'])} busy")
    if gpus["joules_per_output_token"]:
        parts.append(f"{number(gpus['joules_per_output_token'])} J a token")
    if gpus["cost_per_million_output_tokens"]:
        parts.append(f"a million tokens cost {number(gpus['cost_per_million_output_tokens'])}")
    if gpus["sampled"] not in (0, gpus["count"]):
        parts.append(f"readings left out, since they cover {counted(gpus['sampled'], 'GPU')}")
    return "; ".join(parts)


def latency_table(summary: Json, *, full: bool) -> Table:
    """The short form leaves out the rows that only repeat another."""
    latencies = summary["latency_ms"]
    columns = (
        ["mean", "p50", "p90", "p95", "p99", "p99_9", "max"]
        if full
        else ["mean", "p50", "p90", "p99", "max"]
    )
    twins = {"first_answer": "ttft", "ttft_from_due": "ttft", "e2e_from_due": "e2e"}

    def shown(metric: str) -> bool:
        if full or not latencies[metric]["count"]:
            return bool(latencies[metric]["count"])
        twin = latencies.get(twins.get(metric, ""), {}).get("mean")
        return metric != "connect" and not (twin and latencies[metric]["mean"] < 1.05 * twin)

    def cell(metric: str, column: str) -> str:
        bound = "≥" if summary["lower_bounds"] and metric not in ("send_lag", "connect") else ""
        text, interval = (
            number(latencies[metric][column]),
            summary["intervals_ms"].get(metric, {}).get(column),
        )
        return (
            bound
            + text
            + (f" ({number(interval[0])} to {number(interval[1])})" if interval else "")
        )

    return Table(
        ["Latency, ms", *(column.replace("_", ".") for column in columns)],
        [
            [name, *(cell(m, column) for column in columns)]
            for m, name in METRIC_NAMES.items()
            if shown(m)
        ],
    )


def intervals_note(summary: Json) -> str | None:
    notes = []
    if any(any(each.values()) for each in summary["intervals_ms"].values()):
        notes.append("Brackets are 95% intervals.")
    if needed := summary["requests_needed"]:
        name = max(needed)
        notes.append(
            f"The run is too short to bound {name}: that takes {needed[name]:,} requests or more."
        )
    return " ".join(notes) or None


def group_tables(summary: Json) -> Iterator[Table]:
    groups = summary["groups"]
    for grouping, members in groups.items():
        if grouping == "peer" and len(members) == len(groups.get("url", ())):
            continue
        judged = summary["slo"] is not None
        header = [
            f"By {grouping}",
            "requests",
            "failed",
            "TTFT p50",
            "TTFT p99",
            "TPOT p50",
            "E2E p50",
            "tokens/s",
        ]
        yield Table(
            header + ["attainment"] * judged,
            [
                [
                    one_line(name, 60),
                    f"{group['requests']:,}",
                    f"{group['failed']:,}",
                    *(
                        number(group["latency_ms"][m][p])
                        for m, p in (
                            ("ttft", "p50"),
                            ("ttft", "p99"),
                            ("tpot", "p50"),
                            ("e2e", "p50"),
                        )
                    ),
                    number(group["throughput"]["output_tokens_per_s"]),
                    *[percent(group["attainment"])] * judged,
                ]
                for name, group in members.items()
            ],
        )


def error_kind(error: Json) -> str:
    return (
        f"HTTP {error['http_status']}"
        if error["status"] == "http_error"
        else error["status"].replace("_", " ")
    )


def limits_text(limits: dict[str, float]) -> str:
    return " and ".join(f"{LIMIT_NAMES[name]} ≤ {limit:,g} ms" for name, limit in limits.items())


def slo_line(slo: Json) -> str:
    result = {"pass": "SLO met", "fail": "SLO MISSED"}.get(
        slo["result"], f"SLO inconclusive, since {slo['why']}"
    )
    if slo["attainment"] is None:
        return f"{result}."
    misses = [
        f"{count:,} " + (_OTHER_MISSES.get(name) or f"over the {LIMIT_NAMES[name]} limit")
        for name, count in slo["misses"].items()
    ]
    return (
        f"{result}: {percent(slo['attainment'])} of requests ({percent(slo['interval'][0])} to "
        f"{percent(slo['interval'][1])}) had {limits_text(slo['limits'])}, "
        f"and {percent(slo['target'])} "
        f"must. Goodput {number(slo['goodput_per_s'])}/s."
        + (f" Misses: {', '.join(misses)}." if misses else "")
    )


def trust_lines(summary: Json) -> list[str]:
    validity, requests = summary["validity"], summary["requests"]
    lines = [summary["state_detail"]] if summary["state"] == "target_died" else []
    if not requests["ok"] and (summary["errors"] or not requests["cancelled"]):
        lines.append("No request succeeded.")
    if not validity["valid"]:
        return [*lines, "INVALID measurement: do not rely on these figures.", *validity["reasons"]]
    return lines or ["Valid measurement: our own delay did not change the figures."]
