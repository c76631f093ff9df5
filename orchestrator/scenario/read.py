"""Scenario files and `key=value` overrides become settings; settings become a `Scenario`.

Settings are the nested dict of what the user gave, with no defaults filled in.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, cast

import chardet
import msgspec
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.console import one_line
from orchestrator.errors import InputError
from orchestrator.scenario import values
from orchestrator.scenario.from_yaml import MOST_DEPTH, PastLimit, from_yaml
from orchestrator.scenario.keys import Settings, fields_of
from orchestrator.scenario.rules import check, with_implied
from orchestrator.scenario.schema import Fields, Scenario
from orchestrator.scenario.suggestions import unknown_key_text, value_hint

# Values here are never quoted in an error.
_PRIVATE = re.compile(
    r"(target|dataset\.mix\..+)\.(url|headers|extra_body|api_key_command)"
    r"|output\.dir|serve|telemetry|events|sweep\.(grid|variants)"
)
_URLS = (values.text_or_texts, values.texts)
_LENGTH_FORMS = ({"min", "max"}, {"mean", "std"})
_PASTED = {  # what an editor or a web page leaves in YAML
    "\t": "Indent with spaces, not tabs.",
    "\u00a0": "There is a no-break space here or on the line above; type a plain one.",
    "```": "Remove the ``` lines.",
}
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1252", "cp1251", "cp932", "gb18030"]  # dataset.encoding names any other
_MOST_FILE_BYTES = 1 << 20
_VERBATIM = (values.text, values.text_mapping, values.headers)


def read_settings(
    source: str | PathLike[str] | Mapping[str, Any] | None, overrides: Sequence[str] = ()
) -> Settings:
    given = source if isinstance(source, Mapping) else read_yaml(Path(source)) if source else {}
    settings = merge({}, _plain(given))
    for override in overrides:
        if not isinstance(override, str):
            raise InputError(
                "the scenario comes first, and after it only texts like 'load.rate=5'."
            )
        settings = merge(settings, _plain(parse_override(override)))
    return settings


def build(settings: Settings) -> Scenario:
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
        parsed = _parse_section(Scenario, with_implied(cast(Settings, resolved)), "")
    except OmegaConfBaseException as error:
        raise _unresolved(error.full_key or "the scenario", error) from None
    check(scenario := msgspec.convert(parsed, Scenario))
    return scenario


def _unresolved(where: str, error: OmegaConfBaseException) -> InputError:
    reason = str(error).partition("\n")[0]
    if _PRIVATE.match(where) and "Environment variable" not in reason:
        reason = "its value cannot be resolved"
    return InputError(f"{where}: {reason}. Write \\${{ for a literal ${{.")


def merge(base: Settings, extra: Mapping[str, Any], shape: type | None = Scenario) -> Settings:
    """`extra` laid over `base`. Within the scenario's own sections, `a.b: 1` means `a: {b: 1}`."""
    merged = dict(base)
    for name, value in extra.items():
        name, dot, rest = str(name).partition(".") if shape else (str(name), "", "")
        value = {rest: value} if dot else value
        if isinstance(value, Mapping):
            # A complete length distribution replaces the earlier one, and is not merged with it.
            whole = name.endswith(("put_tokens", "steps")) and any(
                value.keys() >= f for f in _LENGTH_FORMS
            )
            below = None if whole else merged.get(name)
            about = getattr(fields_of(shape).get(name), "metadata", {})
            inner = None if "container" in about else about.get("section")
            below = below if isinstance(below, dict) else {}
            is_flags = about.get("parser") is values.flags  # a flag's mapping is one value
            value = {**below, **value} if is_flags else merge(below, value, inner)
        merged[name] = value
    return merged


def is_override(word: str) -> bool:
    """Whether it is `key=value`, and no path with an equals sign in it."""
    return "=" in word and "/" not in word.partition("=")[0]


def parse_override(override: str) -> Settings:
    path, equals, text = override.partition("=")
    if not equals or not path:
        name = override if override.replace(".", "").replace("_", "").isalpha() else "an argument"
        raise InputError(f"{name} is not of the form key=value, like load.rate=20.")
    names, parser = _split(path := path.strip().lstrip("+"))
    verbatim = parser in _VERBATIM or (parser in _URLS and text[:1] + text[-1:] != "[]")
    value: Any
    if text in ("", "null"):
        value = None
    elif verbatim:
        quoted = len(text) > 1 and text[0] == text[-1] in "'\""
        value = text[1:-1] if quoted else text
    elif parser in _URLS and "'" not in text:
        value = [item.strip(' "') for item in text[1:].removesuffix("]").split(",") if item.strip()]
    else:
        try:
            text_keys = () if {"extra_body", "flags"} & {*names} else _text_keys()
            all_text, in_flags = names[-1] in text_keys, "flags" in names
            value = from_yaml(text, text_keys, all_text=all_text, in_flags=in_flags)
        except yaml.YAMLError as error:
            invalid = "the value is not valid YAML; check its brackets"
            problem = error.problem if isinstance(error, PastLimit) else invalid
            raise InputError(f"{path}: {problem}.") from None
        except OmegaConfBaseException as error:
            raise _unresolved(path, error) from None
    return nested(path, value)


