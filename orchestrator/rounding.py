"""Rounds to significant digits."""

import math


def significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def rounded_up(amount: float) -> int:
    """To a whole number with two significant digits."""
    unit = 10 ** max(0, len(str(math.ceil(amount))) - 2)
    return int(math.ceil(amount / unit) * unit)
