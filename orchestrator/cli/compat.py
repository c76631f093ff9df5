"""`tokenstorm bench-serve`, and `tokenstorm run` given a config of llm-load-test."""

import os
from argparse import Namespace
from contextlib import suppress
from copy import deepcopy
from time import monotonic, sleep

import yaml
from msgspec.structs import replace

from orchestrator.compat import llm_load_test, vllm_result, vllm_scenario
from orchestrator.console import say, show
from orchestrator.deployment.models import list_models
from orchestrator.deployment.probe import probe
from orchestrator.errors import Exit, InputError, TargetError
from orchestrator.reports.publish import publish
from orchestrator.reports.sentences import SIMULATED
from orchestrator.reports.terminal import run_text, verdict_text
from orchestrator.results import records_of
from orchestrator.run.dry import dry_run_text
from orchestrator.run.execute import execute
from orchestrator.run.output import check_vacant, choose_folder, resolved
from orchestrator.run.resources import Resources
from orchestrator.run.setup import Setup
from orchestrator.scenario.keys import Settings
from orchestrator.scenario.read import build, escaped, read_settings
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.secrets import masked_setting
from orchestrator.scenario.tenants import bust_caches
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import read_manifest


def bench_serve(flags: Namespace, overrides: list[str]) -> Exit:
    try:
        return _bench_serve(flags, overrides)
    except (InputError, TargetError) as error:
        raise type(error)(vllm_scenario.in_their_words(str(error), flags, overrides)) from None


def _bench_serve(flags: Namespace, overrides: list[str]) -> Exit:
    wanted = vllm_result.Wanted(flags)
    settings = read_settings(escaped(vllm_scenario.translate(flags)), overrides)
    scenario = build(settings)
    if flags.print_scenario:
        show(yaml.safe_dump(masked_setting("", settings), sort_keys=False))
        return Exit.OK
    if flags.disable_tqdm:
        os.environ["TQDM_DISABLE"] = "1"

    check_vacant(folder := choose_folder(scenario.output.dir))
    with Resources() as resources:
        _await_ready(resources, scenario, flags.ready_check_timeout_sec)
        if flags.num_warmups > 0:
            warmup = deepcopy(scenario)
            warmup.load.requests, warmup.dataset.salt = flags.num_warmups, None
            warmup.telemetry.profile, warmup.events = False, []
            bust_caches(warmup)  # or it would cache the run's prompts
            if execute(resources, warmup, folder / "warmup", publish).state == "interrupted":
                return Exit.INTERRUPTED
        summary = execute(resources, scenario, folder, publish)
    model = read_manifest(folder).datasets[0].model
    result = vllm_result.result_of(flags, wanted, records_of(folder), summary, model)
    if summary.simulated:
        show(SIMULATED)
    show(vllm_result.result_text(result, wanted))
    show(f"{verdict_text(summary)}\nResults: {folder}")
    if flags.save_result or flags.append_result:
        flags.result_dir = resolved(flags.result_dir or "")
        show(f"vLLM's result file: {vllm_result.save(flags, result)}")
    return summary.exit_code


def _await_ready(resources: Resources, scenario: Scenario, most_s: float) -> None:
    deadline = monotonic() + most_s
    while monotonic() < deadline:
        target = Setup(scenario, resources).target
        listed = list(list_models(target)[0])
        model = scenario.target.model or next(iter(listed), None)
        with suppress(TargetError):
            if probe(replace(target, extra_body={}), [model], listed, "ready", None).answered:
                return
        say("Waiting for the server to be ready.")
        sleep(2)


def run_llm_load_test(config: Settings, overrides: list[str], *, dry: bool) -> Exit:
    """One run for each concurrency. llm-load-test's files go to its usual folder, beside ours."""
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
    with Resources() as resources:
        for scenario in scenarios:
            level = scenario.load.concurrency or 1
            folder = ours / f"concurrency-{level}" if len(scenarios) > 1 else ours
            summary = execute(resources, scenario, folder, publish)
            name = llm_load_test.output_name(config, level, scenario.load.duration or 0)
            output = llm_load_test.output_of(config, level, records_of(folder), summary)
            beside.write_json(name, output)
            show(f"{run_text(summary)}\nResults: {folder}")
            show(f"llm-load-test's output: {beside / name}")
            codes.append(summary.exit_code)
            if codes[-1] == Exit.INTERRUPTED:
                break
    return max(codes)
