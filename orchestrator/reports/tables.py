"""A summary's tables, for the terminal and the HTML report alike."""

from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.console import number, one_line, percent
from orchestrator.reports.sentences import in_doubt
from orchestrator.store.summary import COLUMNS, METRIC_NAMES, Group, ReplicaFigures, Summary

_SIMILAR = {"first_answer": "ttft", "ttft_from_due": "ttft", "e2e_from_due": "e2e"}
_MAIN_COLUMNS = ("mean", "p50", "p90", "p99", "max")


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    links: list[str | None] | None = None  # for each row, within the folder of the page
    prose: bool = False  # the last column is text


def latency_table(summary: Summary, *, full: bool) -> Table:
    """The short form leaves out the rows that only repeat another."""
    latencies, columns = summary.latency_ms, COLUMNS if full else _MAIN_COLUMNS
    columns = columns[:-1] if summary.predicted and not full else columns  # its cells are wide

    def tells_more(metric: str) -> bool:
        similar = latencies.figure(_SIMILAR[metric], "mean") if metric in _SIMILAR else None
        if any(in_doubt(summary, metric, column) for column in columns):
            return True
        repeats = similar and (latencies.figure(metric, "mean") or 0) < 1.05 * similar
        return metric != "connect" and not repeats

    def cell(metric: str, column: str) -> str:
        text = number(latencies.figure(metric, column))
        if summary.lower_bounds and metric not in ("send_lag", "connect"):
            text = f"≥{text}"
        if summary.doubt_ms and in_doubt(summary, metric, column):
            text += f" ±{number(summary.doubt_ms.figure(metric, column))}"
        predicted = summary.prediction and summary.prediction.latency_ms.get(metric, {}).get(column)
        if interval := predicted or getattr(
            getattr(summary.intervals_ms, metric, None), column, None
        ):
            text += f" ({number(interval[0])} to {number(interval[1])})"
        return text

    rows = [
        [name, *(cell(metric, column) for column in columns)]
        for metric, name in METRIC_NAMES.items()
        if latencies.figure(metric, "count")
        and (full or tells_more(metric))
        and not (summary.predicted and metric in ("send_lag", "connect"))
    ]
    return Table(["Latency, ms", *(column.replace("_", ".") for column in columns)], rows)


def group_tables(summary: Summary) -> Iterator[Table]:
    groups = summary.groups
    for grouping, members in groups.items():
        if grouping == "peer" and len(members) == len(groups.get("url", ())):
            continue
        figures = {name: _group_cells(group, summary) for name, group in members.items()}
        rows = [[one_line(name, 60), *cells.values()] for name, cells in figures.items()]
        yield Table([f"By {grouping}", *next(iter(figures.values()))], rows)

    if summary.server and (replicas := summary.server.replicas):
        header = ["By replica", "running", "waiting", "prompt tokens", "output tokens", "cached"]
        yield Table(header, [_replica_row(*each) for each in replicas.items()])


def _replica_row(name: str, replica: ReplicaFigures) -> list[str]:
    levels = [level.mean if level else None for level in (replica.running, replica.waiting)]
    figures = map(number, [*levels, replica.prompt_tokens, replica.output_tokens])
    return [
        one_line(f"{replica.role or ''} {name}", 60),
        *figures,
        percent(replica.prefix_cache_hit_share),
    ]


def _group_cells(group: Group, summary: Summary) -> dict[str, str]:
    cells = {"requests": f"{group.requests:,}", "failed": f"{group.failed:,}"}
    ttft, tpot, e2e = group.latency_ms.ttft, group.latency_ms.tpot, group.latency_ms.e2e
    figures = {
        "TTFT p50": ttft.p50,
        "TTFT p99": ttft.p99,
        "TPOT p50": tpot.p50,
        "End to end p50": e2e.p50,
    }
    cells |= {title: number(figure) for title, figure in figures.items()}
    cells["tokens/s"] = number(group.throughput.output_tokens_per_s)
    if summary.throughput.inputs_per_s:
        cells["inputs/s"] = number(group.throughput.inputs_per_s)
    if summary.answers.bad:
        cells["bad answers"] = f"{group.bad:,}"
    if sessions := summary.sessions:
        if sessions.cache_hit_share is not None:
            cells["cached"] = percent(group.cache_hit_share)
        if sessions.ideal_cache_hit_share is not None:
            cells["ideal"] = percent(group.ideal_cache_hit_share)
    if summary.slo:
        cells["attainment"] = percent(group.attainment)
    return cells


def traced_table(summary: Summary) -> Table:
    slowest = summary.slowest
    rows = [[s.request_id, number(s.e2e_from_due_ms), s.trace_id] for s in slowest if s.trace_id]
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
