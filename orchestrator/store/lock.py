"""Keeps two drivers out of one folder. A killed driver's lock does not outlast it for long."""

import fcntl
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from orchestrator.errors import InputError, StorageError, TokenstormError
from orchestrator.store.folder import Folder

_LOCK = ".lock"
_RENEW_S, _EXPIRES_S, _SETTLE_S = 5, 30, 1


def locked(folder: Folder) -> AbstractContextManager[None]:
    return _by_kernel(folder) if folder.local else _by_lease(folder)


@contextmanager
def _by_kernel(folder: Folder) -> Iterator[None]:
    with folder.errors("write to"):
        os.makedirs(folder.path, exist_ok=True)
        with open(folder.file(_LOCK), "a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _busy(folder, "ends") from None
            yield


@contextmanager
def _by_lease(folder: Folder) -> Iterator[None]:
    """A store has no locks, so the holder keeps writing the time. Of two that race, the later wins."""
    owner, released = secrets.token_hex(8), threading.Event()

    def holder() -> str | None:
        lease = folder.read_json(_LOCK) if folder.has(_LOCK) else {"at_s": 0}
        return str(lease["owner"]) if time.time() - lease["at_s"] < _EXPIRES_S else None

    def claim() -> None:
        if holder() in (None, owner):
            folder.write_json(_LOCK, {"owner": owner, "at_s": time.time()})

    def renew() -> None:
        while not released.wait(_RENEW_S):
            with suppress(TokenstormError):
                claim()

    claim()
    time.sleep(_SETTLE_S)
    if holder() != owner:
        raise _busy(folder, f"ends, or {_EXPIRES_S} s after it is killed")
    (renewing := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewing.join(_RENEW_S)
        with suppress(StorageError):
            if holder() == owner:
                folder.remove(_LOCK)


def _busy(folder: Folder, until: str) -> InputError:
    return InputError(
        f"another tokenstorm is writing to {folder}. Choose another output.dir, or wait: "
        f"the folder is free when that one {until}."
    )
