"""A run's digest beside its manifest: the views that the figures, verdicts and charts all use."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from orchestrator.reducer.digest import Digest
from orchestrator.reducer.percentiles import Floats, Mask
from orchestrator.run.manifest import Manifest
from orchestrator.scenario.schema import Slo


@dataclass(frozen=True)
class Analysis:
    manifest: Manifest
    digest: Digest
    slo: Slo
    telemetry: pd.DataFrame | None = None

    def __getitem__(self, column: str) -> NDArray[Any]:
        """A value for each record, the warm-up's included."""
        return self.digest.requests[column].to_numpy()

    def where(self, column: str, *values: object) -> Mask:
        return self.digest.requests[column].isin(values).to_numpy()

    @cached_property
    def measured(self) -> Mask:
        return ~self["warmup"].astype(bool)

    @cached_property
    def ok(self) -> Mask:
        return self.measured & self.where("status", "ok")

    def samples(self, metric: str, rows: Mask | None = None) -> tuple[Floats, Floats]:
        """When each sample of a metric was due, and its value, over the successful requests."""
        rows = self.ok if rows is None else rows & self.ok
        if metric == "tpot":
            chosen = rows[self.digest.tpot_rows]
            return self["due_s"][self.digest.tpot_rows[chosen]], self.digest.tpot_ms[chosen]
        rows = rows & ~np.isnan(self[metric])
        return self["due_s"][rows], self[metric][rows]

    @cached_property
    def window_s(self) -> tuple[float, float]:
        """From the warm-up's end to the end of sending if timed, or else to the last request's end."""
        since_s, until_s = self.manifest.window_s
        if math.isinf(until_s) or self.manifest.state == "running":
            until_s = min(until_s, float(self["end_s"][self.measured].max(initial=since_s)))
        return since_s, max(since_s, until_s)

    def per_s(self, amount: float) -> float | None:
        seconds = self.window_s[1] - self.window_s[0]
        return round(float(amount) / seconds, 6) if seconds else None

    def inside(self, column: str) -> Mask:
        """The requests whose time in `column` lies in the window, and so count toward throughput.

        The warm-up's stragglers count too: the server was working on them then.
        """
        return np.asarray((self[column] >= self.window_s[0]) & (self[column] <= self.window_s[1]))

    @cached_property
    def missing(self) -> tuple[int, int]:
        """The planned requests that have no row: how many were lost, and how many never sent."""
        clients = self.manifest.clients
        rows = np.bincount(self["client"][self.measured].astype(int), minlength=len(clients))
        lost = unsent = 0
        damaged = self.manifest.state == "running" or len(self.ok) < (self.manifest.records or 0)
        for entry in clients:
            absent = max(0, (entry.planned or 0) - int(rows[entry.client]))
            if entry.lost or damaged:
                lost += absent
            else:
                unsent += absent
        return lost, unsent

    @cached_property
    def held_back(self) -> int:
        """Conversations that fell due, but were still waiting for a slot when the sending ended."""
        planned = self.manifest.planned_conversations
        if planned is None or self.manifest.state != "complete" or self.missing[0]:
            return 0
        return max(0, planned - int((self.measured & (self["turn"] == 1)).sum()))
