"""Scenario files and `key=value` overrides become settings; settings become a `Scenario`.

Settings are the nested dict of what the user gave, with no defaults filled in.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.encoding import decode_text
from orchestrator.errors import InputError
from orchestrator.scenario import values
from orchestrator.scenario.rules import check, with_implied
from orchestrator.scenario.schema import Scenario

Settings = dict[str, Any]
# Values here are never quoted in an error.
_PRIVATE = ("target.url", "target.headers", "target.extra_body", "serve", "telemetry", "output.dir")
_URLS = (values.text_or_texts, values.texts)
_LENGTH_FORMS = ({"min", "max"}, {"mean", "std"})
_TEXT_KEYS = ("args", "command", "env", "headers", "labels", "model", "salt")
_VERBATIM = (values.text, values.text_mapping, values.headers)


def read_settings(
    source: str | PathLike[str] | Mapping[str, Any] | None, overrides: Sequence[str] = ()
) -> Settings:
    given = source if isinstance(source, Mapping) else read_yaml(Path(source)) if source else {}
    settings = merge({}, _plain(given))
    for override in overrides:
        settings = merge(settings, parse_override(override))
    return settings


def build(settings: Settings) -> Scenario:
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)
        parsed = _parse_section(Scenario, with_implied(cast(Settings, resolved)), "")
        typed = OmegaConf.merge(OmegaConf.structured(Scenario), escaped(parsed))
        scenario = cast(Scenario, OmegaConf.to_object(typed))
    except OmegaConfBaseException as error:
        where = error.full_key or "the scenario"
        reason = str(error).partition("\n")[0]
        if where.startswith(_PRIVATE) and "Environment variable" not in reason:
            reason = "its value cannot be resolved"
        raise InputError(f"{where}: {reason}. Write \\${{ for a literal ${{.") from None
    check(scenario)
    return scenario


def merge(base: Settings, extra: Mapping[str, Any], shape: type | None = Scenario) -> Settings:
    """`extra` laid over `base`. Within the scenario's own sections, `a.b: 1` means `a: {b: 1}`."""
    merged = dict(base)
    for name, value in extra.items():
        name, dot, rest = str(name).partition(".") if shape else (str(name), "", "")
        value = {rest: value} if dot else value
        if isinstance(value, Mapping):
            whole_length = name.endswith("put_tokens") and any(
                value.keys() >= form for form in _LENGTH_FORMS
            )
            below = None if whole_length else merged.get(name)  # one distribution replaces another
            found = _fields(shape).get(name)
            inner = None if found is None else found.metadata.get("section")
            inner = None if found is None or "container" in found.metadata else inner
            value = merge(below if isinstance(below, dict) else {}, value, inner)
        merged[name] = value
    return merged


def parse_override(override: str) -> Settings:
    path, equals, text = override.partition("=")
    if not equals or not path:
        name = override if override.replace(".", "").replace("_", "").isalpha() else "an argument"
        raise InputError(f"{name} is not of the form key=value, like load.rate=20.")
    names, parser = _split(path.strip().lstrip("+"))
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
            value = yaml.load(text, yaml.BaseLoader if parser is values.arguments else _Loader)
        except yaml.YAMLError:
            raise InputError(f"{path}: the value is not valid YAML; check its brackets.") from None
    for name in reversed(names):
        value = {name: value}
    return cast(Settings, value)


def nested(path: str, value: Any) -> Settings:
    """The settings that give one dotted key a value."""
    for name in reversed(_split(path)[0]):
        value = {name: value}
    return cast(Settings, value)


