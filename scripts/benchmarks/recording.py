"""The recorder: how faithful a replay is, what it adds to a token's time, and its memory."""

import asyncio
import gc
import json
import multiprocessing
import re
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random

import aiohttp
import numpy as np
import pandas as pd
import uvloop

import tokenstorm
from scripts.benchmarks.options import Options
from scripts.benchmarks.speed import show
from tests.support.programs import cli, free_port, get, wait_for
from tests.support.recording import (
    TRAFFIC,
    WITH_USAGE,
    Model,
    Recorder,
    converse,
    prose,
    recorder,
    rows_in,
    text_in,
)
from tests.support.server import DONE, Exchange, Server, token, usage

_TOKENS_PER_S, _LONG_PROMPT_TOKENS = 50, 100_000
_AT_ONCE, _READINGS = 16, 10
_ROUTE, _HEADERS = "/v1/chat/completions", {"X-Request-Id": "1"}
_STAMP = re.compile(rb'"content": "(\d+)"')


def recording(options: Options) -> None:
    """The recorder's fidelity, its delay to a token, and its memory."""
    for name, part in {"fidelity": _fidelity, "delay": _delay, "memory": _memory}.items():
        if name in (options.only or name).split(","):
            part(options)


def _fidelity(options: Options) -> None:
    rows, sessions = {}, options.size(60, quick=2)
    for kind in options.size(TRAFFIC, quick=["short chats"]):
        with tempfile.TemporaryDirectory() as scratch:
            was = _recorded(kind, sessions, folder := Path(scratch)).totals
            now = _replayed(folder).totals
            result = tokenstorm.load(folder / "run")
            rows[kind] = {
                "requests": was["requests"],
                "replayed": now["requests"],
                "sessions": sessions,
                "replayed_sessions": result.records["conversation"].nunique(),
                "input_error_%": 100 * (now["input"] / was["input"] - 1),
                "output_error_%": 100 * (now["output"] / was["output"] - 1),
                "hits_%": 100 * was["hits"],
                "replayed_hits_%": 100 * now["hits"],
                "reported_ideal_%": 100 * result.summary["sessions"]["ideal_cache_hit_share"],
            }
    show("A recording, replayed on a server with an unbounded cache", pd.DataFrame(rows).T)


