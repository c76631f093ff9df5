"""A summary as plain text."""

from orchestrator.console import one_line
from orchestrator.reports import wording
from orchestrator.reports.wording import Table
from workers.orders import Json

_MOST_ROWS = 16


def aligned(table: Table, most_rows: int | None = None) -> str:
    rows = [table.header, *table.rows[:most_rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust if table.prose else str.rjust]
    lines = [
        "  ".join(
            side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
    more = len(table.rows) + 1 - len(rows)
    return "\n".join(lines + [f"and {more} more in summary.json"] * bool(more))


def run_text(summary: Json) -> str:
    parts = [wording.SIMULATED] if summary["simulated"] else []
    parts.append("\n".join(f"{name:<11} {text}" for name, text in wording.facts(summary)))
    if summary["requests"]["ok"]:
        table = aligned(wording.latency_table(summary, full=False))
        parts.append("\n".join(filter(None, [table, wording.intervals_note(summary)])))
    parts += [aligned(table, _MOST_ROWS) for table in wording.group_tables(summary)]
    if traced := [request for request in summary["slowest"] if request["trace_id"]][:5]:
        rows = [
            [r["request_id"], wording.number(r["e2e_from_due_ms"]), r["trace_id"]] for r in traced
        ]
        parts.append(aligned(Table(["Slowest traced", "ms", "trace id"], rows)))
    return "\n" + "\n\n".join([*parts, verdict_text(summary)])


def verdict_text(summary: Json) -> str:
    lines = [
        f"{e['count']:,} failed with {wording.error_kind(e)}: {one_line(e['message'])}"
        for e in summary["errors"]
    ]
    lines += [f"warning: {warning}" for warning in summary["validity"]["warnings"]]
    lines += wording.trust_lines(summary)
    return "\n".join(lines + ([wording.slo_line(summary["slo"])] if summary["slo"] else []))
