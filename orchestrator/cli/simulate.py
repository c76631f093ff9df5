"""`tokenstorm simulate`."""

import os

from orchestrator.errors import Exit, InputError
from workers.engine.settings import Settings
from workers.serving.simulator import read_flags, serve


def simulate(arguments: list[str]) -> Exit:
    host, port, settings = read_flags(arguments, _twin_at)
    try:
        serve(host, port, settings)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(
            f"cannot listen on {host}:{port}: {reason}. Change --host or --port."
        ) from None
    return Exit.OK


def _twin_at(path: str) -> Settings:
    """Imported only now, since a plain simulator should start at once."""
    from orchestrator.run.output import folder_at
    from orchestrator.store.twin import settings_of, usable_twin

    return settings_of(usable_twin(folder_at(path)))
