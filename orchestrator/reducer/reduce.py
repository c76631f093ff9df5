"""Reduces a run folder to its summary.json."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from orchestrator.columns.digest import Setting
from orchestrator.columns.rows import Labels
from orchestrator.console import waiting
from orchestrator.errors import InputError, StorageError
from orchestrator.findings import Finding
from orchestrator.judge.verdict import with_verdict
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.pool import Pool, pool_for
from orchestrator.reducer.spread import Spread
from orchestrator.reducer.summarise import summarise
from orchestrator.scenario.schema import Slo
from orchestrator.scenario.tenants import with_slos
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import REQUESTS, SUMMARY, TELEMETRY, Manifest, read_manifest
from orchestrator.store.sources import Sources
from orchestrator.store.summary import GpuFigures, Summary, read_summary
from orchestrator.store.tasks import Task
from orchestrator.store.verdict import Verdict


@waiting("Working out the results")
def reduce_run(
    folder: Folder,
    slo: Slo | None = None,
    own: dict[str, Slo] | None = None,
    pool: Pool | None = None,
) -> tuple[Analysis, Summary]:
    """`slo` replaces the run's own, and `own` those of tenants and chains.

    The analysis is of use only while the `pool` lasts. With none, this process does all the work.
    Nothing is written if that would lose part of an earlier result.
    """
    manifest, earlier = read_manifest(folder), None
    if folder.has(SUMMARY):
        with suppress(InputError):  # a damaged one holds nothing to protect
            earlier = read_summary(folder)
    run = _read(manifest, sources := Sources(folder, manifest), pool or Pool())
    lacking = earlier.requests.recorded - run.measured if earlier else 0
    _refuse_a_loss(folder, manifest, sources, lacking)
    run.scenario, run.findings = with_slos(run.scenario, slo, own or {}), sources.findings()
    _add_telemetry(run, folder)
    summary = summarise(run)
    if earlier and run.telemetry is None:  # the telemetry is gone, so keep the figures made from it
        summary = replace(summary, server=earlier.server, gpus=_kept_gpus(earlier, summary))
    folder.write_json(SUMMARY, summary)
    return run, summary


def _kept_gpus(earlier: Summary, summary: Summary) -> GpuFigures | None:
    """The earlier readings, unless the GPU count has been given anew. The price may have been too."""
    if earlier.gpus and summary.gpus and earlier.gpus.count == summary.gpus.count:
        cost = summary.gpus.cost_per_million_output_tokens
        return replace(earlier.gpus, cost_per_million_output_tokens=cost)
    return summary.gpus or earlier.gpus


def analysis_of(folder: Folder) -> Analysis:
    """Unlike `reduce_run`, it writes nothing."""
    manifest = read_manifest(folder)
    _add_telemetry(run := _read(manifest, Sources(folder, manifest), Pool()), folder)
    return run


def _add_telemetry(run: Analysis, folder: Folder) -> None:
    if folder.has(TELEMETRY):
        try:
            run.telemetry = pq.read_table(pa.BufferReader(folder.read(TELEMETRY))).to_pandas()
        except (OSError, pa.ArrowException):
            run.findings.append(Finding("telemetry", f"{TELEMETRY} is damaged, and is left out."))


def summary_of(folder: Folder) -> Summary:
    """A run's summary. It is reduced if it never was, and judged if it has no verdict."""
    if not folder.has(SUMMARY):
        with pool_for(folder) as pool:
            return reduce_run(folder, pool=pool)[1]
    summary = read_summary(folder)
    return with_verdict(summary) if summary.verdict == Verdict() else summary


def analyse(manifest: Manifest, tables: list[pa.Table]) -> Analysis:
    """Of records that are in no folder."""
    spread = Spread(Pool(), setting_of(manifest))
    spread.read(Task(table.nbytes, table.slice) for table in tables)
    return Analysis(manifest, spread, lambda *_: tables)


def _read(manifest: Manifest, sources: Sources, pool: Pool) -> Analysis:
    spread = Spread(pool, setting_of(manifest), manifest.records)
    spread.read(sources.shard_tasks(), sources.accept)
    spread.read(sources.other_tasks())
    return Analysis(manifest, spread, sources.again)


def setting_of(manifest: Manifest) -> Setting:
    is_outdone = manifest.stop_reason == "outdone"
    return Setting(manifest.start_ns, manifest.window_s, manifest.closed_loop, Labels(), is_outdone)


def _refuse_a_loss(folder: Folder, manifest: Manifest, sources: Sources, lacking: int) -> None:
    problems = " ".join(map(str, sources.findings()))
    short = manifest.records is None or sources.rows < manifest.records
    unsure = sources.merged_is_damaged and short
    if lacking > 0 or unsure:
        held = f"{REQUESTS} is damaged, but may hold" if unsure else "summary.json covers"
        raise StorageError(
            f"{folder} is left as it is: {held} more than the {sources.rows:,} records that can be "
            f"read now. {problems} Put those back, or move summary.json and {REQUESTS} "
            "aside to rebuild from what is left."
        )
