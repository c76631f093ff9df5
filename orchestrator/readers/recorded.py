"""Datasets that are read: prompts, conversations, traces and recorded sessions.

The file is read once before any load, so that a bad row cannot stop a run. Its rows go to a
temporary file in one form, from which any row can be fetched; memory holds only their offsets.
"""

import random
from array import array
from collections.abc import Callable
from functools import cached_property

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from orchestrator.console import counted, waiting
from orchestrator.errors import InputError
from orchestrator.prompts.draws import Recent, generator, lengths, mean_length
from orchestrator.prompts.generated import family
from orchestrator.prompts.media import Repeats
from orchestrator.prompts.tokenizer import NONE, Tokenizer
from orchestrator.readers.entry import Entry
from orchestrator.readers.files.origins import shown_name
from orchestrator.readers.reading import Reading
from orchestrator.readers.shared_file import SharedFile
from orchestrator.readers.sharing.opening import insert, opens_with_text
from orchestrator.readers.sharing.shared_starts import SharedStarts
from orchestrator.readers.sharing.sorting import no_room
from orchestrator.readers.sharing.users import Users, users_of
from workers.model.corpus import Blocks, Passage
from workers.model.session import Step

Alter = Callable[[list[Step]], None]
_LLM_LOAD_TEST_SEED = 1337
_FIRST_DATE_S = 1e9  # a smaller time counts from the start of its trace
_decode = msgspec.msgpack.Decoder(Entry).decode


class _Rows:
    """A file's rows in a spool, in the file's order, and what was counted on the way."""

    def __init__(self, reading: Reading) -> None:
        self.spool, self.starts = SharedFile(), SharedStarts(reading.source)
        self.offsets, self.numbers = array("q", [0]), array("q")
        self.step_counts, self.times_s = array("i"), array("d")
        self.output_tokens = self.steps_with_length = self.without_length = 0
        self.has_replies = self.generated = self.has_pauses = False
        # To a check, replies are the right answers, and give no length.
        self.uses_replies = not reading.originals
        try:
            self._read(reading)
            self.spool.file.flush()
            if reading.originals:
                reading.originals.finish()
        except OSError as error:
            raise no_room(error) from None

    def _read(self, reading: Reading) -> None:
        write, offset = self.spool.file.write, 0
        for entry, data in reading.entries():
            steps = entry.steps
            self.offsets.append(offset := offset + write(data))
            self.step_counts.append(len(steps))
            self.numbers.append(reading.rows - 1)
            self.starts.add(first := steps[0])
            if entry.timestamp_s is not None:
                self.times_s.append(entry.timestamp_s)
            if len(steps) == 1 and first.output_tokens:  # as nearly all rows of a large file are
                self.output_tokens += first.output_tokens
                self.steps_with_length += 1
            else:
                self._count_lengths(entry)
                self.has_pauses |= entry.recorded_session and len(steps) > 1
            if not self.generated:
                for step in steps:
                    self.generated |= step.generated

    def _count_lengths(self, entry: Entry) -> None:
        known, unset = self.steps_with_length, False
        for step, reply in zip(entry.steps, entry.replies, strict=True):
            if step.output_tokens:
                self.output_tokens += step.output_tokens
                self.steps_with_length += 1
            elif not ((reply and self.uses_replies) or step.cap):
                unset = True
        self.without_length += unset
        self.has_replies |= (
            known == self.steps_with_length and any(entry.replies) and self.uses_replies
        )


