"""A run's report.html."""

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime

import yaml

from orchestrator.columns.percentiles import distribution
from orchestrator.console import counted, number, one_line, percent
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.explanation import explanation_of
from orchestrator.reports import run_charts, sentences, tenants
from orchestrator.reports.page import Conclusion, Page, Section
from orchestrator.reports.prediction import confirm_section
from orchestrator.reports.tables import Table, group_tables, latency_table, traced_table
from orchestrator.reports.why import why_section, worst_moment_section
from orchestrator.scenario.arguments import arguments_of
from orchestrator.scenario.schema import LIMIT_NAMES, Scenario
from orchestrator.store.summary import Summary
from orchestrator.store.verdict import CLIENT_LIMITS

_MOST_CLIENTS = 200
_NO_SLO = "No SLO was set. Judge this run against one with: tokenstorm report DIR slo.ttft_ms=500"
_SEARCH = "A search finds the server's own limit."
_TONES = dict.fromkeys(("pass", "right", "met"), "good")
_TONES |= dict.fromkeys(("fail", "wrong", "bad", "missed"), "bad")


def run_page(run: Analysis, summary: Summary) -> Page:
    manifest = run.manifest
    models = dict.fromkeys(dataset.model or "the target" for dataset in manifest.datasets)
    return Page(
        f"{'Prediction for' if summary.predicted else 'Load test of'} {one_line(', '.join(models), 80)}",
        subtitle(manifest.start_ns, summary.labels, manifest.load),
        [_trust(summary), *_answers(summary), *_slo(summary), *_events(summary), _limit(summary)],
        _sections(run, summary) + scenario_sections("run", manifest.scenario),
        sentences.banner_of(summary),
    )


def _sections(run: Analysis, summary: Summary) -> list[Section]:
    errors = [
        [sentences.error_kind(error), f"{error.count:,}", one_line(error.message, 500)]
        for error in summary.errors
    ]
    facts = [list(fact) for fact in sentences.facts(summary)]
    latencies, intervals = latency_table(summary, full=True), sentences.intervals_note(summary)
    shading = "The shaded warm-up and drain lie outside the window."
    explanation = run.explanation or explanation_of(run, summary)
    singles = [run_charts.ttft_by_length(run), run_charts.slowest(run)]
    return [
        why_section(run, explanation),
        Section(
            "Chains",
            " ".join(tenants.chain_lines(summary)),
            list(tenants.chain_tables(summary)),
            [run_charts.chain_parts(summary)],
        ),
        Section("Examples of bad answers", tables=[tenants.examples_table(summary)]),
        Section(
            "Warnings",
            lines=[
                each
                for each in summary.validity.warnings
                if each not in sentences.wrong_answer_lines(summary)
            ],
        ),
        confirm_section(summary.confirm),
        Section("Errors", tables=[Table(["Kind", "count", "message"], errors, prose=True)]),
        worst_moment_section(explanation),
        Section("Figures", tables=[Table(["", ""], facts, prose=True)]),
        Section("Latency", intervals, [latencies], run_charts.tails(run)),
        Section("By group", "Latencies are in ms.", list(group_tables(summary))),
        Section("Over time", shading, charts=[run_charts.over_time(run, summary)]),
        Section("Prompt length, and the slowest requests", None, [traced_table(summary)], singles),
        Section("Clients", tables=[] if summary.predicted else [_clients(run)]),
    ]


def subtitle(start_ns: int, labels: dict[str, str], *more: str) -> str:
    parts = [*more, f"{datetime.fromtimestamp(start_ns / 1e9, UTC):%Y-%m-%d %H:%M} UTC"]
    parts += [f"{name}: {value}" for name, value in labels.items()]
    return " · ".join(filter(None, parts))


def scenario_sections(command: str, scenario: Scenario) -> list[Section]:
    words = ["tokenstorm", command, *arguments_of(scenario)]
    note = "Secrets stand as ***." if "***" in str(words) else None
    repeat = Section("To repeat it", note, code=shlex.join(words))
    whole = yaml.safe_dump(asdict(scenario), sort_keys=False)
    return [repeat, Section("The whole scenario", code=whole, folded=True)]


