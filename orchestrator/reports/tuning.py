"""A tuning's answer in words, with the command line to paste, and its chart."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.console import counted, first_of, number, one_line, percent, shown
from orchestrator.deployment.engines import layouts_of
from orchestrator.deployment.processes import filled
from orchestrator.errors import InputError
from orchestrator.findings import caveats
from orchestrator.reports import charts
from orchestrator.reports.charts import BLUE, GREEN, GREY, RED, escape, figure, trace
from orchestrator.reports.page import Conclusion
from orchestrator.reports.points import gain_text, interval_text, result_text
from orchestrator.reports.tables import Table
from orchestrator.scenario.arguments import argument
from orchestrator.scenario.keys import leaves
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import goals_of
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest
from orchestrator.study.finals import Finalist, Finals, counts_gpus, score_of
from orchestrator.study.grid import VARIANT
from orchestrator.study.point import PointResult, name_of
from orchestrator.study.series import Series, runs_in
from workers.model.target import MASK, Json

QUESTION = "Which setting is best?"
_SIZES = re.compile(r"^variant$|\.(replicas|nodes|url)$")
_PASTED = {"host": "127.0.0.1", "port": "8000", "role": "both", "rank": "0", "nodes": "1"}


def tuning_answer(series: Series, rows: list[PointResult], finals: Finals | None) -> Conclusion:
    if finals is None:
        return Conclusion(QUESTION, "bad", "\n".join(_why_none(series, rows)))
    winner, first = finals.winner, finals.winner.rows[0]
    under = " under the SLO" * bool(goals_of(series.scenario))
    at_limit = " at its limit" * bool(first.capacity)
    tried = counted(len({row.point.place for row in rows}), "setting")
    name = "The starting point" if winner.is_start else first.setting_label
    lines = [
        f"{name} is the best of the {tried} tried: {_goodput(winner, finals)}{under}{at_limit}, "
        f"as the mean of {len(winner.rows)} more measurements{_on_fresh_starts(series)}.",
        *_beside_the_start(rows, finals),
    ]
    if first.capacity:
        lines.append(
            "For a capacity to promise, which lies under that limit, run `tokenstorm search`."
        )
    rivals = [each for each in finals.others if not each.is_start and each.behind]
    close = [e.rows[0].setting_label for e in rivals if e.behind and not e.behind.is_clear]
    lines += [f"It cannot be told apart from {'; or from '.join(close)}."] * bool(close)
    lines += _passed_over(rows, finals)
    doubts = list(_doubts(rows, finals))
    is_sure = not (
        doubts or (finals.start and finals.start.behind and not finals.start.behind.is_clear)
    )
    return Conclusion(QUESTION, "good" if is_sure else "unsure", "\n".join(lines + doubts))


def _on_fresh_starts(series: Series) -> str:
    return " on fresh starts" * (not series.scenario.target.urls)


def _goodput(finalist: Finalist, finals: Finals) -> str:
    gpus = finalist.rows[0].gpus
    each = f" per GPU, on {counted(gpus, 'GPU')}," if finals.per_gpu and gpus else ""
    return f"{number(finalist.score)} good requests/s{each}"


def _beside_the_start(rows: list[PointResult], finals: Finals) -> Iterator[str]:
    if (start := finals.start) is None:
        row = min((row for row in rows if row.point.is_start), key=lambda row: row.is_near_slo)
        if row.load == "missed" and (share := row.cells.get("attainment")) is not None:
            overloaded = " was overloaded, and" * row.verdict.overloaded
            yield (
                f"The starting point{overloaded} missed the SLO: {percent(share)} of its requests "
                f"were good, which is {number(score_of(row, per_gpu=finals.per_gpu))} a second"
                f"{' per GPU' * finals.per_gpu}. So it has no goodput under the SLO to compare with."
            )
        else:
            why = row.point.error or (
                "it missed its load" if row.load == "missed" else result_text(row)
            )
            why = one_line(why, 200).rstrip(".")
            yield f"The starting point gave no figure to compare with: {why}."
    elif gain := start.behind:
        missed = "" if start.holds else ", which missed the SLO"
        told = f"the starting point's {number(start.score)}{missed}"
        if gain.is_clear:
            yield f"That is {gain_text(gain)} than {told} ({interval_text(gain)})."
        elif start.holds:
            yield (
                f"It cannot be told apart from {told} ({interval_text(gain)}). More "
                "sweep.repeats, or a larger budget, would narrow that."
            )
        else:
            yield f"Its goodput cannot be told apart from {told} ({interval_text(gain)})."


def _passed_over(rows: list[PointResult], finals: Finals) -> Iterator[str]:
    """Settings that served more than the winner, and why they did not win."""
    ranked = {each.rows[0].point.place for each in (finals.winner, *finals.others)}
    ahead = [
        row
        for row in rows
        if row.point.place not in ranked
        and score_of(row, per_gpu=finals.per_gpu) > finals.winner.score
    ]
    for code in dict.fromkeys(row.unfair for row in ahead if row.unfair):
        labels = list(dict.fromkeys(row.setting_label for row in ahead if row.unfair == code))
        yield f"{first_of(labels, 3, '; ')} served more by doing less ({code}), and is left out."
    missed = [row for row in ahead if row.point.stage == "final" and not (row.holds or row.unfair)]
    if labels := list(dict.fromkeys(row.setting_label for row in missed)):
        yield f"{first_of(labels, 3, '; ')} served more, but missed the SLO when measured again."


def _doubts(rows: list[PointResult], finals: Finals) -> Iterator[str]:
    winner = finals.winner
    verdicts = [row.verdict.slo for row in winner.rows]
    if any(each and each.result != "pass" for each in verdicts):
        yield "Its runs were too short to promise the SLO, so confirm that with a longer `tokenstorm run`."
    if not finals.per_gpu and any(_SIZES.search(key) for row in rows for key in row.point.settings):
        yield (
            "The GPUs were not counted, so a larger deployment has an advantage. To rank per GPU, "
            "set serve.gpus, or telemetry.gpus in each variant."
        )
    if codes := list(caveats(finding for row in winner.rows for finding in row.findings)):
        yield f"Before you rely on that setting, read its warnings: {', '.join(codes)}."
    if winner.rows[0].capacity:
        if any(row.capacity and row.capacity.high is None for row in winner.rows):
            yield "Its searches ended before they found its limit, so it may take more."
    elif winner.rows[0].verdict.limited_by == "offered_load":
        yield (
            "It served all that was offered, and so may take more. To rank the settings by the "
            "most that they can take, set sweep.search=true."
        )


def _why_none(series: Series, rows: list[PointResult]) -> Iterator[str]:
    ran = [row for row in rows if row.summary and row.summary.answered]
    if needed_s := series.budget_needed_s:
        yield (
            "No setting is named, since the time ran out before the leaders could be measured again. "
            f"Run this again with the same output.dir and sweep.budget={needed_s / 60 + 1:.0f}m."
        )
    elif any(row.holds for row in rows):
        yield "No setting is named: each one that met the SLO missed it when it was measured again."
    elif ran:
        nearest = max(ran, key=lambda row: row.cells.get("attainment") or 0)
        share = nearest.cells.get("attainment")
        attained = f", with {percent(share)} attained" if share else ""
        yield f"No setting kept up and met the SLO. The nearest was {nearest.setting_label}{attained}."
        yield "Lower the load, or set sweep.search=true to find the most that each setting can take."
    else:
        yield "No setting met any load. Problems and the table of points say why."


def finals_table(finals: Finals | None) -> Table:
    header = ["Measured again", "good requests/s" + " per GPU" * bool(finals and finals.per_gpu)]
    header += ["each round", "the best is ahead by"]
    if finals is None:
        return Table(header, [])

    def cells(each: Finalist) -> list[str]:
        rounds = ", ".join(number(score_of(row, per_gpu=finals.per_gpu)) for row in each.rows)
        gain = f"{each.behind.gain:+.1%} ({interval_text(each.behind)})" if each.behind else "-"
        missed = "" if each.holds else " (missed the SLO)"
        return [each.rows[0].setting_label + missed, number(each.score), rounds, gain]

    return Table(header, list(map(cells, [finals.winner, *finals.others])), prose=True)


def to_paste(folder: Folder, series: Series, finals: Finals | None) -> str | None:
    """The winner as arguments of ours, and as its engine's own command line."""
    if finals is None:
        return None
    point = finals.winner.rows[0].point
    keys = dict(point.settings)
    variant = series.scenario.sweep.variants.get(keys.pop(VARIANT, None)) or {}
    # A dotted key would set only one field of a flag's mapping, and leave the others as they were.
    keys_given = dict(leaves(variant, whole_flags=True)) | keys
    words = [shlex.quote(argument(*pair)) for pair in keys_given.items()]
    lines = ["# In tokenstorm, add:", " ".join(words)] if words else []
    scenario = read_manifest(next(runs_in(folder / (point.dir or "")))).scenario
    lines += _commands(_with_swept_flags(scenario, keys))
    if any(MASK in line for line in lines):
        lines.append(f"# Put your own values back in place of {MASK}, which may be secret.")
    return "\n".join(lines) or None


