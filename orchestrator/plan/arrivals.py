"""Which dataset each session is of, and when it is due.

The datasets that share the load take its arrivals by weight. One with a rate of its own has arrivals
of its own, which stay the same whatever the others' rates are. A frame is the next `BLOCK` of them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.columns.percentiles import Floats, Ints
from orchestrator.plan import schedule
from orchestrator.prompts.draws import BLOCK, generator, unit_gaps
from orchestrator.scenario.schema import Load
from workers.model.assignment import Stage


@dataclass(frozen=True)
class Stream:
    name: str  # of its random numbers
    stages: list[Stage]
    weights: Floats  # of the datasets
    gap: float = 1  # the mean between sessions, in the unit that the stages count
    first: float = 0


Reached = tuple[int, float]  # how many of a stream's arrivals are used, and where the next one is


def own_stream(seed: int, name: str, which: int, datasets: int, rate: float) -> Stream:
    """It begins part-way through a gap, or evenly spaced tenants would arrive together."""
    first = float(generator(seed, f"first/{name}").random())
    return Stream(f"/{name}", [Stage(0, math.inf, rate, rate)], np.eye(datasets)[which], 1, first)


def next_frame(
    streams: list[Stream], reached: tuple[Reached, ...], load: Load, seed: int
) -> tuple[Floats, Ints, tuple[Reached, ...]]:
    """The due times and datasets of the next sessions, and how far each stream has then got."""
    each = [_ahead(stream, at, load, seed) for stream, at in zip(streams, reached, strict=True)]
    due_s = np.concatenate([own[0] for own in each])
    datasets = np.concatenate([own[1] for own in each])
    order = np.argsort(due_s, kind="stable")[:BLOCK]
    used = np.bincount(order // BLOCK, minlength=len(streams)).tolist()
    after = ((at[0] + n, float(own[2][n])) for at, n, own in zip(reached, used, each, strict=True))
    return due_s[order], datasets[order], tuple(after)


def _ahead(stream: Stream, reached: Reached, load: Load, seed: int) -> tuple[Floats, Ints, Floats]:
    block, skipped = divmod(reached[0], BLOCK)
    blocks, span = range(block, block + 1 + bool(skipped)), slice(skipped, skipped + BLOCK)
    drawn = (unit_gaps(load, generator(seed, f"arrivals{stream.name}", n), BLOCK) for n in blocks)
    gaps, choices = np.concatenate(list(drawn))[span], len(stream.weights)
    datasets = np.full(BLOCK, stream.weights.argmax())
    if np.count_nonzero(stream.weights) > 1:
        mixes = (generator(seed, "mix", n).choice(choices, BLOCK, p=stream.weights) for n in blocks)
        datasets = np.concatenate(list(mixes))[span]
    arrivals = np.append(reached[1], reached[1] + gaps.cumsum() * stream.gap)
    due_s = schedule.due_s(stream.stages, arrivals[:-1]) if stream.stages else np.zeros(BLOCK)
    return due_s, datasets, arrivals
