"""Judges the measurement before the server: could our own delay have changed the figures?

The records say how late we sent each request, and how much earlier each late-read chunk may have
come. So we work the percentiles out twice, as measured and with our delay taken out, and compare.
A difference counts when it passes both a share and a floor. If it comes from only a handful of
requests it is a hiccup, which gets a warning.
"""

from dataclasses import dataclass

import numpy as np

from orchestrator.console import counted, one_line
from orchestrator.reducer.analysis import Analysis
from orchestrator.reducer.percentiles import Floats

_PERCENTS = (50, 90, 99)
_SHARE = 0.05
_READ_FLOOR_MS = 2.0
_SEND_FLOOR_MS = 5.0  # sending late moves only the figures counted from the due time
_HICCUP_REQUESTS = 10
_HICCUP_SHARE = 0.25
_STALLS, _STALLED_SHARE = 3, 0.1
_STARVED_NS = 50_000_000
MORE_CLIENTS = "More clients are needed: raise cluster.clients, with a free core for each."


@dataclass(frozen=True)
class _Shift:
    text: str
    affected: int


def judge_validity(run: Analysis) -> tuple[list[str], list[str], bool]:
    """Why the run is invalid, lesser doubts, and whether more clients would help."""
    reasons, warnings = [], []
    hiccup = min(_HICCUP_REQUESTS, max(3, _HICCUP_SHARE * run.ok.sum()))
    for shift in filter(None, [_late_sends(run), _late_reads(run)]):
        if shift.affected >= hiccup:
            reasons.append(f"{shift.text} {MORE_CLIENTS}")
        else:
            warnings.append(
                f"{shift.text} It was a hiccup, touching {counted(shift.affected, 'request')}."
            )
    reasons += _stalls(run) + _client_errors(run)
    return reasons + _incompleteness(run), warnings, bool(reasons)


def _moved(measured: Floats, ideal: Floats, floor_ms: float) -> tuple[int, float] | None:
    """The percentile that differs most, and by how much, if any differs enough."""
    shifts = np.abs(measured - ideal)
    shifts *= shifts > np.maximum(floor_ms, _SHARE * ideal)
    return (_PERCENTS[int(shifts.argmax())], float(shifts.max())) if shifts.any() else None


def _without(values: Floats, delays: Floats, floor_ms: float) -> tuple[int, float, int] | None:
    """What `_moved` finds once the delays are taken out, and how many requests they matter to."""
    known = ~np.isnan(values)
    values, delays = values[known], delays[known]
    if not len(values):
        return None
    ideal = values - delays
    moved = _moved(np.percentile(values, _PERCENTS), np.percentile(ideal, _PERCENTS), floor_ms)
    affected = int((delays > np.maximum(floor_ms, _SHARE * ideal)).sum())
    return moved and (*moved, affected)


def _late_sends(run: Analysis) -> _Shift | None:
    """Judged on the first thing that each request waited for, whatever became of it."""
    waited_ms = run["ttft_from_due"]
    waited_ms = np.where(np.isnan(waited_ms), (run["end_s"] - run["due_s"]) * 1000, waited_ms)
    rows = run.ok if run.ok.any() else run.measured & run.where("status", "cancelled")
    if (found := _without(waited_ms[rows], run["own_lag"][rows], _SEND_FLOOR_MS)) is None:
        return None
    percent, shift_ms, affected = found
    return _Shift(
        f"Send lag: our clients sent requests up to {run['own_lag'][rows].max():,.0f} ms late, "
        f"which added {shift_ms:,.1f} ms to the p{percent} wait from the due time.",
        affected,
    )


def _late_reads(run: Analysis) -> _Shift | None:
    shifts = []
    for metric in ("ttft", "e2e"):
        if found := _without(run[metric][run.ok], run[f"{metric}_slack"][run.ok], _READ_FLOOR_MS):
            shifts.append((found[2], metric, *found[:2]))
    gaps, doubtful = run.digest.itl, run.digest.doubtful_itl
    if len(doubtful):
        sound = gaps.plus(doubtful, -1)
        measured = gaps.percentiles(_PERCENTS)
        ideal = sound.percentiles(_PERCENTS) if len(sound) else np.zeros(len(_PERCENTS))
        if moved := _moved(measured, ideal, _READ_FLOOR_MS):
            shifts.append((int(run["read_late"][run.ok].sum()), "itl", *moved))
    if not shifts:
        return None
    affected, metric, percent, shift_ms = max(shifts)
    return _Shift(
        f"Merged reads: our clients read so late that chunks shared one time, which may have moved "
        f"{metric.upper()} p{percent} by {shift_ms:,.1f} ms.",
        affected,
    )


def _stalls(run: Analysis) -> list[str]:
    length_ns = float(run["end_s"].max(initial=0)) * 1e9
    stalled = [
        entry
        for entry in run.manifest.clients
        if entry.stalls >= _STALLS and entry.stalled_ns > _STALLED_SHARE * length_ns
    ]
    if not stalled:
        return []
    worst = max(stalled, key=lambda entry: entry.stalled_ns)
    return [
        f"Loop lag: client {worst.client} stalled {worst.stalls} times, "
        f"for {worst.stalled_ns / 1e9:.1f} s in all "
        f"and up to {worst.longest_gap_ns / 1e6:,.0f} ms at once. {MORE_CLIENTS}"
    ]


def _client_errors(run: Analysis) -> list[str]:
    errors = run.digest.requests["error"][run.measured & run.where("status", "client_error")]
    if errors.empty:
        return []
    return [
        f"{counted(len(errors), 'request')} failed on our side: {one_line(str(errors.iloc[0]))}."
    ]


def _incompleteness(run: Analysis) -> list[str]:
    manifest, reasons = run.manifest, []
    if manifest.state == "running":
        reasons.append(
            "The run is incomplete: its driver died, was cut off, or is still going. These figures "
            "cover the requests whose records had been written."
        )
    elif manifest.state == "aborted":
        reasons.append(f"The run is incomplete: {manifest.state_detail}.")
    elif (rows := len(run["client"])) < (manifest.records or 0):
        reasons.append(
            f"The run is incomplete: shards/ has {rows:,} of its {manifest.records:,} records."
        )
    for entry in manifest.clients:
        if entry.lost:
            reasons.append(
                f"Client {entry.client} on {entry.node} was lost: {entry.lost}. Its share of the "
                "load was missing from then on; run again."
            )
    starved_ns = max((entry.starved_ns for entry in manifest.clients), default=0)
    if starved_ns > _STARVED_NS:
        reasons.append(
            f"A client was starved of requests for {starved_ns / 1e9:.1f} s: the driver could not "
            "prepare them fast enough. Give the driver a free core, or the dataset its own lengths."
        )
    return reasons
