"""A summary's tables, for the terminal and the HTML report alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.console import one_line
from orchestrator.reports.wording import number, percent
from workers.orders import Json

_METRIC_NAMES = {
    "ttft": "TTFT",
    "first_answer": "First answer token",
    "tpot": "TPOT",
    "itl": "ITL",
    "e2e": "End to end",
    "ttft_from_due": "TTFT from due",
    "e2e_from_due": "End to end from due",
    "send_lag": "Send lag (ours)",
    "connect": "Connect",
}
_TWINS = {"first_answer": "ttft", "ttft_from_due": "ttft", "e2e_from_due": "e2e"}
_ALL_COLUMNS = ("mean", "p50", "p90", "p95", "p99", "p99_9", "max")
_MAIN_COLUMNS = ("mean", "p50", "p90", "p99", "max")
_GROUP_LATENCIES = (("ttft", "p50"), ("ttft", "p99"), ("tpot", "p50"), ("e2e", "p50"))


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    links: list[str | None] | None = None  # for each row, within the folder of the page
    prose: bool = False  # the last column is text


def latency_table(summary: Json, *, full: bool) -> Table:
    """The short form leaves out the rows that only repeat another."""
    latencies, columns = summary["latency_ms"], _ALL_COLUMNS if full else _MAIN_COLUMNS

    def tells_more(metric: str) -> bool:
        twin = latencies[_TWINS[metric]]["mean"] if metric in _TWINS else None
        return metric != "connect" and not (twin and latencies[metric]["mean"] < 1.05 * twin)

    def cell(metric: str, column: str) -> str:
        text = number(latencies[metric][column])
        if summary["lower_bounds"] and metric not in ("send_lag", "connect"):
            text = f"≥{text}"
        if interval := summary["intervals_ms"].get(metric, {}).get(column):
            text += f" ({number(interval[0])} to {number(interval[1])})"
        return text

    rows = [
        [name, *(cell(metric, column) for column in columns)]
        for metric, name in _METRIC_NAMES.items()
        if latencies[metric]["count"] and (full or tells_more(metric))
    ]
    return Table(["Latency, ms", *(column.replace("_", ".") for column in columns)], rows)


def group_tables(summary: Json) -> Iterator[Table]:
    groups = summary["groups"]
    for grouping, members in groups.items():
        if grouping == "peer" and len(members) == len(groups.get("url", ())):
            continue
        figures = {name: _group_cells(group, summary) for name, group in members.items()}
        rows = [[one_line(name, 60), *cells.values()] for name, cells in figures.items()]
        yield Table([f"By {grouping}", *next(iter(figures.values()))], rows)


def _group_cells(group: Json, summary: Json) -> dict[str, str]:
    cells = {"requests": f"{group['requests']:,}", "failed": f"{group['failed']:,}"}
    for metric, column in _GROUP_LATENCIES:
        cells[f"{metric.upper()} {column}"] = number(group["latency_ms"][metric][column])
    cells["tokens/s"] = number(group["throughput"]["output_tokens_per_s"])
    if summary["slo"]:
        cells["attainment"] = percent(group["attainment"])
    return cells


def traced_table(summary: Json) -> Table:
    rows = [
        [request["request_id"], number(request["e2e_from_due_ms"]), request["trace_id"]]
        for request in summary["slowest"]
        if request["trace_id"]
    ]
    return Table(["Slowest traced", "ms", "trace id"], rows)


def aligned(table: Table, most_rows: int | None = None) -> str:
    """As plain text."""
    rows = [table.header, *table.rows[:most_rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust if table.prose else str.rjust]
    lines = [
        "  ".join(side(cell, width) for side, cell, width in zip(sides, row, widths, strict=True))
        for row in rows
    ]
    if more := len(table.rows) + 1 - len(rows):
        lines.append(f"and {more} more in summary.json")
    return "\n".join(map(str.rstrip, lines))
