"""What all probes share: the time that is left, what the server has taken so far, and backing off."""

import math

import numpy as np

from orchestrator.calibration.experiment import Experiment, Kind
from orchestrator.calibration.sender import ProbeSender, Prompt
from orchestrator.columns.percentiles import Ints
from orchestrator.console import counted, one_line
from orchestrator.errors import TargetError
from orchestrator.steps.costs import PrefillCost, fit, pairs
from orchestrator.twin.traffic import Traffic
from workers.model.record import FAILURES, TOO_BUSY

_MOST_FAILED_EXPERIMENTS = 4
_LAST_SHARE = 0.93  # of the budget. The rest is for the fit, and for writing the result.
_CHECK_SHARE = 0.18
_GRACE = 0.04  # of the budget, by which an experiment may outlast its phase
_LONGEST_REST_S = 10
_UNKNOWN_CONTEXT = 10**6


class ExperimentFailedError(Exception):
    """It ends the phase."""


class Prober:
    def __init__(self, sender: ProbeSender, budget_s: float, context: int | None) -> None:
        self.sender, self.budget_s = sender, budget_s
        # The probes stay within this.
        self.context = int(0.97 * context) - 8 if context else _UNKNOWN_CONTEXT
        self.refused_tokens: int | None = None  # the shortest request that was too long
        self.cap = sender.cap or 10**9
        self.experiments: list[Experiment] = []
        self.warnings: list[str] = []
        self.failed_experiments = self.rate_limited = 0
        self.template, self._per_planned = 0, 1.0  # its count of a prompt, from ours
        self.token_s = 0.0  # of a stream alone
        self._began_ns, self._until_s = sender.clock.now_ns(), 0.0
        self._first_s, self._prefill = 0.0, PrefillCost(0, 0, 0)

    @property
    def spent_s(self) -> float:
        return (self.sender.clock.now_ns() - self._began_ns) / 1e9

    @property
    def left_s(self) -> float:
        """Of this phase."""
        return max(0, self._until_s - self.spent_s)

    @property
    def is_open(self) -> bool:
        return self.failed_experiments < _MOST_FAILED_EXPERIMENTS and self.left_s > 0

    @property
    def longest(self) -> int:
        """The longest prompt that has been answered alone."""
        alone = (t.traffic.prompt[t.counted] for t in self.experiments if t.kind == "alone")
        return int(max((prompts.max(initial=0) for prompts in alone), default=0))

    def allow(self, share: float) -> None:
        self._until_s = min(share, _LAST_SHARE) * self.budget_s

    def make_up_for(self, idle_s: float) -> None:
        """After a pause in the load, so that a slow fit does not use up the time for its check."""
        short_s = self.spent_s - (_LAST_SHARE - _CHECK_SHARE) * self.budget_s
        self._began_ns += round(1e9 * min(idle_s, max(0, short_s)))

    def warm_up(self) -> None:
        """Until a request gets no quicker. That also shows how the server counts a prompt."""
        before_s, counts = math.inf, dict[int, int]()
        for tokens in (48, 16) * 4:
            experiment = self.sender.send(
                "Warm-up", "alone", Traffic.of(0, [tokens], 12), self.budget_s / 4
            )
            if not experiment.counted.any():
                error = next((r.error for r in reversed(self.sender.records) if r.error), None)
                told = f"failed: {one_line(error)}" if error else "got no streamed token in time"
                raise TargetError(f"the first probe {told}. Try the server with `tokenstorm run`.")
            counts[tokens] = int(experiment.traffic.prompt[0])
            self.token_s = max(experiment.token_s, 1e-4)
            self._first_s = float(experiment.times.first_s[0])
            if tokens == 16:
                if experiment.took_s > 0.85 * before_s or self.spent_s > self._until_s / 4:
                    break
                before_s = experiment.took_s
        self._per_planned = max(0.1, (counts[48] - counts[16]) / 32)
        self.template = max(0, round(counts[16] - 16 * self._per_planned))

    def planned(self, tokens: int) -> int:
        """Our count of a prompt of which the server counts so many."""
        return max(1, int((tokens - self.template) / self._per_planned))

    def send(
        self,
        name: str,
        kind: Kind,
        traffic: Traffic,
        *,
        begin_s: float = math.inf,
        prompts: list[Prompt] | None = None,
    ) -> Experiment:
        """The experiment is kept, unless it has `prompts` of its own."""
        given = prompts or [
            self.sender.new_prompt(self.planned(n)) for n in traffic.prompt.tolist()
        ]
        most_s = min(
            self.left_s + _GRACE * self.budget_s, _LAST_SHARE * self.budget_s - self.spent_s
        )
        experiment = self.sender.send(name, kind, traffic, most_s, begin_s=begin_s, prompts=given)
        if experiment.counted.any() and not prompts:
            self.experiments.append(experiment)
        if experiment.failed:
            self._back_off(experiment, traffic)
        elif not experiment.counted.all():
            self._await_idle()
        elif kind == "alone" and not prompts:
            self._learn(experiment, given[0])
        if experiment.failed or not experiment.counted.any():
            raise ExperimentFailedError
        return experiment

    def read_s(self, tokens: int) -> float:
        """About how long a prompt keeps the engine busy."""
        length = np.array(float(tokens))
        return max(1e-7 * tokens, float(self._prefill.of(length, length)))

    def first_token_s(self, tokens: int) -> float:
        return self._first_s + self.read_s(tokens)

    def prompt_for(self, seconds: float, most: int) -> int:
        """The longest prompt that is read in that time, within bounds."""
        lengths = (
            np.geomspace(least := self.template + 16, max(least, most), 60).astype(int).tolist()
        )
        return int(max((n for n in lengths if self.read_s(n) <= seconds), default=least))

    def _learn(self, experiment: Experiment, prompt: Prompt) -> None:
        if not isinstance(prompt, str) and (planned := prompt[0].tokens) >= 200:
            counted_here = (experiment.traffic.prompt.max() - self.template) / planned
            self._per_planned = max(counted_here, 0.9 * self._per_planned)
        alone = [each for each in self.experiments if each.kind == "alone" and each.counted.all()]
        tokens = np.array([each.traffic.prompt.mean() for each in alone])
        first_s = np.array([np.median(each.times.ms["ttft_ms"]) / 1000 for each in alone])
        self._first_s, *costs_s = fit([tokens**0, tokens, pairs(tokens, tokens)], first_s, 0.5)
        self._prefill = PrefillCost(0, *costs_s)

    def _back_off(self, experiment: Experiment, planned: Traffic) -> None:
        """Later experiments ask for less than what failed."""
        failure = next(r for r in reversed(self.sender.records) if r.status in FAILURES)
        if experiment.kind == "alone" and failure.http_status not in TOO_BUSY and self.longest:
            self.refused_tokens = int((planned.prompt + planned.output).min())
            self.context = self.longest + 10
        else:
            self.failed_experiments += 1
            self.rate_limited += failure.http_status == 429
            if experiment.kind == "wide":
                self.cap = self.sender.cap = max(1, len(planned) // 2)
            how = (
                f"HTTP {failure.http_status}" if failure.status == "http_error" else failure.status
            )
            self.warnings.append(
                f'The probe "{experiment.name}" had {counted(experiment.failed, "failure")} ({how}: '
                f"{one_line(failure.error or '', 150)}), so it went no further. The twin never fails a "
                "request, so it says nothing of that."
            )
        rest_s = min(max(1, self.sender.retry_after_s), _LONGEST_REST_S, _GRACE * self.budget_s)
        self.sender.clock.sleep_until(self.sender.clock.now_ns() + int(rest_s * 1e9))

    def _await_idle(self) -> None:
        """The server may go on with the requests that we hung up on."""
        until_s = min(self.spent_s + 2 * _GRACE * self.budget_s, _LAST_SHARE * self.budget_s)
        while (left_s := until_s - self.spent_s) > 0:
            experiment = self.sender.send("Is it idle?", "alone", Traffic.of(0, [16], 8), left_s)
            if experiment.failed or experiment.took_s < 1.5 * (
                self.first_token_s(64) + 8 * self.token_s
            ):
                return


def lengths_around(
    prober: Prober, prompt: float, output: float, requests: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """Of prompts and answers, which vary as real ones do."""
    spread = np.exp(rng.normal(-0.18, 0.6, (2, requests)).clip(max=1))
    outputs = (output * spread[1]).clip(2, prober.context // 2).astype(np.int64)
    most = np.minimum(prober.longest, prober.context - outputs)
    return (prompt * spread[0]).clip(prober.template + 8, most).astype(np.int64), outputs
