"""`tokenstorm bench-serve`, and `tokenstorm run` given a config of llm-load-test."""

import os
from argparse import Namespace
from contextlib import suppress
from copy import deepcopy
from time import monotonic, sleep

import yaml

from orchestrator.api import Result
from orchestrator.console import say, show
from orchestrator.errors import Exit, TargetError
from orchestrator.peers import llm_load_test, vllm_result, vllm_scenario
from orchestrator.reports.terminal import run_text, verdict_text
from orchestrator.reports.wording import SIMULATED
from orchestrator.run.dry import dry_run_text
from orchestrator.run.execute import execute
from orchestrator.run.manifest import read_manifest
from orchestrator.run.output import check_vacant, choose_folder
from orchestrator.run.rig import Rig
from orchestrator.scenario.read import Settings, build, escaped, read_settings
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting
from orchestrator.storage import Folder
from orchestrator.target.probe import list_models, probe


def bench_serve(flags: Namespace, overrides: list[str]) -> Exit:
    wanted = vllm_result.Wanted(flags)
    settings = read_settings(escaped(vllm_scenario.translate(flags)), overrides)
    scenario = build(settings)
    if flags.print_scenario:
        show(yaml.safe_dump(masked_setting("", settings), sort_keys=False))
        return Exit.OK
    if flags.disable_tqdm:
        os.environ["TQDM_DISABLE"] = "1"

    check_vacant(folder := choose_folder(scenario.output.dir))
    with Rig() as rig:
        _await_ready(rig, scenario, flags.ready_check_timeout_sec)
        if flags.num_warmups > 0:
            warmup = deepcopy(scenario)
            warmup.load.requests, warmup.dataset.salt = flags.num_warmups, None
            for source in (warmup.dataset, *warmup.dataset.mix.values()):
                source.cache_bust = True  # or it would cache the run's first prompts
            if execute(rig, warmup, folder / "warmup")["state"] == "interrupted":
                return Exit.INTERRUPTED
        run = Result(execute(rig, scenario, folder), folder)
    model = read_manifest(folder).datasets[0].model
    result = vllm_result.result_of(flags, wanted, run.records, run.summary, model)
    if run.summary["simulated"]:
        show(SIMULATED)
    show(vllm_result.result_text(result, wanted))
    show(f"{verdict_text(run.summary)}\nResults: {folder}")
    if flags.save_result or flags.append_result:
        show(f"vLLM's result file: {vllm_result.save(flags, result)}")
    return Exit(run.exit_code)


def _await_ready(rig: Rig, scenario: Scenario, most_s: float) -> None:
    deadline = monotonic() + most_s
    while monotonic() < deadline:
        target = rig.target(scenario)
        listed = list_models(target)
        model = scenario.target.model or next(iter(listed), None)
        with suppress(TargetError):
            if probe(target, [model], listed, "ready").answered:
                return
        say("Waiting for the server to be ready.")
        sleep(2)


def run_llm_load_test(config: Settings, overrides: list[str], *, dry: bool) -> Exit:
    """One run for each concurrency. Its output files go where it would put them, and ours beside."""
    shared, levels = llm_load_test.translate(config)
    scenarios = [
        build(read_settings(escaped(shared), [f"load.concurrency={n}", *overrides])) for n in levels
    ]
    scenarios = list({scenario.load.concurrency or 1: scenario for scenario in scenarios}.values())
    if dry:
        show("\n---\n".join(map(dry_run_text, scenarios)))
        return Exit.OK
    given, theirs = scenarios[0].output.dir, llm_load_test.output_dir(config)
    ours = choose_folder(given or f"{theirs.rstrip('/')}/tokenstorm-{{date}}-{{time}}")
    beside = ours if given else Folder.at(os.path.dirname(ours.location))

    codes = []
    with Rig() as rig:
        for scenario in scenarios:
            level = scenario.load.concurrency or 1
            folder = ours / f"concurrency-{level}" if len(scenarios) > 1 else ours
            run = Result(execute(rig, scenario, folder), folder)
            name = llm_load_test.output_name(config, level, scenario.load.duration or 0)
            output = llm_load_test.output_of(config, level, run.records, run.summary)
            beside.write_json(name, output)
            show(f"{run_text(run.summary)}\nResults: {folder}")
            show(f"llm-load-test's output: {beside / name}")
            codes.append(Exit(run.exit_code))
            if codes[-1] == Exit.INTERRUPTED:
                break
    return max(codes)
