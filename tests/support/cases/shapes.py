"""Engines whose steps cost what no twin's can. Each shape has one size, which is about 1."""

import math
from typing import NamedTuple

from workers.engine.scheduler import Engine


class Step(NamedTuple):
    """Its straight costs, in ps, and what it holds."""

    fixed: float
    streams: float
    context: float
    prompts: float
    batch: int
    tokens: int
    new_prompts: int


def _graphs(step, size, engine):
    """Tokens are padded to a captured size, and past the largest there is no graph."""
    padded = 2 ** math.ceil(math.log2(max(1, step.batch)))
    eager = 0.5 * step.fixed * (step.tokens > 384 * size)
    return sum(step[:4]) + step.streams * (padded / max(1, step.batch) - 1) + eager


def _roofline(step, size, engine):
    """Memory or arithmetic decides, whichever takes longer."""
    return max(step.fixed + step.context + step.streams / 2, size * (step.streams + step.prompts))


def _window(step, size, engine):
    """Five layers in six attend only to the latest tokens."""
    held = [engine._decode_steps - job.origin for *_, job in engine._endings] * bool(step.batch)
    seen = sum(min(each, 400 * size) for each in held) / max(1, sum(held))
    return sum(step[:4]) + step.context * ((1 + 5 * seen) / 3 - 1)


def _experts(step, size, engine):
    """More tokens wake more experts, whose weights must be read."""
    return sum(step[:4]) + step.fixed * (0.4 - math.exp(-step.tokens / (12 * size)))


def _cliff(step, size, engine):
    """A slower kernel takes over past some number of streams."""
    return sum(step[:4]) + 0.35 * step.fixed * (step.batch > 0.4 * size * engine.usual_batch)


def _crowding(step, size, engine):
    """The scheduler's own work grows with the square of the batch."""
    return sum(step[:4]) + step.streams * size * step.batch / engine.usual_batch


def _mixing(step, size, engine):
    """A step with both kinds of work runs two passes, and each prompt has a set-up."""
    both = bool(step.batch and step.prompts)
    return sum(step[:4]) + size * step.fixed * (0.7 * both + 0.3 * step.new_prompts)


def _spilling(step, size, engine):
    """Context costs more once it no longer fits in a faster memory."""
    return sum(step[:4]) + step.context * min(1, step.context / (0.15 * size * step.fixed))


SHAPES = {
    each.__name__[1:]: each
    for each in (_graphs, _roofline, _window, _experts, _cliff, _crowding, _mixing, _spilling)
}


class ShapedEngine(Engine):
    def __init__(self, settings, shape, size, usual_batch):
        self._shape, self._size, self.usual_batch = SHAPES[shape], size, usual_batch
        self._fixed_ps = 1e9 * settings.step_ms
        super().__init__(settings.costs(), settings.limits())

    def _begin_step(self):
        before_ps = self._end_ps
        super()._begin_step()
        batch = self._decodes * len(self._endings)
        step = self._decoding(batch, bool(batch) * self._context)
        prompts_ps = self._end_ps - before_ps - sum(step[:3])
        begun = sum(job.computed <= self._read + job.cached_tokens for job in self._prompts)
        step = step._replace(prompts=prompts_ps * bool(self._read), tokens=batch + self._read)
        self._end_ps = before_ps + self._cost_ps(step._replace(new_prompts=begun))

    def _quiet_costs_ps(self):
        """Between two events the cost is taken to grow evenly."""
        batch = len(self._endings)
        first_ps, next_ps = (
            self._cost_ps(self._decoding(batch, self._context + steps * batch)) for steps in (1, 2)
        )
        return first_ps, max(0, next_ps - first_ps)

    def _count_quiet_steps(self):
        return min(32, super()._count_quiet_steps())

    def _decoding(self, batch, context):
        costs_ps = self._fixed_ps, self._decode_ps * batch, self._context_ps * context
        return Step(*costs_ps, 0, batch, batch, 0)

    def _cost_ps(self, step):
        return round(self._shape(step, self._size, self))
