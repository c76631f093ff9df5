"""The points of a sweep or search, as a line of text each, a table, and sweep.csv."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from orchestrator.console import counted, first_of, number, one_line, percent, say, shown
from orchestrator.errors import Exit
from orchestrator.findings import Finding, caveats
from orchestrator.judge.checks import TRENDS, shares_text, trend_of
from orchestrator.judge.contrast import Contrast
from orchestrator.judge.slo import tenant_name
from orchestrator.reports.page import REPORT
from orchestrator.reports.sentences import trust_lines
from orchestrator.reports.tables import Table
from orchestrator.store.diagnosis import Cause
from orchestrator.store.summary import AnswersAtLoad, Summary
from orchestrator.study.point import PointResult
from workers.model.target import Json

_FINAL_ENDINGS = {
    "target_died": "server died",
    "out_of_time": "out of time",
    "outdone": "stopped early, far behind",
}  # nothing else is said
_OF_THE_SLO = ("ttft_from_due_p99_ms", "tpot_p99_ms")
_LEAST_RANGE = 1.2  # of the load, over which a trend can show
_EARLY_ENDINGS = {"clearly_failed": "stopped early", "interrupted": "interrupted"}
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "goodput_per_s": ("goodput", number),
    "goodput_per_s_per_gpu": ("goodput per GPU", number),
    "capacity": ("capacity", number),
    "estimate": ("estimate", number),
    "interval_low": ("from", number),
    "interval_high": ("to", number),
    "capacity_per_gpu": ("capacity per GPU", number),
    "requests_per_s": ("requests/s", number),
    "output_tokens_per_s": ("tokens/s", number),
    "output_tokens_per_s_per_gpu": ("per GPU", number),
    "tokens_per_s_per_user_p50": ("per user", number),
    "cost_per_million_output_tokens": ("cost/M", number),
    "demand_replicas": ("replicas needed", "{:,}".format),
    "demand_gpus": ("GPUs needed", "{:,}".format),
    "ttft_from_due_p50_ms": ("TTFT from due p50", number),
    "ttft_from_due_p99_ms": ("TTFT from due p99", number),
    "tpot_p99_ms": ("TPOT p99", number),
    "cache_hit_share": ("cache hits", percent),
    "attainment": ("attainment", percent),
}


def result_text(row: PointResult) -> str:
    if row.summary is not None:
        return _verdict_text(row.summary)
    if (found := row.capacity) is not None:
        text = "WRONG ANSWERS" if found.wrong_answers_at else f"limited by {found.limited_by}"
        return _qualified(text + ", stopped early" * found.outdone, row.findings)
    return "failed" if row.point.error else "not run"


def gain_text(contrast: Contrast) -> str:
    return f"{abs(contrast.gain):.1%} {'more' if contrast.gain >= 0 else 'less'}"


def interval_text(contrast: Contrast) -> str:
    return f"95% interval {contrast.low:+.1%} to {contrast.high:+.1%}"


def cause_text(causes: list[Cause]) -> str:
    """The greatest, by its code."""
    return " or ".join(filter(None, [causes[0].code, causes[0].rival])) if causes else ""


def cause_lines(rows: list[PointResult]) -> Iterator[str]:
    """Each point's greatest cause once, in the words of the first point that has it."""
    for text in dict.fromkeys(cause_text(row.causes) for row in rows if row.causes):
        first, *others = [row for row in rows if cause_text(row.causes) == text]
        also = f" (and {counted(len(others), 'more point')})" if others else ""
        yield f"{text} at {first.label}{also}: {first.causes[0]}"


def problem_lines(rows: list[PointResult]) -> Iterator[str]:
    return (f"{row.label}: {one_line(_problem_text(row), 400)}" for row in rows)


def _problem_text(row: PointResult) -> str:
    """Why a point is not usable."""
    if row.exit_code == Exit.INTERRUPTED:
        return "It was interrupted, so it does not count."
    if row.summary is not None:
        return " ".join(trust_lines(row.summary))
    return row.capacity.answer if row.capacity else row.point.error or "not run"


def _verdict_text(summary: Summary) -> str:
    verdict, requests, answers = summary.verdict, summary.requests, summary.answers
    if verdict.ending in _FINAL_ENDINGS:
        return _FINAL_ENDINGS[verdict.ending]
    if verdict.limited_by == "key_refused":
        return "key refused"
    wrong = ["WRONG ANSWERS"] if verdict.answers == "wrong" else []
    if not verdict.valid and not verdict.can_use("slo"):
        return ", ".join([*wrong, "INVALID"])
    ended = max(1, requests.failed + requests.ok)
    counts = {"refused": summary.refused, "failed": requests.failed - summary.refused}
    counts |= {
        "empty": answers.empty or 0,
        "filtered": answers.filtered or 0,
        "bad answers": answers.bad,
    }
    missed_by = [tenant_name(name) for name, own in verdict.tenants.items() if own.result == "fail"]
    notes = [
        *wrong,
        summary.found("nothing_succeeded") and "nothing succeeded",
        verdict.ending != "clearly_failed" and verdict.slo and verdict.slo.result,
        len(verdict.tenants) > 1 and missed_by and f"{' and '.join(missed_by)} missed the SLO",
        verdict.overloaded and "overloaded",
        _EARLY_ENDINGS.get(verdict.ending),
        requests.unfinished and f"{requests.unfinished:,} unfinished",
        *(f"{percent(count / ended)} {name}" for name, count in counts.items() if count),
        not verdict.valid and "some latencies in doubt",
    ]
    return _qualified(", ".join(str(note) for note in notes if note), summary.findings)


def _qualified(result: str, findings: Iterable[Finding]) -> str:
    if not (codes := list(caveats(findings))):
        return result or "ok"
    return f"{result}{'; ' * bool(result)}warned of {first_of(codes, 2)}"


