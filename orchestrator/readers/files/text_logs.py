"""Logs in lines of text: vLLM's, JSON after a prefix, and name=value pairs.

Any other log is refused, since its lines would be sent as prompts.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.readers.cells import from_json
from orchestrator.readers.entry import BadRow, FileRow
from orchestrator.readers.mapping.names import ranks
from workers.model.target import Json

Lines = Iterable[tuple[int, str]]
_DATE = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_LOG_LINE = re.compile(
    rf"\W*({_DATE}|(DEBUG|INFO|WARN(ING)?|ERROR)\b|\w+ pid=\d)|\S+ - \S+ \[\d\d/"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_VLLM = re.compile(
    r"(?:INFO|DEBUG) (\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(\.\d+)? .{0,60}?\] (?:"
    r"Received request (\S+?):|Request (\S+) (?:details|JSON body):|Generated response (\S+?)[: ])(.*)"
)
_LITERAL = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_PARAMETER = re.compile(r"\b(n|max_tokens|min_tokens|temperature|top_p|ignore_eos)=([\w.]+)")
_PAIR = re.compile(r'([A-Za-z_][\w.-]*)=(?:"((?:[^"\\]|\\.)*)"|([^\s,;]*))')
_OF_A_REQUEST = re.compile(
    r"""(tok\w*|len(gth)?|messages|prompt|contents|request_?id)\\?["']?\s*[:=]""", re.I
)
_NUMBERS = re.compile(r"[\d\s.,;|:eE+-]+")
_LEAP_YEAR = 2024  # vLLM's lines have no year


def is_log_line(line: str) -> bool:
    return bool(_LOG_LINE.match(_COLOUR.sub("", line[:200])))


def are_numbers(lines: list[str]) -> bool:
    """Whether they are rows of a table of numbers."""
    filled = [line for line in lines if line.strip()]
    return bool(filled) and all(
        _NUMBERS.fullmatch(line) and len(re.findall(r"[\d.]+", line)) > 1 for line in filled
    )


def log_reader(opening: list[str]) -> Callable[[Lines], Iterator[FileRow]] | None:
    """How to read a text file that is a log. None if it is prompts."""
    filled = [line for line in opening if line.strip()]
    if any("Received request" in line and _VLLM.search(_COLOUR.sub("", line)) for line in filled):
        return _vllm_requests
    logged = 2 * sum(map(is_log_line, filled[:100])) > len(filled[:100])
    paired = all(len(_PAIR.findall(line)) > 2 for line in filled[:100])
    if (logged or paired) and any(map(_fields, filled[:1000])):
        return lambda lines: ((f"line {n}", _fields(line)) for n, line in lines if line.strip())
    if logged:
        raise BadRow(
            "this is a log, and its first lines hold no request that we can read. vLLM logs them "
            "with --enable-log-requests, and `tokenstorm record` with any server. To send each line "
            "as a prompt, set dataset.kind=file.",
            "line 1",
        )
    return None


def _fields(line: str) -> Json:
    """Empty unless the line is about a request. A log may print any other object too."""
    before, brace, rest = line.partition("{")
    dated = re.search(_DATE, before[:200])
    inner = from_json(brace + rest) if brace else None
    if not isinstance(inner, dict):
        inner = {name: quoted or bare for name, quoted, bare in _PAIR.findall(line)}
        inner = inner if any("input_tokens" in ranks(name) for name in inner) else {}
    if not _OF_A_REQUEST.search(str(inner)):
        return {}
    return ({"log_time": dated[0]} if dated and inner else {}) | inner


def _vllm_requests(lines: Lines) -> Iterator[FileRow]:
    """A row for each line about a request. They are joined later, by its id."""
    year, last_month = _LEAP_YEAR, 0
    for number, line in lines:
        if not (found := _VLLM.search(_COLOUR.sub("", line))):
            continue
        month, *rest = map(int, found.groups()[:5])
        year, last_month = year + (last_month - month > 6), month
        day, hour, minute, second = rest
        try:
            at = datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()
        except ValueError as error:
            raise BadRow(f"its date is wrong ({error}).", f"line {number}") from None
        row = {"vllm_request_id": found[7] or found[8] or found[9]}
        if found[9]:
            yield f"line {number}", row | _vllm_answer(found[10])
        else:
            yield (
                f"line {number}",
                row | {"timestamp": at + float(found[6] or 0)} | _vllm_request(found[10]),
            )


def _vllm_request(said: str) -> Json:
    if isinstance(body := from_json(said.strip()), dict):
        return {"body": body}
    row: Json = {}
    if prompt := re.search(f"prompt: {_LITERAL}", said):
        with suppress(ValueError, SyntaxError):
            row["prompt"], said = ast.literal_eval(prompt[1]), said[prompt.end() :]
    if ids := re.search(r"prompt_token_ids: (\[[\d, ]+\])", said):
        row |= {"prompt_token_ids": from_json(ids[1]), "input_tokens": ids[1].count(",") + 1}
    parameters = _PARAMETER.findall(said.partition("SamplingParams(")[2])
    return row | {name: value for name, value in parameters if value != "None"}


def _vllm_answer(said: str) -> Json:
    if said.lstrip().startswith("(streaming delta)"):
        return {}
    ids = re.search(r"output_token_ids: \[([\d, ]+)\]", said)
    text = re.search(f"output: {_LITERAL}", said)
    if ids:
        return {"output_tokens": ids[1].count(",") + 1}
    return {"output": ast.literal_eval(text[1])} if text else {}
