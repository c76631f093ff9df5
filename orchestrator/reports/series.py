"""A sweep's or a search's results: the answer in words, the table, sweep.csv and report.html."""

import csv
import io
import math
from dataclasses import dataclass
from typing import Any

from orchestrator.capacity.series import Point, Series, read_series, shown
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reducer.intervals import requests_to_show
from orchestrator.reducer.summary import SUMMARY
from orchestrator.reports import wording
from orchestrator.reports.charts import PALETTE, RED, figure, limit_line, trace
from orchestrator.reports.page import REPORT, Answer, Page, Section, write_page
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.terminal import aligned
from orchestrator.reports.wording import Table, number, percent
from orchestrator.storage import Folder
from workers.orders import Json

CAPACITY, SWEEP_CSV = "capacity.json", "sweep.csv"
_LOADS = ("load.rate", "load.concurrency")
_CAUSES = {name: f"the {text} limit was missed" for name, text in wording.LIMIT_NAMES.items()}
_CAUSES |= {"throughput": "throughput stopped following the load", "errors": "requests failed"}
_CAUSES |= {"target_died": "the server died"}


@dataclass(frozen=True)
class Row:
    point: Point
    summary: Json | None
    capacity: Json | None

    @property
    def label(self) -> str:
        label = ", ".join(
            shown(v) if k == "variant" else f"{k.rpartition('.')[2]} {shown(v)}"
            for k, v in self.point.settings.items()
        )
        return (label or "run") + (f" #{self.point.repeat}" if self.point.repeat > 1 else "")

    @property
    def sound(self) -> bool:
        return self.point.exit_code in (Exit.OK, Exit.MISSED)


def answer(found: Json) -> str:
    """capacity.json in a sentence or two."""
    capacity, low, high, cause = (found[name] for name in ("capacity", "low", "high", "limited_by"))

    def load(amount: float) -> str:
        return (
            counted(amount, "stream")
            if found["over"] == "concurrency"
            else f"{amount:,g} requests/s"
        )

    goal = (
        f" with {wording.limits_text(found['limits'])} for {percent(found['attainment'])}"
        if found["limits"]
        else ""
    )
    if high is not None:
        ending = f"At {load(high)}, {_CAUSES[cause]}."
    elif cause == "clients":
        ending = (
            "Beyond that our own clients were the limit, with no room for more, "
            "so the server's capacity is unknown; add machines."
        )
    else:
        ending = (
            "The search stopped at search.max."
            if cause == "search.max"
            else "A measurement then failed twice."
        )
    if low is None:
        return f"No load held{goal}. {ending}".replace("Beyond that our", "Our")
    if capacity is None:
        needed = requests_to_show(found["attainment"])
        return (
            f"{load(low)} held{goal}, but no point was "
            f"long enough to pass: that takes {needed:,.0f} "
            f"requests or more. Raise load.duration, or lower slo.attainment. {ending}"
        )
    figures = [f"{number(found['output_tokens_per_s'])} output tokens/s"] * bool(
        found["output_tokens_per_s"]
    )
    figures += (
        [f"{number(found['capacity_per_gpu'])} for each of {counted(found['gpus'], 'GPU')}"]
        if found["gpus"]
        else []
    )
    unsure = f" {load(low)} also held, but not beyond doubt." if low > capacity else ""
    return (
        f"Capacity: {'' if high else 'at least '}{load(capacity)}{goal} "
        f"({'; '.join(figures) or 'no output'}).{unsure} {ending}"
    )


def verdict(summary: Json) -> str:
    if summary["state"] == "target_died" or not summary["requests"]["ok"]:
        return "server died" if summary["state"] == "target_died" else "nothing succeeded"
    if not summary["validity"]["valid"]:
        return "INVALID"
    notes = [summary["slo"]["result"]] if summary["slo"] else []
    notes += ["queue growing"] * bool(summary["queue_growth_ms_per_s"])
    notes += {"cut_short": ["ended early"], "interrupted": ["interrupted"]}.get(
        summary["state"], []
    )
    notes += [f"{percent(summary['failure_share'])} failed"] * bool(summary["failure_share"])
    return ", ".join(notes) or "ok"


