"""What the `tokenstorm` package exports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any

import pandas as pd
import pyarrow as pa

from orchestrator.reducer.reduce import REQUESTS, read_requests
from orchestrator.reducer.summary import SUMMARY, exit_code
from orchestrator.reports.publish import publish
from orchestrator.run.execute import execute
from orchestrator.run.manifest import read_manifest
from orchestrator.run.output import choose_folder
from orchestrator.run.rig import Rig
from orchestrator.scenario.read import build, read_settings
from orchestrator.storage import Folder


@dataclass(frozen=True)
class Result:
    """A run: `summary` is its summary.json, and `records` its requests.parquet."""

    summary: dict[str, Any] = field(repr=False)
    _folder: Folder = field(repr=False)

    def __repr__(self) -> str:
        return f"<Result in {self._folder}, exit code {self.exit_code}>"

    @property
    def dir(self) -> str:
        return self._folder.path if self._folder.local else self._folder.location

    @property
    def exit_code(self) -> int:
        """What the command line would have exited with."""
        return int(exit_code(self.summary))

    @cached_property
    def records(self) -> pd.DataFrame:
        """A row a request. Integers are nullable, since floats would round the times."""
        nullable = {pa.int64(): pd.Int64Dtype()}.get
        frame: pd.DataFrame = read_requests(self._folder).to_pandas(types_mapper=nullable)
        return frame


def run(scenario: str | PathLike[str] | Mapping[str, Any] | None = None, *overrides: str) -> Result:
    """Run a scenario, given as a YAML file or a nested mapping, with any `key=value` overrides.

    Raises `InputError` or `TargetError` if no load could be sent. A run that sent load returns,
    whatever became of it: check `exit_code`. It uses the program's own Ray if that is running.
    """
    built = build(read_settings(scenario, overrides))
    folder = choose_folder(built.output.dir)
    with Rig() as rig:
        return Result(execute(rig, built, folder), folder)


def load(path: str | PathLike[str]) -> Result:
    """Open a run folder, local or by URI. One that was never reduced is reduced first."""
    folder = Folder.at(str(path))
    read_manifest(folder)
    reduced = folder.has(SUMMARY) and folder.has(REQUESTS)
    return Result(folder.read_json(SUMMARY) if reduced else publish(folder), folder)
