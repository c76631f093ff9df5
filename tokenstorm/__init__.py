"""tokenstorm's public Python API. All else, in `orchestrator` and `workers`, is internal."""

from orchestrator.api import Result, load, run
from orchestrator.errors import InputError, TargetError, TokenstormError

__all__ = ["InputError", "Result", "TargetError", "TokenstormError", "load", "run"]
