"""`tokenstorm simulate`."""

import asyncio
import os

from orchestrator.errors import Exit, InputError
from workers.serving.simulator import parser, serve


def simulate(arguments: list[str]) -> Exit:
    options = parser().parse_args(arguments)
    try:
        asyncio.run(serve(options))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(
            f"cannot listen on {options.host}:{options.port}: {reason}. Change --host or --port."
        ) from None
    return Exit.OK
