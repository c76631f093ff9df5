"""A scenario as the `key=value` arguments that would give it."""

from operator import attrgetter

import msgspec

from orchestrator.scenario.keys import all_keys
from orchestrator.scenario.read import escaped
from orchestrator.scenario.schema import Scenario, Source, Tenant

_NOT_REPEATED = ("output.dir", "dataset.salt")


def arguments_of(scenario: Scenario) -> list[str]:
    """Of the keys that differ from their defaults."""
    words, defaults = list[str](), Scenario()
    for key in all_keys():
        value, default = (attrgetter(key)(each) for each in (scenario, defaults))
        if key == "dataset.mix":
            value = {name: _own_keys(each, scenario.dataset) for name, each in value.items()}
        if value != default and key not in _NOT_REPEATED:
            words.append(argument(key, value))
    return words


def _own_keys(tenant: Tenant, dataset: Source) -> dict[str, object]:
    """Less those that it would have whether or not it inherited them."""
    default = vars(Tenant())
    return {
        name: value
        for name, value in vars(tenant).items()
        if not value == default[name] == getattr(dataset, name, value)
    }


def argument(key: str, value: object) -> str:
    value = msgspec.to_builtins(value)
    value = escaped(int(value) if isinstance(value, float) and value.is_integer() else value)
    return f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
