"""Opens a connection: resolves, connects, tunnels through a proxy, and shakes hands for TLS.

The socket stays ours throughout, because a first token can share a read with the response head:
only by owning every read does each token get the kernel's time.
"""

import asyncio
import errno
import os
import socket
import ssl
import sys
from base64 import b64encode
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import monotonic, monotonic_ns
from typing import Any

from aiohappyeyeballs import start_connection
from yarl import URL

from workers.model.record import Status
from workers.model.target import Endpoint, Target
from workers.transport.clock import ask_for_stamps
from workers.transport.connection import Connection, Tls
from workers.transport.http import Response

_RESOLVE_EVERY_S = 10
_NEXT_ADDRESS_AFTER_S = 0.25
_READ_BYTES = 1 << 15
_IP_LOCAL_PORT_RANGE, _ANY_PORT = 51, 1  # from port 1 up, which the kernel narrows to its own range
_OUR_LIMITS = {  # the cause, and the remedy
    errno.EADDRNOTAVAIL: (
        "no source port is left on the client's machine",
        "Add machines, keep target.keepalive on, or widen net.ipv4.ip_local_port_range.",
    ),
    errno.EMFILE: ("the client ran out of open files", "Raise `ulimit -n` or cluster.clients."),
    errno.ENFILE: ("the client's machine ran out of open files", "Raise fs.file-max."),
    errno.ENOBUFS: ("the client's machine ran out of socket buffers", "Add machines."),
}
# A handshake's arithmetic takes up to several milliseconds, and OpenSSL does it without the GIL.
_handshakes = ThreadPoolExecutor(1, "tls")


class ConnectError(Exception):
    def __init__(self, status: Status, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.status: Status = status
        self.remedy = remedy


class Dialler:
    def __init__(
        self,
        endpoint: Endpoint,
        target: Target,
        add: Callable[[socket.socket, str, Tls | None], Connection],
    ) -> None:
        """`add` gives an open socket to the transport that will read it."""
        self.url = URL(endpoint.url, encoded=True)
        self.proxy = URL(endpoint.proxy) if endpoint.proxy else None
        self._tls = tls_context(target) if self.url.scheme == "https" else None
        self._connect_s, self._add = target.limits.connect_s, add
        self._addresses, self._resolved_s = deque[Any](), -float("inf")
        self._resolving = asyncio.Lock()
        self._ticket: ssl.SSLSession | None = None

    async def connect(self) -> tuple[Connection, int]:
        try:
            async with asyncio.timeout(self._connect_s):
                return await self._connect()
        except TimeoutError:
            message = f"no connection within {self._connect_s:g} s (target.timeouts.connect)"
            raise ConnectError("connect_error", message) from None
        except (OSError, UnicodeError) as error:
            raise _explained(error, by_proxy=self.proxy is not None) from None

    def keep_ticket(self, connection: Connection) -> None:
        tls = connection.tls
        if tls and self._ticket is None and (session := tls.session.session) and session.has_ticket:
            self._ticket = session

    async def _connect(self) -> tuple[Connection, int]:
        addresses = await self._resolve()
        if len(addresses) == 1:
            sock = await _open(addresses[0])
        else:
            sock = await start_connection(
                addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER_S, socket_factory=_socket
            )
        try:
            host, port = sock.getpeername()[:2]
            peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            if self._tls and self.proxy:
                await self._tunnel(sock)
            tls, lag_ns = await self._shake_hands(sock, self._tls) if self._tls else (None, 0)
            return self._add(sock, peer, tls), lag_ns
        except BaseException:
            sock.close()
            raise

    async def _resolve(self) -> list[Any]:
        """A name's addresses take turns to be tried first."""
        async with self._resolving:
            if monotonic() - self._resolved_s > _RESOLVE_EVERY_S:
                url, loop = self.proxy or self.url, asyncio.get_running_loop()
                found = await loop.getaddrinfo(url.raw_host, url.port, type=socket.SOCK_STREAM)
                self._addresses, self._resolved_s = deque(found), monotonic()
        addresses = list(self._addresses)
        self._addresses.rotate(-1)
        return addresses

    async def _tunnel(self, sock: socket.socket) -> None:
        place, response = f"{self.url.host_subcomponent}:{self.url.port}", Response()
        headers = {"Host": place, **proxy_login(self.proxy)}
        lines = [f"CONNECT {place} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        await asyncio.get_running_loop().sock_sendall(sock, "\r\n".join(lines).encode())
        while response.status is None and response.error is None:
            response.feed(await _receive(sock))
        response.release()
        if response.status != 200:
            told = response.status or "with something other than HTTP"
            raise ConnectError("connect_error", f"the proxy answered {told}")

    async def _shake_hands(self, sock: socket.socket, context: ssl.SSLContext) -> tuple[Tls, int]:
        incoming, outgoing, ticket = ssl.MemoryBIO(), ssl.MemoryBIO(), self._ticket
        session = context.wrap_bio(
            incoming, outgoing, server_hostname=(self.url.raw_host or "").rstrip(".")
        )
        loop, lag_ns, offer = asyncio.get_running_loop(), 0, ticket

        def advance(asked_ns: int) -> bool:
            nonlocal lag_ns, offer
            lag_ns += monotonic_ns() - asked_ns
            if offer is not None:
                session.session, offer = offer, None
            with suppress(ssl.SSLWantReadError):
                session.do_handshake()
                return True
            return False

        while True:
            done = await loop.run_in_executor(_handshakes, advance, monotonic_ns())
            if outgoing.pending:
                await loop.sock_sendall(sock, outgoing.read())
            if done:
                break
            incoming.write(await _receive(sock))
        if ticket is self._ticket and not session.session_reused:
            self._ticket = None  # it has expired, so take a new one
        return Tls(session, incoming, outgoing), lag_ns


async def _receive(sock: socket.socket) -> bytes:
    if not (data := await asyncio.get_running_loop().sock_recv(sock, _READ_BYTES)):
        raise ConnectionResetError(errno.ECONNRESET, "closed at once")
    return data


def tls_context(target: Target) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if target.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif target.ca_pem:
        context.load_verify_locations(cadata=target.ca_pem)
    else:
        context.load_default_certs()
    if target.identity_pem:
        with _as_path(target.identity_pem) as certificate, _as_path(target.identity_pem) as key:
            context.load_cert_chain(certificate, key, password="")  # never prompt for one
    return context


@contextmanager
def _as_path(pem: str) -> Iterator[str]:
    """OpenSSL takes a key only by its path, and a pipe has one without touching a disk."""
    reading, writing = os.pipe()
    try:
        os.set_blocking(writing, False)
        with open(writing, "wb", buffering=0) as pipe:
            pipe.write(pem.encode())
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)


def _socket(address: Any) -> socket.socket:
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    ask_for_stamps(sock)
    # Linux takes even source ports first, and once those are gone, at 14,000 connections, searches
    # them all for each new one. From 6.8 on it takes any port if the socket names a range.
    if sys.platform == "linux":
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, _ANY_PORT)
    return sock


