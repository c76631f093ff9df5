"""Bytes that are written once on the driver, and read by position on every node."""

import mmap
import os
import tempfile
from typing import Any

import numpy as np


class SharedFile:
    """A temporary file. It is pickled as an array, which Ray shares without a copy."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115 (it lives as long as we do)

    def __getitem__(self, span: slice) -> bytes:
        return os.pread(self.file.fileno(), span.stop - span.start, span.start)

    def __reduce__(self) -> tuple[Any, ...]:
        mapped = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.asarray, (np.frombuffer(mapped, np.uint8),)
