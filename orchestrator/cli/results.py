"""The commands that read results: `report`, `compare` and `history`."""

from argparse import Namespace
from pathlib import Path

from orchestrator.capacity import compare as gate
from orchestrator.capacity.outcomes import Outcome, is_result, read_history, read_outcome
from orchestrator.capacity.series import read_series
from orchestrator.console import say, show
from orchestrator.errors import Exit, InputError, StorageError
from orchestrator.reducer.summary import exit_code
from orchestrator.reports.comparison import comparison_markdown, comparison_page, comparison_text
from orchestrator.reports.history import history_report
from orchestrator.reports.page import REPORT, Page, write_page
from orchestrator.reports.publish import publish
from orchestrator.reports.series import publish_series
from orchestrator.reports.terminal import run_text
from orchestrator.run.manifest import MANIFEST, read_manifest
from orchestrator.run.output import SERIES
from orchestrator.scenario.read import Settings, build, merge, read_settings
from orchestrator.scenario.rules import section_of
from orchestrator.scenario.schema import Slo
from orchestrator.storage import Folder


def report(options: Namespace) -> Exit:
    folder, given = Folder.at(options.dir), read_settings(None, options.settings)
    if others := given.keys() - {"slo"}:
        raise InputError(f"report takes only slo.* keys; another {min(others)} needs a new run.")
    text, code = _rebuild(folder, given)
    show(f"{text}\nResults: {folder}")
    return code


def _rebuild(folder: Folder, given: Settings) -> tuple[str, Exit]:
    if not folder.has(SERIES):
        summary = publish(folder, _changed_slo(read_manifest(folder).scenario, given))
        if summary["state"] == "interrupted":  # the run was, but this command was not
            return run_text(summary), exit_code(summary | {"state": None})
        return run_text(summary), exit_code(summary)
    series = read_series(folder)
    if given and (series.kind == "search" or series.scenario["sweep"]["search"]):
        raise InputError("a search chose its points by its own SLO; for another, search again.")
    for inner in (folder / point.dir for point in series.points if point.dir):
        if inner.has(MANIFEST) or inner.has(SERIES):
            _rebuild(inner, given)
    return publish_series(folder)


def _changed_slo(scenario: Settings, given: Settings) -> Slo:
    kept = scenario["slo"]
    if "preset" in section_of(given, "slo"):
        kept = {name: value for name, value in kept.items() if name not in ("ttft_ms", "tpot_ms")}
    target = {name: scenario["target"][name] for name in ("api", "stream")}
    return build(merge({"slo": kept, "target": target}, given)).slo


def compare(options: Namespace) -> Exit:
    base, new = Folder.at(options.base), read_outcome(Folder.at(options.new))
    if is_result(base):
        baselines = [read_outcome(base)]
    else:
        baselines = gate.baselines_for(new, _history(base), options.last)
    comparison = gate.compare(baselines, new, options.tolerance)
    markdown = comparison_markdown(comparison)
    show(markdown if options.markdown == "-" else comparison_text(comparison))
    if options.markdown not in (None, "-"):
        try:
            Path(options.markdown).write_text(markdown, "utf-8")
        except OSError as error:
            raise InputError(f"cannot write {options.markdown}: {error.strerror}.") from None
    _save(options.output, new.folder / "comparison", comparison_page(comparison))
    return comparison.exit_code


def history(options: Namespace) -> Exit:
    folder = Folder.at(options.dir)
    if is_result(folder):
        raise InputError(f"{folder} is one result; history takes the folder that holds many.")
    text, page = history_report(folder, _history(folder), options.last, options.tolerance)
    show(text)
    _save(None, folder, page)
    return Exit.OK


def _history(folder: Folder) -> list[Outcome]:
    if not (found := read_history(folder)):
        raise InputError(f"{folder} holds no run, sweep or search.")
    return found


def _save(given: str | None, default: Folder, page: Page) -> None:
    """A page that cannot be written must not change the verdict."""
    folder = Folder.at(given) if given else default
    if is_result(folder):
        raise InputError(f"{folder} holds a result with its own {REPORT}; choose another --output.")
    try:
        write_page(folder, page)
        say(f"Report: {folder / REPORT}")
    except StorageError as error:
        say(f"warning: {error}, so there is no {REPORT}.")
