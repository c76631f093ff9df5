"""summary.json: every figure of a run. docs/results.md describes each field."""

from typing import Any

import numpy as np

from orchestrator.errors import Exit
from orchestrator.reducer import slo
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.chunks import BIN_S
from orchestrator.reducer.digest import DELIVERING
from orchestrator.reducer.oddities import oddities
from orchestrator.reducer.percentiles import Floats, Mask, distribution
from orchestrator.reducer.server_side import gpu_figures, server_figures
from orchestrator.reducer.validity import judge_validity
from orchestrator.run.manifest import FORMAT_VERSION
from workers.orders import Json
from workers.records import FAILURES, STATUSES

SUMMARY = "summary.json"
_METRICS = (
    "ttft",
    "first_answer",
    "tpot",
    "itl",
    "e2e",
    "ttft_from_due",
    "e2e_from_due",
    "connect",
)
_GROUPINGS = {"header": "header_value"}  # and the column that each goes by
_GROUPINGS |= {name: name for name in ("url", "peer", "dataset", "stage", "turn")}
_MOST_GROUPS = 64


def summarise(run: Analysis) -> Json:
    manifest = run.manifest
    reasons, warnings, client_limited = judge_validity(run)
    server, disagreements = server_figures(run)
    warnings = [*manifest.warnings, *oddities(run), *disagreements, *warnings]
    if growth := slo.queue_growth(run):
        warnings.append(
            f"The queue was still growing, by {growth:,.0f} ms of waiting each second: the server "
            "does not keep up with this load, and a longer run would show worse latencies."
        )
    intervals, needed = slo.latency_intervals(run, bool(growth))
    counts: dict[str, int] = {
        status: int((run.measured & run.where("status", status)).sum()) for status in STATUSES
    }
    counts["lost"], counts["unsent"] = run.missing
    failed = sum(counts[status] for status in FAILURES)
    throughput = _throughput(run)
    latencies = {m: run.digest.itl if m == "itl" else run.samples(m)[1] for m in _METRICS}
    return {
        "format_version": FORMAT_VERSION,
        "run_id": manifest.run_id,
        "state": "incomplete" if manifest.state == "running" else manifest.state,
        "state_detail": manifest.state_detail,
        "simulated": manifest.simulated,
        "start_ns": manifest.start_ns,
        "labels": manifest.scenario["output"]["labels"],
        "validity": {
            "valid": not reasons,
            "reasons": reasons,
            "warnings": warnings,
            "client_limited": client_limited,
        },
        "requests": {"planned": sum(counts.values()), **counts},
        "failure_share": failed / (failed + counts["ok"]) if failed + counts["ok"] else None,
        "held_back": run.held_back,
        "retries": int(run["retries"][run.measured].sum()),
        "errors": _errors(run),
        "latency_ms": {metric: distribution(samples) for metric, samples in latencies.items()}
        | {"send_lag": distribution(run["send_lag"][run.measured])},
        "lower_bounds": counts["unfinished"] > 0,
        "intervals_ms": intervals,
        "requests_needed": needed,
        "queue_growth_ms_per_s": growth,
        "window_s": round(run.window_s[1] - run.window_s[0], 6),
        "throughput": throughput,
        "tokens": _tokens(run),
        "streams": _streams(run),
        "slo": slo.judge_slo(run, bool(growth)),
        "groups": _groups(run),
        "server": server,
        "gpus": gpu_figures(run, throughput["output_tokens_per_s"]),
        "slowest": [
            {name: request[name] for name in ("request_id", "trace_id", "e2e_from_due_ms")}
            for request in run.digest.slowest
        ],
    }


def exit_code(summary: Json) -> Exit:
    requests = summary["requests"]
    if summary["state"] == "interrupted":
        return Exit.INTERRUPTED
    excused = requests["cancelled"] + requests["client_error"] + requests["lost"]
    ended = requests["planned"] - requests["unsent"] - excused
    # With every slot held by the warm-up, a whole run can pass with no request of its own.
    fruitless = not requests["ok"] and (ended or (summary["state"] == "complete" and not excused))
    if summary["state"] == "target_died" or fruitless:
        return Exit.TARGET_FAILED
    if not summary["validity"]["valid"]:
        return Exit.INVALID
    return Exit.MISSED if summary["slo"] and summary["slo"]["result"] == "fail" else Exit.OK


def _throughput(run: Analysis, rows: Mask | None = None) -> Json:
    rows = np.ones(len(run.ok), bool) if rows is None else rows
    delivering = rows & run.where("status", *DELIVERING)
    prefilled = run.inside("prefilled_s")
    offered = run.manifest.offered_per_s
    if offered is None or not rows.all() or run.manifest.state != "complete":
        offered = run.per_s((rows & run.measured).sum())
    return {
        "offered_per_s": offered,
        "requests_per_s": run.per_s((rows & run.where("status", "ok") & run.inside("end_s")).sum()),
        "input_tokens_per_s": run.per_s(np.nansum(run["input_tokens"][delivering & prefilled])),
        "output_tokens_per_s": run.per_s(run["window_tokens"][delivering].sum()),
    }


