"""What each command does, given its parsed options."""

from argparse import Namespace

from orchestrator.console import show
from orchestrator.errors import Exit, InputError
from orchestrator.reports.terminal import run_text
from orchestrator.run.dry import dry_run_text
from orchestrator.run.execute import execute
from orchestrator.run.manifest import read_manifest
from orchestrator.run.output import choose_folder
from orchestrator.run.rig import Rig
from orchestrator.scenario.read import Settings, build, merge, read_settings
from orchestrator.scenario.schema import Slo
from orchestrator.storage import Folder
from workers.orders import Json


def demo(options: Namespace) -> Exit:
    given = read_settings(None, options.settings)
    load, dataset = (
        part if isinstance(part := given.get(name), dict) else {} for name in ("load", "dataset")
    )
    defaults: Settings = {"serve": {"engine": "simulator"}, "load": {}}
    if not load.keys() & {"rate", "concurrency", "stages", "speedup"}:
        defaults["load"]["rate"] = 20
    if not load.keys() & {"duration", "requests", "stages"}:
        defaults["load"] |= {"duration": 8, "warmup": 1}
    if not dataset.keys() & {"path", "mix"}:
        defaults["dataset"] = {"output_tokens": 64}
    return _run(merge(defaults, given), options.dry_run)


def run(options: Namespace) -> Exit:
    return _run(_settings(options.settings), options.dry_run)


def report(options: Namespace) -> Exit:
    from orchestrator.reports.publish import publish

    folder = Folder.at(options.dir)
    slo = _changed_slo(read_manifest(folder).scenario, options.settings)
    summary = publish(folder, slo)
    # The report itself was not interrupted, even if its run was.
    return _show_run(
        summary, folder, summary | {"state": summary["state"].replace("interrupted", "")}
    )


def _settings(words: list[str]) -> Settings:
    has_file = bool(words) and (
        "=" not in words[0]
        or (words[0].endswith((".yaml", ".yml")) and "/" in words[0].partition("=")[0])
    )
    return read_settings(words[0] if has_file else None, words[has_file:])


def _changed_slo(scenario: Json, overrides: list[str]) -> Slo:
    given = read_settings(None, overrides)
    if others := given.keys() - {"slo"}:
        raise InputError(
            f"report takes only slo.* keys, not {min(others)}.*: the rest would need a new run."
        )
    kept = scenario["slo"]
    if isinstance(given.get("slo"), dict) and "preset" in given["slo"]:
        kept = {name: value for name, value in kept.items() if name not in ("ttft_ms", "tpot_ms")}
    target = {name: scenario["target"][name] for name in ("api", "stream")}
    return build(merge({"slo": kept, "target": target}, given)).slo


def _run(settings: Settings, dry: bool) -> Exit:
    scenario = build(settings)
    if dry:
        show(dry_run_text(scenario))
        return Exit.OK
    folder = choose_folder(scenario.output.dir)
    with Rig() as rig:
        summary = execute(rig, scenario, folder)
        return _show_run(summary, folder, summary)


def _show_run(summary: Json, folder: Folder, judged: Json) -> Exit:
    from orchestrator.reducer.summary import exit_code

    show(f"{run_text(summary)}\nResults: {folder}")
    return exit_code(judged)
