"""How long each step should have taken, by the costs that are fitted to some of them."""

from dataclasses import dataclass, replace

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints, Mask
from orchestrator.steps.costs import Rounds, decode_cost
from orchestrator.steps.table import Steps
from orchestrator.steps.timings import Timings


@dataclass(frozen=True)
class Surroundings:
    """What the table does not hold."""

    group: Ints  # of each request
    is_sharp: bool  # the table has one engine's steps at a time, with all the prompts that it read
    is_sure: bool  # and hardly any request can have been put with the wrong replica
    alone_s: Floats  # the time to its first token that the quickest requests suggest for each
    hidden_replicas: bool  # several stand behind one address
    firsts_s: Floats  # the times of all first tokens, in order
    shift_s: Floats  # by which each request was moved
    ideal: Floats | None  # the tokens that each could have had cached, if its hits are not told
    unserved_s: tuple[Floats, Floats]  # when requests that never got a token were open
    unserved_tokens: float  # the longest prompt among them
    unstreamed_s: tuple[Floats, Floats]  # the same, of those that were answered whole
    span_s: tuple[float, float]  # outside it, some requests are not known

    @property
    def from_the_start(self) -> bool:
        return self.span_s[0] == -np.inf


class Expected:
    """The costs of the usable steps, and what they let one expect of every step."""

    def __init__(self, timings: Timings, steps: Steps, usable: Mask, around: Surroundings) -> None:
        ideal = around.ideal
        self._steps, self.decode = steps, decode_cost(steps, usable)
        self.decode_s = self.decode.of(steps)
        extra_s = (steps.took_s - self.decode_s).clip(0)
        # A short prompt hardly shows in a step, but its first token does.
        self._gives_first = np.bincount(steps.first_step, minlength=len(steps)) > 0
        reads = self.reads(extra_s)
        self.rounds = Rounds(timings, steps, usable)
        if ideal is not None:
            timings = replace(timings, cached=self._hits(timings, extra_s * reads, ideal))
            self.rounds = Rounds(timings, steps, usable)
        self.cached, self.prefill = timings.cached, self.rounds.cost(extra_s * reads)
        self.reading = self.rounds.cost(np.where(self._gives_first, extra_s, steps.took_s) * reads)

        pauses, prompt_s = steps.pauses, self.prefill.of(timings.prompt, timings.fresh)
        self.prompts_s = self.rounds.of_requests(prompt_s)
        resumed = steps.until_s.searchsorted(pauses.until_s - 0.4 * timings.gap_s)
        again_s = self.prefill.of(pauses.context, pauses.context)
        np.add.at(self.prompts_s, steps.round[resumed.clip(max=len(steps) - 1)], again_s)
        # A round's last step may begin on the prompts of the next, if those have come.
        came_s = np.full(self.rounds.count + 1, np.inf)
        np.minimum.at(came_s, self.rounds.of_request, timings.sent_s)
        begins_next = self._gives_first & (came_s[steps.round + 1] < steps.until_s)
        self.next_s = np.append(self.prompts_s, 0)[steps.round + 1] * begins_next
        if ideal is not None:  # any prompt may have missed the cache
            self.next_s += self.rounds.of_requests(self.prefill.token_s * timings.cached)[
                steps.round
            ]
        # Where prefill holds up no stream, it still takes its time on an idle engine.
        alone_s = np.zeros(self.rounds.count)
        np.maximum.at(alone_s, self.rounds.of_request, around.alone_s)
        self.prompts_s = np.maximum(self.prompts_s, alone_s * self.rounds.from_idle)
        idle_s = (extra_s - self.prompts_s[steps.round])[(steps.streams == 0) & usable]
        self.entry_s = max(0, float(np.median(idle_s))) if len(idle_s) > 2 else 0
        due_s = self.prompts_s + self.entry_s * self.rounds.from_idle
        shares = due_s / self.rounds.of_steps(extra_s * reads).clip(1e-9)
        self.expected_s = self.decode_s + extra_s * reads * np.minimum(1, shares)[steps.round]

    def reads(self, extra_s: Floats) -> Mask:
        shows = (extra_s > self.decode.noise * self.decode_s) & ~self._steps.is_full
        return np.asarray((self._steps.waiting > 0) & (shows | self._gives_first))

    def allotted(self, extra_s: Floats, spare: float) -> Floats:
        """As much of each step's extra time as the prompts of its round explain."""
        spent_s = self.rounds.of_steps(extra_s).clip(1e-9)
        explained_s = spare * self.prompts_s + self.rounds.of_steps(self.next_s)
        explained_s += self.entry_s * self.rounds.from_idle
        return np.asarray(extra_s * np.minimum(1, explained_s / spent_s)[self._steps.round])

    def _hits(self, timings: Timings, extra_s: Floats, ideal: Floats) -> Floats:
        """A request missed the cache if reading it took nearer to the time of its whole prompt."""
        fresh_s = self.rounds.fit(extra_s, timings.fresh, ideal).max()
        spent_s = self.rounds.of_steps(extra_s)
        halfway_s = fresh_s * self.rounds.of_requests(timings.fresh + 0.6 * ideal)
        missed = (spent_s > halfway_s)[self.rounds.of_request] & (ideal > 0.5 * timings.fresh)
        # Noise makes a few look so in any run.
        if not fresh_s or ideal[missed].sum() < 0.3 * ideal.sum():
            return ideal
        return np.where(missed, 0, ideal)
