"""What can be made to go wrong with a replica.

A fault that takes time is a generator: it yields the time at which it wants to go on.
"""

import math
from collections.abc import Callable, Iterator
from random import Random

from msgspec.structs import replace

from workers.engine.replica import Replica
from workers.engine.response import Generation
from workers.engine.settings import Settings
from workers.engine.wording import Ask

Fault = Iterator[int]


def entering(replica: Replica, response: Generation, at_ns: int) -> Fault:
    """The network and the frontend hold a request up until then."""
    yield at_ns
    replica.enter(response, at_ns)


def stalls(replica: Replica, settings: Settings, now_ns: int) -> Fault:
    random = Random(f"{settings.seed}/stalls/{replica.number}")
    while True:
        yield (now_ns := now_ns + round(random.expovariate(1) * settings.stall_every_s * 1e9))
        replica.pause(now_ns)
        yield (now_ns := now_ns + round(settings.stall_ms * 1e6))
        replica.resume(now_ns)


def cold_start(replica: Replica, settings: Settings, now_ns: int) -> Fault:
    engine = replica.engine  # the replica may have another by the end
    engine.set_costs(settings.costs(settings.cold_factor))
    yield now_ns + round(settings.cold_s * 1e9)
    engine.set_costs(settings.costs())


def death(
    replica: Replica,
    settings: Settings,
    now_ns: int,
    on_dropped: Callable[[list[Generation]], None],
) -> Fault:
    yield (now_ns := now_ns + round(settings.die_after_s * 1e9))
    on_dropped(replica.kill(now_ns))
    if settings.restart_after_s:
        yield now_ns + round(settings.restart_after_s * 1e9)
        replica.start()


class WrongAnswers:
    """As from an engine whose batches have a bug: a request that is alone is answered rightly."""

    def __init__(self, settings: Settings) -> None:
        self._corrupt, self._swap = settings.corrupt, settings.swap
        self._random, self._last_code = Random(f"{settings.seed}/answers"), ""
        self._spoil, self._spoil_from, self._forms = settings.spoil, settings.spoil_from, 0

    def spoiled(self, ask: Ask, *, others: int) -> Ask | None:
        """They are spread evenly, so that any run of whole JSON answers has just its share."""
        if ask.form is None or ask.finish_reason == "length" or others < self._spoil_from:
            return None
        before, self._forms = math.floor(self._forms * self._spoil + 1e-9), self._forms + 1
        if math.floor(self._forms * self._spoil + 1e-9) == before:
            return None
        return replace(ask, form=ask.form.spoiled(before))

    def opening(self, code: str, *, alone: bool) -> str:
        """The first word of an answer that should begin with `code`. Empty for the usual word."""
        other, self._last_code = self._last_code, code or self._last_code
        if not alone and self._random.random() < self._corrupt:
            return "garbled"
        if not alone and self._random.random() < self._swap:
            return other
        return code
