"""Reads a row by its mapping: as a whole session, as one call within one, or as one message."""

import math
import re
from collections import Counter
from typing import Any

import msgspec

from orchestrator.readers.cells import is_missing, number, token_count
from orchestrator.readers.entry import BadRow, Entry, RecordedCall, Remarks
from orchestrator.readers.mapping.mapper import Mapper, Mapping
from orchestrator.readers.mapping.names import leaf
from orchestrator.readers.mapping.request_fields import body_of
from orchestrator.readers.message_rows import Message
from orchestrator.readers.messages import chats
from orchestrator.readers.messages.attached import attach
from orchestrator.readers.outcomes import why_left_out
from orchestrator.readers.sessions import Sessions
from orchestrator.readers.texts import Texts
from orchestrator.readers.traces.lengths import Lengths
from workers.dialects import Dialect
from workers.model.session import Step, cap_in
from workers.model.target import Json

# What a log has in place of a text that it did not keep whole.
_HIDDEN = re.compile(
    rb'litellm_truncated|redacted-by-litellm|"\W{0,2}(?:REDACTED|redacted)\W{0,2}"'
)
_MESSAGE_FIELDS = {"toolcalls": "tool_calls", "toolcallid": "tool_call_id"}
_MESSAGE_FIELDS |= {"toolresults": "tool_results", "functioncall": "function_call"}
_MESSAGE_FIELDS |= {"reasoningcontent": "reasoning_content"}
_MOST_MODELS = 100