def point_line(summary: Json) -> str:
    latency, slo = summary["latency_ms"], summary["slo"]
    return (
        f"  {verdict(summary)}: "
        f"{number(summary['throughput']['requests_per_s'])} requests/s, TTFT p99 "
        f"{number(latency['ttft_from_due']['p99'])} ms, "
        f"TPOT p99 {number(latency['tpot']['p99'])} ms"
        + (f", attainment {percent(slo['attainment'])}" if slo else "")
        + "".join(f"\n  {reason}" for reason in summary["validity"]["reasons"])
    )


def publish_series(folder: Folder) -> tuple[str, Exit]:
    """Write sweep.csv and report.html from the points. Returns the text to show and the exit code."""
    series = read_series(folder)
    rows = [_row(folder, point) for point in series.points]
    found = folder.read_json(CAPACITY) if series.finished and folder.has(CAPACITY) else None
    if series.kind == "search":
        rows.sort(key=lambda row: list(row.point.settings.values()))
    simulated = any((row.summary or row.capacity or {}).get("simulated") for row in rows)
    table, answers = _table(rows), _answers(series, rows, found)
    problems = [
        f"{row.label}: {one_line(problem, 400)}" for row in rows for problem in _problems(row)
    ]
    folder.write(SWEEP_CSV, _csv(rows))
    sections = [
        Section("Problems", lines=problems),
        Section(
            "Latency against throughput",
            "Times are from the due time. The knee has the most throughput for its latency.",
            charts=_latency_charts(series, rows),
        ),
        Section("Speed for each user against total output", charts=[_interactivity_chart(rows)]),
        Section("Capacity", charts=[_capacity_chart(rows)]),
        Section("Points", "Latencies are in ms. Each links to its own report.", [table]),
        *scenario_sections(series.kind, series.scenario),
    ]
    title = "Capacity search" if series.kind == "search" else "Sweep"
    told = subtitle(
        series.start_ns, series.scenario["output"]["labels"], counted(len(rows), "point")
    )
    write_page(
        folder, Page(title, told, answers, sections, wording.SIMULATED if simulated else None)
    )

    parts = [wording.SIMULATED] * simulated + [aligned(table), "\n".join(problems), answers[0].text]
    codes = [row.point.exit_code or 0 for row in rows if not row.sound]
    code = Exit(
        found["exit_code"] if found else max([*codes, 0 if series.finished else Exit.INVALID])
    )
    return "\n" + "\n\n".join(filter(None, parts)), code


def _row(folder: Folder, point: Point) -> Row:
    own = folder / (point.dir or point.name)
    return Row(
        point,
        *(
            own.read_json(name) if point.dir and own.has(name) else None
            for name in (SUMMARY, CAPACITY)
        ),
    )


def _problems(row: Row) -> list[str]:
    if row.summary is not None:
        return [] if row.sound else [" ".join(wording.trust_lines(row.summary))]
    return (
        []
        if row.sound
        else [row.capacity["answer"] if row.capacity else row.point.error or "not run"]
    )


def _answers(series: Series, rows: list[Row], found: Json | None) -> list[Answer]:
    runs = [(row, row.summary) for row in rows if row.sound and row.summary]
    good = [
        (r, s)
        for r, s in runs
        if not s["queue_growth_ms_per_s"]
        and (not s["slo"] or (s["slo"]["attainment"] or 0) >= s["slo"]["target"])
    ]
    searched = [
        (row, row.capacity)
        for row in rows
        if row.sound and row.capacity and row.capacity["capacity"]
    ]
    if found:
        first = Answer(
            "How much can it take?",
            "good" if found["capacity"] and not found["exit_code"] else "bad",
            found["answer"],
        )
    elif not series.finished:
        first = Answer(
            "Is it finished?",
            "bad",
            (
                f"The {series.kind} is unfinished; "
                "run the same command with this output.dir to resume it."
            ),
        )
    elif searched:
        row, best = max(
            searched, key=lambda pair: pair[1]["capacity_per_gpu"] or pair[1]["capacity"]
        )
        first = Answer("Which is best?", "good", f"{row.label}. {best['answer']}")
    elif good:
        row, best = max(good, key=lambda pair: pair[1]["throughput"]["output_tokens_per_s"] or 0)
        within = f" within the SLO ({best['slo']['result']})" if best["slo"] else ""
        first = Answer(
            "Which point did most?",
            "good",
            (
                f"The most output{within} was "
                f"{number(best['throughput']['output_tokens_per_s'])} tokens/s, at {row.label}."
            ),
        )
    else:
        first = Answer(
            "Which point did most?", "bad", "No point was valid, steady and within any SLO set."
        )
    sound = sum(row.sound for row in rows)
    trust = Answer(
        "Can the measurement be trusted?",
        "good" if sound == len(rows) else "unsure",
        f"{sound} of {counted(len(rows), 'point')} gave a valid measurement.",
    )
    held = [row for row, _ in good]
    beyond = [f"{row.label}: {verdict(summary)}" for row, summary in runs if row not in held]
    return [first, trust] + [
        Answer("Where did it fall short?", "unsure", "\n".join(beyond[:4]))
    ] * bool(beyond and not found)


