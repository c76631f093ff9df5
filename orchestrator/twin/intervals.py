"""Intervals for a predicted run: its requests are played again on a quicker twin and a slower one.

Each figure moves by as much as it does between those replays, so an error of 5% in the costs may be
5% of an idle server's latency and several times a busy one's. Chance is then added to that.
"""

import math
from collections.abc import Callable

import numpy as np

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.judge.intervals import SECTIONS, t_value
from orchestrator.rounding import significant
from orchestrator.store.summary import COLUMNS, PERCENTILES, Interval, Summary
from orchestrator.twin.margin import Margin
from orchestrator.twin.replay import Times

Ends = tuple[Times, Times, Times]  # the twin's own replay, the quick end and the slow end
_REPLAYED = dict.fromkeys(("ttft", "ttft_from_due", "first_answer"), "ttft_ms")
_REPLAYED |= {"tpot": "tpot_ms", "itl": "tpot_ms", "e2e": "e2e_ms", "e2e_from_due": "e2e_ms"}


def figure_of(column: str) -> Callable[[Floats], float]:
    def figure(values: Floats) -> float:
        if not len(values := values[~np.isnan(values)]):
            return math.nan
        return float(
            values.mean() if column == "mean" else np.percentile(values, PERCENTILES[column])
        )

    return figure


def latency_intervals(
    summary: Summary, ends: Ends, measured: Mask, margin: Margin
) -> dict[str, dict[str, Interval]]:
    found = dict[str, dict[str, Interval]]()
    for metric, name in _REPLAYED.items():
        own, quick, slow = (times.ms[name][measured] for times in ends)
        for column in COLUMNS:
            figure, value = figure_of(column), summary.latency_ms.figure(metric, column)
            if not value or not figure(own) > 0:
                continue
            least = margin.speed + (margin.ttft if name == "ttft_ms" else margin.tpot)
            down = max(least, math.log(figure(own) / figure(quick)))
            up = max(least, math.log(figure(slow) / figure(own)))
            below = above = _chance(own, figure)
            if within := getattr(getattr(summary.intervals_ms, metric, None), column, None):
                below = max(below, math.log(value / max(within[0], value / 100)))
                above = max(above, math.log(within[1] / value))
            found.setdefault(metric, {})[column] = _around(
                value, math.hypot(down, below), math.hypot(up, above)
            )
    return found


def throughput_intervals(summary: Summary, ends: Ends, measured: Mask) -> dict[str, Interval]:
    """An open loop that keeps up serves what is offered, however wrong the costs are."""
    own, quick, slow = (served_per_s(times, measured) for times in ends)
    chance = 2 / math.sqrt(measured.sum())
    down, up = (math.hypot(math.log(max(1, ratio)), chance) for ratio in (own / slow, quick / own))
    names = "requests_per_s", "input_tokens_per_s", "output_tokens_per_s"
    figures = {name: getattr(summary.throughput, name) for name in names}
    return {name: _around(value, down, up) for name, value in figures.items() if value}


def served_per_s(times: Times, measured: Mask) -> float:
    """Of the middle of a replay, where it is neither filling nor emptying."""
    early_s, late_s = np.quantile(times.last_s[measured], [0.15, 0.85])
    return float(0.7 * measured.sum() / max(late_s - early_s, 1e-9))


def attainment_interval(
    share: float, ends: Ends, judged: Mask, limits: dict[str, float]
) -> Interval:
    own, quick, slow = (float((times.ratios(limits)[judged] <= 1).mean()) for times in ends)
    low, high = share - max(0, own - slow), share + max(0, quick - own)
    return round(max(0, low), 6), round(min(1, high), 6)


def _chance(values: Floats, figure: Callable[[Floats], float]) -> float:
    """How far another run of the same length may lie, by the spread among this one's sections."""
    parts = np.array([figure(part) for part in np.array_split(values, min(SECTIONS, len(values)))])
    if len(parts := parts[parts > 0]) < 2:
        return 0
    return t_value(len(parts) - 1) * float(np.log(parts).std(ddof=1)) / math.sqrt(len(parts))


def _around(value: float, down: float, up: float) -> Interval:
    return significant(value * math.exp(-down), 4), significant(value * math.exp(up), 4)
