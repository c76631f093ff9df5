"""Connections to the target.

aiohttp resolves, connects, tunnels through a proxy and shakes hands for TLS. We then take the
socket over, with its TLS session, because the first token can share a read with the response head:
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
from contextlib import suppress
from time import monotonic_ns
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from workers.orders import Endpoint, Json, Target
from workers.records import Status
from workers.wire.clock import ask_for_stamps
from workers.wire.receiver import Connection, Receiver, Tls

_MAX_IDLE_NS = 4 * 10**9  # vLLM, SGLang and llama.cpp hang up after 5 s
_IP_LOCAL_PORT_RANGE, _ANY_PORT = 51, 1  # from port 1 up, which the kernel narrows to its own range
_NO_LIMITS = aiohttp.ClientTimeout()
_OUR_LIMITS = {
    errno.EADDRNOTAVAIL: "no source port is left on the client's machine; add machines, keep "
    "target.keepalive on, or widen net.ipv4.ip_local_port_range",
    errno.EMFILE: "the client ran out of open files; raise `ulimit -n` or cluster.clients",
    errno.ENFILE: "the client's machine ran out of open files; raise fs.file-max",
    errno.ENOBUFS: "the client's machine ran out of socket buffers; add machines",
}


class ConnectError(Exception):
    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status: Status = status


class _TlsContext(ssl.SSLContext):
    """Leaves each session's buffers where we can find them."""

    def wrap_bio(self, incoming: Any, outgoing: Any, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        session = super().wrap_bio(incoming, outgoing, *args, **kwargs)
        vars(session)["buffers"] = incoming, outgoing
        return session


def tls_context(target: Target) -> ssl.SSLContext:
    context = _TlsContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    if target.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif target.ca_pem:
        context.load_verify_locations(cadata=target.ca_pem)
    else:
        context.load_default_certs()
    return context


class Pool:
    """The connections to one endpoint, and the request head that they all send."""

    def __init__(self, endpoint: Endpoint, target: Target, receiver: Receiver) -> None:
        self.label = endpoint.label
        self._url = URL(endpoint.url, encoded=True)
        self._proxy = URL(endpoint.proxy) if endpoint.proxy else None
        self._tls = tls_context(target) if self._url.scheme == "https" else None
        self._keepalive = target.keepalive
        self._connect_s = target.limits.connect_s
        self._receiver = receiver
        self._connector = aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_socket)
        self._request: aiohttp.ClientRequest | None = None
        self._idle: deque[Connection] = deque()
        self._head = self._common_head(endpoint.headers)

    def message(self, own_headers: str, body: Json) -> bytes:
        """A whole request, given the header lines that it alone has."""
        data = msgspec.json.encode(body)
        head = self._head + own_headers.encode()
        return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(data), data)

    def take(self) -> Connection | None:
        """The idle connection that was used last, if there is one."""
        idle, oldest_ns = self._idle, monotonic_ns() - _MAX_IDLE_NS
        while idle and (idle[0].idle_since_ns or 0) < oldest_ns:
            self._receiver.drop(idle.popleft())
        while idle:
            connection = idle.pop()
            if not connection.closed:
                return connection
        return None

    def give_back(self, connection: Connection, *, reusable: bool) -> None:
        connection.on_urgent = None
        if reusable and self._keepalive and not connection.writing:
            connection.eager, connection.idle_since_ns = True, monotonic_ns()
            self._idle.append(connection)
        else:
            self._receiver.drop(connection)

    async def connect(self) -> Connection:
        try:
            async with asyncio.timeout(self._connect_s):
                connection = await self._connect()
        except TimeoutError:
            message = f"no connection within {self._connect_s:g} s (target.timeouts.connect)"
            raise ConnectError("connect_error", message) from None
        except (OSError, aiohttp.ClientError) as error:
            raise _explained(error) from None
        self._receiver.add(connection)
        return connection

    async def close(self) -> None:
        await self._connector.close()

    async def _connect(self) -> Connection:
        request = self._request or aiohttp.ClientRequest(
            "POST",
            self._url,
            loop=asyncio.get_running_loop(),
            ssl=self._tls or True,
            proxy=self._proxy and self._proxy.with_user(None),
            proxy_headers=self._proxy_login(),
        )
        self._request = None if self._proxy else request  # a proxy's request is changed by use
        opened = await self._connector.connect(request, [], _NO_LIMITS)
        transport = opened.transport
        try:
            if transport is None or transport.is_closing():
                raise ConnectionResetError(errno.ECONNRESET, "closed by the server at once")
            sock = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
            session = transport.get_extra_info("ssl_object")
            host, port = (transport.get_extra_info("peername") or ("unknown", 0))[:2]
        finally:
            if transport is not None:
                transport.abort()  # says nothing to the server, since our copy keeps the socket
            opened.close()
        sock.setblocking(False)
        peer = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        return Connection(sock, peer, session and Tls(session, *session.buffers))

    def _proxy_login(self) -> dict[str, str]:
        if self._proxy is None or self._proxy.user is None:
            return {}
        return {"Proxy-Authorization": basic_login(self._proxy)}

    def _common_head(self, extra: dict[str, str]) -> bytes:
        url = self._url
        forwarded = self._proxy is not None and self._tls is None
        headers = {
            "Host": url.host_port_subcomponent or "",
            "User-Agent": "tokenstorm",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
            **({} if self._keepalive else {"Connection": "close"}),
            **(self._proxy_login() if forwarded else {}),
        }
        overridden = {name.lower() for name in extra}
        headers = {k: v for k, v in headers.items() if k.lower() not in overridden} | extra
        lines = [f"POST {url if forwarded else url.raw_path_qs} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "".join(line + "\r\n" for line in lines).encode()


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    ask_for_stamps(sock)
    # Linux takes even source ports first, and once those are gone, at 14,000 connections, searches
    # them all for each new one. From 6.8 on it takes any port if the socket names a range.
    if sys.platform == "linux":
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_IP, _IP_LOCAL_PORT_RANGE, _ANY_PORT)
    return sock


def basic_login(url: URL) -> str:
    return "Basic " + b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()


def _explained(error: OSError | aiohttp.ClientError) -> ConnectError:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
        return ConnectError(
            "connect_error",
            f"the TLS certificate was not accepted: {reason}. Give its authority as "
            "target.ca_file=FILE, or skip the check with target.insecure=true",
        )
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return ConnectError("connect_error", f"the proxy answered {error.status} {error.message}")
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, ssl.SSLError):
        return ConnectError("connect_error", f"TLS failed ({cause.reason}); is it http://?")
    code = getattr(cause, "errno", None)
    for limit, remedy in _OUR_LIMITS.items():
        if code == limit or f"[Errno {limit}]" in str(cause):
            return ConnectError("client_error", remedy)
    known = code in errno.errorcode and not isinstance(cause, socket.gaierror)
    reason = os.strerror(code) if code and known else str(cause) or type(cause).__name__
    through = " to the proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else ""
    return ConnectError("connect_error", f"cannot connect{through}: {reason}")
