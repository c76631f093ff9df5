"""What an engine's steps cost, fitted so that stalls and queues do not move the fit.

A step costs a constant, plus something for each stream and for each token of their context, plus
the prompt tokens that it reads. The first three are fitted to the quicker steps. What the steps of a
round took beyond that is the cost of the prompts whose first tokens end the round.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from orchestrator.columns.percentiles import Floats, Mask
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import Timings

_MOST_ROWS, _ROUNDS = 1500, 12
_FEWEST_QUIET = 30


def fit(columns: list[Floats], values: Floats, quantile: float) -> Floats:
    """Weights, none negative, for a sum of the columns that has that share of the values below it.

    Of columns that cannot be told apart, the first gets the weight.
    """
    weights, every = np.zeros(len(columns)), 1 + len(values) // _MOST_ROWS
    if not len(values):
        return weights
    matrix, values = np.column_stack([each[::every] for each in columns]), values[::every]
    scales = np.sqrt((matrix**2).mean(axis=0)).clip(1e-12)
    matrix = matrix / scales
    unexplained = np.zeros(len(columns))  # of each column, by the earlier ones
    unexplained[: len(values)] = abs(np.linalg.qr(matrix).R.diagonal()) / np.sqrt(len(values))
    if not (used := unexplained > 0.03).any():
        return weights
    matrix, least = matrix[:, used], 1e-3 * float(np.quantile(abs(values), 0.25)) + 1e-9
    roots = 1 / np.maximum(abs(values), 100 * least)  # so that no outlier decides the first guess
    for _ in range(_ROUNDS):  # iteratively reweighted least squares
        found = nnls(matrix * roots[:, None], values * roots)[0]
        errors = values - matrix @ found
        roots = np.sqrt(np.where(errors > 0, quantile, 1 - quantile) / abs(errors).clip(least))
    weights[used] = found / scales[used]
    return weights


@dataclass(frozen=True)
class DecodeCost:
    """Of a row of the table, in seconds."""

    step_s: float
    stream_s: float
    context_s: float
    noise: float  # the share of that by which few steps that only decode exceed it

    def of(self, steps: Steps) -> Floats:
        cost_s = self.step_s + self.stream_s * steps.streams + self.context_s * steps.context
        return np.where(steps.streams > 0, cost_s * steps.part, 0)


def decode_cost(steps: Steps, usable: Mask) -> DecodeCost:
    """Steps beside a waiting request may have read its prompt, so they count only if need be."""
    usable = usable & (steps.streams > 0) & steps.is_whole
    quiet = usable & ((steps.waiting == 0) | steps.is_full)

    def fitted(rows: Mask, quantile: float) -> DecodeCost:
        chosen = np.flatnonzero(rows)
        chosen = chosen[:: 1 + len(chosen) // _MOST_ROWS]
        columns = [np.ones(len(chosen)), steps.streams[chosen].astype(float), steps.context[chosen]]
        step_s, stream_s, context_s = fit(columns, steps.took_s[chosen], quantile)
        return DecodeCost(step_s, stream_s, context_s, 0)

    # With a small token budget, a step that reads a prompt is hardly slower than one that does not.
    if quiet.sum() >= _FEWEST_QUIET and steps.streams[quiet].max() >= 0.7 * np.quantile(
        steps.streams[usable], 0.95
    ):
        usable = quiet
    rough_s = fitted(usable, 0.15).of(steps).clip(1e-9)
    ratios = steps.took_s / rough_s
    spread = ratios[quiet] if quiet.sum() >= _FEWEST_QUIET else np.ones(1)
    # Jitter makes a step seem shorter as often as longer, and nothing else makes it shorter.
    low, middle = np.quantile(spread[:: 1 + len(spread) // _MOST_ROWS], [0.05, 0.4])
    noise = float(np.clip(2 * (1 - low / middle), 0.15, 2)) if middle else 2.0
    found = fitted(usable & (ratios < min(middle, 1.5) * (1.2 + noise)), 0.5)
    return DecodeCost(found.step_s, found.stream_s, found.context_s, noise)


@dataclass(frozen=True)
class PrefillCost:
    """Of a prompt, in seconds."""

    prompt_s: float
    token_s: float
    pair_s: float  # of a token that is read and one that it attends to

    def of(self, prompt: Floats, fresh: Floats) -> Floats:
        return self.prompt_s + self.token_s * fresh + self.pair_s * pairs(prompt, fresh)


def pairs(prompt: Floats, fresh: Floats) -> Floats:
    return fresh * (prompt - fresh / 2)


class Rounds:
    """The rounds of a table of steps, as samples of what prompts cost."""

    def __init__(self, timings: Timings, steps: Steps, usable: Mask) -> None:
        self._steps, self.of_request = steps, steps.round[steps.first_step]
        self._timings, self.count = timings, int(self.of_request.max()) + 2  # one follows the last
        self.from_idle = self.of_steps(steps.streams == 0) > 0
        resumed = np.zeros(len(steps))
        resumed[steps.until_s.searchsorted(steps.pauses.until_s).clip(max=len(steps) - 1)] = 1
        usable = self.of_steps(~usable | (resumed > 0)) == 0
        self._usable = usable & (np.arange(self.count) < self.count - 1)
        # From idle, a round includes the way to the engine and back.
        if (beside_streams := self._usable & ~self.from_idle).sum() >= max(8, self.count / 4):
            self._usable = beside_streams

    def of_steps(self, amounts: Floats | Mask) -> Floats:
        return np.asarray(np.bincount(self._steps.round, amounts, self.count))

    def of_requests(self, amounts: Floats) -> Floats:
        return np.asarray(np.bincount(self.of_request, amounts, self.count))

    def fit(self, took_s: Floats, *columns: Floats) -> Floats:
        """Weights for columns with a value for each request. `took_s` has one for each step."""
        sums = [self.of_requests(column)[self._usable] for column in columns]
        idle, values = self.from_idle[self._usable] * 1.0, self.of_steps(took_s)[self._usable]
        return fit([idle, *sums], values, 0.45)[1:]

    def cost(self, took_s: Floats) -> PrefillCost:
        prompt, fresh = self._timings.prompt, self._timings.fresh
        token_s, pair_s, prompt_s = self.fit(took_s, fresh, pairs(prompt, fresh), fresh * 0 + 1)
        return PrefillCost(prompt_s, token_s, pair_s)
