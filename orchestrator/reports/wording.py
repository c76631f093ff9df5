"""A summary in plain words, for the terminal and the HTML report alike."""

from collections.abc import Iterator

from orchestrator.console import counted
from workers.orders import Json

LIMIT_NAMES = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "max_itl_ms": "longest ITL",
    "e2e_ms": "end to end",
}
_OTHER_MISSES = {"failed": "failed", "unfinished": "unfinished", "held_back": "never got a slot"}
SIMULATED = "SIMULATED: these figures come from the built-in simulator, not from a real model."


def number(value: float | None) -> str:
    """About three significant digits, and every whole one."""
    if value is None:
        return "-"
    if abs(value) >= 100 or not value:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.2g}"


def percent(share: float | None) -> str:
    """Never rounded to 0% or 100% unless it is."""
    if share is None:
        return "-"
    if not 0 < share < 1:
        return f"{share:.0%}"
    places = next((places for places in (1, 2, 3) if 0 < round(share * 100, places) < 100), 4)
    return f"{share * 100:.{places}f}".removesuffix(".0") + "%"


def facts(summary: Json) -> Iterator[tuple[str, str]]:
    yield "Requests", _requests_line(summary)
    yield "Throughput", _throughput_line(summary["throughput"])
    yield "Streams", _streams_line(summary["streams"])
    if ok := summary["requests"]["ok"]:
        yield "Tokens", _tokens_line(summary["tokens"], ok)
    if server := summary["server"]:
        yield "Server", _server_line(server)
    if gpus := summary["gpus"]:
        yield "GPUs", _gpu_line(gpus)


def _requests_line(summary: Json) -> str:
    counts = dict(summary["requests"])
    line = f"{counts.pop('planned'):,} in {number(summary['window_s'])} s: "
    parts = [f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items() if count]
    line += ", ".join(parts) or "none"
    if summary["failure_share"] is not None:
        line += f" ({percent(summary['failure_share'])} failed)"
    if summary["retries"]:
        line += f"; {summary['retries']:,} retried on a fresh connection"
    return line


def _throughput_line(throughput: Json) -> str:
    rate = {name.removesuffix("_per_s"): number(value) for name, value in throughput.items()}
    return (
        f"{rate['requests']} requests/s of {rate['offered']} offered; "
        f"{rate['input_tokens']} tokens/s in, {rate['output_tokens']} out"
    )


def _streams_line(streams: Json) -> str:
    waiting, decoding = (number(streams[phase]["mean"]) for phase in ("waiting", "decoding"))
    asked = f" of {streams['asked']:,} allowed" if streams["asked"] else ""
    return (
        f"{waiting} waiting and {decoding} decoding on average; "
        f"at most {streams['open']['max']:,} open{asked}"
    )


def _tokens_line(tokens: Json, requests: int) -> str:
    names = {"input": "in", "output": "out", "cached": "cached", "reasoning": "reasoning"}
    each = [f"{number(tokens[k] / requests)} {name}" for k, name in names.items() if tokens[k]]
    return f"{', '.join(each) or 'none'} per request (counts: {', '.join(tokens['sources'])})"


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
    if (theirs := server["output_tokens"]) is not None:
        parts.append(
            f"counted {theirs:,.0f} output tokens to our {server['our_output_tokens']:,.0f}"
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


def error_kind(error: Json) -> str:
    if error["status"] == "http_error":
        return f"HTTP {error['http_status']}"
    return str(error["status"]).replace("_", " ")


def limits_text(limits: dict[str, float]) -> str:
    return " and ".join(f"{LIMIT_NAMES[name]} ≤ {limit:,g} ms" for name, limit in limits.items())


def slo_line(slo: Json) -> str:
    results = {"pass": "SLO met", "fail": "SLO MISSED"}
    result = results.get(slo["result"], f"SLO inconclusive, since {slo['why']}")
    if slo["attainment"] is None:
        return f"{result}."
    low, high = map(percent, slo["interval"])
    line = (
        f"{result}: {percent(slo['attainment'])} of requests ({low} to {high}) "
        f"had {limits_text(slo['limits'])}, and {percent(slo['target'])} must. "
        f"Goodput {number(slo['goodput_per_s'])}/s."
    )
    misses = [
        f"{count:,} " + (_OTHER_MISSES.get(name) or f"over the {LIMIT_NAMES[name]} limit")
        for name, count in slo["misses"].items()
    ]
    return f"{line} Misses: {', '.join(misses)}." if misses else line


def trust_lines(summary: Json) -> list[str]:
    validity, requests = summary["validity"], summary["requests"]
    lines = [summary["state_detail"]] if summary["state"] == "target_died" else []
    if not requests["ok"] and (summary["errors"] or not requests["cancelled"]):
        lines.append("No request succeeded.")
    if not validity["valid"]:
        return [*lines, "INVALID measurement: do not rely on these figures.", *validity["reasons"]]
    return lines or ["Valid measurement: our own delay did not change the figures."]
