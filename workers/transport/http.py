"""HTTP framing for one response: bytes in, pieces of the body out."""

from functools import partial
from types import SimpleNamespace

import httptools

_LAST_CHUNK = b"0\r\n\r\n"
_CHUNKED_HEAD = b"HTTP/1.1 200 \r\ntransfer-encoding: chunked\r\n\r\n"


class Response:
    """httptools calls the `on_` methods. None in `pieces` marks the end of the body."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes | None] = []
        self.keep_alive = False
        self.error: str | None = None
        self.between_chunks = False  # the bytes so far end exactly at the end of an HTTP chunk
        self.on_body = self.pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Parse one read into `pieces`."""
        self.pieces.clear()
        self.between_chunks = False
        try:
            if self._parser is not None:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keep_alive, self.error = False, f"the response is not valid HTTP: {error}"
        # The parser reports a chunk only once its size line is whole, so look for a part of one.
        self.between_chunks &= data.endswith(b"\n")

    @property
    def framed(self) -> bool:
        """Whether the body has an end of its own, other than the connection's."""
        return b"content-length" in self.headers or b"transfer-encoding" in self.headers

    def ends_with(self, data: bytes) -> bool:
        """Whether these bytes, not yet parsed, end the body and leave the connection reusable."""
        chunked = self.headers.get(b"transfer-encoding") == b"chunked"
        if not (chunked and self.keep_alive and self.between_chunks and data.endswith(_LAST_CHUNK)):
            return False
        # A chunk's own bytes may look like the last chunk, so only their framing can tell.
        ends = list[None]()
        watcher = SimpleNamespace(on_message_complete=partial(ends.append, None))
        try:
            httptools.HttpResponseParser(watcher).feed_data(_CHUNKED_HEAD + data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return False
        return len(ends) == 1

    def release(self) -> None:
        """Drop the parser, which refers back to us, so that no garbage collection is needed."""
        self._parser = None

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.status is None:
            self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if self._parser is not None and self.status is None:
            if (status := self._parser.get_status_code()) >= 200:
                self.status, self.keep_alive = status, self._parser.should_keep_alive()
                # llama.cpp closes the connection after every stream, though it says keep-alive.
                # Through a tunnel, that would look as if it had dropped our next request.
                streams = b"transfer-encoding" in self.headers
                self.keep_alive &= not (streams and self.headers.get(b"server") == b"llama.cpp")
            else:
                self.headers.clear()

    def on_chunk_header(self) -> None:
        self.between_chunks = False

    def on_chunk_complete(self) -> None:
        self.between_chunks = True

    def on_message_complete(self) -> None:
        if self._parser is not None and self.status is not None:
            self.pieces.append(None)
