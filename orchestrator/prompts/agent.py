"""`dataset.kind=agent`: generated sessions of an agent that calls tools and starts sub-agents.

Every agent opens with a system prompt that all of its kind share. Each step adds a tool's result to
the history and the server's answer, after a pause for the tool. An agent whose context is full
starts again from a summary. Sub-agents start together after one step, and the next waits for them.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.prompts.draws import BLOCK, any_numbers, by_position, lengths, mean_length
from orchestrator.prompts.generated import MESSAGE_TOKENS, OWN, TEMPLATE_TOKENS, Generated, family
from orchestrator.scenario.schema import Source
from workers.dialects import Dialect
from workers.model.corpus import Passage
from workers.model.session import Role, Step

_AGENTS = 64  # the most in one session
_PAUSE_SPREAD = 1.13  # the lognormal's sigma, for a standard deviation of 1.6 times the mean
_SUBAGENT_PREFIX, _SUMMARY = 0.58, 0.15  # shares of the main agent's prefix, and of a full context


class Agents(Generated):
    has_pauses = True

    def __init__(
        self, source: Source, seed: int, name: str, dialect: Dialect, context: int | None
    ) -> None:
        super().__init__(source, seed, name, dialect)
        keys = source.agent
        self.longest = min(keys.max_context, context or keys.max_context)
        self.room = self.longest - TEMPLATE_TOKENS - source.prefix_tokens
        if self.room < 2 * (mean_length(source.input_tokens) + (self.mean_output_tokens or 0)):
            raise InputError(
                f"a context of {self.longest:,} tokens is too short for these agents. Try "
                f"dataset.prefix_tokens={self.longest // 8} dataset.input_tokens={self.longest // 32 + 1} "
                f"dataset.output_tokens={self.longest // 128 + 1}."
            )
        self._count = lengths(source.turns or keys.steps, seed, f"steps/{name}")
        self._helpers = by_position(
            seed,
            f"subagents/{name}",
            lambda rng: rng.poisson(keys.subagents, BLOCK).clip(0, _AGENTS - 1),
        )
        self._fork = by_position(seed, f"fork/{name}", any_numbers)
        self._pause_us: Callable[[int], int] = by_position(
            seed,
            f"pause/{name}",
            lambda rng: (
                keys.tool_time * 1e6 * rng.lognormal(-(_PAUSE_SPREAD**2) / 2, _PAUSE_SPREAD, BLOCK)
            ),
        )
        self.mean_steps = float(self.step_counts(np.arange(BLOCK)).mean())

    def step_counts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.array([sum(self._counts(position)) for position in positions.tolist()], np.int64)

    def _counts(self, position: int) -> list[int]:
        """The main agent's steps, and each sub-agent's."""
        main, first = self._count(position * 4), position * 4 + 1
        return [
            main,
            *(
                self._count(first + n % 3 + n // 3 * 4)
                for n in range(self._helpers(position) * (main > 1))
            ),
        ]

    def session(self, position: int, salt: str | None) -> list[Step]:
        main, *helpers = self._counts(position)
        fork = 1 + self._fork(position) % (main - 1) if helpers else main
        steps, own = list[Step](), family(OWN, position)
        prefix = self._prefix(position, self._source.prefix_tokens)
        known = position >= self._source.prefixes
        parent = _Agent(self, steps, own, position, prefix, known)
        after: tuple[int, ...] = ()
        for _ in range(fork):
            after = (parent.add(after),)
        small = Passage(family("subagent"), 0, round(_SUBAGENT_PREFIX * prefix.tokens))
        children = [
            _Agent(self, steps, own, position, small, known or n > 0) for n in range(len(helpers))
        ]
        ends = [after] * len(helpers)
        for turn in range(max(helpers, default=0)):  # interleaved, since they run in parallel
            for n in [n for n, count in enumerate(helpers) if turn < count]:
                ends[n] = (children[n].add(ends[n]),)
        after += tuple(end for (end,) in ends)
        for _ in range(main - fork):
            after = (parent.add(after),)
        return steps

    def drawn(self, own: int, position: int, place: int, used: int | None) -> tuple[Step, int]:
        """Draw a step, and count the tokens that it adds. `used` is None for an agent's first."""
        serial, half = position * 61 + place, self.room // 2 - 2 * MESSAGE_TOKENS
        step = self._step(own, serial, min(self._input(serial), half))
        step.output_tokens = min(step.output_tokens or 1, half // 2)
        step.pause_s = self._pause_us(serial) / 1e6 if used is not None else 0
        return step, (step.input_tokens or 0) + step.output_tokens + 2 * MESSAGE_TOKENS


class _Agent:
    def __init__(
        self,
        maker: Agents,
        steps: list[Step],
        own: int,
        position: int,
        prefix: Passage,
        known: bool,
    ) -> None:
        self._maker, self._steps, self._own, self._position = maker, steps, own, position
        self._prefix, self._known = prefix, known
        self._last: int | None = None
        self._used: int | None = None  # tokens of context, not counting the prefix

    def add(self, after: tuple[int, ...]) -> int:
        """Append this agent's next step, and return its position."""
        place, room = len(self._steps), self._maker.room
        step, adds = self._maker.drawn(self._own, self._position, place, self._used)
        step.after = after
        if self._used is not None and self._used + adds <= room:
            step.continues, self._used = self._last, self._used + adds
        else:
            summary = 0 if self._used is None else round(_SUMMARY * self._used)
            step.parts.insert(0, Passage(self._own + 1, place, summary))
            if self._prefix.tokens:
                step.parts[:0] = Role("system"), self._prefix, Role("user")
            step.input_tokens = self._prefix.tokens + summary + (step.input_tokens or 0)
            step.shared = self._known * self._prefix.tokens / step.input_tokens
            self._used, self._known = summary + adds, True
        self._steps.append(step)
        self._last = place
        return place
