"""The settings that a remedy prints. Added to the run's own command, they must be accepted and work.

So each also unsets whatever key of the run's load would refuse it or override it.
"""

import math

from orchestrator.rounding import significant
from orchestrator.store.summary import Asked

_HEADROOM = 0.7


def lower_load(asked: Asked, sustained_per_s: float, offered_per_s: float | None) -> str:
    """A load that a server which finished so many requests a second should keep up with."""
    rate = _HEADROOM * sustained_per_s
    share = min(_HEADROOM, rate / (offered_per_s or rate))
    if asked.rates:
        return _steady(
            asked, " ".join(f"{key}={_rounded(own * share)}" for key, own in asked.rates.items())
        )
    if asked.trace_speedup:
        scale = asked.trace_scale or 1
        if scale * share >= 1:
            return f"load.scale={_rounded(scale * share)}"
        # A fraction of a small trace may be no user at all, so time is stretched instead.
        slower = f"load.speedup={_rounded(asked.trace_speedup * share * max(1, scale))}"
        return "load.scale=1 " * (scale > 1) + slower
    return _steady(asked, f"load.rate={_rounded(rate)}")


def one_at_a_time(asked: Asked) -> str:
    few = " load.requests=3" * bool(asked.counted or asked.trace_speedup)  # all would take too long
    unset = "load.rate=null " * asked.has_rate + "load.speedup=null " * bool(asked.trace_speedup)
    unset += "load.scale=null " * bool(asked.trace_scale) + "load.skip=null " * asked.trace_skipped
    unset += "".join(f"{key}=null " for key in asked.rates if key != "load.rate")
    return _steady(asked, f"{unset}load.concurrency=1{few}")


def longer(asked: Asked, duration: str | int) -> str | None:
    """None where the stages or a trace set the length."""
    if asked.stages_s or asked.trace_speedup:
        return None
    return f"load.duration={duration}" + " load.requests=null" * asked.counted


def _steady(asked: Asked, settings: str) -> str:
    if not asked.stages_s:
        return settings
    return f"load.stages=null {settings} load.duration={math.ceil(asked.stages_s)}"


def _rounded(value: float) -> str:
    return f"{significant(value, 2):.10f}".rstrip("0").rstrip(".")
