"""`search`: the highest rate or concurrency that meets the SLO."""

from contextlib import suppress
from copy import deepcopy

import numpy as np

from orchestrator.capacity.bracket import Bracket, Trial, find_limit, find_plateau
from orchestrator.capacity.hopeless import Hopeless
from orchestrator.capacity.series import CAPACITY, Point, Series, opened, run_point
from orchestrator.console import say, shown
from orchestrator.errors import Exit, InputError, TokenstormError
from orchestrator.reducer.intervals import requests_to_show
from orchestrator.reducer.reduce import read_requests
from orchestrator.reducer.slo import FAILURES_ALLOWED
from orchestrator.reports.points import point_line
from orchestrator.reports.series import answer
from orchestrator.run.manifest import FORMAT_VERSION, read_manifest
from orchestrator.run.output import SERIES
from orchestrator.run.rig import Rig
from orchestrator.scenario.schema import Scenario
from orchestrator.storage import Folder
from orchestrator.workload.plan import DEFAULT_DURATION_S
from workers.orders import Json

_LONGEST_CONFIRMATION = 20  # times a point's length


def check_searchable(scenario: Scenario) -> None:
    if scenario.load.stages or scenario.load.speedup:
        raise InputError("a search sets the load itself; remove load.stages and load.speedup.")
    if scenario.search.over == "concurrency" and scenario.load.rate:
        raise InputError("search.over=concurrency is a closed loop; remove load.rate.")


def search(rig: Rig, scenario: Scenario, folder: Folder) -> Json:
    """Run or resume the search in `folder`, and return its capacity.json."""
    keys = scenario.search
    with opened(folder, "search", scenario) as series:
        runner, bracket = _Runner(rig, scenario, folder, series), Bracket()
        first = getattr(scenario.load, keys.over) or keys.min or 1
        plateau = keys.over == "concurrency" and not scenario.slo.limits
        steps = (find_plateau if plateau else find_limit)(keys, first, bracket)
        with suppress(StopIteration):
            wanted = next(steps)
            while True:
                wanted = steps.send(runner.trial(*wanted, bracket))
        capacity = _conclude(scenario, bracket, series, runner.summaries)
        series.finished = True
        folder.write_json(CAPACITY, capacity)
        folder.write_json(SERIES, series)
    return capacity


