"""The driver's clock: the wall clock as it was at start-up, advancing steadily from there."""

from time import monotonic_ns

from workers.transport.clock import wall_minus_monotonic_ns

_ANCHOR_NS = wall_minus_monotonic_ns()


def now_ns() -> int:
    return monotonic_ns() + _ANCHOR_NS


def wall_ahead_ns() -> int:
    """How far the wall clock has stepped since start-up."""
    return wall_minus_monotonic_ns() - _ANCHOR_NS
