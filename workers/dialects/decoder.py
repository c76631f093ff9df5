"""The bytes of one HTTP response in, a `Reply` and a status out. No I/O, and it never raises."""

import json
import zlib
from collections.abc import Callable

from workers.dialects import Dialect, patterns
from workers.dialects.reply import Reply, error_message
from workers.model.record import Status
from workers.transport import repeats
from workers.transport.connection import Reads
from workers.transport.http import Response
from workers.transport.interface import Skim
from workers.transport.sse import EventParser

_BOM = b"\xef\xbb\xbf"
_EXCERPT_BYTES = 2000
_MOST_MISSES = 8  # stop learning patterns once they outnumber their matches by this many
_UNREADABLE = (ValueError, OverflowError, RecursionError)


class Decoder:
    """Call `feed` with the reads and `close` if the connection ends, until `outcome` is set."""

    def __init__(
        self, dialect: Dialect, max_bytes: int, choices: int = 1, skim: Skim = repeats.skim
    ) -> None:
        self.http = Response()
        self.reply = Reply(choices)
        self.outcome: tuple[Status, str | None] | None = None
        self.reusable = False  # the response has ended, and its connection can take another request
        self.streamed = False  # the body is an event stream, not one JSON document
        self.overtaken: list[int] = []  # chunks that another event followed within their read
        self._dialect = dialect
        self._max_bytes = max_bytes
        self._events = self._head_bytes = 0
        self._sse = EventParser()
        self._inflater: zlib._Decompress | None = None
        self._body = bytearray()  # a whole body, or the first bytes of a stream

        # The last event if it was just one token, or the pattern that was learnt from it.
        self._last: bytes | patterns.Pattern | None = None
        self._skim, self._tries = skim, _MOST_MISSES

    def feed(self, reads: Reads) -> None:
        http, marks, read = self.http, reads.marks, 0
        while 3 * read < len(marks) and self.outcome is None and http.error is None:
            if self._last is not None and (after := self._take_repeats(reads, read)):
                read = after
                continue
            http.feed(data := reads.data[marks[3 * read - 3] if read else 0 : marks[3 * read]])
            if http.status is None:
                self._head_bytes += len(data)
            self.reply.now_ns, self._last = marks[3 * read + 1], None
            if http.pieces:
                self._read_pieces(http.pieces)
            read += 1
        http.pieces.clear()
        if self.http.error is not None:
            self._end("stream_error", self.http.error)
        if self._room < 0:
            self._too_large()

    @property
    def _room(self) -> int:
        """Bytes left under the limit. Only what we keep counts: SGLang resends all its text."""
        held = self._head_bytes + len(self._body) + self._sse.held_bytes + self.reply.held_bytes
        return self._max_bytes - held

    def close(self, *, clean: bool) -> None:
        """The connection has ended: by the server's FIN if `clean`, else by a reset."""
        if self.http.status is None:
            self._end("truncated", "the server closed the connection without answering")
        else:
            self._conclude(whole=clean and not self.http.framed)

    def _take_repeats(self, reads: Reads, read: int) -> int | None:
        """The fast path. Returns the first read that it did not take, if it took any."""
        pattern, varying, first = self._last, self._dialect.varying, len(self.reply.chunk_ns)
        if isinstance(pattern, bytes):
            if varying is None or self._tries <= 0:
                return None
            self._tries -= 1
            pattern = self._last = varying.learn(pattern, self.reply)
        if pattern is None or (run := self._skim(pattern.framed, reads, read)) is None:
            return None
        if not patterns.apply(pattern, run, self.reply):
            self._tries = 0  # or else every later read would skim the same events again
            return None
        self._tries += len(run.times_ns)
        self.overtaken += [first + event for event in run.overtaken]
        return run.next_read

    def _read_pieces(self, pieces: list[bytes | None]) -> None:
        """Interpret what one read brought."""
        reply = self.reply
        chunks, events = len(reply.chunk_ns), self._events
        if None in pieces:
            if body := b"".join(filter(None, pieces[: pieces.index(None)])):
                self._content(self._inflate(body))
            if self.outcome is None:
                self._conclude(whole=True)
                self.reusable = self.http.keep_alive
        else:
            for piece in filter(None, pieces):
                if self.outcome is None:
                    self._read_piece(piece)
        if self._events - events > 1:
            ends_in_chunk = self._events - events == len(reply.chunk_ns) - chunks
            self.overtaken += range(chunks, len(reply.chunk_ns) - ends_in_chunk)

    def _read_piece(self, piece: bytes) -> None:
        """Also note whether the next events may be skimmed as repeats of it."""
        reply, idle = self.reply, self._sse.idle and self.streamed and self._inflater is None
        alone = self._events + 1, len(reply.chunk_ns) + 1, len(reply.totals)
        self._content(self._inflate(piece))
        token = idle and alone == (self._events, len(reply.chunk_ns), len(reply.totals))
        whole = self._sse.idle and self.http.between_chunks and not reply.done
        self._last = piece if token and whole else None

    def _inflate(self, body: bytes) -> bytes:
        encoding = self.http.headers.get(b"content-encoding", b"identity").lower()
        if encoding == b"identity":
            return body
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            name = encoding.decode(errors="replace")
            self._end("stream_error", f'the body is compressed with "{name}", which we do not read')
            return b""
        self._inflater = self._inflater or zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            inflated = self._inflater.decompress(body, max(self._room, 0) + len(body) + 1)
        except zlib.error as error:
            self._end("stream_error", f"the compressed body is damaged: {error}")
            return b""
        if self._inflater.unconsumed_tail:
            self._too_large()
        return inflated

    def _content(self, content: bytes) -> None:
        if not self.streamed and not self._body and content[:5] == b"data:" and self._succeeded:
            self.streamed = True
            self._body += content[:_EXCERPT_BYTES]
        elif not self.streamed:
            self._body += content
            if not self._succeeded:
                return
            # Servers mislabel content types, so the first character tells a stream from a document.
            opening = bytes(self._body[:_EXCERPT_BYTES]).removeprefix(_BOM).lstrip()[:1]
            if opening in (b"", b"{", b"[", b"<") or _BOM.startswith(self._body):
                return
            self.streamed = True
            content = bytes(self._body.removeprefix(_BOM))
            del self._body[_EXCERPT_BYTES:]
        for name, data in self._sse.feed(content):
            self._event(name, data)

    def _event(self, name: bytes, data: bytes) -> None:
        reply = self.reply
        self._events += 1
        if reply.done or self.outcome is not None:
            return
        if name == b"error":
            reply.fail(data)
        elif (data := data.strip()) == b"[DONE]":
            reply.done = True
        elif data.startswith(b"{") or (data and name in (b"", b"message")):
            self._read(self._dialect.read_event, data)  # a named event that is not JSON is a ping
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
        return self.http.status is not None and self.http.status < 300

    def _conclude(self, *, whole: bool) -> None:
        reply = self.reply
        if self.outcome is not None:
            return
        if not self._succeeded:
            self._end("http_error", error_message(bytes(self._body)))
            return
        if whole and not self.streamed and self._body.strip():
            self._read(self._dialect.read_whole, bytes(self._body.removeprefix(_BOM)))
        elif whole and not self._sse.idle and reply.finished:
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
