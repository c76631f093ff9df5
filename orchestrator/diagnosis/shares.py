"""Seconds and shares of blame by cause, as a row for each request and a column for each code."""

from typing import get_args

import numpy as np

from orchestrator.columns.percentiles import Floats
from orchestrator.store.diagnosis import Code

CODES: tuple[Code, ...] = get_args(Code)
SECOND_SHARE = 1 / 3  # of a miss that had two causes
Parts = dict[Code, Floats]  # seconds of each request


def added(first: Parts, second: Parts) -> Parts:
    return first | second | {code: first[code] + second[code] for code in first.keys() & second}


def matrix_of(parts: Parts) -> Floats:
    zeros = np.zeros(len(next(iter(parts.values()))))
    return np.column_stack([parts.get(code, zeros) for code in CODES])


def only(code: Code) -> Floats:
    return np.array([each == code for each in CODES], float)
