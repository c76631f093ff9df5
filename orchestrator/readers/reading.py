"""One pass over a dataset's rows: each is recognised, joined to its session, filtered and checked."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from hashlib import sha256
from itertools import chain
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.prompts.draws import mean_length
from orchestrator.prompts.template import Template
from orchestrator.prompts.tokenizer import Tokenizer
from orchestrator.readers import own
from orchestrator.readers.account import Account, account_of, check_lengths, notes_on
from orchestrator.readers.carried import Carried
from orchestrator.readers.context import Fitting
from orchestrator.readers.entry import BadRow, Entry, Remarks
from orchestrator.readers.files.origins import media_folder, rows_of, shown_name
from orchestrator.readers.files.sample import sample_of
from orchestrator.readers.forms import Form
from orchestrator.readers.mapping.mapper import Mapper
from orchestrator.readers.mapping.names import plain
from orchestrator.readers.mapping.picker import Given
from orchestrator.readers.originals import Originals
from orchestrator.readers.sharing.opening import Opening
from orchestrator.readers.traces.recording import Recording
from orchestrator.readers.traces.whole import WholeSessions, is_whole_session
from orchestrator.scenario.schema import Filter, Scenario, Source
from orchestrator.scenario.tenants import is_checked, key_of, target_of
from workers.dialects import DIALECTS
from workers.dialects.query import Unsupported, text_of
from workers.model.session import Part, Role, Step, chained
from workers.model.target import Json

T = TypeVar("T")
_ROW_ERRORS = (
    BadRow,
    TypeError,
    AttributeError,
    LookupError,
    ValueError,
    OverflowError,
    RecursionError,
)
_BAD = "that could not be read"
_encode = msgspec.msgpack.Encoder().encode


class Reading:
    """Reads one dataset. `notes`, `rows` and the rest are final once `entries` is exhausted."""

    def __init__(
        self,
        scenario: Scenario,
        name: str,
        tokenizer: Callable[[], Tokenizer],
        context: int | None,
        template: Callable[[], Template | None] = Template,
    ) -> None:
        self.source: Source = scenario.dataset.sources[name]
        self._remarks, self.account = Remarks(), Account()
        self.notes, self.rows, self.opening = self._remarks.notes, 0, Opening()
        self._key, self._tokenizer, target = key_of(name), tokenizer, target_of(scenario, name)
        self._dialect, self._carried = DIALECTS[target.api], Carried(target)
        self.originals = Originals() if is_checked(scenario, name) else None
        self._template = template
        self._most = None if scenario.load.warmup else scenario.load.requests
        limit = context if self._dialect.talks else None
        self._fitting = Fitting(limit, self.source.too_long, self._count)
        self._digest, self._place = sha256(), "its first rows"
        self._outside = f"outside {self._key}.filter"

    @property
    def longest(self) -> int:
        return self._fitting.longest

    @property
    def too_long(self) -> int:
        return self._fitting.too_long

    def entries(self) -> Iterator[tuple[Entry, bytes]]:
        source, shown, fitting = self.source, shown_name(self.source), self._fitting
        output = round(mean_length(source.output_tokens)) if source.output_tokens else 0
        bounded, left_out = any(astuple(source.filter)[:-1]), self._remarks.left_out
        with self._blaming():
            for entry in self._sessions():
                self._digest.update(entry.content(data := _encode(entry)))
                if bounded and not self._passes(entry, source.filter):
                    left_out[self._outside] += 1
                elif fitting.fits(entry, len(data), output):
                    if self._tried(self._inspected, entry):
                        yield entry, data
                elif (fitted := fitting.fitted(entry, output)) and self._tried(
                    self._inspected, fitted
                ):
                    yield fitted, _encode(fitted)
        fitting.check(shown, self._key)
        self.notes += [
            f"{shown}: left out {counted(n, 'row')} {why}." for why, n in left_out.items()
        ]
        self.notes += fitting.notes(self._key) + [f"{shown}: {n}" for n in self._carried.notes()]

    def digest_only(self) -> str:
        """The `digest`, in place of a pass over `entries`. It needs no tokenizer and no context."""
        with self._blaming():
            for entry in self._sessions():
                self._digest.update(entry.content(_encode(entry)))
        return self.digest

    @property
    def digest(self) -> str:
        """Of the sessions as they were read, with their media, before any is cut or left out."""
        return self._digest.hexdigest()[:16]

    def _sessions(self) -> Iterator[Entry]:
        source, given = self.source, Given(self.source, self._key)
        batch = source.batch if "batches" in self._dialect.takes else 1
        mapper, joined = Mapper(given, self._dialect), batch if batch > 1 else source.turns or 1
        own_models = source.fields.model not in (None, "none")
        recording = Recording(self._dialect, self._template, own_models=own_models)
        whole = WholeSessions(
            source, self._key, recording, keep_blocks="blocks" in self._dialect.takes
        )
        sample = sample_of(rows := rows_of(given, self._most, self._remarks))
        objects = (
            _as_object(row) for *_, row in sample if isinstance(row, str | list | dict) and row
        )
        mapper.look_at(row for row in objects if not is_whole_session(row))
        form = Form(mapper, self._dialect, media_folder(source), self._remarks)
        chat: Entry | None = None  # consecutive single prompts, being joined for turns or a batch
        where = {plain(name): value for name, value in source.filter.where.items()}
        for self._place, number, row in chain(sample, rows):
            self.rows += 1
            if type(row) is not dict:
                if isinstance(row, own.Session):
                    self._keep(number, row)
                    yield from self._whole(whole, row, number)
                    continue
                if (row := self._tried(_as_object, row)) is None:
                    continue
            self._keep(number, row)
            if where and not _matches(mapper.cells(row), where):
                self._remarks.left_out[self._outside] += 1
            elif is_whole_session(row):
                yield from self._whole(whole, row, number)
            else:
                mapping, cells = mapper.read(row)
                if mapping.rows == 1:
                    check_lengths(mapper, mapping)
                if (entry := self._tried(form.read, mapping, cells, number)) and joined > 1:
                    entry = (
                        (_with_input if batch > 1 else _with_turn)(chat, entry) if chat else entry
                    )
                    size = _inputs(entry.steps[0]) if batch > 1 else len(entry.steps)
                    is_single = form.texts.single_prompt or (batch > 1 and len(entry.steps) == 1)
                    chat = entry if is_single and size < joined else None
                if entry and entry is not chat:
                    yield entry
        yield from [chat] if chat else ()
        self._place = "its graph"
        yield from whole.finish()
        for entry in form.sessions.entries(self._name_place):
            if entry.steps:
                yield entry
            else:
                self._remarks.left_out["with no request in them"] += 1
        self.account = account_of(mapper, form, whole.described, self._remarks)
        notes = notes_on(mapper, form, self.account) + recording.notes
        self.notes += [f"{shown_name(source)}: {n}" for n in notes]

    def _keep(self, number: int, row: object) -> None:
        if self.originals is not None:
            self.originals.add(number, row)

    def _name_place(self, place: str) -> None:
        self._place = place

    def _whole(self, whole: WholeSessions, row: own.Session | Json, number: int) -> Iterator[Entry]:
        blocks = "blocks" in self._dialect.takes
        found = (
            [own.entry_of(row, keep_blocks=blocks)]
            if isinstance(row, own.Session)
            else whole.read(row, number)
        )
        for entry in found:
            if entry is None:
                self._remarks.left_out["with no request in them"] += 1
                continue
            for step in entry.steps:
                step.source_row = number
            yield entry

    def _tried(self, read: Callable[..., T], *given: Any) -> T | None:
        """None if the row is bad, and `dataset.bad_rows` lets it go."""
        try:
            return read(*given)
        except _ROW_ERRORS as error:
            problem = self._problem(error)
        if self.source.bad_rows != "skip":
            way = f" {self._key}.bad_rows=skip leaves such rows out." * (self.rows > 1)
            raise BadRow(problem + way)
        if not self._remarks.left_out[_BAD]:
            self.notes.append(
                f"{shown_name(self.source)}, {self._place}, is the first bad row: {problem}"
            )
        self._remarks.left_out[_BAD] += 1
        return None

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except _ROW_ERRORS as error:
            place = error.place if isinstance(error, BadRow) and error.place else self._place
            raise InputError(
                f"{shown_name(self.source)}, {place}: {self._problem(error)}"
            ) from None

    def _problem(self, error: Exception) -> str:
        if isinstance(error, BadRow):
            return str(error)
        if isinstance(error, Unsupported):
            return self._carried.refusal(error)
        if isinstance(error, UnicodeError | OverflowError | RecursionError):
            return "it holds a value that JSON cannot carry."
        return f"one of its values has an unexpected type ({error})."

    def _count(self, text: str) -> int:
        return self._tokenizer().count(text) if text else 0

    def _inspected(self, entry: Entry) -> Entry:
        for step in entry.steps:
            self._carried.check(step)
        self.opening.add(entry.steps)
        return entry

    def _passes(self, entry: Entry, bounds: Filter) -> bool:
        first, reply = entry.steps[0], entry.replies[0]
        inputs, outputs = first.input_tokens, first.output_tokens
        if inputs is None:
            inputs = sum(self._tokenizer().count_each(_texts(first)))
        if outputs is None:
            outputs = self._count(reply) if reply else first.cap
        if outputs is None and (bounds.min_output_tokens or bounds.max_output_tokens):
            raise BadRow(f"it has no output length for {self._key}.filter to judge.")
        outputs = outputs or 0
        return (
            (bounds.min_input_tokens or 0) <= inputs <= (bounds.max_input_tokens or inputs)
            and (bounds.min_output_tokens or 0) <= outputs <= (bounds.max_output_tokens or outputs)
            and inputs + outputs <= (bounds.max_total_tokens or inputs + outputs)
        )


def _as_object(row: Any) -> Json:
    if isinstance(row, BadRow):
        raise row
    if isinstance(row, list) and row and type(row[0]) in (int, float):  # a table with no header
        return {str(place): cell for place, cell in enumerate(row)}
    if isinstance(row, str | list) and row:
        return {"prompt" if isinstance(row, str) else "messages": row}
    if not isinstance(row, dict):
        raise BadRow('a row must be an object like {"prompt": "..."}.')
    return row


def _matches(cells: Json, wanted: dict[str, str]) -> bool:
    has = {
        plain(path): str(value).strip() for path, value in cells.items() if plain(path) in wanted
    }
    return has == wanted


def _with_turn(chat: Entry, more: Entry) -> Entry:
    later = [replace(step, parts=step.parts[-1:], input_tokens=None) for step in more.steps]
    return Entry(chained(chat.steps + later), chat.replies + more.replies, chat.timestamp_s)


def _inputs(step: Step) -> int:
    return sum(type(part) in (Role, dict) for part in step.parts) + (
        type(step.parts[0]) is not dict
    )


def _with_input(batch: Entry, more: Entry) -> Entry:
    first, later = batch.steps[0], more.steps[0]
    tokens = first.input_tokens and later.input_tokens and first.input_tokens + later.input_tokens
    parts: list[Part] = [*first.messages(), *later.messages()]
    if first.generated or later.generated:
        parts = [*first.parts, Role("user"), *later.parts]
    return Entry([replace(first, parts=parts, input_tokens=tokens)], [], batch.timestamp_s)


def _texts(step: Step) -> list[str]:
    return [text_of(message.get("content")) for message in step.messages()] or [""]
