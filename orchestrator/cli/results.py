"""The commands that read results: `report`, `compare`, `history` and `accept`."""

import re
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from orchestrator.api import compared
from orchestrator.console import first_of, say, show
from orchestrator.errors import Exit, InputError, StorageError
from orchestrator.findings import exit_code_of
from orchestrator.gate import outcomes
from orchestrator.gate.levels import Rules
from orchestrator.gate.outcomes import is_result, read_history
from orchestrator.reports import calibration
from orchestrator.reports.comparison import comparison_page, comparison_text
from orchestrator.reports.exports import EXPORTS, run_as_junit
from orchestrator.reports.history import history_report
from orchestrator.reports.page import REPORT, Page, write_page
from orchestrator.reports.publish import publish
from orchestrator.reports.series import SeriesReport, publish_series
from orchestrator.reports.terminal import show_run
from orchestrator.run.output import folder_at, resolved
from orchestrator.scenario.keys import Settings, leaves, section_of
from orchestrator.scenario.read import build, merge, read_settings
from orchestrator.scenario.schema import Slo
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, SERIES, read_manifest
from orchestrator.store.twin import TWIN, read_twin
from orchestrator.study.hardware import HARDWARE_KEYS, give, hardware_in
from orchestrator.study.series import pass_hardware_down, read_series

_OWN_SLO = re.compile(r"dataset\.(mix|chains)\..+\.slo(\.\w+)?")


def report(options: Namespace) -> Exit:
    folder, given = folder_at(options.dir), read_settings(None, options.settings)
    if options.junit and not folder.has(MANIFEST):
        raise InputError(
            "--junit is for one run; for other results, use `tokenstorm compare --junit`."
        )
    if folder.has(TWIN):
        if given:
            raise InputError("a twin's report takes no keys; give them to a run or a search on it.")
        write_page(folder, calibration.twin_page(twin := read_twin(folder)))
        show(f"{calibration.twin_text(twin, folder)}\nResults: {folder}")
        return calibration.exit_code_of(twin)
    given = _give_hardware(folder, given)
    if folder.has(SERIES):
        rebuilt = _rebuild_series(folder, given)
        show(rebuilt.text)
        code = rebuilt.exit_code
    else:
        slo, own = _changed_slos(folder, given)
        findings = (summary := publish(folder, slo, show_run, own)).findings
        if options.junit:
            write_file(options.junit, run_as_junit(summary))
        # The run may have been interrupted, but this command was not.
        code = exit_code_of(finding for finding in findings if finding.severity != "interrupted")
    show(f"Results: {folder}")
    return code


def _give_hardware(folder: Folder, given: Settings) -> Settings:
    """Note any GPU count and price in the folder, once all keys are checked. Returns the SLO's."""
    series = read_series(folder) if folder.has(SERIES) else None
    scenario = series.scenario if series else read_manifest(folder).scenario
    variants = [f"sweep.variants.{name}." for name in scenario.sweep.variants if series]
    taken = [start + key for start in ("", *variants) for key in HARDWARE_KEYS]
    slo = {"slo": given.pop("slo")} if "slo" in given else {}
    of_tenants = [key for key, _ in leaves(given) if _OWN_SLO.fullmatch(key)]
    slo |= {"dataset": given["dataset"]} if of_tenants else {}
    if others := dict(leaves(given)).keys() - {*taken, *of_tenants}:
        raise InputError(
            f"report takes only slo.*, a tenant's slo.*, {first_of(taken, 4)}; "
            f"to change {min(others)}, run again."
        )
    if slo and series and (series.kind == "search" or scenario.sweep.search or series.tunes):
        raise InputError(
            "the points of a search or a tuning depend on its SLO; to use another SLO, search again."
        )
    give(folder, hardware_in(given))
    return slo


def _rebuild_series(folder: Folder, given: Settings) -> SeriesReport:
    pass_hardware_down(folder, series := read_series(folder))
    for inner in (folder / point.dir for point in series.points if point.dir):
        if inner.has(SERIES):
            _rebuild_series(inner, given)
        elif inner.has(MANIFEST):
            slo, own = _changed_slos(inner, given)
            publish(inner, slo, own=own)
    return publish_series(folder)


def _changed_slos(folder: Folder, given: Settings) -> tuple[Slo, dict[str, Slo]]:
    """The run's, and those of its tenants and chains. The other keys here only serve to check them."""
    scenario = asdict(read_manifest(folder).scenario)

    def kept(own: Settings, names: tuple[str, ...], changes: Settings) -> Settings:
        slo = own["slo"] and dict(own["slo"])
        if slo and "preset" in section_of(changes, "slo"):
            del slo["ttft_ms"], slo["tpot_ms"]
        return {name: own[name] for name in names} | {"slo": slo}

    settings: Settings = kept(scenario, (), given) | {"dataset": {}}
    settings["target"] = {name: scenario["target"][name] for name in ("api", "stream")}
    for kind, names in {"mix": ("api", "stream"), "chains": ("steps",)}.items():
        changes, entries = section_of(section_of(given, "dataset"), kind), scenario["dataset"][kind]
        for name in changes.keys() - entries.keys():
            raise InputError(
                f"the run has no dataset.{kind}.{name}; it has {first_of(list(entries), 10) or 'none'}."
            )
        settings["dataset"][kind] = {
            name: kept(own, names, section_of(changes, name)) for name, own in entries.items()
        }
    built = build(merge(settings, given))
    own = {name: each.slo for name, each in built.dataset.mix.items() if each.slo}
    return built.slo, own | {
        name: each.slo for name, each in built.dataset.chains.items() if each.slo
    }


def compare(options: Namespace) -> Exit:
    base, new = folder_at(options.base), folder_at(options.new)
    comparison = compared(base, new, _rules(options))
    files = {form: path for form in EXPORTS if (path := getattr(options, form))}
    piped = [form for form, path in files.items() if path == "-"]
    if len(piped) > 1:
        raise InputError(
            f"--{piped[0]} and --{piped[1]} cannot both go to stdout; give one a file."
        )
    show(EXPORTS[piped[0]](comparison) if piped else comparison_text(comparison))
    for form in files.keys() - piped:
        write_file(files[form], EXPORTS[form](comparison))
    _save(options.output, new / "comparison", comparison_page(comparison))
    return comparison.exit_code


def write_file(path: str, text: str) -> None:
    file = Path(resolved(path))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}.") from None


def history(options: Namespace) -> Exit:
    folder = folder_at(options.dir)
    if is_result(folder):
        raise InputError(f"{folder} is one result; history takes the folder that holds many.")
    if not (found := read_history(folder)):
        raise InputError(f"{folder} holds no run, sweep or search.")
    text, page = history_report(folder, found, _rules(options))
    show(text)
    _save(None, folder, page)
    return Exit.OK


def accept(options: Namespace) -> Exit:
    outcomes.accept(folder := folder_at(options.dir))
    show(f"{folder} is now the reference. To undo that, delete its {outcomes.ACCEPTED}.")
    return Exit.OK


def _rules(options: Namespace) -> Rules:
    return Rules(options.tolerance, options.last, options.noise)


def _save(given: str | None, default: Folder, page: Page) -> None:
    """A page that cannot be written must not change the verdict."""
    folder = folder_at(given) if given else default
    if is_result(folder):
        raise InputError(f"{folder} holds a result with its own {REPORT}; choose another --output.")
    try:
        write_page(folder, page, alone=True)
        say(f"Report: {folder / REPORT}")
    except StorageError as error:
        say(f"warning: {error}, so there is no {REPORT}.")
