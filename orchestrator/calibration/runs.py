"""A run that the user already has, as an experiment."""

from dataclasses import replace

import numpy as np

from orchestrator.calibration.ceilings import peak_of
from orchestrator.calibration.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.excerpts import excerpt_of
from orchestrator.reducer.prediction import traffic_in
from orchestrator.twin.replay import Times

_MOST_TOKENS_A_CHUNK = 16  # or else its chunks show no steps
_MOST_REQUESTS, _MOST_IN_ALL = 1500, 6000  # from its start, when the server was idle
_FEWEST_REQUESTS, _HELD_BACK, _MOST_IN_FIRST_WAVE = 20, 0.3, 0.2


def experiment_of(name: str, run: Analysis, runs: int = 1) -> Experiment:
    manifest, scenario = run.manifest, run.scenario
    replicas = max(len(scenario.target.urls), len(scenario.serve.roles))
    for problem, applies in {
        "is a prediction": manifest.predicted,
        "went to several replicas": replicas > 1,
        "has events": manifest.events,
        "has several choices a request": scenario.target.n > 1,
    }.items():
        if applies:
            raise InputError(f"{name} {problem}; calibrate.runs takes plain runs of one replica.")
    count = min(len(run.requests), _MOST_REQUESTS, _MOST_IN_ALL // runs)
    until_s = run.requests.samples(lambda r: r.due_s).at(np.array([count - 1]))[0] if count else 0
    next_s = run.requests.least(lambda r: r.due_s[r.due_s > until_s])  # of those left out
    rows, traffic = traffic_in(run, until_s)
    counted = rows.where("status", "ok") & ~np.isnan(rows.first_token_s) & (rows.end_s <= next_s)
    if counted.sum() < _FEWEST_REQUESTS:
        raise InputError(
            f"{name} has {counted.sum()} streamed answers, and calibrate.runs needs {_FEWEST_REQUESTS}."
        )
    times = Times(
        rows.sent_s,
        rows.first_token_s,
        rows.last_token_s,
        rows.max_itl,
        traffic.output,
        0 * traffic.output,
    )
    timings = excerpt_of(run, -np.inf, until_s).timings
    if timings.tokens_a_chunk > _MOST_TOKENS_A_CHUNK:
        timings = timings.without_chunks()
    # Its first wave may have met a cold server, or the end of earlier traffic.
    counted[: int(min(timings.streams.max(), _MOST_IN_FIRST_WAVE * counted.sum()))] = False
    return Experiment(name, "mixed", traffic, times, counted, timings)


def with_own_limit(experiment: Experiment) -> Experiment:
    """The server's limit on the batch may have been another when this run was made."""
    if experiment.max_streams:
        return experiment
    peak = peak_of(experiment)
    is_flat = np.mean(experiment.timings.streams >= peak.streams - 1) > 0.5
    return replace(
        experiment, max_streams=peak.streams if peak.held and is_flat else 2 * peak.streams
    )


def split(experiment: Experiment) -> tuple[Experiment, Experiment]:
    """The part that is fitted, and the last requests, which are held back for the check."""
    places = np.flatnonzero(experiment.counted)
    early = np.arange(len(experiment.counted)) < places[int((1 - _HELD_BACK) * len(places))]
    name = f"The end of {experiment.name}"
    return replace(experiment, counted=experiment.counted & early), replace(
        experiment, name=name, counted=experiment.counted & ~early
    )
