"""A summary as plain text."""

from orchestrator.console import one_line, show
from orchestrator.reports import sentences, tenants
from orchestrator.reports.prediction import confirm_text
from orchestrator.reports.tables import aligned, group_tables, latency_table, traced_table
from orchestrator.store.summary import Summary

_MOST_ROWS, _MOST_TRACES, _MOST_EXAMPLES = 16, 5, 4


def show_run(summary: Summary) -> None:
    show(run_text(summary))


def run_text(summary: Summary) -> str:
    parts = [sentences.banner_of(summary)]
    parts += map(str, summary.found("answers_crossed", "answers_wrong")[:1])
    facts = [("Tenants", tenants.overview(summary)), *sentences.facts(summary)]
    parts.append("\n".join(f"{name:<11} {text}" for name, text in facts if text))
    if summary.requests.ok or summary.latency_ms.ttft.count:
        table = aligned(latency_table(summary, full=False))
        parts.append("\n".join(filter(None, [table, sentences.intervals_note(summary)])))
    parts += [aligned(table, _MOST_ROWS) for table in group_tables(summary)]
    chains = zip(tenants.chain_lines(summary), tenants.chain_tables(summary), strict=True)
    parts += [f"{line}\n{aligned(table)}" for line, table in chains]
    if examples := summary.answers.examples[:_MOST_EXAMPLES]:
        shown = (
            f"  {each.request_id}, {each.reason or 'cut off'}: {one_line(each.text)}"
            for each in examples
        )
        parts.append("\n".join(["Bad answers", *shown]))
    if (traced := traced_table(summary)).rows:
        parts.append(aligned(traced, _MOST_TRACES))
    parts += [verdict_text(summary), why_text(summary)]
    parts.append(confirm_text(summary.confirm))
    return "\n" + "\n\n".join(filter(None, parts))


def why_text(summary: Summary) -> str:
    causes = summary.diagnosis.shown_causes() if summary.diagnosis else []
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
    overload, wrong = sentences.overload_lines(summary), sentences.wrong_answer_lines(summary)
    warnings = [text for text in summary.validity.warnings if text not in overload + wrong]
    lines += [f"warning: {text}" for text in warnings]
    lines += [*sentences.trust_lines(summary), *overload, *sentences.event_lines(summary)]
    lines += [
        *wrong,
        tenants.slo_line(summary),
        *(f"  {each}" for each in tenants.tenant_lines(summary)),
    ]
    return "\n".join(filter(None, lines))
