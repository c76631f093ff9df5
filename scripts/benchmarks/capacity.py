"""How near a default search comes to the capacity of simulated servers."""

import io
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from typing import NamedTuple

import numpy as np

from orchestrator.scenario.read import build, read_settings
from orchestrator.store.folder import Folder
from orchestrator.study.search import search
from scripts.benchmarks.options import Options
from tests.support.bench import bench_for
from tests.support.servers import OTHER_SERVERS, SERVERS, Server

_ALL = SERVERS | OTHER_SERVERS


class Searched(NamedTuple):
    """Loads are shares of the truth, and NaN where there was none."""

    estimate: float
    low: float
    high: float
    capacity: float
    sent_s: float


def searched(name: str, truth: float, seed: int) -> Searched:
    server, ran = _ALL[name], []
    scenario = build(read_settings({"slo": server.slo, "load": server.load, "seed": seed}))
    with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):
        found = search(bench_for(server.answer, ran, files=False), scenario, Folder.at(scratch))
    loads = found.estimate, *(found.interval or (None, None)), found.capacity
    return Searched(*(np.array(loads, float) / truth), sum(seconds for _, seconds in ran))


def score(results: list[Searched]) -> dict[str, float]:
    estimate, low, high, capacity, sent_s = np.array(results).T
    error = np.nan_to_num(abs(estimate - 1), nan=1)
    return {
        "median error": np.median(error),
        "within 8%": np.mean(error <= 0.08),
        "interval holds": np.mean((low <= 1) & (high >= 1)),
        "median width": np.nanmedian(high - low),
        "median capacity": np.median(np.nan_to_num(capacity)),
        "capacity too high": np.mean(capacity > 1),
        "no answer": np.mean(np.isnan(estimate) | np.isnan(capacity)),
        "most minutes": sent_s.max() / 60,
    }


def capacity(options: Options) -> None:
    """Default searches of simulated servers, against the capacity that very long runs show."""
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    names, requests = options.size((_ALL, 2_000_000), quick=([*_ALL][:1], 2000))
    with ProcessPoolExecutor(2) as pool:
        truths = list(pool.map(partial(_true_capacity, requests), names))
        for name, truth in zip(names, truths, strict=True):
            figures = score(list(pool.map(partial(searched, name, truth), seeds)))
            print(f"{name} ({truth:.4g}/s):", ", ".join(f"{k} {v:.3f}" for k, v in figures.items()))


def _true_capacity(requests: int, name: str) -> float:
    return Server.true_capacity(_ALL[name], requests)
