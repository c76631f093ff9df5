"""Whether points that were measured in turns differ, and by how much.

Each round measures every point once, on the same requests and at about the same time. So we compare
within rounds, where the requests and any slow drift of the machine cancel out, and take the spread
of those ratios between rounds as the error. A few rounds show that spread poorly, so each pair also
gets that of all the points together, if it is larger. The best of several points is so partly by luck,
so the intervals are widened until they hold for all pairs at once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from orchestrator.judge.intervals import t_value

_ERROR = 0.05
_LEAST_HALF_WIDTH = 0.005  # rounds can agree exactly, as when both sides serve all that is offered


class Contrast(NamedTuple):
    """By how much one point is above another, as a share, with its 95% interval."""

    gain: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0


def contrasts(rounds: Sequence[Sequence[float]], best: int) -> list[Contrast]:
    """Of the point `best` over each point. A row has one round's figures, which are all above 0."""
    logs = np.log(rounds)
    count, points = logs.shape
    residuals = logs - logs.mean(axis=0) - logs.mean(axis=1, keepdims=True) + logs.mean()
    freedom = (count - 1) * (points - 1)
    pooled = 2 * (residuals**2).sum() / freedom
    t = t_value(freedom, 1 - _ERROR / (points * (points - 1)))

    def over(other: int) -> Contrast:
        ratios = logs[:, best] - logs[:, other]
        error = math.sqrt(max(pooled, ratios.var(ddof=1)) / count)
        half = max(t * error, _LEAST_HALF_WIDTH)
        return Contrast(*(math.expm1(ratios.mean() + side * half) for side in (0, -1, 1)))

    return list(map(over, range(points)))
