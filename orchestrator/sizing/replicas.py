"""`search.over=replicas`: the fewest replicas of a twin that take a load.

What one replica takes depends on how many there are: a router evens the load out, and scatters or
gathers the cache's hits. So we find the capacity of a few fleets, from one replica up to the one
that seems enough, and interpolate between them.
"""

import math
from copy import deepcopy
from dataclasses import replace

import numpy as np
from msgspec import structs

from orchestrator.console import counted, say
from orchestrator.errors import Exit, InputError
from orchestrator.rounding import significant
from orchestrator.scenario.schema import MOST_REPLICAS, Scenario
from orchestrator.sizing.demand import by_hour
from orchestrator.sizing.search import CONFIRMING, confirming_s, predicted_point, search
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES, read_manifest
from orchestrator.store.summary import Summary
from orchestrator.study.answer import with_answer
from orchestrator.study.capacity import CAPACITY, Capacity
from orchestrator.study.conclude import priced_sizing
from orchestrator.study.search import check_searchable
from orchestrator.study.series import Point, Runner, Series, opened, runs_in
from orchestrator.study.sizing import FleetCapacity, Hour, Sizing

_MOST_FLEETS, _NEAR = 5, 1.3  # a fleet this near one that was tried is not tried itself
_MOST_STREAMS, _FEWEST_SIMULATED, _MOST_SIMULATED = 800, 4, 16


def load_of(scenario: Scenario) -> tuple[Scenario, float, list[float]]:
    """The search for each fleet's capacity, the load to take in its units, and any day's demand."""
    inner, load, demand = deepcopy(scenario), scenario.load, scenario.search.demand
    hours = by_hour(demand) if isinstance(demand, list | str) else []
    keys = inner.search
    keys.demand, keys.spare, keys.min, keys.max = None, 0, None, None
    if peak := max(hours, default=demand or load.rate):
        keys.over, inner.load.rate = "rate", None
    elif load.concurrency and not (load.replay_key or load.speedup):
        if not scenario.slo.limits:
            raise InputError(
                "one replica serves any load.concurrency in the end; give an SLO, like slo.ttft_ms=500."
            )
        keys.over, peak, inner.load.concurrency = "concurrency", load.concurrency, None
    elif not scenario.dataset.generated and not load.stages:
        keys.over, peak = "scale", load.scale or 1
    else:
        raise InputError(
            "search.over=replicas needs a load: search.demand or load.rate in requests/s, "
            "load.concurrency, or a trace with its own times."
        )
    check_searchable(inner)
    return inner, peak, hours


def size(runner: Runner, scenario: Scenario, folder: Folder) -> Capacity:
    inner, peak, hours = load_of(scenario)
    with opened(runner, folder, "search", scenario) as series:
        series.points, series.finished = [], False
        fleets = _Fleets(runner, inner, folder, series)
        fleets.try_(replicas := 1)
        while fleets.meets_any and len(fleets.found) < _MOST_FLEETS:
            replicas = fleets.needed(peak)
            tried = min(fleets.found, key=lambda each: abs(math.log(each / replicas)))
            # Among a few replicas, one more or fewer changes much.
            if tried == replicas or (replicas > 8 and 1 / _NEAR < tried / replicas < _NEAR):
                if replicas == 1 or replicas > 4 or replicas - 1 in fleets.found:
                    break
                replicas -= 1
            fleets.try_(replicas)
        found = _concluded(scenario, fleets, peak, hours)
        if found.sizing:
            name, summary = fleets.confirming(peak / found.sizing.needed)
            assert summary.prediction is not None
            found = structs.replace(found, confirm=summary.prediction.confirm, confirm_dir=name)
        series.finished = True
        folder.write_json(CAPACITY, found := with_answer(found))
        folder.write_json(SERIES, series)
    return found


