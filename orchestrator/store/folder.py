"""Folders on any filesystem that pyarrow knows: local, s3://, gs:// and so on."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec
import pyarrow as pa
from pyarrow import fs

from orchestrator.console import one_line
from orchestrator.errors import InputError, StorageError
from orchestrator.scenario.secrets import mask_url


def locate(location: str) -> tuple[fs.FileSystem, str]:
    if "://" not in location:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
    try:
        filesystem, path = fs.FileSystem.from_uri(location)
    except (OSError, ValueError, NotImplementedError) as error:
        reason = one_line(str(error).replace(location, mask_url(location)))
        raise InputError(f"cannot open {mask_url(location)}: {reason}") from None
    return filesystem, path.rstrip("/")


def reason_for(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno else one_line(str(error), 300)


@dataclass(frozen=True)
class Folder:
    location: str  # as the user gave it, so it may hold a secret; print the folder itself
    filesystem: fs.FileSystem
    path: str

    @staticmethod
    def at(location: str) -> "Folder":
        return Folder(location, *locate(location))

    def __str__(self) -> str:
        return mask_url(self.location)

    def __truediv__(self, name: str) -> "Folder":
        base, mark, query = (self.location, "", "") if self.local else self.location.partition("?")
        return Folder(f"{base.rstrip('/')}/{name}{mark}{query}", self.filesystem, self.file(name))

    @property
    def local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Folder":
        """For reading and writing only: it prints as this folder's location."""
        return Folder(self.location, self.filesystem, self.path.rpartition("/")[0])

    def file(self, name: str) -> str:
        return f"{self.path}/{name}"

    def has(self, name: str) -> bool:
        with self.errors("read"):
            return bool(self.filesystem.get_file_info(self.file(name)).type != fs.FileType.NotFound)

    def entries(self) -> list[fs.FileInfo]:
        with self.errors("list"):
            found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(found, key=lambda entry: entry.base_name)

    def read(self, name: str) -> bytes:
        with self.errors("read"), self.filesystem.open_input_stream(self.file(name), None) as file:
            return bytes(file.read())

    def read_json(self, name: str, shape: Any = Any) -> Any:
        try:
            return msgspec.json.decode(self.read(name), type=shape)
        except ValueError as error:
            raise InputError(f"{name} in {self} is damaged: {error}.") from None

    @contextmanager
    def writer(self, name: str) -> Iterator[pa.NativeFile]:
        """A file that appears whole or not at all.

        A store keeps whatever its stream held on closing, so it is only given a finished file.
        """
        path = self.file(name)
        with self.errors("write to"):
            home = os.path.dirname(path) if self.local else tempfile.gettempdir()
            os.makedirs(home, exist_ok=True)
            draft = f"{home}/{os.path.basename(path)}.{uuid.uuid4().hex[:8]}.tmp"
            try:
                with pa.OSFile(draft, "w") as file:
                    yield file
                if self.local:
                    os.replace(draft, path)
                else:
                    fs.copy_files(draft, path, destination_filesystem=self.filesystem)
            finally:
                if os.path.exists(draft):
                    os.remove(draft)

    def write(self, name: str, data: bytes) -> None:
        with self.writer(name) as file:
            file.write(data)

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, msgspec.json.format(msgspec.json.encode(value)) + b"\n")

    def create(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists. Of two that try at once, only one succeeds."""
        if not self.local:  # stores offer no exclusive write here, so read it back
            if self.has(name):
                return False
            self.write(name, data)
            return self.read(name) == data
        with self.errors("write to"):
            os.makedirs(self.path, exist_ok=True)
            try:
                with open(self.file(name), "xb") as file:
                    file.write(data)
            except FileExistsError:
                return False
        return True

    def remove(self, name: str) -> None:
        with self.errors("write to"):
            self.filesystem.delete_file(self.file(name))

    @contextmanager
    def errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(f"cannot {action} {self}: {reason_for(error)}") from None
