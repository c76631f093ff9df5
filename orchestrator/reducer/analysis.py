"""A run's rows and digest beside its manifest: what the figures, findings and charts are made from."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from orchestrator.columns.chunks import ChunkTimes, chunk_times
from orchestrator.columns.goodness import Limits
from orchestrator.columns.percentiles import Floats, Mask, Samples
from orchestrator.columns.rows import Metric, Rows
from orchestrator.columns.sections import Sections
from orchestrator.diagnosis.diagnose import Explanation
from orchestrator.findings import Finding
from orchestrator.reducer.spread import Spread
from orchestrator.scenario.schema import TargetKeys
from orchestrator.scenario.tenants import Goal, goals_of, targets_of
from orchestrator.store.manifest import Manifest
from orchestrator.store.summary import asked_of
from workers.model.record import STATUSES, Status

Reread = Callable[[int, int], Iterable[pa.Table]]


class Analysis:
    def __init__(self, manifest: Manifest, spread: Spread, reread: Reread) -> None:
        self.manifest = manifest
        self.scenario = manifest.scenario  # `report` may replace it, for other SLOs
        self.asked = asked_of(self.scenario, steady=manifest.steady)
        self.telemetry: pd.DataFrame | None = None
        self.explanation: Explanation | None = None  # once it has been summarised
        self.findings: list[Finding] = []  # about the folder's files
        self.requests, self._choices, self.changes = spread.sections()  # the warm-up's included
        self.digest = spread.digest
        self.records = spread.records  # counting those before the start, which have no row
        self._reread, self._kept = reread, spread.chunk_times

    def __getstate__(self) -> dict[str, object]:
        """A function that goes to another node may use only these, `limits` and `inside`."""
        return {name: getattr(self, name) for name in ("window_s", "goals", "common_limits")}

    def chunk_times(self, first: int, last: int) -> Iterable[ChunkTimes]:
        """Of the requests with these indices and those between, and perhaps of others."""
        return self._kept or map(chunk_times, self._reread(first, last))

    @cached_property
    def goals(self) -> list[Goal]:
        return goals_of(self.scenario, self.requests.labels.codes["dataset"])

    @cached_property
    def common_limits(self) -> dict[str, float]:
        """Empty unless every tenant has the same."""
        each = [goal.limits for goal in self.goals if not goal.by_session]
        return each[0] if each and each.count(each[0]) == len(each) else {}

    def limits(self, rows: Rows) -> Limits:
        """Each request's, by its tenant."""
        if self.common_limits:
            return self.common_limits
        found: dict[str, Floats] = {}
        for goal in (goal for goal in self.goals if not goal.by_session):
            for name, limit in goal.limits.items():
                found[name] = np.where(rows.of_tenant(goal.name), limit, found.get(name, np.inf))
        return found

    def sent_with(self, test: Callable[[TargetKeys], object]) -> Callable[[Rows], Mask]:
        """Selects the requests of the tenants whose target keys pass the test."""
        targets = targets_of(self.scenario)
        names = [name for name, keys in targets.items() if test(keys)]
        names = [""] if len(names) == len(targets) else names
        return lambda rows: rows.of_tenant(*names)

    def rows_of(self, metric: Metric) -> Sections:
        return self._choices if metric == "tpot" else self.requests

    def latencies(self, metric: Metric) -> Samples:
        return self.rows_of(metric).samples(lambda r: r.latency(metric))

    @cached_property
    def statuses(self) -> dict[Status, int]:
        """How many requests ended each way, after the warm-up."""
        counts = self.requests.totals_by(lambda r: r.status, lambda r: r.measured)
        codes = self.requests.labels.codes["status"]
        return {status: int(counts[codes.get(status, -1)]) for status in STATUSES}

    @property
    def measured(self) -> int:
        return sum(self.statuses.values())

    @property
    def ok(self) -> int:
        return self.statuses["ok"]

    @cached_property
    def end_s(self) -> float:
        return self.requests.most(lambda r: r.end_s)

    @cached_property
    def window_s(self) -> tuple[float, float]:
        """From the warm-up's end to the end of sending if timed, or else to the last request's end."""
        since_s, until_s = self.manifest.window_s
        if math.isinf(until_s) or self.manifest.state == "running":
            until_s = min(until_s, self.requests.most(lambda r: r.end_s[r.measured], since_s))
        return since_s, max(since_s, until_s)

    def per_s(self, amount: float) -> float | None:
        seconds = self.window_s[1] - self.window_s[0]
        return round(float(amount) / seconds, 6) if seconds else None

    def inside(self, times_s: Floats) -> Mask:
        """What lies in the window counts toward throughput.

        Warm-up requests that end inside it count too, since the server was working on them then.
        """
        return np.asarray((times_s >= self.window_s[0]) & (times_s <= self.window_s[1]))

    @cached_property
    def missing(self) -> tuple[int, int]:
        """The planned requests that have no row: how many were lost, and how many never sent."""
        manifest = self.manifest
        rows = self.requests.totals_by(lambda r: r.client, lambda r: r.measured)
        lost = unsent = 0
        damaged = manifest.state == "running" or self.records < (manifest.records or 0)
        for entry in manifest.clients:
            absent = max(0, (entry.planned or 0) - int(rows[entry.client]))
            if entry.lost or damaged:
                lost += absent
            else:
                unsent += absent
        return lost, unsent

    @property
    def offered_per_s(self) -> float | None:
        if self.manifest.offered_per_s is None or self.manifest.state != "complete":
            return self.per_s(self.measured)
        return self.manifest.offered_per_s

    @property
    def held_back(self) -> int:
        """Sessions that fell due, but were still waiting for a slot when the sending ended."""
        return self._never_begun if self.scenario.load.concurrency else 0

    @property
    def never_reached(self) -> int:
        """Sessions that fell due in a run with no cap, and that we were too slow to send."""
        return self._never_begun - self.held_back

    @cached_property
    def _never_begun(self) -> int:
        manifest, planned = self.manifest, self.manifest.planned_conversations
        if planned is None or manifest.state != "complete" or self.missing[0]:
            return 0
        if manifest.stop_ns is None:  # a counted run sends all that it means to, however late
            return 0
        return max(0, planned - self.requests.count(lambda r: r.measured & (r.turn == 1)))
