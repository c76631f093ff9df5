"""How right default searches and runs are, on the stored cases of tests/support/cases."""

import io
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import msgspec
import numpy as np

from orchestrator.reducer.reduce import reduce_run
from orchestrator.runners import virtual_runner
from orchestrator.store.folder import Folder
from orchestrator.store.summary import Summary
from orchestrator.study.search import search
from orchestrator.virtual.world import VirtualWorld
from scripts.benchmarks.options import Options
from tests.support.cases import truth
from tests.support.cases.case import STORED, Case, stored_cases

_CASES, _DEFAULT_BUDGET_S, _CHEAPEST_SEED = 40, 600, 19


class Searched(NamedTuple):
    """Loads are shares of the truth, and NaN where there was none."""

    estimate: float
    low: float
    high: float
    capacity: float
    minutes: float
    budget_needed_s: float


class Ran(NamedTuple):
    """A run at 70% of the truth, as shares of the long run's figures, and one at 130%."""

    sent: float
    ttft: float
    tpot: float
    e2e: float
    overloaded: bool
    unsteady: bool  # it says that it did not reach a steady state
    passed_at_130: bool


@contextmanager
def _world(case: Case) -> Iterator[tuple[VirtualWorld, Folder]]:
    with (
        closing(VirtualWorld(case.new_service)) as world,
        tempfile.TemporaryDirectory() as scratch,
        redirect_stderr(io.StringIO()),
    ):
        yield world, Folder.at(scratch)


def _reduced(folder: Folder) -> Summary:
    return reduce_run(folder)[1]


def fits_the_budget(case: Case) -> bool:
    requests = 10 / (1 - case.slo["attainment"])
    return max(requests / case.requests_per_s, 20 * case.answer_s) <= _DEFAULT_BUDGET_S


def searched(case: Case, seed: int, *keys: str) -> Searched:
    with _world(case) as (world, folder):
        began_ns = world.clock.now_ns()
        found = search(
            virtual_runner(world, _reduced), case.scenario(f"seed={seed}", *keys), folder
        )
        minutes = (world.clock.now_ns() - began_ns) / 60e9
    loads = found.estimate, *(found.interval or (None, None)), found.capacity
    return Searched(*(np.array(loads, float) / case.truth), minutes, found.budget_needed_s or 0)


def run_at(case: Case, share: float, seed: int) -> Summary:
    load = case.load_at(share)
    if case.over == "concurrency" and share > 1:
        load = math.ceil(share * case.truth)
    with _world(case) as (world, folder):
        return world.run(
            case.scenario(f"seed={seed}", f"load.{case.over}={load}"), folder, _reduced
        )


def ran(case: Case, seed: int) -> Ran:
    under, over = run_at(case, 0.7, seed), run_at(case, 1.3, seed)
    medians = [
        (under.latency_ms.figure(name, "p50") or math.nan) / case.medians_ms[f"{name}_ms"]
        for name in ("ttft", "tpot", "e2e")
    ]
    sent = (under.throughput.offered_per_s or 0) / case.requests_per_s_at_70
    unsteady = bool(under.found("still_filling", "rate_not_reached", "cold_start"))
    burst_s = 0 if case.shows_quota else case.flags["quota_burst_s"]
    hidden = burst_s > 0.3 * (over.warmup_s + over.window_s)  # it outlasts the run, with no header
    passed = over.slo is not None and over.slo.result == "pass" and not hidden
    return Ran(sent, *medians, under.verdict.overloaded, unsteady, passed)


def score(results: list[Searched]) -> dict[str, float]:
    estimate, low, high, capacity, minutes, _ = np.array(results).T
    error = np.nan_to_num(abs(estimate - 1), nan=1)
    return {
        "searches": len(results),
        "median error": np.median(error),
        "within 12%": np.mean(error <= 0.12),
        "interval holds": np.mean((low <= 1) & (high >= 1)),
        "median half-width": np.nanmedian(high - low) / 2,
        "median capacity": np.median(np.nan_to_num(capacity)),
        "capacity over 1.1": np.mean(capacity > 1.1),
        "greatest capacity": np.nanmax([0, *capacity]),
        "median minutes": np.median(minutes),
    }


def _trial(case: Case, seed: int) -> tuple[Searched, Searched | None, Ran]:
    """A default search, one with any budget that it names for a case too large for it, and two runs."""
    first, again = searched(case, seed), None
    if first.budget_needed_s and not fits_the_budget(case):
        again = searched(case, seed, f"search.budget={first.budget_needed_s}")
    return first, again, ran(case, seed)


def _show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}:", ", ".join(f"{name} {value:.3g}" for name, value in figures.items()))


def _case_seeds(options: Options) -> Sequence[int]:
    first = options.first_seed
    return options.size(range(first, first + _CASES), quick=[_CHEAPEST_SEED])


def traffic(options: Options) -> None:
    """Default searches and runs of 40 stored cases from --first-seed on, against their truth."""
    cases = [stored_cases()[seed] for seed in _case_seeds(options)]
    pairs = [(case, seed) for case in cases for seed in range(options.repeats)]
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(_trial, *zip(*pairs, strict=True)))
    groups, others = defaultdict(list), []
    for (case, _), (first, again, _) in zip(pairs, results, strict=True):
        if not fits_the_budget(case):
            others.append(again)
            continue
        kinds = case.traffic, case.bound, case.extra, case.over, case.flags["scheduling"]
        for kind in ("All that fit the budget", *(f"  {kind}" for kind in kinds)):
            groups[kind].append(first)
    for kind in sorted(groups, reverse=True):
        _show(kind, score(groups[kind]))
    if named := list(filter(None, others)):
        _show(f"The {len(others)} others, with the budget that they named", score(named))
    runs = dict(zip(Ran._fields, np.array([each for *_, each in results], float).T, strict=True))
    for name in Ran._fields[:4]:
        spread = np.nanpercentile(runs[name], [10, 50, 90])
        _show(f"Runs at 70%, {name}", dict(zip(("p10", "median", "p90"), spread, strict=True)))
    _show(f"Of {len(results)} runs", {name: runs[name].sum() for name in Ran._fields[4:]})


def cases(options: Options) -> None:
    """Draw 40 cases from --first-seed on, find their truth, and store them."""
    found, seeds = stored_cases(), _case_seeds(options)
    few_runs = mock.patch.object(truth, "_MOST_REQUESTS", 12_000)
    with options.size(nullcontext(), quick=few_runs), ProcessPoolExecutor(2) as pool:
        found |= dict(zip(seeds, pool.map(truth.solved, seeds), strict=True))
    encoder = msgspec.json.Encoder(enc_hook=float)
    path = options.size(STORED, quick=Path(os.devnull))
    path.write_bytes(encoder.encode_lines(found[seed] for seed in sorted(found)))
