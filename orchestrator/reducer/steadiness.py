"""Measures how near a timed run's window was to the steady state of the load that was asked for."""

import numpy as np

from orchestrator.columns.percentiles import Floats
from orchestrator.columns.rows import Rows
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.summary import Steadiness

_MOMENTS = 5


def steadiness_of(run: Analysis) -> Steadiness | None:
    manifest, load = run.manifest, run.scenario.load
    if not (manifest.steady and manifest.stop_ns and run.ok) or load.start == "cold":
        return None

    def took_s(rows: Rows) -> Floats:
        return (rows.end_s - rows.due_s)[rows.ok]

    def open_at(at_s: float) -> float:
        """A server that began empty holds only requests younger than the run."""
        return run.requests.total(lambda r: took_s(r).clip(max=at_s))

    all_s, start = run.requests.total(took_s), manifest.start
    filled = np.mean(list(map(open_at, np.linspace(*run.window_s, _MOMENTS)))) / max(all_s, 1e-9)
    under_way = 1.0
    if start.sessions and start.answer_s and not manifest.closed_loop:
        released = sum(client.released for client in manifest.clients)
        under_way = released / max(1, start.sessions_for(all_s / run.ok / start.answer_s))
    elif run.requests.most(lambda r: r.turn) > 1 and not manifest.closed_loop:
        under_way = 0  # we expected answers to take no time, so only the rate sent can tell
    return Steadiness(
        asked_per_s=load.rate,
        answer_s=round(all_s / run.ok, 6),
        longest_s=round(run.requests.most(took_s), 6),
        filled_share=round(float(filled), 4),
        sessions_share=round(under_way, 4),
    )
