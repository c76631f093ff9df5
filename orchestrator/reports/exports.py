"""A comparison for other programs: Markdown for a pull request, JSON, and JUnit XML. A run has JUnit too."""

import re
from xml.etree import ElementTree

import msgspec

from orchestrator.console import one_line
from orchestrator.errors import Exit
from orchestrator.gate.comparison import Comparison, Difference
from orchestrator.reports.comparison import (
    against,
    conclusion,
    doubts,
    headline,
    notes,
    table_of,
)
from orchestrator.reports.prediction import error_text
from orchestrator.reports.sentences import wrong_answer_lines
from orchestrator.reports.tenants import several, slo_line, verdict_text
from orchestrator.store.summary import Summary

_Case = tuple[str, str | None, str]  # a test's name, how it ended unless it passed, and why
_VERDICTS = {Exit.OK: "pass", Exit.MISSED: "regression", Exit.INVALID: "not_comparable"}
_UNJUDGED = {
    "our_delay": "our own delay could have moved it",
    "too_short": "the runs do not show its noise",
}


def _why_not_judged(difference: Difference) -> str | None:
    if difference.unjudged:
        return _UNJUDGED[difference.unjudged]
    return "its noise could hide a step" if difference.doubt else None


def as_markdown(comparison: Comparison) -> str:
    def inert(text: str) -> str:
        text = re.sub(r"([\\`*_\[\]|~#!$])", r"\\\1", one_line(text, 2000)).replace("&", "&amp;")
        return text.replace("<", "&lt;").replace("@", "@&#8203;").replace("://", ":&#8203;//")

    table = table_of(comparison)
    rows = [list(map(inert, row)) for row in (table.header, *table.rows)]
    rows.insert(1, [":--", *["--:"] * 4, ":--"])
    parts = [f"**{inert(conclusion(comparison))}**", inert(against(comparison))]
    if table.rows:
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    for title, lines in notes(comparison).items():
        parts.append("\n- ".join([f"{title}:\n", *map(inert, lines)]))
    return "\n\n".join(parts) + "\n"


def as_json(comparison: Comparison) -> str:
    measures = [
        {
            "point": d.point or None,
            "measure": d.measure,
            "title": d.title,
            "base": d.base,
            "new": d.new,
            "change": d.ratio - 1,
            "interval": d.interval and [ratio - 1 for ratio in d.interval],
            "verdict": d.verdict or ("not_judged" if _why_not_judged(d) else "same"),
            "creep": d.creep,
            "why_not_judged": _why_not_judged(d),
        }
        for d in comparison.differences
    ]
    measures += [
        {"point": miss.point or None, "measure": miss.measure, "title": miss.title}
        | {
            name: getattr(miss, name)
            for name in ("predicted", "interval", "measured", "error", "held")
        }
        for miss in comparison.misses
    ]
    verdict = _VERDICTS.get(comparison.exit_code, "failed")
    if comparison.of_prediction and not comparison.problems:
        verdict = "not_confirmed" if comparison.exit_code else "confirmed"
    fields = {
        "verdict": verdict,
        "predicted": comparison.new.predicted or comparison.of_prediction,
        "exit_code": comparison.exit_code,
        "message": conclusion(comparison),
        "new": str(comparison.new.folder),
        "baselines": [str(each.folder) for each in comparison.baselines],
        "tolerance": comparison.rules.tolerance,
        "measures": measures,
        "problems": [text for _, text in comparison.problems] + doubts(comparison),
        "tenants": [
            {
                "point": each.point or None,
                "tenant": each.tenant,
                "base": each.before,
                "new": each.result,
            }
            for each in comparison.slos
        ],
        "changes": comparison.changes,
    }
    return msgspec.json.format(msgspec.json.encode(fields)).decode() + "\n"


def as_junit(comparison: Comparison) -> str:
    """A test for each tenant's SLO, each measure and each problem."""
    cases: list[_Case] = []
    for each in comparison.slos:
        # One that is no worse than before does not fail the gate, yet it has not passed.
        ending = "failure" if each.is_new_miss else None if each.result == "pass" else "skipped"
        cases.append((each.title, ending, each.told))
    for d in comparison.differences:
        why = _why_not_judged(d)
        ending = "failure" if d.verdict == "worse" else "skipped" if why else None
        cases.append((d.name, ending, why or headline(d)))
    for miss in comparison.misses:
        ending = None if miss.held else "error" if miss.chief else "skipped"
        cases.append((miss.name, ending, f"outside the predicted interval: {error_text(miss)}"))
    if comparison.undecided:
        cases.append(("Undecided", "error", conclusion(comparison)))
    for code, text in comparison.problems:
        cases.append((one_line(text, 100), "error" if code == Exit.INVALID else "failure", text))
    return _junit("tokenstorm compare", cases)


def run_as_junit(summary: Summary) -> str:
    """A test for the measurement, and one for each tenant's SLO. They fail as the exit code does."""
    grave = [each for each in summary.findings if each.severity not in ("warning", "missed")]
    cases: list[_Case] = [
        ("The measurement", "error" if grave else None, " ".join(map(str, grave)))
    ]
    slos = {f"The SLO of {name}": own for name, own in several(summary).items()}
    for title, own in (slos | {"The SLO": summary.slo} if summary.slo else {}).items():
        ending = {"pass": None, "fail": "failure"}.get(own.result, "skipped")
        cases.append(
            (title, ending, slo_line(summary) if own is summary.slo else verdict_text(summary, own))
        )
    if (answers := summary.verdict.answers) != "unchecked":
        ending = {"right": None, "wrong": "failure"}.get(answers, "skipped")
        if answers == "bad" and summary.verdict.limited_by == "bad_answers" and summary.exit_code:
            ending = "failure"
        cases.append(
            (
                "The answers",
                ending,
                " ".join(wrong_answer_lines(summary)) or "too few could be judged",
            )
        )
    return _junit("tokenstorm run", cases)


def _junit(suite_name: str, cases: list[_Case]) -> str:
    endings = [ending for _, ending, _ in cases]
    counts = {"tests": len(cases), "skipped": endings.count("skipped")}
    counts |= {"failures": endings.count("failure"), "errors": endings.count("error")}
    totals = {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=suite_name)
    for name, ending, message in cases:
        case = ElementTree.SubElement(
            suite, "testcase", classname="tokenstorm", name=one_line(name)
        )
        if ending:
            ElementTree.SubElement(case, ending, message=one_line(message, 2000))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


EXPORTS = {"markdown": as_markdown, "json": as_json, "junit": as_junit}