class Form:
    def __init__(self, mapper: Mapper, dialect: Dialect, folder: str, remarks: Remarks) -> None:
        """Paths of images and sounds are relative to `folder`."""
        self._source, self._key = mapper.given.source, mapper.given.key
        self.texts = Texts(mapper.given, dialect, only_row=len(mapper.survey.rows) == 1)
        self.lengths = Lengths(mapper)
        self.sessions = Sessions(mapper, self.texts, dialect)
        self.models = Counter[str]()  # that its rows name
        self.adds_template = "messages" in dialect.takes
        self._uploads = dialect.uploads
        self.timed = self.untimed = 0  # how many of its rows have a start, of those in no session
        skips = self._source.bad_rows == "skip" and mapper.has_times
        self._needs_times = self._source.kind == "trace" or skips
        self._responses = set[str]()
        self.has_caps, self.hidden = False, 0  # how many rows' texts were not kept
        self._dialect, self._folder, self._left_out = dialect, folder, remarks.left_out
        self._blocks, self._arrival_s = "blocks" in dialect.takes, 0.0

    def read(self, mapping: Mapping, cells: Json, row: int) -> Entry | None:
        """None if it is left out, or is kept in `sessions` until the rest of its session is read."""
        values = {ours: cells[path] for ours, path in mapping.firsts}
        if mapping.has_outcome and (why := why_left_out(mapping, cells, values, self._dialect)):
            self._left_out[why] += 1
            return None
        if "response_id" in values:
            if (response := str(values["response_id"])) in self._responses:
                self._left_out["with another's response"] += 1
                return None
            self._responses.add(response)
        if mapping.problem:
            raise BadRow(mapping.problem)
        if "role" in values:
            self._add_message(mapping, cells, values, row)
            return None
        if not mapping.asks or not (entry := self._entry(mapping, cells, values)).steps:
            silent = mapping.asks and _count(mapping, cells, "output_tokens") == 0
            self._left_out["with no output tokens" if silent else "with no request in them"] += 1
            return None
        if mapping.model and len(self.models) < _MOST_MODELS:
            self.models[str(cells[mapping.model])] += 1
        own_id, model = values.get("id"), values.get("model")
        for step in entry.steps:
            step.source_row = row
            if own_id is not None:
                step.source_id = str(own_id)
            if model is not None:
                step.model = str(model)
        if mapping.only_starts:
            entry.timestamp_s = mapping.seconds["timestamp"](values["timestamp"])
        elif (mapping.seconds or mapping.has_parents or "session" in values) and not self._placed(
            entry, mapping, values
        ):
            return None
        if entry.timestamp_s is not None:
            self.timed += 1
        elif self._needs_times:
            raise BadRow(f"no timestamp; name its field with {self._key}.fields.timestamp=FIELD.")
        else:
            self.untimed += 1
        return entry

    def _entry(self, mapping: Mapping, cells: Json, values: Json) -> Entry:
        body = body_of(cells, mapping.sent) if mapping.sent else {}
        inputs = _count(mapping, cells, "input_tokens") if "input_tokens" in values else None
        outputs = self._outputs(mapping, cells, body) if "output_tokens" in values else None
        if body and not self.has_caps:
            self.has_caps = bool(cap_in(body))
        if mapping.has_text and not (mapping.logged and self._is_hidden(values)):
            entry = self._of_texts(mapping, cells, values, body)
            if outputs == 0 and mapping.logged and self._dialect.generates:
                return Entry([])
            if outputs == 0 and self._needs_length(mapping, body):
                raise BadRow("the output length is 0; it must be at least 1.")
        else:
            entry, inputs = self._generated(mapping, values, inputs, outputs), None
            for name in ("tool_choice", "parallel_tool_calls") if body else ():
                body.pop(name, None)  # its length includes any tools
        for step in entry.steps:
            if body:
                step.body = body
            if outputs and body:
                step.set_recorded_length(outputs)
            elif outputs:
                step.output_tokens = outputs
        if inputs and entry.steps:
            entry.steps[0].input_tokens = inputs
        return entry

    def _outputs(self, mapping: Mapping, cells: Json, body: Json) -> int | None:
        if (
            "thinking" in body
            and "budget_tokens" in body["thinking"]
            and not self._source.fields.output_tokens
        ):
            return None  # a limit below a thinking budget would be refused
        tokens = _count(mapping, cells, "output_tokens")
        if tokens and mapping.choices and "." in mapping.fields["output_tokens"][0]:
            # The file's count is of all choices.
            return math.ceil(tokens / (token_count("n", cells[mapping.choices]) or 1))
        return tokens

    def _needs_length(self, mapping: Mapping, body: Json) -> bool:
        limited = self._source.output_tokens or cap_in(body)
        return self._dialect.generates and not (mapping.request or limited)

    def _generated(
        self, mapping: Mapping, values: Json, inputs: int | None, outputs: int | None
    ) -> Entry:
        if "token_ids" in values:
            self.texts.forms["token ids, for generated prompts"] = None
            return Entry([self.lengths.step_of_tokens(values["token_ids"])])
        if not inputs or (outputs == 0 and self._dialect.generates):
            return Entry([])
        self.texts.forms["lengths, for generated prompts"] = None
        return Entry([self.lengths.step(inputs, values.get("hash_ids"), mapping)], [None])

    def _is_hidden(self, values: Json) -> bool:
        said = values.get("messages", values.get("prompt"))
        hidden = bool(
            _HIDDEN.search(msgspec.json.encode([said, values.get("system")], enc_hook=str))
        )
        self.hidden += hidden
        return hidden

    def _of_texts(self, mapping: Mapping, cells: Json, values: Json, body: Json) -> Entry:
        try:
            entry = self.texts.entry(mapping, cells, values, body)
            if "tools" in values and (tools := self._tools(values["tools"])):
                body["tools"] = tools
        except BadRow as error:
            way = f" For generated prompts of its length, set {self._key}.fields.prompt=none."
            raise BadRow(f"{error}{way * (mapping.logged and 'input_tokens' in values)}") from None
        if "answer" in values and len(entry.steps) == 1:
            entry.replies = [chats.reply_in(values["answer"]) or str(values["answer"])]
        if entry.steps and (mapping.has_media or not self.texts.single_prompt):
            media = (
                {kind: values[kind] for kind in ("image", "audio") if kind in values}
                if mapping.has_media
                else {}
            )
            if media:
                self.texts.forms[f"with {' and '.join(media).replace('image', 'images')}"] = None
            attach(entry.steps[0], media, self._folder, raw=self._uploads)
        return entry

    def _tools(self, given: Any) -> list[Json]:
        try:
            return chats.tools_of(given, keep_blocks=self._blocks)
        except BadRow as error:
            raise BadRow(f"{error} To send none, set {self._key}.fields.tools=none.") from None

    def _times_s(self, mapping: Mapping, values: Json) -> Json:
        times = {ours: read(values[ours]) for ours, read in mapping.seconds.items()}
        start_s, end_s, took_s = times.get("timestamp"), times.get("end"), times.get("duration")
        if "gap" in times:
            times["timestamp"] = self._arrival_s = self._arrival_s + (times["gap"] or 0)
        elif took_s is not None and start_s is not None:
            times["end"] = start_s + took_s
        elif took_s is not None and end_s is not None:
            times["timestamp"] = end_s - took_s
        return times

    def _placed(self, entry: Entry, mapping: Mapping, values: Json) -> Entry | None:
        """Give the entry its timestamp. If the row names a session, keep it as a call of that."""
        times = self._times_s(mapping, values)
        entry.timestamp_s = times.get("timestamp")
        if len(entry.steps) > 1 or (session := self._session(mapping, values)) is None:
            return entry
        step = entry.steps[0]
        call = RecordedCall(session, step, "alone", entry.timestamp_s, times.get("end"))
        call.pause_s = times.get("delay")
        call.rest_s = times.get("delay_after")
        call.reply = entry.replies[0]
        call.order = _order(values)
        if "prefix_tokens" in values:
            call.history = "prefix"
            call.prefix_tokens = token_count("the prefix", values["prefix_tokens"]) or 0
        elif step.generated or (
            self.texts.single_prompt and not mapping.request and "history" not in values
        ):
            call.history = "live"  # or a whole prompt; `Sessions` decides that for the whole file
        self.sessions.add(call, mapping)
        return None

    def _session(self, mapping: Mapping, values: Json) -> str | None:
        if not is_missing(session := values.get("session")):
            return str(session)
        if not mapping.has_parents or "id" not in values:
            return None
        self.sessions.link(str(values["id"]), values.get("parent"))
        return str(values["id"])

    def _add_message(self, mapping: Mapping, cells: Json, values: Json, row: int) -> None:
        said = {"role": str(values["role"]), "content": values.get("prompt")}
        said |= {
            _MESSAGE_FIELDS[leaf(path)]: cells[path] for path in mapping.fields.get("calls", ())
        }
        times, body = self._times_s(mapping, values), body_of(cells, mapping.sent)
        if "tools" in values:
            body["tools"] = self._tools(values["tools"])
        own_id, parent = (
            None if is_missing(v := values.get(n)) else str(v) for n in ("id", "parent")
        )
        step = Step([said], None, _count(mapping, cells, "output_tokens"), body or None)
        step.source_row, step.source_id, step.model = row, own_id, values.get("model")
        message = Message(
            step,
            values.get("system"),
            parent,
            _order(values),
            times.get("timestamp"),
            times.get("delay"),
        )
        self.sessions.add_message(self._session(mapping, values) or "", message)


def _count(mapping: Mapping, cells: Json, ours: str) -> int | None:
    if (paths := mapping.fields.get(ours)) is None:
        return None
    if len(paths) == 1:
        return token_count(ours, cells[paths[0]])
    return sum(token_count(ours, cells[path]) or 0 for path in paths)


def _order(values: Json) -> float | None:
    return number(values.get("turn"), strict=False)
