"""Fits a twin: its experiments are played again on engines, until those take as long as the server did.

Two kinds of residual go into one robust least-squares fit. Some are read straight from the token
times (direct.py). The others come from replays:
each experiment's waits for a first token and lengths of answers, in order of size, so that it does not
matter which of two requests the server happened to take first.

What is no number (the way of scheduling) or acts in jumps (the token budget) is chosen by trying
each value. Bends are fitted last, and only as far as the straight costs leave an error.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.optimize import least_squares

from orchestrator.calibration.ceilings import most_kv_tokens, peak_of
from orchestrator.calibration.direct import Direct
from orchestrator.calibration.experiment import Experiment
from orchestrator.calibration.joining import joining_of
from orchestrator.columns.percentiles import Floats
from orchestrator.steps.costs import fit as quantile_fit
from orchestrator.steps.costs import pairs
from orchestrator.store.twin import Bound, Model
from orchestrator.twin.margin import straight_costs
from orchestrator.twin.replay import Times, replay
from workers.engine.scheduler import Costs

NOISE = 0.02  # a residual of 1 is an error of this share
_NOISE_S = 0.001  # or, for a short time, of this much
_GROUPS, _GROUPS_IN_TIME = 6, 16
_STRAIGHT = 8  # the five chief costs, the two of the way to the engine, and that of a chunk
_BUDGETS = [2**power for power in range(5, 18)]
_BUDGET_SHARES = (0.5, 2), (0.7, 0.85, 1.2, 1.45), (0.93, 1.07)
_KV_SHARES = (1, 1.06, 1.15, 1.3), (0.9, 0.95, 0.98, 1.02), (0.99, 1.01)
_FAR = 1 << 24  # tokens
_STIFFNESS = 0.25  # a change of slope costs this much beside an error of its size


@dataclass(frozen=True)
class Fitted:
    model: Model
    covariance: list[list[float]]  # as in `ModelError`
    misfit: float  # the share by which three in four decoding times are missed at most


def replayed(model: Model, experiment: Experiment, slower: float = 1) -> Times:
    if experiment.max_streams:
        model = replace(model, max_streams=Bound(experiment.max_streams))
    return replay(experiment.traffic, model.settings(), slower, gaps=experiment.kind == "beside")


def fitted(experiments: Sequence[Experiment], start: Model) -> Fitted:
    """`start` has the limits that the experiments showed. Its costs are a guess, unless they are all 0."""
    direct = Direct(experiments)
    whole = [t for t in experiments if t.kind != "wide" and not t.failed and t.counted.any()]
    alone = [experiment for experiment in whole if experiment.kind == "alone"]
    loaded = [experiment for experiment in whole if experiment.kind != "alone"] or whole
    model = start if start.costs.step_ns else _guessed(start, experiments)
    scales = _scales(model, experiments)
    problem, structure = _Problem(whole, direct), _Problem(loaded, direct)
    schedulings, late = problem.joining.schedulings, problem.joining.most_late_steps
    model = replace(model, late_steps=min(model.late_steps, late))
    if alone:
        # A prompt's cost and the number of steps that it takes can stand in for each other.
        sized = (replace(model, batch_tokens=Bound(size)) for size in _budgets(model, experiments))
        starts = [_Problem(alone, direct).solved(each, scales)[0] for each in sized]
        ways = (replace(each, scheduling=way) for each in starts for way in schedulings)
        model = structure.with_limits(min(ways, key=structure.loss))
        model, jacobian = problem.solved(structure.with_budget(model, [(0.7, 1.4)]), scales)
        model = structure.settled(model)
    else:
        # Runs hardly show the token budget: a wrong one makes up for other errors. It stays the usual.
        if direct.has_prompts:  # these residuals are smooth, so they lead to the right region
            model, _ = _Problem([], direct).solved(model, scales)
        ways = (replace(model, scheduling=way) for way in schedulings)
        mixed, *others = (problem.solved(each, scales)[0] for each in ways)
        model = problem.best_of(mixed, others)
        model, jacobian = problem.solved(structure.with_limits(model), scales)
    bent = direct.has_steps and problem.misfit(model) > 0.004
    model, _ = problem.solved(model, scales, bent=bent)

    spread = max(1, problem.misfit(model) / NOISE)
    # The 1 says that no cost is many times its scale, which bounds those that nothing shows.
    precision = jacobian.T @ jacobian / spread**2 + np.eye(_STRAIGHT)
    covariance = (np.linalg.inv(precision) * np.outer(scales, scales))[:5, :5]
    return Fitted(_continued(model), covariance.tolist(), problem.misfit(model))


def _continued(model: Model) -> Model:
    """A cost that was still rising at the token budget goes on rising under a larger one."""
    if len(bends := model.costs.bends) < 2 or not model.batch_tokens.reached:
        return model
    (low, low_ns), (high, high_ns) = bends[-2:]
    since = max(high + 1, model.batch_tokens.value)
    slope_ns = max(0, high_ns - low_ns) / (high - low)
    more = (since, high_ns), (since + _FAR, high_ns + slope_ns * _FAR)
    return replace(model, costs=replace(model.costs, bends=bends + more))


class _Problem:
    def __init__(self, experiments: Sequence[Experiment], direct: Direct) -> None:
        self._experiments, self._direct = experiments, direct
        self.joining = joining_of(experiments)
        # Otherwise there are only runs.
        self._is_probed = any(experiment.kind != "mixed" for experiment in experiments)
        self._measured = [
            list(_figures(experiment, experiment.times)) for experiment in experiments
        ]

    def residuals(self, model: Model, kinds: Sequence[str] = ("first", "rest", "gap")) -> Floats:
        found = [self._direct.errors(model.costs) / NOISE]
        for experiment, measured in zip(self._experiments, self._measured, strict=True):
            predicted = _figures(experiment, replayed(model, experiment))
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
        scales, priors = np.append(scales, sizes), np.full(4 + len(knots), 0.5)
        # Only prompts of many lengths, each alone, show the way in, or a cost that grows with the square.
        has_alone = any(experiment.kind == "alone" for experiment in self._experiments)
        priors[:4] = (0, 0.5, 0.5, 0.5) if has_alone else 5

        def model_of(point: Floats) -> Model:
            each_ns = ((point - 1) * scales).tolist()
            step, decode, context, prefill, attention, entry, entry_token, chunk = each_ns[
                :_STRAIGHT
            ]
            bends = tuple(zip(knots, each_ns[_STRAIGHT:], strict=True))
            costs = Costs(step, decode, context, prefill, attention, chunk, bends)
            return replace(model, costs=costs, entry_ms=entry / 1e6, entry_token_ns=entry_token)

        def residuals(point: Floats) -> Floats:
            bends_ns = (point[_STRAIGHT:] - 1) * sizes
            slopes = np.append(np.diff(bends_ns) / np.diff(knots), 0)
            turns = np.diff(slopes) * knots[1:] / sizes[1:] * _STIFFNESS / NOISE
            # Where nothing tells them apart, time goes to the engine, and to its straight costs.
            return np.concatenate(
                [self.residuals(model_of(point)), turns, priors * (point[4:] - 1)]
            )

        # The 1 is added so that SciPy's relative step is also a step for a cost of 0.
        given = [*straight_costs(model.costs), 1e6 * model.entry_ms, model.entry_token_ns]
        given.append(model.costs.chunk_ns)
        start = 1 + np.maximum(np.append(given, 0 * sizes) / scales, 0.003)
        options = {
            "loss": "soft_l1",
            # In a long replay a tiny change reorders requests, and that noise would pass for a slope.
            "diff_step": 0.01 if self._is_probed else 0.05,
            "ftol": 0.005,
            "xtol": 1e-4,
            "max_nfev": 14,
        }
        found = least_squares(residuals, start, bounds=(1, np.inf), **options)
        return model_of(found.x), np.asarray(found.jac[:, :_STRAIGHT])

    def with_limits(self, model: Model) -> Model:
        """With the best of each choice, in turn."""
        model = self._best(model, _each(late_steps=range(self.joining.most_late_steps + 1)))
        if not model.kv_tokens.reached:
            return model
        preempts = any(peak_of(experiment).preempted for experiment in self._experiments)
        admissions = ["prompt", *["answer"] * (not preempts)]
        most = {way: most_kv_tokens(self._experiments, model, way) for way in admissions}
        for shares in _KV_SHARES:
            sizes = [round(share * model.kv_tokens.value) for share in shares]
            changes = (
                {"kv_tokens": Bound(min(size, most[way]), True), "admission": way}
                for size, way in product(sizes, admissions)
            )
            model = self._best(model, changes)
        return model

    def with_budget(self, model: Model, rounds: Iterable[Sequence[float]]) -> Model:
        for shares in rounds:
            sizes = (
                max(_least_budget(model), round(each * model.batch_tokens.value)) for each in shares
            )
            model = self._best(model, _each(batch_tokens=map(Bound, sizes)))
        return model

    def settled(self, model: Model) -> Model:
        """Every choice again, now that the costs are known. A budget that never binds is a lower bound."""
        model = self.with_budget(self.with_limits(model), _BUDGET_SHARES)
        model = self._best(model, _each(scheduling=self.joining.schedulings))
        size = model.batch_tokens.value
        if not self._ties(model, _BUDGETS[-1]):
            return replace(model, batch_tokens=Bound(size, reached=True))
        while size // 2 >= _least_budget(model) and self._ties(model, size // 2):
            size //= 2
        return replace(model, batch_tokens=Bound(size))

    def _ties(self, model: Model, budget: int) -> bool:
        return self.loss(replace(model, batch_tokens=Bound(budget))) < 1.02 * self.loss(model) + 1

    def _best(self, model: Model, changes: Iterable[dict[str, Any]]) -> Model:
        return self.best_of(model, (replace(model, **each) for each in changes))

    def best_of(self, model: Model, others: Iterable[Model]) -> Model:
        """`model` stays unless another is clearly better."""
        best, least = model, (0.99 if self._is_probed else 0.9) * self.loss(model) - 0.3
        for other in others:
            if other != model and (loss := self.loss(other)) < least:
                best, least = other, loss
        return best

    def _knots(self, model: Model) -> list[int]:
        longest = max(int(experiment.traffic.prompt.max()) for experiment in self._experiments)
        most = max(model.max_streams.value, min(model.batch_tokens.value, longest))
        return [1, 2, 3, *(2**power for power in range(2, 13) if 2**power <= most)]


def _least_budget(model: Model) -> int:
    return max(_BUDGETS[0], model.max_streams.value)


def _budgets(model: Model, experiments: Sequence[Experiment]) -> list[int]:
    """Token budgets to start from, up to one that holds the longest prompt."""
    longest = max(int(experiment.traffic.prompt.max(initial=0)) for experiment in experiments)
    most = max(2 * longest, 4 * model.max_streams.value, 128)
    return [size for size in _BUDGETS if min(model.max_streams.value, most / 2) <= size <= most]


def _each(**choices: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))


def _figures(experiment: Experiment, times: Times) -> Iterator[tuple[str, Floats, Floats]]:
    """Each kind of time that is compared, as the means of a few groups, and their noise."""
    counted, step_s = experiment.counted, experiment.timings.gap_s
    first_s = (times.first_s - times.sent_s)[counted]
    rest_s = (times.last_s - times.first_s)[counted]
    # A newcomer may just catch a step or just miss it, and a wave also queues in the frontend.
    late_s = (
        0
        if experiment.kind == "alone"
        else 0.5 * step_s + 2e-4 * len(first_s) * (experiment.kind == "full")
    )
    kinds = {"first": (first_s, late_s), "rest": (rest_s, late_s)}
    if experiment.kind == "beside":
        is_stream = experiment.traffic.output[counted] > 2
        kinds = {"first": (first_s[~is_stream], late_s), "rest": (rest_s[is_stream], late_s)}
        kinds["gap"] = times.longest_gap_s[counted][is_stream], 0
    for kind, (values, noise_s) in kinds.items():
        orders = [(np.sort(values), _GROUPS)]
        if experiment.kind == "mixed" and len(values) > 10 * _GROUPS_IN_TIME:
            orders.append((values, _GROUPS_IN_TIME))
        for ordered, groups in orders if len(values) else ():
            starts = np.unique(np.arange(groups) * len(values) // groups)
            counts = np.diff(starts, append=len(values))
            yield (
                kind,
                np.add.reduceat(ordered, starts) / counts,
                _NOISE_S + noise_s / np.sqrt(counts),
            )


def _guessed(model: Model, experiments: Sequence[Experiment]) -> Model:
    """By plain regressions, which leave out all waiting."""

    def joined(name: str, some: Sequence[Experiment] = experiments) -> Floats:
        return np.array(np.concatenate([getattr(each.timings, name) for each in some]), np.float64)

    some = joined("output") > 1
    pace_s, streams = joined("pace_s")[some], joined("streams")[some]
    context = streams * (joined("prompt") + joined("output") / 2)[some]
    step_s, stream_s, context_s = quantile_fit([streams**0, streams, context], pace_s, 0.2)
    step_s = max(step_s, 0.3 * float(np.quantile(pace_s, 0.02)))
    alone = [each for each in experiments if each.kind == "alone"]
    prompt, fresh, first_s, sent_s = (
        joined(name, alone or experiments) for name in ("prompt", "fresh", "first_s", "sent_s")
    )
    columns = [fresh**0, fresh, pairs(prompt, fresh)]
    _, token_s, pair_s = quantile_fit(columns, first_s - sent_s, 0.3 if alone else 0.02)
    if not alone:  # where all requests queued, at most half of the time went to prompts
        most_s = min(
            experiment.took_s / 2 / experiment.timings.fresh.sum() for experiment in experiments
        )
        token_s, pair_s = float(np.clip(token_s, most_s / 4, most_s)), 0
    costs = Costs(1e9 * step_s, 1e9 * stream_s, 1e9 * context_s, 1e9 * token_s, 1e9 * pair_s)
    return replace(model, costs=costs)


def _scales(model: Model, experiments: Sequence[Experiment]) -> Floats:
    """For each straight cost, a value at which it would matter."""
    costs, streams = model.costs, model.max_streams.value
    longest = max(float(experiment.traffic.prompt.max()) for experiment in experiments)
    context = max(
        float(t.timings.context_at(t.timings.last_s - 1e-6).max(initial=1)) for t in experiments
    )
    step_ns = costs.decoding_ns(1, 0)
    widest_ns = costs.decoding_ns(streams, 0)
    token_ns = max(costs.prefill_ns + costs.attention_ns * longest / 2, step_ns / 10 / longest)
    straight = [step_ns, widest_ns / streams, widest_ns / context, token_ns, 2 * token_ns / longest]
    return np.array([*straight, step_ns + 5e6, token_ns / 5, step_ns + 16 * token_ns])
