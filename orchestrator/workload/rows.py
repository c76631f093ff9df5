"""Reads a dataset file row by row, in whatever format and encoding it has, with line numbers."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, cast

import msgspec
import pyarrow as pa
from pyarrow import fs

from orchestrator.console import one_line
from orchestrator.encoding import encoding_of
from orchestrator.errors import InputError
from orchestrator.scenario.secrets import mask_url
from orchestrator.storage import locate, reason_for

Row = tuple[str, Any]  # its place in the file, like "line 3", and its content
_SAMPLE_BYTES = 1 << 20
_TITLE_ROWS = 20
_NO_DELIMITER = "\x1f"
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_OTHER_FORMATS = {b"PK\x03\x04": "a zip or Excel file", b"\xd0\xcf\x11\xe0": "an Excel file"}
_OTHER_FORMATS |= {b"\x28\xb5\x2f\xfd": "compressed with zstd", b"%PDF": "a PDF"}


class BadRow(Exception):
    def __init__(self, problem: str, place: str | None = None) -> None:
        super().__init__(problem)
        self.place = place


def read_rows(
    location: str, is_header: Callable[[list[str]], bool], notes: list[str]
) -> Iterator[Row]:
    with _open(location) as (name, file):
        sample = file.read(_SAMPLE_BYTES)
        file.seek(0)
        if sample.startswith(b"PAR1"):
            yield from _parquet(file)
            return
        lines = _lines(location, file, sample, notes)
        opening = list(islice(lines, 100))
        first = next((line.strip() for line in opening if line.strip()), "")
        suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
        known = suffix in ("csv", "tsv", "txt", "text", "md")
        lines = chain(opening, lines)
        looks_like_json = first.startswith('{"' if known else ("{", "["))
        if suffix in ("json", "jsonl", "ndjson") or looks_like_json:
            whole_lines = suffix != "json" and first != "{" and not first.startswith("[")
            yield from _json_lines(lines) if whole_lines else _json_values(lines)
        elif suffix in ("csv", "tsv") or (not known and _find_header(opening, is_header)):
            yield from _table(location, opening, lines, is_header, notes)
        else:
            yield from (
                (f"line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip()
            )


def read_text(location: str, most_chars: int, notes: list[str]) -> str:
    with _open(location) as (_, file):
        sample = file.read(_SAMPLE_BYTES)
        file.seek(0)
        text = io.StringIO()
        for line in _lines(location, file, sample, notes):
            if text.write(line) and text.tell() > most_chars:
                break
    return text.getvalue()[:most_chars]


@contextmanager
def _open(location: str) -> Iterator[tuple[str, IO[bytes]]]:
    filesystem, path = locate(location)
    shown = mask_url(location)
    try:
        if filesystem.get_file_info(path).type == fs.FileType.Directory:
            path += "/requests.parquet"
            if filesystem.get_file_info(path).type == fs.FileType.NotFound:
                raise InputError(f"{shown} is a folder; dataset.path takes a file or a run folder.")
        with filesystem.open_input_file(path) as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield path, cast(IO[bytes], gzip.GzipFile(fileobj=file) if zipped else file)
    except FileNotFoundError:
        raise InputError(f"the dataset {shown} does not exist.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        reason = reason_for(error) if isinstance(error, OSError) else one_line(str(error))
        raise InputError(f"cannot read the dataset {shown}: {reason}") from None
    except BadRow as error:
        raise bad_row(location, error.place or "start", error) from None


def bad_row(location: str, place: str, error: BadRow) -> InputError:
    return InputError(f"{mask_url(location)}, {place}: {error}")


def _lines(location: str, file: IO[bytes], sample: bytes, notes: list[str]) -> Iterator[str]:
    if what := _OTHER_FORMATS.get(sample[:4]):
        raise InputError(f"{mask_url(location)} is {what}. Save it as JSON Lines, CSV or Parquet.")
    encoding = encoding_of(sample)
    if encoding == "cp1252":
        notes.append(f"{mask_url(location)} is not UTF-8, and was read as Windows-1252.")
    text, number = io.TextIOWrapper(file, encoding, "surrogateescape"), 0
    try:
        for number, line in enumerate(text, 1):
            if "\0" in line or (not line.isascii() and _UNDECODED.search(line)):
                raise BadRow("this is not text. Save the file as UTF-8.", f"line {number}")
            yield line.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise BadRow("this is not text. Save the file as UTF-8.", f"line {number + 1}") from None


def _parquet(file: IO[bytes]) -> Iterator[Row]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(file)
    wanted = [
        name
        for name in parquet.schema_arrow.names
        if name not in ("chunk_offset_ns", "chunk_tokens")
    ]
    rows = (
        row for batch in parquet.iter_batches(1024, columns=wanted) for row in batch.to_pylist()
    )
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if line.isspace() or not line:
            continue
        try:
            value = msgspec.json.decode(line)
        except (ValueError, RecursionError):
            try:
                value = json.loads(line.strip().removesuffix(","), strict=False)  # allows NaN
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "too deeply nested")
                raise BadRow(f"not valid JSON ({reason}).", f"line {number}") from None
        yield f"line {number}", value


def _json_values(lines: Iterator[str]) -> Iterator[Row]:
    """The items of an array, or values that follow one another, without holding them all."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, at, line, ended = "", 0, 1, False
    in_array: bool | None = None
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        start = gap.end() if gap else at
        line, at = line + text.count("\n", at, start), start
        if at < len(text) and (text[at] == "]" if in_array else text[at] == "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            stopped_at = getattr(error, "pos", at)
            if not ended and (stopped_at >= len(text) - 1 or "Unterminated" in str(error)):
                more = "".join(islice(lines, 1000 + text.count("\n", at)))
                text, at, ended = text[at:] + more, 0, not more
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, stopped_at)
            reason = "the file ends early" if at == len(text) else getattr(error, "msg", "too deep")
            raise BadRow(f"not valid JSON ({reason}).", f"line {line}") from None
        yield f"line {line}", value
        line, at = line + text.count("\n", at, end), end


