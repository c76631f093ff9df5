"""A summary as plain text."""

from orchestrator.console import one_line
from orchestrator.reports import wording
from orchestrator.reports.tables import aligned, group_tables, latency_table, traced_table
from workers.orders import Json

_MOST_ROWS, _MOST_TRACES = 16, 5


def run_text(summary: Json) -> str:
    parts = [wording.SIMULATED] if summary["simulated"] else []
    parts.append("\n".join(f"{name:<11} {text}" for name, text in wording.facts(summary)))
    if summary["requests"]["ok"]:
        table = aligned(latency_table(summary, full=False))
        parts.append("\n".join(filter(None, [table, wording.intervals_note(summary)])))
    parts += [aligned(table, _MOST_ROWS) for table in group_tables(summary)]
    if (traced := traced_table(summary)).rows:
        parts.append(aligned(traced, _MOST_TRACES))
    return "\n" + "\n\n".join([*parts, verdict_text(summary)])


def verdict_text(summary: Json) -> str:
    lines = [
        f"{e['count']:,} failed with {wording.error_kind(e)}: {one_line(e['message'])}"
        for e in summary["errors"]
    ]
    lines += [f"warning: {warning}" for warning in summary["validity"]["warnings"]]
    lines += wording.trust_lines(summary)
    if summary["slo"]:
        lines.append(wording.slo_line(summary["slo"]))
    return "\n".join(lines)
