"""Fits a twin: its trials are played again on engines, until those take as long as the server did.

Two kinds of residual go into one robust least-squares fit. The steps that only decoded are read
from the token times, and say directly what streams and context cost. All else comes from replays:
each trial's waits for a first token and lengths of answers, in order of size, so that it does not
matter which of two requests the server happened to take first.

What is no number (the way of scheduling) or acts in jumps (the token budget) is chosen by trying
each value. Bends are fitted last, and only as far as the straight costs leave an error.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from orchestrator.calibration.trial import Trial
from orchestrator.columns.percentiles import Floats
from orchestrator.steps.costs import fit as quantile_fit
from orchestrator.steps.costs import pairs
from orchestrator.store.twin import Model, Size
from orchestrator.twin.margin import straight_costs
from orchestrator.twin.replay import Times, replay
from workers.engine.scheduler import Costs

NOISE = 0.02  # a residual of 1 is an error of this share
_NOISE_S = 0.001  # or, for a short time, of this much
_GROUPS, _GROUPS_IN_TIME = 6, 16
_FEWEST_ROWS = 4
_STRAIGHT = 7  # the five straight costs, and the two of the way to the engine
_BUDGETS = [2**power for power in range(5, 18)]
_STIFFNESS = 0.25  # a change of slope costs this much beside an error of its size


@dataclass(frozen=True)
class Fitted:
    model: Model
    covariance: list[list[float]]  # as in `ModelError`
    misfit: float  # the share by which three in four decoding times are missed at most


def replayed(model: Model, trial: Trial, slower: float = 1) -> Times:
    if trial.max_streams:
        model = replace(model, max_streams=Size(trial.max_streams))
    return replay(trial.traffic, model.settings(), slower, gaps=trial.kind == "beside")


def fitted(trials: Sequence[Trial], start: Model) -> Fitted:
    """`start` has the limits that the trials showed. Its costs are a guess, unless they are all 0."""
    cells = _Cells(trials)
    whole = [t for t in trials if t.kind != "wide" and not t.failed and t.counted.any()]
    alone = [trial for trial in whole if trial.kind == "alone"]
    loaded = [trial for trial in whole if trial.kind != "alone"] or whole
    model = start if start.costs.step_ns else _guessed(start, trials)
    scales = _scales(model, trials)
    structure = _Problem(loaded, cells)
    # A prompt's cost and the number of steps that it takes can stand in for each other.
    starts = [replace(model, batch_tokens=Size(size)) for size in _budgets(model, trials)]
    starts = (
        [_Problem(alone, cells).solved(each, scales)[0] for each in starts] if alone else starts
    )
    ways = (replace(each, scheduling=way) for each in starts for way in ("mixed", "prefill_first"))
    model = structure.structured(min(ways, key=structure.loss), rough=True)
    problem = _Problem(whole, cells)
    model, jacobian = problem.solved(model, scales)
    model = structure.structured(model, rough=False)
    model = problem.solved(model, scales, bent=bool(cells) and problem.misfit(model) > 0.004)[0]

    spread = max(1, problem.misfit(model) / NOISE)
    # The 1 says that no cost is many times its scale, which bounds those that nothing shows.
    precision = jacobian.T @ jacobian / spread**2 + np.eye(_STRAIGHT)
    covariance = (np.linalg.inv(precision) * np.outer(scales, scales))[:5, :5]
    return Fitted(model, covariance.tolist(), problem.misfit(model))


class _Cells:
    """The steps that only decoded, as means over like numbers of streams and tokens of context."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self._cells = list[tuple[float, float, float, float]]()
        for trial, steps in ((each, each.steps) for each in trials):
            if steps is None or trial.kind == "beside":
                continue
            quiet = steps.is_whole & (steps.streams > 0)
            if (
                trial.kind == "wide"
            ):  # whose waiting requests are held, unless a first token is near
                for near in range(-3, 2):
                    quiet[(steps.first_step + near).clip(0, len(steps) - 1)] = False
            else:
                quiet &= steps.waiting == 0
            streams, context = steps.streams[quiet], steps.context[quiet].clip(1)
            took_s = steps.took_s[quiet] / trial.timings.tokens_a_chunk
            names = 100 * np.round(3 * np.log2(streams)) + np.round(np.log2(context))
            for own in (names == name for name in np.unique(names)):
                if own.sum() >= _FEWEST_ROWS:
                    mean_s = took_s[own].clip(max=2 * np.median(took_s[own])).mean()
                    weight = math.sqrt(min(1, own.sum() / 32))
                    self._cells.append((streams[own].mean(), context[own].mean(), mean_s, weight))

    def __bool__(self) -> bool:
        return bool(self._cells)

    def residuals(self, costs: Costs) -> list[float]:
        return [
            weight * math.log(max(1, costs.decoding_ns(streams, context)) / 1e9 / took_s) / NOISE
            for streams, context, took_s, weight in self._cells
        ]


