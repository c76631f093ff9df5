"""What token times say of the costs directly, with no replay.

The steps that only decoded say what streams and context cost. Where the steps are not known, each
answer's length does: it took its own steps, and the prompts that were read meanwhile.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from orchestrator.calibration.experiment import Experiment
from orchestrator.columns.percentiles import Floats
from orchestrator.steps.costs import pairs
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import open_at
from orchestrator.twin.margin import straight_costs
from workers.engine.scheduler import Costs

_FEWEST_STEPS, _ENOUGH_STEPS = 4, 32  # in a row of ours
_MOST_ANSWERS, _FEWEST_TOKENS, _MOMENTS = 300, 8, 12
# For one step: its streams, their context, prompt tokens and pairs; its seconds; and a weight.
Row = tuple[float, float, float, float, float, float]


class Direct:
    def __init__(self, experiments: Iterable[Experiment]) -> None:
        rows, self.has_steps = list[Row](), False
        for experiment in (each for each in experiments if each.kind != "beside"):
            if experiment.steps is not None:
                rows += _quiet_steps(experiment, experiment.steps)
                self.has_steps = True
            elif experiment.kind == "mixed":
                rows += _answers(experiment)
        table = np.array(rows).reshape(-1, 6)
        self._work = np.column_stack([np.ones(len(table)), table[:, :4]])
        self._took_s, self._weights = table[:, 4], table[:, 5]
        self.has_prompts = bool(table[:, 2].any())

    def errors(self, costs: Costs) -> Floats:
        """As weighted logarithms."""
        bends_ns = [costs.bend_ns(streams) for streams in self._work[:, 1]] if costs.bends else 0
        own_s = (self._work @ straight_costs(costs) + bends_ns).clip(1) / 1e9
        return np.asarray(self._weights * np.log(own_s / self._took_s))


def _quiet_steps(experiment: Experiment, steps: Steps) -> Iterator[Row]:
    """As means over like numbers of streams and tokens of context."""
    quiet = steps.is_whole & (steps.streams > 0)
    if experiment.kind == "wide":  # whose waiting requests are held, unless a first token is near
        for near in range(-3, 2):
            quiet[(steps.first_step + near).clip(0, len(steps) - 1)] = False
    else:
        quiet &= steps.waiting == 0
    streams, context = steps.streams[quiet], steps.context[quiet].clip(1)
    took_s = steps.took_s[quiet] / experiment.timings.tokens_a_chunk
    names = 100 * np.round(3 * np.log2(streams)) + np.round(np.log2(context))
    for own in (names == name for name in np.unique(names)):
        if own.sum() >= _FEWEST_STEPS:
            mean_s = took_s[own].clip(max=2 * np.median(took_s[own])).mean()
            weight = math.sqrt(min(1, own.sum() / _ENOUGH_STEPS))
            yield streams[own].mean(), context[own].mean(), 0, 0, mean_s, weight


def _answers(experiment: Experiment) -> Iterator[Row]:
    timings, times = experiment.timings, experiment.times
    chosen = np.flatnonzero(experiment.counted & (times.output > _FEWEST_TOKENS))
    chosen = chosen[:: 1 + len(chosen) // _MOST_ANSWERS]
    since_s, until_s, steps = times.first_s[chosen], times.last_s[chosen], times.output[chosen] - 1
    at_s = np.linspace(since_s, until_s, 2 * _MOMENTS + 1)[1::2]
    streams = open_at(timings.first_s, timings.last_s, at_s.ravel()).reshape(at_s.shape)
    context = timings.context_at(at_s.ravel()).reshape(at_s.shape)
    order = np.argsort(timings.first_s)
    begin, end = (
        timings.first_s[order].searchsorted(s + 0.002, "right") for s in (since_s, until_s)
    )
    read, paired = (
        (totals := np.append(0, amounts[order].cumsum()))[end] - totals[begin]
        for amounts in (timings.fresh, pairs(timings.prompt, timings.fresh))
    )
    each = read / steps, paired / steps, (until_s - since_s) / steps, np.ones(len(steps))
    return zip(streams.mean(axis=0), context.mean(axis=0), *each, strict=True)
