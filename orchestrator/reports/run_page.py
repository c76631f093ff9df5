"""A run's report.html."""

import shlex
from dataclasses import asdict
from datetime import UTC, datetime

import msgspec
import yaml

from orchestrator.console import counted, one_line
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.percentiles import distribution
from orchestrator.reports import run_charts, wording
from orchestrator.reports.page import Answer, Page, Section
from orchestrator.reports.wording import Table, number, percent
from orchestrator.scenario.read import all_keys, escaped
from orchestrator.scenario.schema import Scenario
from workers.orders import Json

_MOST_CLIENTS = 200
_NOT_REPEATED = ("output.dir", "dataset.salt")


def run_page(run: Analysis, summary: Json) -> Page:
    manifest, validity, slo = run.manifest, summary["validity"], summary["slo"]
    models = ", ".join(
        dict.fromkeys(dataset.model or "the target" for dataset in manifest.datasets)
    )
    trusted = (
        "good"
        if validity["valid"] and summary["requests"]["ok"] and summary["state"] != "target_died"
        else "bad"
    )
    slo_tone = {"pass": "good", "fail": "bad"}.get(slo["result"], "unsure") if slo else "unsure"
    no_slo = (
        "No SLO was set. Judge this run against one with: tokenstorm report DIR slo.ttft_ms=500"
    )
    errors = [
        [wording.error_kind(e), f"{e['count']:,}", one_line(e["message"], 500)]
        for e in summary["errors"]
    ]
    traced = [
        [r["request_id"], number(r["e2e_from_due_ms"]), r["trace_id"]]
        for r in summary["slowest"]
        if r["trace_id"]
    ]
    return Page(
        f"Load test of {one_line(models, 80)}",
        subtitle(manifest.start_ns, summary["labels"], manifest.load),
        [
            Answer(
                "Can the measurement be trusted?", trusted, "\n".join(wording.trust_lines(summary))
            ),
            Answer("Was the SLO met?", slo_tone, wording.slo_line(slo) if slo else no_slo),
            _limit(summary),
        ],
        [
            Section("Warnings", lines=validity["warnings"]),
            Section("Errors", tables=[Table(["Kind", "count", "message"], errors, prose=True)]),
            Section(
                "Figures",
                tables=[
                    Table(["", ""], [list(fact) for fact in wording.facts(summary)], prose=True)
                ],
            ),
            Section(
                "Latency",
                wording.intervals_note(summary),
                [wording.latency_table(summary, full=True)],
                run_charts.tails(run),
            ),
            Section("By group", "Latencies are in ms.", list(wording.group_tables(summary))),
            Section(
                "Over time",
                "The shaded warm-up and drain lie outside the window.",
                charts=[run_charts.over_time(run)],
            ),
            Section(
                "Prompt length, and the slowest requests token by token",
                tables=[Table(["Slowest traced", "ms", "trace id"], traced)],
                charts=[run_charts.ttft_by_length(run), run_charts.slowest(run)],
            ),
            Section("Clients", tables=[_clients(run)]),
            *scenario_sections("run", manifest.scenario),
        ],
        wording.SIMULATED if summary["simulated"] else None,
    )


def subtitle(start_ns: int, labels: dict[str, str], *more: str) -> str:
    parts = [*more, f"{datetime.fromtimestamp(start_ns / 1e9, UTC):%Y-%m-%d %H:%M} UTC"]
    return " · ".join(
        [*filter(None, parts), *(f"{name}: {value}" for name, value in labels.items())]
    )


def scenario_sections(command: str, scenario: Json) -> list[Section]:
    words, defaults = ["tokenstorm", command], asdict(Scenario())
    for key in all_keys():
        value, default = scenario, defaults
        for name in key.split("."):
            value, default = (value or {}).get(name), default[name]  # type: ignore[assignment]
        if value != default and key not in _NOT_REPEATED:
            value = escaped(
                int(value) if isinstance(value, float) and value.is_integer() else value
            )
            words.append(
                f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
            )
    return [
        Section(
            "To repeat it",
            "Secrets stand as ***." if "***" in str(words) else None,
            code=shlex.join(words),
        ),
        Section("The whole scenario", code=yaml.safe_dump(scenario, sort_keys=False), folded=True),
    ]


def _limit(summary: Json) -> Answer:
    slo, server, streams = summary["slo"], summary["server"] or {}, summary["streams"]
    growth, misses = (
        summary["queue_growth_ms_per_s"],
        slo["misses"] if slo and slo["result"] == "fail" else {},
    )
    tone, text = "bad", ""
    if summary["state"] == "target_died":
        text = "The server died."
    elif summary["validity"]["client_limited"]:
        text = "Our own clients, not the server."
    elif (summary["failure_share"] or 0) > 0.01:
        text = (
            f"Errors: {percent(summary['failure_share'])} of requests failed, "
            f"most with {wording.error_kind(summary['errors'][0])}."
        )
    elif growth:
        text = (
            "The server's throughput: it did not keep up, "
            f"and waiting grew by {number(growth)} ms each second."
        )
    elif worst := max(
        misses.keys() & wording.LIMIT_NAMES.keys(), key=lambda name: misses[name], default=None
    ):
        text = (
            f"Latency: {counted(misses[worst], 'request')} "
            f"went over the {wording.LIMIT_NAMES[worst]} limit."
        )
    elif not summary["requests"]["ok"] or summary["requests"]["unfinished"] or misses:
        tone, text = "unsure", "Unknown: not every request had finished when the run ended."
    elif streams["asked"] and streams["open"]["max"] >= streams["asked"]:
        tone, text = (
            "good",
            (
                f"The {counted(streams['asked'], 'stream')} allowed. "
                "A search finds the server's own limit."
            ),
        )
    else:
        tone, text = (
            "good",
            ("Nothing that shows: there was no sign of a growing queue. A search finds the limit."),
        )
    if (cache := server.get("kv_cache_use")) and cache["max"] > 0.95:
        text += f" The KV cache was full, with {counted(server['preemptions'] or 0, 'preemption')}."
    return Answer("What limited it?", tone, text)


def _clients(run: Analysis) -> Table:
    rows, length_ns = [], max(1.0, float(run["end_s"].max(initial=0)) * 1e9)
    for entry in sorted(run.manifest.clients, key=lambda e: (not e.lost, -e.stalled_ns))[
        :_MOST_CLIENTS
    ]:
        lag = distribution(run["send_lag"][run["client"] == entry.client])
        clock = f"{entry.clock_offset_ns / 1e6:+,.1f} ± {number(entry.clock_uncertainty_ns / 1e6)}"
        health = [
            number(lag["p99"]),
            number(entry.longest_gap_ns / 1e6),
            percent(round(entry.cpu_ns / length_ns, 2)),
        ]
        rows.append(
            [
                f"{entry.client} on {entry.node}",
                f"{lag['count']:,}",
                *health,
                clock,
                "lost" if entry.lost else "fine",
            ]
        )
    return Table(
        [
            "Client",
            "requests",
            "send lag p99, ms",
            "longest pause, ms",
            "CPU",
            "clock, ms",
            "state",
        ],
        rows,
    )