class _Problem:
    def __init__(self, trials: Sequence[Trial], cells: _Cells) -> None:
        self._trials, self._cells = trials, cells
        self._measured = [list(_figures(trial, trial.times)) for trial in trials]

    def residuals(self, model: Model, kinds: Sequence[str] = ("first", "rest", "gap")) -> Floats:
        found = [np.array(self._cells.residuals(model.costs))]
        for trial, measured in zip(self._trials, self._measured, strict=True):
            predicted = _figures(trial, replayed(model, trial))
            for (kind, real_s, noise_s), (_, own_s, _) in zip(measured, predicted, strict=True):
                if kind in kinds:
                    found.append(
                        np.log((own_s + noise_s / NOISE) / (real_s + noise_s / NOISE)) / NOISE
                    )
        return np.concatenate(found)

    def loss(self, model: Model) -> float:
        return float(np.sum(np.sqrt(1 + self.residuals(model) ** 2) - 1))

    def misfit(self, model: Model) -> float:
        return NOISE * float(np.quantile(abs(self.residuals(model, ["rest"])), 0.75))

    def solved(self, model: Model, scales: Floats, *, bent: bool = False) -> tuple[Model, Floats]:
        """With the Jacobian of its residuals, by each cost over its scale."""
        knots = self._knots(model) if bent else []
        sizes = np.array([model.costs.step_ns + model.costs.prefill_ns * each for each in knots])
        sizes += model.costs.decode_ns * np.minimum(knots, model.max_streams.value) + scales[0] / 10
        scales = np.append(scales, sizes)

        def model_of(point: Floats) -> Model:
            step, decode, context, prefill, attention, entry, entry_token, *bends = map(
                float, (point - 1) * scales
            )
            costs = Costs(
                step, decode, context, prefill, attention, tuple(zip(knots, bends, strict=True))
            )
            return replace(model, costs=costs, entry_ms=entry / 1e6, entry_token_ns=entry_token)

        def residuals(point: Floats) -> Floats:
            bends_ns = (point[_STRAIGHT:] - 1) * sizes
            slopes = np.append(np.diff(bends_ns) / np.diff(knots), 0)
            turns = np.diff(slopes) * knots[1:] / sizes[1:] * _STIFFNESS / NOISE
            # Where nothing tells them apart, time goes to the engine, and to its straight costs.
            return np.concatenate([self.residuals(model_of(point)), turns, 0.5 * (point[5:] - 1)])

        # The 1 is added so that SciPy's relative step is also a step for a cost of 0.
        given = [*straight_costs(model.costs), 1e6 * model.entry_ms, model.entry_token_ns]
        start = 1 + np.maximum(np.append(given, 0 * sizes) / scales, 0.003)
        options = {
            "loss": "soft_l1",
            "diff_step": 0.01,
            "ftol": 0.005,
            "xtol": 1e-4,
            "max_nfev": 14,
        }
        found = least_squares(residuals, start, bounds=(1, np.inf), **options)
        return model_of(found.x), np.asarray(found.jac[:, :_STRAIGHT])

    def structured(self, model: Model, *, rough: bool) -> Model:
        """With the best of each choice, in turn."""
        least = max(_BUDGETS[0], model.max_streams.value)
        model = self._best(model, _each(late_steps=range(4)))
        if model.kv_tokens.reached:
            for shares in ((1, 1.06, 1.15, 1.3), (0.9, 0.95, 0.98, 1.02), (0.99, 1.01)):
                sizes = [Size(round(share * model.kv_tokens.value), True) for share in shares]
                model = self._best(model, _each(kv_tokens=sizes, admission=("prompt", "answer")))
        for shares in ((0.7, 1.4),) if rough else ((0.5, 2), (0.7, 0.85, 1.2, 1.45), (0.93, 1.07)):
            sizes = [Size(max(least, round(share * model.batch_tokens.value))) for share in shares]
            model = self._best(model, _each(batch_tokens=sizes))
        if rough:
            return model
        other = "mixed" if model.scheduling == "prefill_first" else "prefill_first"
        model = self._best(model, _each(scheduling=[other]))
        reached = not self._ties(model, replace(model, batch_tokens=Size(_BUDGETS[-1])))
        size = model.batch_tokens.value
        while (
            not reached
            and size > least
            and self._ties(model, replace(model, batch_tokens=Size(size // 2)))
        ):
            size //= 2
        return replace(model, batch_tokens=Size(size, reached))

    def _ties(self, model: Model, other: Model) -> bool:
        return self.loss(other) < 1.02 * self.loss(model) + 1

    def _best(self, model: Model, changes: Iterable[dict[str, Any]]) -> Model:
        """`model` stays unless another is clearly better."""
        best, least = model, 0.99 * self.loss(model) - 0.3
        for other in (replace(model, **each) for each in changes):
            if other != model and (loss := self.loss(other)) < least:
                best, least = other, loss
        return best

    def _knots(self, model: Model) -> list[int]:
        longest = max(int(trial.traffic.prompt.max()) for trial in self._trials)
        most = max(model.max_streams.value, min(model.batch_tokens.value, longest))
        return [1, 2, 3, *(2**power for power in range(2, 13) if 2**power <= most)]


def _budgets(model: Model, trials: Sequence[Trial]) -> list[int]:
    """Token budgets to start from, up to one that holds the longest prompt."""
    longest = max(int(trial.traffic.prompt.max(initial=0)) for trial in trials)
    most = max(2 * longest, 4 * model.max_streams.value, 128)
    return [size for size in _BUDGETS if min(model.max_streams.value, most / 2) <= size <= most]


def _each(**choices: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def _figures(trial: Trial, times: Times) -> Iterator[tuple[str, Floats, Floats]]:
    """Each kind of time that is compared, as the means of a few groups, and their noise."""
    counted, step_s = trial.counted, trial.timings.gap_s
    first_s, rest_s = (
        (times.first_s - times.sent_s)[counted],
        (times.last_s - times.first_s)[counted],
    )
    # A newcomer may just catch a step or just miss it, and a wave also queues in the frontend.
    late_s = (
        0 if trial.kind == "alone" else 0.5 * step_s + 2e-4 * len(first_s) * (trial.kind == "full")
    )
    kinds = {"first": (first_s, late_s), "rest": (rest_s, late_s)}
    if trial.kind == "beside":
        is_stream = trial.traffic.output[counted] > 2
        kinds = {"first": (first_s[~is_stream], late_s), "rest": (rest_s[is_stream], late_s)}
        kinds["gap"] = times.longest_gap_s[counted][is_stream], 0
    for kind, (values, noise_s) in kinds.items():
        orders = [(np.sort(values), _GROUPS)]
        if trial.kind == "mixed" and len(values) > 10 * _GROUPS_IN_TIME:
            orders.append((values, _GROUPS_IN_TIME))
        for ordered, groups in orders if len(values) else ():
            starts = np.unique(np.arange(groups) * len(values) // groups)
            counts = np.diff(starts, append=len(values))
            yield (
                kind,
                np.add.reduceat(ordered, starts) / counts,
                _NOISE_S + noise_s / np.sqrt(counts),
            )


def _guessed(model: Model, trials: Sequence[Trial]) -> Model:
    """By plain regressions, which leave out all waiting."""

    def joined(name: str, some: Sequence[Trial] = trials) -> Floats:
        return np.concatenate([getattr(each.timings, name) for each in some]).astype(np.float64)

    some = joined("output") > 1
    pace_s, streams = joined("pace_s")[some], joined("streams")[some]
    context = streams * (joined("prompt") + joined("output") / 2)[some]
    step_s, stream_s, context_s = quantile_fit([streams**0, streams, context], pace_s, 0.2)
    step_s = max(step_s, 0.3 * float(np.quantile(pace_s, 0.02)))
    alone = [each for each in trials if each.kind == "alone"]
    prompt, fresh, first_s, sent_s = (
        joined(name, alone or trials) for name in ("prompt", "fresh", "first_s", "sent_s")
    )
    columns = [fresh**0, fresh, pairs(prompt, fresh)]
    _, token_s, pair_s = quantile_fit(columns, first_s - sent_s, 0.3 if alone else 0.02)
    if not alone:  # where all requests queued, at most half of the time went to prompts
        most_s = min(trial.took_s / 2 / trial.timings.fresh.sum() for trial in trials)
        token_s, pair_s = float(np.clip(token_s, most_s / 4, most_s)), 0
    costs = Costs(1e9 * step_s, 1e9 * stream_s, 1e9 * context_s, 1e9 * token_s, 1e9 * pair_s)
    return replace(model, costs=costs)


def _scales(model: Model, trials: Sequence[Trial]) -> Floats:
    """For each straight cost, a value at which it would matter."""
    costs, streams = model.costs, model.max_streams.value
    longest = max(float(trial.traffic.prompt.max()) for trial in trials)
    context = max(
        float(t.timings.context_at(t.timings.last_s - 1e-6).max(initial=1)) for t in trials
    )
    step_ns = costs.decoding_ns(1, 0)
    widest_ns = costs.decoding_ns(streams, 0)
    token_ns = max(costs.prefill_ns + costs.attention_ns * longest / 2, step_ns / 10 / longest)
    straight = [step_ns, widest_ns / streams, widest_ns / context, token_ns, 2 * token_ns / longest]
    return np.array([*straight, step_ns + 5e6, token_ns / 5])
