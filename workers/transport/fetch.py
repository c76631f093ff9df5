"""Small requests beside the load: model lists, token counts, health and metrics. None may fail a run."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from workers.model.target import Endpoint, Json, Target
from workers.transport.dial import tls_context

T = TypeVar("T")
_MOST_BYTES = 32 << 20
_AT_ONCE = 16


@dataclass(frozen=True)
class HttpRequest:
    endpoint: Endpoint  # for its headers and proxy
    url: str
    body: Json | None = None
    method: str | None = None  # by default POST with a body, and GET without


@dataclass(frozen=True)
class HttpResponse:
    status: int | None  # None: no answer
    body: bytes = b""
    timed_out: bool = False

    def json(self) -> Json:
        """The object in a successful answer, and an empty one for anything else."""
        try:
            value = msgspec.json.decode(self.body) if self.status == 200 else None
        except (ValueError, RecursionError):
            value = None
        return value if isinstance(value, dict) else {}


Fetch = Callable[[Target, Sequence[HttpRequest], float], list[HttpResponse]]


def fetch(target: Target, calls: Sequence[HttpRequest], timeout_s: float = 3) -> list[HttpResponse]:
    return run_async(_fetch_all(target, calls, timeout_s))


def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it on a new thread, since this one may already have an event loop, as in Jupyter."""
    return in_thread(lambda: asyncio.run(coroutine)).result()


def in_thread(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run `work` on a daemon thread, which unlike a pool's does not delay the program's exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result


async def _fetch_all(
    target: Target, calls: Sequence[HttpRequest], timeout_s: float
) -> list[HttpResponse]:
    secure = any(call.url.startswith("https:") for call in calls)
    connector = aiohttp.TCPConnector(ssl=tls_context(target) if secure else True, force_close=True)
    turn = asyncio.Semaphore(_AT_ONCE)

    async def ask(call: HttpRequest, headers: dict[str, str]) -> HttpResponse:
        method = call.method or ("GET" if call.body is None else "POST")
        url = URL(call.url, encoded=True)
        headers = {k: v for k, v in headers.items() if k.lower() != "content-type"}
        how: Json = {"headers": headers, "proxy": call.endpoint.proxy}
        async with session.request(
            method, url, json=call.body, allow_redirects=False, **how
        ) as got:
            body = bytearray()
            while len(body) < _MOST_BYTES and (chunk := await got.content.readany()):
                body += chunk
            return HttpResponse(got.status, bytes(body))

    async def one(call: HttpRequest) -> HttpResponse:
        try:
            async with turn, asyncio.timeout(timeout_s):
                got = await ask(call, call.endpoint.headers)
                if got.status == 401 and (key := call.endpoint.headers_after_401):
                    got = await ask(call, call.endpoint.headers | key)
                return got
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return HttpResponse(None, timed_out=isinstance(error, TimeoutError))

    unlimited = aiohttp.ClientTimeout()  # or its own 300 s would come before `timeout_s`
    async with aiohttp.ClientSession(connector=connector, timeout=unlimited) as session:
        return await asyncio.gather(*map(one, calls))
