"""`tokenstorm simulate`."""

import os

from orchestrator.errors import Exit, InputError
from workers.serving.simulator import read_flags, serve


def simulate(arguments: list[str]) -> Exit:
    host, port, settings = read_flags(arguments)
    try:
        serve(host, port, settings)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(
            f"cannot listen on {host}:{port}: {reason}. Change --host or --port."
        ) from None
    return Exit.OK
