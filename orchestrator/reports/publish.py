"""Rebuilds everything in a run folder that follows from its manifest, shards and telemetry."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.reduce import reduce_shards
from orchestrator.reducer.summary import SUMMARY, summarise
from orchestrator.reports.page import write_page
from orchestrator.reports.run_page import run_page
from orchestrator.run.manifest import MANIFEST, Manifest, read_manifest
from orchestrator.scenario.schema import Slo
from orchestrator.storage import Folder
from orchestrator.telemetry.scrape import TELEMETRY
from workers.orders import Json

Trace = Callable[[Manifest, Iterable[Json]], str | None]


def analyse(folder: Folder, slo: Slo | None = None) -> Analysis:
    manifest, telemetry = read_manifest(folder), None
    if folder.has(TELEMETRY):
        try:
            telemetry = pq.read_table(pa.BufferReader(folder.read(TELEMETRY))).to_pandas()
        except (OSError, pa.ArrowException):
            manifest.warnings.append(f"{TELEMETRY} is damaged, and is left out.")
    slo = slo or Slo(**manifest.scenario["slo"])
    return Analysis(manifest, reduce_shards(folder, manifest), slo, telemetry)


def publish(folder: Folder, slo: Slo | None = None, trace: Trace | None = None) -> Json:
    """Write the merged records, the summary and the report. `slo` replaces the run's own."""
    run = analyse(folder, slo)
    if trace and (warning := trace(run.manifest, run.digest.traced)):
        run.manifest.warnings.append(warning)
        folder.write_json(MANIFEST, run.manifest)
    summary = summarise(run)
    folder.write_json(SUMMARY, summary)
    write_page(folder, run_page(run, summary))
    return summary
