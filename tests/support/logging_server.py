"""`python -m tests.support.logging_server HOST LOG`: answers at once, and logs each request's end."""

import json
import sys
import time

from tests.support.server import Server


def main(host, log):
    async def handler(exchange):
        await exchange.stream(first_s=0.05)
        peer = exchange.writer.get_extra_info("peername")[0]
        entry = {
            "request_id": exchange.id,
            "arrived": exchange.arrived,
            "first": exchange.written[0],
        }
        with open(log, "a") as file:
            print(json.dumps(entry | {"ended": time.time(), "from": peer}), file=file)

    print(Server(handler, host=host).url, flush=True)
    time.sleep(1800)


if __name__ == "__main__":
    main(*sys.argv[1:])
