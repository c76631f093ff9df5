"""A serving node's ports and interfaces, and whether it reaches the others."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

Address = tuple[str, int]
_FIRST_PORT, _USUAL_FIRST_EPHEMERAL = 20_000, 32_768  # Ray's workers use lower ports
_CONNECT_S = 4


def free_port(host: str) -> int:
    """A port outside the ephemeral range, so no outgoing connection takes it while the engine loads."""
    family = socket.getaddrinfo(host, 0)[0][0]
    ports = range(_FIRST_PORT, _USUAL_FIRST_EPHEMERAL)
    with suppress(OSError):
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        ports = max(range(_FIRST_PORT, first), range(last + 1, 1 << 16), key=len)
    for port in random.sample(ports, min(len(ports), 100)):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    with socket.create_server((host, 0), family=family) as any_port:
        return int(any_port.getsockname()[1])


def interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return str(name)
    return None


def without_proxy(env: dict[str, str], hosts: list[str]) -> dict[str, str]:
    """`env`, with these hosts and loopback among those that no proxy is asked for."""
    given = f"{env.get('no_proxy', '')},{env.get('NO_PROXY', '')}".replace(" ", "").split(",")
    direct = dict.fromkeys(filter(None, [*given, "localhost", "127.0.0.1", *hosts]))
    return env | dict.fromkeys(("no_proxy", "NO_PROXY"), "*" if "*" in direct else ",".join(direct))


def unreachable(addresses: list[Address]) -> dict[Address, str]:
    """With the reason for each."""

    def problem(address: Address) -> str | None:
        try:
            socket.create_connection(address, _CONNECT_S).close()
        except OSError as error:
            return error.strerror or "timed out"
        return None

    with ThreadPoolExecutor(64) as pool:
        problems = zip(addresses, pool.map(problem, addresses), strict=True)
        return {address: why for address, why in problems if why}


class _Healthy(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, format: str, *args: object) -> None:
        """Ray would pass it on to the driver."""


class StandIn(ThreadingHTTPServer):
    """Listens where an engine will, so that the other nodes and a router can try the way to it."""

    def __init__(self, address: Address) -> None:
        self.address_family = socket.getaddrinfo(*address)[0][0]
        super().__init__(address, _Healthy)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_bind(self) -> None:
        """Without the look-up of our name, which can take seconds."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def close(self) -> None:
        self.shutdown()
        self.server_close()
