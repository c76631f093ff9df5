"""Arrays that wait in a temporary file, since a large run's do not fit in memory."""

import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import StorageError

_IN_MEMORY_BYTES = 4 << 20

Stored = Callable[[slice], NDArray[Any]]  # gives back a span of an array
WHOLE = slice(None)


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, values: NDArray[Any]) -> Stored:
        if (values == values[:1]).all() or np.isnan(values).all():  # most columns are constant
            return np.broadcast_to(values[:1].copy(), len(values)).__getitem__
        offset, dtype, length = self._file.seek(0, 2), values.dtype, len(values)
        try:
            self._file.write(np.ascontiguousarray(values).data)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot work out the results in {tempfile.gettempdir()}: {error.strerror}. The "
                "records are safe: point TMPDIR at a disk with room, and run `tokenstorm report`."
            ) from None

        def read(span: slice) -> NDArray[Any]:
            start, stop, _ = span.indices(length)
            self._file.seek(offset + start * dtype.itemsize)
            return np.frombuffer(self._file.read((stop - start) * dtype.itemsize), dtype)

        return read
