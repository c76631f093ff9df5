"""Small requests beside the load: model lists, token counts, health and metrics. None may fail a run."""

import asyncio
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from workers.orders import Endpoint, Json, Target
from workers.wire.pool import tls_context

T = TypeVar("T")
_MOST_BYTES = 32 << 20
_AT_ONCE = 16


@dataclass(frozen=True)
class Call:
    endpoint: Endpoint  # for its headers and proxy
    url: str
    body: Json | None = None


@dataclass(frozen=True)
class Answer:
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


def fetch(target: Target, calls: Sequence[Call], timeout_s: float = 3) -> list[Answer]:
    return run_async(_fetch_all(target, calls, timeout_s))


def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a thread of its own, since ours may have a loop already, as in Jupyter."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(asyncio.run(coroutine))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()


async def _fetch_all(target: Target, calls: Sequence[Call], timeout_s: float) -> list[Answer]:
    secure = any(call.url.startswith("https:") for call in calls)
    connector = aiohttp.TCPConnector(ssl=tls_context(target) if secure else True, force_close=True)
    turn = asyncio.Semaphore(_AT_ONCE)

    async def one(call: Call) -> Answer:
        try:
            async with (
                turn,
                asyncio.timeout(timeout_s),
                session.request(
                    "GET" if call.body is None else "POST",
                    URL(call.url, encoded=True),
                    json=call.body,
                    headers=call.endpoint.headers,
                    proxy=call.endpoint.proxy,
                    allow_redirects=False,
                ) as response,
            ):
                body = bytearray()
                while len(body) < _MOST_BYTES and (chunk := await response.content.readany()):
                    body += chunk
                return Answer(response.status, bytes(body))
        except TimeoutError:
            return Answer(None, timed_out=True)
        except (aiohttp.ClientError, OSError, ValueError):
            return Answer(None)

    async with aiohttp.ClientSession(connector=connector) as session:
        return await asyncio.gather(*map(one, calls))
