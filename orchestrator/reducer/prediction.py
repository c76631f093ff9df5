"""Hands a run to its twin: for a prediction's intervals, and for what each remedy would gain."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from msgspec import structs

from orchestrator.columns.goodness import judged
from orchestrator.columns.rows import Rows
from orchestrator.console import percent
from orchestrator.findings import Finding
from orchestrator.judge.verdict import with_verdict
from orchestrator.reducer.analysis import Analysis
from orchestrator.store.diagnosis import Diagnosis
from orchestrator.store.summary import Headline, Intervals, SloFigures, Summary
from orchestrator.store.twin import Prediction, Twin
from orchestrator.twin import intervals
from orchestrator.twin.confirming import confirmation
from orchestrator.twin.gains import Asking, gain_of, remedies_for
from orchestrator.twin.margin import Margin, margin_of, with_every_hit
from orchestrator.twin.replay import replay
from orchestrator.twin.traffic import Traffic, sent, traffic_of

_MOST_REQUESTS = 200_000  # of a prediction; later ones are taken to move as these do
_MOST_FOR_GAINS = 30_000


def traffic_in(run: Analysis, until_s: float = math.inf) -> tuple[Rows, Traffic]:
    """The requests that gave the server work, and were due by then."""
    rows = run.requests.taken(lambda r: sent(r) & (r.due_s <= until_s))
    prefixes = max(source.prefixes for source in run.scenario.dataset.sources.values())
    return rows, traffic_of(rows, prefixes)


class Replayed:
    """A run's requests on the twin in its manifest."""

    def __init__(self, run: Analysis, twin: Twin, summary: Summary) -> None:
        self._run, self._twin, self._keys = run, twin, run.scenario.twin
        most, until_s = _MOST_REQUESTS if run.manifest.predicted else _MOST_FOR_GAINS, math.inf
        if len(run.requests) > most:
            until_s = run.requests.samples(lambda r: r.due_s).at(np.array([most]))[0]
        self._rows, self._traffic = traffic_in(run, until_s)
        self._every_hit = with_every_hit(self._traffic, self._rows.could_be_cached)
        self._gaps = any("max_itl_ms" in goal.limits for goal in run.goals)
        if self._keys.replicas == 1 and not run.manifest.predicted:
            found = summary.diagnosis.replicas if summary.diagnosis else None
            given = max(len(run.scenario.target.urls), len(run.scenario.serve.roles))
            self._keys = replace(self._keys, replicas=given if given > 1 else found or 1)

    @cached_property
    def _ends(self) -> tuple[intervals.Ends, Margin]:
        traffic, settings = self._traffic, self._twin.model.settings(self._keys)
        own = replay(traffic, settings, gaps=self._gaps)
        margin = margin_of(self._twin, self._keys, traffic, own, self._every_hit)
        return (own, *margin.ends(traffic, gaps=self._gaps)), margin

    def with_intervals(self, summary: Summary) -> Summary:
        """The summary's own intervals, which were for chance alone, come to hold the twin's error."""
        (ends, margin), rows = self._ends, self._rows
        measured = rows.measured if rows.measured.any() else ~rows.measured
        latency = intervals.latency_intervals(summary, ends, measured, margin)
        shares = {}

        def widened(name: str, slo: SloFigures) -> SloFigures:
            own = judged(rows) & (rows.where("dataset", name) if name else True)
            if slo.attainment is None or slo.interval is None or not (slo.limits and own.any()):
                return slo
            low, high = shares[name] = intervals.attainment_interval(
                slo.attainment, ends, own, slo.limits
            )
            both = (
                max(0, low + slo.interval[0] - slo.attainment),
                min(1, high + slo.interval[1] - slo.attainment),
            )
            return structs.replace(slo, interval=both, interval_without_our_delay=both)

        slo = summary.slo and widened("", summary.slo)
        tenants = {name: widened(name, each) for name, each in summary.tenants.items()}
        headline = [
            Intervals(
                *(latency.get(metric, {}).get(column) for column in Intervals.__struct_fields__)
            )
            for metric in Headline.__struct_fields__
        ]
        prediction = Prediction(
            speed_error=round(margin.speed, 4),
            latency_ms=latency,
            throughput=intervals.throughput_intervals(summary, ends, measured),
            attainment=shares,
            confirm=confirmation(self._run.scenario, self._twin),
        )
        return structs.replace(
            summary,
            prediction=prediction,
            intervals_ms=Headline(*headline),
            slo=slo,
            tenants=tenants,
            findings=[
                *summary.findings,
                *beyond_findings(margin.beyond),
                *_twin_findings(self._twin),
            ],
        )

    def with_gains(self, summary: Summary, diagnosis: Diagnosis) -> Summary:
        ok = self._rows.ok
        if not self._run.manifest.predicted and ok.any():
            own, quick, slow = (times.ms["e2e_ms"][ok].mean() for times in self._ends[0])
            if not 0.9 * quick < (real := self._rows.e2e[ok].mean()) < 1.1 * slow:
                message = (
                    f"The requests took {percent(round(real / own, 2))} of the time that the twin gives "
                    "them, which is past its error, so it cannot say what a remedy would gain."
                )
                remedy = "Set twin.replicas and its limits to this server's, or calibrate again."
                findings = [*summary.findings, Finding("twin_disagrees", message, remedy)]
                return with_verdict(structs.replace(summary, findings=findings))
        now, closed_loop = Asking(self._twin, self._keys, self._traffic), self._rows.closed_loop
        causes = [
            structs.replace(
                cause,
                gains=[
                    gain_of(change, changed, summary, self._rows.measured, closed_loop=closed_loop)
                    for change, changed in remedies_for(cause.code, now, self._every_hit)
                    if ok.any()
                ],
            )
            for cause in diagnosis.causes
        ]
        return structs.replace(summary, diagnosis=structs.replace(diagnosis, causes=causes))


def _twin_findings(twin: Twin) -> list[Finding]:
    message = (
        f"The server sends about {twin.tokens_a_chunk:g} tokens a chunk and the twin one, so its ITL is "
        "between tokens, and a real run's is between chunks. TPOT is the same in both."
    )
    found = [Finding("itl_of_tokens", message, figures=("latency_ms.itl",))] * twin.sends_in_chunks
    told = f"The calibration warned: {' '.join(twin.warnings)}"
    return found + [Finding("calibration", told)] * bool(twin.warnings)


def beyond_findings(beyond: list[str]) -> list[Finding]:
    message = f"This lies beyond what the calibration probed, so the intervals are wider. {' '.join(beyond)}"
    remedy = "Calibrate a server that is set up so, with a longer calibrate.budget, or measure it."
    return [Finding("beyond_probes", message, remedy)] if beyond else []
