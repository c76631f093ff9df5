"""Whether a sweep or a search may be resumed: its new points must meet what the kept ones met.

The scenario is compared with series.json. What a scenario only names, such as a file's content or the
model behind a URL, is compared with the manifest of each point that would be kept.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from orchestrator.console import shown
from orchestrator.deployment.files import served_files
from orchestrator.plan.datasets import content_digest
from orchestrator.readers.files.origins import shown_name
from orchestrator.run.output import twin_of
from orchestrator.scenario.keys import leaves
from orchestrator.scenario.schema import Scenario
from orchestrator.scenario.tenants import named_models, targets_of
from orchestrator.store.manifest import Manifest
from orchestrator.store.upgrade import is_same_setting
from orchestrator.study.hardware import HARDWARE_KEYS
from workers.model.target import Json

# The model that each dataset would ask for, and the weights behind it. Empty if we cannot ask.
Served = Callable[[Scenario], list[tuple[str | None, str | None]]]

_FREE_TO_CHANGE = (
    "output.dir",
    "output.labels",
    "cluster.address",
    "cluster.wait",
    "telemetry.listen",
    "serve.check",
    "search.budget",
    "search.demand",
    "search.spare",
    "target.api_key_env",
    "target.ca_file",
    "target.cert_file",
    "target.key_file",
    *HARDWARE_KEYS,
)


def changed_settings(
    before: Scenario, after: Scenario, hidden_before: dict[str, str], hidden_after: dict[str, str]
) -> list[str]:
    """Both scenarios are masked, and come with the digests of their masked values."""
    hidden = (key for key, old in hidden_before.items() if hidden_after.get(key, old) != old)
    changes = {key: f"{key} has another masked value" for key in hidden}
    changes |= differences(_settings(before), _settings(after))
    if before.target.model is None:  # naming the model that the points met changes nothing
        changes.pop("target.model", None)
    if before.sweep.budget and after.sweep.budget:
        changes.pop("sweep.budget", None)
    free = [key for key in changes if key.startswith(_FREE_TO_CHANGE) or ".api_key_" in key]
    return [text for key, text in changes.items() if key not in free]


def _settings(scenario: Scenario) -> Json:
    settings = asdict(scenario)
    for source in (settings["dataset"], *settings["dataset"]["mix"].values()):
        del source["too_long"]  # it matters only to a point that had such prompts
    settings["sweep"]["variants"] = {
        name: {key: value for key, value in leaves(own or {}) if key not in _FREE_TO_CHANGE}
        for name, own in scenario.sweep.variants.items()
    }
    return settings


def differences(before: Json, after: Json, prefix: str = "") -> dict[str, str]:
    """Each dotted key whose value differs, with the change in words."""
    found: dict[str, str] = {}
    for name in before | after:
        old, new = before.get(name), after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found |= differences(old, new, f"{prefix}{name}.")
        elif not is_same_setting(name, old, new):
            found[prefix + name] = f"{prefix}{name} was {shown(old)}, and is {shown(new)}"
    return found


def changed_inputs(kept: Iterable[tuple[Scenario, Manifest]], served: Served) -> list[str]:
    """Each kept point comes with the scenario that it would have now."""
    known, changes = dict[str, Any](), list[str]()

    def once(keys: object, find: Callable[[], Any]) -> Any:
        if repr(keys) not in known:
            known[repr(keys)] = find()
        return known[repr(keys)]

    for scenario, met in kept:
        scenario = replace(scenario, load=met.scenario.load)  # a search sets each point's own
        asked = targets_of(scenario), scenario.serve
        changes += _changed_models(scenario, met, once(asked, partial(served, scenario)))
        changes += _changed_datasets(scenario, met, once)
        if met.predicted and once(scenario.twin.path, partial(twin_of, scenario)) != met.twin:
            changes.append("twin.path holds another calibration")
        for name, digest in once(scenario.serve, partial(served_files, scenario.serve)).items():
            if met.served_files.get(name, digest) != digest:
                changes.append(f"the content of the server's {name} has changed")
    return list(dict.fromkeys(changes))


def _changed_models(
    scenario: Scenario, met: Manifest, served: list[tuple[str | None, str | None]]
) -> Iterator[str]:
    """A model that was named before is compared as a setting, and here only by its weights."""
    served = served or [(model, None) for model in named_models(scenario)]
    for entry, named, (model, weights) in zip(
        met.datasets, named_models(met.scenario), served, strict=False
    ):
        if entry.weights and weights:
            before, now = entry.weights, weights
        elif model and not named:
            before, now = shown(entry.model), shown(model)
        else:
            continue
        if before != now:
            yield f"the server's model was {before}, and is {now}"


def _changed_datasets(
    scenario: Scenario, met: Manifest, once: Callable[[object, Callable[[], Any]], Any]
) -> Iterator[str]:
    for entry in met.datasets:
        source, load = scenario.dataset.sources[name := entry.name or ""], scenario.load
        before, after = (each.dataset.sources[name].too_long for each in (met.scenario, scenario))
        if entry.too_long != 0 and (before or "skip") != (after or "skip"):
            yield f"dataset.too_long was {shown(before)}, and is {shown(after)}"
        if not entry.digest:
            continue
        keys = source, scenario.target.api, source.source and (load.requests, load.warmup)
        digest = partial(content_digest, scenario, name)
        if (now := once(keys, digest)) == entry.digest:
            continue
        # A function that draws its rows at random gives other ones each time, and has not changed.
        if not source.source or once((keys, "again"), digest) == now:
            yield f"the content of {shown_name(source)}, or of a file that it names, has changed"
