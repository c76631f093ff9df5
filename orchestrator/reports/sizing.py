"""The page of a search over replicas, for whoever signs the order."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby

from msgspec.structs import replace

from orchestrator.console import counted, number, one_line, percent
from orchestrator.reports.calibration import check_table, error_words, probed_words
from orchestrator.reports.charts import BLUE, GREY, ORANGE, bars, figure, limit_line, trace
from orchestrator.reports.page import REPORT, Conclusion, Page, Section
from orchestrator.reports.prediction import confirm_section
from orchestrator.reports.run_page import scenario_sections, subtitle
from orchestrator.reports.sentences import banner_of
from orchestrator.reports.tables import Table
from orchestrator.store.summary import Summary
from orchestrator.store.twin import Twin
from orchestrator.study.answer import goal_words, sureness_words
from orchestrator.study.capacity import Capacity
from orchestrator.study.series import Series
from orchestrator.study.sizing import UNITS, Sizing
from orchestrator.twin.confirming import changes_in
from workers.model.target import Json

_HOURS_A_MONTH = 730
_ROUTINGS = {
    "round_robin": "to each replica in turn",
    "least_busy": "to the least busy replica",
    "session": "to a replica by their session",
    "prefix": "to a replica that has their start cached",
}


def sizing_page(
    series: Series, found: Capacity, sizing: Sizing, twin: Twin, sample: Summary
) -> Page:
    """`sample` is a predicted run of its traffic."""
    buy = f"{_order(sizing, sizing.replicas)}.\nThey take {sizing.load_words}{goal_words(found)}"
    buy += f", even with {sizing.spare:,} of them lost." if sizing.spare else ". None is spare."
    sure = sureness_words(found)
    if found.findings:
        sure += f"\nRead the {counted(len(found.findings), 'warning')} below first."
    narrow = (
        found.interval and found.interval[1] <= 1.25 * sizing.replicas + 1 and not found.findings
    )
    # Their gains are of the fleet that was simulated, which is not the one to buy.
    causes = (
        [replace(each, gains=[]) for each in found.diagnosis.causes[:1]] if found.diagnosis else []
    )
    return Page(
        f"Sizing for {sizing.load_words}: {one_line(twin.served or 'the target', 80)}",
        subtitle(series.start_ns, series.scenario.output.labels),
        [
            Conclusion("What to buy", "good", buy),
            Conclusion("What it costs", "good" if sizing.price_each else "unsure", _cost(sizing)),
            Conclusion("How sure is that?", "good" if narrow else "unsure", sure),
        ],
        [
            Section("Warnings", lines=list(map(str, found.findings))),
            Section("The choices", tables=[_choices(found, sizing)]),
            Section("What it assumes", lines=list(_assumptions(series, sizing, twin, sample))),
            Section(
                "Through the day",
                sizing.day_words,
                charts=[_day_chart(sizing), _demand_chart(sizing)],
            ),
            Section("By the hour", tables=[hours_table(sizing)], folded=True),
            confirm_section(found.confirm),
            Section(
                "What a fleet can take",
                "Each row links to its search.",
                [fleets_table(sizing)],
                [_fleet_chart(sizing)],
            ),
            Section("What gives way first, under more load", causes=causes),
            Section(
                "How the twin did against the real server",
                probed_words(twin),
                [check_table(twin)],
                folded=True,
            ),
            *scenario_sections("search", series.scenario),
        ],
        banner_of(found),
    )


def fleets_table(sizing: Sizing) -> Table:
    rows = [
        [
            counted(fleet.replicas, "replica"),
            f"{fleet.simulated:,}",
            number(fleet.each),
            f"{number(fleet.replicas * fleet.each)} ({number(fleet.replicas * fleet.low)} to "
            f"{number(fleet.replicas * fleet.high)})",
        ]
        for fleet in sizing.fleets
    ]
    links: list[str | None] = [f"replicas-{fleet.replicas}/{REPORT}" for fleet in sizing.fleets]
    return Table(["Fleet", "simulated", "each", f"{UNITS[sizing.over]} in all"], rows, links)


def hours_table(sizing: Sizing) -> Table:
    """Hours that are alike share a row."""
    rows, since = [], 0
    for hour, alike in groupby(sizing.hours):
        until = since + len(list(alike))
        span, since = f"{since:02}:00 to {until:02}:00", until
        rows.append(
            [
                span,
                number(hour.requests_per_s),
                f"{hour.replicas:,}",
                f"{hour.at_most:,}" if hour.at_most else "-",
            ]
        )
    return Table(["Hours", "requests/s", "replicas", "to be safe"], rows)


def _order(sizing: Sizing, replicas: int) -> str:
    each = (
        f" of {counted(sizing.gpus_each, 'GPU')}: {counted(sizing.gpus_each * replicas, 'GPU')} in all"
        if sizing.gpus_each
        else ""
    )
    return counted(replicas, "replica") + each


def _cost(sizing: Sizing) -> str:
    if not sizing.price_each:
        return "Give telemetry.gpus and telemetry.price_per_gpu_hour to `tokenstorm report` on this folder."
    hour = sizing.price_each * sizing.replicas
    told = f"{hour:,.2f} an hour, or {_HOURS_A_MONTH * hour:,.0f} a month."
    if sizing.hours:
        scaled = sizing.price_each * sum(each.replicas for each in sizing.hours) / len(sizing.hours)
        told += f"\nScaled by the hour, {_HOURS_A_MONTH * scaled:,.0f} a month."
    return told


def _choices(found: Capacity, sizing: Sizing) -> Table:
    fewest, most = map(int, found.interval or (sizing.replicas, sizing.replicas))
    choices = {
        fewest: "Only if the twin is too gloomy by its whole error.",
        most: "Enough even if the twin is too hopeful by its whole error.",
    }
    if most != sizing.replicas or not found.interval:
        choices[sizing.replicas] = "The prediction."
    else:
        choices[most] = f"The prediction. {choices[most]}"
    rows = [
        [
            counted(replicas, "replica"),
            f"{replicas * sizing.gpus_each:,}" if sizing.gpus_each else "-",
            f"{replicas * sizing.price_each:,.2f}" if sizing.price_each else "-",
            f"{replicas * sizing.price_each * _HOURS_A_MONTH:,.0f}" if sizing.price_each else "-",
            text,
        ]
        for replicas, text in sorted(choices.items())
    ]
    return Table(["Order", "GPUs", "an hour", "a month", "when it is enough"], rows, prose=True)


def _assumptions(series: Series, sizing: Sizing, twin: Twin, sample: Summary) -> Iterator[str]:
    scenario, tokens, ok = series.scenario, sample.tokens, max(1, sample.requests.ok)
    day = f"{datetime.fromtimestamp(twin.start_ns / 1e9, UTC):%Y-%m-%d}"
    changes = changes_in(scenario.twin)
    but = f", but with {' and '.join(changes)}" * bool(changes)
    yield (
        f"Each replica is like the server that was calibrated on {day}: the same GPUs, model, engine "
        f"and settings{but}."
    )
    yield f"Its speed is known to {error_words(twin)}, from a check on traffic that the fit had not seen."
    cached = (
        f", {percent(round(tokens.cached / tokens.input, 2))} of them cached on a single replica,"
        if tokens.cached and tokens.input
        else ""
    )
    yield (
        f"A request has about {number((tokens.input or 0) / ok)} tokens of prompt{cached} and "
        f"{number((tokens.output or 0) / ok)} of "
        "answer. Longer ones take more replicas."
    )
    if sizing.over == "rate":
        load = scenario.load
        arrivals = {
            "poisson": "at random",
            "constant": "evenly",
            "gamma": f"at random, with a burstiness of {load.burstiness}",
        }
        yield (
            f"Requests arrive {arrivals[load.arrivals]}, at a steady {sizing.load_words}. A burst "
            "above that is not covered."
        )
    yield f"A router that is never the limit gives them {_ROUTINGS[sizing.routing]}."
    if sizing.spare:
        yield (
            "The SLO holds once a loss has been routed around. Requests that are on a replica when "
            "it dies fail."
        )
    if sizing.hours:
        yield "When scaling, a replica is warm before its hour begins, and is paid for by the hour."
    if sizing.price_each and sizing.gpus_each:
        yield (
            f"A GPU costs {sizing.price_each / sizing.gpus_each:,.2f} an hour, a month has "
            f"{_HOURS_A_MONTH} hours, and nothing else is counted."
        )
    if sizing.scaling_words:
        yield sizing.scaling_words


def _day_chart(sizing: Sizing) -> Json | None:
    if not sizing.hours:
        return None
    middles = [place + 0.5 for place in range(len(sizing.hours))]
    traces = [
        bars("scaled", middles, [hour.replicas for hour in sizing.hours], BLUE),
        trace(
            "to be safe",
            middles,
            [hour.at_most or None for hour in sizing.hours],
            ORANGE,
            "markers",
            size=5,
        ),
        trace("fixed", [0, len(middles)], [sizing.replicas] * 2, GREY, dash="dash"),
    ]
    return figure(traces, {"title": "hour", "dtick": 3}, "replicas")


def _demand_chart(sizing: Sizing) -> Json | None:
    middles = [place + 0.5 for place in range(len(sizing.hours))]
    demand = bars("demand", middles, [hour.requests_per_s for hour in sizing.hours], GREY)
    return figure([demand], {"title": "hour", "dtick": 3}, "requests/s at the hour's peak")


def _fleet_chart(sizing: Sizing) -> Json | None:
    fleets = sizing.fleets
    counts = [fleet.replicas for fleet in fleets]
    traces = [
        trace("predicted", counts, [f.replicas * f.each for f in fleets], BLUE, "lines+markers")
    ]
    for end in ("low", "high"):
        loads = [fleet.replicas * getattr(fleet, end) for fleet in fleets]
        traces.append(
            trace("95% interval", counts, loads, GREY, dash="dot") | {"showlegend": end == "low"}
        )
    traces.append(limit_line("the load", [*counts, sizing.needed], sizing.load))
    return figure(traces, "replicas", UNITS[sizing.over], 280) if len(fleets) > 1 else None