class Recorded:
    def __init__(
        self, reading: Reading, seed: int, name: str, tokenizer: Callable[[], Tokenizer]
    ) -> None:
        source = self._source = reading.source
        self.notes, rows = reading.notes, _Rows(reading)
        if not rows.step_counts:
            raise InputError(" ".join([f"{shown_name(source)} has no usable rows.", *self.notes]))
        self._spool, self._offsets = rows.spool, rows.offsets
        self.longest, self.opening = reading.longest, reading.opening
        self.originals = reading.originals
        self.needs_corpus, self.has_pauses = rows.generated, rows.has_pauses

        fixed = source.output_tokens
        self._output = fixed and lengths(fixed, seed, f"output/{name}")
        self._reply_tokens = Recent[str, int](self._reply_counter(rows, tokenizer).count, 4096)
        self.has_lengths = bool(fixed or rows.steps_with_length or rows.has_replies)
        self.rows_without_length = 0 if fixed else rows.without_length
        if rows.steps_with_length and self.rows_without_length:
            unset = counted(self.rows_without_length, "row")
            self.notes.append(f"{shown_name(source)}: no output length is set for {unset}.")
        known = rows.output_tokens / rows.steps_with_length if rows.steps_with_length else None
        self.mean_output_tokens = mean_length(fixed) if fixed else known

        self._order, self.timestamps_s = self._ordered(rows, reading.rows, seed, name)
        self.rows = len(self._order)
        firsts = (self._entry(position).steps[0] for position in range(self.rows))
        self._shared = rows.starts.shares(self._order, self.opening, firsts)
        self._step_counts = np.asarray(rows.step_counts)[self._order]
        self.mean_steps = float(self._step_counts.mean())
        shares = {"image_url": source.images.repeat_share, "input_audio": source.audio.repeat_share}
        self._repeats = {
            kind: Repeats(share, seed, f"{kind}/{name}") for kind, share in shares.items() if share
        }

    def _reply_counter(self, rows: _Rows, tokenizer: Callable[[], Tokenizer]) -> Tokenizer:
        """Answers are counted while the load runs, when the server must not be asked."""
        if self._output or not rows.has_replies:
            return NONE
        if not (local := tokenizer() if tokenizer().mode != "server" else NONE).exact:
            told = "Output lengths are estimated from the recorded answers"
            self.notes.append(f"{told}; set tokenizer.name to count them.")
        return local

    def _ordered(
        self, rows: _Rows, file_rows: int, seed: int, name: str
    ) -> tuple[NDArray[np.int64], NDArray[np.float64] | None]:
        """The rows in the order of sending, and their times from the first, if all have one."""
        source, order = self._source, np.arange(len(rows.step_counts))
        if len(rows.times_s) == len(order):
            order = np.argsort(rows.times_s, kind="stable")
            times_s = self._from_first(np.asarray(rows.times_s)[order])
            return order[: source.max_rows], times_s[: source.max_rows]
        if source.order:
            random.Random(_LLM_LOAD_TEST_SEED).shuffle(its_order := list(range(file_rows)))
            order = np.argsort(np.argsort(its_order)[rows.numbers])
        elif source.shuffle:
            generator(seed, f"shuffle/{name}").shuffle(order)
        if rows.times_s:
            untimed = counted(len(order) - len(rows.times_s), "row")
            self.notes.append(
                f"{shown_name(source)}: its timestamps are not used, since there is none for {untimed}."
            )
        return order[: source.max_rows], None

    def _from_first(self, times_s: NDArray[np.float64]) -> NDArray[np.float64]:
        """Dates in whole seconds would open each second with a burst, so they are spread over it."""
        since_s: NDArray[np.float64] = times_s - times_s[0]
        if times_s[0] < _FIRST_DATE_S or (times_s % 1).any() or np.diff(times_s).all():
            return since_s
        firsts, ends = (times_s.searchsorted(times_s, side) for side in ("left", "right"))
        self.notes.append(
            f"{shown_name(self._source)}: its dates are in whole seconds, so the sessions that "
            "share a second are spread evenly over it."
        )
        return np.asarray(since_s + (np.arange(len(times_s)) - firsts) / (ends - firsts))

    @cached_property
    def users(self) -> Users:
        """It takes another pass over the rows, which only a scaled replay needs."""
        with waiting("Finding what the trace's users share"):
            return users_of(map(self._entry, range(self.rows)), self._source)

    def step_counts(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.asarray(self._step_counts[positions % self.rows], np.int64)

    def session(
        self, position: int, salt: str | None, run: str = "", alter: Alter | None = None
    ) -> list[Step]:
        """The session at a position, with the file repeated for ever.

        A salt goes before its prompt. A row that is used again is marked with the `run` and the
        pass, so that no cache has it, unless repeats are asked for. `alter` comes before both.
        """
        entry = self._entry(position)
        repeat = 0 if self._source.cache_bust is False else position // self.rows
        if shared := self._shared[int(repeat > 0 and not self.has_pauses), position % self.rows]:
            entry.steps[0].shared = float(shared)
        if alter:
            alter(entry.steps)
        for number, (step, reply) in enumerate(zip(entry.steps, entry.replies, strict=True)):
            if self._output:
                step.output_tokens = self._output(position + number * self.rows)
            elif reply and step.output_tokens is None and not self.originals:
                step.set_recorded_length(self._reply_tokens[reply] or 1)
            if repeat and step.generated:  # a trace that is used again gets new text
                step.parts = [
                    replace(p, family=family(p.family, repeat))
                    if isinstance(p, Passage | Blocks)
                    else p
                    for p in step.parts
                ]
            elif opens_with_text(step):
                if repeat:  # the mark follows what all rows share, which may stay cached
                    insert(step, *self.opening.end_in(step), f"({repeat}{run and '-'}{run}) ")
                if salt:
                    insert(step, 0, 0, f"{salt} ")
        for kind, repeats in self._repeats.items():
            if (original := repeats.original(position)) != position:
                _take_media(entry.steps[0], self._entry(original).steps[0], kind)
        return entry.steps

    def _entry(self, position: int) -> Entry:
        row = self._order[position % self.rows]
        return _decode(self._spool[self._offsets[row] : self._offsets[row + 1]])


def _take_media(step: Step, other: Step, kind: str) -> None:
    ours, theirs = step.parts[-1], other.parts[-1]
    if isinstance(ours, dict) and isinstance(theirs, dict) and isinstance(ours["content"], list):
        taken = [part for part in theirs["content"] if isinstance(part, dict) and kind in part]
        if taken and any(kind in part for part in ours["content"]):
            ours["content"] = [part for part in ours["content"] if kind not in part] + taken
