"""Finds the column that holds each field, such as the prompt, by the names that datasets use."""

import re
from functools import lru_cache
from typing import Any

from orchestrator.prompts.generated import TEMPLATE_TOKENS
from orchestrator.readers.cells import is_blank, number
from orchestrator.scenario.schema import Fields
from workers.model.session import CAPS
from workers.model.target import Json

_UNITS = {
    spelling: unit
    for unit, spellings in {
        "s": "s sec secs second seconds",
        "ms": "ms msec millis milliseconds",
        "us": "us µs μs usec micros microseconds",
        "ns": "ns nsec nano nanos nanoseconds",
        "min": "min mins minutes",
        "h": "h hours",
        "days": "days",
    }.items()
    for spelling in spellings.split()
}
# The names that each field's column may have, in order of preference.
# Case, spaces and punctuation do not count.
_SPELLINGS = {
    "prompt": "prompt question instruction text query problem text_input user_prompt user_message "
    "user_input input_text prompt_text prompts input inputs user human problem_statement texts",
    "system": "system_prompt system system_message system_instruction",
    "messages": "messages conversations conversation turns contents dialogue dialog chat",
    "input_tokens": "planned_input_tokens input_tokens tok_input_length input_length input_len "
    "context_tokens request_tokens input_tokens_total prompt_tokens prompt_len prompt_length "
    "num_prefill_tokens num_prompt_tokens prompt_tokens_count isl",
    "output_tokens": "output_tokens tok_output_length output_length output_len generated_tokens "
    "response_tokens planned_output_tokens completion_tokens num_decode_tokens output_tokens_count "
    "osl usage.completion_tokens usage.output_tokens response.usage.completion_tokens "
    "gen_ai.usage.output_tokens",
    "timestamp": "timestamp due_ns arrival_time arrived_at arrival_ms "
    + " ".join(f"{stem}_{unit}" for stem in ("timestamp", "arrival_time") for unit in _UNITS),
    "session": "session_id conversation_id thread_id session",
    "image": "image images image_url image_urls image_path image_paths image_file image_files "
    "decoded_image img",
    "audio": "audio audios audio_url audio_path audio_file audio_files audio_filepath",
    "answer": "",
    "context": "context contexts passage article document background",
    "options": "choices options",
    "documents": "documents passages docs texts",
    "delay": "delay delay_ms think_time_ms delay_s think_time",
    "tools": "tools functions function",
}
_ANSWER = re.compile(
    r"answer|output|response|completion|solution|reply|assistant|chosen|rejected|target|label|"
    r"reference|gold|truth|expected|summary|highlights|explanation|rationale|reasoning|result|"
    r"^(gpt|bot|cot)"
)
_LABEL = re.compile(
    r"(id|uuid|url|name|type|category|source|model|date|time|language|tags?|topic|notes?)$"
)
_LOAD = re.compile(
    r"image|img|photo|picture|video|audio|speech|session|thread|delay|thinktime|pause|context|"
    r"history|passage|document|attachment|prefix|tools|functions|lora"
)


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def unit_in(name: str) -> str | None:
    """The time unit that ends a column's name, as in "timestamp_s", "Time (ms)" or "startNs"."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=time|tamp|ival)(?=[mun]s$))", " ", name)
    return _UNITS.get(re.findall(r"[^\W_]+|^", parted.lower())[-1])


def cells_of(row: Json) -> Json:
    return {plain(name): value for name, value in row.items() if not is_blank(value)}


class FieldNames:
    def __init__(self, fields: Fields) -> None:
        self._given = {field: name for field, name in vars(fields).items() if name}
        self.names = {field: list(map(plain, names.split())) for field, names in _SPELLINGS.items()}
        self.names |= {field: [plain(name)] for field, name in self._given.items()}
        self._given = {field: name for field, name in self._given.items() if name != "none"}
        if fields.prompt:  # the user has said what the prompt is
            self.names |= {"context": [], "options": []} | (
                {} if fields.messages else {"messages": []}
            )
        # The columns that are never sent as request fields.
        self.reserved = {*map(plain, self._given.values()), *self.names["output_tokens"]}
        self._find = lru_cache(256)(self._columns_among)

    def flattened(self, row: Json) -> Json:
        """The row, plus a column for each dotted name in `dataset.fields`, like data.question."""
        for name in self._given.values():
            if "." in name and name not in row:
                row = row | {name: _at(row, name.split("."))}
        ids = self._given.get("hash_ids")
        return row | {"hash_ids": row.get(ids)} if ids else row

    def among(self, cells: Json) -> dict[str, str]:
        """Maps each field to its column, for the fields that this row has."""
        return self._find(tuple(cells))

    def _columns_among(self, columns: tuple[str, ...]) -> dict[str, str]:
        found = {f: next((n for n in names if n in columns), "") for f, names in self.names.items()}
        return {field: column for field, column in found.items() if column}

    def holds_requests(self, names: list[str]) -> bool:
        has = self._find(columns := tuple(map(plain, names))).keys()
        capped = any(plain(cap) in columns for cap in CAPS)
        lengths = "input_tokens" in has and (
            capped or bool(has & {"timestamp", "output_tokens", "session"})
        )
        return bool(has & {"prompt", "messages", "audio"}) or lengths

    def missing(self, row: Json) -> tuple[str, str] | None:
        """The first (field, column) of `dataset.fields` whose column the row lacks."""
        has = {plain(name) for name, value in row.items() if value is not None or "." not in name}
        return next(((f, name) for f, name in self._given.items() if plain(name) not in has), None)


def _at(value: Any, path: list[str]) -> Any:
    for name in path:
        if isinstance(value, list) and name.isdigit() and int(name) < len(value):
            value = value[int(name)]
        else:
            value = value.get(name) if isinstance(value, dict) else None
    return value


def likely_prompts(row: Json, prefix: str = "") -> list[str]:
    """The columns whose text could be the prompt, longest first. Answers are left out."""
    found: dict[str, int] = {}
    for name, value in row.items():
        if is_answer(name):
            continue
        if isinstance(value, dict) and prefix.count(".") < 3:
            found |= dict.fromkeys(likely_prompts(value, f"{prefix}{name}."), 1)
        elif (
            isinstance(value, str)
            and re.search(r"[^\W\d]", value)
            and not _LABEL.search(plain(name))
        ):
            found[prefix + name] = len(value)
    return sorted(found, key=lambda name: -found[name])


def is_prose(text: str) -> bool:
    """Whether it may be several words. From Thai upwards, Unicode has scripts with no spaces."""
    return bool(re.search(r"[\s\u0e00-\U0010ffff]", text.strip()))


def label_columns(sample: list[Json], columns: FieldNames) -> set[str]:
    """Which of "user" and "input" hold no prompts in a trace, but ids, names or numbers."""
    labels, texts = set[str](), set[str]()
    for cells in map(cells_of, sample):
        length = cells.get(columns.among(cells).get("input_tokens", ""))
        tokens = number(length, strict=False) or 0
        for name in cells.keys() & {"user", "input"}:
            (texts if _may_be_prompt(name, cells[name], tokens) else labels).add(name)
    return labels - texts


def _may_be_prompt(column: str, value: Any, tokens: float) -> bool:
    if not isinstance(value, str):
        return isinstance(value, list)
    like_a_name = value.replace(" ", "").isalpha() and (value.istitle() or len(value) <= 4)
    if column == "user" and like_a_name and tokens > len(value) + TEMPLATE_TOKENS:
        return False
    one_word = value.isalpha() and tokens <= len(value)
    return is_prose(value) or one_word or value.endswith(("?", "!"))


def is_answer(name: str) -> bool:
    return bool(_ANSWER.search(plain(name)))


def changes_the_load(column: str) -> bool:
    return bool(_LOAD.search(column)) and not column.endswith(("tokens", "count", "len", "length"))
