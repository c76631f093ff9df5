"""`anonymize`: writes the trace of a file, whose replay is the load that the file would give."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, pairwise
from os import PathLike
from typing import Any

from orchestrator.console import counted, say, waiting
from orchestrator.errors import InputError
from orchestrator.prompts.tokenizer import Tokenizer, load_tokenizer
from orchestrator.readers.entry import BadRow, Entry, Remarks
from orchestrator.readers.files.origins import rows_of, shown_name
from orchestrator.readers.mapping.picker import Given
from orchestrator.readers.reading import Reading
from orchestrator.readers.traces.recording import RecordedSession, checked
from orchestrator.readers.traces.recording_row import CUT_OFF, SCHEMA, Row, Source, is_row
from orchestrator.recording import trace_file
from orchestrator.recording.blocks import MOST_TOKENS, Blocks, Key, name_of
from orchestrator.recording.lengths import Estimator
from orchestrator.recording.prompts import messages_of
from orchestrator.recording.serve import Tally
from orchestrator.recording.tracer import MOST_MODELS, counter_of
from orchestrator.scenario.read import build, merge, read_settings
from orchestrator.scenario.schema import Filter, Scenario
from workers.model import corpus
from workers.model.session import GENERATED, Step

# These say how a dataset is sent, and not how its file is read.
_FOR_THE_REPLAY = (
    "output_tokens",
    "shuffle",
    "order",
    "cache_bust",
    "salt",
    "images",
    "audio",
    "mix",
)
_Cuts = dict[tuple[int, int], set[int]]  # the lengths that a session uses of each passage


def anonymize(file: str | PathLike[str], output: str | PathLike[str], *overrides: str) -> Tally:
    """Write a trace with no text of anything that `dataset.path` reads.

    `overrides` are `dataset.*` and `tokenizer.*` keys that say how to read it, and `target.api`.
    """
    scenario, path, notes = _scenario(os.fspath(file), overrides), os.fspath(output), list[str]()
    tokenizer = load_tokenizer(scenario.tokenizer, None, lambda: None, notes)
    reading = Reading(scenario, "", lambda: tokenizer, None)
    existed, trace, requests, estimated = os.path.lexists(path), trace_file.create(path), 0, 0
    try:
        with waiting("Writing the trace"):
            for row in _rows(reading, scenario.target.api, tokenizer):
                trace_file.append(trace, row)
                requests += 1
                estimated += row.has_estimate
        if doubt := reading.account.about_times:  # the trace would give the times as certain
            raise InputError(f"{shown_name(reading.source)}: {doubt}")
        if not requests:
            raise InputError(
                " ".join([f"{shown_name(reading.source)} has no usable rows.", *reading.notes])
            )
    except BaseException as error:  # part of a trace would be taken for the whole
        with suppress(OSError):
            os.ftruncate(trace, 0) if existed else os.unlink(os.path.expanduser(path))
        if isinstance(error, OSError):
            raise InputError(
                f"cannot write {path}: {error.strerror}. Choose another path."
            ) from None
        raise
    finally:
        os.close(trace)
    if estimated:
        notes.append(
            f"The lengths of {counted(estimated, 'request')} are estimated; tokenizer.name counts them."
        )
    for note in notes + reading.notes:
        say(f"warning: {note}")
    wrote = f"Wrote {counted(requests, 'request')} to {path}, read as {reading.account.form}."
    say("\n".join([wrote, *reading.account.lines()]))
    return Tally(requests, estimated, {})


def _scenario(file: str, overrides: tuple[str, ...]) -> Scenario:
    settings = read_settings(None, overrides)
    keys = [
        f"{name}.{key}"
        for name, v in settings.items()
        for key in (v if isinstance(v, dict) else [""])
    ]
    for key in keys:
        section, _, name = key.partition(".")
        reads = section == "dataset" and name not in _FOR_THE_REPLAY
        if not (reads or section == "tokenizer" or key == "target.api"):
            raise InputError(
                f"{key.rstrip('.')} does not say how to read a file; give it to the replay."
            )
    scenario = build(merge(settings, {"dataset": {"path": file}}))
    if scenario.dataset.generated:
        raise InputError(
            f"dataset.kind={scenario.dataset.kind} reads no requests from a file; leave it out."
        )
    return scenario


def _rows(reading: Reading, api: str, tokenizer: Tokenizer) -> Iterator[Row]:
    writer, most = _Writer(api, tokenizer), reading.source.max_rows
    for serial, (entry, _) in enumerate(reading.entries()):  # to its end, which has the warnings
        if isinstance(entry, RecordedSession):
            yield from _copied(reading)
            return
        if most is None or serial < most:
            yield from writer.rows(serial, entry)


def _copied(reading: Reading) -> Iterator[Row]:
    """A trace of ours has no text, and its steps would lose its times. Its names are hashed again."""
    key, source = Key(), reading.source
    if source.max_rows or source.filter != Filter():
        raise InputError(f"{shown_name(source)} is a trace already; choose its rows in the replay.")
    for place, _, given in rows_of(Given(reading.source, "dataset"), None, Remarks()):
        try:
            if not is_row(given):
                raise BadRow("this row is of another kind than the trace before it; remove it.")
            row = None if given == CUT_OFF else checked(given)
        except BadRow as error:
            raise InputError(f"{shown_name(reading.source)}, {place}: {error}") from None
        if row is not None:
            row.id, row.session = name_of(key.number(row.id)), name_of(key.number(row.session))
            row.continues = row.continues and name_of(key.number(row.continues))
            row.follows = row.follows and name_of(key.number(row.follows))
            row.after = row.after and [name_of(key.number(each)) for each in row.after]
            yield row


class _Writer:
    def __init__(self, api: str, tokenizer: Tokenizer) -> None:
        self._api, self._tokenizer, self._count = api, tokenizer, counter_of(tokenizer)
        self._key, self._usual = Key(), Estimator()
        self._estimator = lru_cache(MOST_MODELS)(lambda model: Estimator())
        self._counted: Source = "tokenizer" if tokenizer.exact else "estimate"

    def rows(self, serial: int, entry: Entry) -> Iterator[Row]:
        ids = [name_of(self._key.number(serial, place)) for place in range(len(entry.steps))]
        last_use = {step.continues: place for place, step in enumerate(entry.steps)}
        histories, cuts = dict[int, Blocks](), _cuts_in(entry.steps)
        logged = _logged_counts(entry)
        for place, (step, reply) in enumerate(zip(entry.steps, entry.replies, strict=True)):
            row = Row(
                schema=SCHEMA,
                id=ids[place],
                session=ids[0],
                api=self._api,
                model=step.model,
                start_s=None if place else entry.timestamp_s,
                status="ok",
                input_tokens=None,
                output_tokens=step.output_tokens,
                max_tokens=step.cap and int(step.cap),
                after=[ids[earlier] for earlier in step.after],
                pause_s=step.pause_s if entry.recorded_session or step.pause_s else None,
                from_start=step.from_start,
            )
            self._set_output(row, step, reply)
            if step.continues is None:
                blocks = Blocks(self._key, self._count, step.model)
                tools = (step.body or {}).get("tools")
            else:
                blocks, tools = histories[step.continues].fork(), None
                row.continues = ids[step.continues]
                row.history_blocks = None if entry.steps[step.continues].answer else len(blocks.ids)
                if last_use[step.continues] == place:
                    del histories[step.continues]
            _add_prompt(blocks, step, tools, cuts)
            self._set_input(row, step, blocks, logged[place])
            yield row
            if place in last_use:
                histories[place] = _with_answer(blocks.fork(), step, row)

    def _set_output(self, row: Row, step: Step, reply: str | None) -> None:
        if step.output_tokens is not None:
            row.output_source = "file"
        elif reply:
            step.set_recorded_length(self._tokenizer.count(reply) or 1)
            row.output_tokens, row.output_source = step.output_tokens, self._counted

    def _set_input(self, row: Row, step: Step, blocks: Blocks, logged: int | None) -> None:
        estimator = self._usual if step.generated else self._estimator(step.model)
        shape = blocks.messages, bool(blocks.system_blocks)
        exact = self._tokenizer.exact and not blocks.media
        if logged and exact and logged == sum(self._usual.block_tokens(blocks.features)):
            logged = None  # it counts the text alone, with no template
        if logged:
            estimator.learn(blocks.features, *shape, logged)
        blocks.describe(row, estimator)
        row.input_tokens = logged or sum(row.block_tokens)
        if logged:
            row.input_source = "server"
        else:
            row.input_source = "file" if step.generated else "tokenizer" if exact else "estimate"


def _logged_counts(entry: Entry) -> list[int | None]:
    """What a server counted of each step's whole prompt, where a file has that beside the text."""
    counts: list[int | None] = []
    if len(entry.steps) > 1 and not entry.recorded_session:  # one count, of any of a chat's turns
        return [None] * len(entry.steps)
    for step in entry.steps:
        tokens = None if step.generated else step.input_tokens
        if tokens and step.continues is not None:
            # A count that could not hold the history is of the turn alone.
            before = counts[step.continues]
            answer = entry.steps[step.continues].output_tokens or 0
            tokens = tokens if before and tokens > before + answer // 2 else None
        counts.append(tokens)
    return counts


