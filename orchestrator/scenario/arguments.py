"""A scenario as the `key=value` arguments that would give it."""

from operator import attrgetter

import msgspec

from orchestrator.scenario.read import all_keys, escaped
from orchestrator.scenario.schema import Scenario

_NOT_REPEATED = ("output.dir", "dataset.salt")


def arguments_of(scenario: Scenario) -> list[str]:
    """Of the keys that differ from their defaults."""
    words, defaults = list[str](), Scenario()
    for key in all_keys():
        value, default = (attrgetter(key)(each) for each in (scenario, defaults))
        if value != default and key not in _NOT_REPEATED:
            words.append(f"{key}={_as_argument(value)}")
    return words


def _as_argument(value: object) -> str:
    value = msgspec.to_builtins(value)
    value = escaped(int(value) if isinstance(value, float) and value.is_integer() else value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
