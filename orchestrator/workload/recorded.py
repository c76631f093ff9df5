"""Datasets from a file: prompts, conversations and traces.

The file is read once before any load, so that a bad row stops nothing half-way. Its rows go to a
temporary file in one form, from which any row can be fetched; memory holds only their offsets.
"""

import os
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import lru_cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from orchestrator.console import counted
from orchestrator.errors import InputError
from orchestrator.scenario.schema import Filter, Source
from orchestrator.scenario.secrets import mask_url
from orchestrator.workload.draws import generator, lengths, mean_length
from orchestrator.workload.forms import Entry, Form
from orchestrator.workload.rows import BadRow, bad_row, read_rows
from orchestrator.workload.tokenizer import NONE, Tokenizer
from workers.dialects.ask import text_of
from workers.orders import Turn

_SHORTEST_PREFIX_CHARS = 64  # less than this fills no block of a prefix cache
_decode = msgspec.msgpack.Decoder(Entry).decode


class Recorded:
    def __init__(
        self,
        source: Source,
        seed: int,
        name: str,
        tokenizer: Callable[[], Tokenizer],
        *,
        text_only: bool,
    ) -> None:
        self.notes: list[str] = []
        self.needs_corpus = self._has_replies = False
        self._source, self._tokenizer, self._text_only = source, tokenizer, text_only
        self._key = f"dataset.mix.{name}" if name else "dataset"
        self._location = source.path or ""
        fixed = source.output_tokens
        self._output = fixed and lengths(fixed, seed, f"output/{name}")
        self._reply_tokens = lru_cache(maxsize=4096)(lambda reply: self._local().count(reply))
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as we do)
        self._common_start: str | None = None

        self._offsets, turn_counts, times_s = array("q", [0]), array("H"), array("d")
        output_tokens = rows_with_length = 0
        try:
            for entry, data in self._entries():
                self._offsets.append(self._offsets[-1] + self._spool.write(data))
                turn_counts.append(len(entry.turns))
                if entry.timestamp_s is not None:
                    times_s.append(entry.timestamp_s)
                if tokens := entry.turns[0].output_tokens:
                    output_tokens += tokens
                    rows_with_length += 1
            self._spool.flush()
        except OSError as error:
            raise InputError(
                f"cannot keep the dataset in {tempfile.gettempdir()}: {error.strerror}. "
                "Point TMPDIR at a disk with room for a copy of it."
            ) from None
        if not turn_counts:
            raise InputError(
                " ".join([f"{mask_url(self._location)} has no usable rows.", *self.notes])
            )

        if self._has_replies and not self._local().exact:
            self.notes.append(
                "Output lengths are estimated from the recorded answers; "
                "set tokenizer.name to count them."
            )
        if 0 < rows_with_length < len(turn_counts) and not self._output:
            unset = counted(len(turn_counts) - rows_with_length, "row")
            self.notes.append(
                f"{mask_url(self._location)}: the model chooses the length for {unset} with none."
            )

        self._order = np.arange(len(turn_counts))
        self.timestamps_s: NDArray[np.float64] | None = None
        if len(times_s) == len(turn_counts):
            self._order = np.argsort(times_s, kind="stable")[: source.max_rows]
            self.timestamps_s = np.asarray(times_s)[self._order] - min(times_s)
        elif source.shuffle:
            generator(seed, f"shuffle/{name}").shuffle(self._order)
        self._order = self._order[: source.max_rows]
        self._turn_counts = np.asarray(turn_counts)[self._order]
        self.rows = len(self._order)
        self.mean_turns = float(self._turn_counts.mean())
        self.mean_output_tokens = output_tokens / rows_with_length if rows_with_length else None
        if source.output_tokens:
            self.mean_output_tokens = mean_length(source.output_tokens)

    def turn_counts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(self._turn_counts[positions % self.rows], np.int64)

    def conversation(self, position: int, salt: str | None) -> list[Turn]:
        """The turns at a position of the endlessly repeated file. A salt busts the cache."""
        repeat, place = divmod(position, self.rows)
        row = self._order[place]
        start, end = self._offsets[row], self._offsets[row + 1]
        entry = _decode(os.pread(self._spool.fileno(), end - start, start))
        for number, (turn, reply) in enumerate(zip(entry.turns, entry.replies, strict=True)):
            if self._output:
                turn.output_tokens = self._output(position + number * self.rows)
            elif reply and turn.output_tokens is None:
                turn.output_tokens = self._reply_tokens(reply) or 1
        first = entry.turns[0]
        if first.passages:  # a trace that is used again gets new text
            first.passages = [
                msgspec.structs.replace(p, family=p.family + 3 * repeat) for p in first.passages
            ]
        elif salt:
            if repeat:  # after what all rows share, so that only the row's own text is new again
                shared = len(self._common_start or "")
                at = shared if shared >= _SHORTEST_PREFIX_CHARS else 0
                _insert(first, -1, at, f"({repeat}) ")
            _insert(first, 0, 0, f"{salt} ")
        return entry.turns

    def _local(self) -> Tokenizer:
        """Answers are counted while the load runs, when the server must not be asked."""
        return NONE if (tokenizer := self._tokenizer()).mode == "server" else tokenizer

    def _entries(self) -> Iterator[tuple[Entry, bytes]]:
        form, left_out = Form(self._source, self._key), Counter[str]()
        talk: Entry | None = None
        for place, row in self._rows(form):
            try:
                entry = form.read(row)
                if entry is None:
                    left_out["with no request in them"] += 1
                    continue
                if not self._passes(entry, self._source.filter):
                    left_out[f"outside {self._key}.filter"] += 1
                    continue
                self._inspect(entry)
                # `turns` makes a conversation of consecutive rows that are single prompts.
                if talk is not None:
                    later = [
                        Turn(prompt=_texts(t)[-1], output_tokens=t.output_tokens)
                        for t in entry.turns
                    ]
                    entry = Entry(
                        talk.turns + later, talk.replies + entry.replies, talk.timestamp_s
                    )
                data = msgspec.msgpack.encode(entry)
            except BadRow as error:
                raise bad_row(self._location, place, error) from None
            except (UnicodeError, TypeError, OverflowError):
                problem = BadRow("it holds a value that JSON cannot carry.")
                raise bad_row(self._location, place, problem) from None
            unfinished = form.single_prompt and len(entry.turns) < (self._source.turns or 1)
            talk = entry if unfinished else None
            if talk is None:
                yield entry, data
        if talk is not None:
            yield talk, msgspec.msgpack.encode(talk)
        for why, rows in left_out.items():
            self.notes.append(f"{mask_url(self._location)}: left out {counted(rows, 'row')} {why}.")

    def _rows(self, form: Form) -> Iterator[tuple[str, object]]:
        rows = read_rows(self._location, form.is_header, self.notes)
        for number, (place, row) in enumerate(rows):
            if number > 0:
                yield place, row
            elif len(inner := form.unwrapped(row)) > 1 or inner[0] is not row:
                yield from ((f"item {n}", item) for n, item in enumerate(inner, 1))
            elif not form.is_metadata(row):
                yield place, row

    def _inspect(self, entry: Entry) -> None:
        first = entry.turns[0]
        self.needs_corpus |= bool(first.passages)
        self._has_replies |= any(entry.replies) and not self._output
        if first.passages:
            return
        asked = _texts(first)[-1]
        if self._common_start is None or not asked.startswith(self._common_start):
            common = os.path.commonprefix([asked, self._common_start or asked])  # noqa: RUF071
            self._common_start = common[: common.rfind(" ") + 1]
        parts = [m.get("content") for turn in entry.turns for m in turn.messages or ()]
        parts = [part for content in parts if isinstance(content, list) for part in content]
        if self._text_only and ("tools" in (first.body or {}) or not all(map(text_of, parts))):
            raise BadRow(
                "it has images or tools, which this API cannot carry; use target.api=chat."
            )

    def _passes(self, entry: Entry, bounds: Filter) -> bool:
        if not any(astuple(bounds)):
            return True
        first, reply = entry.turns[0], entry.replies[0]
        inputs, outputs = first.input_tokens, first.output_tokens
        if inputs is None:
            inputs = sum(self._tokenizer().count_each(_texts(first)))
        if outputs is None and reply:
            outputs = self._reply_tokens(reply)
        if outputs is None and (bounds.min_output_tokens or bounds.max_output_tokens):
            raise BadRow(f"it has no output length for {self._key}.filter to judge.")
        outputs = outputs or 0
        return (
            (bounds.min_input_tokens or 0) <= inputs <= (bounds.max_input_tokens or inputs)
            and (bounds.min_output_tokens or 0) <= outputs <= (bounds.max_output_tokens or outputs)
            and inputs + outputs <= (bounds.max_total_tokens or inputs + outputs)
        )


def _texts(turn: Turn) -> list[str]:
    if turn.messages:
        return [text_of(message.get("content")) for message in turn.messages]
    return [turn.prompt or ""]


def _insert(turn: Turn, message: int, at: int, mark: str) -> None:
    if turn.messages is None:
        prompt = turn.prompt or ""
        turn.prompt = prompt[:at] + mark + prompt[at:]
    elif isinstance(content := turn.messages[message].get("content") or "", str):
        turn.messages[message]["content"] = content[:at] + mark + content[at:]
    else:
        turn.messages[message]["content"] = [{"type": "text", "text": mark}, *content]
