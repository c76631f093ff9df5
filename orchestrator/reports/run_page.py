"""A run's report.html."""

import shlex
from dataclasses import asdict
from datetime import UTC, datetime

import msgspec
import yaml

from orchestrator.console import counted, one_line
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.percentiles import distribution
from orchestrator.reducer.slo import FAILURES_ALLOWED
from orchestrator.reports import run_charts, wording
from orchestrator.reports.page import Answer, Page, Section
from orchestrator.reports.tables import Table, group_tables, latency_table, traced_table
from orchestrator.reports.wording import number, percent
from orchestrator.scenario.read import all_keys, escaped
from orchestrator.scenario.schema import Scenario
from workers.orders import Json

_MOST_CLIENTS = 200
_NOT_REPEATED = ("output.dir", "dataset.salt")
_NO_SLO = "No SLO was set. Judge this run against one with: tokenstorm report DIR slo.ttft_ms=500"


def run_page(run: Analysis, summary: Json) -> Page:
    manifest = run.manifest
    models = dict.fromkeys(dataset.model or "the target" for dataset in manifest.datasets)
    return Page(
        f"Load test of {one_line(', '.join(models), 80)}",
        subtitle(manifest.start_ns, summary["labels"], manifest.load),
        [_trust(summary), _slo(summary["slo"]), _limit(summary)],
        _sections(run, summary) + scenario_sections("run", manifest.scenario),
        wording.SIMULATED if summary["simulated"] else None,
    )


def _sections(run: Analysis, summary: Json) -> list[Section]:
    errors = [
        [wording.error_kind(error), f"{error['count']:,}", one_line(error["message"], 500)]
        for error in summary["errors"]
    ]
    facts = [list(fact) for fact in wording.facts(summary)]
    return [
        Section("Warnings", lines=summary["validity"]["warnings"]),
        Section("Errors", tables=[Table(["Kind", "count", "message"], errors, prose=True)]),
        Section("Figures", tables=[Table(["", ""], facts, prose=True)]),
        Section(
            "Latency",
            wording.intervals_note(summary),
            [latency_table(summary, full=True)],
            run_charts.tails(run),
        ),
        Section("By group", "Latencies are in ms.", list(group_tables(summary))),
        Section(
            "Over time",
            "The shaded warm-up and drain lie outside the window.",
            charts=[run_charts.over_time(run)],
        ),
        Section(
            "Prompt length, and the slowest requests token by token",
            tables=[traced_table(summary)],
            charts=[run_charts.ttft_by_length(run), run_charts.slowest(run)],
        ),
        Section("Clients", tables=[_clients(run)]),
    ]


def subtitle(start_ns: int, labels: dict[str, str], *more: str) -> str:
    parts = [*more, f"{datetime.fromtimestamp(start_ns / 1e9, UTC):%Y-%m-%d %H:%M} UTC"]
    parts += [f"{name}: {value}" for name, value in labels.items()]
    return " · ".join(filter(None, parts))


def scenario_sections(command: str, scenario: Json) -> list[Section]:
    words, defaults = ["tokenstorm", command], asdict(Scenario())
    for key in all_keys():
        value, default = scenario, defaults
        for name in key.split("."):
            value, default = (value or {}).get(name), default[name]  # type: ignore[assignment]
        if value != default and key not in _NOT_REPEATED:
            words.append(f"{key}={_as_argument(value)}")
    note = "Secrets stand as ***." if "***" in str(words) else None
    return [
        Section("To repeat it", note, code=shlex.join(words)),
        Section("The whole scenario", code=yaml.safe_dump(scenario, sort_keys=False), folded=True),
    ]


def _as_argument(value: object) -> str:
    value = escaped(int(value) if isinstance(value, float) and value.is_integer() else value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _trust(summary: Json) -> Answer:
    sound = summary["validity"]["valid"] and summary["state"] != "target_died"
    tone = "good" if sound and summary["requests"]["ok"] else "bad"
    return Answer("Can the measurement be trusted?", tone, "\n".join(wording.trust_lines(summary)))


def _slo(slo: Json | None) -> Answer:
    question = "Was the SLO met?"
    if slo is None:
        return Answer(question, "unsure", _NO_SLO)
    tone = {"pass": "good", "fail": "bad"}.get(slo["result"], "unsure")
    return Answer(question, tone, wording.slo_line(slo))


def _limit(summary: Json) -> Answer:
    tone, text = _cause(summary)
    server = summary["server"] or {}
    if (cache := server.get("kv_cache_use")) and cache["max"] > 0.95:
        text += f" The KV cache was full, with {counted(server['preemptions'] or 0, 'preemption')}."
    return Answer("What limited it?", tone, text)


def _cause(summary: Json) -> tuple[str, str]:
    slo, streams, requests = summary["slo"], summary["streams"], summary["requests"]
    misses = slo["misses"] if slo and slo["result"] == "fail" else {}
    if summary["state"] == "target_died":
        return "bad", "The server died."
    if summary["validity"]["client_limited"]:
        return "bad", "Our own clients, not the server."
    if (failed := summary["failure_share"] or 0) > FAILURES_ALLOWED:
        commonest = wording.error_kind(summary["errors"][0])
        return "bad", f"Errors: {percent(failed)} of requests failed, most with {commonest}."
    if growth := summary["queue_growth_ms_per_s"]:
        grew = f"waiting grew by {number(growth)} ms each second"
        return "bad", f"The server's throughput: it did not keep up, and {grew}."
    if over := [(misses[key], name) for key, name in wording.LIMIT_NAMES.items() if key in misses]:
        count, name = max(over)
        return "bad", f"Latency: {counted(count, 'request')} went over the {name} limit."
    if not requests["ok"] or requests["unfinished"] or misses:
        return "unsure", "Unknown: not every request had finished when the run ended."
    if streams["asked"] and streams["open"]["max"] >= streams["asked"]:
        allowed = counted(streams["asked"], "stream")
        return "good", f"The {allowed} allowed. A search finds the server's own limit."
    return "good", "Nothing that shows: no sign of a growing queue. A search finds the limit."


def _clients(run: Analysis) -> Table:
    rows, length_ns = [], max(1.0, float(run["end_s"].max(initial=0)) * 1e9)
    worst_first = sorted(run.manifest.clients, key=lambda e: (not e.lost, -e.stalled_ns))
    for entry in worst_first[:_MOST_CLIENTS]:
        lag = distribution(run["send_lag"][run["client"] == entry.client])
        rows.append(
            [
                f"{entry.client} on {entry.node}",
                f"{lag['count']:,}",
                number(lag["p99"]),
                number(entry.longest_gap_ns / 1e6),
                percent(round(entry.cpu_ns / length_ns, 2)),
                f"{entry.clock_offset_ns / 1e6:+,.1f} ± {number(entry.clock_uncertainty_ns / 1e6)}",
                "lost" if entry.lost else "fine",
            ]
        )
    health = ["send lag p99, ms", "longest pause, ms", "CPU", "clock, ms", "state"]
    return Table(["Client", "requests", *health], rows)
