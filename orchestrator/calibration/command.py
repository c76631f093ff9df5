"""`calibrate` in the real world: it finds or starts the server, and writes the twin's folder."""

import secrets

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from orchestrator.calibration.calibrate import from_runs, from_server
from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.prober import Prober
from orchestrator.calibration.runs import experiment_of
from orchestrator.calibration.sender import ProbeSender
from orchestrator.console import duration, say, waiting
from orchestrator.deployment.models import context_length, engine_of
from orchestrator.deployment.probe import probe
from orchestrator.errors import InputError
from orchestrator.prompts.corpora import random_corpus, single_token_words
from orchestrator.reducer.reduce import analysis_of
from orchestrator.run.output import check_vacant, folder_at
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import SERIES, Manifest, read_manifest
from orchestrator.store.twin import PROBES, TWIN, Twin
from orchestrator.study.series import runs_in
from workers.dialects import DIALECTS
from workers.model.record import to_batch

_LEAST_BUDGET_S, _MOST_RUNS = 20, 16


def check_calibrable(scenario: Scenario) -> None:
    target, serve = scenario.target, scenario.serve
    if not (target.urls or serve.engine or scenario.calibrate.runs):
        raise InputError(
            "nothing to calibrate. Name a server with target.url=http://localhost:8000, have one "
            "started with serve.engine, or give runs of one as calibrate.runs."
        )
    if len(target.urls) > 1 or len(serve.roles) > 1:
        raise InputError(
            "a twin is of one engine that both reads prompts and writes answers. Give one target.url "
            "or one replica, and later set twin.replicas."
        )
    if (
        not (DIALECTS[target.api].talks and target.stream and target.n == 1)
        or target.ignore_eos is False
    ):
        raise InputError(
            "calibrating needs streamed answers of a set length. Use an API that writes text, without "
            "target.stream=false, target.ignore_eos=false or target.n."
        )
    if scenario.calibrate.budget < _LEAST_BUDGET_S:
        raise InputError(
            f"calibrate.budget must be at least {_LEAST_BUDGET_S}s; the default is 4m."
        )


def plan_words(scenario: Scenario) -> str:
    if not (scenario.target.urls or scenario.serve.engine):
        return "This fits a twin to calibrate.runs, and sends no load."
    cap = scenario.load.concurrency
    return (
        f"This will saturate the server for up to {duration(scenario.calibrate.budget)}"
        f"{f', with at most {cap:,} requests open' if cap else ''}. Keep other traffic off it."
    )


def calibrate(resources: Resources, scenario: Scenario, folder: Folder) -> Twin:
    check_calibrable(scenario)
    check_vacant(folder)
    manifests, runs = _runs(scenario)
    if scenario.target.urls or scenario.serve.engine:
        twin = _probed(resources, scenario, folder, runs, manifests)
    else:
        first, shown = manifests[0], masked(scenario)
        _check_models(first.datasets[0].model, runs, manifests)
        shown.target, shown.serve = first.scenario.target, first.scenario.serve
        twin = from_runs(runs, shown, resources.clock.now_ns())
        about = {"served": first.datasets[0].model, "engine": first.engine, "gpus": first.gpus}
        twin = replace(twin, simulated=first.simulated, **about)
    twin = replace(twin, gpus=scenario.telemetry.gpus or twin.gpus)
    folder.write_json(TWIN, twin)
    return twin


def _probed(
    resources: Resources,
    scenario: Scenario,
    folder: Folder,
    runs: list[Experiment],
    manifests: list[Manifest],
) -> Twin:
    setup, name = Setup(scenario, resources), secrets.token_hex(4)
    model = setup.model
    _check_models(model, runs, manifests)
    with waiting("Trying the target with one request"):
        probed = probe(setup.target, [model], list(setup.listings[0]), name, None)
    context = scenario.target.max_context or context_length(setup.replicas, model)
    corpus = replace(random_corpus(single_token_words(setup.tokenizer)), salt=name)
    say(f"{plan_words(scenario)}\nResults go to {folder}")
    folder.write(PROBES, b"")  # so that a folder that cannot be written shows before the load
    sender = ProbeSender(resources, probed.target, model, corpus, scenario.load.concurrency)
    try:
        twin = from_server(
            Prober(sender, scenario.calibrate.budget, context), masked(scenario), runs
        )
    finally:
        with folder.writer(PROBES) as file:
            pq.write_table(
                pa.Table.from_batches([to_batch(sender.records)]), file, compression="zstd"
            )
    return replace(
        twin,
        served=model,
        engine=engine_of(setup.replicas) or scenario.serve.engine,
        gpus=resources.servers.gpus or None if resources.servers else None,
        context_tokens=context or twin.context_tokens,
        warnings=[*probed.warnings, *twin.warnings],
    )


def _runs(scenario: Scenario) -> tuple[list[Manifest], list[Experiment]]:
    folders = list[Folder]()
    for given in map(folder_at, scenario.calibrate.runs):
        folders += runs_in(given) if given.has(SERIES) else [given]
    if len(folders) > _MOST_RUNS:
        raise InputError(f"calibrate.runs has {len(folders)} runs, past the limit of {_MOST_RUNS}.")
    if scenario.calibrate.runs and not folders:
        raise InputError("calibrate.runs holds no run.")
    return list(map(read_manifest, folders)), [
        experiment_of(str(f), analysis_of(f), len(folders)) for f in folders
    ]


def _check_models(model: str | None, runs: list[Experiment], manifests: list[Manifest]) -> None:
    for run, manifest in zip(runs, manifests, strict=True):
        for other in {entry.model for entry in manifest.datasets} - {model, None}:
            raise InputError(
                f"{run.name} is of the model {other}, not {model}; leave it out of calibrate.runs."
            )
