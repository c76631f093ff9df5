"""A scripted HTTP server on a real socket, with full control of every byte and when it leaves."""

import asyncio
import json
import socket
import struct
import threading
import time
from dataclasses import dataclass, field


def event(payload):
    return f"data: {json.dumps(payload)}\n\n"


def token(text, finish=None, index=0):
    return event(
        {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": finish}]}
    )


def usage(prompt, output, **more):
    return event(
        {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output, **more}}
    )


DONE = "data: [DONE]\n\n"


class Received:
    """What a script reads from a request's `id` and `body`, in real time or virtual."""

    @property
    def index(self):
        return int(self.id.rpartition("-")[2])

    @property
    def prompt(self):
        return self.body.get("prompt") or self.body["messages"][-1]["content"]


@dataclass
class Exchange(Received):
    """One request, and the means to answer it."""

    method: str
    path: str
    headers: dict
    body: dict
    writer: asyncio.StreamWriter
    reader: asyncio.StreamReader
    reused: bool
    arrived: float = field(default_factory=time.time)
    written: list = field(default_factory=list)  # the time of each write to the body

    @property
    def id(self):
        return self.headers.get("x-request-id", "")

    def head(self, status=200, content_type="text/event-stream", **headers):
        headers = {"Content-Type": content_type, "Transfer-Encoding": "chunked"} | headers
        lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items() if value]
        self.writer.write("\r\n".join([f"HTTP/1.1 {status} X", *lines, "", ""]).encode())

    def write(self, data):
        data = data.encode() if isinstance(data, str) else data
        self.written.append(time.time())
        if data and not self.writer.is_closing():
            self.writer.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end(self):
        if not self.writer.is_closing():
            self.writer.write(b"0\r\n\r\n")

    def reply(self, status, body, content_type="application/json", **headers):
        self.head(status, content_type, **headers)
        self.write(body if isinstance(body, str | bytes) else json.dumps(body))
        self.end()

    def reset(self):
        linger = struct.pack("ii", 1, 0)
        self.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.writer.transport.abort()

    async def stream(self, tokens=None, first_s=0.02, gap_s=0.005, counted=True, **headers):
        tokens = (
            tokens or self.body.get("max_tokens") or self.body.get("max_completion_tokens") or 4
        )
        self.head(**headers)
        for position in range(tokens):
            await asyncio.sleep(gap_s if position else first_s)
            self.write(token(f" w{position}", "length" if position == tokens - 1 else None))
        prompt = len(str(self.prompt).split())
        self.write((usage(prompt, tokens) if counted else "") + DONE)
        self.end()


class Server:
    """`handler` answers the load and the probe; `routes` maps any other path to a JSON body."""

    def __init__(self, handler=Exchange.stream, routes=None, host="127.0.0.1", tls=None, port=0):
        self.seen = []
        self.connections = 0
        self._handler, self._routes = handler, routes or {}
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(
            asyncio.start_server(self._serve, host, port, ssl=tls, backlog=1024, limit=1 << 20)
        )
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"http{'s' if tls else ''}://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    @property
    def load(self):
        """The requests of the load, without the probe's, in plan order."""
        return sorted((e for e in self.seen if "probe" not in e.id), key=lambda e: e.index)

    def die(self):
        def drop_everything():
            self._listener.close()
            for writer in self._writers:
                writer.transport.abort()

        self._loop.call_soon_threadsafe(drop_everything)

    def close(self):
        async def finish():
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        self.die()
        asyncio.run_coroutine_threadsafe(finish(), self._loop).result(10)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader, writer):
        self.connections += 1
        self._writers.add(writer)
        reused = False
        try:
            while not writer.is_closing():
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {k.lower(): v for k, _, v in (line.partition(": ") for line in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                method, path, _ = first.split()
                form = headers.get("content-type", "").startswith("multipart")
                body = {"form": body} if form else json.loads(body or "{}")
                exchange = Exchange(method, path, headers, body, writer, reader, reused)
                if exchange.id or method == "CONNECT":
                    self.seen.append(exchange)
                    await self._handler(exchange)
                elif (answer := self._routes.get(path)) is not None:
                    exchange.reply(200, answer(exchange) if callable(answer) else answer)
                else:
                    exchange.reply(404, {"error": "no such route"})
                reused = True
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            self._writers.discard(writer)
            writer.close()
