"""Rows that give a request's lengths and no text: Mooncake, Bailian, BurstGPT, Azure and TraceLab.

No such file says its time unit or block size. Both are decided once, from its first rows.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

from orchestrator.readers.cells import from_json, is_blank, list_in, number, seconds, token_count
from orchestrator.readers.entry import Entry, RecordedCall
from orchestrator.readers.field_names import FieldNames, cells_of, plain, unit_in
from orchestrator.readers.traces.blocks import Prefixes
from orchestrator.scenario.schema import TIME_UNITS, Source
from workers.model.target import Json

_USUAL_BLOCK = 512
_LONGEST_MEAN_GAP_S = 10  # between the requests of a plausible trace
_EPOCHS = {"ns": 1e18, "us": 1e15, "ms": 1e12, "s": 1e9}  # how large today's dates are in each
_SPREADSHEET_DAYS = 36_526, 73_050  # the years 2000 to 2099
_TRACELAB_STARTS, _TRACELAB_ENDS = (
    ("user_message", "tool_result"),
    ("text", "reasoning", "tool_call"),
)


class Trace:
    """`sample` is the file's first rows. `read` takes a row as `cells_of` returns it."""

    def __init__(self, source: Source, key: str, columns: FieldNames, sample: list[Json]) -> None:
        self.decided: dict[str, None] = {}  # descriptions of what was decided, for the user
        self._source, self._key, self._columns = source, key, columns
        self._sample = [cells_of(row) for row in sample]
        # Each column's name as the file spells it, by its plain name.
        self._names = {plain(n): n for row in sample for n in row if not is_blank(row[n])}
        self._prefixes, self._roots = Prefixes(), dict[str, str]()

    def read(
        self, cells: Json, inputs: int, outputs: int | None, fields: Json
    ) -> Entry | RecordedCall:
        found, ids = self._columns.among(cells), from_json(cells.get("hashids"))
        prefix = token_count("prefix", cells.get("prefixlen", cells.get("prefixtokens"))) or 0
        inputs += prefix if "prefixlen" in cells else 0
        step = self._prefixes.step(inputs, ids, self._block_tokens if ids else 1, self._key)
        step.body = fields or None
        step.set_recorded_length(outputs)
        start_s = self.time_s(cells[found["timestamp"]]) if "timestamp" in found else None
        if (session := self._session(cells, found)) is None:
            return Entry([step], timestamp_s=start_s)
        call = RecordedCall(session, step, "alone", start_s, prefix_tokens=prefix)
        call.pause_s, call.rest_s = (
            delay_s(cells, found),
            number(cells.get("toolwaitafterms"), 1e-3),
        )
        if start_s is not None and "elapsedtime" in cells:
            call.end_s = start_s + (number(cells["elapsedtime"]) or 0)
        if (events := list_in(cells.get("timingevents"))) is not None:
            call.start_s, call.end_s = (
                self._latest(events, kinds) for kinds in (_TRACELAB_STARTS, _TRACELAB_ENDS)
            )
        call.order = number(cells.get("roundidx", cells.get("turn")))
        if cells.keys() & {"prefixlen", "prefixtokens"}:
            call.history = "prefix"
        elif self._turns_are_new:
            call.history = "live"
        elif not ids:
            call.history = "grown"
            self.decided["a prompt that has grown is taken to begin with the one before"] = None
        return call

    def time_s(self, value: Any) -> float:
        if number(value, strict=False) is None:
            return seconds(value, 1, self._key)
        return seconds(value, TIME_UNITS[self._time_unit], self._key)

    def _latest(self, events: list[Json], kinds: tuple[str, ...]) -> float | None:
        times = (event.get("timestamp") for event in events if event.get("event_type") in kinds)
        return max((seconds(at, 1, self._key) for at in times if at), default=None)

    def _session(self, cells: Json, found: dict[str, str]) -> str | None:
        if "parentchatid" in cells:  # Bailian names each request, and the one that it follows
            parent, own = str(cells["parentchatid"]), str(cells.get("chatid"))
            return self._roots.setdefault(
                own, own if parent == "-1" else self._roots.get(parent, parent)
            )
        name = cells.get(found.get("session", "id" if "roundidx" in cells else ""))
        return None if name is None else str(name)

    @cached_property
    def _block_tokens(self) -> int:
        pairs = []
        for cells in self._sample:
            tokens = number(
                cells.get(self._columns.among(cells).get("input_tokens", "")), strict=False
            )
            if tokens and (ids := list_in(cells.get("hashids"))):
                pairs.append((tokens, len(ids)))
        sizes = [_USUAL_BLOCK, *(2**power for power in range(13))]
        fits = (size for size in sizes if all(abs(t / size - n) < 1 for t, n in pairs))
        size = self._source.block_tokens or next(fits, _USUAL_BLOCK)
        self.decided[f"blocks of {size} tokens ({self._key}.block_tokens)"] = None
        return size

    @cached_property
    def _time_unit(self) -> str:
        unit = self._source.time_unit or self._likely_unit()
        self.decided[f"times in {unit} ({self._key}.time_unit)"] = None
        return unit

    def _likely_unit(self) -> str:
        column = self._columns.among(dict.fromkeys(self._names)).get("timestamp", "")
        if unit := unit_in(self._names.get(column, "")):
            return unit
        known = (number(cells.get(column), strict=False) for cells in self._sample)
        times = [time for time in known if time is not None] or [0]
        for unit, size in _EPOCHS.items():
            if size <= min(times) < 4 * size:
                return unit
        whole = all(float(time).is_integer() for time in times)
        first, last = _SPREADSHEET_DAYS
        fine = any(round(time, 3) != time for time in times)
        if fine and first <= min(times) <= max(times) <= min(last, min(times) + 31):
            return "days"
        if "parentchatid" in self._names:
            return "s"
        if "hashids" in self._names:
            return "ms" if whole or self._block_tokens == _USUAL_BLOCK else "s"
        names = self._names.keys()
        if "roundidx" in names or (
            "sessionid" in names and names & {"inputlength", "textinput", "delay"}
        ):
            return "ms"
        # Mooncake's names mean milliseconds, unless the times are fractions that lie close together.
        mooncake = column == "timestamp" and names >= {"inputlength", "outputlength"}
        sparse = max(times) - min(times) > _LONGEST_MEAN_GAP_S * (len(times) - 1)
        return "ms" if mooncake and (whole or sparse) else "s"

    @cached_property
    def _turns_are_new(self) -> bool:
        """Whether a turn's length is only its new text, as in AIPerf, and not the whole prompt."""
        found = self._columns.among(dict.fromkeys(self._names))
        authored = ("delay" in found or "timestamp" not in found) and not self._later_turns_repeat(
            found
        )
        new = self._source.turn_lengths == "new" if self._source.turn_lengths else authored
        what = "what it adds" if new else "its whole prompt"
        self.decided[f"a turn's length is {what} ({self._key}.turn_lengths)"] = None
        return new

    def _later_turns_repeat(self, found: dict[str, str]) -> bool:
        openings: dict[str, Any] = {}
        for cells in self._sample:
            with suppress(KeyError, TypeError, IndexError):
                session, first = str(cells[found["session"]]), from_json(cells["hashids"])[0]
                if session in openings:
                    return bool(openings[session] == first)
                openings[session] = first
        return False


def delay_s(cells: Json, found: dict[str, str]) -> float | None:
    """A plain `delay` is in milliseconds, as AIPerf has it."""
    column = found.get("delay", "")
    return number(cells.get(column), 1e-3 if column == "delay" or column.endswith("ms") else 1)