def _recorded(kind: str, sessions: int, folder: Path) -> Model:
    model, opener = Model(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with closing(Server(model.handle)) as server, recorder(server.url, folder) as running:

        def send(body: dict) -> str:
            data = json.dumps(body | WITH_USAGE).encode()
            with opener.open(
                urllib.request.Request(running.url + _ROUTE, data, _HEADERS)
            ) as answer:
                return text_in(answer.read().decode())

        converse(kind, sessions, send, seed=1)
        running.stop()
    return model


def _replayed(folder: Path) -> Model:
    model = Model()

    async def answer(exchange: Exchange) -> None:
        await (Model() if "probe" in exchange.id else model).handle(exchange)

    with closing(Server(answer)) as server:
        keys = f"target.url={server.url}", "tokenizer.mode=none", "cluster.clients=1"
        done = cli("run", *keys, f"dataset.path={folder}/trace.jsonl", f"output.dir={folder}/run")
    if not model.served:
        raise RuntimeError(done.stderr)
    return model


def _serve_stamps(port: int) -> None:
    """Each token is the time at which it was written."""

    event = token("0" * 19).encode()
    chunk = b"%x\r\n%b\r\n" % (len(event), event.replace(b"0" * 19, b"%019d"))

    async def answer(exchange: Exchange) -> None:
        server.seen.clear()
        loop, tokens = asyncio.get_running_loop(), exchange.body["max_tokens"]
        start_s, ended = loop.time(), loop.create_future()

        def write(number: int) -> None:
            exchange.writer.write(chunk % time.monotonic_ns())
            if number == tokens:
                ended.set_result(None)
            else:
                loop.call_at(start_s + number / _TOKENS_PER_S, write, number + 1)

        exchange.head()
        write(1)
        await ended
        exchange.write(token("", "length") + usage(300, tokens) + DONE)
        exchange.end()

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    server = Server(answer, {"/health": {}}, port=port)
    time.sleep(3600)


@contextmanager
def _recorded_stamps() -> Iterator[tuple[str, Recorder]]:
    gc.freeze()  # a collection, here or in the server, would pass for a delay
    url = f"http://127.0.0.1:{(port := free_port())}"
    (server := multiprocessing.Process(target=_serve_stamps, args=(port,))).start()
    try:
        wait_for(lambda: get(f"{url}/health"))
        with tempfile.TemporaryDirectory() as scratch, recorder(url, Path(scratch)) as running:
            yield url, running
    finally:
        server.kill()


def _body(prompt: str, tokens: int) -> bytes:
    messages = [{"role": "user", "content": prompt}]
    return json.dumps({"messages": messages, "max_tokens": tokens, "stream": True}).encode()


class _Stream(asyncio.Protocol):
    """Lighter than an HTTP client, which would take a third of a core from the recorder."""

    def __init__(self, delays_ms: list[float]) -> None:
        self._delays_ms, self.ended = delays_ms, asyncio.Event()

    def data_received(self, data: bytes) -> None:
        now_ns = time.monotonic_ns()
        self._delays_ms += [(now_ns - int(sent)) / 1e6 for sent in _STAMP.findall(data)]
        if data.endswith(b"0\r\n\r\n"):
            self.ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


async def _delays_ms(url: str, streams: int, seconds: int, long_prompts: int) -> list[float]:
    delays_ms: list[float] = []
    long_body, port = _body(prose(Random(0), _LONG_PROMPT_TOKENS), 1), int(url.rpartition(":")[2])

    async def stream(after_s: float, body: bytes) -> None:
        await asyncio.sleep(after_s)
        connect = asyncio.get_running_loop().create_connection
        transport, reader = await connect(lambda: _Stream(delays_ms), "127.0.0.1", port)
        head = (
            f"POST {_ROUTE} HTTP/1.1\r\nHost: it\r\nX-Request-Id: 1\r\nContent-Length: {len(body)}"
        )
        transport.write(f"{head}\r\n\r\n".encode() + body)
        await reader.ended.wait()
        transport.close()

    dice, usual = Random(0), _body("Count.", _TOKENS_PER_S * seconds)
    await asyncio.gather(
        *(stream(dice.random(), usual) for _ in range(streams)),
        *(stream(1 + second, long_body) for second in range(long_prompts)),
    )
    if len(delays_ms) < 0.99 * streams * _TOKENS_PER_S * seconds:
        raise RuntimeError(f"only {len(delays_ms):,} tokens came")
    return delays_ms


def _delay(options: Options) -> None:
    rows, (streams, seconds) = [], options.size((200, 10), quick=(1, 1))
    with _recorded_stamps() as (direct, running):
        for _ in range(options.repeats):
            for load, long_prompts in ("streams alone", 0), ("a long prompt a second", seconds):
                cpu_s = sum(running.process.cpu_times()[:2])
                (p50, p99), (p50_through, p99_through) = (
                    np.percentile(
                        uvloop.run(_delays_ms(url, streams, seconds, long_prompts)), [50, 99]
                    )
                    for url in (direct, running.url)
                )
                added = {"added_p50": p50_through - p50, "added_p99": p99_through - p99}
                added["recorder_cores"] = (sum(running.process.cpu_times()[:2]) - cpu_s) / seconds
                rows.append({"load": load, "direct_p99": p99, "through_p99": p99_through} | added)
    title = (
        f"From a token's write to its read, in ms: {streams} streams at {_TOKENS_PER_S} tokens/s"
    )
    show(title, pd.DataFrame(rows).groupby("load", sort=False).median())


async def _send(url: str, numbers: range) -> None:
    system, waiting = prose(Random(0), 200), iter(numbers)

    async def send() -> None:
        for number in waiting:
            body = _body(f"{system} {prose(Random(number), 100)}", 1)
            async with client.post(url + _ROUTE, data=body) as answer:
                await answer.read()

    async with aiohttp.ClientSession(headers=_HEADERS) as client:
        await asyncio.gather(*(send() for _ in range(_AT_ONCE)))


def _memory(options: Options) -> None:
    rows, each = {}, options.size(round(200_000 * options.share / _READINGS), quick=1)
    with _recorded_stamps() as (_, running):
        (helper,) = running.process.children()
        for sent in range(each, each * _READINGS + 1, each):
            uvloop.run(_send(running.url, range(sent - each, sent)))
            sizes = running.process.memory_info().rss, helper.memory_info().rss
            rows[sent] = {"proxy_mb": sizes[0] / 1e6, "helper_mb": sizes[1] / 1e6}
        running.stop()
        show(
            f"Memory, by the requests so far; {len(rows_in(running.trace)):,} were recorded",
            pd.DataFrame(rows).T,
        )
