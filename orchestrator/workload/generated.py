"""The `random` and `sonnet` datasets: every conversation follows from its position."""

import numpy as np
from numpy.typing import NDArray

from orchestrator.scenario.schema import Source
from orchestrator.workload.draws import BLOCK, by_position, lengths, mean_length
from orchestrator.workload.forms import OWN, PREFIX
from workers.corpus import Passage
from workers.orders import Turn

DEFAULT_OUTPUT_TOKENS = 128


class Generated:
    rows = None  # it never runs out
    timestamps_s = None

    def __init__(self, source: Source, seed: int, name: str) -> None:
        output_tokens = source.output_tokens or DEFAULT_OUTPUT_TOKENS
        self.mean_turns = float(source.turns or 1)
        self.mean_output_tokens: float | None = mean_length(output_tokens)
        self._source, self._turns = source, source.turns or 1
        self._input = lengths(source.input_tokens, seed, f"input/{name}")
        self._output = lengths(output_tokens, seed, f"output/{name}")
        self._rotation = by_position(
            seed, f"prefix/{name}", lambda rng: rng.integers(2**31, size=BLOCK)
        )

    def turn_counts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.full(len(positions), self._turns)

    def conversation(self, position: int, salt: str | None) -> list[Turn]:
        turns: list[Turn] = []
        for serial in range(position * self._turns, (position + 1) * self._turns):
            tokens = self._input(serial)
            shared = 0 if turns else min(self._source.prefix_tokens, tokens)
            passages = [Passage(OWN, serial, tokens - shared)]
            if shared:
                # Each prefix is used equally often, but in no order that URLs or clients follow.
                group, member = divmod(position, self._source.prefixes)
                which = (member + self._rotation(group)) % self._source.prefixes
                passages.insert(0, Passage(PREFIX, which, shared))
            turns.append(Turn(passages, input_tokens=tokens, output_tokens=self._output(serial)))
        return turns
