"""A summary as plain text."""

from orchestrator.console import one_line, show
from orchestrator.reports import sentences
from orchestrator.reports.prediction import confirm_text
from orchestrator.reports.tables import aligned, group_tables, latency_table, traced_table
from orchestrator.store.summary import Summary

_MOST_ROWS, _MOST_TRACES = 16, 5


def show_run(summary: Summary) -> None:
    show(run_text(summary))


def run_text(summary: Summary) -> str:
    parts = [sentences.banner_of(summary)]
    parts += sentences.wrong_answer_lines(summary)[:1]
    parts.append("\n".join(f"{name:<11} {text}" for name, text in sentences.facts(summary)))
    if summary.requests.ok or summary.latency_ms.ttft.count:
        table = aligned(latency_table(summary, full=False))
        parts.append("\n".join(filter(None, [table, sentences.intervals_note(summary)])))
    parts += [aligned(table, _MOST_ROWS) for table in group_tables(summary)]
    if (traced := traced_table(summary)).rows:
        parts.append(aligned(traced, _MOST_TRACES))
    parts += [verdict_text(summary), why_text(summary)]
    parts.append(confirm_text(summary.confirm))
    return "\n" + "\n\n".join(filter(None, parts))


def why_text(summary: Summary) -> str:
    causes = summary.diagnosis.causes if summary.diagnosis else []
    lines = [
        "\n    ".join([f"  {cause.code}: {cause.evidence}", cause.remedy, *map(str, cause.gains)])
        for cause in causes
    ]
    return "\n".join(["Why", *lines]) if lines else ""


def verdict_text(summary: Summary) -> str:
    lines = [
        f"{e.count:,} failed with {sentences.error_kind(e)}: {one_line(e.message)}"
        for e in summary.errors
    ]
    overload, tenants = sentences.overload_lines(summary), sentences.tenant_lines(summary)
    warnings = [text for text in summary.validity.warnings if text not in overload + tenants]
    lines += [f"warning: {text}" for text in warnings]
    lines += [*sentences.trust_lines(summary), *overload, *sentences.event_lines(summary)]
    lines += sentences.wrong_answer_lines(summary)
    return "\n".join(filter(None, [*lines, sentences.slo_line(summary), *tenants]))