class _Fleets:
    def __init__(self, runner: Runner, inner: Scenario, folder: Folder, series: Series) -> None:
        self.found, self.tried = dict[int, Capacity](), list[FleetCapacity]()
        self.inner, self._runner, self._folder, self._series = inner, runner, folder, series

    @property
    def meets_any(self) -> bool:
        return all(found.capacity for found in self.found.values())

    def try_(self, replicas: int) -> None:
        streams = max((found.streams or 1 for found in self.found.values()), default=1)
        simulated = min(
            replicas, int(np.clip(_MOST_STREAMS / streams, _FEWEST_SIMULATED, _MOST_SIMULATED))
        )
        scaled = f", as {simulated} of them" * (simulated < replicas)
        say(f"\nThe capacity of {counted(replicas, 'replica')}{scaled}")
        point = Point(f"replicas-{replicas}", {"twin.replicas": replicas})
        self._series.points.append(point)
        own = self._folder / point.name
        found = self.found[replicas] = search(
            self._runner, self._with(simulated, replicas), own, confirm=False
        )
        self._runner.publish(own)
        point.dir, point.exit_code = point.name, found.exit_code
        self._folder.write_json(SERIES, self._series)
        middle = found.estimate or found.capacity or 0
        low, high = found.interval or (middle, middle)
        each = (significant(load / simulated, 4) for load in (middle, low, high))
        self.tried = sorted(
            [*self.tried, FleetCapacity(replicas, simulated, *each)], key=lambda f: f.replicas
        )

    def needed(self, load: float, end: str = "each") -> int:
        """By the estimate of what `each` replica takes, or by its `low` or `high` end."""
        counts = np.arange(1, MOST_REPLICAS + 1)
        places = [-(fleet.replicas**-0.5) for fleet in self.tried]
        each = np.interp(-(counts**-0.5), places, [getattr(fleet, end) for fleet in self.tried])
        if not (enough := counts * each >= load).any():
            if end == "low":
                return 0
            raise InputError(
                f"that load takes over {MOST_REPLICAS:,} replicas, which is past the limit."
            )
        return int(counts[enough.argmax()])

    def confirming(self, load: float) -> tuple[str | None, Summary]:
        """One replica with its share of the peak, or what it can take alone if that is less."""
        scenario, over = self._with(1, 1), self.inner.search.over
        load = min(load, self.tried[0].low or self.tried[0].each)
        load = max(1, math.floor(load)) if over == "concurrency" else significant(load, 3)
        setattr(scenario.load, over, load)
        if over != "scale":
            scenario.load.requests = None
            scenario.load.warmup = read_manifest(
                next(runs_in(self._folder / "replicas-1"))
            ).scenario.load.warmup
            scenario.load.duration = confirming_s(scenario, load if over == "rate" else 10)
        elif replayed := self.found[1].replayed:
            scenario.load = replayed.load(scenario.load, None)
        say(f"\nThe run that would confirm it: one replica, at {over} {load:g}")
        point = Point(f"{CONFIRMING}-{over}-{load:g}", {"twin.replicas": 1, f"load.{over}": load})
        summary = predicted_point(self._runner, scenario, self._folder, point)
        return point.dir, summary

    def _with(self, simulated: int, replicas: int) -> Scenario:
        scenario, given = deepcopy(self.inner), self.inner.twin
        scenario.twin = replace(
            given, replicas=simulated, part_of=replicas if simulated < replicas else None
        )
        if gpus := scenario.telemetry.gpus:
            scenario.telemetry.gpus = math.ceil(gpus / given.replicas * simulated)
        return scenario


def _concluded(scenario: Scenario, fleets: _Fleets, peak: float, hours: list[float]) -> Capacity:
    one = fleets.found[1]
    spare = scenario.search.spare
    price = scenario.telemetry.price_per_gpu_hour
    blank = {"capacity": None, "estimate": None, "interval": None, "low": None, "high": None}
    blank |= dict.fromkeys(
        ("output_tokens_per_s", "gpus", "capacity_per_gpu", "replayed", "confirm")
    )
    blank |= dict.fromkeys(("cost_per_million_output_tokens", "peak_requests_per_s", "confirm_dir"))
    common = {"over": "replicas", "points": len(fleets.found), "exit_code": Exit.OK}
    if not fleets.meets_any:
        return structs.replace(list(fleets.found.values())[-1], **blank, **common)

    needed = fleets.needed(peak)
    nearest = fleets.found[min(fleets.found, key=lambda each: abs(math.log(each / needed)))]
    fewest, most = fleets.needed(peak, "high"), fleets.needed(peak, "low")
    replicas = needed + spare
    day = [
        Hour(
            rate, fleets.needed(rate) + spare, (safe := fleets.needed(rate, "low")) and safe + spare
        )
        for rate in hours
    ]
    sizing = Sizing(
        over=one.over,
        load=peak,
        needed=needed,
        spare=spare,
        routing=scenario.twin.routing,
        fleets=fleets.tried,
        hours=day,
    )
    answer = {"capacity": replicas, "estimate": replicas, "low": replicas, "sizing": sizing}
    answer["interval"] = (fewest + spare, most + spare) if most else None
    return priced_sizing(structs.replace(nearest, **blank | answer, **common), one.gpus, price)
