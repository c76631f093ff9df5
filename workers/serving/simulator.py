"""A stand-in for a batching LLM server, for demos and tests.

It works in steps, as vLLM does. A step admits waiting requests while the batch has room, pays for
their prompts, and gives every sequence in the batch one token. So a long prompt delays everyone, a
full batch decodes more slowly, and load beyond that waits in a queue. A word is a token.
"""

import asyncio
import json
import signal
import sys
from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from workers.dialects.ask import text_of
from workers.orders import SIMULATOR, Json
from workers.serving.speeds import Speeds, parser

_MODEL = "simulated"
_WORDS = (" the", " storm", " of", " tokens", " rolls", " on")
_PREFILL_TOKENS_PER_STEP = 4096


@dataclass
class _Job:
    prompt_tokens: int
    wanted: int
    choices: int
    steps: asyncio.Queue[None] = field(default_factory=asyncio.Queue)
    made: int = 0
    abandoned: bool = False


class Simulator:
    def __init__(self, speeds: Speeds) -> None:
        self._speeds = speeds
        self._waiting: deque[_Job] = deque()
        self._running: list[_Job] = []
        self._work = asyncio.Event()
        self._prompt_tokens = self._output_tokens = 0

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
                    prefill, batch = prefill + job.prompt_tokens, batch + job.choices
            at_s += (speeds.step_ms + speeds.decode_ms * batch + speeds.prefill_ms * prefill) / 1000
            await asyncio.sleep(at_s - loop.time())
            self._prompt_tokens += prefill
            self._output_tokens += batch
            for job in self._running:
                job.made += 1
                job.steps.put_nowait(None)
            self._running = [j for j in self._running if j.made < j.wanted and not j.abandoned]

    async def complete(self, request: web.Request) -> web.StreamResponse:
        chat = request.path.endswith("/chat/completions")
        try:
            body = await request.json()
            texts = [m.get("content") for m in body["messages"]] if chat else [body["prompt"]]
            wanted = int(body.get("max_completion_tokens") or body.get("max_tokens") or 128)
            job = _Job(sum(len(text_of(t).split()) for t in texts), wanted, int(body.get("n") or 1))
        except (ValueError, KeyError, TypeError, AttributeError):
            return _error(400, "this is not a request of the OpenAI API")
        if len(self._waiting) >= self._speeds.max_queue:
            return _error(503, "the queue is full")
        self._waiting.append(job)
        self._work.set()
        try:
            if body.get("stream"):
                return await self._stream(request, job, chat, body.get("stream_options") or {})
            text = "".join([word async for word, _ in _words(job)])
            content = (
                {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            )
            return web.json_response(
                _event(job, range(job.choices), content, "length") | _usage(job)
            )
        finally:
            job.abandoned = True

    async def _stream(
        self, request: web.Request, job: _Job, chat: bool, options: Json
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            async for word, last in _words(job):
                content = {"delta": {"content": word}} if chat else {"text": word}
                finish = "length" if last else None
                await response.write(
                    _sse(_event(job, [i], content, finish) for i in range(job.choices))
                )
            usage = (
                [_event(job, [], {}, None) | _usage(job)] if options.get("include_usage") else []
            )
            await response.write_eof(_sse(usage) + b"data: [DONE]\n\n")
        except ConnectionError:
            pass
        return response

    async def metrics(self, _: web.Request) -> web.Response:
        values = {
            "num_requests_running": len(self._running),
            "num_requests_waiting": len(self._waiting),
            "prompt_tokens_total": self._prompt_tokens,
            "generation_tokens_total": self._output_tokens,
        }
        return web.Response(text="".join(f"simulator:{k} {v}\n" for k, v in values.items()))


async def _words(job: _Job) -> AsyncIterator[tuple[str, bool]]:
    for position in range(job.wanted):
        await job.steps.get()
        yield _WORDS[position % len(_WORDS)], position == job.wanted - 1


def _event(job: _Job, choices: Any, content: Json, finish: str | None) -> Json:
    listed = [{"index": index, **content, "finish_reason": finish} for index in choices]
    return {"id": f"sim-{id(job):x}", "model": _MODEL, "choices": listed}


def _usage(job: _Job) -> Json:
    prompt, output = job.prompt_tokens, job.wanted * job.choices
    counts = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
    return {"usage": counts}


def _sse(events: Any) -> bytes:
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


async def _models(_: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [{"id": _MODEL, "object": "model"}]})


async def _sign(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["Server"] = SIMULATOR


async def _serve(host: str, port: int, speeds: Speeds) -> None:
    simulator, app = Simulator(speeds), web.Application(client_max_size=1 << 28)
    app.on_response_prepare.append(_sign)
    app.add_routes(
        [
            web.post("/v1/chat/completions", simulator.complete),
            web.post("/v1/completions", simulator.complete),
            web.get("/v1/models", _models),
            web.get("/health", _models),
            web.get("/metrics", simulator.metrics),
        ]
    )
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


def serve(arguments: list[str]) -> None:
    options = vars(parser().parse_args(arguments))
    asyncio.run(_serve(options.pop("host"), options.pop("port"), Speeds(**options)))


if __name__ == "__main__":
    serve(sys.argv[1:])
