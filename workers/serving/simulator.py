"""`tokenstorm simulate`: the model in workers/engine, served over HTTP in real time.

The model says when each step ends, counting from the step before and not from when we woke, so a
late wake-up delays some tokens and never adds up. One timer serves all streams: at the end of a
step, it wakes each of them to write its new tokens.
"""

import asyncio
import select
import selectors
import signal
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic_ns

from aiohttp import web
from msgspec.structs import asdict

from workers.engine.response import Response
from workers.engine.service import Service
from workers.engine.settings import Settings, add_flags, number_within

_MOST_REQUEST_BYTES = 1 << 28


class _Server:
    def __init__(self, settings: Settings) -> None:
        self._service = Service(settings)
        self._streams: dict[asyncio.Event, None] = {}  # of those that have had their first token
        self._timer: asyncio.TimerHandle | None = None

    async def answer(self, request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        body, news = await request.read(), asyncio.Event()

        def on_news(_: Response) -> None:
            self._streams[news] = None
            news.set()

        response = self._service.submit(request.path, headers, body, monotonic_ns(), on_news)
        self._set_timer()
        sent = web.StreamResponse(status=response.status or 503, headers=response.headers)
        try:
            with suppress(ConnectionError):
                await _send(request, response, sent, news)
        finally:
            self._service.abort(response, monotonic_ns())
            self._streams.pop(news, None)
            self._set_timer()
        return sent

    def _set_timer(self) -> None:
        """Call after any change. A timer that is set sooner stays: its tokens may be unsent."""
        at_ns, timer = self._service.next_step_ns, self._timer
        if at_ns is not None and (timer is None or at_ns / 1e9 < timer.when()):
            if timer is not None:
                timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(at_ns / 1e9, self._wake)

    def _wake(self) -> None:
        self._timer = None
        self._service.advance(monotonic_ns())
        for news in self._streams:
            news.set()
        self._set_timer()


async def _send(
    request: web.Request, response: Response, sent: web.StreamResponse, news: asyncio.Event
) -> None:
    if response.streamed:
        await sent.prepare(request)
    while await news.wait():
        news.clear()
        events, _, ended, dropped = response.take()
        if ended:
            if not sent.prepared:
                sent.content_length = sum(map(len, events))
                await sent.prepare(request)
            return await sent.write_eof(b"".join(events))
        if events:
            await sent.write(b"".join(events))
        if dropped:
            return request.transport.close() if request.transport else None
    return None


class _PreciseSelector(selectors.DefaultSelector):
    """epoll rounds a timeout up to whole milliseconds. select() on epoll's own descriptor does not."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            select.select([self.fileno()], [], [], timeout)
        return super().select(0)


async def _listen(host: str, port: int, settings: Settings) -> None:
    stopped, app = asyncio.Event(), web.Application(client_max_size=_MOST_REQUEST_BYTES)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    app.router.add_route("*", "/{path:.*}", _Server(settings).answer)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    shown = f"[{host}]" if ":" in host else host
    print(f"Simulating an LLM server at http://{shown}:{runner.addresses[0][1]}", flush=True)
    await stopped.wait()
    await runner.cleanup()


def serve(host: str, port: int, settings: Settings) -> None:
    """Until SIGINT or SIGTERM."""
    with asyncio.Runner(
        loop_factory=lambda: asyncio.SelectorEventLoop(_PreciseSelector())
    ) as runner:
        runner.run(_listen(host, port, settings))


def read_flags(
    arguments: Sequence[str] | None, twin_at: Callable[[str], Settings] | None = None
) -> tuple[str, int, Settings]:
    """The host, the port and the rest. Exits with a message if they are not valid."""
    parser = ArgumentParser(
        "tokenstorm simulate", "%(prog)s [flags]", description="Serve a simulated LLM."
    )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    port = number_within(int, 0, 65535)
    parser.add_argument("--port", type=port, default=8000, help="0 picks a free one")
    if twin_at:
        about = "a calibration, whose settings replace the defaults of the flags below"
        parser.add_argument("--twin", metavar="DIR", type=twin_at, help=about)
    add_flags(parser)
    flags = vars(parser.parse_args(arguments))
    host, port, base = flags.pop("host"), flags.pop("port"), flags.pop("twin", None) or Settings()
    try:
        return host, port, Settings(**asdict(base) | flags)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    serve(*read_flags(None))
