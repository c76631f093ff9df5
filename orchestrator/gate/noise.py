"""Learns the noise between results from the moves that each measure made from one to the next.

A move is in units of its assumed noise, so the variance is 1 if the assumption holds. Every move
counts, flagged or not: the flags depend on the noise, so wide noise would otherwise never be learnt.
A bad night or a step makes one or two moves far greater than the rest, and those are left out. A
creep adds the same to every move, so the mean move is subtracted.

Ten results say little about one measure's variance. Each is therefore drawn towards the mean of all
measures, as far as chance explains their differences (empirical Bayes). Measures that move together
add nothing to each other, so they count as fewer: as many as the variance of their mean move shows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from orchestrator.columns.percentiles import Floats

MEMORY, FEW_NIGHTS = 30, 9
_OUTLIER = 3  # standard deviations
_FEW_OUTLIERS = 4  # moves, which two bad nights make; a long history may have a third
_ASSUMED_WORTH = 6  # moves
# A history shows more noise than assumed if chance gives as much this rarely. A short one needs more
# proof, since its estimate may be far too great, and would then hide a step.
_BY_CHANCE, _BY_CHANCE_IF_FEW = 0.05, 0.015
_OVERLAP = 2 / 3  # degrees of freedom in a move, since neighbouring moves share a result
_LEAST_VARIANCE = 1e-6
_LEAST_EXCESS = 0.2  # of kurtosis, for tails to be heavy
_FARTHEST = 8  # standard deviations; a greater move is no part of the tails


class Noise(NamedTuple):
    variance: float = 1  # as a multiple of the assumed
    freedom: int = 0
    is_wide: bool = False  # more than assumed, beyond chance
    tail_freedom: int | None = None  # of a Student's t with tails as heavy, if they are heavy


def learn(moves: Floats) -> list[Noise]:
    """For each column. `moves` has a row for each night, with NaN where a measure has no move."""
    ordinary = _ordinary(moves**2)
    noises, known = [Noise()] * moves.shape[1], ordinary.sum(0) > 1
    if not known.any():
        return noises
    moves, ordinary = moves[:, known], ordinary[:, known]
    count = ordinary.sum(0)
    # Moves add up to the last result less the first, so their mean takes 1 / count² of the variance.
    moves = (moves - _mean(moves, ordinary)) / np.sqrt(1 - count**-2.0)
    squares = moves**2
    own, own_freedom = _mean(squares, ordinary).clip(_LEAST_VARIANCE), _OVERLAP * count

    together = _mean((moves / np.sqrt(own)).T, ordinary.T)[ordinary.any(1)]
    independent = 1 / max(float(np.mean(together**2)), _LEAST_VARIANCE)
    pooled_freedom = own_freedom.mean() * np.clip(independent, 1, len(own))
    by_chance = special.polygamma(1, own_freedom / 2)  # the variance of a variance's logarithm
    weight = 1 - by_chance / np.maximum(by_chance, np.log(own).var(ddof=min(1, len(own) - 1)))
    variance = own**weight * own.mean() ** (1 - weight)
    freedom = 1 / (weight / own_freedom + (1 - weight) / pooled_freedom)
    rarely = _BY_CHANCE if len(moves) > FEW_NIGHTS else _BY_CHANCE_IF_FEW
    wide = variance > special.chdtri(freedom, rarely) / freedom
    tails = _tail_freedom(squares / variance)
    for at, column in enumerate(np.flatnonzero(known)):
        noises[column] = Noise(float(variance[at]), round(freedom[at]), bool(wide[at]), tails)
    return noises


def _ordinary(squares: Floats) -> NDArray[np.bool_]:
    """Which moves are noise. It starts from the smaller ones, so that outliers cannot hide each other."""
    count = np.isfinite(squares).sum(0)
    smaller = count - np.maximum(_FEW_OUTLIERS, count // 3)
    greatest = np.sort(squares, 0)[(smaller - 1).clip(0), np.arange(len(count))]
    least = (_ASSUMED_WORTH / count.clip(_ASSUMED_WORTH)) ** 2
    variance = np.maximum(least, np.where(smaller > 0, greatest / 2, 0))
    for _ in range(4):
        ordinary = squares <= _OUTLIER**2 * np.maximum(variance, np.median(variance))
        ordinary[2 * ordinary.sum(1) < np.isfinite(squares).sum(1)] = False  # a bad night for most
        variance = np.maximum(least, _mean(squares, ordinary))
    return np.asarray(ordinary)


def _tail_freedom(squares: Floats) -> int | None:
    """From the kurtosis of all measures' moves, without the two that one bad night would make."""
    nightly = _mean(squares.T**2, squares.T < _FARTHEST**2)
    rest = np.sort(nightly[nightly > 0])[:-2]
    excess = rest.mean() - 3 if len(rest) else 0
    # Student's t has an excess of 6 / (freedom - 4), and a difference of two values has half that.
    return round(4 + 3 / excess) if excess > _LEAST_EXCESS else None


def _mean(values: Floats, counted: NDArray[np.bool_]) -> Floats:
    """Of each column."""
    return np.asarray(values.sum(0, where=counted) / counted.sum(0).clip(1))
