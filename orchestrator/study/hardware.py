"""The GPU count and the price. They shape no load, so they can be given after it was sent.

They are written into the JSON as it stands, so that a file keeps its format.
"""

from dataclasses import asdict

import msgspec

from orchestrator.scenario.keys import leaves
from orchestrator.scenario.read import build, merge
from orchestrator.scenario.schema import Scenario
from orchestrator.store.folder import Folder
from orchestrator.store.manifest import MANIFEST, SERIES
from orchestrator.study.grid import VARIANT
from workers.model.target import Json

HARDWARE_KEYS = ("telemetry.gpus", "telemetry.price_per_gpu_hour")
Hardware = dict[tuple[str | None, str], float]  # by the sweep's variant, if any, and the key


def hardware_in(settings: Json) -> Hardware:
    variants = (settings.get("sweep") or {}).get("variants") or {}
    return {
        (variant, key): getattr(build(merge({}, {key: value})).telemetry, key.partition(".")[2])
        for variant, own in {None: settings, **variants}.items()
        for key, value in leaves(own or {})
        if key in HARDWARE_KEYS and value is not None
    }


def of_point(hardware: Hardware, settings: Json) -> Hardware:
    """As when the point is run, its variant overrides the scenario, and the grid overrides both."""
    return {
        (None, key): value
        for key in HARDWARE_KEYS
        if (
            value := settings.get(key)
            or hardware.get((settings.get(VARIANT), key))
            or hardware.get((None, key))
        )
    }


def give(folder: Folder, hardware: Hardware) -> bool:
    """Note it in a run's manifest, or in series.json. Returns whether that changed anything."""
    name = SERIES if folder.has(SERIES) else MANIFEST
    if not hardware or not folder.has(name):
        return False
    fields = folder.read_json(name, dict)
    scenario = fields["scenario"]
    if not (new := dict(hardware.items() - hardware_in(scenario).items())):
        return False
    _put(scenario, new)
    if name == MANIFEST:
        fields["gpus"] = scenario["telemetry"]["gpus"] or fields.get("gpus")
    folder.write_json(name, fields)
    return True


def with_earlier_hardware(scenario: Scenario, earlier: Scenario) -> Scenario:
    """A key that the scenario does not give at all keeps the values that it had."""
    settings, before = asdict(scenario), hardware_in(asdict(earlier))
    given = {key for _, key in hardware_in(settings)}
    _put(settings, {place: value for place, value in before.items() if place[1] not in given})
    return msgspec.convert(settings, Scenario)


def _put(settings: Json, hardware: Hardware) -> None:
    for (variant, key), value in hardware.items():
        own, variants = settings, settings["sweep"]["variants"]
        if variant is not None:
            own = variants[variant] = variants[variant] or {}
        own.pop(key, None)  # a variant may spell it with a dot
        own["telemetry"] = (own.get("telemetry") or {}) | {key.partition(".")[2]: value}