def _find_header(
    opening: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str] | None:
    """The header's line and the delimiter. Titles, blank lines and `sep=;` may come before it."""
    widest = dict.fromkeys((_NO_DELIMITER, ",", "\t", ";", "|"), 0)
    for position, line in enumerate(opening[:_TITLE_ROWS]):
        for delimiter in widest:
            reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader, [])
            filled = sum(bool(cell.strip()) for cell in cells)
            # Straight under a row as wide as itself, it is data that happens to say "text".
            under_its_like = 1 < filled <= widest[delimiter] and _has_text(opening[position - 1])
            if is_header(cells) and not under_its_like:
                return position, delimiter
            if filled > 1 and "=" not in line[:4]:
                widest[delimiter] = max(widest[delimiter], filled)
    return None


def _has_text(line: str) -> bool:
    return bool(line.strip(",;\t \n"))


def _table(
    location: str,
    opening: list[str],
    lines: Iterator[str],
    is_header: Callable[[list[str]], bool],
    notes: list[str],
) -> Iterator[Row]:
    first = next((n for n, line in enumerate(opening) if line.strip()), 0)
    guess = max(",\t;|", key=opening[first].count) if opening else ","
    skipped, delimiter = _find_header(opening, is_header) or (first, guess)
    if any(map(_has_text, opening[:skipped])):
        notes.append(
            f"{mask_url(location)}: the header is on line {skipped + 1}; rows start below it."
        )
    csv.field_size_limit(1 << 30)
    spaced = bool(opening) and f"{delimiter} " in opening[skipped]
    reader = csv.reader(
        islice(lines, skipped, None), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    header: list[str] = []
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f'a quote is out of place ({error}). Wrap the cell in ", and double those in it.'
            )
            raise BadRow(problem, place) from None
        header = header or cells
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}. Put text that holds "
            raise BadRow(f"{problem}{delimiter!r} in double quotes.", place)
        if any(cell.strip() for cell in cells) and cells != header:
            yield place, dict(zip(header, cells, strict=False))
