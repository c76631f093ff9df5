"""Accounts for the cells that no field took.

Each is known not to shape the load, or is named to the user, with the key that would use it if one
would. `suspects` has those that stop the run.
"""

import re
from dataclasses import dataclass, field

from orchestrator.readers.entry import BadRow
from orchestrator.readers.mapping.choose import is_logged
from orchestrator.readers.mapping.names import (
    SESSION,
    in_answer,
    in_metadata,
    is_answer,
    is_label,
    is_within,
    leaf,
    parent,
    plain,
    ranks,
)
from orchestrator.readers.mapping.picker import Picker, is_input, sent_texts
from orchestrator.readers.mapping.request_fields import is_never_sent, is_request_field
from orchestrator.readers.mapping.suspects import (
    SYSTEM,
    TIME,
    about_times,
    check_session,
    check_texts,
    looks_like_times,
)
from orchestrator.readers.mapping.texts import TEXTS, fits_the_count, holds_answer, likely_prompts

_MEDIA_AND_MORE = re.compile(
    r"image|img|photo|picture|video|audio|speech|delay|thinktime|pause|history|attachment|prefix|"
    r"tools|functions|lora|adapter|priority|interval"
)
# Of answers to one request, or of requests that one row stands for.
_HOW_MANY = re.compile(
    r"^(n|count|weight|(num|n|total)?(model)?requests|requestcount)$|choicecount$|requestn$"
)
_IDLE = re.compile(
    r"cost|spend|price|total|cache|token|latency|ttft|tpot|duration|elapsed|time|date|user|team|org|"
    r"provider|region|host|^ip|address|stream|method|index|idx|split|level|score|difficulty|count|"
    r"span|service|telemetry|bytes|created|updated|object|finish|fingerprint|project|environment|at$|"
    r"hiddenparams|information|modelgroup|^schema$"
)
_OF_THE_LOAD, _RESULT = re.compile(r"cache|token|count|time|date"), re.compile(r"total|first|cost")


@dataclass
class Unused:
    idle: list[str] = field(default_factory=list)  # they do not shape the load
    named: dict[str, str] = field(default_factory=dict)  # the setting that would use each, or ""
    # Those of `named` that may well change the load.
    warned: list[str] = field(default_factory=list)
    answered: bool = False  # its prompts end with their answers
    about_times: str | None = None  # a refusal, if the file is to run on its own times


def account_for(picker: Picker, sent: list[str]) -> Unused:
    used = [*sent, *(path for paths in picker.found.values() for path in paths)]
    rest = [p for p in picker.shape if not any(is_within(p, each) for each in used)]
    rest = [path for path in rest if path not in picker.objects]
    if picker.format.complete:
        return Unused(rest)
    copies = [path for path in rest if _is_a_copy(picker, path)]
    rest = [path for path in rest if path not in copies]
    check_texts(picker, rest)
    check_session(picker, rest)
    unused = Unused(copies, about_times=about_times(picker, rest))
    unused.answered = picker.has("prompt") and holds_answer(picker, picker.main)
    if unused.about_times and picker.has("session", "parent"):  # its pauses depend on them
        raise BadRow(unused.about_times)
    for path in rest:
        setting = _setting_for(picker, path)
        if _may_change_the_load(picker, path, setting):
            unused.warned.append(path)
        elif not setting and _is_idle(picker, path):
            unused.idle.append(path)
            continue
        unused.named[path] = setting
    return unused


def _is_a_copy(picker: Picker, path: str) -> bool:
    """Its text is sent already, or it is the prompt and its answer in one."""
    survey, texts = picker.survey, sent_texts(picker.found)
    if not (texts and is_input(path) and survey.has_prose(path)):
        return False
    if any(survey.holds(text, path) for text in texts):
        return True
    main = picker.first("prompt")
    if picker.has("messages"):  # written out through a chat template
        return survey.holds_chat(path, picker.first("messages"))
    return bool(main) and survey.holds(path, main) and holds_answer(picker, path)


