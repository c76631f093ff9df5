"""The commands that send load: `demo`, `run`, `sweep` and `search`."""

from argparse import Namespace
from pathlib import Path

from orchestrator.capacity import search as searching
from orchestrator.capacity import sweep as sweeping
from orchestrator.cli.peers import run_llm_load_test
from orchestrator.console import counted, say, show
from orchestrator.errors import Exit
from orchestrator.peers.llm_load_test import is_config
from orchestrator.reducer.summary import exit_code
from orchestrator.reports.series import publish_series
from orchestrator.reports.terminal import run_text
from orchestrator.run.dry import dry_run_text
from orchestrator.run.execute import execute
from orchestrator.run.output import SERIES, choose_folder
from orchestrator.run.rig import Rig
from orchestrator.scenario.read import Settings, build, merge, read_settings, read_yaml
from orchestrator.scenario.rules import section_of


def demo(options: Namespace) -> Exit:
    given = read_settings(None, options.settings)
    load, dataset = section_of(given, "load"), section_of(given, "dataset")
    defaults: Settings = {"serve": {"engine": "simulator"}, "load": {}}
    if not load.keys() & {"rate", "concurrency", "stages", "speedup"}:
        defaults["load"]["rate"] = 15
    if not load.keys() & {"duration", "requests", "stages"}:
        defaults["load"] |= {"duration": 8, "warmup": 1}
    if not dataset.keys() & {"path", "mix"}:
        defaults["dataset"] = {"output_tokens": 64}
    return _run(merge(defaults, given), dry=options.dry_run)


def run(options: Namespace) -> Exit:
    file, overrides = _file_and_overrides(options.settings)
    if is_config(file):
        return run_llm_load_test(file, overrides, dry=options.dry_run)
    return _run(read_settings(file, overrides), dry=options.dry_run)


def sweep(options: Namespace) -> Exit:
    settings = read_settings(*_file_and_overrides(options.settings))
    points = sweeping.points_of(settings)
    if options.dry_run:
        names = "".join(f"\n#   {point.name}" for point, _ in points)
        show(dry_run_text(points[0][1]))
        show(f"# That is the first of {counted(len(points), 'point')}:{names}")
        return Exit.OK
    return _series(settings, "sweep")


def search(options: Namespace) -> Exit:
    settings = read_settings(*_file_and_overrides(options.settings))
    searching.check_searchable(build(settings))
    return _run(settings, dry=True) if options.dry_run else _series(settings, "search")


def _file_and_overrides(words: list[str]) -> tuple[Settings, list[str]]:
    if words and ("=" not in words[0] or "/" in words[0].partition("=")[0]):
        return read_yaml(Path(words[0])), words[1:]
    return {}, words


def _run(settings: Settings, *, dry: bool) -> Exit:
    scenario = build(settings)
    if dry:
        show(dry_run_text(scenario))
        return Exit.OK
    if scenario.sweep.grid or scenario.sweep.variants:
        say("This is one run, without the scenario's sweep; `tokenstorm sweep` runs that.")
    folder = choose_folder(scenario.output.dir)
    with Rig() as rig:
        summary = execute(rig, scenario, folder)
        show(f"{run_text(summary)}\nResults: {folder}")
    return exit_code(summary)


def _series(settings: Settings, kind: str) -> Exit:
    scenario = build(settings)
    folder = choose_folder(scenario.output.dir)
    try:
        with Rig() as rig:
            if kind == "sweep":
                sweeping.sweep(rig, settings, folder)
            else:
                searching.search(rig, scenario, folder)
    except KeyboardInterrupt:
        if folder.has(SERIES):
            show(f"{publish_series(folder)[0]}\nTo resume: output.dir={folder}")
        raise
    text, code = publish_series(folder)
    show(f"{text}\nResults: {folder}")
    return code
