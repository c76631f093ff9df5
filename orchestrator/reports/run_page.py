"""A run's report.html."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from operator import attrgetter

import msgspec
import yaml

from orchestrator.columns.percentiles import distribution
from orchestrator.console import counted, number, one_line, percent
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.slo import FAILURES_ALLOWED
from orchestrator.reports import run_charts, sentences
from orchestrator.reports.page import Conclusion, Page, Section
from orchestrator.reports.tables import Table, group_tables, latency_table, traced_table
from orchestrator.scenario.read import all_keys, escaped
from orchestrator.scenario.schema import LIMIT_NAMES, Scenario
from orchestrator.store.summary import Summary

_MOST_CLIENTS = 200
_NOT_REPEATED = ("output.dir", "dataset.salt")
_NO_SLO = "No SLO was set. Judge this run against one with: tokenstorm report DIR slo.ttft_ms=500"


def run_page(run: Analysis, summary: Summary) -> Page:
    manifest = run.manifest
    models = dict.fromkeys(dataset.model or "the target" for dataset in manifest.datasets)
    return Page(
        f"Load test of {one_line(', '.join(models), 80)}",
        subtitle(manifest.start_ns, summary.labels, manifest.load),
        [_trust(summary), *_answers(summary), _slo(summary), *_events(summary), _limit(summary)],
        _sections(run, summary) + scenario_sections("run", manifest.scenario),
        sentences.SIMULATED if summary.simulated else None,
    )


def _sections(run: Analysis, summary: Summary) -> list[Section]:
    errors = [
        [sentences.error_kind(error), f"{error.count:,}", one_line(error.message, 500)]
        for error in summary.errors
    ]
    facts = [list(fact) for fact in sentences.facts(summary)]
    latencies, intervals = latency_table(summary, full=True), sentences.intervals_note(summary)
    shading = "The shaded warm-up and drain lie outside the window."
    singles = [run_charts.ttft_by_length(run), run_charts.slowest(run)]
    return [
        Section("Warnings", lines=summary.validity.warnings),
        Section("Errors", tables=[Table(["Kind", "count", "message"], errors, prose=True)]),
        Section("Figures", tables=[Table(["", ""], facts, prose=True)]),
        Section("Latency", intervals, [latencies], run_charts.tails(run)),
        Section("By group", "Latencies are in ms.", list(group_tables(summary))),
        Section("Over time", shading, charts=[run_charts.over_time(run, summary)]),
        Section("Prompt length, and the slowest requests", None, [traced_table(summary)], singles),
        Section("Clients", tables=[_clients(run)]),
    ]


def subtitle(start_ns: int, labels: dict[str, str], *more: str) -> str:
    parts = [*more, f"{datetime.fromtimestamp(start_ns / 1e9, UTC):%Y-%m-%d %H:%M} UTC"]
    parts += [f"{name}: {value}" for name, value in labels.items()]
    return " · ".join(filter(None, parts))


def scenario_sections(command: str, scenario: Scenario) -> list[Section]:
    words = ["tokenstorm", command]
    for key in all_keys():
        value, default = (attrgetter(key)(each) for each in (scenario, Scenario()))
        if value != default and key not in _NOT_REPEATED:
            words.append(f"{key}={_as_argument(value)}")
    note = "Secrets stand as ***." if "***" in str(words) else None
    repeat = Section("To repeat it", note, code=shlex.join(words))
    whole = yaml.safe_dump(asdict(scenario), sort_keys=False)
    return [repeat, Section("The whole scenario", code=whole, folded=True)]


def _as_argument(value: object) -> str:
    value = msgspec.to_builtins(value)
    value = escaped(int(value) if isinstance(value, float) and value.is_integer() else value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _trust(summary: Summary) -> Conclusion:
    sound = summary.validity.valid and summary.state != "target_died"
    tone = "good" if sound and summary.requests.ok else "bad"
    text = "\n".join(sentences.trust_lines(summary))
    return Conclusion("Can the measurement be trusted?", tone, text)


def _answers(summary: Summary) -> Iterator[Conclusion]:
    if summary.canaries:
        wrong, unsure = sentences.wrong_answer_lines(summary), summary.found("canaries_unjudged")
        text = (
            "\n".join(wrong or map(str, unsure)) or f"{dict(sentences.facts(summary))['Canaries']}."
        )
        yield Conclusion(
            "Were the answers right?", "bad" if wrong else "unsure" if unsure else "good", text
        )


def _events(summary: Summary) -> Iterator[Conclusion]:
    if summary.events:
        back = all(event.recovered_after_s is not None for event in summary.events)
        yield Conclusion(
            "Did it recover?", "good" if back else "bad", "\n".join(sentences.event_lines(summary))
        )


def _slo(summary: Summary) -> Conclusion:
    question, slo = "Was the SLO met?", summary.slo
    if slo is None:
        return Conclusion(question, "unsure", _NO_SLO)
    tone = {"pass": "good", "fail": "bad"}.get(slo.result, "unsure")
    return Conclusion(question, tone, sentences.slo_line(summary))


def _limit(summary: Summary) -> Conclusion:
    tone, text = _cause(summary)
    if (server := summary.server) and server.kv_cache_use and server.kv_cache_use.max > 0.95:
        text += f" The KV cache was full, with {counted(server.preemptions or 0, 'preemption')}."
    return Conclusion("What limited it?", tone, text)


def _cause(summary: Summary) -> tuple[str, str]:
    slo, streams, requests = summary.slo, summary.streams, summary.requests
    misses = slo.misses if slo and slo.result == "fail" else {}
    if summary.state == "target_died":
        return "bad", "The server died."
    if summary.validity.client_limited:
        return "bad", "Our own clients, not the server."
    if any(event.failed or event.missed for event in summary.events):
        return (
            "unsure",
            "The events, at least in part. A run without them shows the server's own limit.",
        )
    if overload := sentences.overload_lines(summary):
        return "bad", overload[0]
    if (failed := summary.failure_share or 0) > FAILURES_ALLOWED:
        commonest = sentences.error_kind(summary.errors[0])
        return "bad", f"Errors: {percent(failed)} of requests failed, most with {commonest}."
    if over := [(misses[key], name) for key, name in LIMIT_NAMES.items() if key in misses]:
        count, name = max(over)
        return "bad", f"Latency: {counted(count, 'request')} went over the {name} limit."
    if not requests.ok or requests.unfinished or misses:
        return "unsure", "Unknown: not every request had finished when the run ended."
    if streams.asked and streams.open.max >= streams.asked:
        allowed = counted(streams.asked, "stream")
        return "good", f"The {allowed} allowed. A search finds the server's own limit."
    return "good", "Nothing that shows: no sign of a growing queue. A search finds the limit."


def _clients(run: Analysis) -> Table:
    rows, length_ns = [], max(1.0, run.end_s * 1e9)
    shown = sorted(run.manifest.clients, key=lambda e: (not e.lost, -e.stalled_ns))[:_MOST_CLIENTS]
    numbers = [entry.client for entry in shown]
    lags = run.requests.samples_by(lambda r: r.client, numbers, lambda r: r.send_lag)
    for entry in shown:
        lag, name = distribution(lags.pop(entry.client)), f"{entry.client} on {entry.node}"
        pauses = map(number, (lag.p99, entry.longest_gap_ns / 1e6))
        clock = f"{entry.clock_offset_ns / 1e6:+,.1f} ± {number(entry.clock_uncertainty_ns / 1e6)}"
        cpu = percent(round(entry.cpu_ns / length_ns, 2))
        rows.append([name, f"{lag.count:,}", *pauses, cpu, clock, "lost" if entry.lost else "fine"])
    health = ["send lag p99, ms", "longest pause, ms", "CPU", "clock, ms", "state"]
    return Table(["Client", "requests", *health], rows)