async def _open(address: Any) -> socket.socket:
    """Unlike asyncio's own, this takes no turn of the loop if the server accepts at once."""
    sock = _socket(address)
    try:
        sock.setblocking(False)
        if (error := sock.connect_ex(address[4])) == errno.EINPROGRESS:
            if not _is_connected(sock):
                await _writable(sock.fileno())
            error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error:
            raise OSError(error, os.strerror(error))
    except BaseException:
        sock.close()
        raise
    return sock


def _is_connected(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


async def _writable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_writer(fd)


def proxy_login(proxy: URL | None) -> dict[str, str]:
    return (
        {} if proxy is None or proxy.user is None else {"Proxy-Authorization": basic_login(proxy)}
    )


def basic_login(url: URL) -> str:
    return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


def _explained(error: OSError | UnicodeError, *, by_proxy: bool) -> ConnectError:
    if isinstance(error, ssl.SSLCertVerificationError):
        return ConnectError(
            "connect_error",
            f"the TLS certificate was not accepted: {error.verify_message}",
            "Give its authority as target.ca_file=FILE, or skip the check with target.insecure=true.",
        )
    if isinstance(error, ssl.SSLError):
        remedy = "If it wants our certificate, give target.cert_file and target.key_file."
        if "CERTIFICATE" not in str(error.reason) and "HANDSHAKE" not in str(error.reason):
            remedy = "If the port speaks plain HTTP, write http:// in target.url."
        return ConnectError("connect_error", f"TLS failed ({error.reason})", remedy)
    code = getattr(error, "errno", None)
    for limit, explanation in _OUR_LIMITS.items():
        if code == limit or f"[Errno {limit}]" in str(error):
            return ConnectError("client_error", *explanation)
    known = code in errno.errorcode and not isinstance(error, socket.gaierror)
    reason = os.strerror(code) if code and known else str(error) or type(error).__name__
    return ConnectError("connect_error", f"cannot connect{' to the proxy' * by_proxy}: {reason}")
