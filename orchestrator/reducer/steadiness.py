"""Measures how near a timed run's window was to the steady state of the load that was asked for."""

import numpy as np

from orchestrator.columns.percentiles import Floats, percentile
from orchestrator.columns.rows import Rows
from orchestrator.reducer.analysis import Analysis
from orchestrator.scenario.tenants import requests_per_s
from orchestrator.store.summary import Steadiness

_MOMENTS, _FEWEST, _COLD = 5, 10, 2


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
    elif run.requests.most(lambda r: r.chat_turn) > 1 and not manifest.closed_loop:
        under_way = 0  # we expected answers to take no time, so only the rate sent can tell
    return Steadiness(
        asked_per_s=requests_per_s(run.scenario),
        answer_s=round(all_s / run.ok, 6),
        longest_s=round(run.requests.most(took_s), 6),
        filled_share=round(float(filled), 4),
        sessions_share=round(under_way, 4),
        speedup=_speedup(run),
        cold_s=_cold_s(run),
    )


def _speedup(run: Analysis) -> float:
    """The TPOT of the window's first third over that of its last. The quickest show the load least."""
    edges_s = np.linspace(*run.window_s, 4)
    emptying_s = run.window_s[1] + run.manifest.start.cooldown_s  # which makes any server quicker

    def quick_ms(since_s: float, until_s: float) -> float:
        own = run.requests.samples(
            lambda r: r.tpot[
                r.ok & (r.due_s >= since_s) & (r.due_s < until_s) & (r.end_s < emptying_s)
            ]
        )
        return percentile(own, 10) if len(own) >= _FEWEST else 0

    first_ms, last_ms = quick_ms(*edges_s[:2]), quick_ms(*edges_s[2:])
    return round(first_ms / last_ms, 3) if first_ms and last_ms else 1


def _cold_s(run: Analysis) -> float:
    """A queue starts empty, so only a cold server is slow from its very first request on."""
    rows, middle_s = run.requests, sum(run.window_s) / 2
    late = rows.samples(lambda r: r.ttft[r.ok & (r.due_s >= middle_s) & ~np.isnan(r.ttft)])
    if len(late) < _FEWEST:
        return 0
    most_ms = _COLD * percentile(late, 90)
    warm_s = rows.least(lambda r: r.due_s[(r.due_s >= 0) & (r.ttft <= most_ms)])
    slow = rows.count(lambda r: r.ok & (r.due_s < warm_s) & (r.ttft > most_ms))
    return round(warm_s, 3) if slow >= _FEWEST and warm_s > run.window_s[0] + 1 else 0
