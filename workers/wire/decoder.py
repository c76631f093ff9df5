"""The bytes of one HTTP response in, a `Reply` and a status out. No I/O, and it never raises."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from workers.dialects import Dialect
from workers.records import Status
from workers.wire.http import Response
from workers.wire.reply import Reply, error_message
from workers.wire.sse import EventParser

_BOM = b"\xef\xbb\xbf"
_EXCERPT_BYTES = 2000
_CLOSING_READS = 4  # the finish reason, usage, the end marker and the end of the body
_UNREADABLE = (ValueError, OverflowError, RecursionError)


class Decoder:
    """Call `feed` with the reads and `close` if the connection ends, until `outcome` is set."""

    def __init__(self, dialect: Dialect, max_bytes: int, choices: int = 1) -> None:
        self.http = Response()
        self.reply = Reply(choices)
        self.outcome: tuple[Status, str | None] | None = None
        self.reusable = False  # the response ended in a way that leaves the connection fit for more
        self.streamed = False  # the body is an event stream, not one JSON document
        self.overtaken: list[int] = []  # chunks that another event followed within their read
        self._dialect = dialect
        self._max_bytes = self._room = max_bytes
        self._events = 0
        self._sse = EventParser()
        self._inflater: zlib._Decompress | None = None
        self._body = bytearray()  # a whole body, or the first bytes of a stream

    def feed(self, reads: list[bytes], times_ns: list[int]) -> None:
        counts, pieces = self.http.feed(reads), self.http.pieces
        self._room -= sum(map(len, reads))
        # A stream's first and last few events are of special kinds. Those between rarely are.
        plain_until = len(counts) - (_CLOSING_READS if None in pieces else 0)
        position = taken = 0
        while position < len(counts) and self.outcome is None:
            if plain_until - position > 1 and self.reply.chunk_ns:
                until, plain_until = plain_until, 0
                if self._read_run(taken, counts[position:until], times_ns[position:until]):
                    position, taken = until, counts[until - 1]
                    continue
            self._read_pieces(pieces[taken : counts[position]], times_ns[position])
            position, taken = position + 1, counts[position]
        pieces.clear()
        if self.http.error is not None:
            self._end("stream_error", self.http.error)
        if self._room < 0:
            self._too_large()

    def close(self, *, clean: bool) -> None:
        """The connection has ended: by the server's FIN if `clean`, else by a reset."""
        if self.http.status is None:
            self._end("truncated", "the server closed the connection without answering")
        else:
            self._conclude(whole=clean and not self.http.framed)

    def _read_run(self, taken: int, counts: list[int], times_ns: list[int]) -> bool:
        """Try the fast path on a run of reads, given how many pieces there were after each.

        It must take merged reads too, or one stall would slow the decoding enough to cause more.
        """
        pieces = self.http.pieces[taken : counts[-1]]
        if counts == list(range(taken + 1, taken + 1 + len(counts))):
            return self._read_tokens(pieces, times_ns)
        first = len(self.reply.chunk_ns) - taken
        spans = list(zip([taken, *counts], counts, strict=False))
        shared_ns = [at for at, span in zip(times_ns, spans, strict=True) for _ in range(*span)]
        if not self._read_tokens(pieces, shared_ns):
            return False
        self.overtaken += [first + piece for start, end in spans for piece in range(start, end - 1)]
        return True

    def _read_tokens(self, pieces: list[Any], times_ns: list[int]) -> bool:
        """The fast path: pieces of one plain token each, decoded as one JSON array.

        Returns False, having changed nothing, if they are anything else.
        """
        read = self._dialect.read_tokens
        if read is None or not self._sse.idle or self._inflater or self.reply.done:
            return False
        joined = b",".join(pieces) if self.streamed and None not in pieces else b""
        array = joined.replace(b"\n\n,data: ", b",")
        one_event_each = len(joined) - len(array) == 8 * (len(pieces) - 1)
        one_line = array.find(b"\n") == len(array) - 2 and b"\r" not in array
        if not (
            one_event_each and one_line and array.startswith(b"data: ") and array[-1:] == b"\n"
        ):
            return False
        try:
            return read(self.reply, b"[%b]" % array[6:], times_ns)
        except _UNREADABLE:
            return False

    def _read_pieces(self, pieces: list[bytes | None], at_ns: int) -> None:
        """Interpret what one read brought."""
        reply = self.reply
        reply.now_ns = at_ns
        chunks, events = len(reply.chunk_ns), self._events
        for piece in pieces:
            if self.outcome is not None:
                break
            if piece is None:
                self._conclude(whole=True)
                self.reusable = self.http.keep_alive
            else:
                self._content(self._inflate(piece))
        if self._events - events > 1:
            ends_in_chunk = self._events - events == len(reply.chunk_ns) - chunks
            self.overtaken += range(chunks, len(reply.chunk_ns) - ends_in_chunk)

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
