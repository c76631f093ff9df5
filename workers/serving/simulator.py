"""A stand-in for a batching LLM server, for demos and tests.

It works in steps, as vLLM does. A step admits waiting requests while the batch has room, pays for
their prompts, and gives every sequence in the batch one token. So a long prompt delays everyone, a
full batch decodes more slowly, and load beyond that waits in a queue. A word is a token, and what a
prefix cache of finite size holds of a prompt is not paid for.
"""

import asyncio
import json
import random
import signal
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from aiohttp import web

from workers.dialects.query import text_of
from workers.model.canary import ASKING
from workers.model.target import SIMULATOR, Json
from workers.serving.prefix_cache import PrefixCache, blocks_of

_MODEL = "simulated"
_WORDS = (" the", " storm", " of", " tokens", " rolls", " on")
_PREFILL_TOKENS_PER_STEP = 4096


@dataclass
class _Job:
    prompt: list[str]
    wanted: int
    choices: int
    steps: asyncio.Queue[None] = field(default_factory=asyncio.Queue)
    made: int = 0
    abandoned: bool = False
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    opening: str = ""  # what its answer begins with: a code that it was asked to repeat
    prefilled: bool = False  # by another server


class Simulator:
    def __init__(self, speeds: Namespace) -> None:
        self._speeds = speeds
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._work = asyncio.Event()
        self._random, self._last_code = random.Random(), ""
        self._cache = PrefixCache(speeds.cache_tokens)
        self._prompt_tokens = self._cached_tokens = self._output_tokens = 0

    async def step_forever(self) -> None:
        speeds, loop, at_s = self._speeds, asyncio.get_running_loop(), 0.0
        while True:
            if not (self._running or self._waiting):
                self._work.clear()
                await self._work.wait()
                at_s = loop.time()
            prefill, batch = 0, sum(job.choices for job in self._running)
            while self._waiting and batch < speeds.max_batch and prefill < _PREFILL_TOKENS_PER_STEP:
                if not (job := self._waiting.popleft()).abandoned:
                    self._running.append(job)
                    job.cached = min(self._cache.hits(job.blocks), max(0, len(job.prompt) - 1))
                    self._cache.add(job.blocks)
                    self._go_wrong(job, busy=batch > 0)
                    self._prompt_tokens += len(job.prompt)
                    self._cached_tokens += job.cached
                    prefill, batch = (
                        prefill + (len(job.prompt) - job.cached) * (not job.prefilled),
                        batch + job.choices,
                    )
            at_s += (speeds.step_ms + speeds.decode_ms * batch + speeds.prefill_ms * prefill) / 1000
            await asyncio.sleep(at_s - loop.time())
            self._output_tokens += batch
            for job in self._running:
                job.made += 1
                job.steps.put_nowait(None)
                if job.made == job.wanted:
                    answer = [word.strip() for word in islice(cycle(_WORDS), job.wanted)]
                    self._cache.add(blocks_of(job.prompt + answer, job.blocks))
            self._running = [j for j in self._running if j.made < j.wanted and not j.abandoned]

    def _go_wrong(self, job: _Job, *, busy: bool) -> None:
        """As an engine does whose batches have a bug."""
        own = job.opening
        if busy and self._random.random() < self._speeds.corrupt:
            job.opening = " garbled"
        elif busy and self._random.random() < self._speeds.swap:
            job.opening = self._last_code
        self._last_code = own or self._last_code

    async def reset_cache(self, _: web.Request) -> web.Response:
        self._cache.clear()
        return web.json_response({"success": True})

    async def complete(self, request: web.Request) -> web.StreamResponse:
        chat = request.path.endswith("/chat/completions")
        try:
            body = await request.json()
            texts = [m.get("content") for m in body["messages"]] if chat else [body["prompt"]]
            wanted = int(body.get("max_completion_tokens") or body.get("max_tokens") or 128)
            words = " ".join(map(text_of, texts)).split()
            job = _Job(words, wanted, int(body.get("n") or 1), blocks=blocks_of(words))
            if asked := ASKING.search(text_of(texts[-1])[-200:]):
                job.opening, job.wanted = f" {asked[1]}", wanted if body.get("ignore_eos") else 1
            job.prefilled = bool((body.get("kv_transfer_params") or {}).get("do_remote_prefill"))
        except (ValueError, LookupError, TypeError, AttributeError):
            return _error(400, "this is not a request of the OpenAI API")
        if len(self._waiting) >= self._speeds.max_queue:
            return _error(503, "the queue is full")
        self._waiting.append(job)
        self._work.set()
        try:
            if body.get("stream"):
                return await self._stream(request, job, chat, body.get("stream_options") or {})
            text = "".join([word async for word, _ in _words(job)])
            said = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            whole = _event(job, range(job.choices), said, "length") | _usage(job)
            handed_on = {"kv_transfer_params": {"do_remote_prefill": True}}
            return web.json_response(whole | (handed_on if body.get("kv_transfer_params") else {}))
        finally:
            job.abandoned = True

    async def _stream(
        self, request: web.Request, job: _Job, chat: bool, options: Json
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            async for word, last in _words(job):
                content = {"delta": {"content": word}} if chat else {"text": word}
                finish = "length" if last else None
                events = (_event(job, [i], content, finish) for i in range(job.choices))
                await response.write(_sse(events))
            usage = _sse([_event(job, [], {}, None) | _usage(job)])
            await response.write_eof(
                (usage if options.get("include_usage") else b"") + b"data: [DONE]\n\n"
            )
        return response

    async def metrics(self, _: web.Request) -> web.Response:
        values = {
            "num_requests_running": len(self._running),
            "num_requests_waiting": len(self._waiting),
            "prompt_tokens_total": self._prompt_tokens,
            "generation_tokens_total": self._output_tokens,
            "prefix_cache_hits_total": self._cached_tokens,
        }
        return web.Response(text="".join(f"simulator:{k} {v}\n" for k, v in values.items()))


async def _words(job: _Job) -> AsyncIterator[tuple[str, bool]]:
    for position in range(job.wanted):
        await job.steps.get()
        word = _WORDS[position % len(_WORDS)]
        yield word if position else job.opening or word, position == job.wanted - 1


def _event(job: _Job, choices: Any, content: Json, finish: str | None) -> Json:
    listed = [{"index": index, **content, "finish_reason": finish} for index in choices]
    return {"id": f"sim-{id(job):x}", "model": _MODEL, "choices": listed}


def _usage(job: _Job) -> Json:
    prompt, output = len(job.prompt), job.wanted * job.choices
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": job.cached}}}


def _sse(events: Any) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": _MODEL, "object": "model"}]})


async def _sign(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = SIMULATOR


async def serve(options: Namespace) -> None:
    host, port = options.host, options.port
    simulator, app = Simulator(options), web.Application(client_max_size=1 << 28)
    app.on_response_prepare.append(_sign)
    for route in ("/v1/chat/completions", "/v1/completions"):
        app.router.add_post(route, simulator.complete)
    for route in ("/v1/models", "/health"):
        app.router.add_get(route, _models)
    app.router.add_get("/metrics", simulator.metrics)
    app.router.add_post("/reset_prefix_cache", simulator.reset_cache)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    shown = f"[{host}]" if ":" in host else host
    print(f"Simulating an LLM server at http://{shown}:{runner.addresses[0][1]}", flush=True)
    stepping = asyncio.create_task(simulator.step_forever())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stepping.cancel)
    await asyncio.wait([stepping])
    await runner.cleanup()


_SPEEDS = {  # and their defaults
    "step-ms": (10.0, "the fixed cost of a step"),
    "decode-ms": (0.15, "added for each sequence in the batch"),
    "prefill-ms": (0.03, "added for each prompt token"),
    "max-batch": (64, "sequences that decode at once"),
    "max-queue": (10_000, "waiting requests; more get a 503"),
    "cache-tokens": (500_000, "the size of the prefix cache"),
    "corrupt": (0.0, "the share of answers that are garbled, while others are in the batch"),
    "swap": (0.0, "the share that get another request's opening then"),
}


def parser() -> ArgumentParser:
    made = ArgumentParser("tokenstorm simulate", description="Serve a simulated LLM.")
    add = made.add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_within(int, 0, 65535), default=8000, help="0 picks a free one")
    for name, (default, about) in _SPEEDS.items():
        kind = (
            _within(int, "cache" not in name, 10**9)
            if isinstance(default, int)
            else _within(float, 0, 10**9)
        )
        add(f"--{name}", type=kind, default=default, metavar="N", help=f"{about} ({default})")
    return made


def _within(kind: Callable[[str], float], least: int, most: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise ArgumentTypeError(f"must be from {least} to {most}")
        return value

    return number


if __name__ == "__main__":
    asyncio.run(serve(parser().parse_args()))
