"""What a client is told before a run."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter

from msgspec import Struct

from workers.model.corpus import Corpus
from workers.model.media import Stock
from workers.model.start import Start
from workers.model.target import Target

USUAL_DRAIN_S = 60
_start_s = attrgetter("start_s")


class Sender(Struct, frozen=True):
    """What the sessions of one dataset have in common."""

    name: str | None = None
    model: str | None = None
    corpus: Corpus | None = None
    stocks: list[Stock] = []
    salt: str = ""
    target: Target | None = None  # these two in place of the assignment's
    limits_ms: dict[str, float] | None = None
    validates: bool = True  # whether answers are held against a response_format and tools
    has_check: bool = False  # `dataset.check`
    chain: str | None = None  # of which its requests are a step
    prompt: str | None = None  # see chain.py


class Stage(Struct, frozen=True):
    """A span of the run in which the load moves in a straight line from `first` to `last`."""

    start_s: float
    end_s: float
    first: float
    last: float
    number: int | None = None  # its place in `load.stages`


def stage_at(stages: Sequence[Stage], elapsed_s: float) -> Stage:
    return stages[bisect_right(stages, elapsed_s, 1, key=_start_s) - 1]


def level_at(stages: Sequence[Stage], elapsed_s: float) -> float:
    stage = stage_at(stages, elapsed_s)
    if stage.first == stage.last:
        return stage.first
    progress = min(1.0, (elapsed_s - stage.start_s) / (stage.end_s - stage.start_s))
    return stage.first + (stage.last - stage.first) * progress


def next_change_s(stages: Sequence[Stage], elapsed_s: float) -> float:
    """The next time at which the level, rounded to a whole number, may change. Infinite if never."""
    stage = stage_at(stages, elapsed_s)
    if elapsed_s >= stage.end_s or stage.first == stage.last:
        return stage.end_s if elapsed_s < stage.end_s else math.inf
    per_s = (stage.last - stage.first) / (stage.end_s - stage.start_s)
    edge = round(level_at(stages, elapsed_s)) + math.copysign(0.5, per_s)
    return min(stage.end_s, stage.start_s + (edge - stage.first) / per_s)


class Assignment(Struct, frozen=True):
    run_id: str
    target: Target
    senders: list[Sender]  # one for each dataset
    client: int = 0
    clients: int = 1
    compiled: bool = False  # whether it uses the compiled transport
    stages: list[Stage] = []  # of concurrency in a closed loop, of rate in an open one
    closed_loop: bool = False
    cap: int | None = None  # over all clients
    quota: int | None = None  # this client's measured requests, in a counted run
    warmup_s: float = 0
    stop_s: float | None = None  # when sending ends, from the start of the run
    drain_s: float | None = None
    start: Start = Start()
    think_s: float = 0  # how long a closed loop's slot rests between sessions
    limits_ms: dict[str, float] | None = None  # of the SLO
    retries: int = 0
    canaries: bool = False  # if there are any, every answer is searched for their codes
    cancel_after_s: float | None = None
    cancel_after_chunks: int | None = None
    keep_text: bool = False
    trace_share: float = 0