def nested(path: str, value: Any) -> Settings:
    """The settings that give one dotted key a value."""
    for name in reversed(_split(path)[0]):
        value = {name: value}
    return cast(Settings, value)


def encoding_of(start: bytes) -> str:
    """Guess a file's encoding from its first bytes. Plain ASCII is taken to be UTF-8."""
    found = chardet.detect(start, max_bytes=len(start) + 1, include_encodings=_ENCODINGS)
    return (found["encoding"] or "ascii").replace("ascii", "utf-8")


def read_yaml(path: Path) -> Settings:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_FILE_BYTES + 1)
        if len(data) > _MOST_FILE_BYTES:
            raise InputError(
                f"{path} is past the limit of 1 MB for a scenario. If it holds prompts, give it "
                f"as dataset.path={path}."
            )
        loaded = from_yaml(text := data.decode(encoding_of(data), "replace"), _text_keys())
    except OSError as error:
        raise InputError(f"cannot read the scenario {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "not YAML")
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = re.sub("found duplicate key (.*)", r'"\1" appears twice; join the two', problem)
        near = "".join(text.split("\n")[max(0, mark.line - 1) : mark.line + 1]) if mark else ""
        hint = "".join(f" {advice}" for sign, advice in _PASTED.items() if sign in near)
        raise InputError(f"{where}: {problem}.{hint}") from None
    except OmegaConfBaseException as error:
        raise _unresolved(error.full_key or str(path), error) from None
    if not isinstance(loaded, dict | None):
        raise InputError(f"{path} is not a scenario: it should hold keys like `target:`.")
    return loaded or {}


def escaped(value: Any) -> Any:
    """`value` with its text protected from OmegaConf's interpolation."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def _plain(value: Any, depth: int = 0) -> Any:
    if depth > MOST_DEPTH:
        raise InputError(f"the scenario is nested past the limit of {MOST_DEPTH} levels.")
    if isinstance(value, Mapping):
        return {name: _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item, depth + 1) for item in value]
    return str(value) if isinstance(value, PathLike) else value


@cache
def _text_keys(shape: type = Scenario) -> frozenset[str]:
    """The last names of the keys that take text."""
    textual, names = (*_VERBATIM, *_URLS, values.arguments), set[str]()
    for name, found in fields_of(shape).items():
        if "section" in found.metadata and found.metadata["section"] is not Fields:
            names |= _text_keys(found.metadata["section"])
        elif "section" in found.metadata or found.metadata["parser"] in textual:
            names.add(name)
    return frozenset(names)


def _split(path: str) -> tuple[list[str], values.Parser | None]:
    """The names along a dotted key, and the parser of the value at its end, if it has one."""
    names, shape, depth = path.split("."), cast(type | None, Scenario), 0
    while depth < len(names) and (found := fields_of(shape).get(names[depth])):
        depth += 2 if found.metadata.get("container") is dict else 1
        shape, parser = found.metadata.get("section"), found.metadata.get("parser")
        if parser in (values.text_mapping, values.headers):  # such names may hold dots
            whole = depth == len(names)
            return (names, None) if whole else ([*names[:depth], ".".join(names[depth:])], parser)
        if parser is values.flags and depth < len(names):
            return [*names[:depth], ".".join(names[depth:])], None
        if parser is not None:
            return names, parser if depth == len(names) else None
    return names, None


def _parse_section(shape: type, given: Any, prefix: str) -> Settings:
    known = fields_of(shape)
    if not isinstance(given, dict):
        example = f"{prefix}{next(iter(known))}"
        raise InputError(f"{prefix.rstrip('.')} holds further keys, like {example}=...")
    parsed = {}
    for name, value in given.items():
        path = f"{prefix}{name}"
        if name not in known:
            raise InputError(unknown_key_text(path, value, prefix, known))
        if value is not None:
            parsed[name] = _parse_value(known[name].metadata, value, path)
    return parsed


def _parse_value(about: Mapping[str, Any], value: Any, path: str) -> Any:
    shape, container = about.get("section"), about.get("container")
    if shape is None:
        try:
            return about["parser"](value)
        except ValueError as wanted:
            got = f", not {one_line(repr(value), 60)}.{value_hint(path, value)}"
            ending = "." if _PRIVATE.match(path) else got
            raise InputError(f"{path} must be {wanted}{ending}") from None
    if container is None:
        return _parse_section(shape, value, f"{path}.")
    if not isinstance(value, container):
        raise InputError(f"{path} must be a {'list' if container is list else 'mapping of names'}.")
    if container is list:
        return [_parse_section(shape, item, f"{path}[{i}].") for i, item in enumerate(value)]
    return {name: _parse_section(shape, item, f"{path}.{name}.") for name, item in value.items()}
