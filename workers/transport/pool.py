"""The connections to one endpoint, and the request head that they all send."""

from collections import deque

from yarl import URL

from workers.model.target import Endpoint, Target
from workers.transport.connection import Connection
from workers.transport.dial import proxy_login
from workers.transport.interface import Transport

_MAX_IDLE_NS = 4 * 10**9  # vLLM, SGLang and llama.cpp hang up after 5 s


class Pool:
    def __init__(self, endpoint: Endpoint, target: Target, transport: Transport) -> None:
        self.label = endpoint.label
        self.connector = transport.connector(endpoint, target)
        self._keepalive, self._transport = target.keepalive, transport
        self._idle: deque[Connection] = deque()
        self.renewals = 0  # of its key
        self._endpoint, self._head = endpoint, self._common_head(endpoint)

    def renew(self, keys: dict[str, str]) -> None:
        head = self._common_head(self._endpoint.renewed(keys))
        self._head, self.renewals = head, self.renewals + (head != self._head)

    def message(self, own_headers: str, body: bytes) -> bytes:
        """A whole request, given the header lines that it alone has."""
        head = self._head + own_headers.encode()
        return b"".join([head, b"Content-Length: %d\r\n\r\n" % len(body), body])

    def take(self) -> Connection | None:
        """The idle connection that was used last, if there is one."""
        idle, oldest_ns = self._idle, self._transport.now_ns() - _MAX_IDLE_NS
        while idle and (idle[0].idle_since_ns or 0) < oldest_ns:
            self._transport.drop(idle.popleft())
        while idle:
            connection = idle.pop()
            if not connection.closed:
                return connection
        return None

    def give_back(self, connection: Connection, *, reusable: bool) -> None:
        connection.listen(None)
        self.connector.keep_ticket(connection)
        if reusable and self._keepalive and not connection.writing:
            connection.idle_since_ns = self._transport.now_ns()
            self._idle.append(connection)
        else:
            self._transport.drop(connection)

    def _common_head(self, endpoint: Endpoint) -> bytes:
        url, extra = URL(endpoint.url, encoded=True), endpoint.headers
        proxy = URL(endpoint.proxy) if endpoint.proxy else None
        forwarded = proxy is not None and url.scheme == "http"
        headers = {
            "Host": url.host_port_subcomponent or "",
            "User-Agent": "tokenstorm",
            "Accept": "*/*",
            "Accept-Encoding": "identity",
            "Content-Type": "application/json",
            **({} if self._keepalive else {"Connection": "close"}),
            **(proxy_login(proxy) if forwarded else {}),
        }
        overridden = {name.lower() for name in extra}
        headers = {k: v for k, v in headers.items() if k.lower() not in overridden} | extra
        lines = [f"POST {url if forwarded else url.raw_path_qs} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "".join(line + "\r\n" for line in lines).encode()