def _stage_throughput(run: Analysis, number: int) -> Json:
    """What happened during a stage, whichever stage the requests were due in."""
    spans = [stage for stage in run.manifest.stages if stage.number == number]
    since_s, until_s = spans[0].start_s, min(spans[-1].end_s, run.window_s[1])

    def during(column: str) -> Mask:
        return np.asarray((run[column] >= since_s) & (run[column] < until_s))

    bins = run.digest.token_bins
    delivered = np.interp(
        [since_s, until_s], np.arange(len(bins) + 1) * BIN_S, np.append(0, bins.cumsum())
    )
    amounts = {
        "offered_per_s": during("due_s").sum(),
        "requests_per_s": (during("end_s") & run.where("status", "ok")).sum(),
        "input_tokens_per_s": np.nansum(
            run["input_tokens"][during("prefilled_s") & run.where("status", *DELIVERING)]
        ),
        "output_tokens_per_s": delivered[1] - delivered[0],
    }
    return {
        name: float(n / (until_s - since_s)) if until_s > since_s else None
        for name, n in amounts.items()
    }


def _tokens(run: Analysis) -> Json:
    """Totals over the successful requests."""
    totals: Json = {}
    for kind in ("input", "output", "cached", "reasoning"):
        counts = run[f"{kind}_tokens"][run.ok]
        totals[kind] = None if np.isnan(counts).all() else int(np.nansum(counts))
    sources = run.digest.requests["token_count_source"][run.ok].value_counts()
    return totals | {"sources": {str(name): int(count) for name, count in sources.items() if count}}


def _errors(run: Analysis) -> list[Json]:
    failures = run.digest.requests[run.measured & run.where("status", *FAILURES)]
    kinds = failures.groupby(["status", failures["http_status"].fillna(0)], observed=True)
    found = [
        {
            "status": status,
            "http_status": int(code) or None,  # type: ignore[call-overload]
            "count": len(group),
            "message": next(iter(group["error"].dropna().astype(str).mode()), ""),
        }
        for (status, code), group in kinds
    ]
    return sorted(found, key=lambda kind: -kind["count"])


def phases(run: Analysis) -> dict[str, tuple[Floats, Floats]]:
    """When each sent request began and ended waiting for its first token, and decoding."""
    sent = ~np.isnan(run["sent_s"])
    sent_s, end_s = run["sent_s"][sent], run["end_s"][sent]
    first_s = np.fmin(run["first_token_s"][sent], end_s)
    return {"waiting": (sent_s, first_s), "decoding": (first_s, end_s), "open": (sent_s, end_s)}


def _streams(run: Analysis) -> Json:
    """How many streams were really open in the window, beside how many were asked for."""
    streams: Json = {"asked": run.manifest.scenario["load"]["concurrency"]}
    for phase, spans in phases(run).items():
        since_s, until_s = (np.clip(times, *run.window_s) for times in spans)
        opened, closed = np.sort(since_s), np.sort(until_s)
        at_once = np.arange(1, len(opened) + 1) - np.searchsorted(closed, opened, side="right")
        streams[phase] = {
            "mean": run.per_s((until_s - since_s).sum()),
            "max": int(at_once.max(initial=0)),
        }
    return streams


def _groups(run: Analysis) -> Json:
    """Figures for each value of anything that had several."""
    groups: Json = {}
    for grouping, column in _GROUPINGS.items():
        sizes = run.digest.requests[column][run.measured].value_counts()
        values: list[Any] = sorted(sizes[sizes > 0].index[:_MOST_GROUPS])
        if len(values) > (0 if grouping in ("header", "dataset", "stage") else 1):
            groups[grouping] = {
                value if isinstance(value, str) else str(int(value)): _group(run, column, value)
                for value in values
            }
    return groups


def _group(run: Analysis, column: str, value: Any) -> Json:
    rows = run.where(column, value)
    requests, ok = int((rows & run.measured).sum()), rows & run.ok
    throughput = _stage_throughput(run, value) if column == "stage" else _throughput(run, rows)
    return {
        "requests": requests,
        "ok": int(ok.sum()),
        "failed": int((rows & run.measured & run.where("status", *FAILURES)).sum()),
        "latency_ms": {m: distribution(run.samples(m, rows)[1]) for m in slo.HEADLINE_METRICS},
        "throughput": throughput,
        "attainment": slo.attainment(run, rows),
    }