def _trust(summary: Summary) -> Conclusion:
    tone = "good" if summary.verdict.valid and summary.verdict.usable != "none" else "bad"
    text = "\n".join(sentences.trust_lines(summary))
    if summary.predicted:
        beyond = list(map(str, summary.found("beyond_probes")))
        told = [
            text,
            sentences.intervals_note(summary),
            *(beyond or ["It lies within what was probed."]),
        ]
        tone = "unsure" if beyond and tone == "good" else tone
        return Conclusion("How sure is the prediction?", tone, "\n".join(filter(None, told)))
    return Conclusion("Can the measurement be trusted?", tone, text)


def _answers(summary: Summary) -> Iterator[Conclusion]:
    if (answers := summary.verdict.answers) != "unchecked":
        unjudged = summary.found(
            "canaries_unjudged", "check_broken", "answers_cut_off", "schema_unusable"
        )
        counts = [
            f"{text}." for name, text in sentences.facts(summary) if name in ("Answers", "Canaries")
        ]
        text = "\n".join(map(str, sentences.wrong_answer_lines(summary) or unjudged or counts))
        yield Conclusion("Were the answers right?", _TONES.get(answers, "unsure"), text)


def _events(summary: Summary) -> Iterator[Conclusion]:
    if recovery := summary.verdict.recovery:
        text = "\n".join(sentences.event_lines(summary))
        yield Conclusion("Did it recover?", "bad" if recovery == "not_recovered" else "good", text)


def _slo(summary: Summary) -> Iterator[Conclusion]:
    slo, question = summary.verdict.slo, "Was the SLO met?"
    if slo is None:
        yield Conclusion(question, "unsure", _NO_SLO)
        return
    yield Conclusion(question, _TONES.get(slo.result, "unsure"), tenants.slo_line(summary))
    for name, own in tenants.several(summary).items():
        yield Conclusion(name, _TONES.get(own.result, "unsure"), tenants.verdict_text(summary, own))


def _limit(summary: Summary) -> Conclusion:
    verdict = summary.verdict
    parts = [_limit_in_words(summary)]
    if verdict.load != "unknown":
        parts = [*sentences.overload_lines(summary), *parts]
    if verdict.recovery in ("recovered", "not_recovered"):
        parts.append("The events played a part; a run without them shows the server's own limit.")
    return Conclusion(
        "What limited it?", _TONES.get(verdict.load, "unsure"), " ".join(parts).strip()
    )


def _limit_in_words(summary: Summary) -> str:
    limit, answers = summary.verdict.limited_by, summary.answers
    tenant = summary.verdict.limited_tenant
    if limit in LIMIT_NAMES and (slo := summary.slo if tenant is None else summary.tenants[tenant]):
        late = counted(slo.misses[limit], "session" if slo.by_session else "request")
        late += f" of {tenant}" * bool(tenant)
        return f"Latency: {late} went over the {LIMIT_NAMES[limit]} limit."
    if limit in CLIENT_LIMITS:
        return "Our own clients, not the server."
    if limit == "errors" and summary.errors:
        commonest = sentences.error_kind(summary.errors[0])
        return (
            f"Errors: {percent(summary.failure_share)} of requests failed, most with {commonest}."
        )
    if limit in ("throughput", "offered_load") and summary.verdict.server != "kept_up":
        return ""  # the sentence about its queue or its refusals says it
    return {
        "target_died": "The server died.",
        "wrong_answers": "Wrong answers.",
        "bad_answers": f"Bad answers: {answers.bad:,} were malformed, wrong or cut off.",
        "rejected_requests": "The requests themselves: the server rejects them at any load.",
        "key_refused": "Unknown: the server refused our key.",
        "empty_answers": f"Empty answers: {answers.empty or 0:,} had no output.",
        "filtered_answers": f"A content filter: it ended {answers.filtered or 0:,} of the answers.",
        "throughput": "Throughput: too many requests had not finished when the run ended.",
        "concurrency": f"The {counted(summary.streams.asked or 0, 'stream')} allowed. {_SEARCH}",
        "offered_load": f"Only the load that was offered: no queue was growing. {_SEARCH}",
        "rate_limit": "The server's rate limit: the run was using up a burst allowance.",
        "not_steady": "Unknown: the load had not built up to what was asked for.",
        "ended_early": "Unknown: the run was ended early.",
        "no_requests": "Unknown: there was no request to judge.",
    }.get(limit, "Unknown: the measurement is invalid.")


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
