"""What a search or a sweep will do, and about how long that takes."""

from collections.abc import Iterator
from itertools import groupby

from orchestrator.console import counted, duration, number, percent, shown
from orchestrator.plan.plan import DEFAULT_DURATION_S
from orchestrator.scenario.schema import Scenario, limits_text
from orchestrator.scenario.tenants import common_slo
from orchestrator.study.evidence import seeks_plateau
from orchestrator.study.raised import fixed_rates, fixed_words, raised_tenant
from orchestrator.study.replayed import Replayed, replayed_by
from orchestrator.study.search import IN_ALL, whole_time
from orchestrator.study.series import Point
from orchestrator.study.steps import first_load, within
from orchestrator.study.sweep import in_turns

_BETWEEN_S, _USUAL_POINTS = 4, 14


def search_lines(scenario: Scenario) -> Iterator[str]:
    keys, slo, load = scenario.search, common_slo(scenario), scenario.load
    time = whole_time(scenario, replayed := replayed_by(scenario))
    goal = f"the highest {keys.over} at which the server keeps up"
    if seeks_plateau(scenario):
        goal = "the fewest streams that get 95% of the most throughput"
    elif slo is None:
        goal = f"the highest {keys.over} at which every tenant meets its SLO"
    elif slo.limits:
        goal = f"the highest {keys.over} with {limits_text(slo.limits)}"
        goal += f" for {percent(slo.attainment)} of requests"
    yield f"Search: for {goal}."
    if fixed := fixed_rates(scenario):
        yield f"  It raises {raised_tenant(scenario) or 'load.rate'}, beside {fixed_words(fixed)}."
    length = duration(time.short_s)
    if load.requests and not load.duration:
        length = counted(load.requests, "request")
    most = f", to at most {shown(keys.max)}," if keys.max else ""
    first = within(keys, max(first_load(scenario), replayed.least_scale if replayed else 0))
    start = f"{keys.over} {shown(first)}"
    if replayed:
        peak = f"{number(replayed.peak_requests_per_s)} requests/s"
        yield f"  The trace has {counted(replayed.users, 'user')}, and {peak} at its peak."
        yield f"  {replayed.plan_words}"
        yield from [f"  {replayed.doubt}"] if replayed.doubt else ()
    yield f"  From {start}, points of {length} raise the load{most} until it is too much."
    more = "More" if replayed else "Longer"
    yield f"  {more} points on both sides of the limit then narrow the estimate."
    if (seconds := _search_s(scenario, replayed)) is None:
        yield "Time: that of about 20 times load.requests; search.budget would bound it."
    else:
        start = ", besides 1 start of the servers" * bool(scenario.serve.engine)
        yield f"Time: up to about {duration(seconds)}{start}; search.budget sets it."
        if not keys.budget:
            most = duration(IN_ALL * time.left_s)
            yield f"  With sessions or long answers, warm-ups and waits can stretch that to {most}."


def sweep_lines(points: list[tuple[Point, Scenario]], *, searching: bool) -> Iterator[str]:
    points = in_turns(points)
    scenarios = [scenario for _, scenario in points]
    times_s = [
        each.search.budget or _search_s(each, replayed_by(each)) if searching else _run_s(each)
        for each in scenarios
    ]
    yield f"Sweep: {counted(len(points), 'point')}, with a {'search' if searching else 'run'} at each."
    for (point, _), seconds in zip(points, times_s, strict=True):
        yield f"  {point.name}: {duration(seconds) if seconds else 'until its requests are done'}"
    known_s, unknown = sum(filter(None, times_s)), times_s.count(None)
    parts = [f"about {duration(known_s)}"] if known_s else []
    parts += [f"as long as the server needs for {counted(unknown, 'point')}"] if unknown else []
    yield f"Time: {', and '.join(parts)}{_starts(points)}."
    if any(each.load.start == "steady" and not each.load.requests for each in scenarios):
        yield "  With sessions or long answers, warm-ups and waits add to that."


def _starts(points: list[tuple[Point, Scenario]]) -> str:
    starts = groupby((each.serve, point.repeat) for point, each in points)
    count = sum(bool(serve.engine) for (serve, _), _ in starts)
    return f", besides {counted(count, 'start')} of the servers" if count else ""


def _search_s(scenario: Scenario, replayed: Replayed | None) -> float | None:
    if scenario.search.budget or (scenario.load.requests and not scenario.load.duration):
        return scenario.search.budget
    return whole_time(scenario, replayed).left_s + _USUAL_POINTS * _BETWEEN_S


def _run_s(scenario: Scenario) -> float | None:
    load = scenario.load
    ends_s = load.length_s, load.requests and load.rate and load.requests / load.rate
    counted_out = load.requests or scenario.dataset.path
    seconds = min(filter(None, ends_s), default=None if counted_out else DEFAULT_DURATION_S)
    return seconds and load.warmup + seconds + _BETWEEN_S
