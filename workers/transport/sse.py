"""Server-sent events, as the WHATWG HTML standard frames them, in time linear in the bytes."""


class EventParser:
    """Bytes in, `(name, data)` pairs out. An event is complete at its blank line."""

    __slots__ = ("_after_cr", "_data", "_data_bytes", "_line", "_name", "idle")

    def __init__(self) -> None:
        self.idle = True  # between events, with nothing held back
        self._line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._name = b""
        self._after_cr = False

    @property
    def held_bytes(self) -> int:
        return len(self._line) + self._data_bytes

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if not chunk:
            return []
        if self.idle and chunk[:6] == b"data: " and chunk[-2:] == b"\n\n" and b"\r" not in chunk:
            each = chunk[6:-2].split(b"\n\ndata: ")
            if chunk.count(b"\n") == 2 * len(each):  # the usual case: whole events of one line
                return [(b"", data) for data in each]
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        *lines, rest = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest

        events = []
        for line in lines:
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                self._name, self._data, self._data_bytes = b"", [], 0
                continue
            field, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if field == b"data":
                self._data.append(value)
                self._data_bytes += len(line)
            elif field == b"event":
                self._name = value
            elif field == b"error":  # outside the standard, but older llama.cpp reports errors so
                events.append((b"error", value))
        self.idle = not (self._line or self._data or self._name or self._after_cr)
        return events