def caveat_lines(rows: list[PointResult]) -> Iterator[str]:
    """Each warning once, in the words of the best point that has it, or else of the first."""
    for code in dict.fromkeys(code for row in rows for code in caveats(row.findings)):
        having = [row for row in rows if code in caveats(row.findings)]
        first, *others = sorted(having, key=lambda row: not row.best)
        also = f" (and {counted(len(others), 'more point')})" if others else ""
        yield f"{code} at {first.label}{also}: {one_line(str(caveats(first.findings)[code]), 500)}"


def bad_answer_lines(rows: list[PointResult]) -> Iterator[str]:
    """Whether their share rises from the lighter points of a layout to the heavier ones."""
    runs = [row for row in rows if row.summary and row.summary.answers.checked]
    for layout in dict.fromkeys(row.layout for row in runs):
        own = [row.summary for row in runs if row.summary and row.layout == layout]
        own.sort(key=lambda summary: summary.streams.open.mean or 0)
        low, high = _pooled(own[: len(own) // 2]), _pooled(own[len(own) // 2 :])
        if not (low.checked and low.bad + high.bad and high.streams > _LEAST_RANGE * low.streams):
            continue
        told = "These points cannot tell whether the share of bad answers rises with load"
        if (trend := trend_of(low, high)) != "unknown":
            told = f"The share of bad answers {TRENDS[trend]}"
        yield f"{told}: {shares_text(low, high)}."


def _pooled(runs: list[Summary]) -> AnswersAtLoad:
    return AnswersAtLoad(
        streams=sum(run.streams.open.mean or 0 for run in runs) / max(1, len(runs)),
        checked=sum(run.answers.checked or 0 for run in runs),
        bad=sum(run.answers.seen_bad for run in runs),
    )


def _lowest_attainment(summary: Summary) -> float | None:
    """Of its tenants. That of all requests could hide the one that failed."""
    shares = (own.attainment for own in summary.tenants.values())
    return min((share for share in shares if share is not None), default=None)


def show_point(summary: Summary) -> None:
    latency, bound = summary.latency_ms, "≥" if summary.lower_bounds else ""
    line = f"{_verdict_text(summary)}: {number(summary.throughput.requests_per_s)} requests/s"
    if latency.ttft_from_due.p99 is not None:
        line += f", TTFT from due p99 {bound}{number(latency.ttft_from_due.p99)} ms"
    if latency.tpot.p99 is not None:
        line += f", TPOT p99 {number(latency.tpot.p99)} ms"
    if summary.slo:
        lowest = "lowest " * (len(summary.tenants) > 1)
        line += f", {lowest}attainment {percent(_lowest_attainment(summary))}"
    if cause := cause_text(summary.diagnosis.causes if summary.diagnosis else []):
        line += f"; cause: {cause}"
    reasons = [] if summary.verdict.can_use("slo") else summary.validity.reasons
    say("\n".join(f"  {text}" for text in [line, *reasons]))


def points_table(rows: list[PointResult]) -> Table:
    known = {name for row in rows for name, value in row.cells.items() if value is not None}
    if not any(row.cells.get("cache_hit_share") for row in rows):
        known.discard("cache_hit_share")
    if any(row.point.stage for row in rows):  # a tuning's long labels leave room for few columns
        known &= {"goodput_per_s", "goodput_per_s_per_gpu", "attainment", *_OF_THE_SLO}
    else:
        known.discard("goodput_per_s")
    used = {name: column for name, column in _COLUMNS.items() if name in known}
    explained = any(row.causes for row in rows)
    if "attainment" in used and any(row.summary and len(row.summary.tenants) > 1 for row in rows):
        used["attainment"] = "lowest attainment", percent

    def cells(row: PointResult) -> list[str]:
        is_judged = row.summary and row.cells["attainment"] is not None
        own = {"attainment": _lowest_attainment(row.summary)} if row.summary and is_judged else {}
        figures = {
            name: "-" if (value := (row.cells | own).get(name)) is None else form(value)
            for name, (_, form) in used.items()
        }
        for name, text in figures.items() if row.cells.get("unfinished") else ():
            was_cut_off = name == "attainment" and row.verdict.ending == "clearly_failed"
            is_bound = (name.endswith("_ms") or was_cut_off) and text != "-"
            figures[name] = f"≥{text}" if is_bound else text
        return [
            row.label,
            *figures.values(),
            *[cause_text(row.causes) or "-"] * explained,
            result_text(row),
        ]

    header = ["Point", *(title for title, _ in used.values()), *["cause"] * explained, "result"]
    links = [row.point.dir and f"{row.point.dir}/{REPORT}" for row in rows]
    return Table(header, list(map(cells, rows)), links, prose=True)


def points_csv(rows: list[PointResult]) -> bytes:
    records = [_record(row) for row in rows]
    fullest_first = sorted(records, key=len, reverse=True)
    names = list(dict.fromkeys(name for record in fullest_first for name in record))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_inert, names))
    writer.writerows([_inert(record.get(name)) for name in names] for record in records)
    return text.getvalue().encode()


def _record(row: PointResult) -> Json:
    point = row.point
    about = {"point": point.name, **point.settings, "repeat": point.repeat}
    about |= {"stage": point.stage, "is_start": point.is_start} if point.stage else {}
    ending = {"dir": point.dir, "error": point.error and one_line(point.error, 400)}
    ending["causes"] = " ".join(cause.code for cause in row.causes)
    ending["findings"] = " ".join(dict.fromkeys(finding.code for finding in row.findings))
    return about | {"exit_code": row.exit_code} | row.cells | {"best": row.best} | ending


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict | list):
        return shown(value)
    formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value