def read_yaml(path: Path) -> Settings:
    try:
        loaded = yaml.load(decode_text(path.read_bytes()), _Loader)
    except OSError as error:
        raise InputError(f"cannot read the scenario {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "not YAML")
        where = f"{path}, line {mark.line + 1}" if mark else path
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        raise InputError(f"{where}: {problem}.{hint}") from None
    if not isinstance(loaded, dict | None):
        raise InputError(
            f"{path} is not a scenario: it should hold keys like `target:` and `load:`."
        )
    return loaded or {}


def escaped(value: Any) -> Any:
    """`value` with its text protected from OmegaConf's interpolation."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


class _Loader(yaml.SafeLoader):
    """YAML without its surprises: a repeated key is an error, and dates, 007 and text stay text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, value in node.value:
            if str(name.value).rpartition(".")[2] in _TEXT_KEYS:
                _keep_as_text(value)
            if isinstance(name, yaml.ScalarNode) and name.value in seen:
                problem = f'"{name.value}" appears twice; join the two'
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: Any) -> Any:
        octal = len(node.value) > 1 and node.value[0] == "0"
        return node.value if octal else super().construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: str(node.value))


def _keep_as_text(node: yaml.Node) -> None:
    """So that the argument `on` does not become True, nor the label 0.10 become 0.1."""
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            _keep_as_text(child[1] if isinstance(child, tuple) else child)
    elif not node.tag.endswith(":null"):
        node.tag = "tag:yaml.org,2002:str"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, PathLike) else value


def _fields(shape: type | None) -> dict[str, Field[Any]]:
    return {found.name: found for found in fields(shape)} if shape else {}


def _split(path: str) -> tuple[list[str], values.Parser | None]:
    """The names along a dotted key, and the parser of the value at its end, if it has one."""
    names, shape, depth = path.split("."), cast(type | None, Scenario), 0
    while depth < len(names) and (found := _fields(shape).get(names[depth])):
        depth += 2 if found.metadata.get("container") is dict else 1
        shape, parser = found.metadata.get("section"), found.metadata.get("parser")
        if parser in (values.text_mapping, values.headers):  # whose own names may hold dots
            whole = depth == len(names)
            return (names, None) if whole else ([*names[:depth], ".".join(names[depth:])], parser)
        if parser is not None:
            return names, parser if depth == len(names) else None
    return names, None


def _parse_section(shape: type, given: Any, prefix: str) -> Settings:
    known = _fields(shape)
    if not isinstance(given, dict):
        example = f"{prefix}{next(iter(known))}"
        raise InputError(f"{prefix.rstrip('.')} holds further keys, like {example}=...")
    parsed = {}
    for name, value in given.items():
        path = f"{prefix}{name}"
        if name not in known:
            raise InputError(_unknown(path, value, prefix, known))
        if value is not None:
            parsed[name] = _parse_value(known[name].metadata, value, path)
    return parsed


def _parse_value(about: Mapping[str, Any], value: Any, path: str) -> Any:
    shape, container = about.get("section"), about.get("container")
    if shape is None:
        try:
            return about["parser"](value)
        except ValueError as wanted:
            got = "" if path.startswith(_PRIVATE) else f", not {value!r}"
            raise InputError(f"{path} must be {wanted}{got}.") from None
    if container is None:
        return _parse_section(shape, value, f"{path}.")
    if not isinstance(value, container):
        raise InputError(f"{path} must be a {'list' if container is list else 'mapping of names'}.")
    if container is list:
        return [_parse_section(shape, item, f"{path}[{i}].") for i, item in enumerate(value)]
    return {name: _parse_section(shape, item, f"{path}.{name}.") for name, item in value.items()}


def all_keys(shape: type = Scenario, prefix: str = "") -> Iterator[str]:
    for name, found in _fields(shape).items():
        if "section" in found.metadata and "container" not in found.metadata:
            yield from all_keys(found.metadata["section"], f"{prefix}{name}.")
        else:
            yield prefix + name


def _unknown(path: str, value: Any, prefix: str, siblings: Mapping[str, Any]) -> str:
    name = path.removeprefix(prefix)
    while isinstance(value, dict) and value:
        inner, value = next(iter(value.items()))
        path += f".{inner}"
    keys = list(all_keys())
    near = (
        get_close_matches(path.lower(), keys, 1, 0.85)
        or [key for key in keys if key.rpartition(".")[2] == path.rpartition(".")[2]]
        or [prefix + sibling for sibling in get_close_matches(name.lower(), list(siblings), 1)]
        or get_close_matches(path.lower(), keys, 1, 0.75)
    )
    hint = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(siblings)}."
    return f"{path} is not a scenario key. {hint}"