def _setting_for(picker: Picker, path: str) -> str:
    """The setting that would use it, where one could be right."""
    survey, setting, name = picker.survey, picker.given.setting, leaf(path)
    if not picker.has(*TEXTS, "input_tokens") or in_metadata(path) or in_answer(path):
        return ""
    unset = not picker.has("output_tokens", "answer") and not picker.given.source.output_tokens
    if survey.has_prose(path) and not is_label(path):
        if is_answer(name):
            return setting("answer", path) if unset and picker.has("prompt") else ""
        if not picker.has(*TEXTS):
            fits = path in likely_prompts(picker) and fits_the_count(picker, path)
            return setting("prompt", path) if fits else ""
        if picker.format.log:
            return ""
        return setting("system" if SYSTEM.search(name) else "context", path)
    if not picker.has("timestamp") and (survey.moments(path) or looks_like_times(picker, path)):
        return setting("timestamp", path)
    in_turns = picker.has("session", "role") and not picker.has("timestamp", "delay")
    if in_turns and re.search("wait|gap|idle", name) and survey.is_numeric(path):
        return setting("delay", path)
    if SESSION.search(name) and survey.repeats(path) and not picker.has("session"):
        return setting("session", path)
    return setting("output_tokens", path) if unset and _may_be_output(picker, path) else ""


def _may_be_output(picker: Picker, path: str) -> bool:
    name = leaf(path)
    other = re.search(r"total|cach|prefix|input|prompt|context|id$|index|idx|^no?$", name)
    counts = re.search(r"tok|len|out|gen|dec", name) or not picker.has(*TEXTS)
    return bool(counts and not other and not ranks(path)) and are_counts(picker, path)


def are_counts(picker: Picker, path: str) -> bool:
    """Whether its values could be numbers of tokens."""
    survey = picker.survey
    whole = all(float(n).is_integer() and 0 <= n < 1e8 for n in survey.numbers(path))
    timed = TIME.search(leaf(path)) or re.search("latency|duration|ms$", leaf(path))
    return survey.is_numeric(path) and whole and not timed and not is_label(path)


def _may_change_the_load(picker: Picker, path: str, setting: str) -> bool:
    survey, name = picker.survey, leaf(path)
    if _HOW_MANY.search(plain(path)) and ("." not in path or "request" in path):
        return max(survey.numbers(path), default=0) > 1 and is_logged(picker)
    if picker.request is not None and is_within(path, picker.request):
        return not is_never_sent(path)
    if setting == picker.given.setting("delay", path):
        return True
    if path == "gen_ai.output.type":
        return set(survey.values[path]) != {"text"}
    if not picker.has(*TEXTS, "hash_ids", "token_ids", "session") and re.search(
        "cache(d|read)", name
    ):
        return max(survey.numbers(path), default=0) > 0  # generated prompts would share nothing
    if not picker.has(*TEXTS, "output_tokens") and setting:
        return True
    counts = picker.has(*TEXTS) and name.endswith(("tokens", "count", "len", "length"))
    unasked = not (ranks(path).keys() & picker.given.fields.keys() or picker.format.log)
    return bool(_MEDIA_AND_MORE.search(name)) and unasked and not counts and is_input(path)


def _is_idle(picker: Picker, path: str) -> bool:
    if in_answer(path) or in_metadata(path) or is_never_sent(path):
        return True
    if is_request_field(path):
        return False
    unknown = not picker.format.name and "." not in path
    if unknown and _OF_THE_LOAD.search(leaf(path)) and not _RESULT.search(leaf(path)):
        return False
    known = ranks(path).keys() & {"status", "api", "model", "session", "cached"}
    about = is_answer(leaf(path)) or is_label(path) or ranks(path).get("turn") == 0
    return bool(about or known or _IDLE.search(leaf(path)) or _IDLE.search(leaf(parent(path))))
