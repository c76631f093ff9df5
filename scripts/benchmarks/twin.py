"""How right a twin's capacity is on generated engines, and how long its searches take."""

import io
import math
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, redirect_stderr
from dataclasses import replace as with_fields
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from orchestrator.reducer.reduce import reduce_run
from orchestrator.runners import any_search, virtual_runner
from orchestrator.scenario.schema import Serve, TwinKeys
from orchestrator.store.folder import Folder
from orchestrator.virtual.world import VirtualWorld
from scripts.benchmarks.options import Options
from tests.support.cases.case import Case
from tests.support.cases.draw import Dice, drawn
from tests.support.cases.long_run import Traffic, long_run
from tests.support.cases.shapes import SHAPES
from tests.support.twins import calibrated, saved

_CASES, _CONTEXT = 40, 32_768
_SHORT = {"input_tokens": 16, "output_tokens": 2}


class Predicted(NamedTuple):
    """Loads are shares of the truth, and NaN where the twin gave none."""

    about: str
    estimate: float
    low: float
    high: float


def case_of(seed: int, requests: int, *, shaped: bool) -> Case:
    """With its true capacity. A third are asked about another batch limit than was calibrated."""
    dice, shape = Dice(f"twin {seed}"), list(SHAPES)[seed % len(SHAPES)]
    case, traffic, rate = drawn(
        seed, extra="none", shape=(shape, dice.scale(0.7, 1.4)) if shaped else None
    )
    case = replace(case, slo=case.slo | {"attainment": min(0.99, case.slo["attainment"])})
    return replace(case, truth=_truth(case, traffic, rate, requests))


def _truth(case: Case, traffic: Traffic, rate: float, requests: int) -> float:
    """By halving, on ever longer runs of one seed. It is good to about 2%."""
    allowed = 1 - case.slo["attainment"]
    low, high = (rate / 10, rate * 4) if case.over == "rate" else (1, rate * 800)

    def meets(load: float, share: float) -> bool:
        load = load if case.over == "rate" else round(load)
        count = round(share * requests * max(1, 0.02 / allowed))
        return long_run(case, traffic, load, count, seed=1).missed <= allowed

    while high / low > 1.06:
        low, high = (
            (middle, high) if meets(middle := math.sqrt(low * high), 0.15) else (low, middle)
        )
    while not meets(low, 1) and low > 0.01 + (case.over != "rate"):
        low, high = low / 1.06, low
    while meets(high, 1):
        low, high = high, high * 1.06
    while high / low > 1.02:
        low, high = (middle, high) if meets(middle := math.sqrt(low * high), 1) else (low, middle)
    return math.sqrt(low * high) if case.over == "rate" else max(1, round(low))


def predicted(case: Case, budget_s: float = 240) -> Predicted:
    flags, dice = dict(case.flags), Dice(f"asked {case.seed}")
    keys = TwinKeys(replicas=flags.pop("replicas"), routing=flags.pop("routing"))
    if case.seed % 3 == 0:
        keys.max_streams = flags["max_batch"]
        flags["max_batch"] = max(2, round(flags["max_batch"] * dice.choice([0.5, 2])))
    about = (
        f"{case.seed} {case.traffic} {case.bound} {case.over} {case.shape[0] if case.shape else ''}"
    )
    with (
        closing(VirtualWorld()) as world,
        tempfile.TemporaryDirectory() as scratch,
        redirect_stderr(io.StringIO()),
    ):
        context = min(_CONTEXT, flags.get("kv_tokens", _CONTEXT))
        twin = calibrated(flags, case.new_service, budget_s=budget_s, context=context)[0]
        if twin.problems:
            return Predicted(f"{about}: {twin.problems[0]}", *[math.nan] * 3)
        saved(twin, keys_path := f"{scratch}/twin")
        scenario = with_fields(
            case.scenario(), serve=Serve(), twin=with_fields(keys, path=keys_path)
        )
        runner = virtual_runner(world, lambda folder: reduce_run(folder)[1])
        found = any_search(runner, scenario, Folder.at(f"{scratch}/search"))
    loads = found.capacity, *(found.interval or (None, None))
    return Predicted(about, *(np.array(loads, float) / case.truth))


def _tried(seed: int, shaped: bool, options: Options) -> Predicted:
    case = case_of(seed, options.size(20_000, quick=100), shaped=shaped)
    if options.quick:
        return predicted(replace(case, dataset=_SHORT), budget_s=30)
    return predicted(case)


def score(results: list[Predicted]) -> str:
    estimate, low, high = np.array([each[1:] for each in results]).T
    error, held = np.nan_to_num(abs(estimate - 1), nan=1), (low <= 1) & (high >= 1)
    return (
        f"{len(results)} engines: median error {np.median(error):.1%}, {np.sum(error <= 0.1)} within 10%, "
        f"{held.sum()} inside the interval, whose median width is ±{np.nanmedian(high - low) / 2:.0%}; "
        f"{np.sum(low > 1)} under its low end, {np.isnan(estimate).sum()} with no answer"
    )


def twins(options: Options) -> None:
    """A twin's capacity for 40 generated engines from --first-seed on, and for 40 with other shapes."""
    cases = options.size(_CASES, quick=1)
    for shaped in options.size([False, True], quick=[True]):
        seeds = range(
            options.first_seed + shaped * cases, options.first_seed + (shaped + 1) * cases
        )
        results = []
        with ProcessPoolExecutor(2) as pool:
            for each in pool.map(_tried, seeds, repeat(shaped), repeat(options)):
                print(f"  {each.about}: {each.estimate:.3f} ({each.low:.2f} to {each.high:.2f})")
                results.append(each)
        print("Other shapes," if shaped else "Straight costs,", score(results))


def predicting(options: Options) -> None:
    """From the command to the answer: a search on a twin, and the replicas for 1,000 requests/s."""
    flags = {
        "step_ms": 6,
        "decode_ms": 0.05,
        "context_ns": 30,
        "max_batch": 128,
        "kv_tokens": 400_000,
    }
    flags, budget_s, lengths, demand = options.size(
        (flags | {"prefill_ms": 0.05}, 240, "dataset.output_tokens=256", 1000),
        quick=({"step_ms": 20, "max_batch": 2}, 20, f"dataset={_SHORT}", 1),
    )
    with tempfile.TemporaryDirectory() as scratch:
        with redirect_stderr(io.StringIO()):
            fitted = calibrated(flags, budget_s=budget_s, context=_CONTEXT)[0]
        common = saved(fitted, Path(scratch, "twin")), lengths, "slo.ttft_ms=500", "slo.tpot_ms=30"
        questions = {"search": [], "replicas": ["search.over=replicas", f"search.demand={demand}"]}
        for name in options.size(questions, quick=["replicas"]):
            seconds, keys = [], questions[name]
            for repeat_ in range(options.repeats):
                command = [sys.executable, "-m", "orchestrator", "search", *common, *keys]
                began = time.monotonic()
                done = subprocess.run(
                    [*command, f"output.dir={scratch}/{name}{repeat_}"],
                    capture_output=True,
                    text=True,
                    check=True,
                )
                seconds.append(time.monotonic() - began)
            answer = next(line for line in done.stdout.splitlines() if line.startswith("Predicted"))
            print(f"{name}: {np.median(seconds):.1f} s. {answer}")
