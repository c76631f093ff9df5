"""Walks the scenario's keys, and the nested settings that give them values."""

from collections.abc import Iterator
from dataclasses import Field, fields
from typing import Any

from orchestrator.scenario.schema import Scenario

Settings = dict[str, Any]


def fields_of(shape: type | None) -> dict[str, Field[Any]]:
    return {found.name: found for found in fields(shape)} if shape else {}


def all_keys(shape: type = Scenario, prefix: str = "") -> Iterator[str]:
    for name, found in fields_of(shape).items():
        if "section" in found.metadata and "container" not in found.metadata:
            yield from all_keys(found.metadata["section"], f"{prefix}{name}.")
        else:
            yield prefix + name


def leaves(
    settings: Settings, prefix: str = "", *, whole_flags: bool = False
) -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping, with its dotted key. `whole_flags` keeps a flag's mapping."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and not (whole_flags and ".flags." in key):
            yield from leaves(value, f"{key}.", whole_flags=whole_flags)
        else:
            yield key, value


def section_of(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """A section of the settings. A malformed one counts as empty here; parsing reports it later."""
    section = settings.get(name)
    return section if isinstance(section, dict) else {}
