"""Reads a dataset file row by row, in whatever format and encoding it has, with line numbers."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import IO, Any, cast

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.console import one_line
from orchestrator.errors import InputError
from orchestrator.readers.entry import BadRow, FileRow
from orchestrator.readers.files.progress import Progress
from orchestrator.readers.files.text_logs import are_numbers, is_log_line, log_reader
from orchestrator.readers.traces import recording_row
from orchestrator.scenario.read import encoding_of
from orchestrator.scenario.schema import Source
from orchestrator.scenario.secrets import mask_url
from orchestrator.store.folder import locate, reason_for

_SAMPLE_BYTES = 1 << 20
_PIECE_CHARS = 1 << 16
_MOST_ROW_CHARS = 100_000_000
_TOO_LONG = (
    f"this row is past the limit of {_MOST_ROW_CHARS:,} characters. Save the file as JSON Lines, "
    "with one prompt a line."
)
_LONGEST_WORD = 12  # a JSON error this near the buffer's end may only mean that more must be read
_TITLE_ROWS, _LONGEST_NAME = 20, 80
_NO_DELIMITER = "\x1f"
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_MOST_QUICK_BYTES = 32 << 20
_FENCE = re.compile(r"(```|~~~)\w*")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?|summe|gesamt", re.I)
_TOTAL_HINT = re.compile("total|sum|average|mean|gesamt")  # far quicker to look for
_SENTENCE = re.compile(r"(\S+ ){2,}\S+[.?!]|(\S+ ){5,}\S+")
_MESSAGES = re.compile(  # an array that is one row, and not the file's rows
    r'\[\s*\{\s*"(role|from)":\s*"(system|user|human|developer)",\s*"(content|value)"'
)
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet)(\.gz)?$", re.I)
_OTHER_FORMATS = {b"PK\x03\x04": "a zip or Excel file", b"\xd0\xcf\x11\xe0": "an Excel file"}
_OTHER_FORMATS |= {
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"%PDF": "a PDF",
    b"SQLite format 3\0": "a database",
}


IsHeader = Callable[[list[str]], bool]


def read_rows(
    source: Source, path: str, is_header: IsHeader, notes: list[str], progress: Progress
) -> Iterator[FileRow]:
    encoding, logs = source.encoding, source.kind != "file"
    with _open(path, progress) as (name, file, sample):
        if sample.startswith(b"PAR1"):
            yield from _parquet(file)
            return
        if name.lower().endswith(".json") and isinstance(whole := _one_object(file, sample), dict):
            yield "line 1", whole
            return
        pieces = _unfenced(_pieces(path, encoding, file, sample, notes))
        opening = list(islice(pieces, 100))
        first = next((piece.strip() for piece in opening if piece.strip()), "")
        suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
        known = suffix in ("csv", "tsv", "txt", "text", "md")
        pieces = chain(opening, pieces)
        looks_like_json = first.startswith('{"' if known else ("{", "[")) and not is_log_line(first)
        if first.startswith(recording_row.OPENING):
            yield from _json_lines(map(recording_row.whole_or_marked, _lines(pieces)))
            return
        if suffix in ("json", "jsonl", "ndjson") or looks_like_json:
            lists = (
                suffix != "json"
                and first.startswith("[{")
                and sum(p.startswith("[{") for p in opening) > 1
            )
            whole_lines = lists or (suffix != "json" and first != "{" and not first.startswith("["))
            yield from _json_lines(_lines(pieces)) if whole_lines else _json_values(pieces)
            return
        lines = _lines(pieces)
        opening = list(islice(lines, 100))
        lines = chain(opening, lines)
        numbers = logs and are_numbers(opening[1:])
        if suffix in ("csv", "tsv") or numbers or (not known and _find_header(opening, is_header)):
            yield from _table(mask_url(path), opening, lines, is_header, notes)
        elif logs and (read_log := log_reader(sample.decode(errors="replace").splitlines())):
            yield from read_log(enumerate(lines, 1))
        else:
            numbered = enumerate(map(str.strip, lines), 1)
            yield from (
                (f"line {number}", line)
                for number, line in numbered
                if line and not _FENCE.fullmatch(line)
            )


def read_text(path: str, encoding: str | None, most_chars: int, notes: list[str]) -> str:
    with _open(path) as (_, file, sample):
        return "".join(_take(_pieces(path, encoding, file, sample, notes), most_chars))[:most_chars]


def _unfenced(pieces: Iterator[str]) -> Iterator[str]:
    """Without the ``` lines around text that was pasted from a chat or a page."""
    held, started = list[str](), False
    for piece in pieces:
        if len(piece) >= 20 and started and not held:
            yield piece
            continue
        fence = len(piece) < 20 and _FENCE.fullmatch(piece.strip())
        if started and (fence or (held and piece.isspace())):
            held.append(piece)  # it closes the block only if nothing follows
            continue
        yield from held
        yield "\n" if fence else piece
        held, started = [], started or not piece.isspace()


@contextmanager
def _open(
    location: str, progress: Progress | None = None
) -> Iterator[tuple[str, IO[bytes], bytes]]:
    """Yields the path, the open file (decompressed if it is gzipped), and its first bytes."""
    filesystem, path = locate(location)
    shown = mask_url(location)
    try:
        with filesystem.open_input_file(path) as stored:
            file = gzip.GzipFile(fileobj=stored) if stored.read_at(2, 0) == b"\x1f\x8b" else stored
            stored.seek(0)
            sample = file.read(_SAMPLE_BYTES)
            file.seek(0)
            with progress.through(stored) if progress else nullcontext():
                yield path, cast(IO[bytes], file), sample
    except FileNotFoundError:
        raise InputError(f"the dataset {shown} does not exist.") from None
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        reason = reason_for(error) if isinstance(error, OSError) else one_line(str(error))
        raise InputError(f"cannot read the dataset {shown}: {reason}") from None
    except BadRow as error:
        raise InputError(f"{shown}, {error.place or 'start'}: {error}") from None


def _pieces(
    path: str, given: str | None, file: IO[bytes], sample: bytes, notes: list[str]
) -> Iterator[str]:
    """The text line by line, with a long line in several pieces."""
    shown, remedy = mask_url(path), "Save it as UTF-8, or set dataset.encoding."
    if what := next(
        (what for start, what in _OTHER_FORMATS.items() if sample.startswith(start)), ""
    ):
        raise InputError(f"{shown} is {what}. Save it as JSON Lines, CSV or Parquet.")
    encoding = given or encoding_of(sample)
    if not given and not encoding.lower().startswith("utf"):
        notes.append(f"{shown} is not UTF-8; we guessed {encoding}. {remedy}")
    text, number = io.TextIOWrapper(file, encoding, "surrogateescape"), 1
    try:
        while piece := text.readline(_PIECE_CHARS):
            if "\0" in piece or (not piece.isascii() and _UNDECODED.search(piece)):
                raise UnicodeError
            number += piece.endswith("\n")
            yield piece.removeprefix("\ufeff").removesuffix("\x1a")
    except UnicodeError:
        raise BadRow(f"this is not text. {remedy}", f"line {number}") from None


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    for number, piece in enumerate(pieces, 1):
        if piece.endswith("\n"):
            yield piece
            continue
        line = [piece]
        while not line[-1].endswith("\n") and (piece := next(pieces, "")):
            line.append(piece)
            if len(line) * _PIECE_CHARS > _MOST_ROW_CHARS:
                raise BadRow(_TOO_LONG, f"line {number}")
        yield "".join(line)


def _one_object(file: IO[bytes], sample: bytes) -> Any:
    """A fast path for a file that is one valid JSON object, since a folder may hold hundreds."""
    if not sample.startswith(b"{"):
        return None
    try:
        return msgspec.json.decode(file.read(_MOST_QUICK_BYTES))
    except (ValueError, RecursionError):
        file.seek(0)
        return None


def _parquet(file: IO[bytes]) -> Iterator[FileRow]:
    parquet = pq.ParquetFile(file)
    wanted = [n for n in parquet.schema_arrow.names if n not in ("chunk_offset_ns", "chunk_tokens")]
    rows = chain.from_iterable(b.to_pylist() for b in parquet.iter_batches(256, columns=wanted))
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _json_lines(lines: Iterable[str]) -> Iterator[FileRow]:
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
                # The lines after it can still be read.
                value = BadRow(f"not valid JSON ({reason}).")
        yield f"line {number}", value


def _json_values(pieces: Iterator[str]) -> Iterator[FileRow]:
    """The items of an array, or values that follow one another, without holding them all."""
    decode = json.JSONDecoder(strict=False).raw_decode
    text, at, line, ended = "", 0, 1, False
    in_array: bool | None = None
    while True:
        gap = _BETWEEN_VALUES.match(text, at)
        start = gap.end() if gap else at
        line, at = line + text.count("\n", at, start), start
        bracket = text[at : at + 1] == ("]" if in_array else "[")
        if bracket and not _MESSAGES.match(text, at):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            stopped_at = getattr(error, "pos", at)
            cut_off = stopped_at >= len(text) - _LONGEST_WORD or "Unterminated" in str(error)
            if cut_off and not ended:
                if (held := len(text) - at) > _MOST_ROW_CHARS:
                    raise BadRow(_TOO_LONG, f"line {line}") from None
                more = _take(pieces, max(_PIECE_CHARS, min(held, _MOST_ROW_CHARS - held)))
                text, at, ended = "".join([text[at:], *more]), 0, not more
                continue
            if at == len(text) and not in_array:
                return
            line += text.count("\n", at, stopped_at)
            reason = "the file ends early" if at == len(text) else getattr(error, "msg", "too deep")
            raise BadRow(f"not valid JSON ({reason}).", f"line {line}") from None
        yield f"line {line}", value
        line, at = line + text.count("\n", at, end), end


def _take(pieces: Iterator[str], chars: int) -> list[str]:
    taken = []
    while chars > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        chars -= len(piece)
    return taken


def _find_header(opening: list[str], is_header: IsHeader) -> tuple[int, str] | None:
    """The header's line and the delimiter. Titles, blank lines and `sep=;` may come before it."""
    spaces = (" ",) if are_numbers(opening[1:]) else ()
    widest = dict.fromkeys((_NO_DELIMITER, ",", "\t", ";", "|", *spaces), 0)
    for position, line in enumerate(opening[:_TITLE_ROWS]):
        for delimiter in widest:
            reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
            cells = next(reader, [])
            filled = sum(bool(cell.strip()) for cell in cells)
            # A row right below an equally wide one is data, even if a cell says "text".
            under_its_like = 1 < filled <= widest[delimiter] and _has_text(opening[position - 1])
            if is_header(cells) and not (under_its_like or is_log_line(line)):
                return position, delimiter
            if filled > 1 and "=" not in line[:4]:
                widest[delimiter] = max(widest[delimiter], filled)
    return None


def _has_text(line: str) -> bool:
    return bool(line.strip(",;\t \n"))


def _is_data(cells: list[str]) -> bool:
    sentences = (len(cell) > _LONGEST_NAME or _SENTENCE.fullmatch(cell) for cell in cells)
    return are_numbers([" ".join(cells)]) or any(sentences)


def _named(header: list[str]) -> list[str]:
    """A column with no name, or with an earlier one's, is named by its place."""
    return [
        name if name.strip() and name not in header[:place] else f"{name}column_{place}"
        for place, name in enumerate(header)
    ]


def _table(
    shown: str, opening: list[str], lines: Iterator[str], is_header: IsHeader, notes: list[str]
) -> Iterator[FileRow]:
    first = next((n for n, line in enumerate(opening) if line.strip()), 0)
    guess = max(",\t;|", key=opening[first].count) if opening else ","
    if are_numbers(opening[1:]) and guess not in opening[first]:
        guess = " "
    skipped, delimiter = _find_header(opening, is_header) or (first, guess)
    if any(map(_has_text, opening[:skipped])):
        notes.append(f"{shown}: the header is on line {skipped + 1}; rows start below it.")
    csv.field_size_limit(_MOST_ROW_CHARS)
    spaced = delimiter == " " or (bool(opening) and f"{delimiter} " in opening[skipped])
    lines = islice(lines if delimiter != " " else map(str.strip, lines), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header, names = list[str](), list[str]()
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            remedy = 'Wrap the cell in ", and double those in it.'
            raise BadRow(f"a quote is out of place ({error}). {remedy}", place) from None
        if not header and not is_header(cells) and _is_data(cells):  # so its columns are numbered
            header = list(map(str, range(len(cells))))
        header = header or cells
        names = names or _named(header)
        if len(cells) > len(header) and any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}. Put text that holds "
            raise BadRow(f"{problem}{delimiter!r} in double quotes.", place)
        if cells == header or not (joined := "".join(cells).strip()):
            continue
        words = (
            [c for c in cells if re.search(r"[^\W\d]", c)]
            if len(joined) < 200 and _TOTAL_HINT.search(joined.lower())
            else []
        )
        if len(header) > 1 and len(words) == 1 and _TOTAL.fullmatch(words[0].strip()):
            notes.append(f'{shown}, {place}: left out the row "{words[0].strip()}".')
        else:
            yield place, dict(zip(names, cells, strict=False))
