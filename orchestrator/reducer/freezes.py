"""Finds a freeze in a finished run, by the same limits as the live view."""

from collections.abc import Iterator

import numpy as np

from orchestrator.columns.chunks import BIN_S
from orchestrator.console import counted
from orchestrator.findings import Finding
from orchestrator.judge.overload import FEWEST_FROZEN, MOST_FREEZES, is_freeze
from orchestrator.reducer.analysis import Analysis


def freeze_findings(run: Analysis) -> Iterator[Finding]:
    """The longest time with no output. Events have their own figures."""
    heard_s = np.flatnonzero(run.digest.token_bins) * BIN_S
    if len(heard_s) < 2 or run.manifest.events:
        return
    silences_s = np.diff(heard_s)
    ranked = np.argsort(-silences_s)
    since_s, until_s = heard_s[ranked[0] : ranked[0] + 2]
    ours_s = max((entry.longest_gap_ns for entry in run.manifest.clients), default=0) / 1e9
    usual_s = max(heard_s[0], ours_s, silences_s[ranked[MOST_FREEZES:]].max(initial=0))
    if until_s < run.window_s[0] or not is_freeze(until_s - since_s, usual_s):
        return
    middle_s = (since_s + until_s) / 2
    waiting = run.requests.count(
        lambda r: r.answered & (r.sent_s < middle_s) & (r.end_s >= until_s)
    )
    if waiting >= FEWEST_FROZEN:
        yield Finding(
            "server_froze",
            f"The server froze: it sent no output from {since_s:.1f} to {until_s:.1f} s, while "
            f"{counted(waiting, 'request')} or more waited. The latencies and rates include that.",
            figures=("latency_ms", "throughput", "overload"),
        )
