"""`best`: the point that wins a sweep."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from orchestrator.store.verdict import LoadResult


class Candidate(NamedTuple):
    """One run of a point, or one search."""

    load: LoadResult
    gpus: int | None = None
    capacity: float | None = None
    output_tokens_per_s: float | None = None
    requests_per_s: float | None = None

    def score(self, *, per_gpu: bool) -> float:
        figure = self.capacity or self.output_tokens_per_s or self.requests_per_s or 0
        return figure / ((self.gpus or 1) if per_gpu else 1)


class Winner(NamedTuple):
    place: int  # among the points
    per_gpu: bool  # whether they were ranked by their figures per GPU


def best(points: Sequence[Sequence[Candidate]]) -> Winner | None:
    """The point with the most capacity, or else output. Each point is given as its repeats.

    A point competes if one repeat met its load and none missed it, and by the mean of those that
    met it. Figures are per GPU if every competing point has a GPU count.
    """
    competing = {
        place: [repeat for repeat in repeats if repeat.load == "met"]
        for place, repeats in enumerate(points)
        if {repeat.load for repeat in repeats} - {"unknown"} == {"met"}
    }
    per_gpu = all(repeat.gpus for repeats in competing.values() for repeat in repeats)

    def scores(place: int) -> list[float]:
        repeats = competing[place]
        gpus = (repeats[0].gpus or 1) if per_gpu else 1
        figures = [(r.capacity, r.output_tokens_per_s, r.requests_per_s) for r in repeats]
        return [fmean(x or 0 for x in column) / gpus for column in zip(*figures, strict=True)]

    return Winner(max(competing, key=scores), per_gpu) if competing else None
