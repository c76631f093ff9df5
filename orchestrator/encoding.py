"""Finds the encoding of a text file as people really save it."""

import codecs

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    for bom, encoding in _BOMS:
        if start.startswith(bom):
            return encoding
    if start[:200].count(0) > len(start[:200]) // 4:
        return "utf-16-le" if start[1:200:2].count(0) > start[:200:2].count(0) else "utf-16-be"
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(start)
    # Bytes that are not UTF-8, and none that are: what Excel and Notepad write in the West.
    broken = text.count("\ufffd") - start.count("\ufffd".encode())
    return "cp1252" if broken and text.replace("\ufffd", "").isascii() else "utf-8"


def decode_text(data: bytes) -> str:
    return data.decode(encoding_of(data), errors="replace")
