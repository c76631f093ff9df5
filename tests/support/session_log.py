"""`python -m tests.support.session_log PORT LOG`: a replica that logs its sessions in LOG-PID."""

import os
import sys
import time

from tests.support.server import Server


def main(port, log):
    async def handler(exchange):
        with open(f"{log}-{os.getpid()}", "a") as file:
            print("" if "probe" in exchange.id else exchange.headers["x-session-id"], file=file)
        await exchange.stream(first_s=0, gap_s=0)

    Server(handler, {"/health": {}}, port=int(port))
    time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])
