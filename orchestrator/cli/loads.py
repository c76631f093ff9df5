"""The commands that send load: `demo`, `run`, `sweep`, `search` and `calibrate`."""

from argparse import Namespace
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

from orchestrator.api import run_calibration, run_once, run_study
from orchestrator.calibration.command import check_calibrable, plan_words
from orchestrator.cli.compat import run_llm_load_test
from orchestrator.cli.results import write_file
from orchestrator.compat.llm_load_test import is_config
from orchestrator.console import show
from orchestrator.errors import Exit
from orchestrator.reports.exports import run_as_junit
from orchestrator.reports.terminal import show_run
from orchestrator.results import Result
from orchestrator.run.dry import dry_run_text
from orchestrator.scenario.keys import Settings, section_of
from orchestrator.scenario.read import build, is_override, merge, read_settings, read_yaml
from orchestrator.store.summary import Summary
from orchestrator.study import search as searching
from orchestrator.study import sweep as sweeping
from orchestrator.study.dry import search_lines, sweep_lines
from orchestrator.study.raised import set_load
from orchestrator.study.steps import first_load
from orchestrator.tuning.dry import tuning_lines
from orchestrator.tuning.plan import TuningPlan

_SMALL_AGENTS: Settings = {"prefix_tokens": 2000, "input_tokens": 400, "output_tokens": 16}
_SMALL_AGENTS |= {"agent": {"steps": 6, "tool_time": 0.2, "subagents": 0.3}}


def demo(options: Namespace) -> Exit:
    given = read_settings(None, options.settings)
    load, dataset = section_of(given, "load"), section_of(given, "dataset")
    defaults: Settings = {"serve": {"engine": "simulator"}, "load": {}}
    agents = dataset.get("kind") == "agent" or "agent" in dataset
    if not load.keys() & {"rate", "concurrency", "stages", "speedup", "scale", "skip"}:
        defaults["load"] = {"concurrency": 16} if agents else {"rate": 15}
    if not load.keys() & {"duration", "requests", "stages"}:
        defaults["load"] |= (
            {"duration": 12, "warmup": 3} if agents else {"duration": 8, "warmup": 1}
        )
    if not dataset.keys() & {"path", "mix", "source"}:
        defaults["dataset"] = _SMALL_AGENTS if agents else {"output_tokens": 64}
    return _run(merge(defaults, given), dry=options.dry_run)


def run(options: Namespace) -> Exit:
    file, overrides = _file_and_overrides(options.settings)
    if is_config(file):
        return run_llm_load_test(file, overrides, dry=options.dry_run)
    return _run(read_settings(file, overrides), dry=options.dry_run, junit=options.junit)


def sweep(options: Namespace) -> Exit:
    settings = read_settings(*_file_and_overrides(options.settings))
    scenario = build(settings)
    if options.dry_run and scenario.sweep.budget:
        first = (plan := TuningPlan(settings)).scenario_at(plan.starts[0])
        if plan.searches(first):
            set_load(first, first_load(first))
        show(dry_run_text(scenario, list(tuning_lines(plan)), first))
        return Exit.OK
    if options.dry_run:
        points = sweeping.points_of(settings)
        lines = sweep_lines(points, searching=scenario.sweep.search)
        show(dry_run_text(replace(points[0][1], sweep=scenario.sweep), list(lines)))
        return Exit.OK
    return _shown(run_study(settings, "sweep", show))


def search(options: Namespace) -> Exit:
    settings = read_settings(*_file_and_overrides(options.settings))
    searching.check_searchable(scenario := build(settings))
    if options.dry_run and scenario.predicts:
        show(
            dry_run_text(
                scenario, ["Search: on the twin, which sizes its own points. No load is sent."]
            )
        )
        return Exit.OK
    if options.dry_run:
        set_load(first := deepcopy(scenario), first_load(scenario))
        show(dry_run_text(scenario, list(search_lines(scenario)), first))
        return Exit.OK
    return _shown(run_study(settings, "search", show))


def calibrate(options: Namespace) -> Exit:
    settings = read_settings(*_file_and_overrides(options.settings))
    if options.dry_run:
        check_calibrable(scenario := build(settings))
        show(plan_words(scenario))
        return Exit.OK
    return _shown(run_calibration(settings))


def _file_and_overrides(words: list[str]) -> tuple[Settings, list[str]]:
    if words and not is_override(words[0]):
        return read_yaml(Path(words[0])), words[1:]
    return {}, words


def _run(settings: Settings, *, dry: bool, junit: str | None = None) -> Exit:
    if dry:
        show(dry_run_text(build(settings)))
        return Exit.OK

    def shown(summary: Summary) -> None:
        show_run(summary)
        summaries.append(summary)

    summaries: list[Summary] = []
    code = _shown(run_once(settings, shown))
    if junit:
        write_file(junit, run_as_junit(summaries[0]))
    return code


def _shown(result: Result) -> Exit:
    """Print a study's result. A run has already printed its summary, so only its folder follows."""
    show(f"{result.text}\n" * (result.kind != "run") + f"Results: {result._folder}")
    return Exit(result.exit_code)