def _cells(row: Row) -> dict[str, Any]:
    """A point's figures, under the names that sweep.csv gives them."""
    if (found := row.capacity) is not None:
        return {
            name: found[name]
            for name in (
                "capacity",
                "low",
                "high",
                "limited_by",
                "output_tokens_per_s",
                "capacity_per_gpu",
            )
        }
    if (summary := row.summary) is None:
        return {}
    tokens, slo = summary["tokens"], summary["slo"] or {}
    hits = (summary["server"] or {}).get("prefix_cache_hit_share")
    return {
        "valid": summary["validity"]["valid"],
        "planned": summary["requests"]["planned"],
        "ok": summary["requests"]["ok"],
        "failure_share": summary["failure_share"],
        **summary["throughput"],
        **{
            f"{m}_{p}_ms": summary["latency_ms"][m][p]
            for m in ("ttft", "ttft_from_due", "tpot", "itl", "e2e")
            for p in ("p50", "p99")
        },
        "attainment": slo.get("attainment"),
        "goodput_per_s": slo.get("goodput_per_s"),
        "slo_result": slo.get("result"),
        "queue_growth_ms_per_s": summary["queue_growth_ms_per_s"],
        "cache_hit_share": tokens["cached"] / tokens["input"]
        if tokens["cached"] is not None and tokens["input"]
        else hits,
        "output_tokens_per_s_per_gpu": (summary["gpus"] or {}).get("output_tokens_per_s_per_gpu"),
    }