def _with_swept_flags(scenario: Scenario, keys: Json) -> Scenario:
    """A point's name shows some values that its manifest masks."""
    serve = scenario.serve
    swept = {
        k.removeprefix("serve.flags."): v for k, v in keys.items() if k.startswith("serve.flags.")
    }
    clear = {name: v for name, v in swept.items() if MASK in str(serve.flags.get(name))}
    return replace(scenario, serve=replace(serve, flags=serve.flags | clear))


def _commands(scenario: Scenario) -> list[str]:
    serve = scenario.serve
    if serve.engine is None:
        return []
    try:
        layout = layouts_of(scenario)[0]
    except InputError:  # a flag that it must read is masked
        return []
    if serve.split or len(layout.ranks) > 1:
        return ["# `tokenstorm run --dry-run` with those prints the command of each node."]
    words = filled(layout.ranks[0], _PASTED).arguments
    if serve.engine == "simulator":
        words = ["tokenstorm", "simulate", *words[words.index("--host") :]]
    words[0] = words[0].replace("{python}", "python")
    env = [f"{name}={shlex.quote(value)}" for name, value in serve.env.items()]
    title = f"# Each of the {serve.replicas} replicas:" if serve.replicas > 1 else "# The server:"
    routing = ["# `tokenstorm run --dry-run` with those keys prints the router's."] * serve.routed
    return [title, " ".join([*env, shlex.join(words)]), *routing]


