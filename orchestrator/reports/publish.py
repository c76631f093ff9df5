"""Writes everything in a run folder that follows from its manifest, records and telemetry."""

from collections.abc import Callable

from orchestrator.console import waiting
from orchestrator.reducer.pool import pool_for
from orchestrator.reducer.reduce import reduce_run
from orchestrator.reports.page import write_page
from orchestrator.reports.run_page import run_page
from orchestrator.scenario.schema import Slo
from orchestrator.store.folder import Folder
from orchestrator.store.sources import write_requests
from orchestrator.store.summary import Summary


def publish(
    folder: Folder,
    slo: Slo | None = None,
    show: Callable[[Summary], None] | None = None,
    own: dict[str, Slo] | None = None,
) -> Summary:
    """The summary comes first, and is shown before the page and the merged records are written."""
    with pool_for(folder) as pool:
        run, summary = reduce_run(folder, slo, own, pool)
        if show is not None:
            show(summary)
        with waiting("Drawing the page"):
            write_page(folder, run_page(run, summary))
    write_requests(folder, run.manifest)
    return summary