class _Runner:
    def __init__(self, rig: Rig, scenario: Scenario, folder: Folder, series: Series) -> None:
        self.summaries: dict[float, Json] = {}  # the latest at each load
        self._rig, self._scenario, self._folder, self._series = rig, scenario, folder, series
        self._fewest_clients: int | None = None
        self._unloaded_wait_s: float | None = None

    def trial(self, load: float, confirming: bool, bracket: Bracket) -> Trial:
        """Run a load. If the measurement fails, add clients while there is room, then try once more."""
        retried = False
        while True:
            scenario = self._at(load, confirming)
            point, summary = self._run(scenario, load)
            if summary is None:
                if not bracket.trials or point.exit_code == Exit.BAD_INPUT:
                    raise _point_error(point)
                died = point.exit_code == Exit.TARGET_FAILED
                return Trial(load, False, limit="target_died" if died else "invalid")
            run_folder = self._folder / (point.dir or "")
            if summary["validity"]["valid"] or summary["state"] == "target_died":
                self.summaries[load] = summary
                return self._judge(load, summary, run_folder)
            limited = summary["validity"]["client_limited"]
            clients = max(len(read_manifest(run_folder).clients), self._fewest_clients or 0)
            if limited and (room := self._rig.room_for_clients(scenario)) > clients:
                self._fewest_clients = min(room, 2 * clients)
                say(f"Our clients limited that point; trying it with {self._fewest_clients}.")
            elif retried:
                return Trial(load, False, limit="clients" if limited else "invalid")
            else:
                retried = True

    def _at(self, load: float, confirming: bool) -> Scenario:
        scenario = deepcopy(self._scenario)
        keys, over = scenario.load, scenario.search.over
        setattr(keys, over, int(load) if over == "concurrency" else load)
        scenario.cluster.clients = self._fewest_clients or scenario.cluster.clients
        keys.duration = keys.duration or (None if keys.requests else DEFAULT_DURATION_S)
        if confirming:
            nearest = self.summaries[min(self.summaries, key=lambda tried: abs(tried - load))]
            needed = requests_to_show(scenario.slo.attainment) if scenario.slo.limits else 0
            wanted = 1.3 * needed / max(1, nearest["requests"]["ok"]) if needed < np.inf else 0
            longer = min(_LONGEST_CONFIRMATION, max(2, wanted))
            keys.duration = keys.duration and round(keys.duration * longer, 1)
            keys.requests = keys.requests and round(keys.requests * longer)
        return scenario

    def _run(self, scenario: Scenario, load: float) -> tuple[Point, Json | None]:
        over, points = scenario.search.over, self._series.points
        point = Point(f"{len(points) + 1:02}-{over}-{shown(load)}", {f"load.{over}": load})
        points.append(point)
        say(f"\nPoint {len(points)}: {over} {shown(load)}")
        patience_s = 30.0 if self._unloaded_wait_s is None else max(2.0, 10 * self._unloaded_wait_s)
        summary = run_point(
            self._rig, scenario, self._folder, point, Hopeless(scenario, patience_s)
        )
        self._folder.write_json(SERIES, self._series)
        if summary is not None:
            say(point_line(summary))
            latency = summary["latency_ms"]
            wait_ms = latency["ttft"]["p50"] or latency["e2e"]["p50"]
            if wait_ms and self._unloaded_wait_s is None:
                self._unloaded_wait_s = wait_ms / 1000
        return point, summary

    def _judge(self, load: float, summary: Json, folder: Folder) -> Trial:
        slo, throughput = summary["slo"], summary["throughput"]
        limit = self._limit(summary)
        by_rate = self._scenario.search.over == "rate"
        return Trial(
            load,
            held=limit is None,
            passed=limit is None and (slo is None or slo["result"] == "pass"),
            limit=limit,
            typical_ms=summary["latency_ms"]["e2e_from_due"]["p50"],
            finished_per_s=_finished_per_s(folder) if by_rate and _overloaded(summary) else None,
            tokens_per_s=throughput["output_tokens_per_s"] or throughput["requests_per_s"] or 0,
            alone=(summary["streams"]["open"]["mean"] or 1) < 0.5,
            too_short=bool(slo) and slo["judged"] < requests_to_show(slo["target"]),
        )

    def _limit(self, summary: Json) -> str | None:
        """What a point ran into, if anything."""
        slo = summary["slo"]
        if (
            summary["state"] == "target_died"
        ):  # a server of ours is restarted, and the search goes on
            return "errors" if self._scenario.serve.engine else "target_died"
        if (summary["failure_share"] or 0) > (1 - slo["target"] if slo else FAILURES_ALLOWED):
            return "errors"
        if slo and (slo["attainment"] or 0) < slo["target"]:
            missed = sorted(slo["misses"].keys() & slo["limits"].keys())
            return str(max(missed, key=slo["misses"].get, default="throughput"))
        stuck = not slo and (summary["requests"]["unfinished"] or summary["held_back"])
        return "throughput" if stuck or _overloaded(summary) else None


def _overloaded(summary: Json) -> bool:
    return bool(summary["queue_growth_ms_per_s"]) or summary["state"] == "cut_short"


def _point_error(point: Point) -> Exception:
    error = TokenstormError(f"the search cannot go on: {point.error}")
    error.exit_code = Exit(point.exit_code or Exit.INVALID)
    return error


def _finished_per_s(folder: Folder) -> float | None:
    records = read_requests(folder, ["request_index", "status", "end_ns"]).to_pandas()
    ends_ns = np.sort(records["end_ns"][records["status"] == "ok"])
    if len(ends_ns) < 5 or ends_ns[-1] == ends_ns[0]:
        return None
    return float(1e9 / np.polyfit(np.arange(len(ends_ns)), ends_ns - ends_ns[0], 1)[0])


def _conclude(
    scenario: Scenario, bracket: Bracket, series: Series, summaries: dict[float, Json]
) -> Json:
    limited_by = bracket.limited_by or "search.max"
    codes = {"clients": Exit.INVALID, "invalid": Exit.INVALID, "target_died": Exit.TARGET_FAILED}
    code = codes.get(limited_by, Exit.OK)
    if summaries and not any(summary["requests"]["ok"] for summary in summaries.values()):
        code = Exit.TARGET_FAILED
    best = summaries.get(bracket.capacity or 0)
    gpus = best and best["gpus"]
    capacity = {
        "format_version": FORMAT_VERSION,
        "over": scenario.search.over,
        "capacity": bracket.capacity,
        "low": bracket.low,
        "high": None if limited_by in ("clients", "invalid") else bracket.high,  # not the server's
        "limited_by": limited_by,
        "limits": scenario.slo.limits,
        "attainment": scenario.slo.attainment if scenario.slo.limits else None,
        "output_tokens_per_s": best and best["throughput"]["output_tokens_per_s"],
        "gpus": gpus and gpus["count"],
        "capacity_per_gpu": gpus and bracket.capacity / gpus["count"],
        "simulated": any(summary["simulated"] for summary in summaries.values()),
        "points": len(series.points),
        "exit_code": code,
    }
    return capacity | {"answer": answer(capacity)}