def _add_prompt(blocks: Blocks, step: Step, tools: Any, cuts: _Cuts) -> None:
    if not step.generated:
        for message in messages_of(list(step.messages()), tools):
            blocks.add(message)
        return
    for generated, parts in groupby(step.parts, lambda part: isinstance(part, GENERATED)):
        if generated:
            blocks.add_unseen("user", [block for part in parts for block in _blocks_of(part, cuts)])
        else:
            for message in messages_of(list(Step(list(parts)).messages())):
                blocks.add(message)


def _with_answer(blocks: Blocks, step: Step, row: Row) -> Blocks:
    if step.answer:
        blocks.add(*messages_of([step.answer]))
    else:  # the target's own answer, which is like no other
        blocks.add_unseen("assistant", _split(row.id, row.output_tokens or 1))
    return blocks


def _cuts_in(steps: list[Step]) -> _Cuts:
    cuts: _Cuts = {}
    for part in (part for step in steps for part in step.parts):
        if isinstance(part, corpus.Passage):
            cuts.setdefault((part.family, part.serial), set()).add(part.tokens)
    return cuts


def _blocks_of(part: Any, cuts: _Cuts) -> list[tuple[object, int]]:
    if isinstance(part, corpus.Passage):  # a shorter one is the start of a longer one
        name = part.family, part.serial
        return _split(name, part.tokens, cuts[name])
    return [
        block
        for place, number in enumerate(part.ids.tolist())
        for block in _split((part.family, number), min(part.size, part.tokens - place * part.size))
    ]


def _split(name: object, tokens: int, cuts: set[int] | None = None) -> list[tuple[object, int]]:
    edges = {*range(0, tokens, MOST_TOKENS), tokens, *(at for at in cuts or () if at < tokens)}
    return [((name, at), end - at) for at, end in pairwise(sorted(edges))]
