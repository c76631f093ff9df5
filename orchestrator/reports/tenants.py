"""The SLO's verdict in words, for a run and for each of its tenants, and the figures of chains."""

from collections.abc import Iterator

from orchestrator.console import counted, first_of, number, one_line, percent
from orchestrator.judge.slo import tenant_name
from orchestrator.reports.sentences import longer_run
from orchestrator.reports.tables import Table
from orchestrator.scenario.schema import LIMIT_NAMES, limits_text
from orchestrator.store.summary import ChainFigures, SloFigures, Summary

_RESULTS = {"pass": "SLO met", "fail": "SLO MISSED"}
_MISSES = {name: f"over the {text} limit" for name, text in LIMIT_NAMES.items()} | {
    "held_back": "never got a slot",
    "cut_off": "cut off",
    "presumed_bad": "unchecked and presumed bad",
    "spoiled": "with a step that gave no right answer",
}


def several(summary: Summary) -> dict[str, SloFigures]:
    """The tenants, if more than one has a verdict, by the names to show.

    A chain's step with no limit of its own is left out, unless it has something to tell.
    """
    steps = {step for chain in summary.chains.values() for step in chain.steps}
    return {
        one_line(tenant_name(name), 60): own
        for name, own in (summary.tenants.items() if len(summary.tenants) > 1 else ())
        if own.limits or own.result != "pass" or name not in steps
    }


def slo_line(summary: Summary) -> str:
    if (slo := summary.slo) is None:
        return ""
    if not (tenants := several(summary)):
        return verdict_text(summary, slo)
    alike = first_of([name for name, own in tenants.items() if own.result == slo.result], 6)
    told = {
        "pass": "SLO met by every tenant",
        "fail": f"SLO MISSED by {alike or 'the tenants together'}",
    }
    result = told.get(slo.result, f"SLO inconclusive for {alike}, since {slo.why}")
    return (
        f"{'Predicted: ' * summary.predicted}{result}. In all, {percent(slo.attainment)} of requests "
        f"were good. Goodput {number(slo.goodput_per_s)}/s."
    )


def tenant_lines(summary: Summary) -> list[str]:
    return [f"{name}: {verdict_text(summary, own)}" for name, own in several(summary).items()]


def verdict_text(summary: Summary, slo: SloFigures) -> str:
    result = _RESULTS.get(slo.result, f"SLO inconclusive, since {slo.why}")
    result = f"Predicted: {result}" if summary.predicted else result
    if slo.interval is None or slo.reason == "key_refused":
        return f"{result}."
    low, high = map(percent, slo.interval)
    in_bursts = slo.result == "fail" and slo.interval[1] >= slo.target
    line = (
        f"{result}: {percent(slo.attainment)} of {'sessions' if slo.by_session else 'requests'}"
        f"{'' if in_bursts else f' ({low} to {high})'} had {limits_text(slo.limits) or 'a good answer'}, "
        f"and {percent(slo.target)} must. Goodput {number(slo.goodput_per_s)}/s."
    )
    if misses := [f"{count:,} {_MISSES.get(name, name)}" for name, count in slo.misses.items()]:
        line += f" Misses: {', '.join(misses)}."
    if (refused := summary.refused) and len(summary.tenants) < 2:
        line += f" The server refused {counted(refused, 'request')} as too busy."
    if in_bursts:
        line += " They came in so few bursts that a longer run could attain much more, or less."
    if slo.requests_needed and summary.slo:
        in_all = round(slo.requests_needed * summary.slo.judged / slo.judged)
        line += f" To show that it is met: {longer_run(summary, in_all)}."
    return line


def overview(summary: Summary) -> str:
    """One line, for the top of a long report."""
    results = (
        f"{name}: {_RESULTS.get(own.result, 'inconclusive')}"
        for name, own in several(summary).items()
    )
    return "; ".join(results)


def chain_lines(summary: Summary) -> Iterator[str]:
    for name, chain in summary.chains.items():
        took, between = chain.duration_ms, chain.between_steps_ms
        line = f"Chain {one_line(name, 60)}: {chain.started:,} started, {chain.finished:,} finished"
        line += f", {chain.failed:,} failed" if chain.failed else ""
        if took.count:
            line += f"; the finished took {number(took.p50)} ms (p99 {number(took.p99)})"
            line += f", and we added {number(between.p99)} ms between two steps (p99)"
        yield f"{line}."


def chain_tables(summary: Summary) -> Iterator[Table]:
    return (_steps_table(*each) for each in summary.chains.items())


def _steps_table(name: str, chain: ChainFigures) -> Table:
    any_late = any(step.share_of_late for step in chain.steps.values())
    any_hung = any(step.unfinished for step in chain.steps.values())
    rows = [
        [
            one_line(step_name, 60),
            *map(number, (step.duration_ms.mean, step.duration_ms.p50, step.duration_ms.p99)),
            f"{step.failed:,}",
            *[f"{step.unfinished:,}"] * any_hung,
            *(
                percent(share and round(share, 3))
                for share in (step.share, *[step.share_of_late] * any_late)
            ),
        ]
        for step_name, step in chain.steps.items()
    ]
    header = [
        f"Steps of {one_line(name, 60)}, ms",
        "mean",
        "p50",
        "p99",
        "failed",
        *["unfinished"] * any_hung,
        "of the time",
    ]
    return Table(header + ["of the late sessions' time"] * any_late, rows)


def examples_table(summary: Summary) -> Table:
    rows = [
        [
            each.request_id,
            each.check.replace("_", " "),
            one_line(f"{each.reason}: " * bool(each.reason) + each.text, 760),
        ]
        for each in summary.answers.examples
    ]
    return Table(["Bad answer", "outcome", "why, and what it said"], rows, prose=True)
