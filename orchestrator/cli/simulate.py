"""`tokenstorm simulate`."""

import os

from orchestrator.errors import Exit, InputError
from workers.serving.speeds import parser


def simulate(arguments: list[str]) -> Exit:
    options = parser().parse_args(arguments)
    from workers.serving.simulator import serve

    try:
        serve(arguments)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(
            f"cannot listen on {options.host}:{options.port}: {reason}. Change --host or --port."
        ) from None
    return Exit.OK
