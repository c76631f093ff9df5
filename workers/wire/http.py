"""HTTP framing for one response: bytes in, pieces of the body out."""

import httptools


class Response:
    """httptools calls the `on_` methods. None in `pieces` marks the end of the body."""

    def __init__(self) -> None:
        self.status: int | None = None
        self.headers: dict[bytes, bytes] = {}
        self.pieces: list[bytes | None] = []
        self.keep_alive = False
        self.error: str | None = None
        self.on_body = self.pieces.append
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def feed(self, reads: list[bytes]) -> list[int]:
        """Parse some reads, and return how many `pieces` there were after each."""
        pieces, counts = self.pieces, []
        pieces.clear()
        try:
            if self._parser is not None:
                parse = self._parser.feed_data
                for data in reads:
                    parse(data)
                    counts.append(len(pieces))
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.keep_alive, self.error = False, f"the response is not valid HTTP: {error}"
            counts.append(len(pieces))
        return counts

    @property
    def framed(self) -> bool:
        """Whether the body has an end of its own, other than the connection's."""
        return b"content-length" in self.headers or b"transfer-encoding" in self.headers

    def release(self) -> None:
        """Drop the parser, which refers back to us, so that no garbage collection is needed."""
        self._parser = None

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.status is None:
            self.headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if self._parser is not None and self.status is None:
            if (status := self._parser.get_status_code()) >= 200:
                self.status = status
            else:
                self.headers.clear()

    def on_message_complete(self) -> None:
        if self._parser is not None and self.status is not None:
            self.keep_alive = self._parser.should_keep_alive()
            self.pieces.append(None)
