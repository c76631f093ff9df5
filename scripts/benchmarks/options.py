"""The command line, as a benchmark gets it."""

from argparse import Namespace
from typing import TypeVar

T = TypeVar("T")


class Options(Namespace):
    quick: bool

    def size(self, full: T, quick: T) -> T:
        """`--quick` only checks that a benchmark still runs, so its sizes are the least that do."""
        return quick if self.quick else full
