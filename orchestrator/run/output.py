"""Finds a place for results where they last and overwrite nothing."""

import os
import tempfile
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path

import msgspec

from orchestrator.cluster.connect import in_job, on_kubernetes
from orchestrator.errors import InputError, StorageError
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, REQUESTS, SERIES, SUMMARY, Manifest
from orchestrator.store.twin import TWIN, Twin, usable_twin
from workers.model.record import SHARD_HEADER


def resolved(location: str) -> str:
    """Where a path to results leads. A Ray job's working folder is a cache, so it is not used."""
    if in_job() and "://" not in location and not os.path.isabs(os.path.expanduser(location)):
        return str(Path.home() / "tokenstorm" / location)
    return location


def folder_at(location: str) -> Folder:
    return Folder.at(resolved(location))


def twin_of(scenario: Scenario) -> Twin | None:
    return usable_twin(folder_at(scenario.twin.path)) if scenario.twin.path else None


def choose_folder(given: str | None) -> Folder:
    now = datetime.now()
    location = given or "runs/{date}-{time}"
    stamps = {"date": f"{now:%Y-%m-%d}", "time": f"{now:%H%M%S}"}
    stamps["night"] = f"{now - timedelta(hours=12):%Y-%m-%d}"  # the date on which the night began
    for name, stamp in stamps.items():
        location = location.replace(f"{{{name}}}", stamp)

    if on_kubernetes() and resolved(location) != location:
        raise InputError(
            "on Kubernetes the head's disk does not last, so set output.dir to a URI like "
            "s3://bucket/runs/{date}-{time}, or to an absolute path on a mounted volume."
        )
    if given:
        return folder_at(location)
    folders = (folder_at(location + (f"-{n}" if n > 1 else "")) for n in count(1))
    return next(folder for folder in folders if not folder.entries())


def check_vacant(folder: Folder) -> None:
    if folder.local and os.path.isfile(folder.path):
        raise InputError(f"output.dir {folder} is a file; name a folder.")
    try:
        taken = {entry.base_name for entry in folder.entries()}
    except StorageError as error:
        raise InputError(f"{error}. Check output.dir.") from None
    if taken & {MANIFEST, SERIES, "shards", SUMMARY, REQUESTS, TWIN}:
        raise _occupied(folder)


def claim(folder: Folder, manifest: Manifest) -> None:
    """Write the first manifest, unless another run has got there since the check."""
    try:
        if not folder.create(MANIFEST, msgspec.json.encode(manifest)):
            raise _occupied(folder)
    except StorageError as error:
        raise InputError(f"{error}. Check output.dir.") from None


def rescue(
    folder: Folder, manifest: Manifest, unwritten: dict[str, list[bytes]], error: StorageError
) -> str:
    """Save unwritten records in a temporary folder, and return a message on how to restore them."""
    told = f"{error}. The run has ended; once {folder} can be written again, "
    report = f"`tokenstorm report {folder}`"
    try:
        spare = Folder.at(tempfile.mkdtemp(prefix="tokenstorm-rescue-"))
        spare.write_json(MANIFEST, manifest)
        for name, messages in unwritten.items():
            # An object store may still finish the failed write. The same name avoids a duplicate.
            name = f"rescued-{name}" if folder.local else name
            spare.write(f"shards/{name}", b"".join([SHARD_HEADER, *messages]))
    except (OSError, StorageError):
        return f"{told}{report} recovers all that was written."
    return f"{told}copy the rest of its records into it from {spare}, then run {report}."


def _occupied(folder: Folder) -> InputError:
    return InputError(
        f"{folder} already holds a run, which we never overwrite. Choose another output.dir; "
        "{date} and {time} in it are filled in."
    )
