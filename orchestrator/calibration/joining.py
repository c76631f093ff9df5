"""How a newcomer joins the streams, as far as the mere order of their tokens shows it.

That order owes nothing to the costs. Left free, these choices would make up for a cost that the fit has
wrong, and then mislead on other traffic.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from orchestrator.calibration.experiment import Experiment

IN_STEP = 0.12  # the share of a step within which two tokens came from the same one
_FEWEST_NEWCOMERS, _MOST_LATE = 4, 3


@dataclass(frozen=True)
class Joining:
    """What is still possible."""

    schedulings: tuple[Literal["mixed", "prefill_first"], ...] = "mixed", "prefill_first"
    most_late_steps: int = _MOST_LATE


def joining_of(experiments: Iterable[Experiment]) -> Joining:
    together, passed = list[bool](), list[int]()
    for experiment in (each for each in experiments if each.kind == "beside"):
        timings = experiment.timings
        if not experiment.counted.all() or timings.tokens_a_chunk > 1.05:
            continue
        stream_s, near_s = timings.chunks_s[: timings.chunks[0]], IN_STEP * timings.gap_s
        beside = (timings.sent_s > stream_s[0]) & (timings.first_s < stream_s[-1])
        for sent_s, first_s in zip(timings.sent_s[beside], timings.first_s[beside], strict=True):
            together.append(abs(stream_s - first_s).min() < near_s)
            passed.append(np.sum((stream_s > sent_s) & (stream_s < first_s - near_s)))
    if len(passed) < _FEWEST_NEWCOMERS:
        return Joining()
    # A first token may be held up on its way, so only one that comes with the streams' proves anything.
    ways = Joining.schedulings[:1] if np.mean(together) >= 0.8 else Joining.schedulings
    # One of the steps that passed it by was already under way.
    return Joining(ways, int(np.clip(np.ceil(np.median(passed)) - 1, 0, _MOST_LATE)))
