"""Tries a twin on traffic that its fit has not seen, and says how wrong it may be elsewhere."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from msgspec import structs

from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.fit import Fitted, replayed
from orchestrator.calibration.prober import ExperimentFailedError, Prober, lengths_around
from orchestrator.calibration.sender import Prompt
from orchestrator.calibration.unlike import unlike_any_twin
from orchestrator.columns.percentiles import Floats
from orchestrator.console import percent
from orchestrator.store.twin import FIGURES, Bound, Check, Compared, Extent, Model, ModelError
from orchestrator.twin.intervals import figure_of, served_per_s
from orchestrator.twin.margin import cost_error, work_of
from orchestrator.twin.replay import Times, replay
from orchestrator.twin.traffic import FREE_SLOT, Traffic
from workers.model.corpus import Passage

_LOAD = 0.65  # of the greatest throughput, for the open loops
_MOST_STREAMS, _MOST_REQUESTS = 256, 1500
_FEWEST_REQUESTS, _LONG_PROMPT = 4, 4000
_PERCENTILES = np.arange(5, 100, 10)
# No check is so long, or so like all other traffic, that it could vouch for less than these.
_LEAST_SPEED, _LEAST_TTFT, _LEAST_TPOT = 0.025, 0.04, 0.01
_MOST_SPEED, _MOST_TTFT, _MOST_UNKNOWN = 0.47, 0.8, 0.3  # errors past which there is no twin


def checked(prober: Prober, model: Model) -> Iterator[Experiment]:
    """Two open loops that weigh prompts and answers differently, and a closed one with a queue."""
    rng = np.random.default_rng(2)
    streams = min(model.max_streams.value, _MOST_STREAMS, prober.cap)
    narrow = structs.replace(model, max_streams=Bound(streams)).settings()
    token_s = model.costs.decoding_ns(streams, streams * 500) / 1e9
    for left, name in zip((3, 2, 1), ("Long prompts", "Long answers", "Saturated"), strict=True):
        seconds = min(prober.left_s / left, 0.12 * prober.budget_s)
        longest = min(prober.longest // 3, _LONG_PROMPT)
        output = float(np.clip(seconds / 9 / token_s, 4, 400))
        read_s = output * token_s / streams * (0.15 if name == "Long answers" else 0.7)
        if name == "Long prompts":
            output, read_s = float(np.clip(output / 3, 4, 48)), seconds / 60
        lengths = lengths_around(
            prober, prober.prompt_for(read_s, longest), output, _MOST_REQUESTS, rng
        )
        traffic = Traffic.of(0, *lengths)
        if name == "Saturated":
            traffic = traffic.in_slots(
                min(prober.cap, math.ceil(1.25 * streams)), 0, output * token_s
            )
        else:
            some = traffic.taken(np.arange(min(_MOST_REQUESTS, 100 + 4 * streams)))
            rate = _LOAD * served_per_s(replay(some, narrow), np.ones(len(some), bool))
            traffic = traffic.begun_at(rng.exponential(1 / rate, len(traffic)).cumsum())
        traffic, begin_s = _ending_in_time(traffic, model, seconds)
        with suppress(ExperimentFailedError):
            if prober.is_open and len(traffic):
                traffic, prompts = _with_prompts(prober, model, traffic, shared=name == "Saturated")
                yield prober.send(name, "mixed", traffic, begin_s=begin_s, prompts=prompts)


def _ending_in_time(traffic: Traffic, model: Model, seconds: float) -> tuple[Traffic, float]:
    """The requests that may be needed, and when the last may begin."""
    traffic = traffic.taken(np.flatnonzero(traffic.after_s < seconds))
    if not len(traffic):
        return traffic, 0
    times = replay(traffic, model.settings())
    begin_s = float(times.sent_s[times.last_s > seconds].min(initial=seconds))
    return traffic, max(begin_s, seconds / 3)


def _with_prompts(
    prober: Prober, model: Model, traffic: Traffic, *, shared: bool
) -> tuple[Traffic, list[Prompt]]:
    """If they are to be `shared`, they open alike, with text that the server has just cached."""
    new, tokens = prober.sender.new_prompt, int(np.median(traffic.prompt)) if shared else 0
    tokens = min(tokens, prober.context - int((traffic.prompt + traffic.output).max()))
    opening = list[Passage]()
    if tokens >= prober.template + 64 and model.cache_tokens.value > 4 * tokens:
        opening = new(prober.planned(tokens))
        prober.send("Its prefix", "alone", Traffic.of(0, [tokens], 1), prompts=[opening + new(8)])
    prompts: list[Prompt] = [opening + new(prober.planned(n)) for n in traffic.prompt.tolist()]
    if opening:
        known = 0 * traffic.prompt + tokens
        traffic = replace(
            traffic, prompt=traffic.prompt + tokens - prober.template, cached=known, prefix=known
        )
    return traffic, prompts


def judged(
    fit: Fitted, probed: Extent, checks: Sequence[Experiment], others: Sequence[Experiment]
) -> tuple[list[Check], ModelError, list[str]]:
    """The checks, the error, and any reasons why the twin must not be used."""
    model, found, errors = fit.model, list[Check](), list[Floats]()
    for experiment in (each for each in checks if each.counted.sum() >= _FEWEST_REQUESTS):
        found.append(_compared(experiment, replayed(model, experiment)))
        errors.append(_errors(model, experiment))
    speed, ttft, tpot = np.max(np.abs(errors), axis=0).tolist() if errors else (0, 0, 0)
    usual = float(np.median(np.abs(errors)[:, 0])) if errors else 0
    error = ModelError(
        round(_LEAST_SPEED + speed + 0.3 * usual + fit.misfit, 4),
        round(_LEAST_TTFT + ttft, 4),
        round(_LEAST_TPOT + tpot, 4),
        fit.covariance,
    )
    if problems := unlike_any_twin([*checks, *others], model.costs):
        return found, error, problems
    if not found:
        problems.append(
            "No check could be made, so its error is unknown. Give calibrate.budget more time, or "
            "mend what made requests fail."
        )
    elif usual > _MOST_SPEED / 2 or speed > _MOST_SPEED or ttft > _MOST_TTFT:
        worst = found[
            int(np.argmax((np.abs(errors)[:, :2] / (_MOST_SPEED, _MOST_TTFT)).max(axis=1)))
        ]
        name, figure = max(worst.figures.items(), key=lambda pair: abs(math.log1p(pair[1].error)))
        problems.append(
            f'The server does not behave like our model of an engine: in the check "{worst.name}", '
            f"{FIGURES[name]} was predicted {percent(round(abs(figure.error), 2))} too "
            f"{'high' if figure.error > 0 else 'low'}. "
            "If it is a pool or has other traffic, calibrate one quiet replica. If it stalls, or schedules "
            "in another way, measure it with `tokenstorm search`."
        )
    # What probes leave unknown widens each question's interval instead.
    if not (problems or others):
        problems += _untold(fit, probed)
    return found, error, problems


def _figure(experiment: Experiment, times: Times, name: str) -> float:
    if name == "requests_per_s":
        counted = experiment.counted
        return float(counted.sum() / (times.last_s[counted].max() - times.sent_s[counted].min()))
    metric, column = name.split(".")
    return figure_of(column)(times.ms[metric][experiment.counted])


def _compared(experiment: Experiment, predicted: Times) -> Check:
    both = (predicted, experiment.times)
    is_loop = FREE_SLOT in experiment.traffic.parent and experiment.counted[0]
    names = [name for name in FIGURES if name != "requests_per_s" or is_loop]
    figures = {
        name: Compared(*(round(_figure(experiment, t, name), 3) for t in both)) for name in names
    }

    def by_percentile(name: str) -> list[Compared]:
        each = (np.nanpercentile(t.ms[name][experiment.counted], _PERCENTILES) for t in both)
        return list(map(Compared, *(values.round(3).tolist() for values in each)))

    figures = {name: figure for name, figure in figures.items() if figure.measured > 0}
    return Check(
        name=experiment.name,
        requests=int(experiment.counted.sum()),
        figures=figures,
        ttft_ms=by_percentile("ttft_ms"),
        tpot_ms=by_percentile("tpot_ms"),
    )


def _errors(model: Model, experiment: Experiment) -> Floats:
    """By what factor the costs are wrong, and how wrong TTFT and TPOT then still are, as logarithms."""

    def error(times: Times, name: str) -> float:
        own, real = (_figure(experiment, each, name) for each in (times, experiment.times))
        return math.log(real / own) if own > 0 and real > 0 else 0

    low, high = -1.0, 1.0
    for _ in range(9):
        times = replayed(model, experiment, math.exp(middle := (low + high) / 2))
        low, high = (middle, high) if error(times, "e2e_ms.mean") > 0 else (low, middle)
    # A few requests that meet by chance, or just miss each other, move a short check's TTFT.
    ttft = (2 * error(times, "ttft_ms.mean") + error(times, "ttft_ms.p90")) / 3
    return np.array([middle, ttft, error(times, "tpot_ms.mean")])


def _untold(fit: Fitted, probed: Extent) -> Iterator[str]:
    """Where the costs of a stream and of its context are confounded, other lengths are unknown."""
    longest = probed.request_tokens
    for share in (0.1, 0.9):
        traffic = Traffic.of(0, [round(share * longest / 2) + 1], round(longest / 4) + 1)
        work = work_of(traffic, probed.streams)
        if cost_error(fit.model.costs, fit.covariance, work) > _MOST_UNKNOWN:
            yield (
                "The requests are too much alike to tell what a stream costs from what its context and "
                "its prompt cost. Add runs with other lengths, or calibrate the server itself."
            )
            return
