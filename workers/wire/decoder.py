"""The bytes of one HTTP response in, a `Reply` and a status out. No I/O, and it never raises."""

import json
import zlib
from collections.abc import Callable

import httptools

from workers.dialects import Dialect
from workers.records import Status
from workers.wire.reply import Reply, error_message
from workers.wire.sse import EventParser

_BOM = b"\xef\xbb\xbf"
_EXCERPT_BYTES = 2000
_UNREADABLE = (ValueError, OverflowError, RecursionError)


class Decoder:
    """Call `feed` for each read and `close` if the connection ends, until `outcome` is set."""

    def __init__(self, dialect: Dialect, max_bytes: int) -> None:
        self.reply = Reply()
        self.outcome: tuple[Status, str | None] | None = None
        self.http_status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.reusable = False  # the response ended in a way that leaves the connection fit for more
        self.streamed = False  # the body is an event stream, not one JSON document
        self.events = 0
        self._dialect = dialect
        self._read_event = dialect.read_event
        self._max_bytes = self._room = max_bytes
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._sse = EventParser()
        self._inflater: zlib._Decompress | None = None
        self._body = bytearray()  # a whole body, or the first bytes of a stream
        self._plain_stream = False

    def feed(self, data: bytes, at_ns: int) -> None:
        if self._parser is None:
            return
        self.reply.now_ns = at_ns
        self._room -= len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.reusable = False
            self._end("stream_error", f"the response is not valid HTTP: {error}")
        if self._room < 0:
            self._too_large()

    def close(self, *, clean: bool) -> None:
        """The connection has ended: by the server's FIN if `clean`, else by a reset."""
        framed = b"content-length" in self.headers or b"transfer-encoding" in self.headers
        if self.http_status is None:
            self._end("truncated", "the server closed the connection without answering")
        else:
            self._conclude(whole=clean and not framed)

    def release(self) -> None:
        """Drop the parser, which refers back to us, so that no garbage collection is needed."""
        self._parser = None

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.http_status is None:
            self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if self._parser is None or self.http_status is not None:
            return
        if (status := self._parser.get_status_code()) < 200:
            self.headers.clear()
            return
        self.http_status = status
        encoding = self.headers.get(b"content-encoding", b"identity").lower()
        if encoding in (b"gzip", b"x-gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        elif encoding != b"identity":
            name = encoding.decode(errors="replace")
            self._end("stream_error", f'the body is compressed with "{name}", which we do not read')

    def on_body(self, body: bytes) -> None:
        # Nearly every call brings exactly one event of one line, which needs no parser.
        if (
            self._plain_stream
            and body.find(b"\n") == len(body) - 2
            and body[-1] == 10
            and body.startswith(b"data: {")
            and 13 not in body
            and self._sse.idle
        ):
            self._event(b"", body[6:-2])
        elif self.outcome is None:
            self._content(self._inflate(body))

    def on_message_complete(self) -> None:
        if self._parser is not None and self.http_status is not None:
            self.reusable = self.outcome is None and self._parser.should_keep_alive()
            self._conclude(whole=True)

    def _inflate(self, body: bytes) -> bytes:
        if self._inflater is None:
            return body
        try:
            inflated = self._inflater.decompress(body, max(self._room + len(body), 0) + 1)
        except zlib.error as error:
            self._end("stream_error", f"the compressed body is damaged: {error}")
            return b""
        self._room -= len(inflated) - len(body)
        if self._room < 0:
            self._too_large()
        return inflated

    def _content(self, content: bytes) -> None:
        if not self.streamed:
            self._body += content
            if not self._succeeded:
                return
            # Servers mislabel their content types, so the first character decides.
            opening = bytes(self._body[:_EXCERPT_BYTES]).removeprefix(_BOM).lstrip()[:1]
            if opening in (b"", b"{", b"[", b"<") or _BOM.startswith(self._body):
                return
            self.streamed = True
            self._plain_stream = self._inflater is None
            content = bytes(self._body.removeprefix(_BOM))
            del self._body[_EXCERPT_BYTES:]
        for name, data in self._sse.feed(content):
            self._event(name, data)

    def _event(self, name: bytes, data: bytes) -> None:
        reply = self.reply
        self.events += 1
        if reply.done or self.outcome is not None:
            return
        if name == b"error":
            reply.fail(data)
        elif data.startswith(b"{"):
            self._read(self._read_event, data)
        elif (data := data.strip()) == b"[DONE]":
            reply.done = True
        elif data.startswith(b"{") or (data and name in (b"", b"message")):
            self._read(self._read_event, data)  # a named event that is not JSON is a ping
        if reply.error is not None:
            self._end("stream_error", reply.error)

    def _read(self, read: Callable[[Reply, bytes], None], data: bytes) -> None:
        try:
            read(self.reply, data)
        except _UNREADABLE:
            try:
                read(self.reply, _repair(data))
            except _UNREADABLE as error:
                self.reply.fail(f"unreadable answer ({error}): {_excerpt(data)}")

    @property
    def _succeeded(self) -> bool:
        return self.http_status is not None and 200 <= self.http_status < 300

    def _conclude(self, *, whole: bool) -> None:
        reply = self.reply
        if self.outcome is not None:
            return
        if not self._succeeded:
            self._end("http_error", error_message(bytes(self._body)))
            return
        if whole and not self.streamed and self._body.strip():
            self._read(self._dialect.read_whole, bytes(self._body.removeprefix(_BOM)))
        elif whole and reply.finished:
            self._take_unterminated_event()

        if reply.error is not None:
            self._end("stream_error", reply.error)
        elif reply.finished and (whole or reply.done):
            self._end("ok", None)
        elif not whole:
            self._end("truncated", "the connection dropped in the middle of the response")
        elif reply.choices:
            self._end("truncated", "the stream ended before it had finished")
        else:
            self._end("truncated", f"the response holds no output: {_excerpt(self._body)}")

    def _take_unterminated_event(self) -> None:
        """Usage or an error may still follow the finish, in an event that lacks its blank line."""
        for name, data in self._sse.feed(b"\n\n"):
            try:
                _repair(data)
            except _UNREADABLE:
                continue
            self._event(name, data)

    def _too_large(self) -> None:
        limit = f"{self._max_bytes / 2**20:g} MB"
        self._end("stream_error", f"the response passed {limit}; raise target.max_response_mb")

    def _end(self, status: Status, error: str | None) -> None:
        self.outcome = self.outcome or (status, error)


def _repair(data: bytes) -> bytes:
    """Strict JSON from what servers also send: NaN, broken UTF-8 and halves of surrogate pairs."""
    value = json.loads(data.decode(errors="replace"), parse_constant=lambda _: None, strict=False)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def _excerpt(data: bytes | bytearray) -> str:
    return data[:_EXCERPT_BYTES].decode(errors="replace").strip() or "(empty)"
