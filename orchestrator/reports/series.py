"""A sweep's or a search's results: the answer in words, and the files that show it."""

from orchestrator.capacity.series import CAPACITY, Series, read_series
from orchestrator.console import counted, one_line
from orchestrator.errors import Exit
from orchestrator.reducer.intervals import requests_to_show
from orchestrator.reports.page import Answer, Page, Section, write_page
from orchestrator.reports.points import Row, points_csv, points_table
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.series_charts import capacity_chart, interactivity_chart, latency_charts
from orchestrator.reports.tables import aligned
from orchestrator.reports.wording import LIMIT_NAMES, SIMULATED, limits_text, number, percent
from orchestrator.storage import Folder
from workers.orders import Json

_MISSES = {name: f"the {text} limit was missed" for name, text in LIMIT_NAMES.items()} | {
    "throughput": "throughput stopped following the load",
    "errors": "requests failed",
    "target_died": "the server died",
}
_STOPS = {
    "search.max": "The search stopped at search.max.",
    "invalid": "A measurement then failed twice.",
    "clients": "Our own clients were the limit, with no room for more, so the server's capacity is "
    "unknown; add machines.",
}


def answer(found: Json) -> str:
    """capacity.json in a sentence or two."""
    capacity, low, high, cause = (found[name] for name in ("capacity", "low", "high", "limited_by"))

    def load(amount: float) -> str:
        return f"{amount:,g} requests/s" if found["over"] == "rate" else counted(amount, "stream")

    goal = ""
    if found["limits"]:
        share = percent(found["attainment"])
        goal = f" with {limits_text(found['limits'])} for {share} of requests"
    ending = _STOPS[cause] if high is None else f"At {load(high)}, {_MISSES[cause]}."
    if low is None:
        return f"No load held{goal}. {ending}"
    if capacity is None:
        return (
            f"{load(low)} held{goal}, but no point was long enough to pass: that takes "
            f"{requests_to_show(found['attainment']):,.0f} requests, and more near the limit. "
            f"Raise load.duration, or lower slo.attainment. {ending}"
        )
    parts = [f"Capacity: {'' if high else 'at least '}{load(capacity)}{goal}."]
    if found["output_tokens_per_s"]:
        parts.append(f"That is {number(found['output_tokens_per_s'])} output tokens/s.")
    if found["gpus"]:
        parts.append(f"Per GPU, of {found['gpus']}: {load(round(found['capacity_per_gpu'], 3))}.")
    if low > capacity:
        parts.append(f"{load(low)} also held, but not beyond doubt.")
    return " ".join([*parts, ending])


def publish_series(folder: Folder) -> tuple[str, Exit]:
    """Write sweep.csv and report.html. Returns the text to show, and the exit code."""
    series = read_series(folder)
    rows = [Row.read(folder, point) for point in series.points]
    found = folder.read_json(CAPACITY) if series.finished and folder.has(CAPACITY) else None
    if series.kind == "search":
        rows.sort(key=lambda row: list(row.point.settings.values()))
    simulated = any((row.summary or row.capacity or {}).get("simulated") for row in rows)
    banner = SIMULATED if simulated else None
    table, answers = points_table(rows), _answers(series, rows, found)
    problems = [f"{row.label}: {one_line(row.problem, 400)}" for row in rows if not row.sound]

    folder.write("sweep.csv", points_csv(rows))
    sections = [
        Section("Problems", lines=problems),
        Section(
            "Latency against throughput",
            "Times are from the due time. The knee has the most throughput for its latency.",
            charts=latency_charts(rows, series.scenario["slo"]),
        ),
        Section("Speed for each user against total output", charts=[interactivity_chart(rows)]),
        Section("Capacity", charts=[capacity_chart(rows)]),
        Section("Points", "Latencies are in ms. Each links to its own report.", [table]),
        *scenario_sections(series.kind, series.scenario),
    ]
    title = "Capacity search" if series.kind == "search" else "Sweep"
    labels = series.scenario["output"]["labels"]
    told = subtitle(series.start_ns, labels, counted(len(rows), "point"))
    write_page(folder, Page(title, told, answers, sections, banner))

    text = "\n\n".join(filter(None, [banner, aligned(table), "\n".join(problems), answers[0].text]))
    codes = [row.point.exit_code or 0 for row in rows if not row.sound]
    worst = max([*codes, Exit.OK if series.finished else Exit.INVALID])
    return f"\n{text}", Exit(found["exit_code"] if found else worst)


def _answers(series: Series, rows: list[Row], found: Json | None) -> list[Answer]:
    sound = [row for row in rows if row.sound]
    trust = Answer(
        "Can the measurement be trusted?",
        "good" if len(sound) == len(rows) else "unsure",
        f"{len(sound)} of {counted(len(rows), 'point')} gave a valid measurement.",
    )
    if found:
        tone = "good" if found["capacity"] and not found["exit_code"] else "bad"
        return [Answer("How much can it take?", tone, found["answer"]), trust]
    if not series.finished:
        advice = f"The {series.kind} is unfinished; run it again with this output.dir to resume it."
        return [Answer("Is it finished?", "bad", advice), trust]
    answers = [_best([row for row in sound if _held(row)]), trust]
    if short := [_shortfall(row) for row in sound if not _held(row)]:
        answers.append(Answer("Where did it fall short?", "unsure", "\n".join(short[:4])))
    return answers


def _held(row: Row) -> bool:
    if row.summary is None:
        return bool(row.cells.get("capacity"))
    slo = row.summary["slo"]
    within = slo is None or (slo["attainment"] or 0) >= slo["target"]
    return within and not row.summary["queue_growth_ms_per_s"]


def _shortfall(row: Row) -> str:
    attainment = row.cells.get("attainment")
    attained = "" if attainment is None else f", {percent(attainment)} attained"
    return f"{row.label}: {row.result}{attained}"


def _best(rows: list[Row]) -> Answer:
    question = "Which point did most?"
    if not rows:
        return Answer(question, "bad", "No point was valid, steady and within any SLO set.")
    ranks = ("capacity_per_gpu", "capacity", "output_tokens_per_s")
    best = max(rows, key=lambda row: [row.cells.get(name) or 0 for name in ranks])
    if best.capacity is not None:
        return Answer(question, "good", f"{best.label}. {best.capacity['answer']}")
    result = best.cells["slo_result"]
    most = f"The most output{f' within the SLO ({result})' if result else ''}"
    tokens_per_s = number(best.cells["output_tokens_per_s"])
    return Answer(question, "good", f"{most} was {tokens_per_s} tokens/s, at {best.label}.")
