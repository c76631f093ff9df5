"""From a server, or from runs of it, to its twin."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from orchestrator.calibration.ceilings import ceilings_of
from orchestrator.calibration.check import checked, judged
from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.fit import fitted, replayed
from orchestrator.calibration.prober import Prober
from orchestrator.calibration.probes import Probes
from orchestrator.calibration.runs import split, with_own_limit
from orchestrator.calibration.text import counting_of
from orchestrator.calibration.unlike import reorders
from orchestrator.console import counted, percent, say, waiting
from orchestrator.errors import TargetError
from orchestrator.scenario.schema import Scenario
from orchestrator.store.twin import Bound, Model, Twin
from workers.engine.counting import Counting
from workers.engine.scheduler import Costs

_USUAL_BUDGET = 2048
_MOST_DISAGREEMENT = 0.4  # of a run with the probes, as a logarithm
_FOR_REORDERING = 0.12  # added to the error in speed
_TEXT_COUNTING = Counting(space=0.9, byte=0.02, mark=0.6)  # about that of a usual tokenizer


def from_server(prober: Prober, scenario: Scenario, runs: Sequence[Experiment] = ()) -> Twin:
    start_ns = prober.sender.clock.now_ns()
    (probes := Probes(prober)).run()
    if not any(
        experiment.kind == "alone" and not experiment.failed for experiment in prober.experiments
    ):
        raise TargetError(" ".join(["no probe was answered in time.", *prober.warnings[:1]]))
    prober.allow(1)
    counting, experiments, warnings = counting_of(prober), prober.experiments, prober.warnings
    if problem := _unreadable(prober):
        raise TargetError(problem)
    probed_s = prober.spent_s
    with waiting("Fitting the twin"):
        fit = fitted(experiments, replace(_start(experiments), block_tokens=probes.block_tokens))
        if agreeing := [
            run
            for run in map(with_own_limit, runs)
            if _agrees(_raised(fit.model, [run]), run, warnings)
        ]:
            fit = fitted([*experiments, *agreeing], _raised(fit.model, agreeing))
    prober.make_up_for(prober.spent_s - probed_s)
    model = _with_cache(fit.model, probes.cache_tokens, warnings)
    say("  Checking it on mixed traffic that the fit has not seen.")
    probed, held_back = ceilings_of([*experiments, *agreeing])[2], list(checked(prober, model))
    checks, error, problems = judged(fit, probed, held_back, experiments)
    if prober.rate_limited > 1 or len(held_back) < 2 <= prober.failed_experiments:
        problems.append(
            "The server kept refusing or failing requests, which a twin cannot foresee. Calibrate it "
            "past any rate limit, or within a lower load.concurrency."
        )
    if reorders([*experiments, *held_back]):
        error = replace(error, speed=round(error.speed + _FOR_REORDERING, 4))
        warnings.append(
            "The server takes waiting requests out of turn, and a twin takes them in turn. Its intervals "
            "are wider for that, and where requests queue, trust its means more than its percentiles."
        )
    return Twin(
        start_ns=start_ns,
        took_s=round(prober.spent_s, 1),
        scenario=scenario,
        simulated=prober.sender.simulated,
        context_tokens=prober.refused_tokens and prober.refused_tokens - 1,
        counting=counting,
        tokens_a_chunk=_tokens_a_chunk(experiments),
        model=model,
        probed=probed,
        error=error,
        checks=checks,
        problems=problems,
        warnings=warnings,
    )


def from_runs(runs: Sequence[Experiment], scenario: Scenario, start_ns: int) -> Twin:
    """The end of each run is its check, and then joins the fit."""
    start, probed = _start(runs), ceilings_of([*runs])[2]
    runs = list(map(with_own_limit, runs))
    parts, held_back = zip(*map(split, runs), strict=True)
    with waiting("Fitting the twin"):
        checks, error, problems = judged(fit := fitted(parts, start), probed, held_back, [])
        fit = fit if problems else fitted(runs, fit.model)
    cached = max(int(run.traffic.cached.max()) for run in runs)
    return Twin(
        start_ns=start_ns,
        scenario=scenario,
        counting=_TEXT_COUNTING,
        tokens_a_chunk=_tokens_a_chunk(runs),
        model=replace(fit.model, cache_tokens=Bound(cached and max(cached, probed.context_tokens))),
        probed=probed,
        # Its check was of the very traffic that it was fitted to, which flatters it.
        error=replace(error, speed=round(1.5 * error.speed, 4), ttft=round(2 * error.ttft, 4)),
        checks=checks,
        problems=problems,
        warnings=["It was fitted to runs alone. Probes of the server itself give a better twin."],
    )


def _start(experiments: Sequence[Experiment]) -> Model:
    streams, kv_tokens, _ = ceilings_of([*experiments])
    budget = Bound(max(_USUAL_BUDGET, 2 * streams.value))
    return Model(costs=Costs(0), max_streams=streams, batch_tokens=budget, kv_tokens=kv_tokens)


def _tokens_a_chunk(experiments: Sequence[Experiment]) -> float:
    each = [experiment.timings.tokens_a_chunk for experiment in experiments if experiment.steps]
    return round(float(np.median(each or [1])), 1)


def _unreadable(prober: Prober) -> str | None:
    whole = [
        r for r in prober.sender.records if r.status == "ok" and (r.planned_output_tokens or 0) > 8
    ]
    if np.median([(r.output_tokens or 0) / (r.planned_output_tokens or 1) for r in whole]) < 0.5:
        return (
            "the server ends its answers long before the length asked for, so its batch cannot be "
            "filled. Calibrating needs a server that takes ignore_eos, or target.min_tokens=true."
        )
    spans = [(o[-1] - o[0]) / o[-1] for r in whole if (o := r.chunk_offset_ns) and o[-1]]
    if np.quantile(spans, 0.75) < 0.05:
        return (
            "the answers come in one piece, so they show no steps. Calibrate the engine at its own "
            "address, or turn off buffering in the proxy."
        )
    return None


def _raised(model: Model, runs: Sequence[Experiment]) -> Model:
    """A run may show that a lower bound is higher."""
    for name, seen in zip(("max_streams", "kv_tokens"), ceilings_of([*runs])[:2], strict=True):
        if not (own := getattr(model, name)).reached and seen.value > own.value:
            model = replace(model, **{name: Bound(seen.value)})
    return model


def _agrees(model: Model, run: Experiment, warnings: list[str]) -> bool:
    own, real = (
        float(np.nanmean(t.ms["tpot_ms"][run.counted])) for t in (replayed(model, run), run.times)
    )
    if agrees := abs(math.log(real / own)) < _MOST_DISAGREEMENT:
        return bool(agrees)
    warnings.append(
        f"{run.name} is left out: its tokens took {percent(round(real / own, 2))} of the time that the "
        "probes lead to, so it seems to be of another server."
    )
    return False


def _with_cache(model: Model, cache: Bound, warnings: list[str]) -> Model:
    """A twin's prefix cache lies within its KV cache, as vLLM's and SGLang's do."""
    kv = model.kv_tokens
    if not kv.reached:
        return replace(model, cache_tokens=cache, kv_tokens=Bound(max(kv.value, cache.value)))
    if cache.value > 1.5 * kv.value:
        warnings.append(
            f"The prefix cache kept {counted(cache.value, 'token')}, more than the KV cache holds. The "
            "twin's keeps no more than that, so it may predict too few hits."
        )
        return replace(model, cache_tokens=Bound(kv.value))
    return replace(model, cache_tokens=kv if cache.value > 0.7 * kv.value else cache)
