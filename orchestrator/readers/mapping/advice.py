"""What to tell the user of a row in which we find no request. Only fields that could be right are named."""

import re

from orchestrator.readers.mapping.names import leaf, parent, plain, ranks
from orchestrator.readers.mapping.picker import Picker
from orchestrator.readers.mapping.request_fields import is_request_field
from orchestrator.readers.mapping.survey import first_object, way_to_rows
from orchestrator.readers.mapping.texts import likely_prompts
from orchestrator.readers.mapping.unused import are_counts

_LENGTH = re.compile(r"tok|len|size")


def no_request(picker: Picker, empty: list[str], *, uploads: bool) -> str:
    """`empty` are the names of the row's empty cells."""
    setting, found = picker.given.setting, f"Found the fields {picker.listed}"
    if uploads:
        return f"no sound. {found}; name one with {setting('audio', 'FIELD')}."
    named = set(map(plain, picker.given.names))
    if any(ranks(name).keys() & {"prompt", "messages"} or plain(name) in named for name in empty):
        return "the prompt is empty."
    if any("input_tokens" in ranks(name) for name in empty):
        return "the prompt's length is empty."
    way = _for_lists(picker) or _for_texts(picker) or _for_lengths(picker)
    return f"no prompt. {found}{'; ' * bool(way)}{way}."


def _for_lists(picker: Picker) -> str:
    survey, setting = picker.survey, picker.given.setting
    for path in picker.free:
        if inner := way_to_rows(survey.values[path][0]):
            return f"make a row of each item with {setting('rows', path + inner[:-1])}"
    lists = [path for path in picker.free if first_object(survey.values[path][0])]
    if not lists or any(map(survey.has_prose, likely_prompts(picker))):
        return ""
    longest = max(lists, key=survey.chars)
    return f"make a row of each item with {setting('rows', longest)}"


def _for_texts(picker: Picker) -> str:
    setting, likely = picker.given.setting, likely_prompts(picker)
    prose = [path for path in picker.shape if path in likely and picker.survey.has_prose(path)]
    if not likely or (not prose and (picker.survey.repeats(likely[0]) or _for_lengths(picker))):
        return ""
    several = f", or join several with {setting('prompt', *prose)}" * (len(prose) > 1)
    if len(turns := [path for path in prose if re.search(r"turn|round", plain(path))]) > 1:
        return f"ask them in turn with {setting('messages', *turns)}"
    return f"name one with {setting('prompt', likely[0])}{several}"


def _is_another_number(path: str) -> bool:
    return is_request_field(path) or bool(
        ranks(path).keys() - {"prompt", "system", "history", "tools", "context"}
        or re.search("session|turns|cost", path)
    )


def _for_lengths(picker: Picker) -> str:
    survey, setting = picker.survey, picker.given.setting
    if any(_LENGTH.search(leaf(path)) and survey.is_list(path) for path in picker.free):
        return ""  # its single numbers are only a part of its load
    counts = [p for p in picker.free if are_counts(picker, p) and not _is_another_number(p)]
    # Beside text, only its name makes a number a length.
    if any(map(survey.has_prose, picker.free)):
        counts = [path for path in counts if _LENGTH.search(leaf(path))]
    counts = [path for path in counts if not survey.is_serial(path)] or counts
    parts = [p for p in counts if ranks(parent(p)).keys() & {"prompt", "input_tokens"}]
    if any("uncached" in plain(path) for path in counts):
        parts = [path for path in counts if "cache" in plain(path)]
    if parts:
        return f"add up its lengths with {setting('input_tokens', *parts)}"
    counts.sort(key=lambda path: -sum(survey.numbers(path)))
    wanted = ["input_tokens", *["output_tokens"] * (not picker.has("output_tokens"))]
    keys = [setting(*pair) for pair in zip(wanted, counts, strict=False)]
    return f"name its lengths, as with {' '.join(keys)}" if keys else ""
