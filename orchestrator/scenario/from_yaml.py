"""YAML text to plain values.

OmegaConf gives each value its type, so `1e-3` is a number and a date is text. Where a key takes
text we keep the user's own spelling, so that the argument `on` and the label 0.10 stay as written.
"""

from collections.abc import Collection
from typing import Any

import yaml
from omegaconf import OmegaConf

MOST_DEPTH = 40
MOST_VALUES = 50_000
_TOO_DEEP = f"it is nested past the limit of {MOST_DEPTH} levels"
_FREE_FORM = "extra_body"  # the names inside it are the server's, not ours


class PastLimit(yaml.MarkedYAMLError):
    """The text may be valid YAML, but it is too deep or too large."""


class _AllText(yaml.SafeLoader):
    """Resolves `<<` merges, and leaves every scalar as it was written."""

    yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}


def from_yaml(
    text: str, text_keys: Collection[str], *, all_text: bool = False, in_flags: bool = False
) -> Any:
    """Raises `yaml.YAMLError`, or OmegaConf's own error for a broken `${...}`."""
    try:
        _check_size(text)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may object first
            raise PastLimit(problem=_TOO_DEEP, problem_mark=error.problem_mark) from None
        raise
    written = yaml.load(text, _AllText)
    if isinstance(written, dict | list):
        typed = OmegaConf.to_container(OmegaConf.create(text, max_yaml_expanded_nodes=None))
    else:
        typed = dict(OmegaConf.to_container(OmegaConf.from_dotlist([f"it={text}"])))["it"]  # type: ignore[arg-type]
    return _spelled(typed, written, text_keys, all_text, in_flags)


def _spelled(
    typed: Any, written: Any, text_keys: Collection[str], as_text: bool, in_flags: bool
) -> Any:
    if isinstance(typed, dict):
        spelled = {}
        for name, item in written.items():
            last = name.rpartition(".")[2]
            is_flags = in_flags or "flags" in name.split(".")
            inner = () if is_flags or _FREE_FORM in name.split(".") else text_keys
            own = typed[name] if name in typed else typed.get(from_yaml(name, ()))  # as with `on:`
            spelled[name] = _spelled(own, item, inner, as_text or last in inner, is_flags)
        return spelled
    if isinstance(typed, list):
        pairs = zip(typed, written, strict=True)
        return [_spelled(*pair, text_keys, as_text, in_flags) for pair in pairs]
    as_text |= in_flags and str(written).lower() in ("on", "off")  # as in --flash-attn on
    octal = type(typed) is int and len(written) > 1 and written.startswith("0")  # 010 is not 8
    return written if typed is not None and (as_text or octal) else typed


def _check_size(text: str) -> None:
    """Refuse YAML that is too deep, or too large once its aliases are expanded."""
    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and where it began
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MOST_VALUES  # an alias within its own anchor never ends
        if isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MOST_DEPTH:
            problem = _TOO_DEEP
        elif values > MOST_VALUES:
            problem = f"it passes the limit of {MOST_VALUES:,} values, with its aliases written out"
        else:
            continue
        raise PastLimit(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
