"""The load over time, and when each arrival is due under it.

Arrivals are drawn at a rate of 1 and then stretched: arrival u is due when the integral of the rate
reaches u. So one seed gives the same pattern at every rate, and for steps and ramps alike.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.scenario.schema import Load
from workers.model.assignment import Stage

Floats = NDArray[np.float64]


def stages_of(load: Load, level: float, ramp_s: float = 0) -> list[Stage]:
    """The load as linear segments, the warm-up first. Without `load.stages`, it is `level`."""
    if not load.stages:
        return [Stage(0, ramp_s, 1, level)] * (ramp_s > 0) + [Stage(ramp_s, math.inf, level, level)]
    spans, at_s, before = [], load.warmup, 0.0
    for number, stage in enumerate(load.stages, 1):
        level, duration_s = stage.rate or stage.concurrency or 0, stage.duration or 0
        ramp_s = duration_s if stage.ramp is True else float(stage.ramp)
        if ramp_s:
            spans.append(Stage(at_s, at_s + ramp_s, before, level, number))
        if ramp_s < duration_s:
            spans.append(Stage(at_s + ramp_s, at_s + duration_s, level, level, number))
        at_s, before = at_s + duration_s, level
    return [Stage(0, load.warmup, spans[0].last, spans[0].last), *spans] if load.warmup else spans


def due_s(stages: Sequence[Stage], arrivals: Floats) -> Floats:
    """When the integral of the rate reaches each of `arrivals`; infinite if it never does."""
    due, passed = np.full(len(arrivals), np.inf), 0.0
    for stage in stages:
        length_s = stage.end_s - stage.start_s
        if not (area := (stage.first + stage.last) / 2 * length_s):
            continue
        inside = (arrivals >= passed) & (arrivals < passed + area)
        into = arrivals[inside] - passed
        if stage.first == stage.last:
            due[inside] = stage.start_s + into / stage.first
        else:  # the root of first * t + slope * t**2 / 2 = into
            slope = (stage.last - stage.first) / length_s
            root = np.sqrt(np.maximum(0, stage.first**2 + 2 * slope * into))
            due[inside] = stage.start_s + (root - stage.first) / slope
        passed += area
    return due