def _csv(rows: list[Row]) -> bytes:
    def inert(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        value = shown(value) if isinstance(value, dict | list) else value
        return (
            f"'{value}" if isinstance(value, str) and value.lstrip()[:1] in tuple("=+-@") else value
        )

    records = [
        {
            "point": p.name,
            **p.settings,
            "repeat": p.repeat,
            "exit_code": p.exit_code,
            **_cells(row),
            "dir": p.dir,
            "error": p.error and one_line(p.error, 400),
        }
        for row in rows
        for p in [row.point]
    ]
    names = list(
        dict.fromkeys(name for record in sorted(records, key=len, reverse=True) for name in record)
    )
    writer = csv.writer(text := io.StringIO())
    writer.writerows(
        [map(inert, names), *([inert(record.get(name)) for name in names] for record in records)]
    )
    return text.getvalue().encode()


def _table(rows: list[Row]) -> Table:
    columns = {
        "capacity": "capacity",
        "low": "held",
        "high": "missed",
        "capacity_per_gpu": "per GPU",
        "requests_per_s": "requests/s",
        "output_tokens_per_s": "tokens/s",
        "ttft_from_due_p50_ms": "TTFT p50",
        "ttft_from_due_p99_ms": "TTFT p99",
        "tpot_p99_ms": "TPOT p99",
        "cache_hit_share": "cache hits",
        "attainment": "attainment",
    }
    cells = [_cells(row) for row in rows]
    names = [name for name in columns if any(each.get(name) is not None for each in cells)]
    return Table(
        ["Point", *(columns[name] for name in names), "result"],
        [
            [
                row.label,
                *(
                    (percent if name in ("cache_hit_share", "attainment") else number)(
                        each.get(name)
                    )
                    for name in names
                ),
                verdict(row.summary)
                if row.summary
                else each.get("limited_by") or ("failed" if row.point.error else "not run"),
            ]
            for row, each in zip(rows, cells, strict=True)
        ],
        [row.point.dir and f"{row.point.dir}/{REPORT}" for row in rows],
    )


def _lines(rows: list[Row]) -> list[tuple[str, str, list[Row], list[Json]]]:
    """The sound runs, in lines along which only the load changes: name, colour, rows, figures."""
    lines: dict[str, list[Row]] = {}
    for row in rows:
        if row.sound and row.summary:
            rest = {key: value for key, value in row.point.settings.items() if key not in _LOADS}
            lines.setdefault(
                Row(Point("", rest), None, None).label if rest else "points", []
            ).append(row)
    return [
        (name, PALETTE[place % len(PALETTE)], line, [_cells(row) for row in line])
        for place, (name, members) in enumerate(lines.items())
        for line in [
            sorted(
                members, key=lambda row: [float(row.point.settings.get(key) or 0) for key in _LOADS]
            )
        ]
    ]


def _latency_charts(series: Series, rows: list[Row]) -> list[Json | None]:
    charts, lines = [], _lines(rows)
    streamed = any(each["ttft_p99_ms"] for *_, cells in lines for each in cells)
    x_name, x_title = (
        ("output_tokens_per_s", "output tokens/s") if streamed else ("requests_per_s", "requests/s")
    )
    shown_metrics = (
        {"ttft_ms": "ttft_from_due_p99_ms", "tpot_ms": "tpot_p99_ms"}
        if streamed
        else {"e2e_ms": "e2e_p99_ms"}
    )
    for limit, column in shown_metrics.items():
        traces = []
        for name, colour, line, cells in lines:
            x, y = [each[x_name] for each in cells], [each[column] for each in cells]
            traces.append(
                trace(name, x, y, colour, "lines+markers", labels=[row.label for row in line])
            )
            if len(cells) > 2:
                knee = max(
                    cells, key=lambda each: (each[x_name] or 0) / (each["e2e_p50_ms"] or math.inf)
                )
                ring = trace(
                    "knee",
                    [knee[x_name]],
                    [knee[column]],
                    colour,
                    "markers+text",
                    labels=["knee"],
                    symbol="circle-open",
                    size=18,
                )
                traces.append(ring | {"showlegend": False})
        if traces and (level := series.scenario["slo"][limit]):
            traces.append(
                limit_line(
                    "SLO",
                    [0, max(each[x_name] or 0 for *_, cells in lines for each in cells)],
                    level,
                )
            )
        values = [value for each in traces for value in each["y"] if value]
        scale = {"type": "log", "dtick": "D2"} if values and max(values) > 20 * min(values) else {}
        charts.append(
            figure(
                traces, x_title, {"title": f"{wording.LIMIT_NAMES[limit]} p99, ms", **scale}, 360
            )
        )
    return charts


def _interactivity_chart(rows: list[Row]) -> Json | None:
    lines = _lines(rows)
    per_gpu = all(each["output_tokens_per_s_per_gpu"] for *_, cells in lines for each in cells)
    traces = [
        trace(
            name,
            [each["tpot_p50_ms"] and 1000 / each["tpot_p50_ms"] for each in cells],
            [
                each["tpot_p50_ms"]
                and each["output_tokens_per_s_per_gpu" if per_gpu else "output_tokens_per_s"]
                for each in cells
            ],
            colour,
            "lines+markers",
            labels=[row.label for row in line],
        )
        for name, colour, line, cells in lines
    ]
    return figure(
        traces,
        "tokens/s for each user (1 / TPOT p50)",
        "output tokens/s" + " per GPU" * per_gpu,
        340,
    )


def _capacity_chart(rows: list[Row]) -> Json | None:
    found = [(row.label, row.capacity) for row in rows if row.capacity]
    labels = [label for label, _ in found]
    traces = [
        trace(
            "capacity",
            labels,
            [each["capacity"] for _, each in found],
            PALETTE[0],
            "markers",
            size=12,
        ),
        trace(
            "first miss", labels, [each["high"] for _, each in found], RED, "markers", symbol="x"
        ),
    ]
    return figure(traces, {"title": "", "type": "category"}, found[0][1]["over"] if found else "")
