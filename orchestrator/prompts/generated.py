"""The `random` and `sonnet` datasets: each session is computed from its position."""

from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from orchestrator.prompts.draws import any_numbers, by_position, lengths, mean_length
from orchestrator.scenario.schema import Source
from workers.dialects import Dialect
from workers.model.corpus import Passage
from workers.model.session import Part, Role, Step, chained

DEFAULT_OUTPUT_TOKENS = 128
_QUERY_TOKENS = 32
TEMPLATE_TOKENS, MESSAGE_TOKENS = 48, 8  # what a chat template adds: once, and for each message
# A family is a namespace of passages: here, each request's own text and the shared prefixes.
OWN, PREFIX = range(2)


def family(*names: object) -> int:
    return int.from_bytes(blake2b(repr(names).encode(), digest_size=7).digest())


class Generated:
    rows = None  # it never runs out
    timestamps_s = originals = None
    has_lengths, has_pauses, rows_without_length = True, False, 0

    def __init__(self, source: Source, seed: int, name: str, dialect: Dialect) -> None:
        output_tokens = source.output_tokens or DEFAULT_OUTPUT_TOKENS
        self.mean_steps = float(source.turns or 1)
        self.mean_output_tokens: float | None = mean_length(output_tokens)
        self.longest = round(
            self.mean_steps * (mean_length(source.input_tokens) + mean_length(output_tokens))
        )
        self._source, self._steps, self._dialect = source, source.turns or 1, dialect
        self._input = lengths(source.input_tokens, seed, f"input/{name}")
        self._output = lengths(output_tokens, seed, f"output/{name}")
        self._rotation = by_position(seed, f"prefix/{name}", any_numbers)
        if dialect.uploads and not source.output_tokens:
            self.has_lengths, self.mean_output_tokens = False, None

    def step_counts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.full(len(positions), self._steps)

    def session(self, position: int, salt: str | None) -> list[Step]:
        serials = range(position * self._steps, (position + 1) * self._steps)
        if self._dialect.uploads:  # its sound is attached later
            return [Step([], None, self._output(n) if self.has_lengths else None) for n in serials]
        if "documents" in self._dialect.takes:
            return list(map(self._ranking, serials))
        if "batches" in self._dialect.takes and self._source.batch > 1:
            return list(map(self._batch, serials))
        steps = [self._step(OWN, serial, self._input(serial)) for serial in serials]
        tokens = steps[0].input_tokens or 0
        if shared := min(self._source.prefix_tokens, tokens):
            steps[0].parts = [
                self._prefix(position, shared),
                Passage(OWN, serials[0], tokens - shared),
            ]
            steps[0].shared = shared / tokens * (position >= self._source.prefixes)
        return chained(steps)

    def _step(self, own: int, serial: int, tokens: int) -> Step:
        return Step([Passage(own, serial, tokens)], tokens, self._output(serial))

    def _prefix(self, position: int, tokens: int) -> Passage:
        """Each prefix is used equally often, but in no order that URLs or clients follow."""
        group, member = divmod(position, self._source.prefixes)
        return Passage(PREFIX, (member + self._rotation(group)) % self._source.prefixes, tokens)

    def _batch(self, serial: int) -> Step:
        count, parts = self._source.batch, list[Part]()
        for each in range(serial * count, (serial + 1) * count):
            parts += Role("user"), Passage(OWN, each, self._input(each))
        return Step(parts[1:], sum(part.tokens for part in parts if isinstance(part, Passage)))

    def _ranking(self, serial: int) -> Step:
        count = self._source.documents
        parts = list[Part]([Passage(OWN, serial, self._source.prefix_tokens or _QUERY_TOKENS)])
        for each in range(serial * count, (serial + 1) * count):
            parts += Role("user"), Passage(family("documents"), each, self._input(each))
        return Step(parts, sum(part.tokens for part in parts if isinstance(part, Passage)))
