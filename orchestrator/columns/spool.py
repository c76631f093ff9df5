"""Arrays that wait in a temporary file, since a large run's do not fit in memory."""

import tempfile
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import StorageError

_IN_MEMORY_BYTES = 4 << 20


class Stored(NamedTuple):
    length: int
    first: NDArray[Any]  # its first value, if it has any
    spool: "Spool | None" = None  # None if all its values are the same
    offset: int = 0

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        count = (self.length if stop is None else stop) - start
        if self.spool is None:
            return self.first.repeat(count)
        values = np.empty(count, self.first.dtype)
        self.spool.fill(values, self.offset + start * values.itemsize)
        return values


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, values: NDArray[Any]) -> Stored:
        first = values[:1].copy()
        if (values == first).all() or np.isnan(values).all():  # most columns are constant
            return Stored(len(values), first)
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(np.ascontiguousarray(values).data)
                self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot work out the results in {tempfile.gettempdir()}: {error.strerror}. The "
                "records are safe: point TMPDIR at a disk with room, and run `tokenstorm report`."
            ) from None
        return Stored(len(values), first, self, offset)

    def fill(self, values: NDArray[Any], offset: int) -> None:
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(values.data) != values.nbytes:
                raise StorageError(f"a temporary file in {tempfile.gettempdir()} was cut short.")