def progress_chart(rows: list[PointResult]) -> Json | None:
    """Every point in the order in which it was tried."""
    per_gpu = counts_gpus(rows)

    def kind(row: PointResult) -> tuple[str, str, str]:
        if row.best:
            return "the best, measured again", GREEN, "star"
        if row.point.is_start:
            return "start", GREY, "square" if row.holds else "square-open"
        if not row.goodput_per_s:
            return "no goodput", RED, "x"
        if not row.holds:
            return "missed, or stopped early", BLUE, "circle-open"
        return (
            ("measured again", BLUE, "diamond")
            if row.point.stage == "final"
            else ("met", BLUE, "circle")
        )

    traces = []
    for name, colour, symbol in dict.fromkeys(map(kind, rows)):
        own = {n: row for n, row in enumerate(rows, 1) if kind(row) == (name, colour, symbol)}
        scores = [score_of(row, per_gpu=per_gpu) for row in own.values()]
        name += ", which missed" * (symbol == "square-open")
        dots = trace(name, list(own), scores, colour, "markers", symbol=symbol, size=10)
        traces.append(
            dots | {"hovertext": [escape(f"{r.label}: {result_text(r)}") for r in own.values()]}
        )
    return figure(traces, "point", "good requests/s" + " per GPU" * per_gpu, 360)


def flag_charts(rows: list[PointResult]) -> Iterator[Json | None]:
    """For each key of the grid, the trials at each of its values."""
    trials = [row for row in rows if row.point.stage != "final" and row.goodput_per_s]
    per_gpu, whole = counts_gpus(rows), (row.point for row in rows if None not in row.point.place)
    keys = next((list(point.settings) for point in whole), [])
    for axis, key in enumerate(keys):
        own = [row for row in trials if key in row.point.settings]
        own.sort(key=lambda row: row.point.place[axis] or 0)
        values = list(dict.fromkeys(shown(row.point.settings[key]) for row in own))
        dots = trace(
            name_of(key),
            [values.index(shown(row.point.settings[key])) for row in own],
            [score_of(row, per_gpu=per_gpu) for row in own],
            BLUE,
            "markers",
            symbol=["circle" if row.holds else "circle-open" for row in own],
            size=9,
        )
        dots |= {"hovertext": [escape(row.label) for row in own]} | charts.NO_LEGEND
        across = charts.row_axis(escape(name_of(key)), values) | {
            "range": [-0.5, len(values) - 0.5]
        }
        yield figure([dots], across, "good requests/s" + " per GPU" * per_gpu, 260) if own else None
