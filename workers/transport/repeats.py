"""Skims events that repeat the one before, but for their text and some digits.

Nearly every event of a stream is such a repeat, and parsing each would be most of a client's work.
A *pattern* is one event, framing included, in which single bytes stand for the parts that may vary.
A read that is nothing but whole HTTP chunks of such events is taken without any parser seeing it,
which leaves the parsers as they were: between chunks, and between events.

native/repeats.c does the same in C.
"""

import re
from array import array

from msgspec import Struct

from workers.transport.connection import Reads

TEXT = b"\1"  # a JSON string's content, which is kept. Two in one event must be equal.
COUNT = b"\2"  # a whole number, which is kept
DIGITS = b"\3"  # a whole number that is ignored
WORD = b"\4"  # a string of plain ASCII that is ignored
NUMBER = rb"0|[1-9][0-9]{0,17}"
VARYING = {
    TEXT: re.compile(rb'(?:[^"\\\0-\x1f]|\\[^\0-\x1f])++(?=")'),
    COUNT: re.compile(NUMBER),
    DIGITS: re.compile(NUMBER),
    WORD: re.compile(rb"[ !#-\[\]-~]*"),
}
_split_pattern = re.compile(rb"([\1-\4])").split
_chunk_head = re.compile(rb"([0-9a-fA-F]{1,6})\r\n").match


class Run(Struct, gc=False):
    """Some events in a row that repeat a pattern."""

    next_read: int
    times_ns: "array[int]"
    texts: bytes  # each event's text, still JSON-escaped, and followed by ","
    counts: "array[int]"
    overtaken: list[int]  # the events that another followed within their read


def skim(pattern: bytes, reads: Reads, read: int) -> Run | None:
    """Take whole reads, from number `read` on, as long as they hold only repeats."""
    first, *rest = _split_pattern(pattern)
    parts, marks = list(zip(rest[0::2], rest[1::2], strict=True)), reads.marks
    run, texts = Run(read, array("q"), b"", array("q"), []), list[bytes]()
    start = marks[3 * read - 3] if read else 0
    for end, at_ns in zip(marks[3 * read :: 3], marks[3 * read + 1 :: 3], strict=True):
        events, counted = len(texts), len(run.counts)
        if not _take_read(reads.data[start:end], first, parts, texts, run.counts):
            del texts[events:], run.counts[counted:]
            break
        run.times_ns.extend([at_ns] * (len(texts) - events))
        run.overtaken += range(events, len(texts) - 1)
        run.next_read, start = run.next_read + 1, end
    run.texts = b'","'.join([*texts, b""])
    return run if texts else None


def _take_read(
    data: bytes,
    first: bytes,
    parts: list[tuple[bytes, bytes]],
    texts: list[bytes],
    counts: "array[int]",
) -> bool:
    at = 0
    while at < len(data):
        if not (head := _chunk_head(data, at)):
            return False
        at, end = head.end(), head.end() + int(head[1], 16)
        if at == end or not data.startswith(b"\r\n", end):
            return False
        while at < end:
            if not data.startswith(first, at, end):
                return False
            at, text = at + len(first), None
            for kind, literal in parts:
                found = VARYING[kind].match(data, at, end)
                if not found or not data.startswith(literal, at := found.end(), end):
                    return False
                if kind == TEXT:
                    if text not in (None, text := found[0]):
                        return False
                elif kind == COUNT:
                    counts.append(int(found[0]))
                at += len(literal)
            if text is None:
                return False
            texts.append(text)
        at += 2
    return True
