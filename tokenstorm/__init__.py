"""tokenstorm's public Python API. All else, in `orchestrator` and `workers`, is internal."""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path

# A user's own orchestrator.py or workers.py would be imported in place of our packages.
for _package in ("orchestrator", "workers"):
    _spec = _find_spec(_package)
    if _spec and _spec.origin and _Path(_spec.origin).parents[1] != _Path(__file__).parents[1]:
        raise ImportError(
            f"{_spec.origin} hides tokenstorm's own package `{_package}`. Rename it, or import "
            "tokenstorm from another folder."
        )

from orchestrator.api import (  # noqa: E402
    Connection,
    accept,
    calibrate,
    compare,
    connect,
    load,
    run,
    search,
    sweep,
)
from orchestrator.errors import InputError, TargetError, TokenstormError  # noqa: E402
from orchestrator.readers.own import Session, Step  # noqa: E402
from orchestrator.recording.anonymize import anonymize  # noqa: E402
from orchestrator.recording.serve import record  # noqa: E402
from orchestrator.results import Result  # noqa: E402

__all__ = [
    "Connection",
    "InputError",
    "Result",
    "Session",
    "Step",
    "TargetError",
    "TokenstormError",
    "accept",
    "anonymize",
    "calibrate",
    "compare",
    "connect",
    "load",
    "record",
    "run",
    "search",
    "sweep",
]
