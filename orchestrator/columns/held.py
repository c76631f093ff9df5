"""Values too large to move, one for each section of a run, and the three ways to work on them.

This class holds them in this process. reducer/spread.py has the same methods for values on other
nodes, so work must be a function that can be pickled, and must change nothing outside itself.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from orchestrator.columns.spool import Spool

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
Given = Mapping[int, Any]  # the sections to work on, each with an argument for the work


class Held(Generic[T]):
    def __init__(self, here: dict[int, T]) -> None:
        self.here = here

    def map(self, work: Callable[[T, Any], U], given: Given) -> list[U]:
        return [work(self.here[number], own) for number, own in given.items()]

    def combined(
        self, work: Callable[[T, Any], U], given: Given, combine: Callable[[Iterable[U]], U]
    ) -> U:
        """For large results. Each node combines its own first, so `combine` must give exactly the same
        in any order and grouping: a sum of counts does, and a sum of fractions does not.
        """
        return combine(work(self.here[number], own) for number, own in given.items())

    def derived(
        self, work: Callable[[T, Any, Spool], tuple[V, U]], given: Given
    ) -> tuple["Held[V]", list[U]]:
        """The first of each result is held beside its source, and the second is returned."""
        spool = Spool()
        made = {number: work(self.here[number], own, spool) for number, own in given.items()}
        kept = Held({number: value for number, (value, _) in made.items()})
        return kept, [told for _, told in made.values()]
