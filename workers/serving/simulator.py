"""`tokenstorm simulate`: the model in workers/engine, served over HTTP in real time.

The model says when each step ends, counting from the step before and not from when we woke, so a
late wake-up delays some tokens and never adds up. One timer serves all streams: at the end of a
step, it writes each stream's new tokens straight to its socket.
"""

import asyncio
import select
import selectors
import signal
from argparse import ArgumentParser
from collections import deque
from collections.abc import Sequence
from http import HTTPStatus
from time import monotonic_ns
from typing import NamedTuple, cast

import httptools

from workers.engine.response import Response
from workers.engine.service import Service
from workers.engine.settings import Settings, add_flags, number_within

_MOST_REQUEST_BYTES = 1 << 28


class _Request(NamedTuple):
    method: bytes
    path: str
    headers: dict[str, str]
    body: bytes
    chunked: bool  # whether the client understands a chunked answer
    keep_alive: bool


class _Server:
    def __init__(self, settings: Settings) -> None:
        self.service = Service(settings)
        self.streams: dict[_Connection, None] = {}  # those that have had their first token
        self._timer: asyncio.TimerHandle | None = None
        self._wake_ns: int | None = None

    def set_timer(self) -> None:
        """Call after any change. A timer that is set sooner stays: its tokens may be unsent."""
        at_ns = self.service.next_step_ns
        if at_ns is not None and (self._wake_ns is None or at_ns < self._wake_ns):
            if self._timer is not None:
                self._timer.cancel()
            self._wake_ns = at_ns
            self._timer = asyncio.get_running_loop().call_at(at_ns / 1e9, self._wake)

    def _wake(self) -> None:
        self._timer = self._wake_ns = None
        self.service.advance(monotonic_ns())
        for connection in list(self.streams):
            connection.send()
        self.set_timer()


class _Connection(asyncio.Protocol):
    """Answers its requests one at a time. httptools calls the methods that begin with `on_`."""

    def __init__(self, server: _Server) -> None:
        self._server, self._parser = server, httptools.HttpRequestParser(self)
        self._requests = deque[_Request]()  # the first is being answered
        self._response: Response | None = None
        self._head_sent, self._received = False, 0
        self.on_message_begin()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._requests.clear()
        self._server.streams.pop(self, None)
        response, self._response = self._response, None
        if response is not None:
            self._server.service.abort(response, monotonic_ns())
            self._server.set_timer()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            pass  # we go on in HTTP/1.1
        except httptools.HttpParserError:
            return self._refuse(400)
        return self._refuse(413) if self._received > _MOST_REQUEST_BYTES else self._answer_next()

    def on_message_begin(self) -> None:
        self._path, self._headers, self._body = b"", dict[str, str](), list[bytes]()

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if self._headers.get("expect", "").lower() == "100-continue" and not self._requests:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        self._body.append(part)

    def on_message_complete(self) -> None:
        parser, self._received = self._parser, 0
        path, body = httptools.parse_url(self._path).path or b"/", b"".join(self._body)
        chunked = parser.get_http_version() != "1.0"
        asked = parser.get_method(), path.decode("latin-1"), self._headers, body
        self._requests.append(_Request(*asked, chunked, chunked and parser.should_keep_alive()))

    def _refuse(self, status: int) -> None:
        if self._response is None:
            self._transport.write(_head(status, {"Content-Length": "0", "Connection": "close"}))
        self._transport.close()

    def _answer_next(self) -> None:
        if self._requests and self._response is None and not self._transport.is_closing():
            _, path, headers, body, _, _ = self._requests[0]
            service, self._head_sent = self._server.service, False
            self._response = service.submit(path, headers, body, monotonic_ns(), self._on_news)
            self.send()
            self._server.set_timer()

    def _on_news(self, response: Response) -> None:
        if response is self._response:
            self._server.streams[self] = None
            self.send()

    def send(self) -> None:
        """Write what the response has that is new."""
        if (response := self._response) is None or self._transport.is_closing():
            return
        request, (events, _, ended, dropped) = self._requests[0], response.take()
        data, chunked = b"".join(events), response.streamed and request.chunked
        if chunked:
            data = (b"%x\r\n%b\r\n" % (len(data), data) if data else b"") + b"0\r\n\r\n" * ended
        if not self._head_sent and (ended or response.streamed):
            headers = response.headers | ({} if request.keep_alive else {"Connection": "close"})
            headers |= {"Transfer-Encoding": "chunked"} if chunked else {}
            headers |= {} if response.streamed else {"Content-Length": str(len(data))}
            data = _head(response.status, headers) + (b"" if request.method == b"HEAD" else data)
            self._head_sent = True
        self._transport.write(data)
        if ended or dropped:
            self._response = None
            self._requests.popleft()
            self._server.streams.pop(self, None)
            if dropped or not request.keep_alive:
                self._transport.close()
            elif self._requests:
                asyncio.get_running_loop().call_soon(self._answer_next)


def _head(status: int, headers: dict[str, str]) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{lines}\r\n".encode()


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a timeout up to whole milliseconds. select() on epoll's own descriptor does not."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self.fileno()], [], [], timeout)
        return super().select(0)


async def _listen(host: str, port: int, settings: Settings) -> None:
    loop, server, stopped = asyncio.get_running_loop(), _Server(settings), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopped.set)
    listener = await loop.create_server(lambda: _Connection(server), host, port, backlog=4096)
    shown, port = f"[{host}]" if ":" in host else host, listener.sockets[0].getsockname()[1]
    print(f"Simulating an LLM server at http://{shown}:{port}", flush=True)
    await stopped.wait()
    listener.close()


def serve(host: str, port: int, settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    with asyncio.Runner(
        loop_factory=lambda: asyncio.SelectorEventLoop(_PreciseSelector())
    ) as runner:
        runner.run(_listen(host, port, settings))


def read_flags(arguments: Sequence[str] | None) -> tuple[str, int, Settings]:
    """The host, the port and the rest. Exits with a message if they are not valid."""
    parser = ArgumentParser(
        "tokenstorm simulate", "%(prog)s [flags]", description="Serve a simulated LLM."
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    port = number_within(int, 0, 65535)
    parser.add_argument("--port", type=port, default=8000, help="0 picks a free one")
    add_flags(parser)
    flags = vars(parser.parse_args(arguments))
    try:
        return flags.pop("host"), flags.pop("port"), Settings(**flags)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    serve(*read_flags(None))
