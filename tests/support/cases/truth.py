"""A case's true capacity, from long runs on both sides of it."""

import math
from collections import defaultdict
from itertools import count

import numpy as np
from msgspec.structs import replace
from scipy.optimize import isotonic_regression

from tests.support.cases.draw import drawn
from tests.support.cases.long_run import long_run

_ERROR, _LEAST_RUNS, _MOST_REQUESTS = 0.009, 8, 2_500_000
_GRID = 1.02


def solved(seed):
    return with_truth(*drawn(seed))


def with_truth(case, traffic, rate):
    """`rate` is a rough guess."""
    allowed, seeds = 1 - case.slo["attainment"], count(1)
    requests = round(max(12_000, 60 / allowed))

    def run(load, requests=requests, **options):
        return long_run(case, traffic, load, requests, seed=next(seeds), **options)

    def on_grid(place):
        return _GRID**place if case.over == "rate" else max(1, round(_GRID**place))

    low, high = math.log(rate / 8, _GRID), math.log(rate * 4, _GRID)
    if case.over == "concurrency":
        low, high = 0, high + math.log(200 if case.traffic == "long_answers" else 40, _GRID)
    while high - low > 2:
        met = run(on_grid(middle := (low + high) / 2), requests // 4).missed <= allowed
        low, high = (middle, high) if met else (low, middle)

    runs, root, error = defaultdict(list), on_grid(low), 1.0
    for number in range(_MOST_REQUESTS // requests):
        place = math.log(root, _GRID)
        load = on_grid(math.floor(place) + (0, 1, -1, 2)[number % 4])
        if case.over == "concurrency" and root < 50:
            load = max(1, math.floor(root) + number % 2)
        runs[load].append(run(load))
        misses = {load: [each.missed for each in own] for load, own in runs.items()}
        root = _root(misses, allowed)
        if number >= _LEAST_RUNS and (error := _error(misses, allowed, case.over)) < _ERROR:
            break

    truth = root if case.over == "rate" else math.floor(root)
    at_limit = run(min(truth, max((each for each in runs if each <= truth), default=truth)) or 1)
    if case.over == "rate" and traffic.mean_steps > 1 and at_limit.requests_per_s:
        refused = np.isnan(at_limit.taken_ms["e2e_ms"]).mean()
        if refused > 0.005:  # a refusal ends its session, so less is sent than was asked for
            truth = min(truth, run(truth, 100_000).requests_per_s)
    case = replace(case, truth=float(f"{truth:.4g}"), error=round(error, 4))
    at_70 = run(case.load_at(0.7), 30_000, names=["tpot_ms"])
    medians_ms = {name: at_70.taken_ms[name] for name in ("ttft_ms", "tpot_ms", "e2e_ms")}
    return replace(
        case,
        requests_per_s=round(at_limit.requests_per_s, 3) if case.over != "rate" else case.truth,
        answer_s=round(float(np.nanmean(at_limit.taken_ms["e2e_ms"])) / 1000, 2),
        medians_ms={name: round(float(np.nanmedian(ms)), 2) for name, ms in medians_ms.items()},
        requests_per_s_at_70=round(float(at_70.requests_per_s), 3),
    )


def _root(misses, allowed):
    """The load at which the share that miss is `allowed`, once the shares are made to rise."""
    loads = sorted(misses)
    means, runs = [np.mean(misses[each]) for each in loads], [len(misses[each]) for each in loads]
    rising = np.log(isotonic_regression(means, weights=runs).x + allowed / 20)
    wanted, apart = math.log(1.05 * allowed), np.arange(len(loads)) * 1e-9
    if not rising[0] <= wanted <= rising[-1]:
        return (
            loads[0] / 1.04
            if wanted < rising[0]
            else max(loads[-1] * 1.04, loads[-1] + (loads[-1] == int(loads[-1])))
        )
    return math.exp(np.interp(wanted, rising + apart, np.log(loads)))


def _error(misses, allowed, over):
    """By the bootstrap. It is not known until the runs lie on both sides."""
    dice, root = np.random.default_rng(0), _root(misses, allowed)
    sides = [sum(len(own) for load, own in misses.items() if (load > root) == up) for up in (0, 1)]
    if min(sides) < 4:
        return 1.0
    samples = ({k: dice.choice(own, len(own)) for k, own in misses.items()} for _ in range(60))
    roots = [_root(sample, allowed) for sample in samples]
    return float(np.std(np.log(roots if over == "rate" else np.floor(roots).clip(1))))
