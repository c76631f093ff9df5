"""Reduces a run folder to its summary.json."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec.structs import replace

from orchestrator.columns.digest import Setting, digest
from orchestrator.columns.rows import Labels
from orchestrator.console import waiting
from orchestrator.errors import InputError, StorageError
from orchestrator.findings import Finding
from orchestrator.judge.verdict import with_verdict
from orchestrator.reducer.analysis import Analysis, Reread
from orchestrator.reducer.summarise import summarise
from orchestrator.scenario.schema import Slo
from orchestrator.scenario.tenants import with_slos
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import REQUESTS, SUMMARY, TELEMETRY, Manifest, read_manifest
from orchestrator.store.sources import THREADS, Sources, ahead
from orchestrator.store.summary import GpuFigures, Summary, read_summary
from orchestrator.store.verdict import Verdict
from workers.model.record import SCHEMA

_SLICE_CHUNKS, _CHUNKS_A_ROW = 1 << 20, 32  # a row takes as much memory as 32 chunks


@waiting("Working out the results")
def reduce_run(
    folder: Folder, slo: Slo | None = None, own: dict[str, Slo] | None = None
) -> tuple[Analysis, Summary]:
    """`slo` replaces the run's own, and `own` those of tenants and chains.

    Nothing is written if that would lose part of an earlier result.
    """
    manifest, earlier = read_manifest(folder), None
    if folder.has(SUMMARY):
        with suppress(InputError):  # a damaged one holds nothing to protect
            earlier = read_summary(folder)
    sources = Sources(folder, manifest)
    run = analyse(manifest, sources.tables(), sources.again)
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
    sources = Sources(folder, manifest := read_manifest(folder))
    _add_telemetry(run := analyse(manifest, sources.tables(), sources.again), folder)
    return run


def _add_telemetry(run: Analysis, folder: Folder) -> None:
    if folder.has(TELEMETRY):
        try:
            run.telemetry = pq.read_table(pa.BufferReader(folder.read(TELEMETRY))).to_pandas()
        except (OSError, pa.ArrowException):
            run.findings.append(Finding("telemetry", f"{TELEMETRY} is damaged, and is left out."))


def summary_of(folder: Folder) -> Summary:
    """A run's summary. It is reduced if it never was, and judged if it has no verdict."""
    summary = read_summary(folder) if folder.has(SUMMARY) else reduce_run(folder)[1]
    return with_verdict(summary) if summary.verdict == Verdict() else summary


def analyse(
    manifest: Manifest, tables: Iterable[pa.Table], reread: Reread | None = None
) -> Analysis:
    """`reread` is needed unless `tables` can be gone through twice."""
    is_outdone = manifest.stop_reason == "outdone"
    setting = Setting(
        manifest.start_ns, manifest.window_s, manifest.closed_loop, Labels(), is_outdone
    )
    slices = chain.from_iterable(map(_slices, tables))
    pieces = ahead(partial(digest, setting=setting), chain([SCHEMA.empty_table()], slices), THREADS)
    return Analysis(manifest, setting, pieces, reread or (lambda *_: tables))


def _slices(table: pa.Table) -> Iterator[pa.Table]:
    weights = pc.list_value_length(table["chunk_offset_ns"]).fill_null(0).to_numpy() + _CHUNKS_A_ROW
    firsts = np.flatnonzero(np.diff(weights.cumsum() // _SLICE_CHUNKS, prepend=-1))
    return (table.slice(start, stop - start) for start, stop in pairwise([*firsts, len(table)]))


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
