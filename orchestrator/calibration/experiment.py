"""Some traffic that a real server was given, from idle, and what became of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from orchestrator.columns.percentiles import Mask
from orchestrator.steps.table import Steps, pauses_of, steps_of
from orchestrator.steps.timings import Timings
from orchestrator.twin.replay import Times
from orchestrator.twin.traffic import Traffic

# "alone": one at a time. "beside": prompts beside a few streams. "wide": a wave of short prompts.
# "full": a wave of long ones. "mixed": any other traffic, such as a run.
Kind = Literal["alone", "beside", "wide", "full", "mixed"]


@dataclass(frozen=True)
class Experiment:
    name: str
    kind: Kind
    traffic: Traffic  # with its lengths as the server counted them
    times: Times
    counted: Mask  # the requests whose times may be compared with a replay's
    timings: Timings  # of those that got a token
    failed: int = 0  # requests, which `traffic` leaves out
    max_streams: int | None = None  # of the server at that time, if it was not the twin's

    @cached_property
    def steps(self) -> Steps | None:
        """None without the time of every chunk."""
        timings = self.timings
        if not len(timings) or not timings.chunks.all():
            return None
        return steps_of(timings, pauses_of(timings, may_be_mixed=False))

    @property
    def took_s(self) -> float:
        return float(np.nanmax(self.times.last_s, initial=0))

    @property
    def token_s(self) -> float:
        """The usual time between tokens."""
        return self.timings.gap_s / self.timings.tokens_a_chunk
